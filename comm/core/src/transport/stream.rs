//! A link between nodes, made of a stream of bytes. Small frames share one write; large ones are written and read where
//! the caller has them.

use std::mem::{take, transmute};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};
use rsrun_sys::fork::PrivateFd;

use super::{FrameHeader, Link, socket};
use crate::{Direction, Error};

const HEADER_BYTES: usize = size_of::<FrameHeader>();
/// Copying this much costs about as much as a system call.
const BATCH_BYTES: usize = 32 << 10;

/// Nothing waits, and the methods mean what those of a [`Link`] do.
pub trait ByteStream: Send {
    /// Returns how many bytes there was room for.
    fn write(&mut self, parts: [&[u8]; 2]) -> nix::Result<usize>;
    /// Returns how many bytes were there.
    fn read(&mut self, into: &mut [u8]) -> nix::Result<usize>;
    fn descriptor(&self, direction: Direction) -> PollFd<'_>;
    fn flush(&mut self) -> nix::Result<bool> {
        Ok(true)
    }
    fn arm(&mut self) {}
    fn disarm(&mut self) {}
    fn failure(&self) -> Option<Error> {
        None
    }
}

/// A TCP socket.
impl ByteStream for PrivateFd {
    fn write(&mut self, parts: [&[u8]; 2]) -> nix::Result<usize> {
        socket::send(self, parts)
    }

    fn read(&mut self, into: &mut [u8]) -> nix::Result<usize> {
        socket::receive(self, into)
    }

    fn descriptor(&self, direction: Direction) -> PollFd<'_> {
        PollFd::new(self.as_fd(), if direction == Direction::Send { PollFlags::POLLOUT } else { PollFlags::POLLIN })
    }
}

pub struct StreamLink<S> {
    stream: S,
    /// What must go out before any payload that is still in the caller's memory.
    outbox: Vec<u8>,
    /// How much of such a payload has gone.
    sent: Option<usize>,
    inbox: Vec<u8>,
    /// The part of the inbox that is filled and not yet used.
    start: usize,
    end: usize,
    header: Option<FrameHeader>,
    /// How much of the payload is already in the caller's memory.
    received: usize,
    progress: bool,
}

impl<S: ByteStream + 'static> StreamLink<S> {
    pub fn over(stream: S) -> Box<dyn Link> {
        let outbox = Vec::new();
        let inbox = Vec::new();
        Box::new(StreamLink {
            stream,
            outbox,
            sent: None,
            inbox,
            start: 0,
            end: 0,
            header: None,
            received: 0,
            progress: false,
        })
    }

    /// Sends the outbox and then `payload`. Returns how much of the payload went.
    fn write(&mut self, payload: &[u8]) -> nix::Result<usize> {
        let bytes = self.stream.write([&self.outbox, payload])?;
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
            let new = self.stream.read(&mut self.inbox[self.end..wanted])?;
            self.progress |= new > 0;
            self.end += new;
        }
        Ok(self.end - self.start >= bytes)
    }

    fn payload_bytes(&self) -> usize {
        self.header.expect("the header comes first").bytes
    }
}

impl<S: ByteStream + 'static> Link for StreamLink<S> {
    fn send(&mut self, label: [u64; 3], payload: &[u8], _: bool) -> nix::Result<bool> {
        if self.sent.is_none() {
            // SAFETY: a header is four words without padding.
            self.outbox.extend(unsafe {
                transmute::<FrameHeader, [u8; HEADER_BYTES]>(FrameHeader { label, bytes: payload.len() })
            });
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

    fn header(&mut self) -> nix::Result<Option<FrameHeader>> {
        if self.header.is_none() && self.fill(HEADER_BYTES)? {
            // SAFETY: the inbox holds that many bytes, and any bytes are a header.
            self.header = Some(unsafe { self.inbox[self.start..].as_ptr().cast::<FrameHeader>().read_unaligned() });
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
            let new = self.stream.read(&mut into[self.received..])?;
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
        Ok(self.outbox.is_empty() && self.stream.flush()?)
    }

    fn take_progress(&mut self) -> bool {
        take(&mut self.progress)
    }

    fn arm(&mut self) {
        self.stream.arm();
    }

    fn descriptor(&self, direction: Direction) -> PollFd<'_> {
        self.stream.descriptor(direction)
    }

    fn disarm(&mut self) {
        self.stream.disarm();
    }

    fn failure(&self) -> Option<Error> {
        self.stream.failure()
    }
}
