//! The agents that have joined, and how ranks are dealt to them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::network::Interface;
use super::{Absence, AgentId, Assignment, HOST, Offer, Rules, Seat};

/// Agent ids grow with time, so their order is seniority, and the coordinator's own agent is first.
#[derive(Default)]
pub struct Roster {
    offers: BTreeMap<AgentId, Offer>,
    claims: BTreeMap<u32, AgentId>,
}

impl Roster {
    pub fn len(&self) -> u32 {
        self.offers.len() as u32
    }

    pub fn agents(&self) -> impl Iterator<Item = AgentId> {
        self.offers.keys().copied()
    }

    pub fn host_of(&self, agent: AgentId) -> Option<String> {
        self.offers.get(&agent).map(|offer| offer.host.clone())
    }

    pub fn offer(&self, agent: AgentId) -> &Offer {
        &self.offers[&agent]
    }

    /// Adds an agent, or says what it conflicts with.
    pub fn admit(&mut self, agent: AgentId, offer: Offer) -> Result<(), String> {
        if let Some(fault) = &offer.fault {
            return Err(format!("on {}: {fault}", offer.host));
        }
        if let Some(first) = self.offers.values().next()
            && first.nodes != offer.nodes
        {
            let (ours, theirs) = (first.nodes, offer.nodes);
            return Err(format!("{} has --nnodes {ours} but {} has --nnodes {theirs}", first.host, offer.host));
        }
        if let Some(node_rank) = offer.node_rank {
            if let Some(holder) = self.claims.get(&node_rank) {
                return Err(format!(
                    "{} and {} both have --node-rank {node_rank}",
                    self.offers[holder].host, offer.host
                ));
            }
            self.claims.insert(node_rank, agent);
        }
        self.offers.insert(agent, offer);
        Ok(())
    }

    pub fn remove(&mut self, agent: AgentId) {
        if let Some(Offer { node_rank: Some(node_rank), .. }) = self.offers.remove(&agent) {
            self.claims.remove(&node_rank);
        }
    }

    pub fn absence(&self, Rules { nodes, hosts, .. }: &Rules, waited: Duration) -> Absence {
        let all_ranked = self.claims.len() == self.offers.len();
        let missing_node_ranks: Vec<u32> =
            (0..nodes.max).filter(|rank| all_ranked && !self.claims.contains_key(rank)).collect();
        let present: Vec<String> = self.offers.values().map(|offer| offer.host.clone()).collect();
        let (here, listed): (HashSet<_>, HashSet<_>) = (present.iter().collect(), hosts.iter().collect());
        // A scheduler's name for a node need not be its host name, so places come first.
        let missing_hosts = if hosts.len() == nodes.max as usize {
            missing_node_ranks.iter().map(|&rank| hosts[rank as usize].clone()).collect()
        } else if here.is_subset(&listed) {
            hosts.iter().filter(|host| !here.contains(host)).cloned().collect()
        } else {
            Vec::new()
        };
        Absence { waited, present, needed: nodes.min, missing_node_ranks, missing_hosts }
    }

    pub fn seat(&self, agent: AgentId, first_rank: u32) -> Seat {
        let Offer { host, ranks, attachment, .. } = self.offer(agent);
        let addresses = attachment.interfaces.iter().map(|interface| (interface.name.clone(), interface.ip)).collect();
        Seat { host: host.clone(), first_rank, ranks: *ranks, network_stack: attachment.stack.clone(), addresses }
    }

    /// Up to `max` agents in rank order. Those that named a node rank get it, and the rest fill the gaps by
    /// seniority. Gaps that remain, in an elastic job below its maximum, close up.
    pub fn order(&self, max: u32) -> Vec<AgentId> {
        let mut unranked = self.agents().filter(|agent| self.offers[agent].node_rank.is_none());
        (0..max).filter_map(|rank| self.claims.get(&rank).copied().or_else(|| unranked.next())).collect()
    }

    /// `networks` holds the chosen interface of each network stack, or nothing if all agents share one.
    pub fn assign(
        &self,
        order: &[AgentId],
        networks: &HashMap<String, Interface>,
        attempt: u32,
        restarts: u32,
    ) -> Vec<Assignment> {
        let offers: Vec<&Offer> = order.iter().map(|&agent| self.offer(agent)).collect();
        let (mut nodes, mut machines) = (Vec::<(&str, Vec<u32>)>::new(), HashMap::new());
        let (mut world_size, mut role_sizes, mut places) = (0, HashMap::<&str, u32>::new(), Vec::new());
        for offer in &offers {
            let node =
                offer.machine.as_ref().map_or(nodes.len(), |machine| *machines.entry(machine).or_insert(nodes.len()));
            if node == nodes.len() {
                nodes.push((&offer.host, Vec::new()));
            }
            nodes[node].1.extend(world_size..world_size + offer.ranks);
            let role_size = role_sizes.entry(&offer.role).or_default();
            places.push((node, world_size, *role_size));
            world_size += offer.ranks;
            *role_size += offer.ranks;
        }
        let runs = nodes.chunk_by(|a, b| a.1.len() == b.1.len());
        let layout: Vec<(u32, u32)> = runs.map(|run| (run[0].1.len() as u32, run.len() as u32)).collect();
        let network_of = |offer: &Offer| networks.get(&offer.attachment.stack).cloned();
        let store = offers[0];
        let store_address = network_of(store).map_or("127.0.0.1".into(), |interface| interface.ip.to_string());

        let assignments = offers.iter().zip(places).map(|(offer, (node, first_rank, role_first_rank))| Assignment {
            attempt,
            restarts,
            node_rank: node as u32,
            first_rank,
            node_ranks: nodes[node].1.clone(),
            role_first_rank,
            role_size: role_sizes[offer.role.as_str()],
            layout: layout.clone(),
            hosts: if first_rank == 0 { nodes.iter().map(|(host, _)| host.to_string()).collect() } else { Vec::new() },
            store_host: store.advertised.clone().unwrap_or(store_address.clone()),
            store_port: store.store_port,
            store_is_at_coordinator: order[0] == HOST && store.advertised.is_none(),
            network: network_of(offer),
        });
        assignments.collect()
    }
}
