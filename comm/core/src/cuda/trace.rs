//! What kernels need in order to record: a ring for each context, a journal for each communicator, and a known clock.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use rsrun_kernels::cuda::{self as abi, Journal, TraceCounters};
use rsrun_sys::record::{Operation, Venue};
use rsrun_sys::ring::Ring;

use super::clock::{self, RunningClock};
use super::driver::{Gpu, PrivateStream};
use super::memory::Mapping;
use crate::tracer::TracedRank;
use crate::{Result, agent};

const PAGE_BYTES: usize = 64 << 10;
const JOURNAL_BYTES: usize = size_of::<Journal>();
const _: () = assert!(size_of::<TraceCounters>() <= JOURNAL_BYTES && PAGE_BYTES.is_multiple_of(JOURNAL_BYTES));

/// Nothing of it is ever freed, because a graph may refer to it for longer than its communicator lives.
struct TraceContext {
    ring: Ring,
    ring_on_gpu: Arc<Mapping>,
    /// The first begins with the counters, and the rest is journals.
    pages: Vec<Arc<Mapping>>,
    used_bytes: usize,
    /// Only a traced job has one.
    clock_stream: Option<PrivateStream>,
    clock: Weak<RunningClock>,
}

impl TraceContext {
    fn open(gpu: Gpu) -> Result<TraceContext> {
        let ring = agent::share_ring()?;
        let ring_on_gpu = Mapping::of_host(gpu, ring.memory.clone())?;
        let clock_stream = None;
        let clock = Weak::new();
        let mut context =
            TraceContext { ring, ring_on_gpu, pages: Vec::new(), used_bytes: PAGE_BYTES, clock_stream, clock };
        context.take_zeros(gpu).map(|_counters| context)
    }

    fn run_clock(&mut self, gpu: Gpu) -> Result<Arc<RunningClock>> {
        let stream = self.clock_stream.take().map_or_else(PrivateStream::new, Ok)?;
        let stream = self.clock_stream.insert(stream).0;
        let start = || clock::follow(gpu, self.ring.clone(), self.ring_on_gpu.address, stream);
        let clock = self.clock.upgrade().map_or_else(start, Ok)?;
        self.clock = Arc::downgrade(&clock);
        Ok(clock)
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

/// One communicator's part.
#[derive(Clone, Default)]
pub struct Recording {
    pub trace: abi::TraceTarget,
    _clock: Option<Arc<RunningClock>>,
}

impl Recording {
    pub fn is_traced(&self) -> bool {
        self.trace.slots > 0
    }

    pub fn for_call(&self, operation: Operation, bytes: usize) -> abi::TraceTarget {
        abi::TraceTarget { operation: operation as u16, bytes: bytes as u64, ..self.trace }
    }
}

/// The GPU's context must be current.
pub fn open(gpu: Gpu, member: TracedRank, venue: Venue) -> Result<Recording> {
    static CONTEXTS: LazyLock<Mutex<HashMap<Gpu, TraceContext>>> = LazyLock::new(Mutex::default);
    let mut contexts = CONTEXTS.lock().unwrap();
    let context = match contexts.entry(gpu) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => place.insert(TraceContext::open(gpu)?),
    };
    let trace = abi::TraceTarget {
        journal: context.take_zeros(gpu)?,
        ring: context.ring_on_gpu.address,
        counters: context.pages[0].address,
        communicator: member.communicator,
        slots: context.ring.capacity() as u32,
        member: member.rank,
        ranks: member.ranks,
        venue: venue as u16,
        ..abi::TraceTarget::default()
    };
    Ok(Recording { trace, _clock: (trace.slots > 0).then(|| context.run_clock(gpu)).transpose()? })
}
