//! Puts a communicator's calls into streams.

use std::time::Duration;

use rsrun_kernels::cuda::{MAX_FUSED, Mark};

use super::driver::cuda;
use super::fusion;
use super::imported::Loaded;
use super::layout::SpinPermit;
use super::messages::Exchanger;
use super::module::MarkKernels;
use super::network::Network;
use super::node::NodeExecutor;
use super::order::StreamOrder;
use super::packing::Packer;
use super::parameters::{CallContext, fused_signature, kind, signature};
use super::peer_addresses::PeerAddresses;
use super::stop::Stopper;
use crate::call::LocalCopy;
use crate::tracer::operation_of;
use crate::{Call, Message, Result, Stream};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

pub struct CudaExecutor {
    /// This rank, and how many there are.
    pub(super) place: (usize, usize),
    pub(crate) node: NodeExecutor,
    /// Unless all ranks are on one node.
    pub(super) network: Option<Network>,
    /// Unless a group can run as one kernel.
    pub(super) packer: Option<Packer>,
    pub(super) order: StreamOrder,
    pub(super) files: Vec<Loaded>,
    /// In a traced job, for the calls that take several kernels.
    pub(super) marks: Option<MarkKernels>,
    pub(super) _spin_permit: Option<SpinPermit>,
}

impl CudaExecutor {
    /// Waits until the GPU has finished every call, a kernel reports a failure, or `may_wait` fails.
    pub fn finish(&self, may_wait: impl Fn() -> Result<()>) -> Result<()> {
        let peer_memory = &self.node.peer_memory;
        peer_memory.gpu.apart_from_captures(|| {
            while !self.order.last_call.is_done()? {
                peer_memory.flag_table.health().and_then(|()| may_wait())?;
                std::thread::sleep(POLL_INTERVAL);
            }
            Ok(())
        })
    }

    pub fn stopper(&self) -> Stopper {
        let peer_memory = &self.node.peer_memory;
        Stopper { gpu: peer_memory.gpu, last_call: self.order.last_call.clone(), state: peer_memory.state() }
    }

    /// Puts what comes next in each stream after the calls so far, and later calls after what the streams hold now.
    ///
    /// # Safety
    /// The streams must be valid on this GPU.
    pub unsafe fn join(&mut self, streams: &[Stream]) -> Result<()> {
        let gpu = self.node.peer_memory.gpu;
        // SAFETY: as the caller promises.
        gpu.with(|| streams.iter().try_for_each(|&stream| unsafe { self.order.in_turn(stream, |_| Ok(())) }))
    }

    fn runs_alone(&self, call: &Call) -> bool {
        self.files.iter().any(|file| file.fits(call))
            || self.node.uses_copy_engines_for(call)
            || self.packer.as_ref().is_some_and(|packer| !packer.takes(call))
    }

    /// Orders a group's calls so that they take few kernels. NCCL does not keep their order either.
    pub fn sort(&self, calls: &mut [Call]) {
        calls.sort_by_key(|call| (call.count > 0, self.runs_alone(call), kind(call)));
    }

    /// How many of the first calls run together.
    fn count_together(&self, calls: &[Call]) -> usize {
        if calls.len() == 1 {
            return 1;
        }
        let willing = calls.iter().take(MAX_FUSED).take_while(|call| call.count > 0 && !self.runs_alone(call)).count();
        match &self.packer {
            _ if willing <= 1 => 1,
            Some(packer) => packer.count_packable(&calls[..willing]),
            None => fusion::count_fusable(&calls[..willing], self.node.peer_memory.layout.ranks),
        }
    }

