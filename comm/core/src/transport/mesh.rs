//! What a rank knows of its peers: where they listen, who has connected, who has left, and what has failed.
//!
//! Beside their links, two ranks that talk keep a control connection. It carries the reason for a failure, which so
//! spreads to all ranks, and a farewell; if it ends without one, the peer has died or exited.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rsrun_plan::Layout;
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::shared_memory::SharedMemory;
use serde::{Deserialize, Serialize};

use super::door::{self, Door, Guest};
use super::shm::ShmLink;
use super::socket::{self, Address};
use super::tcp::TcpLink;
use super::{Link, watcher};
use crate::tracer::{Member, Tracer, fingerprint};
use crate::wait::Patience;
use crate::{Error, ErrorKind, Result, background};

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
pub(super) type Caller = (usize, Option<Purpose>);

#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    Failure { is_misuse: bool, text: String },
    Farewell(Farewell),
}

/// What a rank has done in all. The messages are those to and from the rank that it tells.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Farewell {
    pub calls: u64,
    pub sent: u64,
    pub received: u64,
}

#[derive(Clone, Copy)]
struct Departure {
    noticed: Instant,
    farewell: Option<Farewell>,
}

#[derive(Default)]
pub(super) struct State {
    pub arrivals: BTreeMap<(usize, Purpose), Guest<Caller>>,
    pub controls: Vec<(usize, Arc<PrivateFd>)>,
    /// The peers that have, or had, a control connection.
    pub is_watched: Vec<bool>,
    departures: BTreeMap<usize, Departure>,
    /// Ours, and what the peers are told.
    failure: Option<(Error, Notice)>,
    /// For each peer, once this rank has ended.
    farewells: Vec<Farewell>,
    pub is_closing: bool,
}

/// Wakes a thread that sleeps in `poll`.
pub struct Bell(PrivateFd);

impl Bell {
    fn new() -> io::Result<Bell> {
        Ok(Bell(PrivateFd::new(OwnedFd::from(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))))
    }

    pub fn ring(&self) {
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(super) fn silence(&self) {
        let _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }

    pub(super) fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }
}

/// Owns the thread that listens for this rank.
pub struct Mesh {
    pub board: Arc<Switchboard>,
    watcher: Option<JoinHandle<()>>,
}

impl Mesh {
    pub fn new(
        rank: usize,
        directory: Vec<Contact>,
        door: Door,
        single_copy: bool,
        patience: Patience,
    ) -> Result<Mesh> {
        let member =
            Member { communicator: fingerprint(door.secret), rank: rank as u32, ranks: directory.len() as u32 };
        let board = Arc::new(Switchboard {
            rank,
            tracer: Tracer::new(member)?,
            layout: Layout::new(directory.iter().map(|contact| contact.node)),
            patience,
            secret: door.secret,
            single_copy,
            state: Mutex::new(State { is_watched: vec![false; directory.len()], ..State::default() }),
            directory,
            has_failed: AtomicBool::new(false),
            news: Condvar::new(),
            lane_bells: [Bell::new()?, Bell::new()?],
            watcher_bell: Bell::new()?,
        });
        let watched = board.clone();
        let watcher = Some(background::spawn("rsrun-watcher", move || watcher::run(&watched, door))?);
        let (ranks, mesh) = (board.layout.ranks(), Mesh { board, watcher });
        // This ring brings the reason for a failure even to ranks that have not yet talked to anyone.
        let mut neighbours =
            [rank + 1, rank + ranks - 1].into_iter().map(|peer| peer % ranks).filter(|&peer| peer != rank);
        neighbours.try_for_each(|peer| mesh.board.watch(peer)).map(|()| mesh)
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.board.state().is_closing = true;
        self.board.watcher_bell.ring();
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}

pub struct Switchboard {
    pub rank: usize,
    pub layout: Layout,
    pub patience: Patience,
    pub tracer: Tracer,
    secret: u128,
    single_copy: bool,
    directory: Vec<Contact>,
    state: Mutex<State>,
    /// Spares a healthy call the lock.
    has_failed: AtomicBool,
    /// Of a departure or a failure.
    news: Condvar,
    lane_bells: [Bell; 2],
    pub(super) watcher_bell: Bell,
}

impl Switchboard {
    /// The longest payload that can be viewed. It keeps a rank's rings within the cache where it has few
    /// neighbours, and within 8 MiB where it has many. System calls want longer pieces than shared memory does.
    pub fn window(&self) -> usize {
        let longest = if self.layout.nodes() == 1 { 128 << 10 } else { 256 << 10 };
        ((2 << 20) / self.layout.most_on_a_node().next_power_of_two()).clamp(4 << 10, longest)
    }

