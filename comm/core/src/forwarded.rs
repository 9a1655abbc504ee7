//! Records the calls that another library serves, by a mark in the stream before each and after it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rsrun_kernels::cuda as abi;
use rsrun_sys::record::{Kind, Operation, Record, Venue};

use crate::cuda::module::{Kernel, MarkKernels};
use crate::cuda::trace::{self, Recording};
use crate::tracer::{TracedRank, Tracer};
use crate::{Gpu, Result, Stream};

/// Without a trace, marks serve only the tally of waits. Then one call in this many gets them.
const SAMPLING: u32 = 16;
/// The two marks take longer than a small call does. So where calls follow each other more closely than this, as in a
/// tight loop, only one in [`SAMPLING`] of those gets them.
const TIGHT_LOOP: Duration = Duration::from_micros(50);

/// One call, or a communicator's calls in one group.
#[derive(Clone, Copy)]
pub struct ForwardedCall {
    pub operation: Operation,
    pub bytes: usize,
    pub calls: u32,
    pub has_messages: bool,
    pub stream: Stream,
}

#[derive(Clone)]
pub enum Marker {
    OnGpu(Gpu, Kernel, Recording, Sampler),
    /// Without a GPU, a call is over when it returns.
    OnHost(Tracer),
}

/// Picks the calls that are timed. It holds the number and the time of the last one that it has considered.
#[derive(Clone, Default)]
pub struct Sampler(Arc<Mutex<Option<(u32, Instant)>>>);

impl Sampler {
    /// For how many calls this one stands, or 0 if it is not timed.
    fn weight(&self, number: u32, now: impl FnOnce() -> Instant) -> u32 {
        // Not at even intervals, which could be the same call in each step.
        let is_among = |weight: u32| number.wrapping_mul(0x9e37_79b9) < u32::MAX / weight;
        if !is_among(SAMPLING) {
            return 0;
        }
        let now = now();
        let last = self.0.lock().unwrap().replace((number, now));
        let is_tight = last.is_some_and(|(earlier, then)| now - then < TIGHT_LOOP * number.wrapping_sub(earlier));
        let weight = if is_tight { SAMPLING * SAMPLING } else { SAMPLING };
        if is_among(weight) { weight } else { 0 }
    }
}

/// What [`Marker::close`] needs.
pub enum Opened {
    OnGpu(abi::Mark, Stream),
    OnHost(Record),
}

impl Marker {
    pub fn new(gpu: Option<Gpu>, member: TracedRank) -> Result<Marker> {
        let Some(gpu) = gpu else { return Tracer::new(member).map(Marker::OnHost) };
        gpu.apart_from_captures(|| {
            Ok(Marker::OnGpu(
                gpu,
                MarkKernels::load(gpu)?.mark,
                trace::open(gpu, member, Venue::Forwarded)?,
                Sampler::default(),
            ))
        })
    }

    /// `number` counts the collectives, so that all ranks sample the same ones.
    ///
    /// # Safety
    /// The stream must be one of the marker's GPU.
    pub unsafe fn open(
        &self,
        number: u32,
        ForwardedCall { operation, bytes, calls, stream, .. }: ForwardedCall,
    ) -> Option<Opened> {
        match *self {
            Marker::OnHost(ref tracer) => {
                let began = tracer.call(number, operation, Venue::Forwarded, bytes);
                tracer.write(&[began]);
                Some(Opened::OnHost(began))
            }
            Marker::OnGpu(gpu, kernel, ref recording, ref sampler) => {
                let is_traced = recording.is_traced();
                let weight = match operation {
                    Operation::Messages => 0,
                    _ if is_traced => 1,
                    _ => sampler.weight(number, Instant::now),
                };
                let mark = abi::Mark { trace: recording.for_call(operation, bytes), calls: 0, weight };
                // SAFETY: as the caller promises.
                let launch = || gpu.with(|| unsafe { kernel.launch((1, 1), &mark, stream) }).is_ok();
                ((is_traced || weight > 0) && launch()).then_some(Opened::OnGpu(abi::Mark { calls, ..mark }, stream))
            }
        }
    }

    /// A failure is left for the call itself to report.
    ///
    /// # Safety
    /// The stream must still be valid.
    pub unsafe fn close(&self, opened: Opened) {
        match (self, opened) {
            (Marker::OnHost(tracer), Opened::OnHost(began)) => tracer.write(&[tracer.until_now(began, Kind::Ended)]),
            (Marker::OnGpu(gpu, kernel, ..), Opened::OnGpu(mark, stream)) => {
                // SAFETY: as the caller promises.
                let _ = gpu.with(|| unsafe { kernel.launch((1, 1), &mark, stream) });
            }
            _ => unreachable!("a marker closes only what it has opened"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tight_loop_gets_fewer_marks_that_stand_for_as_many_calls() {
        for (microseconds, marks) in [(1000, 6300..6500), (10, 380..420)] {
            let sampler = Sampler::default();
            let start = Instant::now();
            let weight = |number| sampler.weight(number, || start + Duration::from_micros(microseconds) * number);
            let weights: Vec<u32> = (1..=102_400).map(weight).filter(|&weight| weight > 0).collect();
            assert!(marks.contains(&weights.len()), "{}", weights.len());
            assert!(weights.iter().sum::<u32>().abs_diff(102_400) < 2000);
        }
    }
}
