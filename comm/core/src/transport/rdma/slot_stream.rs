//! Makes a stream of bytes of an endpoint's slots.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rsrun_sys::fork::PrivateFd;

use super::endpoint::Endpoint;
use crate::transport::stream::ByteStream;
use crate::{Direction, Error, Result};

/// How far the socket's end and the last of the data may lag behind each other.
const LAG: Duration = Duration::from_millis(250);

pub struct SlotStream {
    /// Nothing more is sent on it. It is closed first, so that the peer takes a plug-in's errors for our end.
    socket: PrivateFd,
    /// Of the socket and the endpoint's descriptors.
    epoll: PrivateFd,
    endpoint: Box<dyn Endpoint>,
    /// How much of the filled slot has been read.
    read: usize,
    /// When the socket's end was seen, or data last came after it.
    gone_since: Option<Instant>,
    failure: Option<Error>,
}

impl SlotStream {
    pub fn new(socket: PrivateFd, endpoint: Box<dyn Endpoint>) -> Result<SlotStream> {
        let watch = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for descriptor in endpoint.descriptors().into_iter().chain([socket.as_fd()]) {
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            std::io::Result::Ok(PrivateFd::new(epoll.0))
        };
        Ok(SlotStream { epoll: watch()?, socket, endpoint, read: 0, gone_since: None, failure: None })
    }

    fn progress(&mut self) {
        if self.failure.is_none()
            && let Err(error) = self.endpoint.progress()
        {
            self.failure = Some(error);
            self.look_for_end(LAG);
        }
    }

    fn look_for_end(&mut self, limit: Duration) {
        let limit = PollTimeout::try_from(limit).expect("it is short");
        if self.gone_since.is_none() && poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], limit) == Ok(1)
        {
            self.gone_since = Some(Instant::now());
        }
    }

    fn health(&self) -> nix::Result<()> {
        match (self.gone_since, &self.failure) {
            (Some(_), _) => Err(Errno::EPIPE),
            (None, Some(_)) => Err(Errno::EIO),
            (None, None) => Ok(()),
        }
    }
}

impl ByteStream for SlotStream {
    fn write(&mut self, mut parts: [&[u8]; 2]) -> nix::Result<usize> {
        if self.endpoint.free_slot().is_none() {
            self.progress();
        }
        self.health()?;
        let mut written = 0;
        while parts.iter().any(|part| !part.is_empty())
            && let Some(slot) = self.endpoint.free_slot()
        {
            let mut filled = 0;
            for part in &mut parts {
                let (now, later) = part.split_at(part.len().min(slot.len() - filled));
                slot[filled..][..now.len()].copy_from_slice(now);
                filled += now.len();
                *part = later;
            }
            self.endpoint.post(filled);
            written += filled;
        }
        Ok(written)
    }

    fn read(&mut self, into: &mut [u8]) -> nix::Result<usize> {
        if self.endpoint.filled_slot().is_none() {
            self.progress();
        }
        let mut copied = 0;
        while copied < into.len()
            && let Some(slot) = self.endpoint.filled_slot()
        {
            let bytes = (slot.len() - self.read).min(into.len() - copied);
            into[copied..][..bytes].copy_from_slice(&slot[self.read..][..bytes]);
            copied += bytes;
            self.read += bytes;
            if self.read == slot.len() {
                self.read = 0;
                self.endpoint.release();
            }
        }
        match &mut self.gone_since {
            Some(since) if copied > 0 => *since = Instant::now(),
            Some(since) if self.failure.is_none() && since.elapsed() < LAG => {}
            _ if copied == 0 => self.health()?,
            _ => {}
        }
        Ok(copied)
    }

    fn descriptor(&self, _: Direction) -> PollFd<'_> {
        PollFd::new(self.epoll.as_fd(), PollFlags::POLLIN)
    }

    fn flush(&mut self) -> nix::Result<bool> {
        if !self.endpoint.is_delivered() {
            self.progress();
        }
        // A peer that has read it all may be gone before its adapter's receipt is here.
        if self.endpoint.is_delivered() || self.gone_since.is_some() {
            return Ok(true);
        }
        self.health().map(|()| false)
    }

    fn arm(&mut self) {
        self.endpoint.arm();
    }

    fn disarm(&mut self) {
        self.endpoint.disarm();
        self.look_for_end(Duration::ZERO);
    }

    fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }
}
