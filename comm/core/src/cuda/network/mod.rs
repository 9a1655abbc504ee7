//! GPU calls between nodes.
//!
//! A collective is cut into slices. The node's kernels reduce each into a slot in pinned memory, threads exchange the
//! slot with the other nodes, and the kernels spread the result. While one slice is on the network, the GPUs fill the
//! next and empty the last. Kernels tell the threads what to do, so a captured graph needs no help from the host.

mod lanes;
mod proxy;
mod slicing;
mod slots;
mod steps;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::HashMap;

use rsrun_kernels::cuda::{MAX_RANKS, ProxyStep};
use rsrun_plan::Layout;

use self::proxy::Proxy;
use self::slicing::Cluster;
use self::slots::Offset;
use self::steps::{Addresses, Planner, Rows, SMALL_BYTES, SliceStep};
use self::workers::ONLY_COMPARE;
use super::agree_on_success;
use super::driver::PrivateStream;
use super::in_stream::await_flags;
use super::layout::RankDevice;
use super::memory::Mapping;
use super::node::NodeExecutor;
use super::parameters::{CallContext, MOST_COUNT, signature};
use super::peer_addresses::PeerAddresses;
use super::peer_memory::PeerMemory;
use crate::host::HostExecutor;
use crate::{Call, ErrorKind, Result, Stream};

/// Two blocks fill the bus, and a few more make a copy within the GPU short beside it.
const MOST_COPY_BLOCKS: usize = 8;

pub struct Network {
    proxy: Proxy,
    addresses: Addresses,
    /// To the ranks on other nodes that this one has had messages for or from.
    links: HashMap<usize, PeerAddresses>,
}

impl Network {
    /// The GPU's context must be current. All ranks succeed, or all fail.
    pub fn connect(
        peer_memory: &mut PeerMemory,
        nodes: Layout,
        everyone: &[RankDevice],
        stream: &PrivateStream,
        host: &mut HostExecutor,
    ) -> Result<Network> {
        let cluster = Cluster::new(nodes, host.rank(), everyone.iter().filter_map(|place| place.threads).max());
        let proxy = Proxy::start(cluster, peer_memory.gpu.pci_path(), host)?;
        let _ = peer_memory.flag_table.remote.set(proxy.waits.clone());
        let mut map = || {
            let mut tables = [(0, 0); Rows::EACH.len()];
            for (entry, rows) in tables.iter_mut().zip(Rows::EACH) {
                let table = rows.table(&proxy.cluster);
                *entry = (peer_memory.upload(&table, stream)?, table.len());
            }
            let slots = peer_memory.keep(Mapping::of_host(peer_memory.gpu, proxy.waits.slots.memory.clone())?) as usize;
            Ok(Addresses { slots, scratch: peer_memory.allocate(proxy.cluster.slot_bytes(), stream)? as usize, tables })
        };
        let addresses = agree_on_success(host, map())?;
        Ok(Network { proxy, addresses, links: HashMap::new() })
    }

    pub fn link_to(&self, rank: usize) -> Option<PeerAddresses> {
        self.links.get(&rank).copied()
    }

    /// The GPU's context must be current.
    pub fn open_link(&mut self, peer_memory: &mut PeerMemory, rank: usize) -> Result<PeerAddresses> {
        if !self.links.contains_key(&rank) {
            let peer = self.proxy.add_peer(rank, peer_memory.peer_region.only_lanes())?;
            let start = peer_memory.keep(Mapping::of_host(peer_memory.gpu, peer.memory.clone())?);
            self.links.insert(rank, peer.addresses(start));
        }
        Ok(self.links[&rank])
    }

    /// # Safety
    /// The call's buffers and stream must be valid in the current context.
    pub unsafe fn run(&self, node: &mut NodeExecutor, call: &Call, is_captured: bool) -> Result<()> {
        if call.count > MOST_COUNT {
            return Err(
                ErrorKind::InvalidArgument.because(format!("between nodes, a count must be at most {MOST_COUNT}"))
            );
        }
        let cluster = &self.proxy.cluster;
        let planner = Planner { cluster, addresses: &self.addresses, call, slicing: cluster.slicing(call) };
        self.proxy.workers.expect(planner.slicing.workers, is_captured);
        let mut launcher = Launcher::new(self, node, signature(call), call.stream, is_captured);
        // SAFETY: the caller vouches for the buffers, and the steps stay within them and within the slots.
        unsafe { planner.each_step(&mut |step| launcher.take(step)).and_then(|()| launcher.flush()) }
    }

