//! Buffers that a rank has registered, so that its peers in other processes can work straight on them.
//!
//! Registering is not collective. The owner posts the allocation in shared memory, each peer maps it in the
//! background, and answers with the address that it got. Until all have, calls go through the inboxes.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rsrun_kernels::cuda::MAX_RANKS;
use rsrun_sys::shared_memory::SharedMemory;

use super::agree_on_success;
use super::board::Board;
use super::driver::Gpu;
use super::memory::{Allocation, IPC_HANDLE_BYTES, Mapping};
use super::order::LastCall;
use crate::host::HostExecutor;
use crate::wait::poll_until;
use crate::{Result, in_background, log};

/// Further buffers can be registered, but go through the inboxes.
const MAX_POSTS: usize = 128;
const NO_TICKET: u64 = 0;
/// Peers look for changes ten times a second.
const WAIT_FOR_UNMAPPING: Duration = Duration::from_secs(2);

#[repr(C)]
struct Noticeboard {
    changes: AtomicU64,
    posts: [Post; MAX_POSTS],
}

#[repr(C)]
struct Post {
    /// No two allocations that a rank posts have the same. It is written after the handle.
    ticket: AtomicU64,
    handle: [AtomicU8; IPC_HANDLE_BYTES],
    answers: [Answer; MAX_RANKS],
}

#[repr(C)]
struct Answer {
    /// From before the peer maps the allocation until it has closed it.
    is_mapped: AtomicBool,
    /// Written after the address.
    ticket: AtomicU64,
    address: AtomicU64,
}

struct Posted {
    allocation: Allocation,
    index: usize,
    registrations: Vec<usize>,
    was_offered: bool,
}

/// A peer's post, and our mapping of it unless that failed.
struct Import {
    peer: usize,
    index: usize,
    ticket: u64,
    mapping: Option<Arc<Mapping>>,
}

pub struct Registry {
    gpu: Gpu,
    last_call: Arc<LastCall>,
    board: Arc<Board>,
    rank: usize,
    noticeboards: Vec<SharedMemory>,
    posted: Mutex<Vec<Posted>>,
    imports: Mutex<Vec<Import>>,
    changes_seen: AtomicU64,
    is_catching_up: AtomicBool,
    /// A call hangs, or a peer does, so that it is of no use to wait again.
    is_stuck: AtomicBool,
}

impl Registry {
    /// All ranks call this together, and must be on one node.
    pub fn open(
        gpu: Gpu,
        last_call: Arc<LastCall>,
        board: Arc<Board>,
        host: &mut HostExecutor,
    ) -> Result<Arc<Registry>> {
        let own = agree_on_success(host, SharedMemory::create(size_of::<Noticeboard>()).map_err(Into::into))?;
        let paths: Vec<PathBuf> = host.share(&own.path())?;
        let noticeboards = paths.iter().map(|path| Ok(SharedMemory::open(path)?)).collect();
        Ok(Arc::new(Registry {
            gpu,
            last_call,
            board,
            noticeboards: agree_on_success(host, noticeboards)?,
            rank: host.rank(),
            posted: Mutex::default(),
            imports: Mutex::default(),
            changes_seen: AtomicU64::new(0),
            is_catching_up: AtomicBool::new(false),
            is_stuck: AtomicBool::new(false),
        }))
    }

    /// Memory that CUDA cannot export is left as it is.
    pub fn register(&self, buffer: usize) {
        let Ok((allocation, handle)) = self.gpu.with(|| Allocation::exported(buffer)) else { return };
        let (mut posted, own) = (self.posted.lock().unwrap(), self.noticeboard(self.rank));
        if let Some(known) = posted.iter_mut().find(|known| known.allocation == allocation) {
            return known.registrations.push(buffer);
        }
        let Some(index) = own.posts.iter().position(|post| post.ticket.load(SeqCst) == NO_TICKET) else { return };
        own.posts[index].handle.iter().zip(handle).for_each(|(place, byte)| place.store(byte, SeqCst));
        own.posts[index].ticket.store(own.changes.load(SeqCst) + 1, SeqCst);
        own.changes.fetch_add(1, SeqCst);
        posted.push(Posted { allocation, index, registrations: vec![buffer], was_offered: false });
    }

