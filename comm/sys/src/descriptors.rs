//! Passes a descriptor along with a message.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrLike, recvmsg, sendmsg};

pub struct Received<Address> {
    pub bytes: usize,
    pub sender: Option<Address>,
    pub attachment: Option<OwnedFd>,
}

/// The socket must be connected.
pub fn send(socket: impl AsFd, message: &[u8], attachment: Option<BorrowedFd>) -> nix::Result<usize> {
    let attached: Vec<RawFd> = attachment.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = &[ControlMessage::ScmRights(&attached)][..attached.len()];
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &[IoSlice::new(message)], rights, MsgFlags::MSG_NOSIGNAL, None)
}

pub fn receive<Address: SockaddrLike>(socket: impl AsFd, into: &mut [u8]) -> nix::Result<Received<Address>> {
    // The kernel passes no more than this, and a list that is cut short could not be read and closed.
    let mut parts = [IoSliceMut::new(into)];
    let mut space = nix::cmsg_space!([RawFd; 253]);
    let message = recvmsg(socket.as_fd().as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut attachment = None;
    for control in message.cmsgs().into_iter().flatten() {
        if let ControlMessageOwned::ScmRights(descriptors) = control {
            // SAFETY: the descriptors are new.
            descriptors.into_iter().for_each(|raw| attachment = Some(unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok(Received { bytes: message.bytes, sender: message.address, attachment })
}
