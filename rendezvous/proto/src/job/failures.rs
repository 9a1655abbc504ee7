//! Folds equal failures, and tells the cause from its victims. Blame is decided here and nowhere else.

use std::collections::HashMap;
use std::time::Instant;

use super::{Cause, CutOff, Diagnosis, Failure, FailureKind, Frame};

const MAX_OTHER_FAILURES: usize = 8;

struct FailureGroup {
    first: Failure,
    began: Instant,
    ranks: Vec<u32>,
}

#[derive(Default)]
pub struct Failures(HashMap<String, FailureGroup>);

fn order(failure: &Failure, began: Instant) -> impl Ord + use<> {
    // The library's own words name the peer.
    (
        failure.was_stopped,
        doubt(failure.kind),
        failure.kind.blames_peer() && failure.library_message.is_none(),
        began,
        failure.rank,
    )
}

/// A failure is the cause only if there is none with less.
fn doubt(kind: FailureKind) -> u8 {
    match kind {
        FailureKind::Own | FailureKind::CannotStart | FailureKind::Mismatch => 0,
        FailureKind::Unfinished => 1,
        FailureKind::LostPeer | FailureKind::AfterLostPeer => 2,
    }
}

/// All that is known of how an attempt ended.
pub(super) struct Evidence {
    pub failures: Failures,
    /// What else has stopped the ranks, and when.
    pub event: Option<(Cause, Instant)>,
    pub cut_off: Option<CutOff>,
    pub has_cut_work_short: bool,
    /// Whom ranks were waiting for.
    pub wait: Option<Diagnosis>,
    /// One that ended shortly before the failure.
    pub ended_wait: Option<Diagnosis>,
    /// Where some ranks were when they were stopped.
    pub places: Vec<(u32, Frame)>,
    pub world_size: u32,
}

impl Evidence {
    /// Returns the cause, unless the attempt went well, and the ranks' own errors that it does not hold.
    pub fn blame(self, now: Instant) -> (Option<Cause>, Vec<Failure>) {
        let mut failures = self.failures.folded(now);
        let is_own_error = |failure: &Failure| failure.kind != FailureKind::LostPeer;
        let outranks = |failure: &Failure, (event, began): &(Cause, Instant)| {
            let is_certain = !failure.was_stopped && doubt(failure.kind) == 0;
            is_certain && (!event.uses_a_restart() || failure.ago >= now - *began)
        };
        if !failures.first().is_some_and(|first| self.event.as_ref().is_none_or(|event| outranks(first, event))) {
            failures.retain(is_own_error);
            let cause = match (self.event, self.cut_off) {
                (Some((Cause::NodeLost { .. } | Cause::Hung { .. }, _)), Some(cut_off)) => Some(Cause::CutOff(cut_off)),
                (Some((event, _)), _) => Some(event),
                (None, _) => self.has_cut_work_short.then_some(Cause::WorkCutShort),
            };
            return (cause, failures);
        }
        let mut failure = failures.remove(0);
        // A foreign library does not say which calls differ.
        let is_unnamed_mismatch = failure.kind == FailureKind::Mismatch && failure.library_message.is_none();
        let is_peer = |(rank, _): &(u32, Frame)| failure.ranks.iter().all(|failed| failed != *rank);
        failure.peer_place = self.places.into_iter().find(is_peer).filter(|_| is_unnamed_mismatch);
        // One of the library's reports explains what became of the victims.
        let mut is_explained = failure.library_message.is_some();
        failures.retain(|other| {
            is_own_error(other) || other.library_message.is_some() && !std::mem::replace(&mut is_explained, true)
        });
        let rest = failures.split_off(failures.len().min(MAX_OTHER_FAILURES));
        // NCCL's watchdog ends a wait by aborting the communicator, and only then ends the rank.
        let has_timed_out = failure.last_words.iter().chain(&failure.exception).any(|line| line.contains("timeout"));
        let wait = self.wait.or(self.ended_wait.filter(|_| has_timed_out));
        let wait = wait.filter(|_| failure.kind.blames_peer() && failure.library_message.is_none());
        (
            Some(Cause::RankFailed { failure: Box::new(failure), others: failures, wait, world_size: self.world_size }),
            rest,
        )
    }
}

impl Failures {
    pub fn add(&mut self, failure: Failure, now: Instant) {
        let began = now.checked_sub(failure.ago).unwrap_or(now);
        let fresh = || FailureGroup { first: failure.clone(), began, ranks: Vec::new() };
        let kind = self.0.entry(signature(&failure)).or_insert_with(fresh);
        kind.ranks.extend(failure.ranks.iter());
        if order(&failure, began) < order(&kind.first, kind.began) {
            kind.first = failure;
            kind.began = began;
        }
    }

    /// The first failure of each kind, with all ranks that share it. The likeliest cause comes first.
    pub fn folded(self, now: Instant) -> Vec<Failure> {
        let mut kinds: Vec<FailureGroup> = self.0.into_values().collect();
        kinds.sort_by_key(|kind| order(&kind.first, kind.began));
        let fold = |kind: FailureGroup| Failure {
            ranks: kind.ranks.into_iter().collect(),
            ago: now - kind.began,
            ..kind.first
        };
        kinds.into_iter().map(fold).collect()
    }
}

/// Errors that differ only in their numbers, such as a shard's or a port's, are the same error.
fn signature(failure: &Failure) -> String {
    let without_numbers = |text: &String| text.replace(|letter: char| letter.is_ascii_digit(), "");
    match failure.library_message.as_ref().or(failure.exception.as_ref()) {
        Some(exception) => without_numbers(exception),
        None => format!("{:?} {}", failure.exit, failure.last_words.last().map(without_numbers).unwrap_or_default()),
    }
}
