//! Becomes the coordinator, or finds it.

mod address_file;
mod connect;
mod failover;
mod listed_hosts;
mod munge;
mod pmi;
pub mod reporter;
mod secret;
mod store;
mod store_auth;
mod user_key;

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rsrun_proto::job::{Assignment, FailoverState, Hello, JoinRequest, Report, Rules};
use rsrun_server::{CoordinatorLink, Greeted, Listener, Server, coordinate, probe};
use rsrun_sys::random;
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;
use tokio::task::JoinSet;

use super::Agent;
use crate::config::RendezvousBackend;
use crate::config::values::InterfaceChoice;
use crate::os::limits;
use crate::placement::node::Node;
use crate::placement::{Discovery, is_loopback};
use crate::report::diagnosis::{ranks, stragglers};
use address_file::{AddressFile, PostedAddress};
pub use connect::host_and_port;
use connect::{Candidates, Credentials};
use pmi::Pmi;
use reporter::Reporter;
pub use store::open_store;
use store_auth::StoreAuth;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A process manager carries only short values.
const MAX_ANNOUNCED_HOSTS: usize = 12;

pub struct Membership {
    pub link: CoordinatorLink,
    pub reporter: Reporter,
    /// This agent's store, which is the job's if it gets rank 0.
    pub server: Server,
    pub store_auth: Arc<StoreAuth>,
    pub coordinates: bool,
    /// The first coordinator's host, if the user named it.
    pub named_host: Option<String>,
    /// Where that one is, unless it is here, and whether the job still has it.
    pub endpoint: Option<(String, u16)>,
    pub is_at_endpoint: bool,
    /// What the coordinator's node calls itself.
    pub coordinator_name: String,
    pub coordinator_address: Option<SocketAddr>,
    pub failover_state: FailoverState,
    pub credentials: Credentials,
    pub offer: JoinRequest,
    pub rules: Rules,
    pub senior_connections: JoinSet<()>,
    _posting: Option<PostedAddress>,
    _pmi: Option<Pmi>,
}

impl Membership {
    /// The ranks' `MASTER_ADDR`: the name that the user gave, as long as the store is there.
    pub fn store_host<'a>(&'a self, assignment: &'a Assignment) -> &'a str {
        let is_named = assignment.store_is_at_coordinator && self.is_at_endpoint;
        self.named_host.as_ref().filter(|_| is_named).unwrap_or(&assignment.store_host)
    }
}

/// Where a coordinator listens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CoordinatorAddress {
    pub hosts: Vec<String>,
    pub port: u16,
    pub job: String,
}

enum Approach {
    Listen(Listener),
    Call(Candidates),
}

