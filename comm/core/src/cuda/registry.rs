//! Buffers that a rank has registered, so that its peers in other processes can work straight on them.
//!
//! Registering is not collective. The owner exports the allocation in shared memory, each peer maps it in the
//! background, and answers with the address that it got. Until all have, calls go through the inboxes.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rsrun_kernels::cuda::MAX_RANKS;
use rsrun_sys::shared_memory::SharedMemory;

use super::agree_on_success;
use super::driver::Gpu;
use super::flags::FlagTable;
use super::memory::{Allocation, IPC_HANDLE_BYTES, Mapping};
use super::order::LastCall;
use crate::host::HostExecutor;
use crate::wait::poll_until;
use crate::{Result, in_background, log};

/// Further buffers can be registered, but go through the inboxes.
const MAX_EXPORTS: usize = 128;
const NO_VERSION: u64 = 0;
/// Peers look for changes ten times a second.
const WAIT_FOR_UNMAPPING: Duration = Duration::from_secs(2);

#[repr(C)]
struct ExportTable {
    changes: AtomicU64,
    exports: [Export; MAX_EXPORTS],
}

#[repr(C)]
struct Export {
    /// No two allocations that a rank exports have the same. It is written after the handle.
    version: AtomicU64,
    handle: [AtomicU8; IPC_HANDLE_BYTES],
    mappings: [PeerMapping; MAX_RANKS],
}

#[repr(C)]
struct PeerMapping {
    /// From before the peer maps the allocation until it has closed it.
    is_mapped: AtomicBool,
    /// Written after the address.
    version: AtomicU64,
    address: AtomicU64,
}

struct Registered {
    allocation: Allocation,
    index: usize,
    registrations: Vec<usize>,
    was_offered: bool,
}

/// A peer's export, and our mapping of it unless that failed.
struct Import {
    peer: usize,
    index: usize,
    version: u64,
    mapping: Option<Arc<Mapping>>,
}

