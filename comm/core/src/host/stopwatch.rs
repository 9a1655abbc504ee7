//! Sums up the phases of a collective for each peer. A record for each slice would cost more than a trace may.

use rsrun_sys::record::{Kind, Operation, Record, Venue};

use crate::tracer::Tracer;

/// How far a peer's next payload has come.
#[derive(Clone, Copy, Default, PartialEq)]
enum Payload {
    #[default]
    Absent,
    ArrivingSince(u64),
    Whole,
}

#[derive(Clone, Copy, Default)]
struct PeerTimes {
    /// For each kind, where its record is, or 0.
    places: [u32; Kind::ALL.len()],
    payload: Payload,
}

/// Outside a traced call, all methods return at once.
pub struct Stopwatch {
    tracer: Tracer,
    venue: Venue,
    calls: u32,
    /// The call's own record, and then those of its phases.
    records: Vec<Record>,
    peers: Vec<PeerTimes>,
    /// Each lap begins where the last ended, which halves the looks at the clock.
    lap_began: u64,
}

impl Stopwatch {
    pub fn new(tracer: Tracer) -> Stopwatch {
        let peers = vec![PeerTimes::default(); if tracer.is_on() { tracer.member.ranks as usize } else { 0 }];
        Stopwatch { tracer, venue: Venue::Host, calls: 0, records: Vec::new(), peers, lap_began: 0 }
    }

    /// The GPU records its calls itself, so this records only what arrives for them, which shows how fast a link is.
    pub fn of_arrivals(tracer: Tracer) -> Stopwatch {
        Stopwatch { venue: Venue::Relay, ..Stopwatch::new(tracer) }
    }

    pub fn begin(&mut self, operation: Operation, bytes: usize) {
        if !self.tracer.is_on() {
            return;
        }
        if self.venue == Venue::Relay {
            self.records.push(self.tracer.call(0, Operation::Messages, self.venue, bytes));
        } else {
            self.calls = self.calls.wrapping_add(1);
            self.records.push(self.tracer.call(self.calls, operation, self.venue, bytes));
            self.tracer.write(&self.records);
        }
        self.lap_began = self.records[0].begin;
    }

    /// A call that has failed leaves its phases, but no end.
    pub fn end(&mut self, is_done: bool) {
        let Some((call, phases)) = self.records.split_first_mut() else { return };
        *call = self.tracer.until_now(*call, Kind::Ended);
        phases.iter().for_each(|phase| self.peers[phase.peer as usize] = PeerTimes::default());
        self.records.retain(|record| match record.kind {
            kind if self.venue == Venue::Relay => kind == Kind::Receive,
            kind => is_done || kind != Kind::Ended,
        });
        self.tracer.write(&self.records);
        self.records.clear();
    }

    fn is_running(&self) -> bool {
        !self.records.is_empty()
    }

    /// Adds the lap to a phase with each of the peers.
    pub fn note(&mut self, kind: Kind, peers: impl IntoIterator<Item = usize>, bytes: usize) {
        if self.is_running() {
            let (begin, end) = self.lap();
            peers.into_iter().for_each(|peer| self.add(kind, peer, (begin, end), end - begin, bytes));
        }
    }

    /// For work that concerns no peer.
    pub fn skip_lap(&mut self) {
        self.note(Kind::Wait, [], 0);
    }

    pub fn payload_has_begun(&mut self, peer: usize) {
        if self.is_running() && self.peers[peer].payload == Payload::Absent {
            self.peers[peer].payload = Payload::ArrivingSince(self.lap_began);
        }
    }

    pub fn payload_is_whole(&mut self, peer: usize, bytes: usize) {
        if let Some(Payload::ArrivingSince(begin)) = self.peers.get(peer).map(|peer| peer.payload) {
            let (_, end) = self.lap();
            self.peers[peer].payload = Payload::Whole;
            self.add(Kind::Receive, peer, (begin, end), end - begin, bytes);
        }
    }

    pub fn payload_is_copied(&mut self, peer: usize, bytes: usize) {
        self.payload_is_whole(peer, bytes);
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.payload = Payload::Absent);
    }

    /// A reduction reads payloads where they arrive, so receiving each takes its share of that time too.
    pub fn payloads_are_reduced(&mut self, peers: impl Iterator<Item = usize> + Clone, bytes: usize) {
        if !self.is_running() {
            return;
        }
        let (begin, end) = self.lap();
        let count = peers.clone().count() as u64;
        for peer in peers {
            self.add(Kind::Reduce, peer, (begin, end), end - begin, bytes);
            self.add(Kind::Receive, peer, (begin, end), (end - begin) / count, 0);
            self.peers[peer].payload = Payload::Absent;
        }
    }

    fn lap(&mut self) -> (u64, u64) {
        let now = self.tracer.now();
        (std::mem::replace(&mut self.lap_began, now), now)
    }

    fn add(&mut self, kind: Kind, peer: usize, (begin, end): (u64, u64), busy: u64, bytes: usize) {
        let place = &mut self.peers[peer].places[kind as usize];
        if *place == 0 {
            *place = self.records.len() as u32;
            self.records.push(Record { kind, peer: peer as u32, bytes: 0, begin, ..self.records[0] });
        }
        let phase = &mut self.records[*place as usize];
        // A wait in both directions is one wait.
        if phase.end == end && kind == Kind::Wait {
            return;
        }
        phase.end = end;
        phase.busy += busy;
        phase.bytes += bytes as u64;
    }
}
