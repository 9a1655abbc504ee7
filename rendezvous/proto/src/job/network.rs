//! Chooses the network by trying it.
//!
//! The nodes form a ring, and each tries every address of the next, so a node's work does not grow with the job.
//! A network is a closed chain of interfaces: each node reaches the next from the interface on which it was
//! itself reached. Names and subnets play no part. If several networks join all nodes, one pair measures them.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{AgentId, JoinRequest, Order};

/// What sysfs promises of an interface. It orders the networks until a measurement says otherwise.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkQuality {
    pub infiniband: bool,
    pub megabits: u32,
    pub mtu: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub quality: LinkQuality,
    /// The user's settings allow the job to use it.
    pub eligible: bool,
}

/// How a node is connected.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkInfo {
    /// Equal for agents that share their interfaces.
    pub stack: String,
    pub interfaces: Vec<Interface>,
    /// Interfaces that must work, each after the setting that asks for it.
    pub demands: Vec<(String, String)>,
    /// A port from the range that the ranks' own connections will use.
    pub probe_port: u16,
    /// What the agent answers there.
    pub token: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub survey: u32,
    pub port: u16,
    pub token: u64,
    pub addresses: Vec<Interface>,
}

/// The interface of the caller's that a connection left by, or what was seen instead.
pub type ProbeResult = Result<String, String>;

pub(super) enum SurveyStep {
    Asking(Vec<(AgentId, Order)>),
    /// By stack, the interface on the job's network and then those on its equals. Empty if there is only one stack.
    Chosen(HashMap<String, Vec<Interface>>),
    Failed(String),
}

struct NodeNetworks {
    agent: AgentId,
    host: String,
    network_info: NetworkInfo,
    /// What the node before this one found, for each interface.
    reached: Option<Vec<ProbeResult>>,
}

impl NodeNetworks {
    /// The interfaces that were tried, with what was found.
    fn findings(&self) -> impl Iterator<Item = (&Interface, &ProbeResult)> {
        self.network_info.interfaces.iter().zip(self.reached.iter().flatten())
    }

    fn usable(&self) -> impl Iterator<Item = (&Interface, &String)> {
        self.findings()
            .filter_map(|(interface, finding)| Some((interface, finding.as_ref().ok().filter(|_| interface.eligible)?)))
    }
}

pub(super) struct Survey {
    number: u32,
    ring: Vec<NodeNetworks>,
    positions: HashMap<AgentId, usize>,
    /// The networks in the race, each with an interface for every node.
    networks: Vec<Vec<Interface>>,
}

impl Survey {
    pub fn begin<'a>(number: u32, members: impl Iterator<Item = (AgentId, &'a JoinRequest)>) -> (Survey, SurveyStep) {
        let mut stacks = HashSet::new();
        let ring: Vec<NodeNetworks> = members
            .filter(|(_, offer)| stacks.insert(&offer.network_info.stack))
            .map(|(agent, offer)| NodeNetworks {
                agent,
                host: offer.host.clone(),
                network_info: offer.network_info.clone(),
                reached: None,
            })
            .collect();
        let positions = ring.iter().enumerate().map(|(position, node)| (node.agent, position)).collect();
        let survey = Survey { number, ring, positions, networks: Vec::new() };
        let probes = survey
            .pairs()
            .map(|(caller, node)| {
                (caller.agent, Order::Probe(survey.target(node, node.network_info.interfaces.clone())))
            })
            .collect();
        let progress =
            if survey.ring.len() == 1 { SurveyStep::Chosen(HashMap::new()) } else { SurveyStep::Asking(probes) };
        (survey, progress)
    }

    pub fn probed(&mut self, caller: AgentId, findings: Vec<ProbeResult>) -> SurveyStep {
        let Some(position) = self.positions.remove(&caller) else { return SurveyStep::Asking(Vec::new()) };
        let next = (position + 1) % self.ring.len();
        self.ring[next].reached = Some(findings);
        if !self.positions.is_empty() {
            return SurveyStep::Asking(Vec::new());
        }
        if let Some(obstacle) = self.pairs().find_map(|(caller, node)| obstacle(caller, node)) {
            return SurveyStep::Failed(obstacle);
        }
        let mut networks: Vec<_> = self.ring[0].usable().filter_map(|(first, _)| self.chain_from(first)).collect();
        networks.sort_by_cached_key(|network| Reverse(network.iter().map(|interface| interface.quality).min()));
        if networks.is_empty() {
            let settled =
                |node: &NodeNetworks| node.network_info.interfaces.iter().any(|interface| !interface.eligible);
            if !self.ring.iter().any(settled) {
                return SurveyStep::Failed(self.broken_chain());
            }
            // The user has named the interfaces, and they answer. That calls leave by others, as they do where
            // several share a subnet, does no harm.
            networks.push(self.ring.iter().filter_map(|node| Some(node.usable().next()?.0.clone())).collect());
        }
        self.networks = networks;
        if self.networks.len() == 1 {
            return self.raced(&[0]);
        }
        let runners = self.networks.iter().map(|network| network[1].clone()).collect();
        SurveyStep::Asking(vec![(self.ring[0].agent, Order::Race(self.target(&self.ring[1], runners)))])
    }

    pub fn raced(&self, winners: &[usize]) -> SurveyStep {
        let networks: Vec<_> = winners.iter().filter_map(|&winner| self.networks.get(winner)).collect();
        if networks.is_empty() {
            return SurveyStep::Asking(Vec::new());
        }
        let interfaces = |position: usize| networks.iter().map(|network| network[position].clone()).collect();
        let stacks = self.ring.iter().map(|node| node.network_info.stack.clone());
        SurveyStep::Chosen(stacks.enumerate().map(|(position, stack)| (stack, interfaces(position))).collect())
    }

    /// Each node after the one that calls it.
    fn pairs(&self) -> impl Iterator<Item = (&NodeNetworks, &NodeNetworks)> {
        self.ring.iter().zip(self.ring.iter().cycle().skip(1))
    }

    fn target(&self, node: &NodeNetworks, addresses: Vec<Interface>) -> Target {
        Target { survey: self.number, port: node.network_info.probe_port, token: node.network_info.token, addresses }
    }

    /// Says where each of the first node's networks ends.
    fn broken_chain(&self) -> String {
        let failed = self.pairs().flat_map(|(caller, node)| {
            let failures =
                node.findings().filter_map(|(interface, finding)| Some((interface, finding.as_ref().err()?)));
            failures.map(|(interface, seen)| {
                (
                    seen,
                    format!("\n  from {}, {}'s {} ({}) {seen}", caller.host, node.host, interface.name, interface.ip),
                )
            })
        });
        // What all nodes have in common, such as a docker0, is said once.
        let mut said = HashSet::new();
        let examples: String = failed.filter(|(seen, _)| said.insert(*seen)).map(|(_, line)| line).take(6).collect();
        format!(
            "each node reaches the next, but no one network joins them all{examples}\nhint: --interface names the one to use"
        )
    }

    /// Walks the ring backwards, from each interface to the one that reached it.
    fn chain_from(&self, first: &Interface) -> Option<Vec<Interface>> {
        let mut chain = Vec::new();
        let mut name = &first.name;
        for node in self.ring[..1].iter().chain(self.ring[1..].iter().rev()) {
            let (interface, reached_from) = node.usable().find(|(interface, _)| interface.name == *name)?;
            chain.push(interface.clone());
            name = reached_from;
        }
        chain[1..].reverse();
        (*name == first.name).then_some(chain)
    }
}

