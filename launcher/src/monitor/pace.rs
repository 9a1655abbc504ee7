//! How much each rank has lately waited for the others. A straggler is the one that does not.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rsrun_proto::job::{Pace, WaitSummary};
use rsrun_sys::ring::Ring;

/// The first finds a new straggler soon, and the second one in a job with long steps.
const WINDOWS: [Duration; 2] = [Duration::from_secs(8), Duration::from_secs(60)];

/// Counted from the rank's start.
#[derive(Clone, Copy)]
struct PaceSample {
    taken: Instant,
    waited: Duration,
    waits: u64,
}

#[derive(Clone, Default)]
pub struct Pacer {
    rings: Vec<Ring>,
    samples: VecDeque<PaceSample>,
}

impl Pacer {
    pub fn add(&mut self, ring: Ring) {
        if self.rings.is_empty() {
            self.samples.clear();
        }
        self.rings.push(ring);
    }

    /// Stock gloo and NCCL keep no tally. Then a wait that the hook has glimpsed stands for the whole time since the
    /// last sample. `glimpse` is whether the rank waits, and whether it has moved.
    pub fn sample(&mut self, glimpse: Option<(bool, bool)>) {
        let taken = Instant::now();
        let last = self.samples.back().copied().unwrap_or(PaceSample { taken, waited: Duration::ZERO, waits: 0 });
        let (waited, waits) = match glimpse {
            _ if !self.rings.is_empty() => self.tally(),
            Some((true, has_moved)) => (last.waited + (taken - last.taken), last.waits + u64::from(has_moved)),
            Some(_) => (last.waited, last.waits),
            None => return,
        };
        // A kernel may store a total after a higher one.
        self.samples.push_back(PaceSample { taken, waited: waited.max(last.waited), waits: waits.max(last.waits) });
        self.samples.retain(|sample| taken - sample.taken <= WINDOWS[1]);
    }

    pub fn waited(&self) -> Duration {
        self.samples.back().map(|sample| sample.waited).unwrap_or_default()
    }

    /// One for each window.
    pub fn paces(&self) -> Vec<Pace> {
        WINDOWS.iter().filter_map(|&window| self.pace(window)).collect()
    }

    fn pace(&self, window: Duration) -> Option<Pace> {
        let recent: Vec<&PaceSample> = self.samples.iter().filter(|sample| sample.taken.elapsed() <= window).collect();
        let [first, _, .., last] = recent[..] else { return None };
        let stretch = |from: &PaceSample, to: &PaceSample| WaitSummary {
            milliseconds: (to.taken - from.taken).as_millis() as u32,
            waited: (to.waited - from.waited).as_millis() as u32,
            waits: (to.waits - from.waits) as u32,
        };
        let middle = recent[recent.len() / 2];
        let glimpses = self.rings.is_empty().then_some(recent.len() as u32 - 1);
        Some(Pace { halves: [stretch(first, middle), stretch(middle, last)], glimpses })
    }

    fn tally(&self) -> (Duration, u64) {
        let headers = || self.rings.iter().map(Ring::header);
        let waited = headers().map(|header| Duration::from_nanos(header.waited.load(Relaxed))).sum();
        (waited, headers().map(|header| header.waits.load(Relaxed)).sum())
    }
}
