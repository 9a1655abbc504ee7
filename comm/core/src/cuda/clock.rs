//! Keeps a ring's offset between the GPU's clock and the host's up to date.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rsrun_sys::clock::{self, Alignment};
use rsrun_sys::ring::{Ring, RingHeader};

use super::driver::Gpu;
use super::module::{Kernel, MarkKernels};
use crate::{ErrorKind, Result, Stream, in_background};

const INTERVAL: Duration = Duration::from_secs(1);
/// The first answer is slow if the GPU was asleep.
const QUESTIONS: usize = 3;
/// A GPU that is busy with another process answers much later, and is not worth a core.
const SPIN_NANOSECONDS: u64 = 200_000;
/// A call that takes longer is stuck behind a hung kernel, whose abort must not wait for it.
const LAST_CALL: Duration = Duration::from_millis(50);

/// Once this is dropped the clock makes no more calls to CUDA, so that the program may reset the device.
pub struct RunningClock(Arc<ClockFlags>);

#[derive(Default)]
struct ClockFlags {
    is_stopped: AtomicBool,
    is_in_cuda: AtomicBool,
}

impl Drop for RunningClock {
    fn drop(&mut self) {
        self.0.is_stopped.store(true, SeqCst);
        let start = Instant::now();
        while self.0.is_in_cuda.load(SeqCst) && start.elapsed() < LAST_CALL {
            std::thread::yield_now();
        }
    }
}

struct GpuClock {
    gpu: Gpu,
    ring: Ring,
    ring_on_gpu: u64,
    kernel: Kernel,
    stream: Stream,
    control: Arc<ClockFlags>,
    best: Option<Alignment>,
}

/// The GPU's context must be current. The ring's mapping and the stream must last as long as it does.
pub fn follow(gpu: Gpu, ring: Ring, ring_on_gpu: u64, stream: Stream) -> Result<Arc<RunningClock>> {
    let kernel = MarkKernels::load(gpu)?.clock;
    let control = Arc::<ClockFlags>::default();
    let mut clock = GpuClock { gpu, ring, ring_on_gpu, kernel, stream, control: control.clone(), best: None };
    clock.align()?;
    in_background("rsrun-gpu-clock", move || {
        std::thread::sleep(INTERVAL);
        while clock.align().is_ok() {
            std::thread::sleep(INTERVAL);
        }
    })?;
    Ok(Arc::new(RunningClock(control)))
}

impl GpuClock {
    fn align(&mut self) -> Result<()> {
        let header = self.ring.header();
        let place = self.ring_on_gpu + std::mem::offset_of!(RingHeader, clock_reading) as u64;
        for _ in 0..QUESTIONS {
            let asked = clock::now();
            self.on_gpu(|| {
                // Only here, because a clock that has stopped would wipe its successor's reading.
                header.clock_reading.store(0, Relaxed);
                // SAFETY: the ring's mapping and the stream last as long as the context.
                unsafe { self.kernel.launch((1, 1), &place, self.stream) }
            })?;
            while header.clock_reading.load(Relaxed) == 0 {
                if clock::now() - asked > SPIN_NANOSECONDS {
                    std::thread::sleep(Duration::from_millis(1));
                    // SAFETY: as above. A GPU that has failed will never answer.
                    self.on_gpu(|| unsafe { self.stream.is_idle() }.map(drop))?;
                }
            }
            let best = Alignment::new(asked, header.clock_reading.load(Relaxed), clock::now()).or_earlier(self.best);
            header.clock_offset.store(best.offset.wrapping_neg(), Relaxed);
            header.clock_error.store(best.error, Relaxed);
            self.best = Some(best);
        }
        Ok(())
    }

    fn on_gpu(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.control.is_in_cuda.store(true, SeqCst);
        let outcome = match self.control.is_stopped.load(SeqCst) {
            true => Err(ErrorKind::Cuda.because("the clock has stopped")),
            false => self.gpu.apart_from_captures(work),
        };
        self.control.is_in_cuda.store(false, SeqCst);
        outcome
    }
}
