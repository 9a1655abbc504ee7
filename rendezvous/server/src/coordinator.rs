//! Runs the [`Coordinator`] beside one agent.

use std::collections::HashMap;
use std::time::{Instant, UNIX_EPOCH};

use rsrun_proto::job::{AgentId, ClockReading, Coordinator, HOST, Hello, JoinRequest, Loss, Order, Report, Rules};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use crate::running_time::{now, sleep_until};
use crate::{ControlConnection, CoordinatorLink, Secret, handshake};

enum ConnectionEvent {
    Reported(AgentId, Report),
    Disconnected(AgentId, Loss),
    Stranger(String),
}

/// Starts coordinating the agents that come out of `arrivals`, and returns the link of the agent in this process.
pub fn coordinate(
    rules: Rules,
    hello: Hello,
    own_offer: JoinRequest,
    secret: Secret,
    mut arrivals: UnboundedReceiver<TcpStream>,
) -> CoordinatorLink {
    let (reports, mut own_reports) = mpsc::unbounded_channel();
    let (own_orders, orders) = mpsc::unbounded_channel();
    let flushed = tokio::spawn(async move {
        let silence_limit = rules.silence_limit;
        let mut coordinator = Coordinator::new(rules, own_offer, now());
        let mut agents = HashMap::from([(HOST, own_orders)]);
        let (events, mut incoming) = mpsc::unbounded_channel();
        let mut connections = JoinSet::new();
        let mut newest = HOST;
        let started = Instant::now();
        let since_1970 = UNIX_EPOCH.elapsed().unwrap_or_default();
        let hear = |coordinator: &mut Coordinator, agents: &HashMap<_, UnboundedSender<_>>, agent, report| match report
        {
            Report::Clock(asked) => {
                let [started, time] = [since_1970, since_1970 + started.elapsed()].map(|time| time.as_nanos() as u64);
                agents
                    .get(&agent)
                    .inspect(|orders| _ = orders.send(Order::Clock(ClockReading { asked, started, time })));
            }
            report => coordinator.report(agent, report, now()),
        };
        loop {
            let notes = coordinator.take_events().into_iter().map(|event| (HOST, Order::Note(Box::new(event))));
            for (agent, order) in notes.chain(coordinator.take_orders()) {
                if let Some(orders) = agents.get(&agent) {
                    let _ = orders.send(order);
                }
            }
            if coordinator.has_ended() {
                break;
            }
            let deadline = coordinator.deadline();
            tokio::select! {
                report = own_reports.recv() => match report {
                    Some(report) => hear(&mut coordinator, &agents, HOST, report),
                    None => break,
                },
                Some(event) = incoming.recv() => match event {
                    ConnectionEvent::Reported(agent, report) => hear(&mut coordinator, &agents, agent, report),
                    ConnectionEvent::Stranger(conflict) => coordinator.stranger(conflict, now()),
                    ConnectionEvent::Disconnected(agent, loss) => {
                        agents.remove(&agent);
                        coordinator.disconnected(agent, loss, now());
                    }
                },
                Some(stream) = arrivals.recv() => {
                    newest += 1;
                    let (orders, outgoing) = mpsc::unbounded_channel();
                    agents.insert(newest, orders);
                    let agent = newest;
                    let hello = hello.clone();
                    let mut secret = secret.clone();
                    let events = events.clone();
                    secret.job_has_formed |= coordinator.has_formed();
                    connections.spawn(async move {
                        let loss = match handshake::answer(stream, &hello, &secret, silence_limit).await {
                            Ok(Some(caller)) => attend(agent, caller, &hello, &events, outgoing).await,
                            _ => None,
                        };
                        events.send(ConnectionEvent::Disconnected(agent, loss.unwrap_or(Loss::Closed)))
                    });
                }
                Some(_) = connections.join_next() => {}
                () = sleep_until(deadline) => coordinator.advance(now()),
            }
        }
        drop((agents, arrivals));
        connections.join_all().await;
    });
    CoordinatorLink { reports, orders, loss: Default::default(), flushed }
}

/// Carries one agent's messages until either side is done.
async fn attend(
    agent: AgentId,
    (peer, connection): (Hello, ControlConnection),
    own: &Hello,
    events: &UnboundedSender<ConnectionEvent>,
    orders: UnboundedReceiver<Order>,
) -> Option<Loss> {
    // The agent makes the same comparison, and reports a mismatch to its user.
    if let Some(conflict) = peer.conflict_with(own) {
        if peer.insists || peer.job == own.job {
            let _ = events.send(ConnectionEvent::Stranger(conflict));
        }
        return None;
    }
    let seen_from = connection.peer_address.ip();
    let deliver = |mut report| {
        // Behind address translation, its ranks will seem to come from there too.
        if let Report::Join(offer) = &mut report {
            offer.addresses.push(seen_from);
        }
        let _ = events.send(ConnectionEvent::Reported(agent, report));
    };
    connection.carry(orders, deliver).await
}
