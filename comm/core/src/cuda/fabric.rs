//! The memory that the ranks of a communicator share: each rank's board of flags, and its inbox.
//!
//! Inboxes are on the GPUs and reached by CUDA IPC, or in host memory if some pair of a node's GPUs cannot reach each
//! other. A peer on another node has a stand-in in host memory, which the relay keeps in step with the real one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rsrun_kernels::cuda::{Channel, LANE_BYTES, STATE_BYTES, Trace, Watch};
use rsrun_sys::record::Operation;
use rsrun_sys::shared_memory::SharedMemory;

use super::board::{self, Board, FIRST_PLAN_LANE, FLAGS_PER_KIND, Kind, SLOTS};
use super::driver::{Gpu, PrivateStream, cuda};
use super::importers::Importer;
use super::layout::{Layout, Place, Reach, Waiting, Wishes};
use super::memory::{Mapping, release_retired};
use super::order::LastCall;
use super::registry::Registry;
use super::relay::{self, StandIn};
use super::trace::Recording;
use super::{agree, agree_on_success, in_kernel, watcher};
use crate::host::HostExecutor;
use crate::tracer::operation_of;
use crate::wait::Patience;
use crate::{Call, Direction, ErrorKind, Result};

/// What a rank's slots take together.
const SLOT_BUDGET: usize = 64 << 20;
/// Between nodes, smaller slots let the network and the GPU's copies overlap.
const RELAYED_SLOT_BYTES: usize = 4 << 20;

/// What one peer has in an inbox: the slots of collectives that wait in the stream, and then the lanes.
#[derive(Clone, Copy)]
pub struct Compartment {
    pub slot_bytes: usize,
    /// With the lanes.
    pub slots: usize,
}

impl Compartment {
    fn of(layout: &Layout, has_files: bool) -> Compartment {
        let share = SLOT_BUDGET / SLOTS / (layout.ranks - 1).next_power_of_two();
        let slot_bytes = match layout.waiting {
            Waiting::InKernel => 0,
            Waiting::InStream if layout.spans_nodes => share.min(RELAYED_SLOT_BYTES),
            Waiting::InStream => share,
        };
        Compartment { slot_bytes, slots: if has_files { FLAGS_PER_KIND } else { FIRST_PLAN_LANE } }
    }

    /// Where a slot starts.
    pub fn offset(self, slot: usize) -> usize {
        slot.min(SLOTS) * self.slot_bytes + slot.saturating_sub(SLOTS) * LANE_BYTES
    }

    pub fn bytes(self) -> usize {
        self.offset(self.slots)
    }
}

/// A peer, as this GPU addresses it.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub is_relayed: bool,
    /// Our compartment in its inbox, and its in ours.
    pub outgoing: u64,
    pub incoming: u64,
    /// The flags about it on our board, and about us on its.
    awaited: u64,
    signalled: u64,
}

impl Link {
    pub fn awaited(&self, kind: Kind, slot: usize) -> u64 {
        self.awaited + board::offset_of_flag(kind, slot) as u64
    }

    pub fn signalled(&self, kind: Kind, slot: usize) -> u64 {
        self.signalled + board::offset_of_flag(kind, slot) as u64
    }
}

pub struct Fabric {
    pub gpu: Gpu,
    pub rank: usize,
    pub layout: Layout,
    pub compartment: Compartment,
    pub board: Arc<Board>,
    watch: Watch,
    /// All zeros until the links have proved themselves.
    pub recording: Recording,
    /// By rank. Ranks on other nodes have no inbox here.
    pub inboxes: Vec<u64>,
    pub links: Vec<Link>,
    pub registry: Option<Arc<Registry>>,
    pub device_bytes: usize,
    mappings: Vec<Arc<Mapping>>,
}

impl Fabric {
    /// The GPU's context must be current. All ranks succeed, or all fail.
    pub fn connect(
        gpu: Gpu,
        (wishes, has_files): (Wishes, bool),
        last_call: &Arc<LastCall>,
        stream: &PrivateStream,
        host: &mut HostExecutor,
        patience: &Patience,
    ) -> Result<Fabric> {
        release_retired();
        let places = agree(host, Place::here(gpu, wishes.blocks))?;
        // The peers have now closed their mappings of retired inboxes.
        release_retired();
        let (rank, layout) = (host.rank(), Layout::of(&places)?);
        let own = Board::new(rank, layout.ranks)
            .and_then(|board| Ok((Arc::new(board), Mapping::allocate(gpu, STATE_BYTES, STATE_BYTES, stream)?)));
        let (board, state) = agree_on_success(host, own)?;
        let mut fabric = Fabric {
            gpu,
            rank,
            layout,
            compartment: Compartment::of(&layout, has_files),
            board,
            watch: Watch { state: state.address, ..Watch::default() },
            recording: Recording::default(),
            inboxes: vec![0; layout.ranks],
            links: vec![Link::default(); layout.ranks],
            registry: None,
            device_bytes: STATE_BYTES,
            mappings: vec![state],
        };
        let neighbours: Vec<usize> = (0..layout.ranks).filter(|&peer| places[peer].node == places[rank].node).collect();
        let boards = fabric.map_boards(&neighbours, host)?;
        if !layout.peer_access || !fabric.map_device_inboxes(&neighbours, &places, stream, host)? {
            if wishes.needs_peer_access {
                return Err(ErrorKind::System.because("CUDA gives the GPUs no access to each other's memory"));
            }
            fabric.layout = layout.without_peer_access();
            fabric.compartment = Compartment::of(&fabric.layout, has_files);
            fabric.map_host_inboxes(&neighbours, host)?;
        }
        fabric.assign_compartments(&neighbours);
        if fabric.layout.waiting == Waiting::InKernel {
            agree_on_success(host, fabric.move_flags_to_inboxes(stream))?;
        }
        if layout.spans_nodes {
            fabric.start_relay(&neighbours, host, patience)?;
        }
        if fabric.layout.reach == Reach::Registered {
            fabric.registry = Some(Registry::open(gpu, last_call.clone(), fabric.board.clone(), host)?);
        }
        agree_on_success(host, watcher::watch(&fabric.board, boards, fabric.registry.as_ref()))?;
        Ok(fabric)
    }

