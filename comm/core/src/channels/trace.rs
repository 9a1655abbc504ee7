//! Moves the waits that kernels have timed into the trace.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rsrun_sys::record::{Kind, Operation, Record, Venue};

use super::state::{HostState, TRACE_SLOTS};
use crate::tracer::Tracer;

/// The two clocks drift apart by less than one part in this.
const DRIFT: u64 = 10_000;

#[derive(Default)]
pub struct WaitReader {
    read: u64,
    /// What turns the GPU's time into the host's, and when that was last estimated.
    offset: Option<(i64, u64)>,
}

impl WaitReader {
    pub fn read(&mut self, state: &HostState, tracer: &Tracer) {
        for _ in 0..TRACE_SLOTS {
            let wait = &state.waits[self.read as usize % TRACE_SLOTS];
            // Kernels never wait for the reader, so a higher number has overwritten the one that was due.
            let number = wait.number.load(Acquire);
            if number <= self.read {
                return;
            }
            self.read = number;
            let [peer, begin, end] = [&wait.peer, &wait.begin, &wait.end].map(|word| word.load(Relaxed));
            let call = tracer.call(0, Operation::Messages, Venue::Gpu, 0);
            let busy = end.saturating_sub(begin);
            let end = self.on_host(end, call.end);
            tracer.write(&[Record {
                kind: Kind::Wait,
                peer: peer as u32,
                begin: end.saturating_sub(busy),
                end,
                busy,
                ..call
            }]);
        }
    }

    /// A wait is read only after its end, so the one that was read soonest gives the best offset.
    fn on_host(&mut self, on_gpu: u64, now: u64) -> u64 {
        let earlier = self.offset.map_or(i64::MAX, |(offset, then)| offset + ((now - then) / DRIFT) as i64);
        let offset = earlier.min(now.wrapping_sub(on_gpu) as i64);
        self.offset = Some((offset, now));
        on_gpu.wrapping_add_signed(offset)
    }
}
