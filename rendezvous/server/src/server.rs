//! Hands each connection to the store or to the coordinator.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use rsrun_proto::job::StoreCaller;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::control::canonical;
use crate::gate::{Gate, Gatekeeper};
use crate::{Listener, SharedStore, listener};

/// Control messages are JSON objects, and this is no operation of the store.
const CONTROL_FIRST_BYTE: u8 = b'{';

pub struct Server {
    state: Arc<Mutex<ServerState>>,
    gatekeeper: Arc<Gatekeeper>,
    port: u16,
    only_on: BTreeSet<IpAddr>,
    listeners: JoinSet<()>,
    /// On a port of its own, for one attempt's store.
    attempt_listener: JoinSet<()>,
}

#[derive(Default)]
struct ServerState {
    store: SharedStore,
    agents: Option<mpsc::UnboundedSender<TcpStream>>,
    agents_came_to: BTreeSet<IpAddr>,
}

impl Server {
    /// Serves in the background until it is dropped.
    pub fn new(listener: Listener, gate: Arc<dyn Gate>) -> Server {
        let port = listener.address().port();
        let listeners = JoinSet::new();
        let attempt_listener = JoinSet::new();
        let gatekeeper = Arc::new(Gatekeeper::new(gate));
        let mut server =
            Server { state: Arc::default(), gatekeeper, port, only_on: BTreeSet::new(), listeners, attempt_listener };
        server.listeners.spawn(server.accept_from(listener));
        server
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Agents are turned away while nobody holds the receiver.
    pub fn take_agents(&self) -> mpsc::UnboundedReceiver<TcpStream> {
        let (agents, arrivals) = mpsc::unbounded_channel();
        self.state.lock().unwrap().agents = Some(agents);
        arrivals
    }

    /// The addresses of this machine that agents have called.
    pub fn agents_came_to(&self) -> BTreeSet<IpAddr> {
        self.state.lock().unwrap().agents_came_to.clone()
    }

    /// Keeps the port.
    pub async fn listen_only_on(&mut self, addresses: &BTreeSet<IpAddr>) -> io::Result<()> {
        if std::mem::replace(&mut self.only_on, addresses.clone()) == *addresses {
            return Ok(());
        }
        self.listeners.shutdown().await;
        for &ip in addresses {
            self.listeners.spawn(self.accept_from(Listener::bind((ip, self.port).into())?));
        }
        Ok(())
    }

    /// Replaces the listener that was last given here.
    pub fn listen_also(&mut self, listener: Listener) {
        self.attempt_listener = JoinSet::new();
        self.attempt_listener.spawn(self.accept_from(listener));
    }

    pub fn store(&self) -> SharedStore {
        self.state.lock().unwrap().store.clone()
    }

    /// Forgets every key and drops the store's clients.
    pub fn empty_store(&self) {
        std::mem::take(&mut self.state.lock().unwrap().store).close();
    }

    fn accept_from(&self, listener: Listener) -> impl Future<Output = ()> + use<> {
        let state = self.state.clone();
        let gatekeeper = self.gatekeeper.clone();
        listener.expect_callers_to_speak_first();
        let accepting = listener::accept_all(listener, move |stream, from| {
            let is_crowded = gatekeeper.has_callers_waiting();
            tokio::spawn(route((stream, from), state.clone(), gatekeeper.clone()));
            is_crowded
        });
        let gatekeeper = self.gatekeeper.clone();
        async move {
            if let Err(error) = accepting.await {
                gatekeeper.complain(format!("rsrun: the store has stopped listening: {error}"));
            }
        }
    }
}

async fn route(
    (stream, from): (TcpStream, SocketAddr),
    state: Arc<Mutex<ServerState>>,
    gatekeeper: Arc<Gatekeeper>,
) -> io::Result<()> {
    let store = state.lock().unwrap().store.clone();
    let mut first = [0];
    let from = canonical(from);
    if stream.peek(&mut first).await? == 0 {
        return Ok(());
    }
    if first[0] == CONTROL_FIRST_BYTE {
        let mut state = state.lock().unwrap();
        state.agents_came_to.insert(stream.local_addr()?.ip().to_canonical());
        if let Some(agents) = &state.agents {
            let _ = agents.send(stream);
        }
        return Ok(());
    }
    // One that has been reset meanwhile may have been admitted just because its socket was gone.
    if gatekeeper.admits(StoreCaller { from, to: canonical(stream.local_addr()?) }).await && stream.peer_addr().is_ok()
    {
        store.serve(stream, from, &gatekeeper).await;
    }
    Ok(())
}
