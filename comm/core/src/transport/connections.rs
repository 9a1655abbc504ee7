//! What a rank knows of its peers: where they listen, who has connected, who has left, and what has failed.
//!
//! Beside their links, two ranks that talk keep a control connection. It carries the reason for a failure, which so
//! spreads to all ranks, and a close notice; if it ends without one, the peer has died or exited.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rsrun_plan::Layout;
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::shared_memory::SharedMemory;
use serde::{Deserialize, Serialize};

use super::Link;
use super::listener;
use super::rdma::{RdmaProvider, handshake};
use super::shm::ShmLink;
use super::socket::{self, SocketAddress};
use super::stream::StreamLink;
use super::waker::Waker;
use crate::tracer::{TracedRank, Tracer, fingerprint};
use crate::wait::WaitLimits;
use crate::{Error, ErrorKind, Result, agent};

/// How long one connection from a peer may lag behind another.
const LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RankAddresses {
    pub address: SocketAddr,
    pub node: u64,
    pub local_name: u64,
    pub rdma: RdmaWish,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RdmaWish {
    No,
    IfFaster,
    Insisted,
}

/// What a link is for. Messages have their own, because they are not ordered with the collectives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    Collectives,
    /// These take the place of the first once RDMA is chosen.
    CollectivesOverRdma,
    Messages,
    /// For one of the threads that carry GPUs' collectives between nodes.
    Worker(u8),
}

/// What a connection opens with.
#[derive(Serialize, Deserialize)]
pub(super) struct LinkOpening {
    pub rank: usize,
    /// `None` for a control connection.
    pub purpose: Option<Purpose>,
    pub offers_rdma: bool,
}

/// A link that a peer has dialled.
pub(super) enum DialledLink {
    /// With the memory of a peer on this node.
    Socket(PrivateFd, Option<OwnedFd>),
    Link(Box<dyn Link>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum ControlMessage {
    Failure { is_misuse: bool, text: String },
    CloseNotice(CloseNotice),
}

/// What a rank has done in all. The messages are those to and from the rank that it tells.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CloseNotice {
    pub calls: u64,
    pub sent: u64,
    pub received: u64,
}

#[derive(Clone, Copy)]
struct Departure {
    noticed: Instant,
    close_notice: Option<CloseNotice>,
}

#[derive(Default)]
pub(super) struct ConnectionsState {
    arrivals: BTreeMap<(usize, Purpose), DialledLink>,
    pub controls: Vec<(usize, Arc<PrivateFd>)>,
    /// The peers that have, or had, a control connection.
    pub is_watched: Vec<bool>,
    departures: BTreeMap<usize, Departure>,
    /// Ours, and what the peers are told.
    failure: Option<(Error, ControlMessage)>,
    /// For each peer, once this rank has ended.
    close_notices: Vec<CloseNotice>,
    pub is_closing: bool,
}

/// What a rank has once all have found RDMA.
pub struct Rdma {
    pub network: Box<dyn RdmaProvider>,
    pub is_insisted_on: bool,
    /// It has passed its trial, so links of every purpose use it.
    pub is_chosen: AtomicBool,
    /// Why a link has had to do with TCP.
    pub first_setback: OnceLock<String>,
}

impl Rdma {
    /// During the trial, all ranks learn of it together.
    fn note_setback(&self, reason: String) -> Result<()> {
        let is_chosen = self.is_chosen.load(Ordering::Relaxed);
        if is_chosen && self.is_insisted_on {
            return Err(ErrorKind::System.because(format!("RSRUN_TRANSPORT=rdma cannot be met, because {reason}")));
        }
        if self.first_setback.set(reason.clone()).is_ok() && is_chosen {
            agent::tell_of_detour(&format!("some links use TCP, because {reason}"));
        }
        Ok(())
    }
}

pub struct Connections {
    pub rank: usize,
    pub layout: Layout,
    pub limits: WaitLimits,
    pub tracer: Tracer,
    pub rdma: OnceLock<Rdma>,
    secret: u128,
    single_copy: bool,
    directory: Vec<RankAddresses>,
    state: Mutex<ConnectionsState>,
    /// Spares a healthy call the lock.
    has_failed: AtomicBool,
    /// Of a departure or a failure.
    news: Condvar,
    link_wakers: [Waker; 2],
    pub(super) watcher_waker: Waker,
}

impl Connections {
    pub(super) fn new(
        rank: usize,
        directory: Vec<RankAddresses>,
        secret: u128,
        single_copy: bool,
        limits: WaitLimits,
    ) -> Result<Connections> {
        let member = TracedRank { communicator: fingerprint(secret), rank: rank as u32, ranks: directory.len() as u32 };
        Ok(Connections {
            rank,
            tracer: Tracer::new(member)?,
            layout: Layout::new(directory.iter().map(|contact| contact.node)),
            limits,
            rdma: OnceLock::new(),
            secret,
            single_copy,
            state: Mutex::new(ConnectionsState {
                is_watched: vec![false; directory.len()],
                ..ConnectionsState::default()
            }),
            directory,
            has_failed: AtomicBool::new(false),
            news: Condvar::new(),
            link_wakers: [Waker::new()?, Waker::new()?],
            watcher_waker: Waker::new()?,
        })
    }