    /// Runs the first call, together with as many of the next as can share its kernels. Returns how many that were.
    ///
    /// # Safety
    /// The calls' buffers and streams must be valid on this GPU, and several streams must have been joined.
    pub unsafe fn run(&mut self, calls: &[Call]) -> Result<usize> {
        let call = &calls[0];
        if call.count == 0 {
            return Ok(calls.iter().take_while(|call| call.count == 0).count());
        }
        let calls = &calls[..self.count_together(calls)];
        let CudaExecutor { node, network, packer, order, files, marks, .. } = self;
        let control = node.peer_memory.control(operation_of(call.collective), calls.iter().map(Call::bytes).sum());
        let gpu = node.peer_memory.gpu;
        // SAFETY: as the caller promises.
        let enqueue = |is_captured| unsafe {
            let mark = |calls| {
                marks.iter().try_for_each(|marks| {
                    marks.mark.launch((1, 1), &Mark { trace: control.trace, calls, weight: 0 }, call.stream)
                })
            };
            if calls.len() > 1 {
                let origin = CallContext { signature: fused_signature(calls), control, is_captured };
                return match (packer, network) {
                    (None, _) => fusion::run(&node.peer_memory, &node.kernels, calls, origin),
                    (Some(packer), None) => packer.run(node, calls, |node, packed| node.run(packed, origin, None)),
                    (Some(packer), Some(network)) => {
                        // The workers learn only the packed call, which other groups may have too.
                        mark(0)?;
                        node.compare(origin.signature, call.stream)?;
                        network.compare(node, origin, call.stream)?;
                        packer.run(node, calls, |node, packed| network.run(node, packed, is_captured))?;
                        mark(1)
                    }
                };
            }
            let origin = CallContext { signature: signature(call), control, is_captured };
            let mut file = files.iter_mut().find(|file| file.fits(call));
            file.iter_mut().for_each(|file| file.note_use());
            match (file, network) {
                (None, None) => node.run(call, origin, None),
                (Some(file), None) if file.as_built_in.is_some() => node.run(call, origin, file.as_built_in),
                (Some(Loaded { in_packets: Some(plan), .. }), None)
                    if plan.fits(call, node.peer_memory.layout.ranks) =>
                {
                    let origin = CallContext { control: node.peer_memory.untraced_control(), ..origin };
                    mark(0).and_then(|()| plan.run(node, call, origin)).and_then(|()| mark(1))
                }
                (None, Some(network)) => {
                    mark(0).and_then(|()| network.run(node, call, is_captured)).and_then(|()| mark(1))
                }
                (Some(file), network) => {
                    // A rank whose call differs may run a built-in algorithm, so they compare the call as that does.
                    mark(0)?;
                    node.compare(origin.signature, call.stream)?;
                    network.iter().try_for_each(|network| network.compare(node, origin, call.stream))?;
                    file.run(call, origin)
                }
            }
        };
        // SAFETY: as the caller promises.
        gpu.with(|| unsafe { order.in_turn(call.stream, enqueue) }).map(|()| calls.len())
    }

    /// # Safety
    /// The buffers and streams must be valid on this GPU.
    pub unsafe fn exchange(&mut self, messages: &[Message], copies: &[LocalCopy], stream: Stream) -> Result<()> {
        let gpu = self.node.peer_memory.gpu;
        if self.network.is_some() {
            gpu.apart_from_captures(|| messages.iter().try_for_each(|message| self.open_link(message.peer).map(drop)))?;
        }
        let CudaExecutor { node, network, order, place, .. } = self;
        let link_to =
            &|rank| node.peer_memory.link_to(rank).or_else(|| network.as_ref()?.link_to(rank)).expect("it is open");
        // SAFETY: as the caller promises.
        gpu.with(|| unsafe {
            order.in_turn(stream, |is_captured| {
                copies.iter().try_for_each(|copy| {
                    cuda!(cuMemcpyAsync(copy.into as u64, copy.from as u64, copy.bytes, stream.0 as _))
                })?;
                Exchanger { node, place: *place, link_to, stream, is_captured }.run(messages)
            })
        })
    }

    /// The GPU's context must be current.
    pub(super) fn open_link(&mut self, rank: usize) -> Result<PeerAddresses> {
        match (self.node.peer_memory.link_to(rank), &mut self.network) {
            (None, Some(network)) => network.open_link(&mut self.node.peer_memory, rank),
            (link, _) => Ok(link.expect("a rank is on this node, or there is a network")),
        }
    }
}
