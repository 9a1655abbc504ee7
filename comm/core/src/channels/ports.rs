//! Carries out what kernels ask of port channels. One thread sends, and another receives.
//!
//! A put travels in pieces, each a header and then its data, through pinned staging memory at both ends. A signal is a
//! header alone. It takes the same way, so it cannot overtake a put.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::memory::{ChannelMemory, Copier};
use super::state::{MAX_CHANNELS, PUT, PortRequest, QUEUE_SLOTS, SIGNAL};
use crate::host::{HostExecutor, UNTRACED_TAG};
use crate::{Direction, Error, ErrorKind, P2pOp, Result};

const PIECE_BYTES: usize = 256 << 10;
const DATA_OFFSET: usize = 4096;
const SLOT_BYTES: usize = DATA_OFFSET + PIECE_BYTES;
/// They are followed by a slot for receiving from each rank. An operation's id is its slot.
const SEND_SLOTS: usize = 8;
/// Nothing wakes the sender when a kernel makes a request. It sleeps for a tenth of its idle time, within these.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

#[repr(C)]
#[derive(Clone, Copy)]
struct PortHeader {
    /// An offset in the buffer, or a signal's channel.
    to: u64,
    /// 0 for a signal.
    bytes: u64,
}

pub fn staging_bytes(ranks: usize) -> usize {
    (SEND_SLOTS + ranks) * SLOT_BYTES
}

pub struct Ports {
    // It comes first, so that it is dropped before the memory that its operations use.
    pub host: HostExecutor,
    pub memory: ChannelMemory,
    /// For each slot, how many of its messages are still being sent.
    unsent: [AtomicU8; SEND_SLOTS],
    /// After this nothing moves. It is an error only for a kernel that waits on a port channel.
    pub failure: OnceLock<Error>,
}

impl Ports {
    pub fn new(host: HostExecutor, memory: ChannelMemory) -> Ports {
        Ports { host, memory, unsent: Default::default(), failure: OnceLock::new() }
    }

    /// Whether all that kernels have asked for has left this rank.
    pub fn is_drained(&self) -> bool {
        self.next_request().is_none() && self.is_all_sent()
    }

    /// Returns only after an abort or a failure.
    pub fn send_requests(&self, copier: &Copier) -> Result<()> {
        let mut slots = (0..SEND_SLOTS).cycle();
        let mut free_slot = || {
            let slot = slots.next().unwrap_or_default();
            self.wait_for(|| (self.unsent[slot].load(Acquire) == 0).then_some(slot))
        };
        loop {
            let request = self.wait_for(|| self.next_request())?;
            let [to, from, bytes] = [&request.to, &request.from, &request.bytes].map(|word| word.load(Relaxed));
            let peer = request.peer.load(Relaxed) as usize;
            match request.action.load(Relaxed) {
                PUT => {
                    self.check_bounds(from, bytes)?;
                    for done in (0..bytes).step_by(PIECE_BYTES) {
                        let slot = free_slot()?;
                        let bytes = (bytes - done).min(PIECE_BYTES as u64);
                        // SAFETY: the source is in the buffer, and the slot is free.
                        unsafe { copier.read(self.data(slot), self.memory.buffer() + from + done, bytes as usize) }?;
                        self.send(slot, peer, PortHeader { to: to.wrapping_add(done), bytes })?;
                    }
                }
                SIGNAL => self.send(free_slot()?, peer, PortHeader { to, bytes: 0 })?,
                _flush => self.wait_for(|| self.is_all_sent().then_some(()))?,
            }
            self.memory.host_state().requests_done.fetch_add(1, Release);
        }
    }

