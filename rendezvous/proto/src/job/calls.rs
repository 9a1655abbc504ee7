//! Finds ranks whose collectives differ. gloo and NCCL do not look, and may go on with wrong numbers.
//!
//! Each agent compares its own ranks' calls, and passes one of each on to the coordinator, which compares the nodes'.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Frame;

/// So many calls wait for those of slower ranks.
const MAX_CALLS_KEPT: usize = 1 << 15;

/// What calls from one place have in common.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallKind {
    pub group: u64,
    /// The group's lowest and highest rank.
    pub span: (u32, u32),
    pub operation: String,
    pub reduction: Option<String>,
    pub root: Option<u32>,
    /// Unless it may differ between the ranks.
    pub data: Option<CallData>,
    pub place: Frame,
    /// Its name, unless it is the main one.
    pub thread: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallData {
    pub elements: u64,
    pub type_name: String,
    pub bytes: u64,
}

impl CallKind {
    fn agrees_with(&self, other: &CallKind) -> bool {
        let has_same_data = match (&self.data, &other.data) {
            // A call that only moves data may take it as bytes on one side.
            (Some(ours), Some(theirs)) if self.reduction.is_none() && ours.bytes == theirs.bytes => {
                ours == theirs || [ours, theirs].iter().any(|data| data.elements == data.bytes)
            }
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => true,
        };
        has_same_data
            && (&self.operation, &self.reduction, self.root) == (&other.operation, &other.reduction, other.root)
    }
}

/// Some of one rank's calls.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallBatch {
    pub kinds: Vec<CallKind>,
    /// Each has its number among the group's calls from Python, its backend's number, and the index of its kind.
    /// Calls are compared only if both numbers are equal, since one rank may compile a call that another makes itself,
    /// and some backends count sends.
    pub calls: Vec<(u64, u64, usize)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallMismatch {
    /// Of the calls on the group, from 1.
    pub number: u64,
    /// Each with its rank, and the lower rank first.
    pub calls: [(u32, CallKind); 2],
}

/// The group, and the call's two numbers.
type CallKey = (u64, u64, u64);

#[derive(Default)]
pub struct CallComparison {
    first_seen: HashMap<CallKey, (u32, Arc<CallKind>)>,
    oldest_first: VecDeque<CallKey>,
}

impl CallComparison {
    /// Leaves only those calls in the batch that no other rank has shown before.
    pub fn add(&mut self, rank: u32, batch: &mut CallBatch) -> Option<CallMismatch> {
        let kinds: Vec<Arc<CallKind>> = batch.kinds.iter().cloned().map(Arc::new).collect();
        let mut mismatch = None;
        batch.calls.retain(|&(number, backends_number, index)| {
            let Some(kind) = kinds.get(index) else { return false };
            match self.first_seen.entry((kind.group, number, backends_number)) {
                Entry::Vacant(place) => {
                    self.oldest_first.push_back(*place.key());
                    place.insert((rank, kind.clone()));
                    true
                }
                Entry::Occupied(known) => {
                    let (other_rank, other_kind) = known.get();
                    if mismatch.is_none() && *other_rank != rank && !kind.agrees_with(other_kind) {
                        let mut calls = [(rank, CallKind::clone(kind)), (*other_rank, CallKind::clone(other_kind))];
                        calls.sort_by_key(|(rank, _)| *rank);
                        mismatch = Some(CallMismatch { number, calls });
                    }
                    false
                }
            }
        });
        let excess = self.oldest_first.len().saturating_sub(MAX_CALLS_KEPT);
        for key in self.oldest_first.drain(..excess) {
            self.first_seen.remove(&key);
        }
        mismatch
    }
}

/// Cuts an agent's batches down to its share of what the coordinator keeps. All agents prefer the same calls.
pub fn thin_out(batches: &mut Vec<(u32, CallBatch)>, agents: u32) {
    let share = (MAX_CALLS_KEPT / agents.max(1) as usize).max(4);
    let preference = |number: u64| number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut all: Vec<u64> = batches.iter().flat_map(|(_, batch)| &batch.calls).map(|call| preference(call.0)).collect();
    all.sort_unstable();
    let last = all.get(share - 1).copied().unwrap_or(u64::MAX);
    for (_, batch) in batches.iter_mut() {
        batch.calls.retain(|call| preference(call.0) <= last);
    }
    batches.retain(|(_, batch)| !batch.calls.is_empty());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(reduction: Option<&str>, elements: u64, type_name: &str, bytes: u64) -> CallKind {
        CallKind {
            group: 7,
            span: (0, 1),
            operation: "call".into(),
            reduction: reduction.map(String::from),
            root: None,
            data: Some(CallData { elements, type_name: type_name.into(), bytes }),
            place: Frame { file: "train.py".into(), line: elements as u32, function: "main".into() },
            thread: None,
        }
    }

    fn batch(kind: &CallKind, numbers: std::ops::Range<u64>, sends: u64) -> CallBatch {
        CallBatch { kinds: vec![kind.clone()], calls: numbers.map(|number| (number, number + sends, 0)).collect() }
    }

    #[test]
    fn only_calls_that_surely_meet_are_compared() {
        let (floats, integers) = (kind(None, 4, "float32", 16), kind(None, 4, "int32", 16));
        let mut comparison = CallComparison::default();
        assert_eq!(comparison.add(1, &mut batch(&floats, 1..9, 0)), None);
        assert_eq!(comparison.add(0, &mut batch(&kind(None, 16, "uint8", 16), 1..3, 0)), None);
        assert_eq!(comparison.add(0, &mut batch(&integers, 3..5, 1)), None);
        let mut late = batch(&integers, 5..11, 0);
        let expected = CallMismatch { number: 5, calls: [(0, integers), (1, floats)] };
        assert_eq!(comparison.add(0, &mut late), Some(expected));
        assert_eq!(late.calls, [(9, 9, 0), (10, 10, 0)]);
        assert!(!kind(Some("SUM"), 4, "float32", 16).agrees_with(&kind(Some("SUM"), 16, "uint8", 16)));
    }

    #[test]
    fn agents_of_a_large_job_pass_on_few_calls_and_mostly_the_same() {
        let passed = |numbers| {
            let mut batches = vec![(0, batch(&kind(None, 1, "int8", 1), numbers, 0))];
            thin_out(&mut batches, 1024);
            batches.remove(0).1.calls
        };
        let (first, second) = (passed(0..5000), passed(500..5500));
        assert_eq!((first.len(), second.len()), (32, 32));
        assert!(first.iter().filter(|call| second.contains(call)).count() > 24);
    }
}
