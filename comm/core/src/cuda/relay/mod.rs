//! Carries slots and flags between nodes, over TCP.
//!
//! Kernels treat a distant peer like a near one, but what they write for it goes to a proxy buffer in pinned memory. A
//! thread sends each flag that they set, with the slot's data, to the peer's thread, which sets it on the real flag table.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::record::{self, Operation, Record, Venue};
use rsrun_sys::shared_memory::SharedMemory;

use super::agree_on_success;
use super::flags::{FlagKind, FlagTable, PeerFlags};
use super::inbox::PeerRegion;
use crate::host::HostExecutor;
use crate::side_channel::SideChannel;
use crate::tracer::Tracer;
use crate::transport::socket;
use crate::wait::WaitLimits;
use crate::{Result, in_background};

const SUBJECT: &str = "connect its relay";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);
/// Nothing wakes the thread when a kernel sets a flag. It sleeps for a tenth of its idle time, up to this.
const LONGEST_SLEEP: Duration = Duration::from_micros(500);
/// Sockets and flags get their turns between pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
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

    /// The next piece of a frame's data in one of the regions, or `None` if the frame does not fit a slot.
    fn piece(&self, peer_region: usize, frame: &Frame, done: usize) -> Option<*mut [u8]> {
        let slot = frame.slot as usize;
        let bytes = frame.bytes as usize;
        let start = (slot < self.peer_region.slots).then(|| self.peer_region.offset(slot))?;
        let place = self.memory.as_ptr().wrapping_add(peer_region + start + done);
        let fits = bytes <= self.peer_region.offset(slot + 1) - start;
        fits.then(|| std::ptr::slice_from_raw_parts_mut(place, (bytes - done).min(PIECE_BYTES)))
    }
}

/// All ranks call this together. The thread ends when the flag table is aborted or dropped.
pub fn start(
    proxy_buffers: Vec<ProxyBuffer>,
    flag_table: &Arc<FlagTable>,
    host: &mut HostExecutor,
    limits: &WaitLimits,
) -> Result<()> {
    let rank = host.rank();
    let mut side_channel = SideChannel::open(host)?;
    let limits = WaitLimits { timeout: Some(CONNECT_TIMEOUT), ..limits.clone() };
    let tracer = host.connections().tracer.clone();
    let connect = |proxy_buffer: ProxyBuffer| {
        let socket = if proxy_buffer.peer < rank {
            side_channel.send(proxy_buffer.peer, SUBJECT, None, &limits)?
        } else {
            side_channel.receive(proxy_buffer.peer, SUBJECT, &limits)?.1
        };
        let queue = VecDeque::new();
        let header = Default::default();
        let tracer = tracer.clone();
        Ok(Connection { proxy_buffer, socket, queue, sent: 0, header, received: 0, arrival: Record::default(), tracer })
    };
    let connections = proxy_buffers.into_iter().map(connect).collect::<Result<Vec<_>>>();
    let flag_table = Arc::downgrade(flag_table);
    let started =
        connections.and_then(|connections| in_background("rsrun-relay", move || run(connections, &flag_table)));
    agree_on_success(host, started)
}

fn run(mut connections: Vec<Connection>, flag_table: &Weak<FlagTable>) {
    let mut last_busy = Instant::now();
    while let Some(flag_table) =
        flag_table.upgrade().filter(|flag_table| !flag_table.is_aborted() && !connections.is_empty())
    {
        let mut busy = false;
        connections.retain_mut(|connection| {
            let progress = connection.progress(&flag_table);
            busy |= progress.unwrap_or(false);
            progress.inspect_err(|_| flag_table.mark_gone(connection.proxy_buffer.peer)).is_ok()
        });
        if busy {
            last_busy = Instant::now();
            continue;
        }
        let mut sockets: Vec<PollFd> = connections.iter().map(Connection::interest).collect();
        let _ = ppoll(&mut sockets, Some((last_busy.elapsed() / 10).min(LONGEST_SLEEP).into()), None);
    }
}

const FILLED: u64 = FlagKind::Filled as u64;
const FREE: u64 = FlagKind::Free as u64;
/// The answer to `FILLED`, from the relay and not from the GPU.
const DELIVERED: u64 = 2;
const HEADER_BYTES: usize = 32;

