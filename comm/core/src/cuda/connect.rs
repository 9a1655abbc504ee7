//! Sets up a communicator's GPUs.

use rsrun_plan::Layout;
use rsrun_sys::record::Venue;

use super::driver::{Gpu, PrivateStream};
use super::executor::CudaExecutor;
use super::layout::{GpuOptions, RankDevice, SpinPermit};
use super::memory::release_retired;
use super::module::{Kernels, MarkKernels};
use super::network::Network;
use super::node::NodeExecutor;
use super::order::StreamOrder;
use super::packing::Packer;
use super::parameters::MOST_RANKS;
use super::peer_memory::PeerMemory;
use super::{agree, agree_on_success, imported, self_test, trace};
use crate::algorithm_files::Imported;
use crate::host::HostExecutor;
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result, log};

/// Returns once the links have passed the self-test. All ranks succeed, or all fail.
pub fn connect(gpu: Gpu, options: GpuOptions, host: &mut HostExecutor, limits: &WaitLimits) -> Result<CudaExecutor> {
    let (rank, ranks) = (host.rank(), host.ranks());
    if ranks > MOST_RANKS {
        return Err(
            ErrorKind::InvalidUsage.because(format!("rsrun's GPU collectives serve at most {MOST_RANKS} ranks"))
        );
    }
    gpu.apart_from_captures(|| {
        let prepared =
            Kernels::load(gpu).and_then(|kernels| Ok((kernels, StreamOrder::new(gpu)?, PrivateStream::new()?)));
        let (kernels, order, stream) = agree_on_success(host, prepared)?;
        let files: Vec<_> = host.take_files().into_iter().filter(imported::fits_a_gpu).collect();
        release_retired();
        let permit = SpinPermit::take();
        let everyone = agree(host, RankDevice::here(gpu, options.blocks, permit.is_some()))?;
        // The peers have now closed their mappings of retired inboxes.
        release_retired();
        let nodes = Layout::new(everyone.iter().map(|place| &place.node));
        let on_node = host.among(nodes.members(nodes.node_of(rank)).to_vec(), |host| {
            let peer_memory = PeerMemory::connect(gpu, (options, !files.is_empty()), &everyone, &stream, host)?;
            let _spin_permit = permit.filter(|_| peer_memory.layout.needs_spin_permit);
            let node = NodeExecutor { peer_memory, kernels, slices_run: 0 };
            let mut executor = CudaExecutor {
                place: (rank, ranks),
                node,
                network: None,
                packer: None,
                order,
                files: Vec::new(),
                marks: None,
                _spin_permit,
            };
            self_test::run(&mut executor, &stream, host, limits).map(|()| executor)
        });
        let mut executor = agree_on_success(host, on_node)?;
        if nodes.nodes() > 1 {
            executor.network = Some(Network::connect(&mut executor.node.peer_memory, nodes, &everyone, &stream, host)?);
            self_test::run(&mut executor, &stream, host, limits)?;
        }
        finish(&mut executor, files, &stream, host)?;
        let PeerMemory { layout, device_bytes, .. } = &executor.node.peer_memory;
        log::info(|| format!("rank {rank} on GPU {} takes {device_bytes} bytes: {layout:?}", gpu.ordinal));
        Ok(executor)
    })
}

/// Adds what the self-test must not use.
fn finish(
    executor: &mut CudaExecutor,
    files: Vec<Imported>,
    stream: &PrivateStream,
    host: &mut HostExecutor,
) -> Result<()> {
    let gpu = executor.node.peer_memory.gpu;
    if executor.network.is_some() || !executor.node.waits_in_kernels() {
        let packer = Packer::new(&mut executor.node.peer_memory, executor.place, stream);
        executor.packer = Some(agree_on_success(host, packer)?);
    }
    if !files.is_empty() {
        let links = (0..host.ranks()).map(|rank| executor.open_link(rank)).collect();
        let links = agree_on_success(host, links)?;
        let loaded = imported::load(files, (&mut executor.node.peer_memory, links), stream, host);
        executor.files = agree_on_success(host, loaded)?;
    }
    let opened = trace::open(gpu, host.connections().tracer.member, Venue::Gpu)
        .and_then(|recording| Ok((recording.is_traced().then(|| MarkKernels::load(gpu)).transpose()?, recording)));
    (executor.marks, executor.node.peer_memory.recording) = agree_on_success(host, opened)?;
    Ok(())
}
