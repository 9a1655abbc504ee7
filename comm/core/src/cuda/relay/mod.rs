//! Carries slots and flags between nodes, over the links that the host uses too.
//!
//! Kernels treat a distant peer like a near one, but what they write for it goes to a proxy buffer in pinned memory. A
//! thread sends each flag that they set, with the slot's data, to the peer's thread, which sets it on the real flag table.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, ppoll};
use rsrun_sys::record::{self, Operation, Record, Venue};
use rsrun_sys::shared_memory::SharedMemory;

use super::agree_on_success;
use super::flags::{FlagKind, FlagTable, PeerFlags};
use super::inbox::PeerRegion;
use crate::host::HostExecutor;
use crate::tracer::Tracer;
use crate::transport::{Connections, Link, Purpose};
use crate::wait::poll_until;
use crate::{Direction, ErrorKind, Result, in_background};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);
/// Nothing wakes the thread when a kernel sets a flag. It sleeps for a tenth of its idle time, up to this.
const LONGEST_SLEEP: Duration = Duration::from_micros(500);
const PROXY_FLAGS_BYTES: usize = size_of::<PeerFlags>().next_multiple_of(4096);

/// The flags that our kernels set for a distant peer, our region for it, and its region for us.
pub struct ProxyBuffer {
    pub memory: Arc<SharedMemory>,
    peer: usize,
    peer_region: PeerRegion,
}

impl ProxyBuffer {
    pub fn new(peer: usize, peer_region: PeerRegion) -> Result<ProxyBuffer> {
        let memory = Arc::new(SharedMemory::create(PROXY_FLAGS_BYTES + 2 * peer_region.bytes())?);
        Ok(ProxyBuffer { memory, peer, peer_region })
    }

    pub fn outgoing(&self) -> usize {
        PROXY_FLAGS_BYTES
    }

    pub fn incoming(&self) -> usize {
        PROXY_FLAGS_BYTES + self.peer_region.bytes()
    }

    fn flags(&self) -> &PeerFlags {
        // SAFETY: they are at the start of the mapping, and hold only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// A frame's data in one of the regions, if it fits its slot.
    fn data(&self, peer_region: usize, frame: &Frame) -> nix::Result<*mut [u8]> {
        let slot = frame.slot as usize;
        let start = self.peer_region.offset(slot.min(self.peer_region.slots));
        if slot >= self.peer_region.slots || frame.bytes > self.peer_region.offset(slot + 1) - start {
            return Err(Errno::EPROTO);
        }
        Ok(std::ptr::slice_from_raw_parts_mut(self.memory.as_ptr().wrapping_add(peer_region + start), frame.bytes))
    }
}

/// All ranks call this together. The thread ends when the flag table is aborted or dropped.
pub fn start(proxy_buffers: Vec<ProxyBuffer>, flag_table: &Arc<FlagTable>, host: &mut HostExecutor) -> Result<()> {
    let connect = |proxy_buffer: ProxyBuffer| {
        let link = open_link(host.connections(), proxy_buffer.peer)?;
        let tracer = host.connections().tracer.clone();
        Ok(Connection { proxy_buffer, link, queue: VecDeque::new(), is_flushed: true, arrival: None, tracer })
    };
    let connections = proxy_buffers.into_iter().map(connect).collect::<Result<Vec<_>>>();
    let flag_table = Arc::downgrade(flag_table);
    let started =
        connections.and_then(|connections| in_background("rsrun-relay", move || run(connections, &flag_table)));
    agree_on_success(host, started)
}

fn open_link(connections: &Connections, peer: usize) -> Result<Box<dyn Link>> {
    let mut link = Ok(None);
    if peer < connections.rank {
        link = connections.dial(peer, Purpose::Relay);
    } else {
        connections.watch(peer)?;
        poll_until(CONNECT_TIMEOUT, || {
            link = connections.limits.check_not_aborted().and_then(|()| connections.answer(peer, Purpose::Relay));
            !matches!(link, Ok(None)) || connections.is_long_gone(peer)
        });
    }
    link?.ok_or_else(|| ErrorKind::Remote.because(format!("rank {peer} has not connected its GPU")))
}

fn run(mut connections: Vec<Connection>, flag_table: &Weak<FlagTable>) {
    let mut last_busy = Instant::now();
    let mut is_armed = false;
    while let Some(flag_table) =
        flag_table.upgrade().filter(|flag_table| !flag_table.is_aborted() && !connections.is_empty())
    {
        let mut busy = false;
        connections.retain_mut(|connection| {
            let progress = connection.progress(&flag_table);
            busy |= progress.unwrap_or(false);
            progress.inspect_err(|&error| connection.give_up(error, &flag_table)).is_ok()
        });
        if busy {
            last_busy = Instant::now();
            is_armed = false;
        } else if !is_armed {
            connections.iter_mut().for_each(|connection| connection.link.arm());
            is_armed = true;
        } else {
            let mut descriptors: Vec<PollFd> = connections.iter().flat_map(Connection::descriptors).collect();
            let _ = ppoll(&mut descriptors, Some((last_busy.elapsed() / 10).min(LONGEST_SLEEP).into()), None);
            connections.iter_mut().for_each(|connection| connection.link.disarm());
            is_armed = false;
        }
    }
}

const FILLED: u64 = FlagKind::Filled as u64;
const FREE: u64 = FlagKind::Free as u64;
/// The answer to `FILLED`, from the relay and not from the GPU.
const DELIVERED: u64 = 2;

#[derive(Clone, Copy)]
struct Frame {
    kind: u64,
    slot: u64,
    signature: u64,
    bytes: usize,
}

struct Connection {
    proxy_buffer: ProxyBuffer,
    link: Box<dyn Link>,
    queue: VecDeque<Frame>,
    is_flushed: bool,
    /// Of the frame that is being received.
    arrival: Option<Record>,
    tracer: Tracer,
}

impl Connection {
    fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sending = (!self.queue.is_empty() || !self.is_flushed).then_some(Direction::Send);
        sending.into_iter().chain([Direction::Receive]).map(|direction| self.link.descriptor(direction))
    }

