//! Records the calls that another library serves, by a mark in the stream before each and after it.

use rsrun_kernels::cuda as abi;
use rsrun_sys::record::{Kind, Operation, Record, Venue};

use crate::cuda::module::{Kernel, MarkKernels};
use crate::cuda::trace::{self, Recording};
use crate::tracer::{Member, Tracer};
use crate::{Gpu, Result, Stream};

/// Without a trace, marks serve only the tally of waits. Then one call in this many gets them.
const SAMPLING: u32 = 16;

/// One call, or a communicator's calls in one group.
#[derive(Clone, Copy)]
pub struct ForwardedCall {
    pub operation: Operation,
    pub bytes: usize,
    pub calls: u32,
    pub stream: Stream,
}

#[derive(Clone)]
pub enum Marker {
    OnGpu(Gpu, Kernel, Recording),
    /// Without a GPU, a call is over when it returns.
    OnHost(Tracer),
}

/// What [`Marker::close`] needs.
pub enum Opened {
    OnGpu(abi::Mark, Stream),
    OnHost(Record),
}

impl Marker {
    pub fn new(gpu: Option<Gpu>, member: Member) -> Result<Marker> {
        let Some(gpu) = gpu else { return Tracer::new(member).map(Marker::OnHost) };
        gpu.apart_from_captures(|| {
            Ok(Marker::OnGpu(gpu, MarkKernels::load(gpu)?.mark, trace::open(gpu, member, Venue::Forwarded)?))
        })
    }

    /// `number` counts the collectives, so that all ranks sample the same ones.
    ///
    /// # Safety
    /// The stream must be one of the marker's GPU.
    pub unsafe fn open(
        &self,
        number: u32,
        ForwardedCall { operation, bytes, calls, stream }: ForwardedCall,
    ) -> Option<Opened> {
        match *self {
            Marker::OnHost(ref tracer) => {
                let began = tracer.call(number, operation, Venue::Forwarded, bytes);
                tracer.write(&[began]);
                Some(Opened::OnHost(began))
            }
            Marker::OnGpu(gpu, kernel, ref recording) => {
                let (is_traced, is_collective) = (recording.is_traced(), operation != Operation::Messages);
                // Not at even intervals, which could be the same call in each step.
                let is_sampled = is_collective && number.wrapping_mul(0x9e37_79b9) < u32::MAX / SAMPLING;
                let weight = u32::from(is_collective) * if is_traced { 1 } else { SAMPLING };
                let mark = abi::Mark { trace: recording.for_call(operation, bytes), calls: 0, weight };
                // SAFETY: as the caller promises.
                let launch = || gpu.with(|| unsafe { kernel.launch((1, 1), &mark, stream) }).is_ok();
                ((is_traced || is_sampled) && launch()).then_some(Opened::OnGpu(abi::Mark { calls, ..mark }, stream))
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
            (Marker::OnGpu(gpu, kernel, _), Opened::OnGpu(mark, stream)) => {
                // SAFETY: as the caller promises.
                let _ = gpu.with(|| unsafe { kernel.launch((1, 1), &mark, stream) });
            }
            _ => unreachable!("a marker closes only what it has opened"),
        }
    }
}
