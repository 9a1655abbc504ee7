//! Runs the [`Coordinator`] beside one agent.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rsrun_proto::job::{AgentId, Coordinator, HOST, Hello, Offer, Order, Report, Rules};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use crate::control::{Link, MAX_MESSAGE_BYTES, greet, receive, send_all};

enum Event {
    Reported(AgentId, Report),
    Disconnected(AgentId),
    Stranger(String),
}

/// Starts coordinating the agents that come out of `arrivals`, and returns the link of the agent in this process.
pub fn coordinate(
    rules: Rules,
    hello: Hello,
    own_offer: Offer,
    silence_limit: Duration,
    mut arrivals: UnboundedReceiver<TcpStream>,
) -> Link {
    let (reports, mut own_reports) = mpsc::unbounded_channel();
    let (own_orders, orders) = mpsc::unbounded_channel();
    let flushed = tokio::spawn(async move {
        let mut coordinator = Coordinator::new(rules, own_offer, Instant::now());
        let mut agents = HashMap::from([(HOST, own_orders)]);
        let (events, mut incoming) = mpsc::unbounded_channel();
        let (mut connections, mut newest) = (JoinSet::new(), HOST);
        loop {
            for (agent, order) in coordinator.take_orders() {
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
                    Some(report) => coordinator.report(HOST, report, Instant::now()),
                    None => break,
                },
                Some(event) = incoming.recv() => match event {
                    Event::Reported(agent, report) => coordinator.report(agent, report, Instant::now()),
                    Event::Stranger(conflict) => coordinator.stranger(conflict, Instant::now()),
                    Event::Disconnected(agent) => {
                        agents.remove(&agent);
                        coordinator.disconnected(agent, Instant::now());
                    }
                },
                Some(stream) = arrivals.recv() => {
                    newest += 1;
                    let (orders, outgoing) = mpsc::unbounded_channel();
                    agents.insert(newest, orders);
                    connections.spawn(attend(newest, stream, hello.clone(), silence_limit, events.clone(), outgoing));
                }
                Some(_) = connections.join_next() => {}
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    coordinator.advance(Instant::now());
                }
            }
        }
        drop(agents);
        connections.join_all().await;
    });
    Link { reports, orders, flushed }
}

/// Carries one agent's messages until either side is done.
async fn attend(
    agent: AgentId,
    stream: TcpStream,
    own: Hello,
    silence_limit: Duration,
    events: UnboundedSender<Event>,
    orders: UnboundedReceiver<Order>,
) {
    if let Ok(mut greeted) = greet(stream, &own, silence_limit).await {
        // The agent makes the same comparison, and reports a mismatch to its user.
        match greeted.peer.conflict_with(&own) {
            Some(conflict) if greeted.peer.insists || greeted.peer.job == own.job => {
                let _ = events.send(Event::Stranger(conflict));
            }
            Some(_) => {}
            None => {
                let listen = async {
                    while let Ok(report) = receive(&mut greeted.reader, MAX_MESSAGE_BYTES).await {
                        let _ = events.send(Event::Reported(agent, report));
                    }
                };
                tokio::select! {
                    () = listen => {}
                    () = send_all(greeted.writer, orders) => {}
                }
            }
        }
    }
    let _ = events.send(Event::Disconnected(agent));
}
