//! A link between nodes. Small frames share system calls; large ones go straight to and from the caller's memory.

use std::mem::{take, transmute};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};
use rsrun_sys::fork::PrivateFd;

use super::{Header, Link, socket};
use crate::Direction;

const HEADER_BYTES: usize = size_of::<Header>();
/// Copying this much costs about as much as a system call.
const BATCH_BYTES: usize = 32 << 10;

pub struct TcpLink {
    socket: PrivateFd,
    /// What must go out before any payload that is still in the caller's memory.
    outbox: Vec<u8>,
    /// How much of such a payload has gone.
    sent: Option<usize>,
    inbox: Vec<u8>,
    /// The part of the inbox that is filled and not yet used.
    start: usize,
    end: usize,
    header: Option<Header>,
    /// How much of the payload is already in the caller's memory.
    received: usize,
    progress: bool,
}

impl TcpLink {
    pub fn new(socket: PrivateFd) -> TcpLink {
        let outbox = Vec::new();
        let inbox = Vec::new();
        TcpLink { socket, outbox, sent: None, inbox, start: 0, end: 0, header: None, received: 0, progress: false }
    }

    /// Sends the outbox and then `payload`. Returns how much of the payload went.
    fn write(&mut self, payload: &[u8]) -> nix::Result<usize> {
        let bytes = socket::send(&self.socket, [&self.outbox, payload])?;
        self.progress |= bytes > 0;
        Ok(bytes - self.outbox.drain(..bytes.min(self.outbox.len())).len())
    }

    /// Tries to have `bytes` in the inbox.
    fn fill(&mut self, bytes: usize) -> nix::Result<bool> {
        if self.end - self.start < bytes {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            let wanted = bytes.max(BATCH_BYTES + HEADER_BYTES);
            self.inbox.resize(self.inbox.len().max(wanted), 0);
            let new = socket::receive(&self.socket, &mut self.inbox[self.end..wanted])?;
            self.progress |= new > 0;
            self.end += new;
        }
        Ok(self.end - self.start >= bytes)
    }

    fn payload_bytes(&self) -> usize {
        self.header.expect("the header comes first").bytes
    }
}

impl Link for TcpLink {
    fn send(&mut self, label: [u64; 3], payload: &[u8], _: bool) -> nix::Result<bool> {
        if self.sent.is_none() {
            // SAFETY: a header is four words without padding.
            self.outbox
                .extend(unsafe { transmute::<Header, [u8; HEADER_BYTES]>(Header { label, bytes: payload.len() }) });
            if self.outbox.len() + payload.len() <= BATCH_BYTES {
                self.outbox.extend(payload);
                return Ok(true);
            }
        }
        let before = self.sent.unwrap_or(0);
        let sent = before + self.write(&payload[before..])?;
        self.sent = (sent < payload.len()).then_some(sent);
        Ok(self.sent.is_none())
    }

    fn header(&mut self) -> nix::Result<Option<Header>> {
        if self.header.is_none() && self.fill(HEADER_BYTES)? {
            // SAFETY: the inbox holds that many bytes, and any bytes are a header.
            self.header = Some(unsafe { self.inbox[self.start..].as_ptr().cast::<Header>().read_unaligned() });
            self.start += HEADER_BYTES;
        }
        Ok(self.header)
    }

    fn view(&mut self) -> nix::Result<Option<usize>> {
        Ok(self.fill(self.payload_bytes())?.then(|| self.inbox[self.start..].as_ptr() as usize))
    }

    fn release(&mut self) {
        self.start += self.payload_bytes();
        self.header = None;
        self.progress = true;
    }

    fn receive(&mut self, into: &mut [u8]) -> nix::Result<bool> {
        let at_hand = (self.end - self.start).min(into.len() - self.received);
        into[self.received..][..at_hand].copy_from_slice(&self.inbox[self.start..][..at_hand]);
        self.start += at_hand;
        self.received += at_hand;
        if self.received < into.len() {
            let new = socket::receive(&self.socket, &mut into[self.received..])?;
            self.progress |= new > 0;
            self.received += new;
        }
        if self.received == into.len() {
            self.header = None;
            self.received = 0;
            self.progress = true;
        }
        Ok(self.header.is_none())
    }

    fn flush(&mut self) -> nix::Result<bool> {
        if !self.outbox.is_empty() {
            self.write(&[])?;
        }
        Ok(self.outbox.is_empty())
    }

    fn take_progress(&mut self) -> bool {
        take(&mut self.progress)
    }

    fn arm(&mut self) {}

    fn descriptor(&self, direction: Direction) -> PollFd<'_> {
        let event = if direction == Direction::Send { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        PollFd::new(self.socket.as_fd(), event)
    }

    fn disarm(&mut self) {}
}
