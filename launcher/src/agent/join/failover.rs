//! Finds the job again after its coordinator was lost, or takes that one's place.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rsrun_proto::job::{JoinRequest, PriorState, Report, Search};
use rsrun_server::running_time::{self, since};
use rsrun_server::{Greeted, coordinate};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Membership;
use super::connect::{self, Credentials};

const CALL_TIMEOUT: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_millis(50);
const PAUSE_OF_A_COORDINATOR: Duration = Duration::from_secs(1);

type HostAndPort = (String, u16);

impl Membership {
    /// `likeliest` is where the job was, or has moved. Returns whether it was found in time.
    pub async fn rejoin(&mut self, likeliest: Option<SocketAddr>, last_contact: Instant) -> bool {
        self.senior_connections = JoinSet::new();
        let search =
            Search::new(self.offer.identity, &self.failover_state, &self.rules, likeliest, since(last_contact));
        let others = search.seniors.iter().map(|address| (address.ip().to_string(), address.port()));
        let seniors: Vec<HostAndPort> = self.endpoint.iter().cloned().chain(others).collect();
        let mut calls = JoinSet::new();
        for senior in &seniors {
            calls.spawn(call_until_admitted(senior.clone(), self.credentials.clone(), PAUSE));
        }
        let answer = running_time::timeout(search.limit, calls.join_next()).await;
        let prior_state =
            Some(PriorState { failover_state: self.failover_state.clone(), silence: since(last_contact) });
        let offer = JoinRequest { prior_state, ..self.offer.clone() };
        match answer {
            Some(Some(Ok(greeted))) => {
                let port = greeted.connection.peer_address.port();
                self.is_at_endpoint = self.endpoint.as_ref().is_some_and(|endpoint| endpoint.1 == port);
                self.coordinates = false;
                self.coordinator_name = greeted.peer.host;
                self.coordinator_address = Some(greeted.connection.peer_address);
                self.link = greeted.connection.into_link();
                let _ = self.link.reports.send(Report::Join(Box::new(offer)));
            }
            _ if search.takes_over => self.take_over(offer, seniors),
            _ => return false,
        }
        self.reporter.connect(&self.link);
        true
    }

    fn take_over(&mut self, offer: JoinRequest, seniors: Vec<HostAndPort>) {
        let Credentials { hello, secret, .. } = self.credentials.clone();
        self.coordinates = true;
        self.is_at_endpoint = false;
        self.coordinator_name = hello.host.clone();
        self.coordinator_address = None;
        self.link = coordinate(self.rules.clone(), hello, offer, secret, self.server.take_agents());
        for senior in seniors {
            let credentials = self.credentials.clone();
            let reporter = self.reporter.clone();
            self.senior_connections.spawn(async move {
                loop {
                    let greeted =
                        call_until_admitted(senior.clone(), credentials.clone(), PAUSE_OF_A_COORDINATOR).await;
                    reporter.send(Report::Senior(greeted.connection.peer_address));
                    drop(greeted);
                    sleep(PAUSE_OF_A_COORDINATOR).await;
                }
            });
        }
    }
}

async fn call_until_admitted((host, port): HostAndPort, credentials: Credentials, first_pause: Duration) -> Greeted {
    let mut pause = first_pause;
    loop {
        match timeout(CALL_TIMEOUT, connect::call(&host, port, &credentials)).await {
            Ok(Ok(greeted)) if greeted.secret.is_some() => return greeted,
            _ => sleep(pause).await,
        }
        pause = PAUSE_OF_A_COORDINATOR.min(pause * 3 / 2);
    }
}
