//! The agents that have joined, and how ranks are dealt to them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::gpus;
use super::network::Interface;
use super::{Absence, AgentId, AgentInfo, Assignment, HOST, Identity, JoinRequest, NodeRange, Rules};

/// A node is left out once it has been the cause of so many failures.
const MAX_STRIKES: u32 = 2;
const SUCCESSORS: usize = 4;

/// Agent ids grow with time, so their order is seniority, and the coordinator's own agent is first.
#[derive(Default)]
pub struct Roster {
    offers: BTreeMap<AgentId, JoinRequest>,
    claims: BTreeMap<u32, AgentId>,
    identities: HashMap<Identity, AgentId>,
    addresses: HashMap<IpAddr, BTreeSet<AgentId>>,
    /// Each agent's place among the nodes in its last attempt.
    places: HashMap<AgentId, u32>,
    strikes: HashMap<String, u32>,
    /// The hosts that have failed their last health check.
    pub unhealthy: HashSet<String>,
}

impl Assignment {
    /// The value of `layout` for these nodes.
    pub fn layout_of<Node>(nodes: &[Node], ranks: impl Fn(&Node) -> u32) -> Vec<(u32, u32)> {
        nodes.chunk_by(|a, b| ranks(a) == ranks(b)).map(|run| (ranks(&run[0]), run.len() as u32)).collect()
    }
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

    pub fn offer(&self, agent: AgentId) -> &JoinRequest {
        &self.offers[&agent]
    }

    /// Adds an agent, or says what it conflicts with.
    pub fn admit(&mut self, agent: AgentId, mut offer: JoinRequest) -> Result<(), String> {
        if let Some(fault) = &offer.fault {
            return Err(format!("on {}: {fault}", offer.host));
        }
        if let Some(first) = self.offers.values().next()
            && first.nodes != offer.nodes
        {
            let (ours, theirs) = (first.nodes, offer.nodes);
            return Err(format!("{} has --nnodes {ours} but {} has --nnodes {theirs}", first.host, offer.host));
        }
        offer.node_rank.take_if(|node_rank| !offer.insists_on_node_rank && self.claims.contains_key(node_rank));
        if let Some(node_rank) = offer.node_rank {
            if let Some(holder) = self.claims.get(&node_rank) {
                return Err(format!(
                    "{} and {} both have --node-rank {node_rank}",
                    self.offers[holder].host, offer.host
                ));
            }
            self.claims.insert(node_rank, agent);
        }
        self.identities.insert(offer.identity, agent);
        for ip in &offer.addresses {
            let _ = self.addresses.entry(*ip).or_default().insert(agent);
        }
        self.places.extend(
            offer.prior_state.as_ref().and_then(|prior_state| Some((agent, prior_state.failover_state.place?))),
        );
        self.offers.insert(agent, offer);
        Ok(())
    }

    pub fn remove(&mut self, agent: AgentId) -> Option<JoinRequest> {
        let offer = self.offers.remove(&agent)?;
        if let Some(node_rank) = &offer.node_rank {
            let _ = self.claims.remove(node_rank);
        }
        for ip in &offer.addresses {
            let _ = self.addresses.get_mut(ip).map(|agents| agents.remove(&agent));
        }
        self.identities.remove(&offer.identity);
        self.places.remove(&agent);
        Some(offer)
    }

    pub fn with_identity(&self, identity: Identity) -> Option<AgentId> {
        self.identities.get(&identity).copied()
    }

    pub fn at_address(&self, ip: IpAddr) -> Option<AgentId> {
        self.addresses.get(&ip)?.first().copied()
    }

    pub fn place_of(&self, agent: AgentId) -> Option<u32> {
        self.places.get(&agent).copied()
    }

    pub fn strike(&mut self, host: String) {
        *self.strikes.entry(host).or_default() += 1;
    }

    /// Its hardware has failed, so it gets no second try.
    pub fn strike_out(&mut self, host: String) {
        self.strikes.insert(host, MAX_STRIKES);
    }

    pub fn keeps_failing(&self, agent: AgentId) -> bool {
        self.strikes.get(&self.offer(agent).host).is_some_and(|&strikes| strikes >= MAX_STRIKES)
    }

    pub fn is_healthy(&self, agent: AgentId) -> bool {
        !self.unhealthy.contains(&self.offer(agent).host)
    }

    /// Spread over the job, since neighbours tend to fail together. The coordinator's machine comes last.
    pub fn successors(&self) -> Vec<(Identity, SocketAddr)> {
        let reachable = self.offers.iter().filter(|(agent, offer)| **agent != HOST && offer.contact.is_some());
        let (near, far): (Vec<&JoinRequest>, Vec<&JoinRequest>) = reachable
            .map(|(_, offer)| offer)
            .partition(|offer| offer.network_info.stack == self.offer(HOST).network_info.stack);
        let candidates = if far.is_empty() { near } else { far };
        let spread = candidates.iter().step_by(candidates.len().div_ceil(SUCCESSORS).max(1));
        spread.filter_map(|offer| Some((offer.identity, offer.contact?))).collect()
    }

