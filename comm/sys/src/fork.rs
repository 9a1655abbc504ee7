//! Keeps the library's descriptors out of forked children. A data loader's worker would otherwise hold a dead
//! rank's connections open, and its peers would never notice the death.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::libc;

/// A bit for each descriptor, up to Linux's default ceiling. A lock could be held at the moment of a fork.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Tells the process that made it from that process's forked children.
#[derive(Debug, Clone, Copy)]
pub struct OwningProcess(usize);

impl OwningProcess {
    pub fn here() -> OwningProcess {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) });
        OwningProcess(FORKS.load(Relaxed))
    }

    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn enter_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in PRIVATE.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: its owner knows by its origin that it is gone.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}

/// A descriptor that is closed in forked children. Its owner must not use it there.
#[derive(Debug)]
pub struct PrivateFd {
    raw: RawFd,
    origin: OwningProcess,
}

impl PrivateFd {
    pub fn new(descriptor: impl Into<OwnedFd>) -> PrivateFd {
        let private = PrivateFd { origin: OwningProcess::here(), raw: descriptor.into().into_raw_fd() };
        WORDS_USED.fetch_max(private.raw as usize / 64 + 1, Relaxed);
        private.word().map(|word| word.fetch_or(1 << (private.raw % 64), Relaxed));
        private
    }

    fn word(&self) -> Option<&AtomicU64> {
        PRIVATE.get(self.raw as usize / 64)
    }
}

impl AsRawFd for PrivateFd {
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until this value is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.word().map(|word| word.fetch_and(!(1 << (self.raw % 64)), Relaxed));
            // SAFETY: this value owns it.
            unsafe { libc::close(self.raw) };
        }
    }
}
