//! Sends and receives. A receive gets the oldest message with its tag, from its peer or from anyone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use super::label::Label;
use super::p2p_trace::P2pTrace;
use crate::transport::{Connections, Fault, Link, LinkSet, Purpose};
use crate::{Direction, P2pOp};

/// An operation that is done.
#[derive(Debug, Clone)]
pub struct Completion {
    pub op_id: u64,
    /// An error here is that of a receive whose sender has left in good order. It harms no other operation.
    pub peer: crate::Result<usize>,
}

impl P2pOp {
    fn label(&self) -> Label {
        Label::of_message(self.tag, self.bytes, self.data_type)
    }

    fn accepts(&self, peer: usize, label: Label) -> bool {
        self.peer.is_none_or(|wanted| wanted == peer) && self.tag == label.sequence
    }

    /// # Safety
    /// The operation must be a send that is not yet delivered.
    unsafe fn contents<'a>(&self) -> &'a [u8] {
        // SAFETY: as was promised to `P2pEngine::deliver`.
        if self.bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(self.buffer as *const u8, self.bytes) } }
    }

    /// # Safety
    /// The operation must be a receive that is not yet delivered.
    unsafe fn space<'a>(&self) -> &'a mut [u8] {
        // SAFETY: as was promised to `P2pEngine::deliver`.
        if self.bytes == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(self.buffer as *mut u8, self.bytes) } }
    }
}

/// A message that was in the way of one with another tag, or that a rank sent to itself.
struct UnexpectedMessage {
    peer: usize,
    label: Label,
    contents: Vec<u8>,
}

enum Arriving {
    Awaited(P2pOp),
    UnexpectedMessage(UnexpectedMessage),
}

pub struct P2pEngine {
    link_set: LinkSet,
    p2p_trace: P2pTrace,
    /// With whether the link has taken it, and only needs flushing.
    sends: Vec<(P2pOp, bool)>,
    /// None of these accepts anything in `early`.
    receives: Vec<P2pOp>,
    early: VecDeque<UnexpectedMessage>,
    arriving: BTreeMap<usize, Arriving>,
    /// Peers that have left in good order, and whose messages have all been read.
    finished: BTreeSet<usize>,
    deliveries: VecDeque<Completion>,
    /// How many messages were sent to each peer, and received from it.
    tallies: Vec<[u64; 2]>,
}

impl P2pEngine {
    pub fn new(connections: Arc<Connections>) -> P2pEngine {
        P2pEngine {
            tallies: vec![[0; 2]; connections.layout.ranks()],
            p2p_trace: P2pTrace::new(connections.tracer.clone()),
            link_set: LinkSet::new(connections, Purpose::Messages),
            sends: Vec::new(),
            receives: Vec::new(),
            early: VecDeque::new(),
            arriving: BTreeMap::new(),
            finished: BTreeSet::new(),
            deliveries: VecDeque::new(),
        }
    }

    /// Works until an operation is done. Before each pass it takes on the operations that `posted` gives, and stops
    /// if that is `None`.
    ///
    /// # Safety
    /// Each buffer must be valid until its delivery or an error, and one that is received into may overlap no other.
    pub unsafe fn deliver(
        &mut self,
        mut posted: impl FnMut() -> Option<Vec<P2pOp>>,
        timeout: Option<Duration>,
    ) -> crate::Result<Option<Completion>> {
        self.link_set.note_progress();
        let mut work = || loop {
            self.link_set.check()?;
            let Some(ops) = posted() else { return Ok(self.deliveries.pop_front()) };
            ops.into_iter().try_for_each(|op| self.post(op))?;
            if let Some(delivery) = self.deliveries.pop_front() {
                return Ok(Some(delivery));
            }
            self.pass()?;
            if self.deliveries.is_empty() {
                self.link_set.pause(timeout)?;
            }
        };
        work().map_err(|fault| {
            let activity = self.activity(&fault);
            self.link_set.fail(fault, &activity)
        })
    }

    /// Works until all are done, within the communicator's timeout.
    ///
    /// # Safety
    /// As for [`P2pEngine::deliver`], and no other operation may be unfinished.
    pub unsafe fn deliver_all(&mut self, mut ops: Vec<P2pOp>) -> crate::Result<()> {
        for _ in 0..ops.len() {
            let timeout = self.link_set.connections.limits.timeout;
            // SAFETY: as the caller promises.
            let delivery = unsafe { self.deliver(|| Some(std::mem::take(&mut ops)), timeout) }?;
            if let Some(Completion { peer: Err(error), .. }) = delivery {
                // The caller takes the other buffers back.
                return Err(self.link_set.fail(error.into(), &""));
            }
        }
        Ok(())
    }

    /// Takes back what is unfinished, for good. Returns the tallies, in which such sends count.
    pub fn give_up(&mut self) -> Vec<[u64; 2]> {
        for peer in self.sends.drain(..).filter_map(|(op, _)| op.peer) {
            self.tallies[peer][Direction::Send as usize] += 1;
            self.link_set.disconnect(peer, Direction::Send);
        }
        self.tallies.clone()
    }

    fn activity(&self, fault: &Fault) -> String {
        let arriving =
            self.arriving.values().filter_map(|each| if let Arriving::Awaited(op) = each { Some(op) } else { None });
        let mut open = self.sends.iter().map(|(op, _)| op).chain(arriving).chain(&self.receives);
        match open.find(|op| !matches!((fault, op.peer), (Fault::Link(lost, _), Some(peer)) if *lost != peer)) {
            Some(op) if op.direction == Direction::Send => format!("the sending of {}", op.label()),
            Some(op) => format!("the receiving of {}", op.label()),
            None => "a send or receive".into(),
        }
    }

