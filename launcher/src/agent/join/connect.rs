//! Calls the places where the coordinator may be, until it answers.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rsrun_proto::job::Hello;
use rsrun_server::probe::describe;
use rsrun_server::running_time::{now, since, sleep_until};
use rsrun_server::{Greeted, Secret, greet};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::address_file::AddressFile;
use super::secret;
use crate::agent::Agent;
use crate::report::verdict;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How much later each less likely host or port is first tried.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_HOSTS: usize = 16;

#[derive(Clone)]
pub struct Credentials {
    pub hello: Hello,
    pub secret: Secret,
    pub silence_limit: Duration,
}

pub struct Candidates {
    pub hosts: Vec<String>,
    pub ports: Vec<u16>,
    /// The hosts are the addresses of one machine, and equally likely.
    pub at_once: bool,
    /// If another job answers, it has taken our place. Otherwise we have only called the wrong one.
    pub is_certain: bool,
    pub address_file: Option<AddressFile>,
}

pub async fn until_answered(agent: &Agent, credentials: &Credentials, candidates: Candidates) -> Result<Greeted> {
    let settings = &agent.options.rdzv_conf;
    let hello = &credentials.hello;
    let (outcomes, mut heard) = mpsc::unbounded_channel();
    let mut callers = JoinSet::new();
    let mut places = 0;
    let mut keep_calling = |host: &str, port: u16, delay: Duration| {
        let host = host.to_string();
        let credentials = credentials.clone();
        let outcomes = outcomes.clone();
        let place = places;
        places += 1;
        callers.spawn(async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let mut pause = FIRST_PAUSE;
            while outcomes.send((place, host_and_port(&host, port), call(&host, port, &credentials).await)).is_ok() {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 3 / 2);
            }
        });
    };
    for (host_index, host) in (0..).zip(candidates.hosts.iter().take(MAX_HOSTS)) {
        for (port_index, &port) in (0..).zip(&candidates.ports) {
            keep_calling(
                host,
                port,
                if candidates.at_once { Duration::ZERO } else { STAGGER * (host_index + port_index) },
            );
        }
    }

    let start = now();
    let mut next_notice = agent.options.wait_limits().first_notice;
    let mut findings = BTreeMap::new();
    let mut posted = None;
    let mut next_look = start + STAGGER / 2;
    loop {
        tokio::select! {
            Some((index, place, outcome)) = heard.recv() => match outcome {
                Ok(greeted) if candidates.is_certain || greeted.peer.job == hello.job => {
                    hello.conflict_with(&greeted.peer).map_or(Ok(()), |conflict| Err(anyhow!(conflict)))?;
                    ensure!(greeted.secret.is_some(), secret::refusal(agent, &hello.host, &greeted.peer.host));
                    return Ok(greeted);
                }
                Ok(_) => drop(findings.insert(index, format!("{place} belongs to another job"))),
                Err(finding) => drop(findings.insert(index, format!("{place} {finding}"))),
            },
            () = sleep_until(Some(next_look)), if candidates.address_file.is_some() => {
                next_look = now() + (since(start) / 4).min(4 * LONGEST_PAUSE);
                let found = candidates.address_file.as_ref().and_then(AddressFile::look);
                if let Some(found) = found.filter(|found| Some(found) != posted.as_ref()) {
                    found.hosts.iter().for_each(|host| keep_calling(host, found.port, Duration::ZERO));
                    posted = Some(found);
                }
            }
            () = sleep_until(Some(start + next_notice.min(settings.join_timeout))) => {
                let seen: Vec<&str> = findings.values().take(3).map(String::as_str).collect();
                let waited = verdict::duration(since(start));
                let mut state = format!("after {waited}, {} cannot reach the coordinator: {}", hello.host, seen.join("; "));
                if candidates.address_file.is_some() && posted.is_none() {
                    state += "\nhint: if that node is not just slow, give its name as --master-addr; \
                              without that, its address must pass through a shared home directory";
                }
                ensure!(since(start) < settings.join_timeout, "giving up: {state}");
                // One voice for each machine is enough.
                if agent.placement.first_local_rank == 0 {
                    agent.sink.say(&format!("rsrun: {state}"));
                }
                next_notice *= 3;
            }
        }
    }
}

/// The error says what was observed.
pub async fn call(
    host: &str,
    port: u16,
    Credentials { hello, secret, silence_limit }: &Credentials,
) -> Result<Greeted, String> {
    let mut finding = "is not a known name".to_string();
    for address in lookup_host((host, port)).await.into_iter().flatten() {
        finding = match timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
            .await
            .unwrap_or(Err(ErrorKind::TimedOut.into()))
        {
            // Calling a free port of one's own machine can connect the socket to itself.
            Ok(stream) if stream.local_addr().is_ok_and(|own| own == address) => {
                describe(&ErrorKind::ConnectionRefused.into())
            }
            Ok(stream) => match greet(stream, hello, secret, *silence_limit).await {
                Ok(greeted) => return Ok(greeted),
                Err(_) => "is held by something that is not an rsrun coordinator".into(),
            },
            Err(error) => describe(&error),
        };
    }
    Err(finding)
}

pub fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
