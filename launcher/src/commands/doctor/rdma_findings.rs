//! Judges the RDMA ports, and the transfers over them.

use std::collections::HashSet;

use super::facts::Facts;
use super::findings::{Finding, check, difference, of_each};
use super::links::{is_slow, upper_quartile};
use super::network_findings::gigabits;
use super::rails::PortFacts;

pub fn judge(nodes: &[Facts]) -> Vec<Finding> {
    if nodes.iter().all(|node| node.rdma_ports.is_empty()) {
        return Vec::new();
    }
    [ports(nodes), gids(nodes), rails(nodes)].concat()
}

/// A port that is down on all nodes has no cable.
fn ports(nodes: &[Facts]) -> Vec<Finding> {
    fn active(node: &Facts) -> impl Iterator<Item = &PortFacts> {
        node.rdma_ports.iter().filter(|port| port.is_active())
    }
    let in_use: HashSet<&String> = nodes.iter().flat_map(active).map(|port| &port.name).collect();
    let complain = |node: &Facts| {
        let down = node.rdma_ports.iter().filter(|port| !port.is_active() && in_use.contains(&port.name));
        let text = |port: &PortFacts| format!("{} is {}, but is active on other nodes", port.name, port.state);
        down.map(|port| Finding::fault(text(port), "check its cable and its switch")).collect::<Vec<_>>()
    };
    let summary = |node: &Facts| {
        let mut rates: Vec<&str> = active(node).map(|port| port.rate.as_str()).collect();
        rates.sort();
        let runs: Vec<_> = rates.chunk_by(|a, b| a == b).map(|run| format!("{} × {}", run.len(), run[0])).collect();
        Some(if runs.is_empty() { "no active port".into() } else { runs.join(" and ") })
    };
    let mut complaints = of_each(nodes, complain);
    if complaints.is_empty() {
        complaints.extend(difference(nodes, summary).map(|text| Finding::warning(text, "")));
    }
    check("RDMA", complaints, summary(&nodes[0]).unwrap_or_default())
}

fn gids(nodes: &[Facts]) -> Vec<Finding> {
    let summary = |node: &Facts| {
        let mut kinds: Vec<&str> =
            node.rdma_ports.iter().filter_map(|port| port.gid.as_ref()?.as_deref().ok()).collect();
        kinds.sort();
        kinds.dedup();
        (!kinds.is_empty()).then(|| kinds.join(" and "))
    };
    let complain = |node: &Facts| {
        let lacks = node.rdma_ports.iter().filter_map(|port| port.gid.as_ref()?.as_ref().err());
        lacks.map(|text| Finding::fault(text, "a RoCE port needs an IP address on its interface")).collect::<Vec<_>>()
    };
    let mut complaints = of_each(nodes, complain);
    let hint = "no single NCCL_IB_GID_INDEX fits all nodes, so leave it unset";
    complaints.extend(difference(nodes, summary).map(|text| Finding::warning(text, hint)));
    match nodes.iter().find_map(summary) {
        None if complaints.is_empty() => Vec::new(),
        usual => check("GIDs", complaints, usual.unwrap_or_default()),
    }
}

/// Like nodes name the two ports of a rail alike.
struct RailTransfer<'a> {
    nodes: [usize; 2],
    port: &'a str,
    outcome: &'a Result<f64, String>,
}

fn rails(nodes: &[Facts]) -> Vec<Finding> {
    let mut transfers = Vec::new();
    for (from, node) in nodes.iter().enumerate() {
        for port in &node.rdma_ports {
            let is_known_to_be_out = |to: usize| {
                nodes[to].rdma_ports.iter().any(|its| its.name == port.name && !matches!(its.gid, Some(Ok(_))))
            };
            let sent = port.transfers.iter().filter(|(to, _)| !is_known_to_be_out(*to));
            transfers.extend(sent.map(|(to, outcome)| RailTransfer { nodes: [from, *to], port: &port.name, outcome }));
        }
    }
    if transfers.is_empty() {
        return Vec::new();
    }
    let rates = || transfers.iter().filter_map(|transfer| transfer.outcome.as_ref().ok().copied());
    let usual = upper_quartile(rates().collect());
    let (mut bad, good): (Vec<_>, Vec<_>) =
        transfers.iter().partition(|transfer| transfer.outcome.as_ref().map_or(true, |&rate| is_slow(rate, usual)));
    let complaint = |subject: String, transfer: &RailTransfer| match transfer.outcome {
        Err(reason) => Finding::fault(
            format!("{subject} carries no data: {reason}"),
            "check its cable, switch, address and MTU, or leave it out with NCCL_IB_HCA",
        ),
        Ok(rate) => Finding::fault(
            format!("{subject}: {}, where {} is usual", gigabits(*rate), gigabits(usual)),
            "every collective waits for the slowest rail",
        ),
    };
    let mut complaints = Vec::new();
    // A port is to blame if nothing gets through it, although its partners' ports work with others.
    while let Some(first) = bad.first().copied() {
        let touches = |transfer: &RailTransfer, node| transfer.port == first.port && transfer.nodes.contains(&node);
        let suspects: Vec<usize> =
            first.nodes.into_iter().filter(|&node| !good.iter().any(|transfer| touches(transfer, node))).collect();
        let [from, to] = first.nodes.map(|node| &nodes[node].host);
        if let [node] = suspects[..] {
            complaints.push(complaint(format!("{} on {}", first.port, nodes[node].host), first));
            bad.retain(|transfer| !touches(transfer, node));
        } else {
            complaints.push(complaint(format!("{} between {from} and {to}", first.port), first));
            bad.retain(|transfer| !first.nodes.iter().all(|&node| touches(transfer, node)));
        }
    }
    complaints.extend(of_each(nodes, |node| node.rdma_ports.iter().filter_map(rising_counters).collect::<Vec<_>>()));
    let least = gigabits(rates().fold(usual, f64::min));
    check("rails", complaints, format!("{} transfers at {}, and {least} at least", transfers.len(), gigabits(usual)))
}

fn rising_counters(port: &PortFacts) -> Option<Finding> {
    let rises: Vec<String> = port.counters.iter().map(|(name, rise)| format!("{name} by {rise}")).collect();
    let text = format!("error counters of {} have risen during the test: {}", port.name, rises.join(", "));
    (!rises.is_empty())
        .then(|| Finding::warning(text, "packets are damaged or dropped; check the cable and flow control"))
}
