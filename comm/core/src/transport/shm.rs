//! A link within a node: for each direction, a ring of slots and a ring of bytes in memory that has no name.
//!
//! A slot is one cache line. It holds a header and a very short payload, or stands for the next piece of the byte
//! ring, or lends the payload, which the peer then copies straight from the sender's process. The writer stamps a
//! slot with a release store when it is filled, and the reader counts it as taken with another when it is done with
//! it; each side acquires the other's store before it touches the slot or its bytes.
//!
//! The socket over which the memory was passed stays open, to wake a sleeping peer and to show that it has died.

use std::cell::UnsafeCell;
use std::io::{self, IoSliceMut};
use std::mem::take;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::random;
use rsrun_sys::shared_memory::{Advice, MmapRaw, SharedMemory};

use super::{FrameHeader, Link, socket};
use crate::Direction;

const SLOTS: u32 = 32;
const INLINE_BYTES: usize = 24;
const LINE_BYTES: usize = 64;
const WINDOWS_IN_RING: usize = 4;
/// From here on, one copy and a system call beat two copies.
const LOAN_BYTES: usize = 256 << 10;
/// A rank looks at its other links, and at the abort flag, after borrowing this much.
const BORROW_STEP_BYTES: usize = 8 << 20;
/// In place of a slot's length. The slot then holds the payload's address.
const LOAN: u32 = u32::MAX;

#[repr(C, align(64))]
struct MessageSlot {
    /// How many slots had been written, this one included.
    stamp: AtomicU32,
    contents: UnsafeCell<Contents>,
}

#[repr(C, packed(4))]
#[derive(Clone, Copy)]
struct Contents {
    bytes: u32,
    header: FrameHeader,
    inline: [u8; INLINE_BYTES],
}

/// Two lines, because CPUs fetch them in pairs.
#[repr(C, align(128))]
struct CachePadded<T>(T);

/// What one of the two ranks writes.
#[repr(C)]
struct RingEnd {
    slots: [MessageSlot; SLOTS as usize],
    /// Of the peer's slots.
    taken: CachePadded<AtomicU32>,
    state: CachePadded<EndState>,
}

#[repr(C)]
struct EndState {
    /// The peer clears it when it rings.
    sleeping: AtomicBool,
    closed: AtomicBool,
    borrows: AtomicBool,
    /// A random number, and its address in this rank's process. Reading it there proves that loans work.
    proof: AtomicU64,
    proof_address: AtomicUsize,
}

const RINGS_START: usize = (2 * size_of::<RingEnd>()).next_multiple_of(4096);

pub struct ShmLink {
    socket: PrivateFd,
    memory: MmapRaw,
    /// Ours: 0 for the rank that made the memory, else 1.
    side: usize,
    ring_bytes: usize,
    written: u32,
    /// What the peer had taken when we last looked.
    known_taken: u32,
    /// Positions in a byte ring only grow. These are the next one to write, and what it was before each slot.
    write_position: usize,
    positions: [usize; SLOTS as usize],
    /// Of the frame that is being sent.
    sent: usize,
    is_lending: bool,
    taken: u32,
    read_position: usize,
    received: usize,
    may_try_borrowing: bool,
    lender: Option<Pid>,
    has_hung_up: bool,
    has_news: bool,
    progress: bool,
}

impl ShmLink {
    /// Returns the memory, and the descriptor to pass to the peer.
    pub fn allocate(window: usize) -> io::Result<(MmapRaw, OwnedFd)> {
        Ok(SharedMemory::create(RINGS_START + 2 * WINDOWS_IN_RING * window)?.into_parts())
    }

    pub fn new(socket: PrivateFd, memory: MmapRaw, made_it: bool, single_copy: bool) -> ShmLink {
        let link = ShmLink {
            socket,
            ring_bytes: (memory.len() - RINGS_START) / 2,
            memory,
            side: usize::from(!made_it),
            written: 0,
            known_taken: 0,
            write_position: 0,
            positions: [0; SLOTS as usize],
            sent: 0,
            is_lending: false,
            taken: 0,
            read_position: 0,
            received: 0,
            may_try_borrowing: single_copy,
            lender: None,
            has_hung_up: false,
            has_news: false,
            progress: false,
        };
        let state = &link.ours().state.0;
        state.proof.store(random::word().unwrap_or(u64::MAX), Relaxed);
        state.proof_address.store(state.proof.as_ptr() as usize, Relaxed);
        link
    }

    fn sides(&self) -> &[RingEnd; 2] {
        // SAFETY: the mapping starts with them, zeros are valid, and all that changes is atomic or in a cell.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    fn ours(&self) -> &RingEnd {
        &self.sides()[self.side & 1]
    }

