//! The thread that answers a rank's listener and reads its control connections. It carries no data.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rsrun_sys::fork::PrivateFd;

use super::connections::{Connections, Contact, ControlMessage, PeerIdentity};
use super::listener::Listener;
use super::socket;
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result, background};

/// A control connection and two links.
const CONNECTIONS_FROM_A_PEER: usize = 3;

/// Owns the thread that listens for this rank.
pub struct Mesh {
    pub connections: Arc<Connections>,
    watcher: Option<JoinHandle<()>>,
}

impl Mesh {
    pub fn new(
        rank: usize,
        directory: Vec<Contact>,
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
    while !connections.state().is_closing {
        let controls = connections.state().controls.clone();
        let sockets = controls.iter().map(|(_, socket)| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        let mut descriptors: Vec<_> =
            sockets.chain(listener.descriptors()).chain([connections.watcher_waker.descriptor()]).collect();
        let _ = poll(&mut descriptors, PollTimeout::NONE);
        let ready: Vec<bool> = descriptors.iter().map(|descriptor| descriptor.any() != Some(false)).collect();
        connections.watcher_waker.reset();

        // The listener comes first, so that a peer's last link is known before its departure.
        if let Err(error) = admit_all(connections, &mut listener) {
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

fn admit_all(connections: &Connections, listener: &mut Listener) -> Result<()> {
    while let Some(caller) = listener.admit::<PeerIdentity>(CONNECTIONS_FROM_A_PEER * connections.layout.ranks())? {
        match caller.payload {
            (peer, None) => connections.add_control(peer, caller.socket),
            (peer, Some(purpose)) => {
                connections.state().arrivals.insert((peer, purpose), caller);
                connections.waker(purpose).wake();
            }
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
