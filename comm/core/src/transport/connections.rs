//! What a rank knows of its peers: where they listen, who has connected, who has left, and what has failed.
//!
//! Beside their links, two ranks that talk keep a control connection. It carries the reason for a failure, which so
//! spreads to all ranks, and a close notice; if it ends without one, the peer has died or exited.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rsrun_plan::Layout;
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::shared_memory::SharedMemory;
use serde::{Deserialize, Serialize};

use super::Link;
use super::listener::{self, Incoming};
use super::shm::ShmLink;
use super::socket::{self, Address};
use super::tcp::TcpLink;
use crate::tracer::{Member, Tracer, fingerprint};
use crate::wait::WaitLimits;
use crate::{Error, ErrorKind, Result};

/// How long one connection from a peer may lag behind another.
const LAG: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Contact {
    pub address: SocketAddr,
    pub node: u64,
    pub local_name: u64,
}

/// What a link is for. Messages have their own, because they are not ordered with the collectives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    Collectives,
    Messages,
}

/// The caller's rank, and the link's purpose unless it is a control connection.
pub(super) type PeerIdentity = (usize, Option<Purpose>);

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
pub(super) struct State {
    pub arrivals: BTreeMap<(usize, Purpose), Incoming<PeerIdentity>>,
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

/// Wakes a thread that sleeps in `poll`.
pub struct Waker(PrivateFd);

impl Waker {
    fn new() -> io::Result<Waker> {
        Ok(Waker(PrivateFd::new(OwnedFd::from(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))))
    }

    pub fn wake(&self) {
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(super) fn reset(&self) {
        let _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }

    pub(super) fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }
}

pub struct Connections {
    pub rank: usize,
    pub layout: Layout,
    pub limits: WaitLimits,
    pub tracer: Tracer,
    secret: u128,
    single_copy: bool,
    directory: Vec<Contact>,
    state: Mutex<State>,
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
        directory: Vec<Contact>,
        secret: u128,
        single_copy: bool,
        limits: WaitLimits,
    ) -> Result<Connections> {
        let member = Member { communicator: fingerprint(secret), rank: rank as u32, ranks: directory.len() as u32 };
        Ok(Connections {
            rank,
            tracer: Tracer::new(member)?,
            layout: Layout::new(directory.iter().map(|contact| contact.node)),
            limits,
            secret,
            single_copy,
            state: Mutex::new(State { is_watched: vec![false; directory.len()], ..State::default() }),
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
        &self.link_wakers[purpose as usize]
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that we will learn of the peer's end.
    pub(super) fn watch(&self, peer: usize) -> Result<()> {
        if !self.state().is_watched[peer] {
            match self.connect(peer, None, None)? {
                Some(socket) => self.add_control(peer, socket),
                None => self.note_departure(peer, None),
            }
        }
        Ok(())
    }

    /// `None` if the peer has gone.
    pub(super) fn dial(&self, peer: usize, purpose: Purpose) -> Result<Option<Box<dyn Link>>> {
        let shared = self.is_neighbour(peer).then(|| ShmLink::allocate(self.window())).transpose();
        let (memory, attachment) = shared.map_err(|error| cannot_share(peer, error))?.unzip();
        Ok(self.connect(peer, Some(purpose), attachment)?.map(|socket| match memory {
            Some(memory) => Box::new(ShmLink::new(socket, memory, true, self.single_copy)) as Box<dyn Link>,
            None => Box::new(TcpLink::new(socket)),
        }))
    }

    /// The link that the peer has dialled, if it has.
    pub(super) fn answer(&self, peer: usize, purpose: Purpose) -> Result<Option<Box<dyn Link>>> {
        let Some(Incoming { socket, attachment, .. }) = self.state().arrivals.remove(&(peer, purpose)) else {
            return Ok(None);
        };
        if !self.is_neighbour(peer) {
            return Ok(Some(Box::new(TcpLink::new(socket))));
        }
        // The kernel drops an attachment for which there is no room.
        let memory = attachment.ok_or(nix::errno::Errno::EMFILE.into()).and_then(SharedMemory::adopt);
        let (memory, _) = memory.map_err(|error| cannot_share(peer, error))?.into_parts();
        Ok(Some(Box::new(ShmLink::new(socket, memory, false, self.single_copy))))
    }

    fn is_neighbour(&self, peer: usize) -> bool {
        self.layout.node_of(peer) == self.layout.node_of(self.rank)
    }

    fn connect(&self, peer: usize, purpose: Option<Purpose>, attachment: Option<OwnedFd>) -> Result<Option<PrivateFd>> {
        let Contact { address, local_name, .. } = self.directory[peer];
        let address = if self.is_neighbour(peer) { Address::Node(local_name) } else { Address::Network(address) };
        let caller: PeerIdentity = (self.rank, purpose);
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
    pub(super) fn is_long_gone(&self, peer: usize) -> bool {
        self.state().departures.get(&peer).is_some_and(|departure| departure.noticed.elapsed() > LAG)
    }

    /// Whether a peer that has gone had been connected to us, and did not send a close notice.
    pub fn has_died(&self, peer: usize) -> bool {
        self.close_notice(peer, LAG).is_none() && self.state().is_watched[peer]
    }

    /// Waits for at most `limit`, and not beyond a failure.
    pub fn close_notice(&self, peer: usize, limit: Duration) -> Option<CloseNotice> {
        let heard = |state: &State| state.departures.get(&peer).and_then(|departure| departure.close_notice);
        let is_silent = |state: &mut State| state.failure.is_none() && heard(state).is_none();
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
