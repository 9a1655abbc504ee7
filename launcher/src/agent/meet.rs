//! Becomes the coordinator, or finds it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rsrun_proto::job::{Charter, Hello, Offer, Report, Rules};
use rsrun_server::{Greeted, Link, Listener, Server, coordinate, probe};
use rsrun_sys::random;
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;
use tokio::task::JoinSet;

use super::calling::{self, Candidates, Credentials};
use super::doorman::Doorman;
use super::mailbox::{Mailbox, Posting};
use super::pmi::Pmi;
use super::reporter::Reporter;
use super::{Agent, secret};
use crate::cli::RendezvousBackend;
use crate::node::Node;
use crate::process::limits;
use crate::topology::{Meeting, is_loopback};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A process manager carries only short values.
const MAX_ANNOUNCED_HOSTS: usize = 12;

pub struct Membership {
    pub link: Link,
    pub reporter: Reporter,
    /// This agent's store, which is the job's if it gets rank 0.
    pub server: Server,
    pub doorman: Arc<Doorman>,
    pub coordinates: bool,
    /// The first coordinator's host, if the user named it.
    pub named_host: Option<String>,
    /// Where that one is, unless it is here, and whether the job still has it.
    pub endpoint: Option<(String, u16)>,
    pub is_at_endpoint: bool,
    /// What the coordinator's node calls itself.
    pub coordinator_name: String,
    pub coordinator_address: Option<SocketAddr>,
    pub charter: Charter,
    pub credentials: Credentials,
    pub offer: Offer,
    pub rules: Rules,
    pub calls_to_seniors: JoinSet<()>,
    _posting: Option<Posting>,
    _pmi: Option<Pmi>,
}

/// Where a coordinator listens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Whereabouts {
    pub hosts: Vec<String>,
    pub port: u16,
    pub job: String,
}

enum Approach {
    Listen(Listener),
    Call(Candidates),
}

pub async fn join(agent: &mut Agent, host: &str, node: &Node, fault: Option<String>) -> Result<Membership> {
    let mut meeting = Arrangements {
        own_address: Some(LOOPBACK).filter(|_| agent.place.is_on_one_machine && agent.options.store_allow.is_empty()),
        secret: agent.head.as_ref().map(|head| head.secret.clone()),
        job: agent.place.job.clone(),
        posting: None,
        pmi: None,
    };
    if agent.place.first_local_rank == 0 {
        node.remarks.iter().for_each(|remark| agent.audience.say(&format!("rsrun: {remark}")));
    }
    let approach = meeting.approach(agent).await?;
    let (options, place) = (&agent.options, &agent.place);
    let insists = matches!(approach, Approach::Call(Candidates { is_certain: true, .. }));
    let hello = Hello { build: crate::BUILD.into(), job: meeting.job, host: host.into(), insists };
    let mut attachment = node.attachment.clone();
    if !place.is_on_one_machine {
        let listener = listen(None, &[0])?;
        (attachment.probe_port, attachment.token) = (listener.address().port(), random::word()?);
        probe::answer(listener, attachment.token);
    }
    let mut offer = Offer {
        host: host.into(),
        nodes: place.agents,
        node_rank: place.position,
        insists_on_node_rank: options.rdzv_backend == RendezvousBackend::Static,
        ranks: node.slots.len() as u32,
        role: options.role.clone(),
        machine: place.shares_machine.then(|| host.into()),
        attachment,
        fault,
        advertised: options.local_addr.clone().filter(|_| !place.is_on_one_machine),
        identity: random::word()?,
        addresses: node.addresses.iter().map(|address| address.ip).collect(),
        contact: None,
        past: None,
    };
    let named_host = match &place.meeting {
        Meeting::Alone { host, .. } => host.clone(),
        Meeting::Search { hosts, named: true, .. } => hosts.first().cloned(),
        _ => None,
    };
    let (rules, reporter) = (rules(agent), Reporter::default());
    let doorman = Doorman::new(options.store_allow.clone(), reporter.clone(), agent.audience.clone());
    let secret = secret::of(agent, host, meeting.secret.as_deref(), &reporter)?;
    let mut credentials = Credentials { hello, secret, silence_limit: rules.silence_limit };
    let (link, server, coordinator_name, coordinator_address) = match approach {
        Approach::Listen(listener) => {
            offer.fault = offer.fault.or(limits::too_few_for_agents(place.agents.min));
            let (server, Credentials { hello, secret, .. }) =
                (Server::new(listener, doorman.clone()), credentials.clone());
            (coordinate(rules.clone(), hello, offer.clone(), secret, server.take_agents()), server, host.into(), None)
        }
        Approach::Call(candidates) => {
            let Greeted { peer, secret, translation, connection } =
                calling::until_answered(agent, &credentials, candidates).await?;
            credentials.secret = secret.expect("we have been admitted");
            doorman.note_translation(translation);
            let (listener, address) = (listen(Some(connection.local_address.ip()), &[0])?, connection.peer_address);
            offer.contact = Some(listener.address());
            let link = connection.into_link();
            link.reports.send(Report::Join(Box::new(offer.clone())))?;
            (link, Server::new(listener, doorman.clone()), peer.host, Some(address))
        }
    };
    reporter.connect(&link);
    Ok(Membership {
        link,
        reporter,
        server,
        doorman,
        coordinates: coordinator_address.is_none(),
        endpoint: coordinator_address.map(|its| (named_host.clone().unwrap_or(its.ip().to_string()), its.port())),
        named_host,
        is_at_endpoint: true,
        coordinator_name,
        coordinator_address,
        charter: Charter::default(),
        credentials,
        offer,
        rules,
        calls_to_seniors: JoinSet::new(),
        _posting: meeting.posting,
        _pmi: meeting.pmi,
    })
}

