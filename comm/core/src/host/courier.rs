//! Sends and receives. A receive gets the oldest message with its tag, from its peer or from anyone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use rsrun_kernels::DataType;

use super::label::Label;
use super::postmarks::Postmarks;
use crate::Direction;
use crate::transport::{Fault, Lane, Link, Purpose, Switchboard};

/// A send or a receive.
#[derive(Debug, Clone, Copy)]
pub struct Parcel {
    /// The caller's name for it.
    pub ticket: u64,
    pub direction: Direction,
    /// A receive without one takes a message from any rank.
    pub peer: Option<usize>,
    pub tag: u64,
    pub buffer: usize,
    pub bytes: usize,
    /// Both sides must give the same, or none.
    pub data_type: Option<DataType>,
}

/// A parcel that is done.
#[derive(Debug, Clone)]
pub struct Delivery {
    pub ticket: u64,
    /// An error here is that of a receive whose sender has left in good order. It harms no other parcel.
    pub peer: crate::Result<usize>,
}

impl Parcel {
    fn label(&self) -> Label {
        Label::of_message(self.tag, self.bytes, self.data_type)
    }

    fn accepts(&self, peer: usize, label: Label) -> bool {
        self.peer.is_none_or(|wanted| wanted == peer) && self.tag == label.sequence
    }

    /// # Safety
    /// The parcel must be a send that is not yet delivered.
    unsafe fn contents<'a>(&self) -> &'a [u8] {
        // SAFETY: as was promised to `Courier::deliver`.
        if self.bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(self.buffer as *const u8, self.bytes) } }
    }

    /// # Safety
    /// The parcel must be a receive that is not yet delivered.
    unsafe fn space<'a>(&self) -> &'a mut [u8] {
        // SAFETY: as was promised to `Courier::deliver`.
        if self.bytes == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(self.buffer as *mut u8, self.bytes) } }
    }
}

/// A message that was in the way of one with another tag, or that a rank sent to itself.
struct Early {
    peer: usize,
    label: Label,
    contents: Vec<u8>,
}

enum Arriving {
    Awaited(Parcel),
    Early(Early),
}

pub struct Courier {
    lane: Lane,
    postmarks: Postmarks,
    /// With whether the link has taken it, and only needs flushing.
    sends: Vec<(Parcel, bool)>,
    /// None of these accepts anything in `early`.
    receives: Vec<Parcel>,
    early: VecDeque<Early>,
    arriving: BTreeMap<usize, Arriving>,
    /// Peers that have left in good order, and whose messages have all been read.
    finished: BTreeSet<usize>,
    deliveries: VecDeque<Delivery>,
    /// How many messages were sent to each peer, and received from it.
    tallies: Vec<[u64; 2]>,
}

impl Courier {
    pub fn new(board: Arc<Switchboard>) -> Courier {
        Courier {
            tallies: vec![[0; 2]; board.layout.ranks()],
            postmarks: Postmarks::new(board.tracer.clone()),
            lane: Lane::new(board, Purpose::Messages),
            sends: Vec::new(),
            receives: Vec::new(),
            early: VecDeque::new(),
            arriving: BTreeMap::new(),
            finished: BTreeSet::new(),
            deliveries: VecDeque::new(),
        }
    }

    /// Works until a parcel is done. Before each pass it takes on the parcels that `posted` gives, and stops
    /// if that is `None`.
    ///
    /// # Safety
    /// Each buffer must be valid until its delivery or an error, and one that is received into may overlap no other.
    pub unsafe fn deliver(
        &mut self,
        mut posted: impl FnMut() -> Option<Vec<Parcel>>,
        timeout: Option<Duration>,
    ) -> crate::Result<Option<Delivery>> {
        self.lane.note_progress();
        let mut work = || loop {
            self.lane.check()?;
            let Some(parcels) = posted() else { return Ok(self.deliveries.pop_front()) };
            parcels.into_iter().try_for_each(|parcel| self.post(parcel))?;
            if let Some(delivery) = self.deliveries.pop_front() {
                return Ok(Some(delivery));
            }
            self.pass()?;
            if self.deliveries.is_empty() {
                self.lane.pause(timeout)?;
            }
        };
        work().map_err(|fault| {
            let activity = self.activity(&fault);
            self.lane.fail(fault, &activity)
        })
    }

