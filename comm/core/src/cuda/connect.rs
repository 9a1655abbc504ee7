//! Sets up a communicator's GPUs.

use rsrun_sys::record::Venue;

use super::driver::{Gpu, PrivateStream};
use super::executor::CudaExecutor;
use super::layout::GpuOptions;
use super::module::Kernels;
use super::order::StreamOrder;
use super::peer_memory::PeerMemory;
use super::{agree_on_success, imported, self_test, trace};
use crate::host::HostExecutor;
use crate::wait::WaitLimits;
use crate::{Result, log};

/// Returns once the links have passed the self-test. All ranks succeed, or all fail.
pub fn connect(gpu: Gpu, options: GpuOptions, host: &mut HostExecutor, limits: &WaitLimits) -> Result<CudaExecutor> {
    gpu.apart_from_captures(|| {
        let prepared =
            Kernels::load(gpu).and_then(|kernels| Ok((kernels, StreamOrder::new(gpu)?, PrivateStream::new()?)));
        let (kernels, order, stream) = agree_on_success(host, prepared)?;
        let files: Vec<_> = host.take_files().into_iter().filter(imported::fits_a_gpu).collect();
        let mut peer_memory = PeerMemory::connect(gpu, (options, !files.is_empty()), &order.last_call, &stream, host)?;
        let loaded = trace::open(gpu, host.connections().tracer.member, Venue::Gpu).and_then(|recording| {
            Ok((imported::load(files, &mut peer_memory, recording.is_traced(), &stream)?, recording))
        });
        let (files, recording) = agree_on_success(host, loaded)?;
        let mut executor = CudaExecutor { peer_memory, kernels, order, slices_run: 0, files: Vec::new() };
        self_test::run(&mut executor, stream, host, limits).inspect_err(|_| executor.peer_memory.flag_table.abort())?;
        executor.peer_memory.recording = recording;
        executor.files = files;
        let PeerMemory { rank, layout, device_bytes, .. } = &executor.peer_memory;
        log::info(|| format!("rank {rank} on GPU {} takes {device_bytes} bytes: {layout:?}", gpu.ordinal));
        Ok(executor)
    })
}
