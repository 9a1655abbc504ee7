//! Spreads the rsruns that are started in one allocation, or on one list of hosts, over its nodes.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::claims::{GpuClaim, Holdings, Others};
use crate::config::Options;
use crate::config::values::RankCount;
use crate::os::vars::Vars;
use crate::output::OutputSink;
use crate::schedulers::{NodeSet, Spawner, slurm};

/// What a job that takes all of a node's GPUs counts as, where their number is not known.
const WHOLE_NODE: u32 = 1 << 16;

#[derive(Default)]
pub struct NodeChoice {
    /// The nodes to use, in order and with any spares. Empty if there is no choice.
    pub nodes: Vec<String>,
    /// Other rsruns may have steps there, which are not to be waited for.
    pub overlaps: bool,
    _claim: Option<GpuClaim>,
}

impl NodeChoice {
    pub fn of_parent(options: &Options) -> NodeChoice {
        let nodes = options.parent.as_ref().map(|parent| parent.nodes.clone()).unwrap_or_default();
        NodeChoice { overlaps: !nodes.is_empty(), nodes, _claim: None }
    }
}

/// Takes the `count` nodes that are used least. With `--gpus-per-rank`, it waits until those have room.
pub async fn choose(
    offered: &NodeSet,
    count: usize,
    options: &Options,
    vars: &Vars,
    sink: &dyn OutputSink,
) -> Result<NodeChoice> {
    if matches!(&offered.spawner, Spawner::Srun(parts) if parts.len() > 1) {
        return Ok(NodeChoice::default());
    }
    let is_slurms = matches!(offered.spawner, Spawner::Srun(_));
    let capacity = slurm::gpus_per_node(vars).filter(|_| is_slurms).unwrap_or(WHOLE_NODE);
    let need = |ranks: RankCount| match options.nproc_per_node.unwrap_or(ranks) {
        RankCount::Exactly(ranks) => ranks.saturating_mul(options.gpus_per_rank.unwrap_or(1)).min(capacity),
        _ => capacity,
    };
    let mut choice = NodeChoice::default();
    let mut has_spoken = false;
    let choose = |others: &Others| {
        let mut loads = HashMap::<&str, u32>::new();
        for (host, gpus) in others.entries.iter().flat_map(|entry| entry.held.iter().flatten()) {
            *loads.entry(host).or_default() += gpus;
        }
        let load = |host: &str| loads.get(host).copied().unwrap_or(0);
        let mut order: Vec<&(String, RankCount)> = offered.hosts.iter().collect();
        order.sort_by_cached_key(|(host, _)| load(host));
        let chosen = &order[..count.min(order.len())];
        let is_full = |(host, ranks): &&(String, RankCount)| load(host) + need(*ranks) > capacity;
        if options.gpus_per_rank > Some(0) && (others.ahead > 0 || chosen.iter().any(is_full)) {
            if !std::mem::replace(&mut has_spoken, true) {
                sink.say(&format!("rsrun: waiting for free GPUs in {}{}", offered.origin, behind(others)));
            }
            return Ok(None);
        }
        let names: HashSet<&String> = chosen.iter().map(|(host, _)| host).collect();
        let is_chosen = |(host, _): &&(String, RankCount)| names.contains(host);
        // srun numbers its tasks in the allocation's order, so only a node after those chosen can be a spare.
        let last = offered.hosts.iter().rposition(|host| is_chosen(&host)).unwrap_or(0);
        let spares = offered.hosts[last + 1..].iter().filter(|_| options.max_restarts > 0 && !options.takes_own_gpus());
        choice.nodes = offered.hosts.iter().filter(is_chosen).chain(spares).map(|(host, _)| host.clone()).collect();
        let are_free = chosen.iter().all(|(host, _)| load(host) == 0);
        choice.overlaps = options.takes_own_gpus() || are_free && !others.entries.is_empty();
        Ok(Some(chosen.iter().map(|(host, ranks)| (host.clone(), need(*ranks))).collect::<Holdings>()))
    };
    let scope = if is_slurms { format!("nodes of {}", offered.origin) } else { "hosts".into() };
    match GpuClaim::take((scope, String::new(), vars.owner()), vars, choose).await {
        Ok(claim) => Ok(NodeChoice { _claim: Some(claim), ..choice }),
        Err(error) if options.takes_own_gpus() => Err(error),
        Err(_) => Ok(NodeChoice::default()),
    }
}

pub(super) fn behind(others: &Others) -> String {
    if others.ahead == 0 { String::new() } else { format!(", with {} ahead in line", others.ahead) }
}