    /// Returns once the executor is closed or has failed. Sends make progress only while this runs.
    pub fn receive(&self, copier: &Copier) -> Result<()> {
        let expect_header = |peer| self.post(Direction::Receive, SEND_SLOTS + peer, peer, None);
        (0..self.host.ranks()).filter(|&peer| peer != self.host.rank()).try_for_each(expect_header)?;
        let mut expects_data = vec![false; self.host.ranks()];
        while let Some(completion) = self.host.deliver()? {
            let slot = completion.op_id as usize;
            if let Some(unsent) = self.unsent.get(slot) {
                completion.peer?;
                unsent.fetch_sub(1, Release);
                continue;
            }
            // A peer may leave in good order.
            let Ok(peer) = completion.peer else { continue };
            // SAFETY: the slot's receive is complete.
            let PortHeader { to, bytes } = unsafe { self.header(slot).read() };
            if std::mem::take(&mut expects_data[peer]) {
                // SAFETY: the range was checked when the header came.
                unsafe { copier.write(self.memory.buffer() + to, self.data(slot), bytes as usize) }?;
            } else if bytes == 0 && to < MAX_CHANNELS as u64 {
                self.memory.host_state().port_signals[peer][to as usize].fetch_add(1, Release);
            } else if (1..=PIECE_BYTES as u64).contains(&bytes) {
                self.check_bounds(to, bytes)?;
                expects_data[peer] = true;
                self.post(Direction::Receive, slot, peer, Some(bytes))?;
                continue;
            } else {
                return Err(ErrorKind::Remote.because(format!("rank {peer} has sent a garbled request")));
            }
            expect_header(peer)?;
        }
        Ok(())
    }

    fn next_request(&self) -> Option<&PortRequest> {
        let state = self.memory.host_state();
        let done = state.requests_done.load(Acquire);
        Some(&state.requests[done as usize % QUEUE_SLOTS]).filter(|request| request.number.load(Acquire) == done + 1)
    }

    fn is_all_sent(&self) -> bool {
        self.unsent.iter().all(|unsent| unsent.load(Acquire) == 0)
    }

    fn send(&self, slot: usize, peer: usize, header: PortHeader) -> Result<()> {
        // SAFETY: the slot is free.
        unsafe { self.header(slot).write(header) };
        let has_data = header.bytes > 0;
        self.unsent[slot].store(1 + u8::from(has_data), Relaxed);
        self.post(Direction::Send, slot, peer, None)?;
        if has_data { self.post(Direction::Send, slot, peer, Some(header.bytes)) } else { Ok(()) }
    }

    /// For the slot's data if that has a size, and else for its header.
    fn post(&self, direction: Direction, slot: usize, peer: usize, data_bytes: Option<u64>) -> Result<()> {
        let (tag, buffer, bytes) = match data_bytes {
            Some(bytes) => (0, self.data(slot) as usize, bytes as usize),
            None => (UNTRACED_TAG, self.header(slot) as usize, size_of::<PortHeader>()),
        };
        let op = P2pOp { op_id: slot as u64, direction, peer: Some(peer), tag, buffer, bytes, data_type: None };
        // SAFETY: the slot outlives the executor, and is not used again before its delivery.
        unsafe { self.host.post(op) }
    }

    fn header(&self, slot: usize) -> *mut PortHeader {
        self.memory.staging().wrapping_add(slot * SLOT_BYTES).cast()
    }

    fn data(&self, slot: usize) -> *mut u8 {
        self.header(slot).cast::<u8>().wrapping_add(DATA_OFFSET)
    }

    /// The kernel has checked it too, but a stray write may have changed its request.
    fn check_bounds(&self, offset: u64, bytes: u64) -> Result<()> {
        if offset.checked_add(bytes).is_some_and(|end| end <= self.memory.head.bytes) {
            return Ok(());
        }
        Err(ErrorKind::InvalidArgument.because(format!("a put of {bytes} bytes at offset {offset} leaves the buffer")))
    }

    fn wait_for<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            if self.memory.host_state().has_been_aborted() || self.failure.get().is_some() {
                return Err(ErrorKind::InvalidUsage.because("the port channels have stopped"));
            }
            match (look(), start.elapsed() / 10) {
                (Some(found), _) => return Ok(found),
                (None, sleep) if sleep < SHORTEST_SLEEP => std::thread::yield_now(),
                (None, sleep) => std::thread::sleep(sleep.min(LONGEST_SLEEP)),
            }
        }
    }
}
