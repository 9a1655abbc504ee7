//! Collectives among the ranks of one node, which are numbered by their places there.

use super::in_kernel::{self, Shots};
use super::in_stream;
use super::inbox::small_limit;
use super::layout::Waiting;
use super::module::Kernels;
use super::parameters::CallContext;
use super::peer_memory::PeerMemory;
use crate::{Call, Collective, Result, Stream};

pub struct NodeExecutor {
    pub peer_memory: PeerMemory,
    pub kernels: Kernels,
    pub slices_run: usize,
}

impl NodeExecutor {
    pub fn waits_in_kernels(&self) -> bool {
        self.peer_memory.layout.waiting == Waiting::InKernel
    }

    pub fn uses_copy_engines_for(&self, call: &Call) -> bool {
        let layout = &self.peer_memory.layout;
        layout.uses_copy_engines
            && matches!(call.collective, Collective::AllGather | Collective::AllToAll | Collective::Broadcast { .. })
            && call.bytes() > small_limit(layout.ranks)
    }

    /// # Safety
    /// The call's buffers and stream must be valid in the current context.
    pub unsafe fn run(&mut self, call: &Call, origin: CallContext, shots: Option<Shots>) -> Result<()> {
        let by_copy_engines = self.uses_copy_engines_for(call);
        // SAFETY: as the caller promises.
        unsafe {
            if self.waits_in_kernels() {
                if !by_copy_engines {
                    return in_kernel::run(&self.peer_memory, &self.kernels, call, origin, shots);
                }
                // A peer that is in another call would not look at the flags.
                self.compare(origin.signature, call.stream)?;
            }
            in_stream::run(&self.peer_memory, &self.kernels, call, origin, (&mut self.slices_run, by_copy_engines))
        }
    }

    /// Does only what shows a mismatch in [`NodeExecutor::run`].
    ///
    /// # Safety
    /// The stream must be valid in the current context.
    pub unsafe fn compare(&mut self, signature: u64, stream: Stream) -> Result<()> {
        let NodeExecutor { peer_memory, kernels, slices_run } = self;
        // SAFETY: as the caller promises.
        unsafe {
            match peer_memory.layout.waiting {
                _ if peer_memory.layout.ranks == 1 => Ok(()),
                Waiting::InKernel => in_kernel::compare(peer_memory, kernels, signature, stream),
                Waiting::InStream => in_stream::compare(peer_memory, kernels, signature, stream, slices_run),
            }
        }
    }
}
