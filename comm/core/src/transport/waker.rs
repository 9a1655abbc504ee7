//! Wakes a thread that sleeps in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rsrun_sys::fork::PrivateFd;

pub struct Waker(PrivateFd);

impl Waker {
    pub fn new() -> io::Result<Waker> {
        Ok(Waker(PrivateFd::new(OwnedFd::from(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))))
    }

    pub fn wake(&self) {
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