pub async fn join(agent: &mut Agent, host: &str, node: &Node, fault: Option<String>) -> Result<Membership> {
    let mut discovery = DiscoveryState {
        own_address: Some(LOOPBACK)
            .filter(|_| agent.placement.is_on_one_machine && agent.options.store_allow.is_empty()),
        secret: agent.head.as_ref().map(|head| head.secret.clone()),
        job: agent.placement.job.clone(),
        interface: agent.options.interface.clone(),
        posting: None,
        pmi: None,
    };
    if agent.placement.first_local_rank == 0 {
        for remark in &node.remarks {
            agent.say(remark);
        }
    }
    let approach = discovery.approach(agent).await?;
    let options = &agent.options;
    let placement = &agent.placement;
    let insists = matches!(approach, Approach::Call(Candidates { is_certain: true, .. }));
    let hello = Hello { build: crate::config::BUILD.into(), job: discovery.job, host: host.into(), insists };
    let mut network_info = node.network_info.clone();
    if !placement.is_on_one_machine {
        let listener = listen(None, &[0])?;
        network_info.probe_port = listener.address().port();
        network_info.token = random::word()?;
        probe::answer(listener, network_info.token);
    }
    let mut offer = JoinRequest {
        host: host.into(),
        nodes: placement.agents,
        node_rank: placement.position,
        insists_on_node_rank: options.rdzv_backend == RendezvousBackend::Static,
        ranks: node.slots.len() as u32,
        role: options.role.clone(),
        machine: placement.shares_machine.then(|| host.into()),
        network_info,
        gpus: node.gpus.clone(),
        fault,
        advertised: options.local_addr.clone().filter(|_| !placement.is_on_one_machine),
        identity: random::word()?,
        addresses: node.addresses.iter().map(|address| address.ip).collect(),
        contact: None,
        prior_state: None,
    };
    let named_host = match &placement.discovery {
        Discovery::Alone { host, .. } => host.clone(),
        Discovery::Search { hosts, named: true, .. } => hosts.first().cloned(),
        _ => None,
    };
    let rules = rules(agent);
    let reporter = Reporter::default();
    let store_auth = StoreAuth::new(options.store_allow.clone(), reporter.clone(), agent.sink.clone());
    let secret = secret::of(agent, host, discovery.secret.as_deref(), &reporter)?;
    let mut credentials = Credentials { hello, secret, silence_limit: rules.silence_limit };
    let (link, server, coordinator_name, coordinator_address) = match approach {
        Approach::Listen(listener) => {
            offer.fault = offer.fault.or(limits::too_few_for_agents(placement.agents.min));
            let server = Server::new(listener, store_auth.clone());
            let Credentials { hello, secret, .. } = credentials.clone();
            (coordinate(rules.clone(), hello, offer.clone(), secret, server.take_agents()), server, host.into(), None)
        }
        Approach::Call(candidates) => {
            let Greeted { peer, secret, translation, connection } =
                connect::until_answered(agent, &credentials, candidates).await?;
            credentials.secret = secret.expect("we have been admitted");
            store_auth.note_translation(translation);
            let listener = listen(Some(connection.local_address.ip()), &[0])?;
            let address = connection.peer_address;
            offer.contact = Some(listener.address());
            let link = connection.into_link();
            link.reports.send(Report::Join(Box::new(offer.clone())))?;
            (link, Server::new(listener, store_auth.clone()), peer.host, Some(address))
        }
    };
    reporter.connect(&link);
    Ok(Membership {
        link,
        reporter,
        server,
        store_auth,
        coordinates: coordinator_address.is_none(),
        endpoint: coordinator_address.map(|its| (named_host.clone().unwrap_or(its.ip().to_string()), its.port())),
        named_host,
        is_at_endpoint: true,
        coordinator_name,
        coordinator_address,
        failover_state: FailoverState::default(),
        credentials,
        offer,
        rules,
        senior_connections: JoinSet::new(),
        _posting: discovery.posting,
        _pmi: discovery.pmi,
    })
}

fn rules(Agent { options, placement, .. }: &Agent) -> Rules {
    Rules {
        nodes: placement.agents,
        hosts: placement.hosts.clone(),
        machines: placement.machines,
        max_restarts: options.max_restarts,
        checks_health: options.health_check.is_some(),
        join_timeout: options.rdzv_conf.join_timeout,
        last_call: if placement.awaits_no_others { Duration::ZERO } else { options.rdzv_conf.last_call },
        silence_limit: options.rdzv_conf.silence_limit,
        started_together: placement.started_together,
        wait_limits: options.wait_limits(),
        diagnose: crate::report::diagnosis::diagnose,
        find_stragglers: |snapshot| stragglers::find(&ranks::all(snapshot)),
        describe_absence: crate::report::verdict::absence,
    }
}

struct DiscoveryState {
    /// The only address to listen on, if not all.
    own_address: Option<IpAddr>,
    job: String,
    /// If one has been handed over.
    secret: Option<String>,
    /// It is tried first, so that the job outlives a failure of the other networks.
    interface: Option<InterfaceChoice>,
    posting: Option<PostedAddress>,
    pmi: Option<Pmi>,
}

