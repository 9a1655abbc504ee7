//! Which ranks see the same GPUs. A task cannot tell by itself, because a launcher may show each task some of them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::JoinRequest;

/// The GPUs that an agent's ranks can open, in a job that was given GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuView {
    pub count: u32,
    /// Equal for agents on one host that see the same GPUs. `None` if they are known to be this agent's alone.
    pub key: Option<String>,
    /// The variables that have led to it.
    pub settings: String,
}

/// More ranks than GPUs. The figures and settings are those of the first host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuShortage {
    pub hosts: Vec<String>,
    pub ranks: u32,
    pub view: GpuView,
}

/// For each agent, how many ranks of earlier agents see its GPUs.
pub(super) fn earlier_sharers(offers: &[&JoinRequest]) -> Vec<u32> {
    let mut ranks_by_view = HashMap::<(&str, &str), u32>::new();
    let mut positions = Vec::new();
    for offer in offers {
        match offer.gpus.as_ref().and_then(|view| view.key.as_deref()) {
            Some(key) => {
                let ranks = ranks_by_view.entry((&offer.host, key)).or_default();
                positions.push(*ranks);
                *ranks += offer.ranks;
            }
            None => positions.push(0),
        }
    }
    positions
}

pub(super) fn shortage(offers: &[&JoinRequest]) -> Option<GpuShortage> {
    let mut short: Vec<(&JoinRequest, &GpuView, u32)> = Vec::new();
    for (offer, earlier) in offers.iter().zip(earlier_sharers(offers)) {
        let ranks = earlier + offer.ranks;
        short.extend(offer.gpus.as_ref().filter(|view| ranks > view.count).map(|view| (*offer, view, ranks)));
    }
    let first_host = &short.first()?.0.host;
    let (_, view, ranks) =
        short.iter().filter(|(offer, ..)| offer.host == *first_host).max_by_key(|(.., ranks)| ranks)?;
    let mut hosts: Vec<String> = short.iter().map(|(offer, ..)| offer.host.clone()).collect();
    hosts.sort();
    hosts.dedup();
    Some(GpuShortage { hosts, ranks: *ranks, view: (*view).clone() })
}
