//! Serves one store to many connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rsrun_proto::job::StoreSighting;
use rsrun_proto::store::{ClientId, Decoder, Replies, Store, Violation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub struct SharedStore(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    store: Store,
    clients: HashMap<ClientId, Client>,
    clients_seen: ClientId,
    closed: bool,
}

struct Client {
    waker: Arc<Notify>,
    address: SocketAddr,
    last_served: Instant,
}

impl State {
    fn group_waits(&self) -> impl Iterator<Item = (&Client, Option<Duration>)> {
        let waited = |id, client: &Client| self.store.awaits_a_group(id).then(|| client.last_served.elapsed());
        self.clients.iter().map(move |(&id, client)| (client, waited(id, client)))
    }

    /// Serves the requests that have arrived, until their replies need sending.
    fn serve(&mut self, client: ClientId, decoder: &mut Decoder, replies: &mut Replies) -> Result<(), Violation> {
        self.store.collect_release(client, replies);
        while !replies.is_full()
            && let Some(request) = decoder.next_request()?
        {
            self.store.serve(client, request, replies)?;
            self.store.newly_released().for_each(|released| self.clients[&released].waker.notify_one());
        }
        self.clients.entry(client).and_modify(|client| client.last_served = Instant::now());
        Ok(())
    }
}

impl SharedStore {
    pub(crate) fn close(&self) {
        let mut state = self.0.lock().unwrap();
        state.closed = true;
        state.clients.values().for_each(|client| client.waker.notify_one());
    }

    /// How long the first client has been waiting for other ranks to set up a process group.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.0.lock().unwrap().group_waits().filter_map(|(_, waited)| waited).max()
    }

    pub fn sighting(&self) -> StoreSighting {
        let state = self.0.lock().unwrap();
        let clients = state.group_waits().map(|(client, waited)| (client.address, waited));
        StoreSighting { clients: clients.collect(), published: state.store.published_addresses() }
    }

    pub(crate) async fn serve(&self, mut stream: TcpStream, address: SocketAddr) {
        let waker = Arc::new(Notify::new());
        let client = {
            let mut state = self.0.lock().unwrap();
            state.clients_seen += 1;
            let client = state.clients_seen;
            state.clients.insert(client, Client { waker: waker.clone(), address, last_served: Instant::now() });
            client
        };
        self.converse(client, &mut stream, &waker).await;
        let mut state = self.0.lock().unwrap();
        state.store.disconnect(client);
        state.clients.remove(&client);
    }

    async fn converse(&self, client: ClientId, stream: &mut TcpStream, waker: &Notify) {
        let (mut decoder, mut replies) = (Decoder::default(), Replies::default());
        loop {
            let outcome = {
                let mut state = self.0.lock().unwrap();
                if state.closed {
                    return;
                }
                state.serve(client, &mut decoder, &mut replies)
            };
            let more_to_serve = replies.is_full();
            // Nothing is read while a write is blocked, which bounds what a client that never reads can queue.
            while let batch = replies.take_batch()
                && !batch.is_empty()
            {
                if stream.write_all(&batch).await.is_err() {
                    // The client has gone, but the writes that it sent before still count.
                    replies = Replies::default();
                }
            }
            if let Err(violation) = outcome {
                let _ = stream.write_all(violation.farewell()).await;
                return;
            }
            if !more_to_serve {
                tokio::select! {
                    biased;
                    () = waker.notified() => {}
                    read = stream.read_buf(decoder.input()) => if !matches!(read, Ok(1..)) { return },
                }
            }
        }
    }
}
