//! Serves one store to many connections.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use rsrun_proto::job::StoreSnapshot;
use rsrun_proto::store::{ClientId, Decoder, Replies, Store, Violation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::gate::Gatekeeper;
use crate::running_time;

#[derive(Clone, Default)]
pub struct SharedStore(Arc<Mutex<StoreState>>);

#[derive(Default)]
struct StoreState {
    store: Store,
    /// By descriptor.
    clients: Vec<Option<Client>>,
    closed: bool,
}

struct Client {
    waker: Waker,
    address: SocketAddr,
    blocked_at: Instant,
}

struct ClientSession {
    client: ClientId,
    stream: TcpStream,
    decoder: Decoder,
    replies: Replies,
}

/// Why a session ends.
enum SessionEnd {
    Closed,
    Violated(Violation),
}

impl StoreState {
    fn client(&mut self, id: ClientId) -> &mut Client {
        self.clients[id].as_mut().expect("the store knows only connected clients")
    }

    fn group_waits(&self) -> impl Iterator<Item = (&Client, Option<Duration>)> {
        let waited =
            |id, client: &Client| self.store.awaits_a_group(id).then(|| running_time::since(client.blocked_at));
        let clients = self.clients.iter().enumerate().filter_map(|(id, client)| Some((id, client.as_ref()?)));
        clients.map(move |(id, client)| (client, waited(id, client)))
    }

    /// Serves the requests that have arrived, until their replies need sending.
    fn serve(&mut self, ClientSession { client, decoder, replies, .. }: &mut ClientSession) -> Result<(), SessionEnd> {
        if self.closed {
            return Err(SessionEnd::Closed);
        }
        self.store.collect_release(*client, replies);
        while !replies.is_full()
            && let Some(request) = decoder.next_request().map_err(SessionEnd::Violated)?
        {
            self.store.serve(*client, request, replies).map_err(SessionEnd::Violated)?;
            for released in self.store.newly_released() {
                if let Some(released) = &self.clients[released] {
                    released.waker.wake_by_ref();
                }
            }
            if self.store.is_blocked(*client) {
                self.client(*client).blocked_at = running_time::now();
            }
        }
        Ok(())
    }
}

impl SharedStore {
    pub(crate) fn close(&self) {
        let mut state = self.0.lock().unwrap();
        state.closed = true;
        state.clients.iter().flatten().for_each(|client| client.waker.wake_by_ref());
    }

    /// How long the first client has been waiting for other ranks to set up a process group.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.0.lock().unwrap().group_waits().filter_map(|(_, waited)| waited).max()
    }

    pub fn node_snapshot(&self) -> StoreSnapshot {
        let state = self.0.lock().unwrap();
        let clients = state.group_waits().map(|(client, waited)| (client.address, waited));
        StoreSnapshot { clients: clients.collect(), published: state.store.published_addresses() }
    }

    /// This must stay in one task, which the store wakes when the client's wait has ended.
    pub(crate) async fn serve(&self, stream: TcpStream, address: SocketAddr, gatekeeper: &Gatekeeper) {
        let client = stream.as_raw_fd() as ClientId;
        let waker = poll_fn(|task| Poll::Ready(task.waker().clone())).await;
        {
            let clients = &mut self.0.lock().unwrap().clients;
            clients.resize_with(clients.len().max(client + 1), || None);
            clients[client] = Some(Client { waker, address, blocked_at: running_time::now() });
        }
        let mut session = ClientSession { client, stream, decoder: Decoder::default(), replies: Replies::default() };
        let end = loop {
            let outcome = poll_fn(|task| self.poll_replies(&mut session, task)).await;
            session.send_replies().await;
            if let Err(end) = outcome {
                break end;
            }
        };
        if let SessionEnd::Violated(violation) = end {
            // The protocol has no error reply, so the client sees only that its connection has closed.
            gatekeeper.complain(format!("rsrun: the store has closed the connection from {address}: {violation}"));
            let _ = session.stream.write_all(violation.farewell()).await;
        }
        let mut state = self.0.lock().unwrap();
        state.store.disconnect(client);
        state.clients[client] = None;
    }

    /// Reads and serves until the client is owed something.
    fn poll_replies(&self, session: &mut ClientSession, task: &mut Context) -> Poll<Result<(), SessionEnd>> {
        let mut state = self.0.lock().unwrap();
        loop {
            state.serve(session)?;
            if !session.replies.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let read = pin!(session.stream.read_buf(session.decoder.input())).poll(task);
            if !matches!(ready!(read), Ok(1..)) {
                return Poll::Ready(Err(SessionEnd::Closed));
            }
        }
    }
}

impl ClientSession {
    /// Nothing is read while a write is blocked, which bounds what a client that never reads can queue.
    async fn send_replies(&mut self) {
        while !self.replies.is_empty() {
            if self.stream.write_all(&self.replies.take_batch()).await.is_err() {
                // The client has gone, but the writes that it sent before still count.
                self.replies = Replies::default();
            }
        }
    }
}