    pub fn peers(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.links.iter().enumerate().filter(|(peer, _)| *peer != self.rank)
    }

    pub fn state(&self) -> u64 {
        self.watch.state
    }

    pub fn watch(&self, operation: Operation, bytes: usize) -> Watch {
        Watch { trace: self.recording.for_call(operation, bytes), ..self.watch }
    }

    pub fn watch_for(&self, call: &Call) -> Watch {
        self.watch(operation_of(call.collective), call.count * call.data_type.size())
    }

    /// For a kernel that is only a part of a call, and so tallies its wait but records nothing.
    pub fn untraced_watch(&self) -> Watch {
        Watch { trace: Trace { slots: 0, ..self.recording.trace }, ..self.watch }
    }

    pub fn channel(&self, peer: usize, direction: Direction, first_lane: usize) -> Channel {
        let (link, sends, (awaited, signalled)) =
            (&self.links[peer], direction == Direction::Send, Kind::of(direction));
        Channel {
            lanes: if sends { link.outgoing } else { link.incoming } + self.compartment.offset(first_lane) as u64,
            awaited: link.awaited(awaited, first_lane),
            signalled: link.signalled(signalled, first_lane),
            peer: peer as u32,
            sends: sends.into(),
        }
    }

    /// Returns the neighbours with the paths of their boards.
    fn map_boards(&mut self, neighbours: &[usize], host: &mut HostExecutor) -> Result<Vec<(usize, PathBuf)>> {
        let paths = host.share(&self.board.path)?;
        let mut map = || {
            for &peer in neighbours {
                let address = self.map_host(&paths[peer])?;
                self.links[peer].signalled = address + board::offset_of_peer(self.rank) as u64;
                if peer == self.rank {
                    self.watch.status = address;
                }
            }
            for (peer, link) in self.links.iter_mut().enumerate() {
                link.awaited = self.watch.status + board::offset_of_peer(peer) as u64;
            }
            Ok(neighbours.iter().map(|&peer| (peer, paths[peer].clone())).collect())
        };
        agree_on_success(host, map())
    }

    /// Returns whether every rank reaches those of its node.
    fn map_device_inboxes(
        &mut self,
        neighbours: &[usize],
        places: &[Place],
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<bool> {
        let (gpu, bytes) = (self.gpu, self.inbox_bytes(neighbours));
        let own = Mapping::allocate(gpu, bytes, self.compartments_offset(), stream);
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

    fn assign_compartments(&mut self, neighbours: &[usize]) {
        let (first, size) = (self.compartments_offset(), self.compartment.bytes());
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
        let (rank, start) = (self.rank, in_kernel::inbox_bytes(&self.layout) as u64);
        for (peer, link) in self.links.iter_mut().enumerate() {
            link.awaited = self.inboxes[rank] + start + board::offset_of_peer(peer) as u64;
            link.signalled = self.inboxes[peer] + start + board::offset_of_peer(rank) as u64;
        }
        let board_bytes = board::offset_of_peer(self.layout.ranks);
        // SAFETY: the status begins the board, for which the inbox has room before its compartments.
        unsafe { cuda!(cuMemcpyAsync(self.inboxes[rank] + start, self.watch.status, board_bytes, stream.raw())) }?;
        stream.synchronize()
    }

    fn start_relay(&mut self, neighbours: &[usize], host: &mut HostExecutor, patience: &Patience) -> Result<()> {
        let distant = (0..self.layout.ranks).filter(|peer| !neighbours.contains(peer));
        let stand_ins = distant.map(|peer| {
            let stand_in = StandIn::new(peer, self.compartment)?;
            let address = self.keep(Mapping::of_host(self.gpu, stand_in.memory.clone())?);
            self.links[peer] = Link {
                is_relayed: true,
                outgoing: address + stand_in.outgoing() as u64,
                incoming: address + stand_in.incoming() as u64,
                signalled: address,
                ..self.links[peer]
            };
            Ok(stand_in)
        });
        let stand_ins = agree_on_success(host, stand_ins.collect())?;
        relay::start(stand_ins, &self.board, host, patience)
    }

    /// Ranks that wait in the kernel keep their packets, chunks and flags before the compartments.
    fn compartments_offset(&self) -> usize {
        let bytes = in_kernel::inbox_bytes(&self.layout) + board::offset_of_peer(self.layout.ranks);
        if self.layout.waiting == Waiting::InKernel { bytes.next_multiple_of(in_kernel::SHARE_ALIGNMENT) } else { 0 }
    }

    fn inbox_bytes(&self, neighbours: &[usize]) -> usize {
        (self.compartments_offset() + (neighbours.len() - 1) * self.compartment.bytes()).max(1)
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
