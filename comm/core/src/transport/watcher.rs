//! The thread that answers a rank's door and reads its control connections. It carries no data.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rsrun_sys::fork::PrivateFd;

use super::door::Door;
use super::mesh::{Caller, Notice, Switchboard};
use super::socket;
use crate::{ErrorKind, Result};

/// A control connection and two links.
const CONNECTIONS_FROM_A_PEER: usize = 3;

pub fn run(board: &Switchboard, mut door: Door) {
    let mut unfinished_lines = HashMap::<RawFd, Vec<u8>>::new();
    while !board.state().is_closing {
        let controls = board.state().controls.clone();
        let sockets = controls.iter().map(|(_, socket)| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        let mut descriptors: Vec<_> =
            sockets.chain(door.descriptors()).chain([board.watcher_bell.descriptor()]).collect();
        let _ = poll(&mut descriptors, PollTimeout::NONE);
        let ready: Vec<bool> = descriptors.iter().map(|descriptor| descriptor.any() != Some(false)).collect();
        board.watcher_bell.silence();

        // The door comes first, so that a peer's last link is known before its departure.
        if let Err(error) = admit_all(board, &mut door) {
            return board.fail(&error);
        }
        for ((peer, socket), _) in controls.iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            if !read_notices(board, *peer, socket, unfinished_lines.entry(socket.as_raw_fd()).or_default()) {
                unfinished_lines.remove(&socket.as_raw_fd());
                board.state().controls.retain(|(_, other)| !Arc::ptr_eq(other, socket));
                // Both ranks may have dialled, and the last words may be on the other connection.
                if board.state().controls.iter().all(|(other, _)| other != peer) {
                    board.note_departure(*peer, None);
                }
            }
        }
    }
}

fn admit_all(board: &Switchboard, door: &mut Door) -> Result<()> {
    while let Some(guest) = door.admit::<Caller>(CONNECTIONS_FROM_A_PEER * board.layout.ranks())? {
        match guest.says {
            (peer, None) => board.add_control(peer, guest.socket),
            (peer, Some(purpose)) => {
                board.state().arrivals.insert((peer, purpose), guest);
                board.bell(purpose).ring();
            }
        }
    }
    Ok(())
}

/// Returns whether the connection is still open.
fn read_notices(board: &Switchboard, peer: usize, socket: &PrivateFd, heard: &mut Vec<u8>) -> bool {
    let mut part = [0; 1024];
    let Ok(bytes) = socket::receive(socket, &mut part) else { return false };
    heard.extend(&part[..bytes]);
    while let Some(end) = heard.iter().position(|&byte| byte == b'\n') {
        match serde_json::from_slice(heard.drain(..=end).as_slice()) {
            Ok(Notice::Farewell(farewell)) => board.note_departure(peer, Some(farewell)),
            Ok(Notice::Failure { is_misuse, text }) => {
                let kind = if is_misuse { ErrorKind::InvalidUsage } else { ErrorKind::Remote };
                board.spread(kind.because(&text), Notice::Failure { is_misuse, text });
            }
            Err(_) => return false,
        }
    }
    true
}