    pub fn bell(&self, purpose: Purpose) -> &Bell {
        &self.lane_bells[purpose as usize]
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that we will learn of the peer's end.
    pub(super) fn watch(&self, peer: usize) -> Result<()> {
        if !self.state().is_watched[peer] {
            match self.knock(peer, None, None)? {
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
        Ok(self.knock(peer, Some(purpose), attachment)?.map(|socket| match memory {
            Some(memory) => Box::new(ShmLink::new(socket, memory, true, self.single_copy)) as Box<dyn Link>,
            None => Box::new(TcpLink::new(socket)),
        }))
    }

    /// The link that the peer has dialled, if it has.
    pub(super) fn answer(&self, peer: usize, purpose: Purpose) -> Result<Option<Box<dyn Link>>> {
        let Some(Guest { socket, attachment, .. }) = self.state().arrivals.remove(&(peer, purpose)) else {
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

    fn knock(&self, peer: usize, purpose: Option<Purpose>, attachment: Option<OwnedFd>) -> Result<Option<PrivateFd>> {
        let Contact { address, local_name, .. } = self.directory[peer];
        let address = if self.is_neighbour(peer) { Address::Node(local_name) } else { Address::Network(address) };
        let caller: Caller = (self.rank, purpose);
        door::knock(address, self.secret, &caller, attachment, &self.patience, &format!("rank {peer}"))
    }

    pub(super) fn add_control(&self, peer: usize, socket: PrivateFd) {
        let mut state = self.state();
        state.failure.iter().for_each(|(_, notice)| tell(&socket, notice));
        state.farewells.get(peer).into_iter().for_each(|farewell| tell(&socket, &Notice::Farewell(*farewell)));
        state.is_watched[peer] = true;
        state.controls.push((peer, Arc::new(socket)));
        self.watcher_bell.ring();
    }

    pub(super) fn note_departure(&self, peer: usize, farewell: Option<Farewell>) {
        let mut state = self.state();
        let departure = state.departures.entry(peer).or_insert(Departure { noticed: Instant::now(), farewell });
        departure.farewell = departure.farewell.or(farewell);
        self.news.notify_all();
    }

    /// Whether the peer has left so long ago that no link from it can still be on its way.
    pub(super) fn is_long_gone(&self, peer: usize) -> bool {
        self.state().departures.get(&peer).is_some_and(|departure| departure.noticed.elapsed() > LAG)
    }

    /// Whether a peer that has gone had been connected to us, and did not say farewell.
    pub fn has_died(&self, peer: usize) -> bool {
        self.farewell(peer, LAG).is_none() && self.state().is_watched[peer]
    }

    /// Waits for at most `limit`, and not beyond a failure.
    pub fn farewell(&self, peer: usize, limit: Duration) -> Option<Farewell> {
        let heard = |state: &State| state.departures.get(&peer).and_then(|departure| departure.farewell);
        let is_silent = |state: &mut State| state.failure.is_none() && heard(state).is_none();
        heard(&self.news.wait_timeout_while(self.state(), limit, is_silent).unwrap_or_else(PoisonError::into_inner).0)
    }

    /// The error for a link that has ended. The peer may have left because of another, and then has said so.
    pub fn explain_loss(&self, peer: usize, activity: &str) -> Error {
        let farewell = self.farewell(peer, LAG);
        self.failure().unwrap_or(ErrorKind::Remote.because(match farewell {
            Some(Farewell { calls, .. }) => {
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
        let is_aborted = self.patience.check_not_aborted().is_err();
        let text = if is_aborted {
            format!("rank {} closed its connection: {error}", self.rank)
        } else {
            format!("{error} (reported by rank {})", self.rank)
        };
        self.spread(
            error.clone(),
            Notice::Failure { is_misuse: error.kind == ErrorKind::InvalidUsage && !is_aborted, text },
        );
    }

    /// Only the first failure counts.
    pub(super) fn spread(&self, error: Error, notice: Notice) {
        let mut state = self.state();
        if state.failure.is_none() {
            state.controls.iter().for_each(|(_, socket)| tell(socket, &notice));
            state.failure = Some((error, notice));
            self.has_failed.store(true, Ordering::Relaxed);
            self.lane_bells.iter().for_each(Bell::ring);
            self.news.notify_all();
        }
    }

    pub fn say_farewell(&self, farewells: Vec<Farewell>) {
        let mut state = self.state();
        state.controls.iter().for_each(|(peer, socket)| tell(socket, &Notice::Farewell(farewells[*peer])));
        state.farewells = farewells;
    }
}

/// A connection carries two short lines at most, so there is room; if it has ended, nobody is left to tell.
fn tell(socket: &PrivateFd, notice: &Notice) {
    let _ = socket::send(socket, [&serde_json::to_vec(notice).unwrap_or_default(), b"\n"]);
}

fn cannot_share(peer: usize, error: io::Error) -> Error {
    ErrorKind::System.because(format!("cannot share memory with rank {peer}: {error}"))
}

#[cfg(test)]
impl Switchboard {
    pub fn connected_peers(&self) -> usize {
        self.state().is_watched.iter().filter(|&&is_watched| is_watched).count()
    }

    pub fn own_address(&self) -> SocketAddr {
        self.directory[self.rank].address
    }
}
