//! Each rank's calls, and which of them are one collective.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rsrun_sys::record::{Kind, Operation, Record, Venue};

use crate::reading::{RankFile, Trace};

const UNKNOWN_COMMUNICATOR: u64 = 0;
/// Later ones mostly follow from the first.
const MOST_UNFINISHED: usize = 3;

pub struct TracedCall<'a> {
    pub rank: usize,
    /// Tells apart the members that one rank has in a communicator.
    pub thread: usize,
    /// Its `Ended`, or else its `Began`.
    pub record: &'a Record,
    /// It has no end, and that is not just because a record was dropped.
    pub is_unfinished: bool,
}

impl TracedCall<'_> {
    pub fn has_end(&self) -> bool {
        self.record.kind == Kind::Ended
    }

    pub fn shares_thread_with(&self, other: &TracedCall) -> bool {
        (self.rank, self.thread) == (other.rank, other.thread)
    }
}

/// A call that some ranks were in when the trace ended.
pub struct UnfinishedCall<'a> {
    pub record: &'a Record,
    pub inside: Vec<usize>,
    pub absent: Vec<usize>,
}

pub struct TracedCalls<'a> {
    /// By rank, thread and beginning.
    pub all: Vec<TracedCall<'a>>,
    /// Those of which every member has a record, as indices into `all` in the order of arrival.
    pub collectives: Vec<Vec<usize>>,
    /// The rank of each communicator's members.
    members: HashMap<u64, BTreeMap<u32, usize>>,
}

impl<'a> TracedCalls<'a> {
    pub fn of(trace: &'a Trace) -> TracedCalls<'a> {
        let mut calls = TracedCalls { all: Vec::new(), collectives: Vec::new(), members: HashMap::new() };
        for (index, rank) in trace.ranks.iter().enumerate() {
            calls.add_rank(index, rank);
        }
        calls.collectives = calls.match_up();
        calls
    }

    /// The rank at the other end of a phase, if it has files.
    pub fn peer_of(&self, phase: &Record) -> Option<usize> {
        self.members.get(&phase.communicator)?.get(&phase.peer).copied()
    }

    /// The oldest first, and for each rank only the first call of a communicator: the others queue behind it.
    pub fn unfinished(&self) -> Vec<UnfinishedCall<'a>> {
        let mut inside = BTreeMap::<_, (&Record, Vec<usize>)>::new();
        let mut seen = BTreeSet::new();
        for &TracedCall { rank, record, .. } in self.all.iter().filter(|call| call.is_unfinished) {
            if seen.insert((rank, stream(record))) {
                let key = (is_matchable(record).then_some((record.communicator, record.call)), record.operation);
                inside.entry(key).or_insert((record, Vec::new())).1.push(rank);
            }
        }
        let mut newest = HashMap::<_, u32>::new();
        for call in self.all.iter().filter(|call| is_matchable(call.record)) {
            let number = newest.entry((call.record.communicator, call.rank)).or_default();
            *number = call.record.call.max(*number);
        }
        let mut found: Vec<_> = inside.into_values().collect();
        found.sort_by_key(|(record, _)| record.begin);
        let describe = |(record, mut inside): (&'a Record, Vec<usize>)| {
            let members = self.members.get(&record.communicator).filter(|_| is_matchable(record));
            let is_behind = |&rank: &usize| newest.get(&(record.communicator, rank)) < Some(&record.call);
            let absent: BTreeSet<_> =
                members.into_iter().flat_map(BTreeMap::values).copied().filter(is_behind).collect();
            inside.dedup();
            UnfinishedCall { record, inside, absent: absent.into_iter().collect() }
        };
        found.into_iter().take(MOST_UNFINISHED).map(describe).collect()
    }

    fn add_rank(&mut self, rank: usize, RankFile { heading, records, .. }: &'a RankFile) {
        let mut threads_by_member = BTreeMap::new();
        for record in records.iter().filter(|record| record.communicator != UNKNOWN_COMMUNICATOR) {
            threads_by_member.insert((record.communicator, record.member), 0);
        }
        let mut before = (UNKNOWN_COMMUNICATOR, 0);
        for (&(communicator, member), thread) in &mut threads_by_member {
            *thread = if communicator == before.0 { before.1 + 1 } else { 0 };
            before = (communicator, *thread);
            self.members.entry(communicator).or_default().insert(member, rank);
        }

        let mut wholes: Vec<&Record> = records.iter().filter(|record| record.kind <= Kind::Ended).collect();
        wholes.sort_by_key(|record| (stream(record), record.call));
        let first = self.all.len();
        for alike in wholes.chunk_by(|a, b| stream(a) == stream(b)) {
            let thread = threads_by_member.get(&(alike[0].communicator, alike[0].member)).copied().unwrap_or(0);
            let last_ended = alike.iter().rfind(|record| record.kind == Kind::Ended).map(|record| record.call);
            for numbered in alike.chunk_by(|a, b| a.call == b.call) {
                let ended = numbered.iter().filter(|record| record.kind == Kind::Ended).map(|record| record.end).max();
                for &record in numbered.iter().filter(|each| each.kind == Kind::Ended || Some(each.begin) > ended) {
                    let lacks_end = record.kind == Kind::Began && record.venue != Venue::Gloo;
                    // Collectives end in order, and messages need not.
                    let may_be_overtaken = record.operation == Operation::Messages && heading.dropped_in_memory == 0;
                    let is_unfinished = lacks_end && (may_be_overtaken || Some(record.call) >= last_ended);
                    self.all.push(TracedCall { rank, thread, record, is_unfinished });
                }
            }
        }
        self.all[first..].sort_by_key(|call| (call.thread, call.record.begin));
    }

    fn match_up(&self) -> Vec<Vec<usize>> {
        let matchable = self.all.iter().enumerate().filter(|(_, call)| is_matchable(call.record));
        let mut places: Vec<_> = matchable
            .map(|(index, TracedCall { record, .. })| ((record.communicator, record.call), record.member, index))
            .collect();
        places.sort_unstable();
        let is_whole = |group: &&[((u64, u32), u32, usize)]| {
            group.len() > 1 && group.iter().map(|place| &place.1).eq(self.members[&group[0].0.0].keys())
        };
        let in_order_of_arrival = |group: &[(_, _, usize)]| {
            let mut indices: Vec<usize> = group.iter().map(|place| place.2).collect();
            indices.sort_by_key(|&index| self.all[index].record.begin);
            indices
        };
        places.chunk_by(|a, b| a.0 == b.0).filter(is_whole).map(in_order_of_arrival).collect()
    }
}

pub fn is_matchable(record: &Record) -> bool {
    record.communicator != UNKNOWN_COMMUNICATOR && record.operation != Operation::Messages
}

/// Calls that share this are numbered in one sequence.
fn stream(record: &Record) -> (u64, u32, bool) {
    (record.communicator, record.member, record.operation == Operation::Messages)
}