    pub fn absence(
        &self,
        Rules { nodes, hosts, .. }: &Rules,
        waited: Duration,
        minority: Option<(u32, u32)>,
    ) -> Absence {
        let all_ranked = self.claims.len() == self.offers.len();
        let missing_node_ranks: Vec<u32> =
            (0..nodes.max).filter(|rank| all_ranked && !self.claims.contains_key(rank)).collect();
        let present: Vec<String> = self.offers.values().map(|offer| offer.host.clone()).collect();
        let (here, listed): (HashSet<_>, HashSet<_>) = (present.iter().collect(), hosts.iter().collect());
        // A scheduler's name for a node need not be its host name, so places come first.
        let missing_hosts = if hosts.len() >= nodes.max as usize {
            missing_node_ranks.iter().map(|&rank| hosts[rank as usize].clone()).collect()
        } else if here.is_subset(&listed) {
            hosts.iter().filter(|host| !here.contains(host)).cloned().collect()
        } else {
            Vec::new()
        };
        Absence { waited, present, needed: nodes.min, missing_node_ranks, missing_hosts, minority }
    }

    pub fn agent_info(&self, agent: AgentId, first_rank: u32) -> AgentInfo {
        let JoinRequest { host, ranks, network_info, .. } = self.offer(agent);
        let addresses =
            network_info.interfaces.iter().map(|interface| (interface.name.clone(), interface.ip)).collect();
        AgentInfo {
            host: host.clone(),
            first_rank,
            ranks: *ranks,
            network_stack: network_info.stack.clone(),
            addresses,
        }
    }

    /// The agents of the next attempt, in rank order. A place goes to the agent that named it as its node rank, else
    /// to the one that had it, else to the most senior spare. Gaps that remain close up.
    pub fn deal_places(&mut self, NodeRange { min, max }: NodeRange) -> Vec<AgentId> {
        let (failing, mut agents): (Vec<AgentId>, Vec<AgentId>) =
            self.agents().filter(|&agent| self.is_healthy(agent)).partition(|&agent| self.keeps_failing(agent));
        agents.extend(failing.into_iter().take((min as usize).saturating_sub(agents.len())));
        let mut holders = BTreeMap::new();
        let mut take = |place: Option<u32>, agent: AgentId| {
            place.is_some_and(|place| place < max && *holders.entry(place).or_insert(agent) == agent)
        };
        agents.retain(|&agent| !take(self.offer(agent).node_rank, agent));
        agents.retain(|&agent| !take(self.place_of(agent), agent));
        let gaps: Vec<u32> = (0..max).filter(|place| !holders.contains_key(place)).take(agents.len()).collect();
        holders.extend(gaps.into_iter().zip(agents));
        self.places = holders.iter().map(|(&place, &agent)| (agent, place)).collect();
        holders.into_values().collect()
    }

    /// `networks` holds the chosen interfaces of each network stack, or nothing if all agents share one.
    pub fn assign(
        &self,
        order: &[AgentId],
        networks: &HashMap<String, Vec<Interface>>,
        attempt: u32,
        restarts: u32,
    ) -> Vec<Assignment> {
        let offers: Vec<&JoinRequest> = order.iter().map(|&agent| self.offer(agent)).collect();
        let mut nodes = Vec::<(&str, Vec<u32>)>::new();
        let mut machines = HashMap::new();
        let mut world_size = 0;
        let mut role_sizes = HashMap::<&str, u32>::new();
        let mut places = Vec::new();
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
        let layout = Assignment::layout_of(&nodes, |(_, ranks)| ranks.len() as u32);
        let network_of =
            |offer: &JoinRequest| networks.get(&offer.network_info.stack).and_then(|its| its.first().cloned());
        let equal_networks_of = |offer: &JoinRequest| {
            let others = networks.get(&offer.network_info.stack).into_iter().flatten().skip(1);
            others.map(|interface| interface.name.clone()).collect()
        };
        let store = offers[0];
        let store_address = network_of(store).map_or("127.0.0.1".into(), |interface| interface.ip.to_string());

        let assignments = offers.iter().zip(places).zip(gpus::earlier_sharers(&offers));
        let assignments =
            assignments.map(|((offer, (node, first_rank, role_first_rank)), earlier_gpu_sharers)| Assignment {
                earlier_gpu_sharers,
                attempt,
                restarts,
                node_rank: node as u32,
                first_rank,
                node_ranks: nodes[node].1.clone(),
                role_first_rank,
                role_size: role_sizes[offer.role.as_str()],
                layout: layout.clone(),
                hosts: if first_rank == 0 {
                    nodes.iter().map(|(host, _)| host.to_string()).collect()
                } else {
                    Vec::new()
                },
                store_host: store.advertised.clone().unwrap_or(store_address.clone()),
                store_port: 0,
                token: store.identity.wrapping_add(attempt.into()),
                store_is_at_coordinator: order[0] == HOST && store.advertised.is_none(),
                network: network_of(offer),
                equal_interfaces: equal_networks_of(offer),
            });
        assignments.collect()
    }
}