fn rules(Agent { options, place, .. }: &Agent) -> Rules {
    Rules {
        nodes: place.agents,
        hosts: place.hosts.clone(),
        machines: place.machines,
        max_restarts: options.max_restarts,
        join_timeout: options.rdzv_conf.join_timeout,
        last_call: if place.awaits_no_others { Duration::ZERO } else { options.rdzv_conf.last_call },
        silence_limit: options.rdzv_conf.silence_limit,
        started_together: place.started_together,
        patience: options.patience(),
        diagnose: crate::diagnosis::diagnose,
        describe_absence: crate::verdict::absence,
    }
}

struct Arrangements {
    /// The only address to listen on, if not all.
    own_address: Option<IpAddr>,
    job: String,
    /// If one has been handed over.
    secret: Option<String>,
    posting: Option<Posting>,
    pmi: Option<Pmi>,
}

impl Arrangements {
    async fn approach(&mut self, agent: &mut Agent) -> Result<Approach> {
        match agent.place.meeting {
            Meeting::Alone { ref host, port } => {
                // A name that is not this machine's, such as a service's, may lead here by any address.
                if let Some(host) = host.as_ref().filter(|host| *host != "localhost" && self.own_address.is_some()) {
                    self.own_address = local_addresses_of(host).await.first().copied();
                }
                listen(self.own_address, &[port]).map(Approach::Listen)
            }
            Meeting::Search { ref hosts, ref ports, coordinates, named } => {
                self.own_address.take_if(|_| named);
                let mailbox = Mailbox::of(&self.job, &agent.vars)
                    .filter(|_| agent.place.job_is_unique && !named && !agent.place.is_on_one_machine);
                let listener = match coordinates {
                    Some(true) => Some(listen(self.own_address, ports)?),
                    None if is_loopback(&hosts[0]) || !local_addresses_of(&hosts[0]).await.is_empty() => {
                        match listen(None, ports) {
                            // Another agent that was started by hand on this machine has most likely come first.
                            Err(_) if !agent.place.started_together => None,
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
                        mailbox,
                    }));
                };
                self.posting =
                    mailbox.zip(self.whereabouts(&listener).ok()).and_then(|(mailbox, here)| mailbox.post(&here));
                Ok(Approach::Listen(listener))
            }
            Meeting::ThroughHead { port } => {
                let head = agent.head.as_mut().expect("this agent has a head");
                if agent.place.position != Some(0) {
                    return Ok(self.call(head.coordinator().await?));
                }
                let listener = listen(self.own_address, &[port])?;
                head.announce(self.whereabouts(&listener)?);
                Ok(Approach::Listen(listener))
            }
            Meeting::ThroughPmi { descriptor, port, is_first } => {
                self.job = random::id()?;
                let listener = is_first.then(|| listen(self.own_address, &[port])).transpose()?;
                let here = listener.as_ref().map(|listener| self.whereabouts(listener)).transpose()?;
                let secret = random::id()?;
                let sharing =
                    tokio::task::spawn_blocking(move || Pmi::share(descriptor, here.map(|here| (here, secret))));
                let (pmi, (whereabouts, secret)) =
                    sharing.await?.context("cannot learn from mpiexec where rank 0 is")?;
                (self.pmi, self.secret) = (Some(pmi), Some(secret));
                Ok(listener.map_or_else(|| self.call(whereabouts), Approach::Listen))
            }
        }
    }

    fn whereabouts(&self, listener: &Listener) -> Result<Whereabouts> {
        let mut addresses: Vec<IpAddr> = rsrun_sys::interfaces::addresses()?.iter().map(|address| address.ip).collect();
        // Loopback comes last, for agents on this machine if it has no other address.
        addresses.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
        let hosts = self
            .own_address
            .map_or(addresses, |only| vec![only])
            .iter()
            .take(MAX_ANNOUNCED_HOSTS)
            .map(IpAddr::to_string)
            .collect();
        Ok(Whereabouts { hosts, port: listener.address().port(), job: self.job.clone() })
    }

    fn call(&mut self, Whereabouts { hosts, port, job }: Whereabouts) -> Approach {
        self.job = job;
        Approach::Call(Candidates { hosts, ports: vec![port], at_once: true, is_certain: false, mailbox: None })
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
