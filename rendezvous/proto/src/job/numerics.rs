//! `--check-numerics`: compares what the ranks have found at their optimizers' steps.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::RankSet;

/// How long the first report of a step waits for those of the other ranks.
const TIMEOUT: Duration = Duration::from_secs(3);

/// From one rank. Optimizers are numbered in the order of their first steps, and steps from 1.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum NumericsReading {
    /// The step has applied gradients that were not finite, or this rank has computed such for it.
    NotFinite { step: u64, was_applied: bool, source: Option<NotFiniteSource> },
    Weights {
        optimizer: u32,
        step: u64,
        checksum: u64,
        /// Equal for ranks whose weights DDP replicates.
        replica_set: Option<u64>,
    },
}

/// The first tensor that was not finite before the ranks' values were combined.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotFiniteSource {
    /// How many of the step's tensors were checked before it.
    pub position: u32,
    pub description: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum NumericsFinding {
    NotFinite { step: u64, ranks: RankSet, source: Option<String> },
    Diverged { step: u64, last_equal: Option<u64>, ranks: RankSet, others: RankSet },
}

impl NumericsFinding {
    pub fn ranks(&self) -> &RankSet {
        let (NumericsFinding::NotFinite { ranks, .. } | NumericsFinding::Diverged { ranks, .. }) = self;
        ranks
    }
}

/// With the replica set that the rank has declared.
type Checksum = (u64, Option<u64>);

/// What has come for one step.
struct StepReports<T> {
    due: Instant,
    by_rank: BTreeMap<u32, T>,
}

impl<T> StepReports<T> {
    fn new(now: Instant) -> StepReports<T> {
        StepReports { due: now + TIMEOUT, by_rank: BTreeMap::new() }
    }
}

/// One optimizer's weights on one rank, as of their last comparison.
#[derive(Clone, Copy)]
struct Compared {
    step: u64,
    checksum: u64,
    replica_set: Option<u64>,
}

/// It names only the first finding of each kind, since all later steps inherit the fault.
#[derive(Default)]
pub(super) struct Numerics {
    not_finite: BTreeMap<u64, StepReports<(bool, Option<NotFiniteSource>)>>,
    /// By optimizer and step.
    weights: BTreeMap<(u32, u64), StepReports<Checksum>>,
    compared: HashMap<(u32, u32), Compared>,
    has_found_not_finite: bool,
    has_found_divergence: bool,
}

