//! Becomes the coordinator, or finds it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, bail};
use rsrun_proto::job::{Hello, Offer, Report, Rules};
use rsrun_server::{Link, Listener, Server, coordinate, probe};
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;

use super::Agent;
use super::calling::{self, Candidates};
use super::mailbox::{Mailbox, Posting};
use super::pmi::Pmi;
use crate::launch::random_id;
use crate::node::Node;
use crate::topology::{Meeting, is_loopback};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A process manager carries only short values.
const MAX_ANNOUNCED_HOSTS: usize = 12;

pub struct Membership {
    pub link: Link,
    /// This agent's store, which is the job's if it gets rank 0.
    pub server: Server,
    pub coordinates: bool,
    /// The coordinator's host, if the user named it.
    pub named_host: Option<String>,
    /// What that node calls itself.
    pub coordinator_name: String,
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
        own_address: agent.place.is_on_one_machine.then_some(LOOPBACK),
        job: agent.place.job.clone(),
        posting: None,
        pmi: None,
    };
    let approach = meeting.approach(agent).await?;
    let (options, place) = (&agent.options, &agent.place);
    let insists = matches!(approach, Approach::Call(Candidates { is_certain: true, .. }));
    let hello = Hello { build: crate::BUILD.into(), job: meeting.job, host: host.into(), insists };
    let mut attachment = node.attachment.clone();
    if !place.is_on_one_machine {
        let listener = listen(None, &[0])?;
        (attachment.probe_port, attachment.token) = (listener.address().port(), getrandom::u64()?);
        probe::answer(listener, attachment.token);
    }
    let offer = |store: &Listener| Offer {
        host: host.into(),
        nodes: place.agents,
        node_rank: place.position,
        ranks: node.slots.len() as u32,
        role: options.role.clone(),
        machine: place.shares_machine.then(|| host.into()),
        attachment,
        fault,
        advertised: options.local_addr.clone().filter(|_| !place.is_on_one_machine),
        store_port: store.address().port(),
    };
    let coordinates = matches!(approach, Approach::Listen(_));
    let (link, server, coordinator_name) = match approach {
        Approach::Listen(listener) => {
            let rules = Rules {
                nodes: place.agents,
                hosts: place.hosts.clone(),
                machines: place.machines,
                max_restarts: options.max_restarts,
                join_timeout: options.rdzv_conf.join_timeout,
                last_call: options.rdzv_conf.last_call,
                started_together: place.started_together,
                patience: options.patience(),
                diagnose: crate::diagnosis::diagnose,
            };
            let offer = offer(&listener);
            let (server, arrivals) = listener.serve();
            (coordinate(rules, hello, offer, options.rdzv_conf.silence_limit, arrivals), server, host.into())
        }
        Approach::Call(candidates) => {
            let greeted = calling::until_answered(agent, &hello, candidates).await?;
            let (listener, name) = (listen(meeting.own_address, &[0])?, greeted.peer.host.clone());
            let link = greeted.into_link();
            link.reports.send(Report::Join(Box::new(offer(&listener))))?;
            (link, listener.serve().0, name)
        }
    };
    let named_host = match &place.meeting {
        Meeting::Alone { host, .. } => host.clone(),
        Meeting::Search { hosts, named: true, .. } => hosts.first().cloned(),
        _ => None,
    };
    Ok(Membership {
        link,
        server,
        coordinates,
        named_host,
        coordinator_name,
        _posting: meeting.posting,
        _pmi: meeting.pmi,
    })
}

struct Arrangements {
    /// The only address to listen on, if not all.
    own_address: Option<IpAddr>,
    job: String,
    posting: Option<Posting>,
    pmi: Option<Pmi>,
}

impl Arrangements {
    async fn approach(&mut self, agent: &mut Agent) -> Result<Approach> {
        let is_first = agent.place.position == Some(0);
        match agent.place.meeting {
            Meeting::Alone { ref host, port } => {
                // A name that is not this machine's, such as a service's, may lead here by any address.
                if let Some(host) = host.as_ref().filter(|host| *host != "localhost") {
                    self.own_address = local_address_of(host).await;
                }
                listen(self.own_address, &[port]).map(Approach::Listen)
            }
            Meeting::Search { ref hosts, ref ports, coordinates, named } => {
                self.own_address.take_if(|_| named);
                let mailbox = Mailbox::of(&self.job, &agent.vars)
                    .filter(|_| agent.place.job_is_unique && !named && !agent.place.is_on_one_machine);
                let listener = match coordinates {
                    Some(true) => Some(listen(self.own_address, ports)?),
                    None if is_loopback(&hosts[0]) || local_address_of(&hosts[0]).await.is_some() => {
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
                if !is_first {
                    return Ok(self.call(head.coordinator().await?));
                }
                let listener = listen(self.own_address, &[port])?;
                head.announce(self.whereabouts(&listener)?);
                Ok(Approach::Listen(listener))
            }
            Meeting::ThroughPmi { descriptor, port } => {
                self.job = random_id()?;
                let listener = is_first.then(|| listen(self.own_address, &[port])).transpose()?;
                let here = listener.as_ref().map(|listener| self.whereabouts(listener)).transpose()?;
                let sharing = tokio::task::spawn_blocking(move || Pmi::share(descriptor, here));
                let (pmi, whereabouts) = sharing.await?.context("cannot learn from mpiexec where rank 0 is")?;
                self.pmi = Some(pmi);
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
fn listen(address: Option<IpAddr>, ports: &[u16]) -> Result<Listener> {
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

/// An address of `host` that belongs to this machine.
async fn local_address_of(host: &str) -> Option<IpAddr> {
    lookup_host((host, 0)).await.ok()?.find(|address| UdpSocket::bind(address).is_ok()).map(|address| address.ip())
}