    fn theirs(&self) -> &RingEnd {
        &self.sides()[!self.side & 1]
    }

    /// Where a piece goes that follows `position`, and the position after it. A piece never wraps around.
    fn place(&self, side: usize, position: usize, bytes: usize) -> (*mut u8, usize) {
        let mask = self.ring_bytes - 1;
        let bytes = bytes.next_multiple_of(LINE_BYTES);
        let start = if (position & mask) + bytes > self.ring_bytes { (position | mask) + 1 } else { position };
        (self.memory.as_mut_ptr().wrapping_add(RINGS_START + side * self.ring_bytes + (start & mask)), start + bytes)
    }

    /// Read this before looking at the rings: a peer's last frames come before its end.
    fn has_gone(&self) -> bool {
        self.has_hung_up || self.theirs().state.0.closed.load(Acquire)
    }

    /// Looks at the peer's count only if the one that we know is not enough, because that line is in its cache.
    fn peer_has_taken(&mut self, enough: impl Fn(&Self) -> bool) -> nix::Result<bool> {
        if !enough(self) {
            let has_gone = self.has_gone();
            self.known_taken = self.theirs().taken.0.load(Acquire);
            if !enough(self) {
                return if has_gone { Err(Errno::EPIPE) } else { Ok(false) };
            }
        }
        Ok(true)
    }

    /// Fills a slot with `piece`, and says that it has `bytes`.
    fn put(&mut self, header: FrameHeader, bytes: u32, piece: &[u8]) -> nix::Result<bool> {
        let in_ring = if piece.len() > INLINE_BYTES { piece.len() } else { 0 };
        if in_ring > 0 && self.write_position == 0 {
            // One call is cheaper than a fault for each page, which is what a kernel that refuses it leaves us with.
            let _ = self.memory.advise_range(
                Advice::PopulateWrite,
                RINGS_START + self.side * self.ring_bytes,
                self.ring_bytes,
            );
        }
        let (address, end) = self.place(self.side, self.write_position, in_ring);
        let has_room = |link: &Self| match link.written.wrapping_sub(link.known_taken) {
            0 => true,
            SLOTS => false,
            _ => end - link.positions[(link.known_taken % SLOTS) as usize] <= link.ring_bytes,
        };
        if !self.peer_has_taken(has_room)? {
            return Ok(false);
        }
        let index = (self.written % SLOTS) as usize;
        let mut inline = [0; INLINE_BYTES];
        self.positions[index] = self.write_position;
        self.write_position = end;
        self.written = self.written.wrapping_add(1);
        let slot = &self.ours().slots[index];
        // SAFETY: the peer has taken what was in this slot and in these bytes.
        unsafe {
            piece.as_ptr().copy_to_nonoverlapping(if in_ring > 0 { address } else { inline.as_mut_ptr() }, piece.len());
            slot.contents.get().write(Contents { bytes, header, inline });
        }
        slot.stamp.store(self.written, Release);
        self.has_news = true;
        self.progress = true;
        Ok(true)
    }

    fn next(&self) -> nix::Result<Option<&Contents>> {
        let has_gone = self.has_gone();
        let slot = &self.theirs().slots[(self.taken % SLOTS) as usize];
        if slot.stamp.load(Acquire) == self.taken.wrapping_add(1) {
            // SAFETY: the peer leaves a stamped slot alone until we have taken it.
            return Ok(Some(unsafe { &*slot.contents.get() }));
        }
        if has_gone { Err(Errno::EPIPE) } else { Ok(None) }
    }

    /// Where a slot's bytes are, and the position in the ring after them.
    fn locate(&self, contents: &Contents) -> (*const u8, usize) {
        if contents.bytes == LOAN || contents.bytes as usize <= INLINE_BYTES {
            return (contents.inline.as_ptr(), self.read_position);
        }
        let (address, end) = self.place(1 - self.side, self.read_position, contents.bytes as usize);
        (address, end)
    }

    /// The kernel may forbid it, and in another namespace the peer's process id may mean someone else.
    fn try_borrowing(&mut self) {
        let state = &self.theirs().state.0;
        let mut proof = [0; 8];
        let peer = getsockopt(&self.socket, sockopt::PeerCredentials).map(|peer| Pid::from_raw(peer.pid())).ok();
        self.lender = peer.filter(|&peer| {
            read_from(peer, state.proof_address.load(Relaxed), &mut proof)
                && proof == state.proof.load(Relaxed).to_ne_bytes()
        });
        self.ours().state.0.borrows.store(self.lender.is_some(), Relaxed);
    }

