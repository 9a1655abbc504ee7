//! The thread that answers a rank's listener and reads its control connections. It carries no data.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rsrun_sys::fork::PrivateFd;

use super::connections::{Connections, ControlMessage, DialledLink, LinkOpening, Purpose, RankAddresses};
use super::listener::{Incoming, Listener};
use super::rdma::handshake::{self, Answering};
use super::socket;
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result, background};

/// A control connection, and a link for each purpose.
const CONNECTIONS_FROM_A_PEER: usize = 8;

/// With the caller's rank.
type RdmaCall = (usize, Purpose, Answering);

/// Owns the thread that listens for this rank.
pub struct Mesh {
    pub connections: Arc<Connections>,
    watcher: Option<JoinHandle<()>>,
}

impl Mesh {
    pub fn new(
        rank: usize,
        directory: Vec<RankAddresses>,
        listener: Listener,
        single_copy: bool,
        limits: WaitLimits,
    ) -> Result<Mesh> {
        let connections = Arc::new(Connections::new(rank, directory, listener.secret, single_copy, limits)?);
        let watched = connections.clone();
        let watcher = Some(background::spawn("rsrun-watcher", move || listen(&watched, listener))?);
        let ranks = connections.layout.ranks();
        let mesh = Mesh { connections, watcher };
        // This ring brings the reason for a failure even to ranks that have not yet talked to anyone.
        let mut neighbours =
            [rank + 1, rank + ranks - 1].into_iter().map(|peer| peer % ranks).filter(|&peer| peer != rank);
        neighbours.try_for_each(|peer| mesh.connections.watch(peer)).map(|()| mesh)
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.connections.state().is_closing = true;
        self.connections.watcher_waker.wake();
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}

fn listen(connections: &Connections, mut listener: Listener) {
    let mut unfinished_lines = HashMap::<RawFd, Vec<u8>>::new();
    let mut rdma_calls = Vec::<RdmaCall>::new();
    while !connections.state().is_closing {
        let controls = connections.state().controls.clone();
        let sockets =
            controls.iter().map(|(_, socket)| &**socket).chain(rdma_calls.iter().map(|(.., call)| &call.socket));
        let sockets = sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        let mut descriptors: Vec<_> =
            sockets.chain(listener.descriptors()).chain([connections.watcher_waker.descriptor()]).collect();
        let _ = poll(&mut descriptors, PollTimeout::NONE);
        let ready: Vec<bool> = descriptors.iter().map(|descriptor| descriptor.any() != Some(false)).collect();
        connections.watcher_waker.reset();

        // The listener comes first, so that a peer's last link is known before its departure.
        let admitted = admit_all(connections, &mut listener, &mut rdma_calls);
        if let Err(error) = admitted.and_then(|()| answer_all(connections, &mut rdma_calls)) {
            return connections.fail(&error);
        }
        for ((peer, socket), _) in controls.iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            if !read_notices(connections, *peer, socket, unfinished_lines.entry(socket.as_raw_fd()).or_default()) {
                unfinished_lines.remove(&socket.as_raw_fd());
                connections.state().controls.retain(|(_, other)| !Arc::ptr_eq(other, socket));
                // Both ranks may have dialled, and the last words may be on the other connection.
                if connections.state().controls.iter().all(|(other, _)| other != peer) {
                    connections.note_departure(*peer, None);
                }
            }
        }
    }
}

fn admit_all(connections: &Connections, listener: &mut Listener, rdma_calls: &mut Vec<RdmaCall>) -> Result<()> {
    let expected = CONNECTIONS_FROM_A_PEER * connections.layout.ranks();
    while let Some(Incoming { payload: LinkOpening { rank, purpose, offers_rdma }, socket, attachment }) =
        listener.admit(expected)?
    {
        match purpose {
            None => connections.add_control(rank, socket),
            Some(purpose) if offers_rdma => rdma_calls.push((rank, purpose, Answering::new(socket))),
            Some(purpose) => connections.add_arrival(rank, purpose, DialledLink::Socket(socket, attachment)),
        }
    }
    Ok(())
}

fn answer_all(connections: &Connections, rdma_calls: &mut Vec<RdmaCall>) -> Result<()> {
    let Some(rdma) = connections.rdma.get() else { return Ok(()) };
    for (peer, purpose, mut call) in std::mem::take(rdma_calls) {
        match call.advance(&*rdma.network) {
            Ok(false) => rdma_calls.push((peer, purpose, call)),
            Ok(true) => connections.add_arrival(
                peer,
                purpose,
                DialledLink::Link(handshake::into_link(call.socket, call.endpoint)?),
            ),
            // The control connection tells of the caller's end.
            Err(_) => {}
        }
    }
    Ok(())
}

/// Returns whether the connection is still open.
fn read_notices(connections: &Connections, peer: usize, socket: &PrivateFd, heard: &mut Vec<u8>) -> bool {
    let mut part = [0; 1024];
    let Ok(bytes) = socket::receive(socket, &mut part) else { return false };
    heard.extend(&part[..bytes]);
    while let Some(end) = heard.iter().position(|&byte| byte == b'\n') {
        match serde_json::from_slice(heard.drain(..=end).as_slice()) {
            Ok(ControlMessage::CloseNotice(close_notice)) => connections.note_departure(peer, Some(close_notice)),
            Ok(ControlMessage::Failure { is_misuse, text }) => {
                let kind = if is_misuse { ErrorKind::InvalidUsage } else { ErrorKind::Remote };
                connections.spread(kind.because(&text), ControlMessage::Failure { is_misuse, text });
            }
            Err(_) => return false,
        }
    }
    true
}
