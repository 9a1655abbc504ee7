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

use super::socket::{self, SocketAddress};
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result};

/// There is room for a unique id.
pub const HANDSHAKE_BYTES: usize = 768;
const HANDSHAKE_START: &[u8] = br#"{"secret":"#;
/// Connections that have not introduced themselves, beyond those expected. The oldest make room.
const MAX_UNVERIFIED: usize = 64;

#[derive(Serialize, Deserialize)]
struct Handshake<T> {
    secret: u128,
    payload: T,
}

pub struct Incoming<T> {
    pub payload: T,
    pub socket: PrivateFd,
    pub attachment: Option<OwnedFd>,
}

/// JSON followed by blanks.
pub fn padded<const N: usize>(value: &impl Serialize) -> [u8; N] {
    let mut bytes = [b' '; N];
    serde_json::to_writer(&mut bytes[..], value).expect("the value has a bounded size");
    bytes
}

/// Connects to a listener. `None` if it is no longer there.
pub fn connect(
    address: SocketAddress,
    secret: u128,
    payload: &impl Serialize,
    attachment: Option<OwnedFd>,
    limits: &WaitLimits,
    whom: &str,
) -> Result<Option<PrivateFd>> {
    let Some(stream) = socket::connect(address, limits, whom)? else { return Ok(None) };
    let handshake = padded::<HANDSHAKE_BYTES>(&Handshake { secret, payload });
    // A new socket has room for all of it.
    match descriptors::send(&stream, &handshake, attachment.as_ref().map(AsFd::as_fd)) {
        Ok(_) => Ok(Some(stream)),
        Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(None),
        Err(error) => Err(ErrorKind::System.because(format!("cannot write to {whom}: {}", error.desc()))),
    }
}

pub struct Listener {
    listeners: Vec<PrivateFd>,
    pub secret: u128,
    unverified_queue: VecDeque<Incoming<Vec<u8>>>,
}

impl Listener {
    pub fn new(listeners: Vec<PrivateFd>, secret: u128) -> Listener {
        Listener { listeners, secret, unverified_queue: VecDeque::new() }
    }

    /// What to wait on when [`Listener::admit`] has nobody.
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.listeners.iter().chain(self.unverified_queue.iter().map(|unverified| &unverified.socket));
        sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
    }

    /// `expected` is how many proper callers there can be at once.
    pub fn admit<T: DeserializeOwned>(&mut self, expected: usize) -> Result<Option<Incoming<T>>> {
        let mut unheard = self.unverified_queue.len();
        loop {
            let mut unverified = if unheard > 0 {
                unheard -= 1;
                self.unverified_queue.pop_front().expect("they were counted")
            } else if let Some(socket) = self.accept()? {
                Incoming { payload: Vec::new(), socket, attachment: None }
            } else {
                return Ok(None);
            };
            match unverified.listen() {
                Err(Errno::EAGAIN) => {
                    self.unverified_queue
                        .drain(..self.unverified_queue.len().saturating_sub(expected + MAX_UNVERIFIED));
                    self.unverified_queue.push_back(unverified);
                }
                Err(_) => {}
                Ok(()) => {
                    let Incoming { payload, socket, attachment } = unverified;
                    let handshake = serde_json::from_slice::<Handshake<T>>(&payload).ok();
                    if let Some(Handshake { payload, .. }) =
                        handshake.filter(|handshake| handshake.secret == self.secret)
                    {
                        return Ok(Some(Incoming { payload, socket, attachment }));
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

impl Incoming<Vec<u8>> {
    /// Reads the handshake and no further. `EAGAIN` if there is more to come.
    fn listen(&mut self) -> nix::Result<()> {
        while self.payload.len() < HANDSHAKE_BYTES {
            let mut part = [0; HANDSHAKE_BYTES];
            let Received { bytes, attachment, .. } =
                descriptors::receive::<()>(&self.socket, &mut part[self.payload.len()..])?;
            self.attachment = attachment.or(self.attachment.take());
            self.payload.extend(&part[self.payload.len()..][..bytes]);
            if bytes == 0 || self.payload.iter().zip(HANDSHAKE_START).any(|(heard, proper)| heard != proper) {
                return Err(Errno::EPROTO);
            }
        }
        Ok(())
    }
}
