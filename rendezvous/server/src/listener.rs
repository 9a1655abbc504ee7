//! Accepts connections and hands each to the store or to the coordinator.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::store::SharedStore;

/// Control messages are JSON objects, and this is no operation of the store.
const CONTROL_FIRST_BYTE: u8 = b'{';
/// How long to pause when `accept` fails, which it keeps doing while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Listener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        // The kernel lowers this to what it allows.
        socket.listen(i32::MAX)?;
        TcpListener::from_std(socket.into()).map(Listener)
    }

    /// Listens on every address, IPv6 included if the machine has it.
    pub fn bind_everywhere(port: u16) -> io::Result<Listener> {
        match Listener::bind((Ipv6Addr::UNSPECIFIED, port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                Listener::bind((Ipv4Addr::UNSPECIFIED, port).into())
            }
            outcome => outcome,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a listening socket has an address")
    }

    pub(crate) async fn accept(&self) -> TcpStream {
        loop {
            match self.0.accept().await {
                Ok((stream, _)) => return stream,
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// Serves the store in the background. Agents' connections come out of the receiver; drop it to refuse them.
    pub fn serve(self) -> (Server, mpsc::UnboundedReceiver<TcpStream>) {
        let server = Server { store: Arc::default() };
        let (agents, arrivals) = mpsc::unbounded_channel();
        let current = server.store.clone();
        tokio::spawn(async move {
            loop {
                let stream = self.accept().await;
                tokio::spawn(route(stream, current.lock().unwrap().clone(), agents.clone()));
            }
        });
        (server, arrivals)
    }
}

async fn route(stream: TcpStream, store: SharedStore, agents: mpsc::UnboundedSender<TcpStream>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first[0] == CONTROL_FIRST_BYTE {
        let _ = agents.send(stream);
    } else {
        store.serve(stream).await;
    }
    Ok(())
}

pub struct Server {
    store: Arc<Mutex<SharedStore>>,
}

impl Server {
    pub fn store(&self) -> SharedStore {
        self.store.lock().unwrap().clone()
    }

    /// Forgets every key and drops the store's clients.
    pub fn empty_store(&self) {
        std::mem::take(&mut *self.store.lock().unwrap()).close();
    }
}
