//! Where a job's time has gone.

use std::time::Duration;

use super::{AttemptRecord, JobRecord};
use crate::report::verdict;

pub struct TimeShare {
    /// Its name in JSON and in metrics.
    pub key: &'static str,
    pub name: &'static str,
    pub seconds: f64,
}

impl AttemptRecord {
    /// `now` stands for the end of one that goes on.
    pub fn seconds(&self, now: f64) -> f64 {
        self.ended.unwrap_or(now) - self.started
    }

    pub fn training_seconds(&self, now: f64) -> f64 {
        let lost = self.start_up_seconds + self.hang_seconds + self.straggler_seconds + self.stopping_seconds;
        (self.seconds(now) - lost).max(0.0)
    }
}

/// The parts add up to the time from the job's start until it was last heard of.
pub fn of(record: &JobRecord) -> [TimeShare; 7] {
    let attempts = &record.attempts;
    let dropped = &record.dropped_attempts;
    let end = record.updated;
    let sum = |part: &dyn Fn(&AttemptRecord) -> f64| attempts.iter().map(part).fold(0.0, |sum, part| sum + part);
    let start_up = attempts.first().map_or(end, |first| first.started + first.start_up_seconds) - record.started;
    let training = dropped.training_seconds + sum(&|attempt| attempt.training_seconds(end));
    let stragglers = dropped.straggler_seconds + sum(&|attempt| attempt.straggler_seconds);
    let hangs = dropped.hang_seconds + sum(&|attempt| attempt.hang_seconds);
    let shutdown = attempts.last().map_or(0.0, |last| last.stopping_seconds + (end - last.ended.unwrap_or(end)));
    let others = start_up + training + stragglers + hangs + record.queued_seconds + shutdown;
    let restarts = if attempts.len() > 1 { (end - record.started - others).max(0.0) } else { 0.0 };
    [
        ("start_up", "start-up", start_up),
        ("training", "training", training),
        ("stragglers", "waiting for stragglers", stragglers),
        ("hangs", "hangs", hangs),
        ("restarts", "restarts", restarts),
        ("queued", "queued again", record.queued_seconds),
        ("shutdown", "shutdown", shutdown),
    ]
    .map(|(key, name, seconds)| TimeShare { key, name, seconds })
}

/// As in `3.2 s` and `2 h 5 min`.
pub fn in_words(seconds: f64) -> String {
    verdict::duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