    /// Works until all are done, within the communicator's timeout.
    ///
    /// # Safety
    /// As for [`Courier::deliver`], and no other parcel may be unfinished.
    pub unsafe fn deliver_all(&mut self, mut parcels: Vec<Parcel>) -> crate::Result<()> {
        for _ in 0..parcels.len() {
            let timeout = self.lane.board.patience.timeout;
            // SAFETY: as the caller promises.
            let delivery = unsafe { self.deliver(|| Some(std::mem::take(&mut parcels)), timeout) }?;
            if let Some(Delivery { peer: Err(error), .. }) = delivery {
                // The caller takes the other buffers back.
                return Err(self.lane.fail(error.into(), &""));
            }
        }
        Ok(())
    }

    /// Takes back what is unfinished, for good. Returns the tallies, in which such sends count.
    pub fn give_up(&mut self) -> Vec<[u64; 2]> {
        for peer in self.sends.drain(..).filter_map(|(parcel, _)| parcel.peer) {
            self.tallies[peer][Direction::Send as usize] += 1;
            self.lane.disconnect(peer, Direction::Send);
        }
        self.tallies.clone()
    }

    fn activity(&self, fault: &Fault) -> String {
        let arriving = self
            .arriving
            .values()
            .filter_map(|each| if let Arriving::Awaited(parcel) = each { Some(parcel) } else { None });
        let mut open = self.sends.iter().map(|(parcel, _)| parcel).chain(arriving).chain(&self.receives);
        match open.find(|parcel| !matches!((fault, parcel.peer), (Fault::Link(lost, _), Some(peer)) if *lost != peer)) {
            Some(parcel) if parcel.direction == Direction::Send => format!("the sending of {}", parcel.label()),
            Some(parcel) => format!("the receiving of {}", parcel.label()),
            None => "a send or receive".into(),
        }
    }

    fn post(&mut self, parcel: Parcel) -> Result<(), Fault> {
        self.lane.note_progress();
        self.postmarks.posted(&parcel);
        let (rank, label) = (self.lane.board.rank, parcel.label());
        if parcel.direction == Direction::Receive {
            match self.early.iter().position(|early| parcel.accepts(early.peer, early.label)) {
                Some(index) => return self.early.remove(index).map_or(Ok(()), |early| self.hand_over(early, parcel)),
                None => self.receives.push(parcel),
            }
        } else if parcel.peer == Some(rank) {
            // SAFETY: it is a send, and is delivered only afterwards.
            self.keep(Early { peer: rank, label, contents: unsafe { parcel.contents() }.to_vec() })?;
            self.complete(parcel, rank);
        } else {
            self.sends.push((parcel, false));
        }
        Ok(())
    }

    fn pass(&mut self) -> Result<(), Fault> {
        self.lane.begin_pass();
        let mut index = 0;
        while let Some((parcel, is_taken)) = self.sends.get_mut(index) {
            let (parcel, peer) = (*parcel, parcel.peer.expect("a send has a peer"));
            let send = |link: &mut dyn Link| {
                // SAFETY: it is a send, and is delivered only afterwards.
                *is_taken = *is_taken || link.send(parcel.label().encode(false), unsafe { parcel.contents() }, true)?;
                Ok((link.flush()? && *is_taken).then_some(()))
            };
            if self.lane.attempt(peer, Direction::Send, send)?.is_some() {
                self.sends.remove(index);
                self.complete(parcel, peer);
            } else {
                index += 1;
            }
        }

        let (rank, ranks) = (self.lane.board.rank, self.tallies.len());
        let named = self.receives.iter().filter_map(|parcel| parcel.peer).chain(self.arriving.keys().copied());
        let mut peers: Vec<usize> = named.collect();
        if self.receives.iter().any(|parcel| parcel.peer.is_none()) {
            peers.extend(0..ranks);
        }
        for peer in peers {
            if peer == rank || self.finished.contains(&peer) {
                continue;
            }
            match self.read_from(peer) {
                Err(Fault::Link(_, Errno::EPIPE))
                    if !self.arriving.contains_key(&peer) && !self.lane.board.has_died(peer) =>
                {
                    self.finished.insert(peer);
                }
                outcome => outcome?,
            }
        }
        self.refuse_hopeless_receives();
        self.lane.flush().map(drop)
    }

