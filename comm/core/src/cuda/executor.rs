//! Puts a communicator's calls into streams.

use std::time::Duration;

use rsrun_sys::record::Venue;

use super::driver::{Gpu, PrivateStream, cuda};
use super::fabric::Fabric;
use super::imported::{self, Loaded};
use super::layout::{Waiting, Wishes};
use super::module::Kernels;
use super::order::StreamOrder;
use super::stop::Stopper;
use super::{agree_on_success, in_kernel, in_stream, messages, proof, trace};
use crate::call::LocalCopy;
use crate::host::HostExecutor;
use crate::wait::Patience;
use crate::{Call, Message, Result, Stream, log};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

pub struct CudaExecutor {
    pub(crate) fabric: Fabric,
    kernels: Kernels,
    order: StreamOrder,
    slices_run: usize,
    files: Vec<Loaded>,
}

impl CudaExecutor {
    /// Returns once the links have proved themselves. All ranks succeed, or all fail.
    pub fn connect(gpu: Gpu, wishes: Wishes, host: &mut HostExecutor, patience: &Patience) -> Result<CudaExecutor> {
        gpu.apart_from_captures(|| {
            let prepared =
                Kernels::load(gpu).and_then(|kernels| Ok((kernels, StreamOrder::new(gpu)?, PrivateStream::new()?)));
            let (kernels, order, stream) = agree_on_success(host, prepared)?;
            let files: Vec<_> = host.take_files().into_iter().filter(imported::fits_a_gpu).collect();
            let mut fabric =
                Fabric::connect(gpu, (wishes, !files.is_empty()), &order.last_call, &stream, host, patience)?;
            let loaded = trace::open(gpu, host.board().tracer.member, Venue::Gpu).and_then(|recording| {
                Ok((imported::load(files, &mut fabric, recording.is_traced(), &stream)?, recording))
            });
            let (files, recording) = agree_on_success(host, loaded)?;
            let mut executor = CudaExecutor { fabric, kernels, order, slices_run: 0, files: Vec::new() };
            proof::run(&mut executor, stream, host, patience).inspect_err(|_| executor.fabric.board.abort())?;
            (executor.fabric.recording, executor.files) = (recording, files);
            let Fabric { rank, layout, device_bytes, .. } = &executor.fabric;
            log::info(|| format!("rank {rank} on GPU {} takes {device_bytes} bytes: {layout:?}", gpu.ordinal));
            Ok(executor)
        })
    }

    /// Waits until the GPU has finished every call, a kernel reports a failure, or `may_wait` fails.
    pub fn finish(&self, may_wait: impl Fn() -> Result<()>) -> Result<()> {
        self.fabric.gpu.apart_from_captures(|| {
            while !self.order.last_call.is_done()? {
                self.fabric.board.health().and_then(|()| may_wait())?;
                std::thread::sleep(POLL_INTERVAL);
            }
            Ok(())
        })
    }

    pub fn stopper(&self) -> Stopper {
        Stopper { gpu: self.fabric.gpu, last_call: self.order.last_call.clone(), state: self.fabric.state() }
    }

    /// Puts what comes next in each stream after the calls so far, and later calls after what the streams hold now.
    ///
    /// # Safety
    /// The streams must be valid on this GPU.
    pub unsafe fn join(&mut self, streams: &[Stream]) -> Result<()> {
        // SAFETY: as the caller promises.
        self.fabric.gpu.with(|| streams.iter().try_for_each(|&stream| unsafe { self.order.in_turn(stream, || Ok(())) }))
    }

    /// # Safety
    /// The call's buffers and stream must be valid on this GPU.
    pub unsafe fn run(&mut self, call: &Call) -> Result<()> {
        let CudaExecutor { fabric, kernels, order, slices_run, files } = self;
        if call.count == 0 {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        fabric.gpu.with(|| unsafe {
            order.in_turn(call.stream, || {
                match (files.iter_mut().find(|file| file.fits(call)), fabric.layout.waiting) {
                    (None, Waiting::InKernel) => in_kernel::run(fabric, kernels, call),
                    (None, Waiting::InStream) => in_stream::run(fabric, kernels, call, slices_run),
                    (Some(file), Waiting::InKernel) => {
                        file.run(fabric, call, || in_kernel::compare(fabric, kernels, call))
                    }
                    (Some(file), Waiting::InStream) => {
                        file.run(fabric, call, || in_stream::compare(fabric, kernels, call, slices_run))
                    }
                }
            })
        })
    }

    /// # Safety
    /// The buffers and streams must be valid on this GPU.
    pub unsafe fn exchange(&mut self, messages: &[Message], copies: &[LocalCopy], stream: Stream) -> Result<()> {
        let CudaExecutor { fabric, kernels, order, .. } = self;
        // SAFETY: as the caller promises.
        fabric.gpu.with(|| unsafe {
            order.in_turn(stream, || {
                copies.iter().try_for_each(|copy| {
                    cuda!(cuMemcpyAsync(copy.into as u64, copy.from as u64, copy.bytes, stream.0 as _))
                })?;
                messages::run(fabric, kernels, messages, stream)
            })
        })
    }
}
