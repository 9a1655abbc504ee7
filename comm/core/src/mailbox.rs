//! A way to reach a rank that needs neither the other ranks nor the communicator's connections, which a failure
//! may have left in the middle of a message. It is a listener, and the kernel keeps letters until they are collected.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use crate::host::HostExecutor;
use crate::wait::Patience;
use crate::{ErrorKind, Result};

pub type Contents = [u8; 128];
type Secret = [u8; 16];

/// The receiver's secret, the sender and the subject.
const ENVELOPE_BYTES: usize = size_of::<Secret>() + 8;
const LETTER_BYTES: usize = ENVELOPE_BYTES + size_of::<Contents>();
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// Connections that have not finished a letter. The oldest make room.
const MAX_UNFINISHED: usize = 128;

pub struct Mailbox {
    rank: usize,
    listener: TcpListener,
    addresses: Vec<(SocketAddr, Secret)>,
    unfinished: Vec<(TcpStream, Vec<u8>)>,
    letters: Vec<(TcpStream, Vec<u8>)>,
}

impl Mailbox {
    /// All ranks call this together.
    pub fn open(host: &mut HostExecutor) -> Result<Mailbox> {
        let address = std::env::var("RSRUN_ADDRESS").unwrap_or("127.0.0.1".into());
        let listener = TcpListener::bind((address.as_str(), 0))?;
        listener.set_nonblocking(true)?;
        let mut secret = Secret::default();
        getrandom::fill(&mut secret).map_err(|error| ErrorKind::System.because(error.to_string()))?;
        let addresses = host.share(&(listener.local_addr()?, secret))?;
        Ok(Mailbox { rank: host.rank(), listener, addresses, unfinished: Vec::new(), letters: Vec::new() })
    }

    /// Returns the connection that carried the letter.
    pub fn post(&self, receiver: usize, subject: &str, contents: &Contents) -> Result<TcpStream> {
        let address = self.addresses[receiver].0;
        let mut stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).map_err(|error| {
            ErrorKind::Remote.because(format!("cannot reach rank {receiver} at {address}: {error}"))
        })?;
        stream.write_all(&[&self.envelope(self.rank, receiver, subject)[..], contents].concat())?;
        Ok(stream)
    }

    pub fn collect(&mut self, sender: usize, subject: &str, patience: &Patience) -> Result<(Contents, TcpStream)> {
        let envelope = self.envelope(sender, self.rank, subject);
        loop {
            self.take_in()?;
            if let Some(index) = self.letters.iter().position(|(_, letter)| letter.starts_with(&envelope)) {
                let (stream, letter) = self.letters.remove(index);
                return Ok((letter[ENVELOPE_BYTES..].try_into().expect("a letter has a fixed size"), stream));
            }
            let sockets = self.unfinished.iter().map(|(stream, _)| stream.as_fd()).chain([self.listener.as_fd()]);
            let mut sockets: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
            patience.wait(&mut sockets, || format!("rank {sender} to {subject}"))?;
        }
    }

    fn take_in(&mut self) -> Result<()> {
        match self.listener.accept() {
            Ok((stream, _)) => {
                stream.set_nonblocking(true)?;
                self.unfinished.drain(..self.unfinished.len().saturating_sub(MAX_UNFINISHED));
                self.unfinished.push((stream, Vec::new()));
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {}
            Err(error) => return Err(error.into()),
        }
        for (stream, mut heard) in std::mem::take(&mut self.unfinished) {
            let outcome = Read::take(&stream, (LETTER_BYTES - heard.len()) as u64).read_to_end(&mut heard);
            if outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                self.unfinished.push((stream, heard));
            } else if heard.len() == LETTER_BYTES && heard.starts_with(&self.addresses[self.rank].1) {
                self.letters.push((stream, heard));
            }
        }
        Ok(())
    }

    fn envelope(&self, sender: usize, receiver: usize, subject: &str) -> Vec<u8> {
        let mut hasher = DefaultHasher::new();
        (sender, subject).hash(&mut hasher);
        [&self.addresses[receiver].1[..], &hasher.finish().to_le_bytes()].concat()
    }
}
