//! Who keeps the others waiting, by its own doing.
//!
//! Arriving last proves little: a slow link lets ranks leave a call at different times, and a wait in one communicator
//! delays the next. So a rank answers only for the extra time that it spent outside calls.

use std::cmp::Reverse;

use crate::Trace;
use crate::calls::{TracedCall, TracedCalls};
use crate::numbers::median;

/// Each rank's first collectives wait for imports, connections and warming up.
const START_UP_CALLS: usize = 5;
/// In nanoseconds. Less is put down to the operating system.
const LEAST_DELAY: u64 = 500_000;
pub const FEWEST_LATE_CALLS: usize = 5;
/// A rank is judged without its longest delays, which may be a checkpoint or a compilation.
const FORGIVEN_DELAYS: usize = 2;
const LEAST_SHARE_OF_RUN: f64 = 0.05;
/// A busy machine's scheduler can hold one rank back for a second or two, so a short run needs a larger share.
const LEAST_COST: f64 = 1e9;
const ENOUGH_SHARE_OF_RUN: f64 = 1.0 / 3.0;
const LEAST_TIMES_THE_TYPICAL_RANK: f64 = 4.0;

#[derive(Clone, Default)]
pub struct Delays {
    /// The collectives in which the rank was judged.
    pub calls: usize,
    /// By how much it was late in some of them, the longest first.
    pub delays: Vec<u64>,
}

impl Delays {
    pub fn total(&self) -> f64 {
        self.delays.iter().map(|&delay| delay as f64).sum()
    }

    fn lasting_total(&self) -> f64 {
        self.delays.iter().skip(FORGIVEN_DELAYS).map(|&delay| delay as f64).sum()
    }
}

pub struct Lateness {
    /// For each of [`TracedCalls::all`], how long others waited for it by its own doing.
    pub delays: Vec<u64>,
    pub ranks: Vec<Delays>,
    /// The worst first.
    pub stragglers: Vec<usize>,
    /// The time lost to all stragglers. Where several are late for one call, only the latest counts.
    pub cost: f64,
    pub judged_calls: usize,
    /// The length of the run that they cover.
    pub span: f64,
}

/// How one call compares with the others of its collective.
#[derive(Clone, Copy)]
struct CallArrival {
    after_the_median: u64,
    /// The longest that anyone who came earlier stayed. Not all wait in a collective that has a root.
    longest_stay: u64,
    /// Its time outside calls, less the median.
    extra: i64,
    least_delay: u64,
}

impl Lateness {
    pub fn of(trace: &Trace, calls: &TracedCalls) -> Lateness {
        let all = &calls.all;
        let ends = ends(calls);
        let outside = times_outside(calls, &ends);
        let is_judged = |collective: &&Vec<usize>| {
            collective.iter().all(|&index| outside[index].is_some())
                && collective.iter().any(|&index| all[index].rank != all[collective[0]].rank)
        };
        let judged: Vec<&Vec<usize>> = calls.collectives.iter().filter(is_judged).collect();

        let mut arrivals = vec![None; all.len()];
        let mut first = u64::MAX;
        let mut last = 0;
        for collective in &judged {
            let outside: Vec<u64> = collective.iter().filter_map(|&index| outside[index]).collect();
            let usually_outside = median(&mut outside.clone());
            let middle = &all[collective[(collective.len() - 1) / 2]];
            let mut longest_stay = 0;
            for (&index, outside) in collective.iter().zip(outside) {
                let call = &all[index];
                let begin = all[index].record.begin;
                let [own_error, middle_error] = [call, middle].map(|call| trace.ranks[call.rank].heading.clock_error);
                arrivals[index] = Some(CallArrival {
                    after_the_median: begin.saturating_sub(middle.record.begin),
                    longest_stay,
                    extra: outside as i64 - usually_outside as i64,
                    least_delay: LEAST_DELAY.max(own_error.saturating_add(middle_error)),
                });
                longest_stay = longest_stay.max(ends[index] - begin);
                first = first.min(begin);
                last = last.max(ends[index]);
            }
        }

        let delays = delays(all, &arrivals);
        let span = last.saturating_sub(first) as f64;
        let ranks = tallies(trace.ranks.len(), all, &judged, &delays);
        let stragglers = stragglers(&ranks, span);
        let mut is_straggler = vec![false; ranks.len()];
        for &rank in stragglers.iter() {
            is_straggler[rank] = true;
        }
        let cost_of = |collective: &&Vec<usize>| {
            collective.iter().filter(|&&index| is_straggler[all[index].rank]).map(|&index| delays[index]).max()
        };
        let cost = judged.iter().filter_map(cost_of).map(|cost| cost as f64).sum();
        Lateness { delays, ranks, stragglers, cost, judged_calls: judged.len(), span }
    }
}