fn obstacle(caller: &NodeNetworks, node: &NodeNetworks) -> Option<String> {
    let (from, to) = (&caller.host, &node.host);
    let failures = |wanted: &dyn Fn(&Interface) -> bool| -> Vec<String> {
        let failed = node.findings().filter_map(|(interface, finding)| {
            Some((interface, finding.as_ref().err().filter(|_| wanted(interface))?))
        });
        failed.take(6).map(|(interface, seen)| format!("{} ({}) {seen}", interface.name, interface.ip)).collect()
    };
    for (setting, name) in &node.network_info.demands {
        if let Some(failure) = failures(&|interface| interface.name == *name).first() {
            return Some(format!(
                "{setting} cannot work: from {from}, {to}'s {failure}\nhint: without it, rsrun picks a network that does"
            ));
        }
    }
    node.usable().next().is_none().then(|| {
        let tried: String = failures(&|interface| interface.eligible).iter().map(|failure| format!("\n  {failure}")).collect();
        let port = node.network_info.probe_port;
        format!("no network joins the nodes: {from} cannot reach {to} on port {port}{tried}\nhint: ranks need all high ports open between the nodes")
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::job::NodeRange;
    use crate::job::tests::offer;

    const NETWORKS: usize = 3;

    /// Every node calls the networks by other names. Network `n` has addresses 192.0.n.x.
    fn name(agent: AgentId, network: usize) -> String {
        format!("if{}", (agent as usize + network) % NETWORKS)
    }

    fn network_of(interface: &Interface) -> usize {
        let IpAddr::V4(ip) = interface.ip else { unreachable!() };
        ip.octets()[2].into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_fastest_network_that_is_alive_everywhere_wins(
            alive in prop::collection::vec(prop::array::uniform3(prop::bool::weighted(0.85)), 2..7),
            promised in prop::array::uniform3(0..3u32),
        ) {
            // The higher its number, the faster a network really is.
            let offers: Vec<JoinRequest> = (0..alive.len() as u64).map(|agent| {
                let mut offer = offer(agent, NodeRange { min: 1, max: 9 }, None);
                offer.network_info.token = agent;
                offer.network_info.interfaces = (0..NETWORKS).map(|network| Interface {
                    name: name(agent, network),
                    ip: [192, 0, network as u8, agent as u8].into(),
                    quality: LinkQuality { mtu: promised[network], ..LinkQuality::default() },
                    eligible: true,
                }).collect();
                offer
            }).collect();
            let (mut survey, mut progress) = Survey::begin(1, (0..).zip(&offers));
            let mut questions = 0;
            while let SurveyStep::Asking(orders) = progress {
                prop_assert!(!orders.is_empty());
                questions += orders.len();
                let answers = orders.into_iter().map(|(caller, order)| match order {
                    Order::Probe(target) => {
                        let works = |network: usize| alive[caller as usize][network] && alive[target.token as usize][network];
                        let findings = (0..NETWORKS).map(|network| if works(network) { Ok(name(caller, network)) } else { Err("is dead".into()) });
                        survey.probed(caller, findings.collect())
                    }
                    Order::Race(target) => survey.raced(&[(0..target.addresses.len()).max_by_key(|&index| network_of(&target.addresses[index])).unwrap()]),
                    other => panic!("{other:?}"),
                });
                progress = answers.reduce(|_, later| later).unwrap();
            }
            prop_assert!(questions <= alive.len() + 1);
            let best = (0..NETWORKS).rfind(|&network| alive.iter().all(|node| node[network]));
            match progress {
                SurveyStep::Chosen(chosen) if best.is_some() => {
                    prop_assert_eq!(chosen.values().flatten().map(network_of).collect::<Vec<_>>(), vec![best.unwrap(); alive.len()]);
                }
                SurveyStep::Failed(reason) => prop_assert!(best.is_none() && reason.contains("is dead")),
                _ => prop_assert!(false, "the nodes were given no common network"),
            }
        }
    }
}