/// A header, which `bytes` of data follow.
struct Frame {
    kind: u64,
    slot: u64,
    signature: u64,
    bytes: u64,
}

impl Frame {
    fn encode(&self) -> [[u8; 8]; 4] {
        [self.kind, self.slot, self.signature, self.bytes].map(u64::to_le_bytes)
    }

    fn decode(header: [[u8; 8]; 4]) -> Frame {
        let [kind, slot, signature, bytes] = header.map(u64::from_le_bytes);
        Frame { kind, slot, signature, bytes }
    }
}

struct Connection {
    proxy_buffer: ProxyBuffer,
    socket: PrivateFd,
    queue: VecDeque<Frame>,
    /// Of the first frame in the queue, with its header.
    sent: usize,
    header: [[u8; 8]; 4],
    received: usize,
    /// Of the frame that is being received.
    arrival: Record,
    tracer: Tracer,
}

/// Whether anything moved. An error ends the connection.
type Moved = nix::Result<bool>;

impl Connection {
    fn interest(&self) -> PollFd<'_> {
        let writing = if self.queue.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN | writing)
    }

    fn progress(&mut self, flag_table: &FlagTable) -> Moved {
        for kind in [FILLED, FREE] {
            // No kernel sets a flag again before the peer has answered it.
            for (slot, flag) in self.proxy_buffer.flags()[kind as usize].iter().enumerate() {
                if flag.set.load(Acquire) != 0 {
                    flag.set.store(0, Relaxed);
                    let signature = flag.signature.load(Relaxed);
                    let bytes = flag.bytes.load(Relaxed);
                    self.queue.push_back(Frame { kind, slot: slot as u64, signature, bytes });
                }
            }
        }
        Ok(self.receive(flag_table)? | self.send()?)
    }

    fn send(&mut self) -> Moved {
        let Some(frame) = self.queue.front() else { return Ok(false) };
        let header = frame.encode();
        let bytes = match self.sent.checked_sub(HEADER_BYTES) {
            None => &header.as_flattened()[self.sent..],
            // SAFETY: the piece is within the slot, which no kernel writes until the peer has freed it.
            Some(done) => unsafe {
                &*self.proxy_buffer.piece(self.proxy_buffer.outgoing(), frame, done).ok_or(Errno::EPROTO)?
            },
        };
        let count @ 1.. = socket::send(&self.socket, [bytes, &[]])? else { return Ok(false) };
        self.sent += count;
        if self.sent == HEADER_BYTES + frame.bytes as usize {
            self.queue.pop_front();
            self.sent = 0;
        }
        Ok(true)
    }

    fn receive(&mut self, flag_table: &FlagTable) -> Moved {
        let proxy_buffer = &self.proxy_buffer;
        let room = match self.received.checked_sub(HEADER_BYTES) {
            None => &mut self.header.as_flattened_mut()[self.received..],
            // SAFETY: the piece is within the slot, which no kernel reads until its flag is set below.
            Some(done) => unsafe {
                &mut *proxy_buffer
                    .piece(proxy_buffer.incoming(), &Frame::decode(self.header), done)
                    .ok_or(Errno::EPROTO)?
            },
        };
        let count @ 1.. = socket::receive(&self.socket, room)? else { return Ok(false) };
        self.received += count;
        let frame = Frame::decode(self.header);
        if self.received == HEADER_BYTES {
            let began = self.tracer.call(0, Operation::Messages, Venue::Relay, frame.bytes as usize);
            self.arrival = Record { peer: proxy_buffer.peer as u32, ..began };
        }
        if self.received.checked_sub(HEADER_BYTES) != Some(frame.bytes as usize) {
            return Ok(true);
        }
        self.received = 0;
        if frame.bytes > 0 {
            self.tracer.write(&[self.tracer.until_now(self.arrival, record::Kind::Receive)]);
        }
        let kind = if frame.kind == FILLED { FlagKind::Filled } else { FlagKind::Free };
        let flag = flag_table.flags(proxy_buffer.peer)[kind as usize].get(frame.slot as usize).ok_or(Errno::EPROTO)?;
        flag.signature.store(frame.signature, Relaxed);
        if frame.kind == DELIVERED { &flag.delivered } else { &flag.set }.store(1, Release);
        if frame.kind == FILLED {
            self.queue.push_back(Frame { kind: DELIVERED, bytes: 0, ..frame });
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
