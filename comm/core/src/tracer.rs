//! What the host records of a communicator's work.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rsrun_plan::Collective;
use rsrun_sys::clock;
use rsrun_sys::fork::OwningProcess;
pub use rsrun_sys::record::Operation;
use rsrun_sys::record::{Kind, Record, Venue};
use rsrun_sys::ring::Ring;

use crate::{Result, agent};

/// A rank of a communicator, as its records name it.
#[derive(Debug, Clone, Copy)]
pub struct TracedRank {
    pub communicator: u64,
    pub rank: u32,
    pub ranks: u32,
}

/// A short name that is the same on all ranks. It may be made from a secret, which it is too short to reveal.
pub fn fingerprint(origin: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(origin)
}

pub fn operation_of(collective: Collective) -> Operation {
    Operation::ALL[collective.number()]
}

#[derive(Clone)]
pub struct Tracer {
    pub member: TracedRank,
    ring: Ring,
    is_on: bool,
}

impl Tracer {
    pub fn new(member: TracedRank) -> Result<Tracer> {
        static RING: Mutex<Option<(OwningProcess, Ring)>> = Mutex::new(None);
        let mut shared = RING.lock().unwrap();
        let ring = match &*shared {
            Some((origin, ring)) if origin.is_here() => ring.clone(),
            _ => shared.insert((OwningProcess::here(), agent::share_ring()?)).1.clone(),
        };
        Ok(Tracer { member, is_on: ring.capacity() > 0, ring })
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// It is 0, and costs nothing, unless the job is traced.
    pub fn now(&self) -> u64 {
        if self.is_on { clock::now() } else { 0 }
    }

    /// Traced or not, this tells `rsrun status` who keeps the others waiting.
    pub fn tally(&self, waited: Duration, has_ended: bool) {
        self.ring.header().waited.fetch_add(waited.as_nanos() as u64, Relaxed);
        self.ring.header().waits.fetch_add(has_ended.into(), Relaxed);
    }

    /// The record of a call that begins now.
    pub fn call(&self, number: u32, operation: Operation, venue: Venue, bytes: usize) -> Record {
        let (TracedRank { communicator, rank: member, ranks: peer }, now) = (self.member, self.now());
        let kind = Kind::Began;
        let bytes = bytes as u64;
        Record {
            communicator,
            call: number,
            member,
            kind,
            operation,
            venue,
            peer,
            bytes,
            begin: now,
            end: now,
            busy: 0,
        }
    }

    /// Turns the record of a call's beginning into that of the whole call, or of a phase that has lasted as long.
    pub fn until_now(&self, began: Record, kind: Kind) -> Record {
        let end = self.now();
        Record { kind, end, busy: end - began.begin, ..began }
    }

    pub fn write(&self, records: &[Record]) {
        if self.is_on {
            self.ring.write(records);
        }
    }
}
