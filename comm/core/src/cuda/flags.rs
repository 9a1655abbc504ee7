//! A rank's status, and the flags that it waits for. They are in host memory, which the ranks of a node map and
//! which the host can read and write without CUDA. Ranks that wait only in kernels use a copy of the flags instead.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use rsrun_kernels::cuda::{DISTANT, Flag, HostStatus, LANES, LOST, MISMATCH};
use rsrun_sys::shared_memory::{self, SharedMemory};

use super::parameters::describe;
use crate::{Direction, Error, ErrorKind, Result, agent, log};

/// A collective alternates between this many slots for each peer. The lanes of sends and receives come after them.
pub const SLOTS: usize = 2;
/// Algorithm files have lanes of their own, because sends and receives are not ordered with collectives.
pub const FIRST_PLAN_LANE: usize = SLOTS + LANES;
pub const FLAGS_PER_KIND: usize = FIRST_PLAN_LANE + LANES;
/// The flags that are about one peer.
pub type PeerFlags = [[Flag; FLAGS_PER_KIND]; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FlagKind {
    /// The peer has filled its slot in our inbox.
    Filled,
    /// Our slot in the peer's inbox may be written.
    Free,
}

impl FlagKind {
    /// The flag that a side awaits, and the one that it sets.
    pub fn of(direction: Direction) -> (FlagKind, FlagKind) {
        if direction == Direction::Send {
            (FlagKind::Free, FlagKind::Filled)
        } else {
            (FlagKind::Filled, FlagKind::Free)
        }
    }
}

/// Where a peer's flags are on a flag table. The status is at 0.
pub fn offset_of_peer(peer: usize) -> usize {
    size_of::<HostStatus>().next_multiple_of(align_of::<Flag>()) + peer * size_of::<PeerFlags>()
}

pub fn offset_of_flag(kind: FlagKind, slot: usize) -> usize {
    (kind as usize * FLAGS_PER_KIND + slot) * size_of::<Flag>()
}

/// Lets the streams that wait for these flags through, for good.
pub fn let_streams_through(flags: &[Flag]) {
    for flag in flags {
        flag.set_upper.store(1, SeqCst);
        flag.delivered_upper.store(1, SeqCst);
    }
}

/// Flags begin like this.
pub fn mark_slots_free(flags: &PeerFlags) {
    for flag in &flags[FlagKind::Free as usize] {
        flag.set.store(1, SeqCst);
        flag.delivered.store(1, SeqCst);
    }
}

/// What a rank waits for and can fail by, beyond its node.
pub trait RemoteWaits: Send + Sync {
    fn abort(&self);
    fn note_loss_on_node(&self);
    fn failure(&self) -> Option<Error>;
    /// Why a peer counts as gone, if it is the way to it that has failed.
    fn broken_link(&self, rank: usize) -> Option<Error>;
}

/// Its peers are numbered by their places on the node.
pub struct FlagTable {
    memory: SharedMemory,
    /// The descriptor by which peers open the flag table. They take the rank to be gone once it is closed.
    presence: Mutex<Option<OwnedFd>>,
    pub path: PathBuf,
    rank: usize,
    members: Vec<usize>,
    failure: OnceLock<Error>,
    pub remote: OnceLock<Arc<dyn RemoteWaits>>,
}

impl FlagTable {
    /// `members` are the node's ranks.
    pub fn new(rank: usize, members: Vec<usize>) -> Result<FlagTable> {
        let memory = SharedMemory::create(offset_of_peer(members.len()))?;
        let presence = memory.as_fd().try_clone_to_owned()?;
        let path = shared_memory::path_of(&presence);
        let presence = Mutex::new(Some(presence));
        let flag_table =
            FlagTable { memory, presence, path, rank, members, failure: OnceLock::new(), remote: OnceLock::new() };
        (0..flag_table.members.len()).for_each(|peer| mark_slots_free(flag_table.flags(peer)));
        Ok(flag_table)
    }

    /// Ends every wait for good.
    pub fn abort(&self) {
        self.status().aborted.store(1, SeqCst);
        (0..self.members.len()).for_each(|peer| let_streams_through(self.flags(peer).as_flattened()));
        self.remote.get().inspect(|remote| remote.abort());
        self.presence.lock().unwrap().take();
    }

    pub fn is_aborted(&self) -> bool {
        self.status().aborted.load(Relaxed) != 0
    }

    /// That is no failure yet, because the peer may have finished. A kernel that still needs it makes a report.
    pub fn mark_gone(&self, peer: usize) {
        self.status().gone.fetch_or(1 << peer, SeqCst);
        let_streams_through(self.flags(peer).as_flattened());
        self.remote.get().inspect(|remote| remote.note_loss_on_node());
    }

    /// The first failure that a kernel has reported. Whoever finds it first prints it.
    pub fn health(&self) -> Result<()> {
        let found = self.failure.get().cloned().or_else(|| self.find_failure());
        let report = |failure: Error| {
            log::warn(&failure.message);
            agent::tell_of_failure(&failure, true);
            failure
        };
        found.map_or(Ok(()), |failure| Err(self.failure.get_or_init(|| report(failure)).clone()))
    }

    fn flags(&self, peer: usize) -> &PeerFlags {
        assert!(peer < self.members.len());
        // SAFETY: they are aligned and within the mapping, and hold only atomics.
        unsafe { &*self.memory.as_ptr().add(offset_of_peer(peer)).cast() }
    }

    fn find_failure(&self) -> Option<Error> {
        let rank = self.rank;
        let errors = &self.status().errors;
        let first_with = |cause| {
            let mut reports = errors[..self.members.len()].iter().chain(errors.last());
            let report = reports.find(|report| report.cause.load(Acquire) == cause)?;
            let peer = report.peer.load(Relaxed) as usize;
            Some((report, peer.checked_sub(DISTANT as usize).unwrap_or_else(|| self.members[peer])))
        };
        let mismatch = first_with(MISMATCH).map(|(report, peer)| {
            let [ours, theirs] = [&report.ours, &report.theirs].map(|call| describe(call.load(Relaxed)));
            ErrorKind::InvalidUsage.because(format!("rank {rank} is in {ours}, but rank {peer} is in {theirs}"))
        });
        mismatch.or_else(|| self.remote.get()?.failure()).or_else(|| {
            let (_, peer) = first_with(LOST)?;
            Some(ErrorKind::Remote.because(match self.remote.get().and_then(|remote| remote.broken_link(peer)) {
                Some(reason) => {
                    format!("the connection to rank {peer} failed while rank {rank} waited for it: {reason}")
                }
                None => format!(
                    "rank {peer} closed its connection while rank {rank} waited for it: it has exited or aborted"
                ),
            }))
        })
    }

    fn status(&self) -> &HostStatus {
        // SAFETY: it is at the start of the mapping, and holds only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }
}
