//! Follows who waits for whom, from the longest wait to the ranks that wait for nobody.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use rsrun_proto::job::{RankSet, SeenCall, Stage};

use super::ranks::SeenRank;

/// A rank that has been in another call for less than this is getting on with its work.
const SETTLED: Duration = Duration::from_millis(500);

pub struct Chain<'a, 'b> {
    pub call: &'a SeenCall,
    /// The ranks that are at the same meeting as the one that has waited longest.
    pub waiters: Vec<&'a SeenRank<'b>>,
    /// The ranks that those need and that have not come.
    pub absent: Vec<&'a SeenRank<'b>>,
    /// The ends of the chain. If ranks are absent and there is none, the waits form a circle.
    pub roots: Vec<&'a SeenRank<'b>>,
}

/// Equal for calls that wait for the same ranks to do the same kind of thing.
fn discovery(call: &SeenCall) -> (bool, bool, &Option<String>, &Option<RankSet>) {
    (call.name == SeenCall::INIT, call.is_pairwise, &call.group, &call.members)
}

pub fn follow<'a, 'b>(ranks: &'a [SeenRank<'b>]) -> Option<Chain<'a, 'b>> {
    let urgency =
        |rank: &&SeenRank| (rank.seen.is_some_and(|seen| seen.blames_peer), rank.wait.as_ref().map(|wait| wait.1));
    let first = ranks.iter().filter(|rank| rank.wait.is_some()).max_by_key(urgency)?;
    let call = first.call()?;
    let waiters =
        ranks.iter().filter(|rank| rank.call().is_some_and(|its| discovery(its) == discovery(call))).collect();
    let absent = absent_from(first, call, ranks);

    let mut followed = HashSet::from([discovery(call)]);
    let mut roots = BTreeSet::new();
    let mut open = absent.clone();
    while let Some(rank) = open.pop() {
        match &rank.wait {
            Some((its, waited)) if *waited >= SETTLED || urgency(&rank).0 => {
                if followed.insert(discovery(its)) {
                    open.extend(absent_from(rank, its, ranks));
                }
            }
            _ => drop(roots.insert(rank.number)),
        }
    }
    Some(Chain { call, waiters, absent, roots: roots.into_iter().map(|number| &ranks[number as usize]).collect() })
}

fn absent_from<'a, 'b>(waiter: &SeenRank, call: &SeenCall, ranks: &'a [SeenRank<'b>]) -> Vec<&'a SeenRank<'b>> {
    let members: Vec<&SeenRank> = match &call.members {
        Some(members) => members.iter().take(ranks.len()).filter_map(|number| ranks.get(number as usize)).collect(),
        None => ranks.iter().collect(),
    };
    let elsewhere = members.into_iter().filter(|rank| rank.call().is_none_or(|its| discovery(its) != discovery(call)));
    if call.name == SeenCall::INIT {
        let is_through = |rank: &&SeenRank| {
            rank.stage() == Stage::Joined || rank.stage() == Stage::Unknown && rank.published.is_some()
        };
        return elsewhere.filter(|rank| !is_through(rank)).collect();
    }
    // A rank may be through a collective, such as a broadcast, for which others still wait.
    let is_through = |rank: &&SeenRank| {
        call.members.is_none() && waiter.collectives().is_some() && rank.collectives() >= waiter.collectives()
    };
    let (through, behind): (Vec<_>, Vec<_>) = elsewhere.partition(is_through);
    if behind.is_empty() { through } else { behind }
}
