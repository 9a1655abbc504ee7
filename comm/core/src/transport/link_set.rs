//! A rank's links for one purpose, made on demand, and its waiting for them.
//!
//! Work is done in passes. Each pass attempts all that is unfinished, and notes what is blocked; a pause then spins,
//! yields or sleeps until one of those may have changed.

use std::fmt::Display;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::poll;

use super::{Connections, Link, Purpose};
use crate::wait::{Backoff, TICK_MILLISECONDS, name_ranks};
use crate::{Direction, Error, ErrorKind};

/// Why work has stopped. The words come later, from [`LinkSet::fail`].
pub enum Fault {
    Link(usize, Errno),
    TimedOut(Duration),
    Other(Box<Error>),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        Fault::Other(Box::new(error))
    }
}

#[derive(Default)]
struct PeerLinks {
    /// Collectives use the first in both directions. Messages have one each way, so that a sender need not wait for
    /// the receiver to call.
    links: [Option<Box<dyn Link>>; 2],
    is_watched: bool,
    /// The pass in which an unfinished transfer has held each direction. Later ones must not overtake it.
    held_in: [u64; 2],
    is_touched: bool,
}

pub struct LinkSet {
    pub connections: Arc<Connections>,
    purpose: Purpose,
    peers: Vec<PeerLinks>,
    pass: u64,
    /// The peers whose links may need flushing.
    touched: Vec<usize>,
    blocked: Vec<(usize, Direction)>,
    has_progressed: bool,
    is_armed: bool,
    backoff: Backoff,
}

impl LinkSet {
    pub fn new(connections: Arc<Connections>, purpose: Purpose) -> LinkSet {
        LinkSet {
            peers: (0..connections.layout.ranks()).map(|_| PeerLinks::default()).collect(),
            connections,
            purpose,
            pass: 0,
            touched: Vec::new(),
            blocked: Vec::new(),
            has_progressed: false,
            is_armed: false,
            backoff: Backoff::default(),
        }
    }

    /// After a failure the ranks are out of step, so all later work fails too.
    pub fn check(&self) -> crate::Result<()> {
        self.connections.failure().map_or_else(|| self.connections.limits.check_not_aborted(), Err)
    }

    pub fn begin_pass(&mut self) {
        self.pass += 1;
        self.blocked.clear();
    }

    /// Starts the clocks of the wait anew.
    pub fn note_progress(&mut self) {
        self.has_progressed = true;
    }

    /// One that is awaited in both directions comes twice.
    pub fn awaited_peers(&self) -> impl Iterator<Item = usize> {
        self.blocked.iter().map(|(peer, _)| *peer)
    }

    /// Runs `step` if the link exists and is not held. If that gives `None`, the link is held and waited for.
    pub fn attempt<T>(
        &mut self,
        peer: usize,
        direction: Direction,
        step: impl FnOnce(&mut dyn Link) -> nix::Result<Option<T>>,
    ) -> Result<Option<T>, Fault> {
        if self.peers[peer].held_in[direction as usize] == self.pass {
            return Ok(None);
        }
        if self.link(peer, direction).is_none() {
            self.open(peer, direction)?;
        }
        let outcome = self.link(peer, direction).map_or(Ok(None), step).map_err(|error| Fault::Link(peer, error))?;
        if !std::mem::replace(&mut self.peers[peer].is_touched, true) {
            self.touched.push(peer);
        }
        if outcome.is_none() {
            self.hold(peer, direction);
            self.blocked.push((peer, direction));
        }
        Ok(outcome)
    }

    pub fn hold(&mut self, peer: usize, direction: Direction) {
        self.peers[peer].held_in[direction as usize] = self.pass;
    }

    /// For a frame that is known to be there.
    pub fn release(&mut self, peer: usize) {
        self.link(peer, Direction::Receive).expect("it was viewed").release();
    }

    pub fn disconnect(&mut self, peer: usize, direction: Direction) {
        let index = self.index(direction);
        self.peers[peer].links[index] = None;
    }

    /// Lets a link that is not slept on find out whether its peer is alive.
    pub fn refresh(&mut self, peer: usize) {
        self.link(peer, Direction::Receive).into_iter().for_each(Link::disarm);
    }

    /// Returns whether all that was sent has left.
    pub fn flush(&mut self) -> Result<bool, Fault> {
        let mut index = 0;
        while let Some(&peer) = self.touched.get(index) {
            let mut is_flushed = true;
            for link in self.peers[peer].links.iter_mut().flatten() {
                is_flushed &= link.flush().map_err(|error| Fault::Link(peer, error))?;
                self.has_progressed |= link.take_progress();
            }
            if is_flushed {
                self.peers[self.touched.swap_remove(index)].is_touched = false;
            } else {
                self.blocked.push((peer, Direction::Send));
                index += 1;
            }
        }
        Ok(self.touched.is_empty())
    }

