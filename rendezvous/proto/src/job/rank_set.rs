//! A set of ranks that stays small for the regular sets that jobs have.

use serde::{Deserialize, Serialize};

/// Ascending runs of (first, step, count).
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankSet(Vec<(u32, u32, u32)>);

impl RankSet {
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let run = |&(first, step, count): &(u32, u32, u32)| {
            (0..count).map(move |index| first.saturating_add(index.saturating_mul(step)))
        };
        self.0.iter().flat_map(run)
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> RankSet {
        let mut runs: Vec<(u32, u32, u32)> = Vec::new();
        for rank in std::collections::BTreeSet::from_iter(ranks) {
            match runs.last_mut() {
                Some((first, step, count @ 1)) => (*step, *count) = (rank - *first, 2),
                Some((first, step, count)) if rank - *first == *step * *count => *count += 1,
                _ => runs.push((rank, 1, 1)),
            }
        }
        RankSet(runs)
    }
}