    fn post(&mut self, op: P2pOp) -> Result<(), Fault> {
        self.link_set.note_progress();
        self.p2p_trace.posted(&op);
        let rank = self.link_set.connections.rank;
        let label = op.label();
        if op.direction == Direction::Receive {
            match self.early.iter().position(|early| op.accepts(early.peer, early.label)) {
                Some(index) => return self.early.remove(index).map_or(Ok(()), |early| self.hand_over(early, op)),
                None => self.receives.push(op),
            }
        } else if op.peer == Some(rank) {
            // SAFETY: it is a send, and is delivered only afterwards.
            self.keep(UnexpectedMessage { peer: rank, label, contents: unsafe { op.contents() }.to_vec() })?;
            self.complete(op, rank);
        } else {
            self.sends.push((op, false));
        }
        Ok(())
    }

    fn pass(&mut self) -> Result<(), Fault> {
        self.link_set.begin_pass();
        let mut index = 0;
        while let Some((op, is_taken)) = self.sends.get_mut(index) {
            let (op, peer) = (*op, op.peer.expect("a send has a peer"));
            let send = |link: &mut dyn Link| {
                // SAFETY: it is a send, and is delivered only afterwards.
                *is_taken = *is_taken || link.send(op.label().encode(false), unsafe { op.contents() }, true)?;
                Ok((link.flush()? && *is_taken).then_some(()))
            };
            if self.link_set.attempt(peer, Direction::Send, send)?.is_some() {
                self.sends.remove(index);
                self.complete(op, peer);
            } else {
                index += 1;
            }
        }

        let (rank, ranks) = (self.link_set.connections.rank, self.tallies.len());
        let named = self.receives.iter().filter_map(|op| op.peer).chain(self.arriving.keys().copied());
        let mut peers: Vec<usize> = named.collect();
        if self.receives.iter().any(|op| op.peer.is_none()) {
            peers.extend(0..ranks);
        }
        for peer in peers {
            if peer == rank || self.finished.contains(&peer) {
                continue;
            }
            match self.read_from(peer) {
                Err(Fault::Link(_, Errno::EPIPE))
                    if !self.arriving.contains_key(&peer) && !self.link_set.connections.has_died(peer) =>
                {
                    self.finished.insert(peer);
                }
                outcome => outcome?,
            }
        }
        self.refuse_hopeless_receives();
        self.link_set.flush().map(drop)
    }

    /// Programs leave receives open when they end, so these fail alone.
    fn refuse_hopeless_receives(&mut self) {
        let last = self.finished.first().copied().filter(|_| self.finished.len() == self.tallies.len() - 1);
        self.receives.retain(|op| {
            let Some(peer) = op.peer.or(last).filter(|peer| self.finished.contains(peer)) else { return true };
            let error = self.link_set.connections.explain_loss(peer, &format!("the receiving of {}", op.label()));
            self.deliveries.push_back(Completion { op_id: op.op_id, peer: Err(error) });
            false
        });
    }

    fn read_from(&mut self, peer: usize) -> Result<(), Fault> {
        if !self.arriving.contains_key(&peer) {
            if !self.receives.iter().any(|op| op.peer.is_none_or(|wanted| wanted == peer)) {
                return Ok(());
            }
            let Some(header) = self.link_set.attempt(peer, Direction::Receive, |link| link.header())? else {
                return Ok(());
            };
            let (label, _) = Label::decode(header.label);
            let arriving = match self.claim(peer, label) {
                Some(op) => self.check(op, peer, label).map(|()| Arriving::Awaited(op))?,
                None => Arriving::UnexpectedMessage(UnexpectedMessage { peer, label, contents: vec![0; header.bytes] }),
            };
            self.p2p_trace.arriving(peer);
            self.arriving.insert(peer, arriving);
        }
        let into = match self.arriving.get_mut(&peer).expect("it was just put there") {
            // SAFETY: it is a receive, and is delivered only afterwards.
            Arriving::Awaited(op) => unsafe { op.space() },
            Arriving::UnexpectedMessage(early) => &mut early.contents,
        };
        let received = self.link_set.attempt(peer, Direction::Receive, |link| Ok(link.receive(into)?.then_some(())))?;
        match received.and_then(|()| self.arriving.remove(&peer)) {
            Some(Arriving::Awaited(op)) => self.complete(op, peer),
            Some(Arriving::UnexpectedMessage(early)) => self.keep(early)?,
            None => {}
        }
        Ok(())
    }

    fn claim(&mut self, peer: usize, label: Label) -> Option<P2pOp> {
        self.receives.iter().position(|op| op.accepts(peer, label)).map(|index| self.receives.remove(index))
    }

    fn check(&self, op: P2pOp, peer: usize, theirs: Label) -> Result<(), Fault> {
        let ours = op.label();
        if ours == theirs { Ok(()) } else { Err(ours.difference(self.link_set.connections.rank, peer, theirs).into()) }
    }

    fn keep(&mut self, early: UnexpectedMessage) -> Result<(), Fault> {
        match self.claim(early.peer, early.label) {
            Some(op) => self.hand_over(early, op)?,
            None => self.early.push_back(early),
        }
        Ok(())
    }

    fn hand_over(&mut self, early: UnexpectedMessage, op: P2pOp) -> Result<(), Fault> {
        self.check(op, early.peer, early.label)?;
        // SAFETY: it is a receive, and is delivered only afterwards.
        unsafe { op.space() }.copy_from_slice(&early.contents);
        self.complete(op, early.peer);
        Ok(())
    }

    fn complete(&mut self, op: P2pOp, peer: usize) {
        self.tallies[peer][op.direction as usize] += 1;
        self.p2p_trace.delivered(&op, peer);
        self.deliveries.push_back(Completion { op_id: op.op_id, peer: Ok(peer) });
    }
}
