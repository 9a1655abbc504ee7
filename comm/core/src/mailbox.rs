//! A way to reach a rank that needs neither the other ranks nor the communicator's connections, which a failure
//! may have left in the middle of a message. It is a door, and the kernel keeps letters until they are collected.

use std::net::SocketAddr;
use std::time::Duration;

use rsrun_sys::fork::PrivateFd;
use rsrun_sys::random;
use serde::{Deserialize, Serialize};

use crate::bootstrap::own_host;
use crate::host::HostExecutor;
use crate::transport::door::{self, Door, Guest};
use crate::transport::socket::{self, Address};
use crate::wait::Patience;
use crate::{ErrorKind, Result, UniqueId};

/// The receiver's kernel answers, however late the receiver is.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Letter {
    sender: usize,
    subject: String,
    id: Option<UniqueId>,
}

pub struct Mailbox {
    rank: usize,
    door: Door,
    /// With the secret of each rank's door.
    addresses: Vec<(SocketAddr, u128)>,
    letters: Vec<Guest<Letter>>,
}

impl Mailbox {
    /// All ranks call this together.
    pub fn open(host: &mut HostExecutor) -> Result<Mailbox> {
        let ((listener, address), secret) = (socket::listen_on_network(&own_host())?, random::secret()?);
        let addresses = host.share(&(address, secret))?;
        Ok(Mailbox { rank: host.rank(), door: Door::new(vec![listener], secret), addresses, letters: Vec::new() })
    }

    /// Returns the connection that carried the letter.
    pub fn post(&self, receiver: usize, subject: &str, id: Option<UniqueId>, patience: &Patience) -> Result<PrivateFd> {
        let ((address, secret), whom) = (self.addresses[receiver], format!("rank {receiver}"));
        let letter = Letter { sender: self.rank, subject: subject.into(), id };
        let gone = || ErrorKind::Remote.because(format!("cannot reach {whom} at {address}: it has exited or aborted"));
        let patience = Patience { timeout: Some(CONNECT_TIMEOUT), ..patience.clone() };
        door::knock(Address::Network(address), secret, &letter, None, &patience, &whom)?.ok_or_else(gone)
    }

    /// `subject` completes "waiting for the sender to".
    pub fn collect(
        &mut self,
        sender: usize,
        subject: &str,
        patience: &Patience,
    ) -> Result<(Option<UniqueId>, PrivateFd)> {
        let is_it = |letter: &Guest<Letter>| letter.says.sender == sender && letter.says.subject == subject;
        loop {
            if let Some(index) = self.letters.iter().position(is_it) {
                let Guest { says, socket, .. } = self.letters.remove(index);
                return Ok((says.id, socket));
            }
            match self.door.admit(self.addresses.len())? {
                Some(letter) => self.letters.push(letter),
                None => patience
                    .wait(&mut Vec::from_iter(self.door.descriptors()), || format!("rank {sender} to {subject}"))?,
            }
        }
    }
}
