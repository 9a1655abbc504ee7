//! A simulation: the CPU time in which the real coordinator forms a job and restarts it, with agents that answer at
//! once. Every message is written as JSON and read back, as on the wire.
//!
//! Usage: cargo run --release --example membership. Each figure is the best of five.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use rsrun_proto::job::network::{Interface, LinkQuality, NetworkInfo};
use rsrun_proto::job::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

const RANKS_PER_NODE: u32 = 8;

fn address(agent: AgentId) -> IpAddr {
    Ipv4Addr::from(0x0A00_0000 + agent as u32).into()
}

fn offer(agent: AgentId, nodes: NodeRange) -> JoinRequest {
    let interface =
        Interface { name: "ib0".into(), ip: address(agent), quality: LinkQuality::default(), eligible: true };
    JoinRequest {
        gpus: None,
        host: format!("gpu{agent}"),
        nodes,
        node_rank: Some(agent as u32),
        insists_on_node_rank: true,
        ranks: RANKS_PER_NODE,
        role: "default".into(),
        machine: None,
        network_info: NetworkInfo { stack: agent.to_string(), interfaces: vec![interface], ..NetworkInfo::default() },
        fault: None,
        advertised: None,
        identity: agent,
        addresses: vec![address(agent)],
        contact: Some((address(agent), 1).into()),
        prior_state: None,
    }
}

fn over_the_wire<T: Serialize + DeserializeOwned>(message: T) -> T {
    serde_json::from_slice(&serde_json::to_vec(&message).unwrap()).unwrap()
}

/// Returns how many ranks were told to start.
fn converse(coordinator: &mut Coordinator, mut reports: Vec<(AgentId, Report)>, now: Instant) -> u32 {
    let mut started = 0;
    while !reports.is_empty() {
        reports.drain(..).for_each(|(agent, report)| coordinator.report(agent, over_the_wire(report), now));
        for (agent, order) in coordinator.take_orders() {
            match over_the_wire(order) {
                Order::Probe(target) => {
                    reports.push((agent, Report::Probed { survey: target.survey, findings: vec![Ok("ib0".into())] }))
                }
                Order::OpenStore { survey, .. } => reports.push((agent, Report::StoreOpen { survey, port: 1 })),
                Order::FailoverState { survey: Some(survey), .. } => {
                    reports.push((agent, Report::FailoverStateKept { survey }))
                }
                Order::Start(_) => {
                    started += RANKS_PER_NODE;
                    let caller =
                        |port| StoreCaller { from: (address(agent), port).into(), to: (address(HOST), 1).into() };
                    reports.extend((0..RANKS_PER_NODE as u16).map(|port| (HOST, Report::WhoIs(vec![caller(port)]))));
                }
                Order::Identify(asker, callers) => {
                    reports.push((agent, Report::Identified(asker, vec![(callers[0], None)])))
                }
                Order::Stop { .. } => reports.push((agent, Report::Finished { failures: Vec::new() })),
                _ => {}
            }
        }
    }
    started
}

/// The seconds to form the job and admit its ranks to the store, and to do so again without one node.
fn simulate(count: u32) -> [f64; 2] {
    let nodes = NodeRange { min: count - 1, max: count };
    let hour = Duration::from_secs(3600);
    let now = Instant::now();
    let rules = Rules {
        checks_health: false,
        nodes,
        hosts: Vec::new(),
        machines: None,
        max_restarts: 1,
        join_timeout: hour,
        last_call: hour,
        silence_limit: hour,
        started_together: true,
        wait_limits: HangLimits { first_notice: hour, hang_timeout: None },
        diagnose: |_| None,
        find_stragglers: |_| None,
        describe_absence: |_| String::new(),
    };
    let mut coordinator = Coordinator::new(rules, offer(HOST, nodes), now);
    let joins = (1..count.into()).map(|agent| (agent, Report::Join(offer(agent, nodes).into()))).collect();
    assert_eq!(converse(&mut coordinator, joins, now), count * RANKS_PER_NODE);
    let formed = Instant::now();
    coordinator.disconnected(7, Loss::Closed, now);
    assert_eq!(converse(&mut coordinator, vec![(HOST, Report::Waiting(None))], now), (count - 1) * RANKS_PER_NODE);
    [formed - now, formed.elapsed()].map(|time| time.as_secs_f64())
}

fn main() {
    let best = |count| (0..5).map(|_| simulate(count)).reduce(|a, b| [a[0].min(b[0]), a[1].min(b[1])]).unwrap();
    let small = best(1229);
    let large = best(12_288);
    for (index, name) in ["form", "restart"].iter().enumerate() {
        let small = small[index];
        let large = large[index];
        println!("{name:8} 1,229 nodes {small:.3} s, 12,288 nodes {large:.3} s, ratio {:.1}", large / small);
    }
}