pub struct Registry {
    gpu: Gpu,
    last_call: Arc<LastCall>,
    flag_table: Arc<FlagTable>,
    rank: usize,
    export_tables: Vec<SharedMemory>,
    registered: Mutex<Vec<Registered>>,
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
        flag_table: Arc<FlagTable>,
        host: &mut HostExecutor,
    ) -> Result<Arc<Registry>> {
        let own = agree_on_success(host, SharedMemory::create(size_of::<ExportTable>()).map_err(Into::into))?;
        let paths: Vec<PathBuf> = host.share(&own.path())?;
        let export_tables = paths.iter().map(|path| Ok(SharedMemory::open(path)?)).collect();
        Ok(Arc::new(Registry {
            gpu,
            last_call,
            flag_table,
            export_tables: agree_on_success(host, export_tables)?,
            rank: host.rank(),
            registered: Mutex::default(),
            imports: Mutex::default(),
            changes_seen: AtomicU64::new(0),
            is_catching_up: AtomicBool::new(false),
            is_stuck: AtomicBool::new(false),
        }))
    }

    /// Memory that CUDA cannot export is left as it is.
    pub fn register(&self, buffer: usize) {
        let Ok((allocation, handle)) = self.gpu.with(|| Allocation::exported(buffer)) else { return };
        let mut registered = self.registered.lock().unwrap();
        let own = self.export_table(self.rank);
        if let Some(known) = registered.iter_mut().find(|known| known.allocation == allocation) {
            return known.registrations.push(buffer);
        }
        let Some(index) = own.exports.iter().position(|export| export.version.load(SeqCst) == NO_VERSION) else {
            return;
        };
        own.exports[index].handle.iter().zip(handle).for_each(|(place, byte)| place.store(byte, SeqCst));
        own.exports[index].version.store(own.changes.load(SeqCst) + 1, SeqCst);
        own.changes.fetch_add(1, SeqCst);
        registered.push(Registered { allocation, index, registrations: vec![buffer], was_offered: false });
    }

    /// The program may free the buffer next, so this waits until the calls so far are done and the peers have closed
    /// their mappings. PyTorch also calls it on its way to an abort, so the wait has a limit.
    pub fn deregister(self: &Arc<Self>, buffer: usize) -> Result<()> {
        let mut registered = self.registered.lock().unwrap();
        let Some(at) = registered.iter().position(|known| known.registrations.contains(&buffer)) else { return Ok(()) };
        let registrations = &mut registered[at].registrations;
        registrations.iter().position(|&known| known == buffer).map(|at| registrations.remove(at));
        if !registrations.is_empty() {
            return Ok(());
        }
        let index = registered.remove(at).index;
        let registry = self.clone();
        let export = &self.export_table(self.rank).exports[index];
        let version = export.version.load(SeqCst);
        drop(registered);
        in_background("rsrun-withdraw", move || {
            if registry.gpu.apart_from_captures(|| registry.last_call.wait()).is_ok() {
                let _one_writer = registry.registered.lock().unwrap();
                let own = registry.export_table(registry.rank);
                own.exports[index].version.store(NO_VERSION, SeqCst);
                own.changes.fetch_add(1, SeqCst);
            }
        })?;
        let has_closed = |peer: usize| !export.mappings[peer].is_mapped.load(SeqCst) || self.flag_table.is_gone(peer);
        let is_withdrawn = || export.version.load(SeqCst) != version && self.peers().all(has_closed);
        let may_return = || self.is_stuck.load(SeqCst) || self.flag_table.is_aborted() || is_withdrawn();
        self.is_stuck.fetch_or(!poll_until(WAIT_FOR_UNMAPPING, may_return), SeqCst);
        Ok(())
    }

    /// The buffer as each rank addresses it, once all can. The GPU's context must be current.
    pub fn addresses(&self, buffer: usize) -> Option<[u64; MAX_RANKS]> {
        let mut registered = self.registered.lock().unwrap();
        let known = registered.iter_mut().find(|known| known.allocation.holds(buffer))?;
        let export = &self.export_table(self.rank).exports[known.index];
        let mut addresses = [buffer as u64; MAX_RANKS];
        for peer in self.peers() {
            if export.mappings[peer].version.load(SeqCst) != export.version.load(SeqCst) {
                return None;
            }
            addresses[peer] = export.mappings[peer].address.load(SeqCst) + buffer as u64 - known.allocation.start;
        }
        if !std::mem::replace(&mut known.was_offered, true) {
            log::info(|| format!("rank {}: all peers have mapped the registered buffer {buffer:#x}", self.rank));
        }
        Some(addresses)
    }

    /// Follows the peers' exports. It does not block, and calls CUDA only if there is a change.
    pub fn look(self: &Arc<Self>) {
        let changes = self.peers().map(|peer| self.export_table(peer).changes.load(SeqCst)).sum();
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
        let version_of = |peer: usize, index: usize| self.export_table(peer).exports[index].version.load(SeqCst);
        for import in imports.extract_if(.., |import| version_of(import.peer, import.index) != import.version) {
            // SAFETY: an export is withdrawn after its owner's calls, and those end after the peers' use of it.
            import.mapping.and_then(Arc::into_inner).map_or(Ok(()), |mapping| unsafe { mapping.release() })?;
            self.export_table(import.peer).exports[import.index].mappings[self.rank].is_mapped.store(false, SeqCst);
        }
        for (peer, index) in self.peers().flat_map(|peer| (0..MAX_EXPORTS).map(move |index| (peer, index))) {
            let export = &self.export_table(peer).exports[index];
            let version = version_of(peer, index);
            let handle = export.handle.each_ref().map(|byte| byte.load(SeqCst));
            if version == NO_VERSION || imports.iter().any(|import| (import.peer, import.index) == (peer, index)) {
                continue;
            }
            // Either the owner sees this, or we see that it has withdrawn the export.
            export.mappings[self.rank].is_mapped.store(true, SeqCst);
            let is_current = version == version_of(peer, index);
            let mapping = is_current.then(|| Mapping::import(self.gpu, &handle, None).ok()).flatten();
            if let Some(mapping) = &mapping {
                export.mappings[self.rank].address.store(mapping.address, SeqCst);
                export.mappings[self.rank].version.store(version, SeqCst);
            }
            imports.push(Import { peer, index, version, mapping });
        }
        Ok(())
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.export_tables.len()).filter(|&peer| peer != self.rank)
    }

    fn export_table(&self, rank: usize) -> &ExportTable {
        // SAFETY: the mapping has that size, and holds only atomics.
        unsafe { &*self.export_tables[rank].as_ptr().cast() }
    }
}
