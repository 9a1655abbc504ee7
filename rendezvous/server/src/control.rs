//! The connection between an agent and the coordinator: one JSON message per line.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rsrun_proto::job::{Hello, Order, Report};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

const MAX_GREETING_BYTES: u64 = 64 << 10;
/// The status of 100,000 ranks fits.
pub(crate) const MAX_MESSAGE_BYTES: u64 = 128 << 20;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

/// An agent's side of the connection. `orders` closes when the coordinator is lost.
pub struct Link {
    pub reports: mpsc::UnboundedSender<Report>,
    pub orders: mpsc::UnboundedReceiver<Order>,
    /// Ends once `reports` has been dropped and all that this process owes other nodes is sent.
    pub flushed: JoinHandle<()>,
}

/// A connection whose two ends have introduced themselves.
pub struct Greeted {
    pub peer: Hello,
    pub local_address: SocketAddr,
    pub peer_address: SocketAddr,
    pub(crate) reader: BufReader<OwnedReadHalf>,
    pub(crate) writer: OwnedWriteHalf,
}

/// Exchanges [`Hello`]s. The connection fails later if the peer's machine is silent for `silence_limit`.
pub async fn greet(stream: TcpStream, own: &Hello, silence_limit: Duration) -> io::Result<Greeted> {
    // The kernel sends and answers these heartbeats, so a process that is starved of CPU is not taken for dead.
    let socket = SockRef::from(&stream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL))?;
    socket.set_tcp_user_timeout(Some(silence_limit))?;
    stream.set_nodelay(true)?;
    let (local_address, peer_address) = (stream.local_addr()?, stream.peer_addr()?);
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    send(&mut writer, own).await?;
    let peer = tokio::time::timeout(GREETING_TIMEOUT, receive(&mut reader, MAX_GREETING_BYTES)).await??;
    Ok(Greeted { peer, local_address, peer_address, reader, writer })
}

impl Greeted {
    pub fn into_link(mut self) -> Link {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let (incoming, orders) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok(order) = receive(&mut self.reader, MAX_MESSAGE_BYTES).await
                && incoming.send(order).is_ok()
            {}
        });
        Link { reports, orders, flushed: tokio::spawn(send_all(self.writer, outgoing)) }
    }
}

async fn send(writer: &mut OwnedWriteHalf, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    writer.write_all(&line).await
}

pub(crate) async fn send_all<T: Serialize>(mut writer: OwnedWriteHalf, mut messages: mpsc::UnboundedReceiver<T>) {
    while let Some(message) = messages.recv().await
        && send(&mut writer, &message).await.is_ok()
    {}
}

pub(crate) async fn receive<T: DeserializeOwned>(reader: &mut BufReader<OwnedReadHalf>, limit: u64) -> io::Result<T> {
    let mut line = Vec::new();
    reader.take(limit).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}
