//! The memory that the ranks of a communicator share: each rank's flag table, and its inbox.
//!
//! Inboxes are on the GPUs and reached by CUDA IPC, or in host memory if some pair of a node's GPUs cannot reach each
//! other. A peer on another node has a proxy buffer in host memory, which the relay keeps in step with the real one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rsrun_kernels::cuda::{Channel, Control, State, Trace};
use rsrun_sys::record::Operation;
use rsrun_sys::shared_memory::SharedMemory;

use super::driver::{Gpu, PrivateStream, cuda};
use super::flags::{self, FlagKind, FlagTable};
use super::importers::Importer;
use super::inbox::{self, PeerRegion};
use super::layout::{GpuLayout, GpuOptions, RankDevice, Reach, Waiting};
use super::memory::{Mapping, release_retired};
use super::order::LastCall;
use super::registry::Registry;
use super::relay::{self, ProxyBuffer};
use super::trace::Recording;
use super::{agree, agree_on_success, watcher};
use crate::host::HostExecutor;
use crate::tracer::operation_of;
use crate::{Call, Direction, ErrorKind, Result};

/// A peer, as this GPU addresses it.
#[derive(Clone, Copy, Default)]
pub struct PeerAddresses {
    pub is_relayed: bool,
    /// Our region in its inbox, and its in ours.
    pub outgoing: u64,
    pub incoming: u64,
    /// The flags about it on our flag table, and about us on its.
    awaited: u64,
    signalled: u64,
}

impl PeerAddresses {
    pub fn awaited(&self, kind: FlagKind, slot: usize) -> u64 {
        self.awaited + flags::offset_of_flag(kind, slot) as u64
    }

    pub fn signalled(&self, kind: FlagKind, slot: usize) -> u64 {
        self.signalled + flags::offset_of_flag(kind, slot) as u64
    }
}

pub struct PeerMemory {
    pub gpu: Gpu,
    pub rank: usize,
    pub layout: GpuLayout,
    pub peer_region: PeerRegion,
    pub flag_table: Arc<FlagTable>,
    control: Control,
    /// All zeros until the links have passed the self-test.
    pub recording: Recording,
    /// By rank. Ranks on other nodes have no inbox here.
    pub inboxes: Vec<u64>,
    pub links: Vec<PeerAddresses>,
    pub registry: Option<Arc<Registry>>,
    pub device_bytes: usize,
    mappings: Vec<Arc<Mapping>>,
}

