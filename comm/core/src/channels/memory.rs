//! A rank's buffer, its neighbours' buffers, and the host memory through which its kernels talk to the library.

use std::path::PathBuf;
use std::sync::Arc;

use rsrun_kernels::cuda::MAX_RANKS as MAX_IMPORTERS;
use rsrun_sys::shared_memory::SharedMemory;
use serde::{Deserialize, Serialize};

use super::state::{BUFFER_OFFSET, HostState, MAX_RANKS, StateHead, VERSION};
use crate::cuda::driver::{PrivateStream, cuda};
use crate::cuda::importers::Importer;
use crate::cuda::layout::node_identity;
use crate::cuda::memory::Mapping;
use crate::tracer::{TracedRank, fingerprint};
use crate::{ErrorKind, Gpu, Result, log};

/// CUDA exports whole pages, which would otherwise hold other allocations too.
const GPU_PAGE_BYTES: usize = 2 << 20;
const STAGING_OFFSET: usize = size_of::<HostState>().next_multiple_of(4096);

/// A rank's state and buffer, as this rank addresses them.
enum Region {
    OnGpu(Arc<Mapping>),
    OnHost(SharedMemory),
}

impl Region {
    fn address(&self) -> u64 {
        match self {
            Region::OnGpu(mapping) => mapping.address,
            Region::OnHost(memory) => memory.as_ptr() as u64,
        }
    }
}

/// What a rank tells the others about its region.
#[derive(Serialize, Deserialize)]
pub struct RegionHandle {
    pub bytes: u64,
    pub is_on_gpu: bool,
    node: u64,
    process: u32,
    address: u64,
    /// CUDA's handle with the list of importers, or no handle with the path of host memory.
    export: Option<(Vec<u8>, PathBuf)>,
}

pub struct ChannelMemory {
    pub gpu: Option<Gpu>,
    pub head: StateHead,
    /// A [`HostState`], and then the staging memory of the port channels.
    host: Arc<SharedMemory>,
    _pinned: Option<Arc<Mapping>>,
    own: Region,
    neighbours: Vec<Region>,
}

impl ChannelMemory {
    pub fn allocate(gpu: Option<Gpu>, member: TracedRank, bytes: usize, staging_bytes: usize) -> Result<ChannelMemory> {
        let too_large = || ErrorKind::InvalidArgument.because(format!("{bytes} bytes are more than memory can hold"));
        let total = bytes.checked_add(BUFFER_OFFSET).and_then(|total| total.checked_next_multiple_of(GPU_PAGE_BYTES));
        let total = total.ok_or_else(too_large)?;
        let host = Arc::new(SharedMemory::create(STAGING_OFFSET + staging_bytes)?);
        let (own, pinned) = match gpu {
            Some(gpu) => gpu.apart_from_captures(|| {
                let own = Mapping::allocate(gpu, total, total, &PrivateStream::new()?)?;
                Ok((Region::OnGpu(own), Some(Mapping::of_host(gpu, host.clone())?)))
            })?,
            None => (Region::OnHost(SharedMemory::create(total)?), None),
        };
        let head = StateHead {
            version: VERSION,
            rank: member.rank,
            ranks: member.ranks,
            is_traced: crate::agent::is_traced().into(),
            host: pinned.as_ref().map_or(host.as_ptr() as u64, |pinned| pinned.address),
            bytes: bytes as u64,
            peers: [0; MAX_RANKS],
        };
        Ok(ChannelMemory { gpu, head, host, _pinned: pinned, own, neighbours: Vec::new() })
    }

    pub fn offer(&self) -> Result<RegionHandle> {
        let export = match &self.own {
            Region::OnGpu(mapping) => self.in_context(|| mapping.export()).ok(),
            Region::OnHost(memory) => Some((Vec::new(), memory.path())),
        };
        Ok(RegionHandle {
            bytes: self.head.bytes,
            is_on_gpu: self.gpu.is_some(),
            node: fingerprint(node_identity()?),
            process: std::process::id(),
            address: self.state(),
            export,
        })
    }

    /// Maps the regions that are within reach, and tells the kernels. Port channels reach the other ranks.
    pub fn connect(&mut self, offers: &[RegionHandle]) -> Result<()> {
        let rank = self.head.rank as usize;
        let on_node = || offers.iter().enumerate().filter(|(_, offer)| offer.node == offers[rank].node);
        let local_rank = on_node().take_while(|(peer, _)| *peer < rank).count();
        self.head.peers[rank] = self.state();
        for (peer, offer) in on_node().filter(|(peer, _)| *peer != rank) {
            match self.in_context(|| self.map(offer, local_rank)) {
                Ok(region) => {
                    self.head.peers[peer] = region.address();
                    self.neighbours.push(region);
                }
                Err(error) => log::info(|| format!("rank {rank} has no memory channels to rank {peer}: {error}")),
            }
        }
        // SAFETY: the region begins with the state, which no kernel has yet.
        unsafe { Copier::new(self.gpu)?.write(self.state(), (&raw const self.head).cast(), size_of::<StateHead>()) }
    }

    fn map(&self, offer: &RegionHandle, local_rank: usize) -> Result<Region> {
        match (self.gpu, &offer.export) {
            (Some(gpu), _) if offer.process == std::process::id() => {
                Mapping::borrow(gpu, offer.address).map(Region::OnGpu)
            }
            (Some(gpu), Some((handle, importers))) if local_rank < MAX_IMPORTERS => {
                Mapping::import(gpu, handle, Some(Importer::enter(importers, local_rank)?)).map(Region::OnGpu)
            }
            (None, Some((_, path))) => Ok(Region::OnHost(SharedMemory::open(path)?)),
            _ => Err(ErrorKind::Cuda.because("its memory cannot be mapped")),
        }
    }

    fn in_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.gpu {
            Some(gpu) => gpu.apart_from_captures(work),
            None => work(),
        }
    }

    pub fn state(&self) -> u64 {
        self.own.address()
    }

    pub fn buffer(&self) -> u64 {
        self.state() + BUFFER_OFFSET as u64
    }

    pub fn host_state(&self) -> &HostState {
        // SAFETY: it is at the start of the mapping, and holds only atomics.
        unsafe { &*self.host.as_ptr().cast() }
    }

    pub fn staging(&self) -> *mut u8 {
        self.host.as_ptr().wrapping_add(STAGING_OFFSET)
    }
}

/// Copies between the host's memory and the kernels', while they run. Each copy is complete when it returns.
pub struct Copier(pub Option<(Gpu, PrivateStream)>);

impl Copier {
    pub fn new(gpu: Option<Gpu>) -> Result<Copier> {
        gpu.map(|gpu| Ok((gpu, gpu.apart_from_captures(PrivateStream::new)?))).transpose().map(Copier)
    }

    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn write(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let Some((gpu, stream)) = &self.0 else {
                from.copy_to(to as *mut u8, bytes);
                return Ok(());
            };
            gpu.apart_from_captures(|| {
                cuda!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream.raw())).and_then(|()| stream.synchronize())
            })
        }
    }

    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn read(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let Some((gpu, stream)) = &self.0 else { return self.write(to as u64, from as *const u8, bytes) };
            gpu.apart_from_captures(|| {
                cuda!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.raw())).and_then(|()| stream.synchronize())
            })
        }
    }
}