/// When each call ended. Gloo does not say, so there a rank waits for the last to arrive unless it is seen to go on.
fn ends(TracedCalls { all, collectives, .. }: &TracedCalls) -> Vec<u64> {
    let next_begin = |index: usize| {
        all.get(index + 1).filter(|next| next.shares_thread_with(&all[index])).map(|next| next.record.begin)
    };
    let at_the_latest = |(index, call): (usize, &TracedCall)| {
        if call.has_end() { call.record.end } else { next_begin(index).unwrap_or(call.record.begin) }
    };
    let mut ends: Vec<u64> = all.iter().enumerate().map(at_the_latest).collect();
    for collective in collectives {
        let last_arrival = all[collective[collective.len() - 1]].record.begin;
        for &index in collective.iter().filter(|&&index| !all[index].has_end()) {
            let went_on = next_begin(index).is_some_and(|next| next < last_arrival);
            ends[index] = if went_on { all[index].record.begin } else { last_arrival };
        }
    }
    ends
}

/// For each part of a collective after start-up, the time that its thread was in no call since its last collective.
fn times_outside(TracedCalls { all, collectives, .. }: &TracedCalls, ends: &[u64]) -> Vec<Option<u64>> {
    let mut is_collective = vec![false; all.len()];
    collectives.iter().flatten().for_each(|&index| is_collective[index] = true);
    let mut times = Vec::with_capacity(all.len());
    for thread in all.chunk_by(TracedCall::shares_thread_with) {
        let mut inside_until = 0;
        let mut outside = 0;
        let mut collectives = 0;
        for call in thread {
            let index = times.len();
            outside += call.record.begin.saturating_sub(inside_until);
            inside_until = inside_until.max(ends[index]);
            times.push((is_collective[index] && collectives >= START_UP_CALLS).then_some(outside));
            if is_collective[index] {
                outside = 0;
                collectives += 1;
            }
        }
    }
    times
}

fn delays(all: &[TracedCall], arrivals: &[Option<CallArrival>]) -> Vec<u64> {
    let mut delays = Vec::with_capacity(all.len());
    for thread in all.chunk_by(TracedCall::shares_thread_with) {
        // What nobody waited for, as in a broadcast, makes the rank late for its next call.
        let mut carried = 0u64;
        for arrival in &arrivals[delays.len()..][..thread.len()] {
            delays.push(arrival.map_or(0, |arrival| {
                let own = carried.saturating_add_signed(arrival.extra).min(arrival.after_the_median);
                let delay = own.min(arrival.longest_stay);
                carried = own - delay;
                if delay > arrival.least_delay { delay } else { 0 }
            }));
        }
    }
    delays
}

fn tallies(ranks: usize, all: &[TracedCall], judged: &[&Vec<usize>], delays: &[u64]) -> Vec<Delays> {
    let mut tallies = vec![Delays::default(); ranks];
    for collective in judged {
        let mut parts: Vec<_> = collective.iter().map(|&index| (all[index].rank, Reverse(delays[index]))).collect();
        parts.sort_unstable();
        parts.dedup_by_key(|(rank, _)| *rank);
        for (rank, Reverse(delay)) in parts {
            tallies[rank].calls += 1;
            if delay > 0 {
                tallies[rank].delays.push(delay);
            }
        }
    }
    tallies.iter_mut().for_each(|tally| tally.delays.sort_unstable_by_key(|&delay| Reverse(delay)));
    tallies
}

fn stragglers(ranks: &[Delays], span: f64) -> Vec<usize> {
    let mut totals: Vec<f64> = ranks.iter().filter(|tally| tally.calls > 0).map(Delays::total).collect();
    if totals.is_empty() {
        return Vec::new();
    }
    let material = LEAST_COST.clamp(LEAST_SHARE_OF_RUN * span, ENOUGH_SHARE_OF_RUN * span);
    let least = material.max(LEAST_TIMES_THE_TYPICAL_RANK * median(&mut totals));
    let stands_out = |tally: &Delays| tally.delays.len() >= FEWEST_LATE_CALLS && tally.lasting_total() >= least;
    let mut named: Vec<usize> = (0..ranks.len()).filter(|&rank| stands_out(&ranks[rank])).collect();
    named.sort_by_cached_key(|&rank| Reverse(ranks[rank].total() as u64));
    named
}
