//! A way to reach a rank that needs neither the other ranks nor the communicator's connections, which a failure
//! may have left in the middle of a message. It is a listener, whose messages the kernel keeps until they are read.

use std::net::SocketAddr;
use std::time::Duration;

use rsrun_sys::fork::PrivateFd;
use rsrun_sys::random;
use serde::{Deserialize, Serialize};

use crate::bootstrap::own_host;
use crate::host::HostExecutor;
use crate::transport::listener::{self, Incoming, Listener};
use crate::transport::socket::{self, SocketAddress};
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result, UniqueId};

/// The receiver's kernel answers, however late the receiver is.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct SideMessage {
    sender: usize,
    subject: String,
    id: Option<UniqueId>,
}

pub struct SideChannel {
    rank: usize,
    listener: Listener,
    /// With the secret of each rank's listener.
    addresses: Vec<(SocketAddr, u128)>,
    messages: Vec<Incoming<SideMessage>>,
}

impl SideChannel {
    /// All ranks call this together.
    pub fn open(host: &mut HostExecutor) -> Result<SideChannel> {
        let (listener, address) = socket::listen_on_network(&own_host())?;
        let secret = random::secret()?;
        let addresses = host.share(&(address, secret))?;
        Ok(SideChannel {
            rank: host.rank(),
            listener: Listener::new(vec![listener], secret),
            addresses,
            messages: Vec::new(),
        })
    }

    /// Returns the connection that carried the message.
    pub fn send(&self, receiver: usize, subject: &str, id: Option<UniqueId>, limits: &WaitLimits) -> Result<PrivateFd> {
        let (address, secret) = self.addresses[receiver];
        let whom = format!("rank {receiver}");
        let message = SideMessage { sender: self.rank, subject: subject.into(), id };
        let gone = || ErrorKind::Remote.because(format!("cannot reach {whom} at {address}: it has exited or aborted"));
        let limits = WaitLimits { timeout: Some(CONNECT_TIMEOUT), ..limits.clone() };
        listener::connect(SocketAddress::Network(address), secret, &message, None, &limits, &whom)?.ok_or_else(gone)
    }

    /// `subject` completes "waiting for the sender to".
    pub fn receive(
        &mut self,
        sender: usize,
        subject: &str,
        limits: &WaitLimits,
    ) -> Result<(Option<UniqueId>, PrivateFd)> {
        let is_it =
            |message: &Incoming<SideMessage>| message.payload.sender == sender && message.payload.subject == subject;
        loop {
            if let Some(index) = self.messages.iter().position(is_it) {
                let Incoming { payload, socket, .. } = self.messages.remove(index);
                return Ok((payload.id, socket));
            }
            match self.listener.admit(self.addresses.len())? {
                Some(message) => self.messages.push(message),
                None => limits
                    .wait(&mut Vec::from_iter(self.listener.descriptors()), || format!("rank {sender} to {subject}"))?,
            }
        }
    }
}
