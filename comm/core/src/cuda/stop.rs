//! After an abort the program may reuse its buffers, so no kernel may be left that could write to them.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use rsrun_kernels::cuda::KernelState;

use super::driver::{Gpu, PrivateStream, cuda};
use super::order::LastCall;
use crate::Result;
use crate::wait::poll_until;

/// Kernels that take longer are queued behind other work, and will do nothing when their turn comes.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct Stopper {
    pub gpu: Gpu,
    pub last_call: Arc<LastCall>,
    /// The address of the kernels' [`KernelState`].
    pub state: u64,
}

impl Stopper {
    /// The flag table must have been aborted, which ends the kernels that wait. An error means that CUDA has shut down.
    pub fn stop(&self) -> Result<()> {
        if !self.gpu.is_alive() {
            return Ok(());
        }
        self.gpu.apart_from_captures(|| {
            if self.last_call.is_done()? {
                return Ok(());
            }
            let stream = PrivateStream::new()?;
            // SAFETY: the state lives as long as the communicator.
            unsafe { cuda!(cuMemsetD32Async(self.state + offset_of!(KernelState, dead) as u64, 1, 1, stream.raw())) }?;
            // SAFETY: the stream is of this context.
            let has_stopped = || Result::Ok(self.last_call.is_done()? && unsafe { stream.0.is_idle() }?);
            poll_until(TIME_LIMIT, || has_stopped().unwrap_or(true));
            Ok(())
        })
    }
}