    /// Does only what shows a mismatch in [`Network::run`]. The signature is that of a call, or of a group.
    ///
    /// # Safety
    /// The stream must be valid in the current context.
    pub unsafe fn compare(&self, node: &mut NodeExecutor, origin: CallContext, stream: Stream) -> Result<()> {
        self.proxy.workers.expect(1, origin.is_captured);
        let mut launcher = Launcher::new(self, node, origin.signature | ONLY_COMPARE, stream, origin.is_captured);
        let steps = [SliceStep::Post { slot: 0, workers: 1 }, SliceStep::Await { slot: 0 }];
        // SAFETY: as the caller promises.
        unsafe { steps.into_iter().try_for_each(|step| launcher.take(step)).and_then(|()| launcher.flush()) }
    }
}

/// Puts steps into a stream. A post, a wait and a small copy that follow each other share a kernel.
struct Launcher<'a> {
    slots: usize,
    node: &'a mut NodeExecutor,
    origin: CallContext,
    stream: Stream,
    pending: Option<ProxyStep>,
}

impl<'a> Launcher<'a> {
    fn new(
        network: &Network,
        node: &'a mut NodeExecutor,
        signature: u64,
        stream: Stream,
        is_captured: bool,
    ) -> Launcher<'a> {
        let origin = CallContext { signature, control: node.peer_memory.untraced_control(), is_captured };
        Launcher { slots: network.addresses.slots, node, origin, stream, pending: None }
    }

    unsafe fn take(&mut self, step: SliceStep) -> Result<()> {
        let place = self.node.peer_memory.rank;
        // SAFETY: as the caller promises.
        unsafe {
            match step {
                SliceStep::OnNode(call) => self.flush().and_then(|()| self.node.run(&call, self.origin, None))?,
                SliceStep::Compare => self.node.compare(self.origin.signature, self.stream)?,
                SliceStep::Post { slot, workers } => {
                    self.flush()?;
                    let posted = (self.slots + Offset::posted(slot, place)) as u64;
                    self.pending = Some(ProxyStep { posted, workers: workers as u32, ..self.next() });
                }
                SliceStep::Await { slot } => {
                    let done = (self.slots + Offset::done(slot, place)) as u64;
                    if !self.node.waits_in_kernels() {
                        self.flush().and_then(|()| await_flags([done].into_iter(), self.stream))?;
                    } else if self.next().done != 0 {
                        self.flush()?;
                    }
                    self.pending = Some(ProxyStep { done, ..self.next() });
                }
                SliceStep::Copy(copy) => {
                    let blocks = (copy.row_count as usize * copy.slice_bytes as usize).div_ceil(SMALL_BYTES);
                    if blocks > 1 {
                        self.flush()?;
                    }
                    let step = ProxyStep { copy, ..self.next() };
                    self.pending = None;
                    let blocks = blocks.clamp(1, MOST_COPY_BLOCKS.min(self.node.peer_memory.layout.blocks));
                    self.node.kernels.proxy.launch((blocks, 1), &step, self.stream)?;
                }
            }
        }
        Ok(())
    }

    /// What the next kernel has to do so far.
    fn next(&self) -> ProxyStep {
        let neighbours = u32::MAX >> (MAX_RANKS - self.node.peer_memory.layout.ranks);
        let CallContext { control, signature, .. } = self.origin;
        self.pending.unwrap_or(ProxyStep { control, signature, neighbours, ..ProxyStep::default() })
    }

    unsafe fn flush(&mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        self.pending.take().map_or(Ok(()), |step| unsafe { self.node.kernels.proxy.launch((1, 1), &step, self.stream) })
    }
}