    /// Programs leave receives open when they end, so these fail alone.
    fn refuse_hopeless_receives(&mut self) {
        let last = self.finished.first().copied().filter(|_| self.finished.len() == self.tallies.len() - 1);
        self.receives.retain(|parcel| {
            let Some(peer) = parcel.peer.or(last).filter(|peer| self.finished.contains(peer)) else { return true };
            let error = self.lane.board.explain_loss(peer, &format!("the receiving of {}", parcel.label()));
            self.deliveries.push_back(Delivery { ticket: parcel.ticket, peer: Err(error) });
            false
        });
    }

    fn read_from(&mut self, peer: usize) -> Result<(), Fault> {
        if !self.arriving.contains_key(&peer) {
            if !self.receives.iter().any(|parcel| parcel.peer.is_none_or(|wanted| wanted == peer)) {
                return Ok(());
            }
            let Some(header) = self.lane.attempt(peer, Direction::Receive, |link| link.header())? else {
                return Ok(());
            };
            let (label, _) = Label::decode(header.label);
            let arriving = match self.claim(peer, label) {
                Some(parcel) => self.check(parcel, peer, label).map(|()| Arriving::Awaited(parcel))?,
                None => Arriving::Early(Early { peer, label, contents: vec![0; header.bytes] }),
            };
            self.postmarks.arriving(peer);
            self.arriving.insert(peer, arriving);
        }
        let into = match self.arriving.get_mut(&peer).expect("it was just put there") {
            // SAFETY: it is a receive, and is delivered only afterwards.
            Arriving::Awaited(parcel) => unsafe { parcel.space() },
            Arriving::Early(early) => &mut early.contents,
        };
        let received = self.lane.attempt(peer, Direction::Receive, |link| Ok(link.receive(into)?.then_some(())))?;
        match received.and_then(|()| self.arriving.remove(&peer)) {
            Some(Arriving::Awaited(parcel)) => self.complete(parcel, peer),
            Some(Arriving::Early(early)) => self.keep(early)?,
            None => {}
        }
        Ok(())
    }

    fn claim(&mut self, peer: usize, label: Label) -> Option<Parcel> {
        self.receives.iter().position(|parcel| parcel.accepts(peer, label)).map(|index| self.receives.remove(index))
    }

    fn check(&self, parcel: Parcel, peer: usize, theirs: Label) -> Result<(), Fault> {
        let ours = parcel.label();
        if ours == theirs { Ok(()) } else { Err(ours.difference(self.lane.board.rank, peer, theirs).into()) }
    }

    fn keep(&mut self, early: Early) -> Result<(), Fault> {
        match self.claim(early.peer, early.label) {
            Some(parcel) => self.hand_over(early, parcel)?,
            None => self.early.push_back(early),
        }
        Ok(())
    }

    fn hand_over(&mut self, early: Early, parcel: Parcel) -> Result<(), Fault> {
        self.check(parcel, early.peer, early.label)?;
        // SAFETY: it is a receive, and is delivered only afterwards.
        unsafe { parcel.space() }.copy_from_slice(&early.contents);
        self.complete(parcel, early.peer);
        Ok(())
    }

    fn complete(&mut self, parcel: Parcel, peer: usize) {
        self.tallies[peer][parcel.direction as usize] += 1;
        self.postmarks.delivered(&parcel, peer);
        self.deliveries.push_back(Delivery { ticket: parcel.ticket, peer: Ok(peer) });
    }
}
