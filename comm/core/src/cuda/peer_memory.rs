//! The memory that the ranks of a node share: each rank's flag table, and its inbox. Ranks are numbered by their
//! places on the node here.
//!
//! Inboxes are on the GPUs and reached by CUDA IPC, or in host memory if some pair of GPUs cannot reach each other.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rsrun_kernels::cuda::{Control, KernelState, TraceTarget};
use rsrun_sys::record::Operation;
use rsrun_sys::shared_memory::SharedMemory;

use super::driver::{Gpu, PrivateStream, cuda};
use super::flags::{self, FlagTable};
use super::importers::Importer;
use super::inbox::{self, PeerRegion};
use super::layout::{GpuLayout, GpuOptions, RankDevice, Reach};
use super::memory::Mapping;
use super::peer_addresses::PeerAddresses;
use super::registry::Registry;
use super::trace::Recording;
use super::{agree, agree_on_success, watcher};
use crate::host::HostExecutor;
use crate::{ErrorKind, Result};

pub struct PeerMemory {
    pub gpu: Gpu,
    pub rank: usize,
    pub layout: GpuLayout,
    pub peer_region: PeerRegion,
    pub flag_table: Arc<FlagTable>,
    control: Control,
    /// All zeros until the links have passed the self-test.
    pub recording: Recording,
    pub inboxes: Vec<u64>,
    /// See [`inbox::PARTIAL_BYTES`].
    pub partial: u64,
    pub links: Vec<PeerAddresses>,
    pub registry: Option<Arc<Registry>>,
    pub device_bytes: usize,
    mappings: Vec<Arc<Mapping>>,
}

