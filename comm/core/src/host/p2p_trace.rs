//! Records each send and receive as a call of its own.

use rsrun_sys::record::{Kind, Operation, Record, Venue};

use crate::tracer::Tracer;
use crate::{Direction, P2pOp};

/// For a receive that is always open, which a trace would show as a call that never ended.
pub const UNTRACED_TAG: u64 = u64::MAX;

pub struct P2pTrace {
    tracer: Tracer,
    calls: u32,
    /// The operations that are not yet delivered, by their buffers.
    open: Vec<(usize, Direction, Record)>,
    /// When each peer's latest message began to arrive.
    arrivals: Vec<u64>,
}

impl P2pTrace {
    pub fn new(tracer: Tracer) -> P2pTrace {
        let arrivals = vec![0; if tracer.is_on() { tracer.member.ranks as usize } else { 0 }];
        P2pTrace { tracer, calls: 0, open: Vec::new(), arrivals }
    }

    pub fn posted(&mut self, op: &P2pOp) {
        if self.tracer.is_on() && op.tag != UNTRACED_TAG {
            self.calls = self.calls.wrapping_add(1);
            let began = self.tracer.call(self.calls, Operation::Messages, Venue::Host, op.bytes);
            self.tracer.write(&[began]);
            self.open.push((op.buffer, op.direction, began));
        }
    }

    pub fn arriving(&mut self, peer: usize) {
        self.arrivals.get_mut(peer).into_iter().for_each(|arrival| *arrival = self.tracer.now());
    }

    pub fn delivered(&mut self, op: &P2pOp, peer: usize) {
        let is_it = |(buffer, direction, _): &(_, _, _)| (*buffer, *direction) == (op.buffer, op.direction);
        let Some(index) = self.open.iter().position(is_it) else { return };
        let call = self.tracer.until_now(self.open.remove(index).2, Kind::Ended);
        let phase = |kind, begin, end| Record { kind, peer: peer as u32, begin, end, busy: end - begin, ..call };
        if op.direction == Direction::Send {
            return self.tracer.write(&[call, phase(Kind::Send, call.begin, call.end)]);
        }
        let arrival = self.arrivals[peer].max(call.begin);
        let wait = Record { bytes: 0, ..phase(Kind::Wait, call.begin, arrival) };
        self.tracer.write(&[call, wait, phase(Kind::Receive, arrival, call.end)]);
    }
}
