//! Extends the lanes of sends, receives and algorithm files to peers on other nodes.
//!
//! Kernels treat a distant peer like a near one, but its lanes and flags are in pinned memory. A thread sends each flag
//! that they set, with the lane's data, to the peer's thread, which sets it there.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use rsrun_sys::record::{self, Operation, Record, Venue};
use rsrun_sys::shared_memory::SharedMemory;

use crate::cuda::flags::{FlagKind, PeerFlags, let_streams_through, mark_slots_free};
use crate::cuda::inbox::PeerRegion;
use crate::cuda::peer_addresses::PeerAddresses;
use crate::tracer::Tracer;
use crate::transport::{Connections, Link, Purpose};
use crate::wait::Backoff;
use crate::{Error, Result, in_background};

/// Nothing wakes the thread when a kernel sets a flag. It sleeps for a tenth of its idle time, up to this.
const LONGEST_SLEEP: Duration = Duration::from_micros(500);
const FLAGS_BYTES: usize = (2 * size_of::<PeerFlags>()).next_multiple_of(4096);

/// The flags that our kernels await and those that they set, our region for the peer, and its region for us.
pub struct DistantPeer {
    pub memory: Arc<SharedMemory>,
    pub rank: usize,
    region: PeerRegion,
    /// Why it counts as gone, unless it has closed its connection.
    pub failure: OnceLock<Error>,
}

impl DistantPeer {
    pub fn new(rank: usize, region: PeerRegion) -> Result<DistantPeer> {
        let memory = Arc::new(SharedMemory::create(FLAGS_BYTES + 2 * region.bytes())?);
        let peer = DistantPeer { memory, rank, region, failure: OnceLock::new() };
        mark_slots_free(&peer.flags()[0]);
        Ok(peer)
    }

    /// For one who has the memory at `start`.
    pub fn addresses(&self, start: u64) -> PeerAddresses {
        let outgoing = start + FLAGS_BYTES as u64;
        PeerAddresses {
            rank: self.rank,
            place: None,
            region: self.region,
            outgoing,
            incoming: outgoing + self.region.bytes() as u64,
            own_flags: start,
            its_flags: start + size_of::<PeerFlags>() as u64,
        }
    }

    /// A kernel that still needs the peer then makes a report.
    pub fn mark_gone(&self) {
        let_streams_through(self.flags()[0].as_flattened());
    }

    fn flags(&self) -> &[PeerFlags; 2] {
        // SAFETY: they are at the start of the mapping, and hold only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// A frame's data in one of the regions, if it fits its lane.
    fn data(&self, region: impl Fn(PeerAddresses) -> u64, frame: &LaneHeader) -> nix::Result<*mut [u8]> {
        let start = self.region.offset(frame.slot.min(self.region.slots));
        if frame.slot >= self.region.slots || frame.bytes > self.region.offset(frame.slot + 1) - start {
            return Err(Errno::EPROTO);
        }
        let region = region(self.addresses(self.memory.as_ptr() as u64)) as usize;
        Ok(std::ptr::slice_from_raw_parts_mut((region + start) as *mut u8, frame.bytes))
    }
}

/// Only ever grows.
pub type DistantPeers = Arc<Mutex<Vec<Arc<DistantPeer>>>>;

/// The thread ends when the connections are aborted.
pub fn start(peers: DistantPeers, connections: Arc<Connections>, tracer: Tracer) -> Result<()> {
    in_background("rsrun-lanes", move || {
        let mut carriers = Vec::<Carrier>::new();
        let mut known = 0;
        let mut backoff = Backoff::default();
        while connections.limits.check_not_aborted().is_ok() {
            let new = peers.lock().unwrap()[known..].to_vec();
            known += new.len();
            carriers.extend(new.into_iter().map(Carrier::new));
            let mut is_busy = false;
            carriers.retain_mut(|carrier| {
                let progress = carrier.progress(&connections, &tracer);
                is_busy |= progress.unwrap_or(false);
                progress.inspect_err(|_| carrier.give_up()).is_ok()
            });
            if is_busy {
                backoff.reset();
            } else if !backoff.stay_awake() {
                std::thread::sleep((backoff.waited() / 10).min(LONGEST_SLEEP));
                // A link over RDMA looks for its peer's end only then.
                carriers.iter_mut().flat_map(Carrier::links).for_each(|link| link.disarm());
            }
        }
    })
}

#[derive(Clone, Copy)]
struct LaneHeader {
    kind: FlagKind,
    slot: usize,
    signature: u64,
    bytes: usize,
}

/// The thread's work for one peer. Each side dials the link that it sends on.
struct Carrier {
    peer: Arc<DistantPeer>,
    outgoing: Option<Box<dyn Link>>,
    incoming: Option<Box<dyn Link>>,
    queue: VecDeque<LaneHeader>,
    /// The slots that the link has taken, but may not have sent.
    unflushed: Vec<usize>,
    /// Of the frame that is being received.
    arrival: Option<Record>,
}

impl Carrier {
    fn new(peer: Arc<DistantPeer>) -> Carrier {
        Carrier { peer, outgoing: None, incoming: None, queue: VecDeque::new(), unflushed: Vec::new(), arrival: None }
    }

