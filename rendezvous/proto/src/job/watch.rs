//! Decides when a wait deserves a look, a line, a full report, or the end of the attempt.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::{AgentId, Diagnosis, Notice};

/// A wait that looks like work gets its full report only after this many times the first notice.
const WORK_FACTOR: u32 = 10;
const MAX_FAMILIAR_REASONS: usize = 1000;
const JUST_ENDED: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub struct HangLimits {
    pub first_notice: Duration,
    pub hang_timeout: Option<Duration>,
}

pub(super) enum WatchResult {
    Nothing,
    Tell(Notice),
    Hung(Duration, Diagnosis),
}

/// A time during which some rank waits without a break.
#[derive(Default)]
struct Episode {
    next_look: Duration,
    diagnosis: Option<Diagnosis>,
    told: bool,
    /// The reason that the last full report was about.
    reported: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Waiter {
    /// One of its ranks waits for others.
    Agent(AgentId),
    /// No rank of the job makes progress.
    WholeJob,
}

pub(super) struct Watch {
    wait_limits: HangLimits,
    since: HashMap<Waiter, Instant>,
    oldest_first: BTreeSet<(Instant, Waiter)>,
    episode: Episode,
    /// What was found of the last wait that has ended, and when it did.
    ended: Option<(Diagnosis, Instant)>,
    not_before: Option<Instant>,
    /// For each reason, the longest wait that has ended well.
    familiar: HashMap<String, Duration>,
    /// The length of the episodes that have ended, since the time from which they count.
    total: Duration,
    counts_from: Option<Instant>,
}

impl Watch {
    pub fn new(wait_limits: HangLimits) -> Watch {
        Watch {
            wait_limits,
            since: HashMap::new(),
            oldest_first: BTreeSet::new(),
            episode: Episode { next_look: wait_limits.first_notice, ..Episode::default() },
            ended: None,
            not_before: None,
            familiar: HashMap::new(),
            total: Duration::ZERO,
            counts_from: None,
        }
    }

    /// Notes for how long the longest wait has lasted, if there is one.
    pub fn update(&mut self, waiter: Waiter, longest: Option<Duration>, now: Instant) -> Option<Notice> {
        let waited = self.waited(now);
        let total = self.total(now);
        if let Some(since) = self.since.remove(&waiter) {
            self.oldest_first.remove(&(since, waiter));
        }
        if let Some(since) = longest.and_then(|longest| now.checked_sub(longest)) {
            self.since.insert(waiter, since);
            self.oldest_first.insert((since, waiter));
        }
        // The wait that was looked into is over, even if a younger one has followed it.
        if self.waited(now) >= waited.min(self.wait_limits.first_notice) {
            return None;
        }
        self.total = total;
        let fresh = Episode { next_look: self.wait_limits.first_notice, ..Episode::default() };
        let ended = std::mem::replace(&mut self.episode, fresh);
        self.ended = ended.diagnosis.clone().map(|diagnosis| (diagnosis, now)).or(self.ended.take());
        if let Some(diagnosis) = ended.diagnosis.filter(|_| self.familiar.len() < MAX_FAMILIAR_REASONS) {
            let longest = self.familiar.entry(diagnosis.reason).or_default();
            *longest = waited.max(*longest);
        }
        ended.told.then_some(Notice::WaitIsOver(waited))
    }

    /// The time so far in waits that were worth a notice, with the one that goes on.
    pub fn total(&self, now: Instant) -> Duration {
        self.total + self.if_notable(self.waited(now).min(self.counts_from.map_or(Duration::MAX, |from| now - from)))
    }

    pub fn count_from(&mut self, now: Instant) {
        self.total = Duration::ZERO;
        self.counts_from = Some(now);
    }

    /// The longest that goes on, or zero.
    pub fn notable_wait(&self, now: Instant) -> Duration {
        self.if_notable(self.waited(now))
    }

    fn if_notable(&self, waited: Duration) -> Duration {
        let least = self.wait_limits.first_notice.min(self.wait_limits.hang_timeout.unwrap_or(Duration::MAX));
        if waited >= least { waited } else { Duration::ZERO }
    }

    pub fn next_look(&self) -> Option<Instant> {
        let after = self.episode.next_look.min(self.wait_limits.hang_timeout.unwrap_or(Duration::MAX));
        self.oldest_first.first().and_then(|(since, _)| since.checked_add(after).max(self.not_before))
    }

    /// What was last found of the wait that still goes on.
    pub fn standing(&self) -> Option<&Diagnosis> {
        self.episode.diagnosis.as_ref()
    }

    pub fn ended_just_before(&self, time: Instant) -> Option<&Diagnosis> {
        self.ended.as_ref().filter(|(_, end)| time < *end + JUST_ENDED).map(|(diagnosis, _)| diagnosis)
    }

    /// Takes what a look has found.
    pub fn consider(&mut self, diagnosis: Option<Diagnosis>, now: Instant) -> WatchResult {
        let waited = self.waited(now);
        let first_notice = self.wait_limits.first_notice;
        let Some(diagnosis) = diagnosis else {
            self.not_before = Some(now + Duration::from_secs(1));
            return WatchResult::Nothing;
        };
        if self.wait_limits.hang_timeout.is_some_and(|timeout| waited >= timeout) {
            return WatchResult::Hung(waited, diagnosis);
        }
        let episode = &mut self.episode;
        episode.diagnosis = Some(diagnosis.clone());
        if let Some(&usual) = self.familiar.get(&diagnosis.reason).filter(|&&usual| waited < 2 * usual) {
            episode.next_look = 2 * usual;
            return WatchResult::Nothing;
        }
        episode.next_look = waited * if episode.told { 4 } else { 3 };
        if !std::mem::replace(&mut episode.told, true) {
            return WatchResult::Tell(Notice::Wait { waited, diagnosis, in_full: false });
        }
        if !diagnosis.is_suspicious && waited < WORK_FACTOR * first_notice {
            return WatchResult::Nothing;
        }
        let in_full = episode.reported.replace(diagnosis.reason.clone()).is_none_or(|last| last != diagnosis.reason);
        WatchResult::Tell(Notice::Wait { waited, diagnosis, in_full })
    }

    fn waited(&self, now: Instant) -> Duration {
        self.oldest_first.first().map_or(Duration::ZERO, |(since, _)| now - *since)
    }
}
