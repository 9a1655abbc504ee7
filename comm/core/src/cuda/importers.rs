//! Which processes have mapped an allocation. CUDA forbids freeing it before they have closed it.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rsrun_kernels::cuda::MAX_RANKS;
use rsrun_sys::shared_memory::SharedMemory;

use crate::Result;

/// A process number for each rank, or 0.
type Processes = [AtomicU32; MAX_RANKS];

/// The owner's side.
pub struct Importers(SharedMemory);

/// An importer's entry, which lasts until this is dropped.
pub struct Importer {
    list: SharedMemory,
    rank: usize,
}

impl Importers {
    pub fn new() -> Result<Importers> {
        Ok(Importers(SharedMemory::create(size_of::<Processes>())?))
    }

    pub fn path(&self) -> PathBuf {
        self.0.path()
    }

    /// One that has exited has closed everything.
    pub fn are_gone(&self) -> bool {
        let mut numbers = processes(&self.0).iter().map(|process| process.load(SeqCst));
        numbers.all(|number| number == 0 || !Path::new(&format!("/proc/{number}")).exists())
    }
}

impl Importer {
    pub fn enter(path: &Path, rank: usize) -> Result<Importer> {
        let list = SharedMemory::open(path)?;
        processes(&list)[rank].store(std::process::id(), SeqCst);
        Ok(Importer { list, rank })
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        processes(&self.list)[self.rank].store(0, SeqCst);
    }
}

fn processes(list: &SharedMemory) -> &Processes {
    // SAFETY: the mapping has that size, and holds only atomics.
    unsafe { &*list.as_ptr().cast() }
}
