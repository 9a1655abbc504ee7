//! The connection between an agent and the coordinator: one JSON message per line.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rsrun_proto::job::{Loss, Order, Report};
use rsrun_sys::sockets::{retransmit_every_second, silence};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// The status of 100,000 ranks fits.
const MAX_MESSAGE_BYTES: u64 = 128 << 20;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A connection that has been silent for this long has missed a probe.
const OUTAGE: Duration = Duration::from_millis(1500);
const OUTAGE_POLL: Duration = Duration::from_millis(50);
const SHORTEST_SILENCE_LIMIT: Duration = Duration::from_secs(3);
const MESSAGES_PER_WRITE: usize = 256;

/// The silence that an outage of this length can cause. It begins up to one probe after the last, and ends up to one
/// before the next, and the kernel's timers may be late by a share of their length.
pub fn silence_limit(outage: Duration) -> Duration {
    outage + 2 * PROBE_INTERVAL + outage / 12
}

/// An agent's side of the connection. `orders` closes when the coordinator is lost, and `loss` then says how.
pub struct CoordinatorLink {
    pub reports: mpsc::UnboundedSender<Report>,
    pub orders: UnboundedReceiver<Order>,
    pub loss: Arc<OnceLock<Loss>>,
    /// Ends once `reports` has been dropped and all that this process owes other nodes is sent.
    pub flushed: JoinHandle<()>,
}

pub struct ControlConnection {
    pub local_address: SocketAddr,
    pub peer_address: SocketAddr,
    reader: MessageReader,
    writer: OwnedWriteHalf,
}

struct MessageReader {
    stream: BufReader<OwnedReadHalf>,
    silence_limit: Duration,
}

impl ControlConnection {
    pub(crate) fn new(stream: TcpStream, silence_limit: Duration) -> io::Result<ControlConnection> {
        // The kernel sends and answers these heartbeats, so a process that is starved of CPU is not taken for dead.
        let socket = SockRef::from(&stream);
        let silence_limit = silence_limit.max(SHORTEST_SILENCE_LIMIT);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL))?;
        socket.set_tcp_user_timeout(Some(silence_limit))?;
        retransmit_every_second(&stream);
        stream.set_nodelay(true)?;
        let local_address = canonical(stream.local_addr()?);
        let peer_address = canonical(stream.peer_addr()?);
        let (reader, writer) = stream.into_split();
        let reader = MessageReader { stream: BufReader::new(reader), silence_limit };
        Ok(ControlConnection { local_address, peer_address, reader, writer })
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.write_all(&lines([message])?).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self, limit: u64) -> io::Result<T> {
        self.reader.receive(limit).await
    }

    pub fn into_link(self) -> CoordinatorLink {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let (incoming, orders) = mpsc::unbounded_channel();
        let loss = Arc::new(OnceLock::new());
        let noted = loss.clone();
        let flushed = tokio::spawn(async move {
            let loss = self.carry(outgoing, |order| drop(incoming.send(order))).await;
            if let Some(loss) = loss {
                let _ = noted.set(loss);
            }
        });
        CoordinatorLink { reports, orders, loss, flushed }
    }

    /// Returns nothing when `outgoing` has ended and all of it is sent.
    pub(crate) async fn carry<Out: Serialize, In: DeserializeOwned>(
        mut self,
        mut outgoing: UnboundedReceiver<Out>,
        mut deliver: impl FnMut(In),
    ) -> Option<Loss> {
        let sending = async {
            let mut batch = Vec::new();
            // After a failure it is for the reader to say what has happened.
            while outgoing.recv_many(&mut batch, MESSAGES_PER_WRITE).await > 0 {
                // Data that is not acknowledged stops the probes, and older kernels send it again ever more rarely.
                // Last words are left to the kernel, which outlives this process.
                while !outgoing.is_closed() && silence(self.writer.as_ref()).is_ok_and(|silence| silence > OUTAGE) {
                    sleep(OUTAGE_POLL).await;
                }
                let _ = self.writer.write_all(&lines(batch.drain(..)).expect("messages are plain data")).await;
            }
        };
        let receiving = async {
            loop {
                match self.reader.receive(MAX_MESSAGE_BYTES).await {
                    Ok(message) => deliver(message),
                    Err(error) => break error,
                }
            }
        };
        let error = tokio::select! {
            () = sending => return None,
            error = receiving => error,
        };
        // A close in good order tells the other side that this process has ended.
        let _ = self.writer.as_ref().set_zero_linger();
        self.writer.forget();
        Some(match error.kind() {
            ErrorKind::UnexpectedEof => Loss::Closed,
            // The kernel gives the last reason that it has heard of, when the time is up.
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                Loss::CutOff(self.reader.silence_limit)
            }
            _ => Loss::CutOff(Duration::ZERO),
        })
    }
}

impl MessageReader {
    async fn receive<T: DeserializeOwned>(&mut self, limit: u64) -> io::Result<T> {
        let mut line = Vec::new();
        let mut time_left = self.silence_limit;
        // The kernel's own timeout starts anew when something is sent into the silence.
        while timeout(time_left, (&mut self.stream).take(limit - line.len() as u64).read_until(b'\n', &mut line))
            .await
            .map_or(Ok(true), |outcome| outcome.map(|_| false))?
        {
            let silent_for = silence(self.stream.get_ref().as_ref()).unwrap_or_default();
            time_left = self.silence_limit.checked_sub(silent_for).ok_or(ErrorKind::TimedOut)?;
        }
        if line.last() != Some(&b'\n') && (line.len() as u64) < limit {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        serde_json::from_slice(&line).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }
}

fn lines<T: Serialize>(messages: impl IntoIterator<Item = T>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for message in messages {
        serde_json::to_writer(&mut text, &message)?;
        text.push(b'\n');
    }
    Ok(text)
}

/// A socket for both families shows an IPv4 address in the form of IPv6.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
