//! Listeners at which no silent or foreign connection can hold up the expected ones. Every connection opens with
//! the communicator's secret and a word on what it is for; others are dropped.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::accept4;
use rsrun_sys::descriptors::{self, Received};
use rsrun_sys::fork::PrivateFd;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::socket::{self, Address};
use crate::bootstrap::padded;
use crate::wait::Patience;
use crate::{ErrorKind, Result};

/// There is room for a unique id.
pub const OPENING_BYTES: usize = 768;
const OPENING_START: &[u8] = br#"{"secret":"#;
/// Connections that have not introduced themselves, beyond those expected. The oldest make room.
const MAX_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Opening<T> {
    secret: u128,
    says: T,
}

pub struct Guest<T> {
    pub says: T,
    pub socket: PrivateFd,
    pub attachment: Option<OwnedFd>,
}

/// Connects to a door. `None` if it is no longer there.
pub fn knock(
    address: Address,
    secret: u128,
    says: &impl Serialize,
    attachment: Option<OwnedFd>,
    patience: &Patience,
    whom: &str,
) -> Result<Option<PrivateFd>> {
    let Some(stream) = socket::connect(address, patience, whom)? else { return Ok(None) };
    let opening = padded::<OPENING_BYTES>(&Opening { secret, says });
    // A new socket has room for all of it.
    match descriptors::send(&stream, &opening, attachment.as_ref().map(AsFd::as_fd)) {
        Ok(_) => Ok(Some(stream)),
        Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(None),
        Err(error) => Err(ErrorKind::System.because(format!("cannot write to {whom}: {}", error.desc()))),
    }
}

pub struct Door {
    listeners: Vec<PrivateFd>,
    pub secret: u128,
    strangers: VecDeque<Guest<Vec<u8>>>,
}

impl Door {
    pub fn new(listeners: Vec<PrivateFd>, secret: u128) -> Door {
        Door { listeners, secret, strangers: VecDeque::new() }
    }

    /// What to wait on when [`Door::admit`] has nobody.
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.listeners.iter().chain(self.strangers.iter().map(|stranger| &stranger.socket));
        sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
    }

    /// `expected` is how many proper callers there can be at once.
    pub fn admit<T: DeserializeOwned>(&mut self, expected: usize) -> Result<Option<Guest<T>>> {
        let mut unheard = self.strangers.len();
        loop {
            let mut stranger = if unheard > 0 {
                unheard -= 1;
                self.strangers.pop_front().expect("they were counted")
            } else if let Some(socket) = self.accept()? {
                Guest { says: Vec::new(), socket, attachment: None }
            } else {
                return Ok(None);
            };
            match stranger.listen() {
                Err(Errno::EAGAIN) => {
                    self.strangers.drain(..self.strangers.len().saturating_sub(expected + MAX_STRANGERS));
                    self.strangers.push_back(stranger);
                }
                Err(_) => {}
                Ok(()) => {
                    let Guest { says, socket, attachment } = stranger;
                    let opening = serde_json::from_slice::<Opening<T>>(&says).ok();
                    if let Some(Opening { says, .. }) = opening.filter(|opening| opening.secret == self.secret) {
                        return Ok(Some(Guest { says, socket, attachment }));
                    }
                }
            }
        }
    }

    fn accept(&self) -> Result<Option<PrivateFd>> {
        for listener in &self.listeners {
            match accept4(listener, socket::FLAGS) {
                Ok(accepted) => return Ok(Some(PrivateFd::new(accepted))),
                Err(error @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::ENOBUFS)) => {
                    return Err(ErrorKind::System.because(format!("cannot accept a connection: {}", error.desc())));
                }
                // Nobody is there, or it was the caller who failed.
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

impl Guest<Vec<u8>> {
    /// Reads the opening and no further. `EAGAIN` if there is more to come.
    fn listen(&mut self) -> nix::Result<()> {
        while self.says.len() < OPENING_BYTES {
            let mut part = [0; OPENING_BYTES];
            let Received { bytes, attachment, .. } =
                descriptors::receive::<()>(&self.socket, &mut part[self.says.len()..])?;
            self.attachment = attachment.or(self.attachment.take());
            self.says.extend(&part[self.says.len()..][..bytes]);
            if bytes == 0 || self.says.iter().zip(OPENING_START).any(|(heard, proper)| heard != proper) {
                return Err(Errno::EPROTO);
            }
        }
        Ok(())
    }
}