impl PeerMemory {
    /// The GPU's context must be current, and the host's collectives among the node's ranks. All succeed, or all fail.
    pub fn connect(
        gpu: Gpu,
        (options, has_files): (GpuOptions, bool),
        everyone: &[RankDevice],
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<PeerMemory> {
        let members = host.members().to_vec();
        let rank = members.binary_search(&host.rank()).expect("it is on its node");
        let places: Vec<&RankDevice> = members.iter().map(|&member| &everyone[member]).collect();
        let layout = GpuLayout::of(&places, everyone)?;
        let own = FlagTable::new(host.rank(), members.clone()).and_then(|flag_table| {
            Ok((
                Arc::new(flag_table),
                Mapping::allocate(gpu, size_of::<KernelState>(), size_of::<KernelState>(), stream)?,
            ))
        });
        let (flag_table, state) = agree_on_success(host, own)?;
        let link = |(place, &rank)| PeerAddresses { rank, place: Some(place), ..PeerAddresses::default() };
        let mut peer_memory = PeerMemory {
            gpu,
            rank,
            layout,
            peer_region: PeerRegion::of(&layout, has_files),
            flag_table,
            control: Control { state: state.address, ..Control::default() },
            recording: Recording::default(),
            inboxes: vec![0; layout.ranks],
            partial: 0,
            links: members.iter().enumerate().map(link).collect(),
            registry: None,
            device_bytes: size_of::<KernelState>(),
            mappings: vec![state],
        };
        let flag_tables = peer_memory.map_flag_tables(host)?;
        if !layout.peer_access || !peer_memory.map_device_inboxes(&places, stream, host)? {
            if options.needs_peer_access {
                return Err(ErrorKind::System.because("CUDA gives the GPUs no access to each other's memory"));
            }
            peer_memory.layout = layout.without_peer_access();
            peer_memory.peer_region = PeerRegion::of(&peer_memory.layout, has_files);
            peer_memory.map_host_inboxes(host)?;
        }
        peer_memory.assign_peer_regions();
        if !peer_memory.layout.waits_in_streams() {
            agree_on_success(host, peer_memory.move_flags_to_inboxes(stream))?;
        }
        if peer_memory.layout.relays_in_streams() {
            peer_memory.partial = agree_on_success(host, peer_memory.allocate(inbox::PARTIAL_BYTES, stream))?;
        }
        if peer_memory.layout.reach == Reach::Exported {
            peer_memory.registry = Some(Registry::open(gpu, rank, host)?);
        }
        agree_on_success(host, watcher::watch(&peer_memory.flag_table, flag_tables))?;
        Ok(peer_memory)
    }

    pub fn peers(&self) -> impl Iterator<Item = (usize, &PeerAddresses)> {
        self.links.iter().enumerate().filter(|(peer, _)| *peer != self.rank)
    }

    /// That to a rank of the communicator, if it is on this node.
    pub fn link_to(&self, rank: usize) -> Option<PeerAddresses> {
        self.links.iter().find(|link| link.rank == rank).copied()
    }

    pub fn state(&self) -> u64 {
        self.control.state
    }

    pub fn control(&self, operation: Operation, bytes: usize) -> Control {
        Control { trace: self.recording.for_call(operation, bytes), ..self.control }
    }

    /// For a kernel that is only a part of a call, and so tallies its wait but records nothing.
    pub fn untraced_control(&self) -> Control {
        Control { trace: TraceTarget { slots: 0, ..self.recording.trace }, ..self.control }
    }

    /// Returns the paths of all flag tables.
    fn map_flag_tables(&mut self, host: &mut HostExecutor) -> Result<Vec<PathBuf>> {
        let paths = host.share(&self.flag_table.path)?;
        let addresses: Vec<u64> = agree_on_success(host, paths.iter().map(|path| self.map_host(path)).collect())?;
        self.control.status = addresses[self.rank];
        self.assign_flags(&addresses);
        Ok(paths)
    }

    fn assign_flags(&mut self, flag_tables: &[u64]) {
        for (peer, link) in self.links.iter_mut().enumerate() {
            link.own_flags = flag_tables[self.rank] + flags::offset_of_peer(peer) as u64;
            link.its_flags = flag_tables[peer] + flags::offset_of_peer(self.rank) as u64;
        }
    }

    /// Returns whether every rank reaches all others.
    fn map_device_inboxes(
        &mut self,
        places: &[&RankDevice],
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<bool> {
        let gpu = self.gpu;
        let bytes = self.inbox_bytes();
        let own = Mapping::allocate(gpu, bytes, inbox::peer_regions_offset(&self.layout), stream);
        let offer = own.clone().map(|own| (own.address, own.export().ok()));
        let offers = agree(host, offer)?;
        let reach = |peer: usize| match &offers[peer] {
            (address, _) if places[peer].process == places[self.rank].process => Mapping::borrow(gpu, *address),
            (_, Some((handle, importers))) => {
                Mapping::import(gpu, handle, Some(Importer::enter(importers, self.rank)?))
            }
            (_, None) => Err(ErrorKind::Cuda.because("no IPC handle")),
        };
        let reached: Result<Vec<_>> = (0..places.len()).map(reach).collect();
        if host.share(&reached.is_ok())?.contains(&false) {
            return Ok(false);
        }
        self.inboxes = reached?.into_iter().map(|mapping| self.keep(mapping)).collect();
        self.device_bytes += bytes;
        Ok(true)
    }

    fn map_host_inboxes(&mut self, host: &mut HostExecutor) -> Result<()> {
        let own = agree_on_success(host, SharedMemory::create(self.inbox_bytes()).map_err(Into::into))?;
        let paths = host.share(&own.path())?;
        self.inboxes = agree_on_success(host, paths.iter().map(|path| self.map_host(path)).collect())?;
        Ok(())
    }

    fn assign_peer_regions(&mut self) {
        let first = inbox::peer_regions_offset(&self.layout);
        let offset = |receiver: usize, sender: usize| {
            (first + (sender - usize::from(sender > receiver)) * self.peer_region.bytes()) as u64
        };
        for (peer, link) in self.links.iter_mut().enumerate() {
            link.region = self.peer_region;
            link.outgoing = self.inboxes[peer] + offset(peer, self.rank);
            link.incoming = self.inboxes[self.rank] + offset(self.rank, peer);
        }
    }

    /// Where only kernels use the flags, they need not cross the bus.
    fn move_flags_to_inboxes(&mut self, stream: &PrivateStream) -> Result<()> {
        let copies: Vec<u64> =
            self.inboxes.iter().map(|inbox| inbox + inbox::flags_offset(&self.layout) as u64).collect();
        self.assign_flags(&copies);
        let bytes = flags::offset_of_peer(self.layout.ranks);
        // SAFETY: the status begins the flag table, for which the inbox has room before its regions.
        unsafe { cuda!(cuMemcpyAsync(copies[self.rank], self.control.status, bytes, stream.raw())) }?;
        stream.synchronize()
    }

    fn inbox_bytes(&self) -> usize {
        (inbox::peer_regions_offset(&self.layout) + (self.layout.ranks - 1) * self.peer_region.bytes()).max(1)
    }

    /// Returns the address of a new allocation, which lasts as long as this does.
    pub fn allocate(&mut self, bytes: usize, stream: &PrivateStream) -> Result<u64> {
        self.device_bytes += bytes;
        Ok(self.keep(Mapping::allocate(self.gpu, bytes.max(1), 0, stream)?))
    }

    pub fn upload<T>(&mut self, table: &[T], stream: &PrivateStream) -> Result<u64> {
        let address = self.allocate(size_of_val(table), stream)?;
        // SAFETY: the allocation is as long as the table, which outlives the copy.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(address, table.as_ptr().cast(), size_of_val(table), stream.raw())) }?;
        stream.synchronize().map(|()| address)
    }

    fn map_host(&mut self, path: &Path) -> Result<u64> {
        Ok(self.keep(Mapping::of_host(self.gpu, Arc::new(SharedMemory::open(path)?))?))
    }

    pub fn keep(&mut self, mapping: Arc<Mapping>) -> u64 {
        let address = mapping.address;
        self.mappings.push(mapping);
        address
    }
}