    /// Follows a pass that has left work unfinished. Returns whether a whole tick has gone by in silence.
    pub fn pause(&mut self, timeout: Option<Duration>) -> Result<bool, Fault> {
        if take(&mut self.has_progressed) {
            self.is_armed = false;
            self.backoff.reset();
            self.connections.limits.check_not_aborted()?;
        } else if self.is_armed {
            return self.sleep(timeout);
        } else if !self.backoff.stay_awake() {
            self.each_blocked(|link| link.arm());
            self.is_armed = true;
        }
        Ok(false)
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<bool, Fault> {
        self.check()?;
        if let Some(timeout) = timeout.filter(|&timeout| self.backoff.waited() > timeout) {
            return Err(Fault::TimedOut(timeout));
        }
        let waker = self.connections.waker(self.purpose);
        let links = self.blocked.iter().filter_map(|&(peer, direction)| {
            Some(self.peers[peer].links[self.index(direction)].as_ref()?.descriptor(direction))
        });
        let mut descriptors: Vec<_> = [waker.descriptor()].into_iter().chain(links).collect();
        let fell_asleep = Instant::now();
        let was_woken = matches!(poll(&mut descriptors, TICK_MILLISECONDS), Ok(1..));
        // A receive may be posted long before anyone needs it, and a GPU tallies its own waits.
        if matches!(self.purpose, Purpose::Collectives | Purpose::CollectivesOverRdma) {
            self.connections.tracer.tally(fell_asleep.elapsed(), was_woken);
        }
        if descriptors[0].any() != Some(false) {
            waker.reset();
        }
        self.each_blocked(|link| link.disarm());
        self.is_armed = false;
        Ok(!was_woken)
    }

    /// Puts the fault into words, tells the peers, and closes the links, which takes back what was lent.
    pub fn fail(&mut self, fault: Fault, activity: &dyn Display) -> Error {
        let error = match fault {
            Fault::Link(peer, Errno::EPIPE) if matches!(self.purpose, Purpose::Worker(_)) => {
                self.connections.explain_loss_to_gpu(peer, &activity.to_string())
            }
            Fault::Link(peer, Errno::EPIPE) => self.connections.explain_loss(peer, &activity.to_string()),
            Fault::Link(peer, error) => {
                let failure = self.peers[peer].links.iter().flatten().find_map(|link| link.failure());
                let reason = failure.map_or(error.desc().into(), |failure| failure.message);
                ErrorKind::Remote.because(format!("the connection to rank {peer} failed in {activity}: {reason}"))
            }
            Fault::TimedOut(timeout) => {
                let awaited = name_ranks(self.awaited_peers());
                ErrorKind::Remote.because(format!("timed out after {timeout:?} waiting for {awaited} in {activity}"))
            }
            Fault::Other(error) => *error,
        };
        self.connections.fail(&error);
        self.peers.fill_with(PeerLinks::default);
        error
    }

    /// Dials the peer if that is our part, and else looks whether it has. It never waits for the peer.
    pub fn open(&mut self, peer: usize, direction: Direction) -> Result<(), Fault> {
        if self.link(peer, direction).is_some() {
            return Ok(());
        }
        if !std::mem::replace(&mut self.peers[peer].is_watched, true) {
            self.connections.watch(peer)?;
        }
        let we_dial =
            if self.purpose == Purpose::Messages { direction == Direction::Send } else { self.connections.rank > peer };
        let has_gone = we_dial || self.connections.is_long_gone(peer);
        let link = if we_dial {
            self.connections.dial(peer, self.purpose)
        } else {
            self.connections.answer(peer, self.purpose)
        }?;
        if link.is_none() && has_gone {
            return Err(Fault::Link(peer, Errno::EPIPE));
        }
        self.has_progressed |= link.is_some();
        let index = self.index(direction);
        self.peers[peer].links[index] = link;
        Ok(())
    }

    fn index(&self, direction: Direction) -> usize {
        if self.purpose == Purpose::Messages { direction as usize } else { 0 }
    }

    fn link(&mut self, peer: usize, direction: Direction) -> Option<&mut dyn Link> {
        let index = self.index(direction);
        self.peers[peer].links[index].as_deref_mut().map(|link| link as _)
    }

    fn each_blocked(&mut self, action: fn(&mut dyn Link)) {
        for index in 0..self.blocked.len() {
            let (peer, direction) = self.blocked[index];
            self.link(peer, direction).into_iter().for_each(action);
        }
    }
}
