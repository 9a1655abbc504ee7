//! Moves frames between ranks: through shared memory within a node, and over TCP or RDMA between nodes.

mod connections;
mod link_set;
pub mod listener;
mod mesh;
pub mod rdma;
mod shm;
pub mod socket;
mod stream;
mod waker;

pub use connections::{CloseNotice, Connections, Purpose, RankAddresses, Rdma, RdmaWish};
pub use link_set::{Fault, LinkSet};
pub use mesh::Mesh;
use nix::poll::PollFd;
pub use waker::Waker;

use crate::{Direction, Error};

/// Precedes every payload.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct FrameHeader {
    /// What the frame belongs to. It means nothing to a link.
    pub label: [u64; 3],
    pub bytes: usize,
}

/// An ordered stream of frames in each direction. Nothing waits: a call that returns `false` or `None` must be
/// repeated with the same arguments. A peer that has gone is `EPIPE`, once all that it sent has been read.
pub trait Link: Send {
    /// With `may_lend`, the peer may read the payload where it is. It must then take it with [`Link::receive`].
    fn send(&mut self, label: [u64; 3], payload: &[u8], may_lend: bool) -> nix::Result<bool>;
    /// That of the next frame.
    fn header(&mut self) -> nix::Result<Option<FrameHeader>>;
    /// The address of that frame's payload, which within a node must be no longer than [`Connections::window`].
    fn view(&mut self) -> nix::Result<Option<usize>>;
    /// Ends a frame that was viewed, or is empty.
    fn release(&mut self);
    /// Copies the payload, which must be as long as `into`, and ends the frame.
    fn receive(&mut self, into: &mut [u8]) -> nix::Result<bool>;
    /// Makes sure that the peer learns of what was sent and received.
    fn flush(&mut self) -> nix::Result<bool>;
    /// Whether any byte has moved since it was last asked.
    fn take_progress(&mut self) -> bool;
    /// Asks to be woken. The caller must try once more before it sleeps.
    fn arm(&mut self);
    fn descriptor(&self, direction: Direction) -> PollFd<'_>;
    /// Undoes [`Link::arm`], and looks whether the peer is still there.
    fn disarm(&mut self);
    /// What is behind an `EIO`.
    fn failure(&self) -> Option<Error> {
        None
    }
}