    /// The program may free the buffer next, so this waits until the calls so far are done and the peers have closed
    /// their mappings. PyTorch also calls it on its way to an abort, so the wait has a limit.
    pub fn deregister(self: &Arc<Self>, buffer: usize) -> Result<()> {
        let mut posted = self.posted.lock().unwrap();
        let Some(at) = posted.iter().position(|known| known.registrations.contains(&buffer)) else { return Ok(()) };
        let registrations = &mut posted[at].registrations;
        registrations.iter().position(|&known| known == buffer).map(|at| registrations.remove(at));
        if !registrations.is_empty() {
            return Ok(());
        }
        let (index, registry) = (posted.remove(at).index, self.clone());
        let post = &self.noticeboard(self.rank).posts[index];
        let ticket = post.ticket.load(SeqCst);
        drop(posted);
        in_background("rsrun-withdraw", move || {
            if registry.gpu.apart_from_captures(|| registry.last_call.wait()).is_ok() {
                let (_one_writer, own) = (registry.posted.lock().unwrap(), registry.noticeboard(registry.rank));
                own.posts[index].ticket.store(NO_TICKET, SeqCst);
                own.changes.fetch_add(1, SeqCst);
            }
        })?;
        let has_closed = |peer: usize| !post.answers[peer].is_mapped.load(SeqCst) || self.board.is_gone(peer);
        let is_withdrawn = || post.ticket.load(SeqCst) != ticket && self.peers().all(has_closed);
        let may_return = || self.is_stuck.load(SeqCst) || self.board.is_aborted() || is_withdrawn();
        self.is_stuck.fetch_or(!poll_until(WAIT_FOR_UNMAPPING, may_return), SeqCst);
        Ok(())
    }

    /// The buffer as each rank addresses it, once all can. The GPU's context must be current.
    pub fn addresses(&self, buffer: usize) -> Option<[u64; MAX_RANKS]> {
        let mut posted = self.posted.lock().unwrap();
        let known = posted.iter_mut().find(|known| known.allocation.holds(buffer))?;
        let post = &self.noticeboard(self.rank).posts[known.index];
        let mut addresses = [buffer as u64; MAX_RANKS];
        for peer in self.peers() {
            if post.answers[peer].ticket.load(SeqCst) != post.ticket.load(SeqCst) {
                return None;
            }
            addresses[peer] = post.answers[peer].address.load(SeqCst) + buffer as u64 - known.allocation.start;
        }
        if !std::mem::replace(&mut known.was_offered, true) {
            log::info(|| format!("rank {}: all peers have mapped the registered buffer {buffer:#x}", self.rank));
        }
        Some(addresses)
    }

    /// Follows the peers' posts. It does not block, and calls CUDA only if there is a change.
    pub fn look(self: &Arc<Self>) {
        let changes = self.peers().map(|peer| self.noticeboard(peer).changes.load(SeqCst)).sum();
        if changes == self.changes_seen.load(SeqCst) || self.is_catching_up.swap(true, SeqCst) {
            return;
        }
        let registry = self.clone();
        let started = in_background("rsrun-map", move || {
            // An error means that CUDA has shut down.
            let _ = registry.gpu.apart_from_captures(|| registry.catch_up());
            registry.changes_seen.store(changes, SeqCst);
            registry.is_catching_up.store(false, SeqCst);
        });
        self.is_catching_up.fetch_and(started.is_ok(), SeqCst);
    }

    fn catch_up(&self) -> Result<()> {
        let mut imports = self.imports.lock().unwrap();
        let ticket_of = |peer: usize, index: usize| self.noticeboard(peer).posts[index].ticket.load(SeqCst);
        for import in imports.extract_if(.., |import| ticket_of(import.peer, import.index) != import.ticket) {
            // SAFETY: a post is withdrawn after its owner's calls, and those end after the peers' use of it.
            import.mapping.and_then(Arc::into_inner).map_or(Ok(()), |mapping| unsafe { mapping.release() })?;
            self.noticeboard(import.peer).posts[import.index].answers[self.rank].is_mapped.store(false, SeqCst);
        }
        for (peer, index) in self.peers().flat_map(|peer| (0..MAX_POSTS).map(move |index| (peer, index))) {
            let (post, ticket) = (&self.noticeboard(peer).posts[index], ticket_of(peer, index));
            let handle = post.handle.each_ref().map(|byte| byte.load(SeqCst));
            if ticket == NO_TICKET || imports.iter().any(|import| (import.peer, import.index) == (peer, index)) {
                continue;
            }
            // Either the owner sees this, or we see that it has withdrawn the post.
            post.answers[self.rank].is_mapped.store(true, SeqCst);
            let is_current = ticket == ticket_of(peer, index);
            let mapping = is_current.then(|| Mapping::import(self.gpu, &handle, None).ok()).flatten();
            if let Some(mapping) = &mapping {
                post.answers[self.rank].address.store(mapping.address, SeqCst);
                post.answers[self.rank].ticket.store(ticket, SeqCst);
            }
            imports.push(Import { peer, index, ticket, mapping });
        }
        Ok(())
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.noticeboards.len()).filter(|&peer| peer != self.rank)
    }

    fn noticeboard(&self, rank: usize) -> &Noticeboard {
        // SAFETY: the mapping has that size, and holds only atomics.
        unsafe { &*self.noticeboards[rank].as_ptr().cast() }
    }
}
