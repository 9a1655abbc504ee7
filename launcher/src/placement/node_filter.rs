//! Applies `--include` and `--exclude` to a list of nodes. Each node's agent applies what they say of its GPUs.

use anyhow::{Result, bail, ensure};

use crate::config::Options;
use crate::config::host_filter::is_same_host;
use crate::config::values::RankCount;
use crate::schedulers::{NodeSet, Spawner};

pub fn apply(mut node_set: NodeSet, options: &Options) -> Result<NodeSet> {
    let includes = options.include.is_some();
    let Some(filter) = options.include.as_ref().or(options.exclude.as_ref()) else { return Ok(node_set) };
    if node_set.hosts.len() == 1 && filter.slots_of("localhost").is_some() {
        return Ok(node_set);
    }
    for (name, _) in &filter.0 {
        let is_listed = node_set.hosts.iter().any(|(host, _)| is_same_host(name, host));
        ensure!(is_listed, "--include or --exclude names {name}, which is not among the hosts of {}", node_set.origin);
    }
    let counts_slots = matches!(node_set.spawner, Spawner::RemoteShell { .. });
    let mut kept = Vec::new();
    for (host, ranks) in &mut node_set.hosts {
        let slots = filter.slots_of(host);
        if let (RankCount::Exactly(total), Some(slots @ [.., last]), true) = (*ranks, slots, counts_slots) {
            ensure!(includes || *last < total, "--exclude names GPU {last} of {host}, which has {total} slots");
            *ranks = RankCount::Exactly(if includes { slots.len() as u32 } else { total - slots.len() as u32 });
        }
        let stays = if includes { slots.is_some() } else { slots != Some(&[]) };
        if stays && *ranks != RankCount::Exactly(0) {
            kept.push(host.clone());
        }
    }
    match &node_set.spawner {
        _ if kept.is_empty() => bail!("--exclude leaves no host of {}", node_set.origin),
        Spawner::Srun(parts) if parts.len() > 1 => bail!("--include and --exclude do not work in a heterogeneous job"),
        _ => node_set.keep(&kept),
    }
    Ok(node_set)
}