    fn links(&mut self) -> impl Iterator<Item = &mut Box<dyn Link>> {
        self.outgoing.iter_mut().chain(&mut self.incoming)
    }

    /// Returns whether anything has moved. An error ends the work.
    fn progress(&mut self, connections: &Connections, tracer: &Tracer) -> nix::Result<bool> {
        for kind in [FlagKind::Filled, FlagKind::Free] {
            // No kernel sets a flag again before the peer has answered it.
            for (slot, flag) in self.peer.flags()[1][kind as usize][..self.peer.region.slots].iter().enumerate() {
                if flag.set.load(Acquire) != 0 {
                    flag.set.store(0, Relaxed);
                    let signature = flag.signature.load(Relaxed);
                    let bytes = flag.bytes.load(Relaxed) as usize;
                    self.queue.push_back(LaneHeader { kind, slot, signature, bytes });
                }
            }
        }
        match self.open(connections) {
            Ok(true) => {}
            Ok(false) => return Err(Errno::EPIPE),
            Err(error) => {
                let _ = self.peer.failure.set(error);
                return Err(Errno::EIO);
            }
        }
        while self.receive(tracer)? {}
        // What a peer has sent before its end counts, so only reading may find that end.
        match self.send() {
            Err(Errno::EPIPE) => (self.outgoing, self.queue) = (None, VecDeque::new()),
            outcome => outcome?,
        }
        Ok(self.links().map(|link| link.take_progress()).filter(|&has_moved| has_moved).count() > 0)
    }

    /// Returns false if the peer has gone without having dialled.
    fn open(&mut self, connections: &Connections) -> Result<bool> {
        let rank = self.peer.rank;
        if self.outgoing.is_none() && !self.queue.is_empty() {
            self.outgoing = connections.dial(rank, Purpose::Messages)?;
            if self.outgoing.is_none() {
                self.queue.clear();
            }
        }
        if self.incoming.is_none() {
            connections.watch(rank)?;
            let has_gone = connections.is_long_gone(rank);
            self.incoming = connections.answer(rank, Purpose::Messages)?;
            return Ok(self.incoming.is_some() || !has_gone);
        }
        Ok(true)
    }

    fn give_up(&mut self) {
        let failure = self.links().find_map(|link| link.failure());
        if let Some(failure) = failure {
            let _ = self.peer.failure.set(failure);
        }
        self.peer.mark_gone();
    }

    fn send(&mut self) -> nix::Result<()> {
        let Some(link) = &mut self.outgoing else { return Ok(()) };
        while let Some(frame) = self.queue.front() {
            // SAFETY: no kernel writes the slot until the peer has freed it.
            let data = unsafe { &*self.peer.data(|addresses| addresses.outgoing, frame)? };
            if !link.send([frame.kind as u64, frame.slot as u64, frame.signature], data, false)? {
                break;
            }
            self.unflushed.extend((frame.kind == FlagKind::Filled).then_some(frame.slot));
            self.queue.pop_front();
        }
        if link.flush()? {
            let free = &self.peer.flags()[0][FlagKind::Free as usize];
            self.unflushed.drain(..).for_each(|slot| free[slot].delivered.store(1, Release));
        }
        Ok(())
    }

    /// Returns whether a frame has come whole.
    fn receive(&mut self, tracer: &Tracer) -> nix::Result<bool> {
        let Some(link) = &mut self.incoming else { return Ok(false) };
        let Some(header) = link.header()? else { return Ok(false) };
        let [kind, slot, signature] = header.label;
        let kind = if kind == FlagKind::Filled as u64 { FlagKind::Filled } else { FlagKind::Free };
        let frame = LaneHeader { kind, slot: slot as usize, signature, bytes: header.bytes };
        let began =
            || Record { peer: self.peer.rank as u32, ..tracer.call(0, Operation::Messages, Venue::Relay, frame.bytes) };
        let arrival = *self.arrival.get_or_insert_with(began);
        // SAFETY: no kernel reads the slot until its flag is set below.
        if !link.receive(unsafe { &mut *self.peer.data(|addresses| addresses.incoming, &frame)? })? {
            return Ok(false);
        }
        self.arrival = None;
        if frame.bytes > 0 {
            tracer.write(&[tracer.until_now(arrival, record::Kind::Receive)]);
        }
        let flag = &self.peer.flags()[0][kind as usize][frame.slot];
        if kind == FlagKind::Free {
            // The peer has the data. Later, a kernel may have filled the slot again.
            self.unflushed.retain(|&slot| slot != frame.slot);
            flag.delivered.store(1, Release);
        }
        flag.signature.store(signature, Relaxed);
        flag.set.store(1, Release);
        Ok(true)
    }
}