    /// Returns whether anything has moved. An error ends the connection.
    fn progress(&mut self, flag_table: &FlagTable) -> nix::Result<bool> {
        for kind in [FILLED, FREE] {
            // No kernel sets a flag again before the peer has answered it.
            for (slot, flag) in self.proxy_buffer.flags()[kind as usize].iter().enumerate() {
                if flag.set.load(Acquire) != 0 {
                    flag.set.store(0, Relaxed);
                    let signature = flag.signature.load(Relaxed);
                    let bytes = flag.bytes.load(Relaxed) as usize;
                    self.queue.push_back(Frame { kind, slot: slot as u64, signature, bytes });
                }
            }
        }
        while self.receive(flag_table)? {}
        // What a peer has sent before its end counts, so only reading may find that end.
        match self.send() {
            Err(Errno::EPIPE) => self.is_flushed = false,
            outcome => outcome?,
        }
        Ok(self.link.take_progress())
    }

    fn give_up(&self, error: Errno, flag_table: &FlagTable) {
        if let Some(failure) = self.link.failure().filter(|_| error == Errno::EIO) {
            let _ = flag_table.broken_link.set((self.proxy_buffer.peer, failure));
        }
        flag_table.mark_gone(self.proxy_buffer.peer);
    }

    fn send(&mut self) -> nix::Result<()> {
        while let Some(frame) = self.queue.front() {
            // SAFETY: no kernel writes the slot until the peer has freed it.
            let data = unsafe { &*self.proxy_buffer.data(self.proxy_buffer.outgoing(), frame)? };
            if !self.link.send([frame.kind, frame.slot, frame.signature], data, false)? {
                break;
            }
            self.queue.pop_front();
        }
        self.is_flushed = self.link.flush()?;
        Ok(())
    }

    /// Returns whether a frame has come whole.
    fn receive(&mut self, flag_table: &FlagTable) -> nix::Result<bool> {
        let Some(header) = self.link.header()? else { return Ok(false) };
        let [kind, slot, signature] = header.label;
        let frame = Frame { kind, slot, signature, bytes: header.bytes };
        let peer = self.proxy_buffer.peer;
        let began =
            || Record { peer: peer as u32, ..self.tracer.call(0, Operation::Messages, Venue::Relay, frame.bytes) };
        let arrival = *self.arrival.get_or_insert_with(began);
        // SAFETY: no kernel reads the slot until its flag is set below.
        let room = unsafe { &mut *self.proxy_buffer.data(self.proxy_buffer.incoming(), &frame)? };
        if !self.link.receive(room)? {
            return Ok(false);
        }
        self.arrival = None;
        if frame.bytes > 0 {
            self.tracer.write(&[self.tracer.until_now(arrival, record::Kind::Receive)]);
        }
        let flag_kind = if kind == FILLED { FlagKind::Filled } else { FlagKind::Free };
        let flag = &flag_table.flags(peer)[flag_kind as usize][slot as usize];
        flag.signature.store(signature, Relaxed);
        if kind == DELIVERED { &flag.delivered } else { &flag.set }.store(1, Release);
        if kind == FILLED {
            self.queue.push_back(Frame { kind: DELIVERED, bytes: 0, ..frame });
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
