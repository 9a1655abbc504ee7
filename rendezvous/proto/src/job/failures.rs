//! Folds equal failures, and tells the cause from its victims.

use std::collections::HashMap;
use std::time::Instant;

use super::Failure;

struct Kind {
    first: Failure,
    began: Instant,
    ranks: Vec<u32>,
}

#[derive(Default)]
pub struct Failures(HashMap<String, Kind>);

fn order(failure: &Failure, began: Instant) -> impl Ord + use<> {
    (failure.was_stopped, failure.blames_peer, began, failure.rank)
}

impl Failures {
    pub fn add(&mut self, failure: Failure, now: Instant) {
        let began = now.checked_sub(failure.ago).unwrap_or(now);
        let fresh = || Kind { first: failure.clone(), began, ranks: Vec::new() };
        let kind = self.0.entry(signature(&failure)).or_insert_with(fresh);
        kind.ranks.extend(failure.ranks.iter());
        if order(&failure, began) < order(&kind.first, kind.began) {
            (kind.first, kind.began) = (failure, began);
        }
    }

    /// The first failure of each kind, with all ranks that share it. The likeliest cause comes first.
    pub fn folded(self, now: Instant) -> Vec<Failure> {
        let mut kinds: Vec<Kind> = self.0.into_values().collect();
        kinds.sort_by_key(|kind| order(&kind.first, kind.began));
        let fold =
            |kind: Kind| Failure { ranks: kind.ranks.into_iter().collect(), ago: now - kind.began, ..kind.first };
        kinds.into_iter().map(fold).collect()
    }
}

/// Errors that differ only in their numbers, such as a shard's or a port's, are the same error.
fn signature(failure: &Failure) -> String {
    let without_numbers = |text: &String| text.replace(|letter: char| letter.is_ascii_digit(), "");
    match &failure.exception {
        Some(exception) => without_numbers(exception),
        None => format!("{:?} {}", failure.exit, failure.last_words.last().map(without_numbers).unwrap_or_default()),
    }
}
