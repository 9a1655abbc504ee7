//! Notices that none of a node's ranks gets on, although none waits for another. What cannot be seen counts as progress.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rsrun_proto::job::{Frame, Stage};
use rsrun_server::running_time::{now, since};

use super::hooks::Hook;
use crate::os::tree;
use crate::os::usage::{self, Blocked, Usage};

/// Less than this between two samples is what polling for a lock takes, or the libraries' idle threads.
const MAIN_THREAD_SHARE: f64 = 0.01;
const PROCESS_SHARE: f64 = 0.05;
const CLOCK_SLACK: Duration = Duration::from_millis(20);
const BYTES_READ: u64 = 4096;
const PAGE_FAULTS: u64 = 32;
const PAGES_WRITTEN_BACK: i64 = 64;
/// A single sleep that ends within this time is taken to be meant.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const LONGEST_LOOK: Duration = Duration::from_secs(2);

/// A rank that has not ended.
pub struct Running<'a> {
    pub leader: Pid,
    /// The process that runs the program, and its hook.
    pub main: Option<(Pid, &'a Hook)>,
}

#[derive(Default)]
pub struct StallWatch {
    usage: HashMap<Pid, Usage>,
    sampled: Option<Instant>,
    written_back: Option<i64>,
    stillness: Option<Stillness>,
    /// Whether a snapshot is being taken, which wakes the ranks and stops them for a moment.
    pub is_disturbed: bool,
}

struct Stillness {
    since: Instant,
    /// As they were at the start.
    stacks: Vec<Vec<Frame>>,
    runs: Vec<u64>,
    /// A loop that polls is sometimes seen elsewhere, but not twice running.
    was_elsewhere: bool,
    is_pause: bool,
}

impl StallWatch {
    pub fn stalled_since(&self) -> Option<Instant> {
        self.stillness.as_ref().filter(|its| !its.is_pause).map(|its| its.since)
    }

    /// As of the last sample.
    pub fn usage_of(&self, pid: Pid) -> Option<&Usage> {
        self.usage.get(&pid)
    }

    pub fn sample(&mut self, ranks: &[Running]) {
        // The next sample covers this interval too, so no progress is missed.
        if self.is_disturbed && self.stillness.is_some() && self.sampled.is_some_and(|at| since(at) < LONGEST_LOOK) {
            return;
        }
        let before = std::mem::take(&mut self.usage);
        let interval = self.sampled.replace(now()).map(since).unwrap_or_default();
        let mains: Vec<(Pid, &Hook)> = ranks.iter().filter_map(|rank| rank.main).collect();
        self.usage.extend(mains.iter().filter_map(|(pid, _)| Some((*pid, Usage::of(*pid)?))));
        let is_still = |watch: &StallWatch, pid: &Pid| {
            watch.usage.get(pid).zip(before.get(pid)).is_some_and(|(now, then)| has_rested(now, then, interval))
        };
        let is_idle = |(pid, hook): &(Pid, &Hook)| is_still(self, pid) && may_be_stalled(*pid, hook, &self.usage[pid]);
        if mains.is_empty() || mains.len() < ranks.len() || !mains.iter().all(is_idle) {
            self.stillness = None;
            return;
        }
        // Finding the ranks' other processes reads all of /proc, which a job that gets on is spared.
        let leaders: Vec<_> = ranks.iter().map(|rank| Some(rank.leader)).collect();
        let processes = tree::families(&leaders).concat();
        let living: Vec<Pid> = processes.iter().filter(|its| its.state != 'Z').map(|its| its.pid).collect();
        self.usage.extend(living.iter().filter_map(|pid| Some((*pid, Usage::of(*pid)?))));
        if self.is_flushing() || !living.iter().all(|pid| is_still(self, pid)) {
            self.stillness = None;
            return;
        }
        self.note_stillness(&mains, interval);
    }

    /// A process that waits for `fsync` shows no progress of its own.
    fn is_flushing(&mut self) -> bool {
        let waits_for_io = self.usage.values().any(|usage| usage.state == 'D');
        let before = std::mem::replace(&mut self.written_back, waits_for_io.then(usage::pages_written_back).flatten());
        self.written_back.zip(before).is_some_and(|(now, then)| now - then >= PAGES_WRITTEN_BACK)
    }

    fn note_stillness(&mut self, mains: &[(Pid, &Hook)], interval: Duration) {
        let stacks: Vec<Vec<Frame>> = mains.iter().map(|(_, hook)| hook.state.stack.clone()).collect();
        let runs: Vec<u64> = mains.iter().filter_map(|(pid, _)| Some(self.usage.get(pid)?.main_thread_runs)).collect();
        self.stillness.take_if(|its| its.was_elsewhere && its.stacks != stacks);
        let stillness = self.stillness.get_or_insert_with(|| Stillness {
            since: now() - interval,
            stacks: stacks.clone(),
            runs: runs.clone(),
            was_elsewhere: false,
            is_pause: false,
        });
        stillness.was_elsewhere = stillness.stacks != stacks;
        let is_pausing = |((pid, _), (runs, at_start)): (&(Pid, &Hook), (&u64, &u64))| {
            runs == at_start && matches!(usage::how_blocked(*pid), Blocked::Sleeping(left) if left < LONGEST_PAUSE)
        };
        let was_pause = stillness.is_pause;
        stillness.is_pause = mains.iter().zip(runs.iter().zip(&stillness.runs)).any(is_pausing);
        if was_pause && !stillness.is_pause {
            stillness.since = now();
        }
    }
}

fn has_rested(now: &Usage, then: &Usage, interval: Duration) -> bool {
    // On a crowded node, a process may want a core for the whole interval without getting one.
    (now.state, then.state) != ('R', 'R')
        && now.main_thread_time.saturating_sub(then.main_thread_time) <= interval.mul_f64(MAIN_THREAD_SHARE)
        && now.cpu_time.saturating_sub(then.cpu_time) <= interval.mul_f64(PROCESS_SHARE) + CLOCK_SLACK
        && now.page_faults.saturating_sub(then.page_faults) < PAGE_FAULTS
        && now.bytes_read.saturating_sub(then.bytes_read) < BYTES_READ
        && now.bytes_written == then.bytes_written
}

/// A program that does not use torch may sleep for any reason, and whoever has stopped a rank knows that.
fn may_be_stalled(pid: Pid, hook: &Hook, usage: &Usage) -> bool {
    let was_among_collectives = hook.state.call.is_some() || hook.state.stage == Stage::Joined && hook.state.moved;
    // The last answer of a hook that can give no more says nothing of the present.
    let is_among_collectives = was_among_collectives && hook.is_responsive();
    let is_watched = usage.state == 'D' || "SR".contains(usage.state) && hook.state.stage >= Stage::Importing;
    is_watched && !is_among_collectives && !matches!(usage::how_blocked(pid), Blocked::OnPurpose)
}