impl DiscoveryState {
    async fn approach(&mut self, agent: &mut Agent) -> Result<Approach> {
        match agent.placement.discovery {
            Discovery::Alone { ref host, port } => {
                // A name that is not this machine's, such as a service's, may lead here by any address.
                if let Some(host) = host.as_ref().filter(|host| *host != "localhost" && self.own_address.is_some()) {
                    self.own_address = local_addresses_of(host).await.first().copied();
                }
                listen(self.own_address, &[port]).map(Approach::Listen)
            }
            Discovery::Search { ref hosts, ref ports, coordinates, named } => {
                self.own_address.take_if(|_| named);
                let address_file = AddressFile::of(&self.job, &agent.vars)
                    .filter(|_| agent.placement.job_is_unique && !named && !agent.placement.is_on_one_machine);
                let listener = match coordinates {
                    Some(true) => Some(listen(self.own_address, ports)?),
                    None if is_loopback(&hosts[0]) || !local_addresses_of(&hosts[0]).await.is_empty() => {
                        match listen(None, ports) {
                            // Another agent that was started by hand on this machine has most likely come first.
                            Err(_) if !agent.placement.started_together => None,
                            outcome => Some(outcome?),
                        }
                    }
                    _ => None,
                };
                let Some(listener) = listener else {
                    let is_certain = hosts.len() == 1 && ports.len() == 1;
                    return Ok(Approach::Call(Candidates {
                        hosts: hosts.clone(),
                        ports: ports.clone(),
                        at_once: false,
                        is_certain,
                        address_file,
                    }));
                };
                self.posting = address_file
                    .zip(self.announced_address(&listener).ok())
                    .and_then(|(address_file, here)| address_file.post(&here));
                Ok(Approach::Listen(listener))
            }
            Discovery::ThroughHead { port } => {
                let head = agent.head.as_mut().expect("this agent has a head");
                if agent.placement.position != Some(0) {
                    return Ok(self.call(head.coordinator().await?));
                }
                let listener = listen(self.own_address, &[port])?;
                head.announce(self.announced_address(&listener)?);
                Ok(Approach::Listen(listener))
            }
            Discovery::ThroughPmi { descriptor, port, is_first } => {
                self.job = random::id()?;
                let listener = is_first.then(|| listen(self.own_address, &[port])).transpose()?;
                let here = listener.as_ref().map(|listener| self.announced_address(listener)).transpose()?;
                let secret = random::id()?;
                let sharing =
                    tokio::task::spawn_blocking(move || Pmi::share(descriptor, here.map(|here| (here, secret))));
                let (pmi, (announced_address, secret)) =
                    sharing.await?.context("cannot learn from mpiexec where rank 0 is")?;
                self.pmi = Some(pmi);
                self.secret = Some(secret);
                Ok(listener.map_or_else(|| self.call(announced_address), Approach::Listen))
            }
        }
    }

    fn announced_address(&self, listener: &Listener) -> Result<CoordinatorAddress> {
        let mut addresses = rsrun_sys::interfaces::addresses()?;
        let is_chosen = |address: &_| self.interface.as_ref().is_some_and(|interface| interface.admits(address));
        // Loopback comes last, for agents on this machine if it has no other address.
        addresses.sort_by_key(|address| (address.ip.is_loopback(), !is_chosen(address), address.ip.is_ipv6()));
        let addresses = addresses.iter().map(|address| address.ip).collect();
        let hosts = self
            .own_address
            .map_or(addresses, |only| vec![only])
            .iter()
            .take(MAX_ANNOUNCED_HOSTS)
            .map(IpAddr::to_string)
            .collect();
        Ok(CoordinatorAddress { hosts, port: listener.address().port(), job: self.job.clone() })
    }

    fn call(&mut self, CoordinatorAddress { hosts, port, job }: CoordinatorAddress) -> Approach {
        self.job = job;
        let at_once = self.interface.is_none();
        Approach::Call(Candidates { hosts, ports: vec![port], at_once, is_certain: false, address_file: None })
    }
}

/// On the first of the ports that is free.
pub fn listen(address: Option<IpAddr>, ports: &[u16]) -> Result<Listener> {
    for &port in ports {
        match address.map_or_else(|| Listener::bind_everywhere(port), |address| Listener::bind((address, port).into()))
        {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome.with_context(|| format!("cannot listen on port {port}")),
        }
    }
    bail!(
        "port {} is already in use on this node\nhint: choose another, or name none where rsrun can pass one on",
        ports[0]
    )
}

/// The addresses of `host` that belong to this machine.
pub async fn local_addresses_of(host: &str) -> Vec<IpAddr> {
    let addresses = lookup_host((host, 0)).await.into_iter().flatten();
    addresses.filter(|address| UdpSocket::bind(address).is_ok()).map(|address| address.ip()).collect()
}