impl PeerMemory {
    /// The GPU's context must be current. All ranks succeed, or all fail.
    pub fn connect(
        gpu: Gpu,
        (options, has_files): (GpuOptions, bool),
        last_call: &Arc<LastCall>,
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<PeerMemory> {
        release_retired();
        let places = agree(host, RankDevice::here(gpu, options.blocks))?;
        // The peers have now closed their mappings of retired inboxes.
        release_retired();
        let rank = host.rank();
        let layout = GpuLayout::of(&places)?;
        let own = FlagTable::new(rank, layout.ranks).and_then(|flag_table| {
            Ok((Arc::new(flag_table), Mapping::allocate(gpu, size_of::<State>(), size_of::<State>(), stream)?))
        });
        let (flag_table, state) = agree_on_success(host, own)?;
        let mut peer_memory = PeerMemory {
            gpu,
            rank,
            layout,
            peer_region: PeerRegion::of(&layout, has_files),
            flag_table,
            control: Control { state: state.address, ..Control::default() },
            recording: Recording::default(),
            inboxes: vec![0; layout.ranks],
            links: vec![PeerAddresses::default(); layout.ranks],
            registry: None,
            device_bytes: size_of::<State>(),
            mappings: vec![state],
        };
        let neighbours: Vec<usize> = (0..layout.ranks).filter(|&peer| places[peer].node == places[rank].node).collect();
        let flag_tables = peer_memory.map_flag_tables(&neighbours, host)?;
        if !layout.peer_access || !peer_memory.map_device_inboxes(&neighbours, &places, stream, host)? {
            if options.needs_peer_access {
                return Err(ErrorKind::System.because("CUDA gives the GPUs no access to each other's memory"));
            }
            peer_memory.layout = layout.without_peer_access();
            peer_memory.peer_region = PeerRegion::of(&peer_memory.layout, has_files);
            peer_memory.map_host_inboxes(&neighbours, host)?;
        }
        peer_memory.assign_peer_regions(&neighbours);
        if peer_memory.layout.waiting == Waiting::InKernel {
            agree_on_success(host, peer_memory.move_flags_to_inboxes(stream))?;
        }
        if layout.spans_nodes {
            peer_memory.start_relay(&neighbours, host)?;
        }
        if peer_memory.layout.reach == Reach::Registered {
            peer_memory.registry = Some(Registry::open(gpu, last_call.clone(), peer_memory.flag_table.clone(), host)?);
        }
        agree_on_success(host, watcher::watch(&peer_memory.flag_table, flag_tables, peer_memory.registry.as_ref()))?;
        Ok(peer_memory)
    }

    pub fn peers(&self) -> impl Iterator<Item = (usize, &PeerAddresses)> {
        self.links.iter().enumerate().filter(|(peer, _)| *peer != self.rank)
    }

    pub fn state(&self) -> u64 {
        self.control.state
    }

    pub fn control(&self, operation: Operation, bytes: usize) -> Control {
        Control { trace: self.recording.for_call(operation, bytes), ..self.control }
    }

    pub fn control_for(&self, call: &Call) -> Control {
        self.control(operation_of(call.collective), call.count * call.data_type.size())
    }

    /// For a kernel that is only a part of a call, and so tallies its wait but records nothing.
    pub fn untraced_control(&self) -> Control {
        Control { trace: Trace { slots: 0, ..self.recording.trace }, ..self.control }
    }

    pub fn channel(&self, peer: usize, direction: Direction, first_lane: usize) -> Channel {
        let link = &self.links[peer];
        let sends = direction == Direction::Send;
        let (awaited, signalled) = FlagKind::of(direction);
        Channel {
            lanes: if sends { link.outgoing } else { link.incoming } + self.peer_region.offset(first_lane) as u64,
            awaited: link.awaited(awaited, first_lane),
            signalled: link.signalled(signalled, first_lane),
            peer: peer as u32,
            sends: sends.into(),
        }
    }

    /// Returns the neighbours with the paths of their flag tables.
    fn map_flag_tables(&mut self, neighbours: &[usize], host: &mut HostExecutor) -> Result<Vec<(usize, PathBuf)>> {
        let paths = host.share(&self.flag_table.path)?;
        let mut map = || {
            for &peer in neighbours {
                let address = self.map_host(&paths[peer])?;
                self.links[peer].signalled = address + flags::offset_of_peer(self.rank) as u64;
                if peer == self.rank {
                    self.control.status = address;
                }
            }
            for (peer, link) in self.links.iter_mut().enumerate() {
                link.awaited = self.control.status + flags::offset_of_peer(peer) as u64;
            }
            Ok(neighbours.iter().map(|&peer| (peer, paths[peer].clone())).collect())
        };
        agree_on_success(host, map())
    }

    /// Returns whether every rank reaches those of its node.
    fn map_device_inboxes(
        &mut self,
        neighbours: &[usize],
        places: &[RankDevice],
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<bool> {
        let gpu = self.gpu;
        let bytes = self.inbox_bytes(neighbours);
        let own = Mapping::allocate(gpu, bytes, inbox::peer_regions_offset(&self.layout), stream);
        let offer = own.clone().map(|own| (own.address, own.export().ok()));
        let offers = agree(host, offer)?;
        let reach = |&peer: &usize| match &offers[peer] {
            (address, _) if places[peer].process == places[self.rank].process => Mapping::borrow(gpu, *address),
            (_, Some((handle, importers))) => {
                Mapping::import(gpu, handle, Some(Importer::enter(importers, self.rank)?))
            }
            (_, None) => Err(ErrorKind::Cuda.because("no IPC handle")),
        };
        let reached: Result<Vec<_>> = neighbours.iter().map(reach).collect();
        if host.share(&reached.is_ok())?.contains(&false) {
            return Ok(false);
        }
        for (&peer, mapping) in neighbours.iter().zip(reached?) {
            self.inboxes[peer] = self.keep(mapping);
        }
        self.device_bytes += bytes;
        Ok(true)
    }

    fn map_host_inboxes(&mut self, neighbours: &[usize], host: &mut HostExecutor) -> Result<()> {
        let own = agree_on_success(host, SharedMemory::create(self.inbox_bytes(neighbours)).map_err(Into::into))?;
        let paths = host.share(&own.path())?;
        let mapped =
            neighbours.iter().try_for_each(|&peer| self.map_host(&paths[peer]).map(|inbox| self.inboxes[peer] = inbox));
        agree_on_success(host, mapped)
    }

    fn assign_peer_regions(&mut self, neighbours: &[usize]) {
        let first = inbox::peer_regions_offset(&self.layout);
        let size = self.peer_region.bytes();
        let offset = |receiver: usize, sender: usize| {
            (first + neighbours.iter().filter(|&&other| other < sender && other != receiver).count() * size) as u64
        };
        for &peer in neighbours {
            self.links[peer].outgoing = self.inboxes[peer] + offset(peer, self.rank);
            self.links[peer].incoming = self.inboxes[self.rank] + offset(self.rank, peer);
        }
    }

    /// Where only kernels use the flags, they need not cross the bus.
    fn move_flags_to_inboxes(&mut self, stream: &PrivateStream) -> Result<()> {
        let rank = self.rank;
        let start = inbox::flags_offset(&self.layout) as u64;
        for (peer, link) in self.links.iter_mut().enumerate() {
            link.awaited = self.inboxes[rank] + start + flags::offset_of_peer(peer) as u64;
            link.signalled = self.inboxes[peer] + start + flags::offset_of_peer(rank) as u64;
        }
        let flag_table_bytes = flags::offset_of_peer(self.layout.ranks);
        // SAFETY: the status begins the flag table, for which the inbox has room before its regions.
        unsafe {
            cuda!(cuMemcpyAsync(self.inboxes[rank] + start, self.control.status, flag_table_bytes, stream.raw()))
        }?;
        stream.synchronize()
    }

    fn start_relay(&mut self, neighbours: &[usize], host: &mut HostExecutor) -> Result<()> {
        let distant = (0..self.layout.ranks).filter(|peer| !neighbours.contains(peer));
        let proxy_buffers = distant.map(|peer| {
            let proxy_buffer = ProxyBuffer::new(peer, self.peer_region)?;
            let address = self.keep(Mapping::of_host(self.gpu, proxy_buffer.memory.clone())?);
            self.links[peer] = PeerAddresses {
                is_relayed: true,
                outgoing: address + proxy_buffer.outgoing() as u64,
                incoming: address + proxy_buffer.incoming() as u64,
                signalled: address,
                ..self.links[peer]
            };
            Ok(proxy_buffer)
        });
        let proxy_buffers = agree_on_success(host, proxy_buffers.collect())?;
        relay::start(proxy_buffers, &self.flag_table, host)
    }

    fn inbox_bytes(&self, neighbours: &[usize]) -> usize {
        (inbox::peer_regions_offset(&self.layout) + (neighbours.len() - 1) * self.peer_region.bytes()).max(1)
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