impl Numerics {
    pub fn add(&mut self, rank: u32, reading: NumericsReading, now: Instant) {
        match reading {
            NumericsReading::NotFinite { step, was_applied, source } => {
                let round = self.not_finite.entry(step).or_insert_with(|| StepReports::new(now));
                round.by_rank.entry(rank).or_insert((was_applied, source));
            }
            NumericsReading::Weights { optimizer, step, checksum, replica_set } => {
                let round = self.weights.entry((optimizer, step)).or_insert_with(|| StepReports::new(now));
                round.by_rank.insert(rank, (checksum, replica_set));
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let dues = self.not_finite.values().map(|round| round.due).take(1);
        dues.chain(self.weights.values().map(|round| round.due)).min()
    }

    /// Compares the rounds that are complete or overdue. Without `now`, no more will come.
    pub fn advance(&mut self, world_size: usize, now: Option<Instant>) -> Vec<NumericsFinding> {
        let is_ready = |due: Instant, reports: usize| reports >= world_size || now.is_none_or(|now| now >= due);
        let mut findings = Vec::new();
        while let Some(first) = self.not_finite.first_entry()
            && is_ready(first.get().due, first.get().by_rank.len())
        {
            let (step, round) = first.remove_entry();
            let finding = origin(step, &round.by_rank).filter(|_| !self.has_found_not_finite);
            self.has_found_not_finite |= finding.is_some();
            findings.extend(finding);
        }
        let ready: Vec<_> = self.weights.extract_if(.., |_, round| is_ready(round.due, round.by_rank.len())).collect();
        for ((optimizer, step), round) in ready {
            let is_explained = self.has_found_divergence || self.has_found_not_finite;
            let finding = self.compare(optimizer, step, &round.by_rank).filter(|_| !is_explained);
            self.has_found_divergence |= finding.is_some();
            findings.extend(finding);
        }
        findings
    }

    fn compare(&mut self, optimizer: u32, step: u64, readings: &BTreeMap<u32, Checksum>) -> Option<NumericsFinding> {
        let mut sets = BTreeMap::<u64, BTreeMap<u64, Vec<u32>>>::new();
        let mut last_steps = HashMap::new();
        for (&rank, &(checksum, declared)) in readings {
            let before = self.compared.get(&(optimizer, rank)).copied();
            if let Some(set) = declared.or(before.and_then(|before| before.replica_set)) {
                sets.entry(set).or_default().entry(checksum).or_default().push(rank);
            }
            // Ranks whose weights have gone from the same values to the same new ones are replicas, however that is
            // brought about. Equal values alone may be a common start.
            let shown = before
                .filter(|before| before.checksum != checksum)
                .map(|before| before.checksum.rotate_left(1) ^ checksum);
            let replica_set = declared.or(before.and_then(|before| before.replica_set)).or(shown);
            last_steps.extend(before.map(|before| (rank, before.step)));
            self.compared.insert((optimizer, rank), Compared { step, checksum, replica_set });
        }
        let mut parts: Vec<Vec<u32>> = sets.into_values().find(|parts| parts.len() > 1)?.into_values().collect();
        parts.sort_by_key(|ranks| (std::cmp::Reverse(ranks.len()), ranks[0]));
        let others = parts.remove(0);
        let last_equal = last_steps.get(&parts[0][0]).copied();
        let ranks = parts.into_iter().flatten().collect();
        Some(NumericsFinding::Diverged { step, last_equal, ranks, others: others.into_iter().collect() })
    }
}

/// A value that no rank has applied, as after loss scaling's overflow, is no finding.
fn origin(step: u64, readings: &BTreeMap<u32, (bool, Option<NotFiniteSource>)>) -> Option<NumericsFinding> {
    readings.values().find(|(was_applied, _)| *was_applied)?;
    let first = readings.values().filter_map(|(_, source)| source.as_ref()).min_by_key(|source| source.position);
    let is_origin = |(was_applied, source): &(bool, Option<NotFiniteSource>)| match first {
        Some(first) => source.as_ref().is_some_and(|source| source.position == first.position),
        None => *was_applied,
    };
    let ranks = readings.iter().filter(|(_, reading)| is_origin(reading)).map(|(&rank, _)| rank).collect();
    Some(NumericsFinding::NotFinite { step, ranks, source: first.map(|source| source.description.clone()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step has a checksum for each rank.
    fn findings(steps: &[[u64; 4]], replica_set: Option<u64>) -> Vec<(u64, Vec<u32>)> {
        let mut numerics = Numerics::default();
        let now = Instant::now();
        let mut found = Vec::new();
        for (step, checksums) in (1..).zip(steps) {
            for (rank, &checksum) in (0..).zip(checksums) {
                numerics.add(rank, NumericsReading::Weights { optimizer: 0, step, checksum, replica_set }, now);
                found.extend(numerics.advance(4, Some(now)).iter().map(|its| (step, its.ranks().iter().collect())));
            }
        }
        found
    }

    #[test]
    fn only_replicas_can_diverge() {
        let two_shards = [[1, 2, 1, 2], [3, 4, 3, 4], [5, 6, 5, 6]];
        assert_eq!(findings(&two_shards, None), []);
        assert_eq!(findings(&[&two_shards[..], &[[7, 8, 7, 9], [1, 2, 3, 4]]].concat(), None), [(4, vec![3])]);
        let common_start = [[1; 4], [1; 4], [2, 3, 4, 5], [6, 7, 8, 9]];
        assert_eq!(findings(&common_start, None), []);
        assert_eq!(findings(&[[2, 1, 1, 1]], Some(0)), [(1, vec![0])]);
    }
}
