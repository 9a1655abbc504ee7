//! Registered memory counts against `ulimit -l`.

use memmap2::MmapOptions;
use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::{ErrorKind, Result};

/// One for collectives, and one in each direction for messages.
const LINKS_PER_PEER: usize = 3;
/// A rank that makes more links than its limit allows uses TCP for the rest.
const USUAL_LINKS: usize = 32;

/// Raises the limit as far as it goes, and fails if that is too little.
pub fn ensure_room(bytes_per_link: usize, distant_ranks: usize) -> Result<()> {
    let _ = getrlimit(Resource::RLIMIT_MEMLOCK).and_then(|(_, most)| setrlimit(Resource::RLIMIT_MEMLOCK, most, most));
    let wanted = bytes_per_link * (LINKS_PER_PEER * distant_ranks).min(USUAL_LINKS);
    // The kernel is asked, because a capability can lift the limit. No page is touched.
    let memory = MmapOptions::new().len(wanted).no_reserve_swap().map_anon()?;
    // SAFETY: the range is that of the mapping.
    let outcome = Errno::result(unsafe { libc::mlock2(memory.as_ptr().cast(), wanted, libc::MLOCK_ONFAULT) });
    match outcome {
        Err(Errno::ENOMEM | Errno::EPERM) => {
            Err(ErrorKind::System.because(format!("RDMA wants to lock {} KiB{}", wanted >> 10, limit())))
        }
        _ => Ok(()),
    }
}

/// The end of a sentence, which is empty if there is no limit.
pub fn limit() -> String {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|(soft, _)| *soft != RLIM_INFINITY);
    limit.map(|(soft, _)| format!(", and ulimit -l is {}", soft >> 10)).unwrap_or_default()
}