    /// The longest payload that can be viewed. It keeps a rank's rings within the cache where it has few
    /// neighbours, and within 8 MiB where it has many. System calls want longer pieces than shared memory does.
    pub fn window(&self) -> usize {
        let longest = if self.layout.nodes() == 1 { 128 << 10 } else { 256 << 10 };
        ((2 << 20) / self.layout.most_on_a_node().next_power_of_two()).clamp(4 << 10, longest)
    }

    pub fn waker(&self, purpose: Purpose) -> &Waker {
        &self.link_wakers[usize::from(purpose == Purpose::Messages)]
    }

    pub fn rdma_wishes(&self) -> impl Iterator<Item = RdmaWish> {
        self.directory.iter().map(|contact| contact.rdma)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, ConnectionsState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that we will learn of the peer's end.
    pub fn watch(&self, peer: usize) -> Result<()> {
        if !self.state().is_watched[peer] {
            match self.connect(peer, LinkOpening { rank: self.rank, purpose: None, offers_rdma: false }, None)? {
                Some(socket) => self.add_control(peer, socket),
                None => self.note_departure(peer, None),
            }
        }
        Ok(())
    }

    /// `None` if the peer has gone. It waits only for the peer's listening thread.
    pub fn dial(&self, peer: usize, purpose: Purpose) -> Result<Option<Box<dyn Link>>> {
        let caller = |offers_rdma| LinkOpening { rank: self.rank, purpose: Some(purpose), offers_rdma };
        if self.shares_memory(peer) {
            let (memory, attachment) = ShmLink::allocate(self.window()).map_err(|error| cannot_share(peer, error))?;
            let socket = self.connect(peer, caller(false), Some(attachment))?;
            return Ok(socket.map(|socket| Box::new(ShmLink::new(socket, memory, true, self.single_copy)) as _));
        }
        let rdma = self.rdma.get().filter(|rdma| match purpose {
            Purpose::Collectives => false,
            Purpose::CollectivesOverRdma => true,
            Purpose::Messages | Purpose::Worker(_) => rdma.is_chosen.load(Ordering::Relaxed),
        });
        let Some(socket) = self.connect(peer, caller(rdma.is_some()), None)? else { return Ok(None) };
        let Some(rdma) = rdma else { return Ok(Some(StreamLink::over(socket))) };
        let endpoint = match handshake::call(&*rdma.network, &socket, &self.limits, &format!("rank {peer}"))? {
            None => return Ok(None),
            Some(Ok(endpoint)) => Some(endpoint),
            Some(Err(reason)) => rdma.note_setback(reason).map(|()| None)?,
        };
        handshake::into_link(socket, endpoint).map(Some)
    }

    /// The link that the peer has dialled, if it has.
    pub fn answer(&self, peer: usize, purpose: Purpose) -> Result<Option<Box<dyn Link>>> {
        let arrival = self.state().arrivals.remove(&(peer, purpose));
        Ok(match arrival {
            None => None,
            Some(DialledLink::Link(link)) => Some(link),
            Some(DialledLink::Socket(socket, attachment)) if self.shares_memory(peer) => {
                // The kernel drops an attachment for which there is no room.
                let memory = attachment.ok_or(nix::errno::Errno::EMFILE.into()).and_then(SharedMemory::adopt);
                let (memory, _) = memory.map_err(|error| cannot_share(peer, error))?.into_parts();
                Some(Box::new(ShmLink::new(socket, memory, false, self.single_copy)))
            }
            Some(DialledLink::Socket(socket, _)) => Some(StreamLink::over(socket)),
        })
    }

    pub(super) fn add_arrival(&self, peer: usize, purpose: Purpose, arrival: DialledLink) {
        self.state().arrivals.insert((peer, purpose), arrival);
        self.waker(purpose).wake();
    }

    fn shares_memory(&self, peer: usize) -> bool {
        self.layout.node_of(peer) == self.layout.node_of(self.rank)
    }

    fn connect(&self, peer: usize, caller: LinkOpening, attachment: Option<OwnedFd>) -> Result<Option<PrivateFd>> {
        let RankAddresses { address, local_name, .. } = self.directory[peer];
        let address =
            if self.shares_memory(peer) { SocketAddress::Node(local_name) } else { SocketAddress::Network(address) };
        listener::connect(address, self.secret, &caller, attachment, &self.limits, &format!("rank {peer}"))
    }

    pub(super) fn add_control(&self, peer: usize, socket: PrivateFd) {
        let mut state = self.state();
        state.failure.iter().for_each(|(_, notice)| tell(&socket, notice));
        state
            .close_notices
            .get(peer)
            .into_iter()
            .for_each(|close_notice| tell(&socket, &ControlMessage::CloseNotice(*close_notice)));
        state.is_watched[peer] = true;
        state.controls.push((peer, Arc::new(socket)));
        self.watcher_waker.wake();
    }

    pub(super) fn note_departure(&self, peer: usize, close_notice: Option<CloseNotice>) {
        let mut state = self.state();
        let departure = state.departures.entry(peer).or_insert(Departure { noticed: Instant::now(), close_notice });
        departure.close_notice = departure.close_notice.or(close_notice);
        self.news.notify_all();
    }

    /// Whether the peer has left so long ago that no link from it can still be on its way.
    pub fn is_long_gone(&self, peer: usize) -> bool {
        self.state().departures.get(&peer).is_some_and(|departure| departure.noticed.elapsed() > LAG)
    }

    /// Whether a peer that has gone had been connected to us, and did not send a close notice.
    pub fn has_died(&self, peer: usize) -> bool {
        self.close_notice(peer, LAG).is_none() && self.state().is_watched[peer]
    }

    /// Waits for at most `limit`, and not beyond a failure.
    pub fn close_notice(&self, peer: usize, limit: Duration) -> Option<CloseNotice> {
        let heard = |state: &ConnectionsState| state.departures.get(&peer).and_then(|departure| departure.close_notice);
        let is_silent = |state: &mut ConnectionsState| state.failure.is_none() && heard(state).is_none();
        heard(&self.news.wait_timeout_while(self.state(), limit, is_silent).unwrap_or_else(PoisonError::into_inner).0)
    }

    /// The error for a link that has ended. The peer may have left because of another, and then has said so.
    pub fn explain_loss(&self, peer: usize, activity: &str) -> Error {
        let close_notice = self.close_notice(peer, LAG);
        self.failure().unwrap_or(ErrorKind::Remote.because(match close_notice {
            Some(CloseNotice { calls, .. }) => {
                format!(
                    "rank {peer} closed its connection after {calls} calls, but rank {} is in {activity}",
                    self.rank
                )
            }
            None => format!("rank {peer} closed its connection during {activity}"),
        }))
    }

    /// The same for a GPU's call. Those are not counted in a close notice.
    pub fn explain_loss_to_gpu(&self, peer: usize, activity: &str) -> Error {
        self.close_notice(peer, LAG);
        let text = format!("rank {peer} closed its connection while rank {} waited for it in {activity}", self.rank);
        self.failure().unwrap_or(ErrorKind::Remote.because(text))
    }

    pub fn failure(&self) -> Option<Error> {
        let state = self.has_failed.load(Ordering::Relaxed).then(|| self.state())?;
        state.failure.as_ref().map(|(error, _)| error.clone())
    }

    /// Ends this rank's waits, and those of all that it can reach, with the reason.
    pub fn fail(&self, error: &Error) {
        let is_aborted = self.limits.check_not_aborted().is_err();
        let text = if is_aborted {
            format!("rank {} closed its connection: {error}", self.rank)
        } else {
            format!("{error} (reported by rank {})", self.rank)
        };
        self.spread(
            error.clone(),
            ControlMessage::Failure { is_misuse: error.kind == ErrorKind::InvalidUsage && !is_aborted, text },
        );
    }

    /// Only the first failure counts.
    pub(super) fn spread(&self, error: Error, notice: ControlMessage) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.controls.iter().for_each(|(_, socket)| tell(socket, &notice));
            state.failure = Some((error, notice));
            self.has_failed.store(true, Ordering::Relaxed);
            self.link_wakers.iter().for_each(Waker::wake);
            self.news.notify_all();
        }
    }

    pub fn announce_close(&self, close_notices: Vec<CloseNotice>) {
        let mut state = self.state();
        state
            .controls
            .iter()
            .for_each(|(peer, socket)| tell(socket, &ControlMessage::CloseNotice(close_notices[*peer])));
        state.close_notices = close_notices;
    }
}

/// A connection carries two short lines at most, so there is room; if it has ended, nobody is left to tell.
fn tell(socket: &PrivateFd, notice: &ControlMessage) {
    let _ = socket::send(socket, [&serde_json::to_vec(notice).unwrap_or_default(), b"\n"]);
}

fn cannot_share(peer: usize, error: io::Error) -> Error {
    ErrorKind::System.because(format!("cannot share memory with rank {peer}: {error}"))
}

#[cfg(test)]
impl Connections {
    pub fn connected_peers(&self) -> usize {
        self.state().is_watched.iter().filter(|&&is_watched| is_watched).count()
    }

    pub fn own_address(&self) -> SocketAddr {
        self.directory[self.rank].address
    }
}
