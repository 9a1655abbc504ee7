//! What kernels need in order to record: a ring for each context, a journal for each communicator, and a known clock.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use rsrun_kernels::cuda::{self as abi, JOURNAL_BYTES};
use rsrun_sys::clock::{self, Alignment};
use rsrun_sys::record::{Operation, Venue};
use rsrun_sys::ring::{Header, Ring};

use super::driver::{Gpu, PrivateStream};
use super::memory::Mapping;
use super::module::{Kernel, Marks};
use crate::tracer::Member;
use crate::{Result, Stream, agent, in_background};

const PAGE_BYTES: usize = 64 << 10;
const CLOCK_INTERVAL: Duration = Duration::from_secs(1);
/// The first answer is slow if the GPU was asleep.
const CLOCK_QUESTIONS: usize = 3;
/// A GPU that is busy with another process answers much later, and is not worth a core.
const CLOCK_SPIN_NANOSECONDS: u64 = 200_000;

/// Nothing of it is ever freed, because a graph may refer to it for longer than its communicator lives.
struct Context {
    ring: Ring,
    ring_on_gpu: Arc<Mapping>,
    /// The first begins with the counters, and the rest is journals.
    pages: Vec<Arc<Mapping>>,
    used_bytes: usize,
}

impl Context {
    fn open(gpu: Gpu) -> Result<Context> {
        let ring = agent::share_ring()?;
        let ring_on_gpu = Mapping::of_host(gpu, ring.memory.clone())?;
        if ring.capacity() > 0 {
            GpuClock::follow(gpu, ring.clone(), ring_on_gpu.clone())?;
        }
        let mut context = Context { ring, ring_on_gpu, pages: Vec::new(), used_bytes: PAGE_BYTES };
        context.take_zeros(gpu).map(|_counters| context)
    }

    fn take_zeros(&mut self, gpu: Gpu) -> Result<u64> {
        if self.used_bytes == PAGE_BYTES {
            self.pages.push(Mapping::allocate(gpu, PAGE_BYTES, PAGE_BYTES, &PrivateStream::new()?)?);
            self.used_bytes = 0;
        }
        self.used_bytes += JOURNAL_BYTES;
        Ok(self.pages[self.pages.len() - 1].address + (self.used_bytes - JOURNAL_BYTES) as u64)
    }
}

/// The GPU's context must be current.
pub fn open(gpu: Gpu, member: Member, venue: Venue) -> Result<abi::Trace> {
    static CONTEXTS: LazyLock<Mutex<HashMap<Gpu, Context>>> = LazyLock::new(Mutex::default);
    let mut contexts = CONTEXTS.lock().unwrap();
    let context = match contexts.entry(gpu) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => place.insert(Context::open(gpu)?),
    };
    Ok(abi::Trace {
        journal: context.take_zeros(gpu)?,
        ring: context.ring_on_gpu.address,
        counters: context.pages[0].address,
        communicator: member.communicator,
        slots: context.ring.capacity() as u32,
        member: member.rank,
        ranks: member.ranks,
        venue: venue as u16,
        ..abi::Trace::default()
    })
}

pub fn for_call(trace: abi::Trace, operation: Operation, bytes: usize) -> abi::Trace {
    abi::Trace { operation: operation as u16, bytes: bytes as u64, ..trace }
}

/// Keeps the ring's offset between the GPU's clock and the host's up to date, for as long as CUDA runs.
struct GpuClock {
    ring: Ring,
    ring_on_gpu: Arc<Mapping>,
    kernel: Kernel,
    stream: Stream,
    best: Option<Alignment>,
}

impl GpuClock {
    fn follow(gpu: Gpu, ring: Ring, ring_on_gpu: Arc<Mapping>) -> Result<()> {
        let (kernel, stream) = (Marks::load(gpu)?.clock, PrivateStream::new()?);
        let mut clock = GpuClock { ring, ring_on_gpu, kernel, stream: stream.0, best: None };
        clock.align()?;
        in_background("rsrun-gpu-clock", move || {
            let _kept = stream;
            std::thread::sleep(CLOCK_INTERVAL);
            while gpu.apart_from_captures(|| clock.align()).is_ok() {
                std::thread::sleep(CLOCK_INTERVAL);
            }
        })
    }

    fn align(&mut self) -> Result<()> {
        let header = self.ring.header();
        let place = self.ring_on_gpu.address + std::mem::offset_of!(Header, clock_reading) as u64;
        for _ in 0..CLOCK_QUESTIONS {
            header.clock_reading.store(0, Relaxed);
            let asked = clock::now();
            // SAFETY: the ring stays mapped, and the stream lives as long as this value.
            unsafe { self.kernel.launch((1, 1), &place, self.stream) }?;
            while header.clock_reading.load(Relaxed) == 0 {
                if clock::now() - asked > CLOCK_SPIN_NANOSECONDS {
                    std::thread::sleep(Duration::from_millis(1));
                    // SAFETY: as above. A GPU that has failed will never answer.
                    unsafe { self.stream.check() }?;
                }
            }
            let best = Alignment::new(asked, header.clock_reading.load(Relaxed), clock::now()).or_earlier(self.best);
            header.clock_offset.store(best.offset.wrapping_neg(), Relaxed);
            header.clock_error.store(best.error, Relaxed);
            self.best = Some(best);
        }
        Ok(())
    }
}
