//! Judges what the nodes have found of the network between them.

use std::collections::BTreeMap;

use super::facts::Facts;
use super::findings::{Finding, check, difference, of_each};
use super::links::{LinkResults, is_slow, usual_rate};
use crate::os::hostlist;

const MAX_CLOCK_OFFSET: f64 = 1.0;

pub fn judge(nodes: &[Facts], links: &[LinkResults]) -> Vec<Finding> {
    if nodes.len() == 1 {
        return [check("network", vec![], "one node needs none"), names(nodes)].concat();
    }
    [reach(nodes, links), bandwidth(nodes, links), mtu(nodes), names(nodes), clocks(nodes, links)].concat()
}

fn hosts(nodes: &[Facts], indices: impl IntoIterator<Item = usize>) -> String {
    hostlist::summarize(&indices.into_iter().map(|index| nodes[index].host.clone()).collect::<Vec<_>>())
}

fn reach(nodes: &[Facts], links: &[LinkResults]) -> Vec<Finding> {
    let mut callers = BTreeMap::<(usize, &str), Vec<usize>>::new();
    for (caller, links) in links.iter().enumerate() {
        for (&peer, symptom) in &links.unreachable {
            callers.entry((peer, symptom)).or_default().push(caller);
        }
    }
    let mut peers = BTreeMap::<(Vec<usize>, &str), Vec<usize>>::new();
    for ((peer, symptom), callers) in callers {
        peers.entry((callers, symptom)).or_default().push(peer);
    }
    let complaints = peers.into_iter().map(|((callers, symptom), peers)| {
        let address = nodes[peers[0]].address;
        let from = hosts(nodes, callers);
        let to = hosts(nodes, peers);
        let hint = "ranks need all high ports open between all nodes";
        Finding::fault(format!("{from} cannot reach {to}: {address} {symptom}"), hint)
    });
    let count = nodes.len();
    let interface = &nodes[0].interface;
    check("network", complaints.collect(), format!("all {count} nodes reach each other over {interface}"))
}

fn bandwidth(nodes: &[Facts], links: &[LinkResults]) -> Vec<Finding> {
    let usual = usual_rate(links);
    let paths =
        links.iter().enumerate().flat_map(|(from, links)| links.rates.iter().map(move |(&to, &rate)| (from, to, rate)));
    let (mut bad, good): (Vec<_>, Vec<_>) = paths.partition(|&(.., rate)| rate == 0.0 || is_slow(rate, usual));
    let complaint = |subject: String, rate: f64| match rate {
        0.0 => Finding::fault(
            format!("{subject}: connections open, but large packets do not arrive"),
            "a switch may have a smaller MTU than the nodes",
        ),
        _ => Finding::fault(
            format!("{subject}: {}, where {} is usual", gigabits(rate), gigabits(usual)),
            "every collective waits for the slowest path; leave such nodes out",
        ),
    };
    let mut complaints = Vec::new();
    for direction in ["from", "to"] {
        let end = |&(from, to, _): &(usize, usize, f64)| if direction == "from" { from } else { to };
        for (index, node) in nodes.iter().enumerate() {
            let rates: Vec<f64> = bad.iter().filter(|path| end(path) == index).map(|path| path.2).collect();
            if rates.len() > 1 && good.iter().all(|path| end(path) != index) {
                complaints.push(complaint(format!("{direction} {}", node.host), rates.into_iter().fold(0.0, f64::max)));
                bad.retain(|path| end(path) != index);
            }
        }
    }
    let between = |&(from, to, rate): &(usize, usize, f64)| {
        complaint(format!("from {} to {}", nodes[from].host, nodes[to].host), rate)
    };
    complaints.extend(bad.iter().map(between));
    match good.iter().map(|path| path.2).reduce(f64::min) {
        None if complaints.is_empty() => Vec::new(),
        least => {
            let least = gigabits(least.unwrap_or_default());
            check("bandwidth", complaints, format!("{} for one TCP stream, and {least} at least", gigabits(usual)))
        }
    }
}

pub fn gigabits(bytes_per_second: f64) -> String {
    format!("{:.2} Gbit/s", bytes_per_second * 8e-9)
}

fn mtu(nodes: &[Facts]) -> Vec<Finding> {
    let hint = "RDMA between such nodes can stall; give their interfaces one MTU";
    let complaint = difference(nodes, |node| node.mtu.clone()).map(|text| Finding::fault(text, hint));
    check("MTU", complaint.into_iter().collect(), nodes[0].mtu.as_deref().unwrap_or("unknown"))
}

fn names(nodes: &[Facts]) -> Vec<Finding> {
    let hint = "rsrun needs no names, but MPI and programs that call a node by name do; see /etc/hosts";
    let complain =
        |node: &Facts| node.name_troubles.iter().map(|text| Finding::warning(text, hint)).collect::<Vec<_>>();
    check("names", of_each(nodes, complain), "host names resolve")
}

fn clocks(nodes: &[Facts], links: &[LinkResults]) -> Vec<Finding> {
    let offsets = || links.iter().enumerate().map(|(index, links)| (index, links.clock_offset.unwrap_or(0.0)));
    let mut sorted: Vec<f64> = offsets().map(|(_, offset)| offset).collect();
    sorted.sort_by(f64::total_cmp);
    let usual = sorted[(sorted.len() - 1) / 2];
    let complaints =
        offsets().filter(|(_, offset)| (offset - usual).abs() > MAX_CLOCK_OFFSET).map(|(index, offset)| {
            let host = &nodes[index].host;
            let way = if offset > usual { "ahead of" } else { "behind" };
            let hint = "logs and the times of files will mislead; check NTP";
            Finding::warning(format!("{host} is {:.0} s {way} the others", (offset - usual).abs()), hint)
        });
    check("clocks", complaints.collect(), format!("within {MAX_CLOCK_OFFSET} s of each other"))
}