    fn borrow(&mut self, address: usize, into: &mut [u8]) -> nix::Result<bool> {
        let start = self.received;
        let end = into.len().min(self.received + BORROW_STEP_BYTES);
        let was_read = self.lender.is_some_and(|lender| read_from(lender, address + start, &mut into[start..end]));
        // A lender that fails closes the link before its caller can change the payload.
        fence(SeqCst);
        if self.has_gone() {
            return Err(Errno::EPIPE);
        }
        self.received = end;
        self.progress = true;
        if !was_read {
            // Some kinds of memory cannot be read from outside. The peer sees this, and sends the frame again.
            self.ours().state.0.borrows.store(false, Relaxed);
        } else if end < into.len() {
            return Ok(false);
        }
        self.received = 0;
        self.release();
        Ok(was_read)
    }
}

fn read_from(process: Pid, base: usize, into: &mut [u8]) -> bool {
    let len = into.len();
    process_vm_readv(process, &mut [IoSliceMut::new(into)], &[RemoteIoVec { base, len }]) == Ok(len)
}

impl Link for ShmLink {
    fn send(&mut self, label: [u64; 3], payload: &[u8], may_lend: bool) -> nix::Result<bool> {
        let header = FrameHeader { label, bytes: payload.len() };
        let peer_borrows = |link: &Self| link.theirs().state.0.borrows.load(Relaxed);
        if may_lend && payload.len() >= LOAN_BYTES && !self.is_lending && self.sent == 0 && peer_borrows(self) {
            self.is_lending = self.put(header, LOAN, &(payload.as_ptr() as usize).to_ne_bytes())?;
            return Ok(false);
        }
        if self.is_lending {
            self.is_lending = !self.peer_has_taken(|link| link.known_taken == link.written)?;
            if self.is_lending || peer_borrows(self) {
                return Ok(!self.is_lending);
            }
        }
        loop {
            let piece = &payload[self.sent..payload.len().min(self.sent + self.ring_bytes / WINDOWS_IN_RING)];
            if !self.put(header, piece.len() as u32, piece)? {
                return Ok(false);
            }
            self.sent += piece.len();
            if self.sent == payload.len() {
                self.sent = 0;
                return Ok(true);
            }
        }
    }

    fn header(&mut self) -> nix::Result<Option<FrameHeader>> {
        Ok(self.next()?.map(|contents| contents.header))
    }

    fn view(&mut self) -> nix::Result<Option<usize>> {
        Ok(self.next()?.map(|contents| self.locate(contents).0 as usize))
    }

    fn release(&mut self) {
        self.read_position = self.locate(self.next().ok().flatten().expect("the header comes first")).1;
        self.taken = self.taken.wrapping_add(1);
        self.ours().taken.0.store(self.taken, Release);
        self.has_news = true;
        self.progress = true;
    }

    fn receive(&mut self, into: &mut [u8]) -> nix::Result<bool> {
        if into.len() >= LOAN_BYTES && take(&mut self.may_try_borrowing) {
            self.try_borrowing();
        }
        while let Some(contents) = self.next()? {
            if contents.bytes == LOAN {
                let address = usize::from_ne_bytes(*contents.inline.first_chunk().expect("an address fits"));
                return self.borrow(address, into);
            }
            let piece = &mut into[self.received..][..contents.bytes as usize];
            // SAFETY: the slot stands for that many bytes, which are ours until it is released.
            unsafe { self.locate(contents).0.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            self.received += piece.len();
            self.release();
            if self.received == into.len() {
                self.received = 0;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn flush(&mut self) -> nix::Result<bool> {
        if take(&mut self.has_news) {
            // With the fence in `arm`: either we see that the peer sleeps, or it sees our news before it does.
            fence(SeqCst);
            let sleeping = &self.theirs().state.0.sleeping;
            if sleeping.load(Relaxed) && sleeping.swap(false, Relaxed) {
                // A full socket wakes the peer as well, and a closed one is noticed by whoever waits.
                let _ = socket::send(&self.socket, [&[0], &[]]);
            }
        }
        Ok(true)
    }

    fn take_progress(&mut self) -> bool {
        take(&mut self.progress)
    }

    fn arm(&mut self) {
        self.ours().state.0.sleeping.store(true, Relaxed);
        fence(SeqCst);
    }

    fn descriptor(&self, _: Direction) -> PollFd<'_> {
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)
    }

    fn disarm(&mut self) {
        self.ours().state.0.sleeping.store(false, Relaxed);
        self.has_hung_up |= socket::receive(&self.socket, &mut [0; 256]).is_err();
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.ours().state.0.closed.store(true, SeqCst);
    }
}
