//! Puts a communicator's calls into streams.

use std::time::Duration;

use super::driver::cuda;
use super::imported::Loaded;
use super::layout::Waiting;
use super::module::Kernels;
use super::order::StreamOrder;
use super::peer_memory::PeerMemory;
use super::stop::Stopper;
use super::{in_kernel, in_stream, messages};
use crate::call::LocalCopy;
use crate::{Call, Message, Result, Stream};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

pub struct CudaExecutor {
    pub(crate) peer_memory: PeerMemory,
    pub(super) kernels: Kernels,
    pub(super) order: StreamOrder,
    pub(super) slices_run: usize,
    pub(super) files: Vec<Loaded>,
}

impl CudaExecutor {
    /// Waits until the GPU has finished every call, a kernel reports a failure, or `may_wait` fails.
    pub fn finish(&self, may_wait: impl Fn() -> Result<()>) -> Result<()> {
        self.peer_memory.gpu.apart_from_captures(|| {
            while !self.order.last_call.is_done()? {
                self.peer_memory.flag_table.health().and_then(|()| may_wait())?;
                std::thread::sleep(POLL_INTERVAL);
            }
            Ok(())
        })
    }

    pub fn stopper(&self) -> Stopper {
        Stopper { gpu: self.peer_memory.gpu, last_call: self.order.last_call.clone(), state: self.peer_memory.state() }
    }

    /// Puts what comes next in each stream after the calls so far, and later calls after what the streams hold now.
    ///
    /// # Safety
    /// The streams must be valid on this GPU.
    pub unsafe fn join(&mut self, streams: &[Stream]) -> Result<()> {
        // SAFETY: as the caller promises.
        self.peer_memory
            .gpu
            .with(|| streams.iter().try_for_each(|&stream| unsafe { self.order.in_turn(stream, || Ok(())) }))
    }

    /// # Safety
    /// The call's buffers and stream must be valid on this GPU.
    pub unsafe fn run(&mut self, call: &Call) -> Result<()> {
        let CudaExecutor { peer_memory, kernels, order, slices_run, files } = self;
        if call.count == 0 {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        peer_memory.gpu.with(|| unsafe {
            order.in_turn(call.stream, || {
                match (files.iter_mut().find(|file| file.fits(call)), peer_memory.layout.waiting) {
                    (None, Waiting::InKernel) => in_kernel::run(peer_memory, kernels, call),
                    (None, Waiting::InStream) => in_stream::run(peer_memory, kernels, call, slices_run),
                    (Some(file), Waiting::InKernel) => {
                        file.run(peer_memory, call, || in_kernel::compare(peer_memory, kernels, call))
                    }
                    (Some(file), Waiting::InStream) => {
                        file.run(peer_memory, call, || in_stream::compare(peer_memory, kernels, call, slices_run))
                    }
                }
            })
        })
    }

    /// # Safety
    /// The buffers and streams must be valid on this GPU.
    pub unsafe fn exchange(&mut self, messages: &[Message], copies: &[LocalCopy], stream: Stream) -> Result<()> {
        let CudaExecutor { peer_memory, kernels, order, .. } = self;
        // SAFETY: as the caller promises.
        peer_memory.gpu.with(|| unsafe {
            order.in_turn(stream, || {
                copies.iter().try_for_each(|copy| {
                    cuda!(cuMemcpyAsync(copy.into as u64, copy.from as u64, copy.bytes, stream.0 as _))
                })?;
                messages::run(peer_memory, kernels, messages, stream)
            })
        })
    }
}
