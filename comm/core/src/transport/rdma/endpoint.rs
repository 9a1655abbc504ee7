//! What verbs and the plug-ins have in common: each end of a link has a ring of slots for each direction.

use std::os::fd::BorrowedFd;

use memmap2::{Advice, MmapOptions, MmapRaw};
use serde_json::Value;

use crate::Result;

/// As many as a plug-in must take at once.
pub const SLOTS: usize = 32;
/// Together they hold several round trips at the speed at which one core copies.
pub const SLOT_BYTES: usize = 32 << 10;
pub const RING_BYTES: usize = SLOTS * SLOT_BYTES;

/// The values are what one end tells the other.
pub trait RdmaProvider: Send + Sync {
    /// Such as `rxe0:1 and rxe1:1`.
    fn describe(&self) -> String;
    fn locked_bytes_per_link(&self) -> usize;
    /// The end that dials. It is to be given the answer by [`Endpoint::connect`].
    fn offer(&self) -> Result<(Box<dyn Endpoint>, Value)>;
    fn answer(&self, offer: Value) -> Result<(Box<dyn Endpoint>, Value)>;
}

/// Nothing waits, and only [`Endpoint::progress`] finds news.
pub trait Endpoint: Send {
    fn connect(&mut self, answer: Value) -> Result<()>;
    /// Whether the end that dials has seen the way work.
    fn is_ready(&self) -> bool;
    /// Such as `from rxe0:1 on node1 to rxe0:1 on node2`.
    fn describe(&self) -> String;
    /// Slots that came before an error can still be read.
    fn progress(&mut self) -> Result<()>;
    fn free_slot(&mut self) -> Option<&mut [u8]>;
    /// Sends the start of the free slot, which may not be empty.
    fn post(&mut self, bytes: usize);
    fn filled_slot(&mut self) -> Option<&[u8]>;
    fn release(&mut self);
    /// Whether what was posted needs no more help from this end.
    fn is_delivered(&self) -> bool;
    /// After [`Endpoint::arm`], news makes one of these readable until [`Endpoint::disarm`].
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
    fn arm(&mut self);
    fn disarm(&mut self);
}

/// The ring for sending, that for receiving, and then what else is to be registered.
pub struct Rings(MmapRaw);

impl Rings {
    pub fn new(extra_bytes: usize) -> Result<Rings> {
        let memory = MmapRaw::from(MmapOptions::new().len(2 * RING_BYTES + extra_bytes).map_anon()?);
        // Otherwise, before Linux 5.12, a write after a fork would move us to a copy that the adapter does not see.
        memory.advise(Advice::DontFork)?;
        Ok(Rings(memory))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn outgoing(&self, sequence: u64) -> *mut u8 {
        self.start().wrapping_add(Rings::offset_of(sequence))
    }

    pub fn incoming(&self, sequence: u64) -> *mut u8 {
        self.outgoing(sequence).wrapping_add(RING_BYTES)
    }

    /// Of a slot, within its ring.
    pub fn offset_of(sequence: u64) -> usize {
        sequence as usize % SLOTS * SLOT_BYTES
    }
}

pub fn own_host_name() -> String {
    hostname::get().unwrap_or_default().to_string_lossy().into()
}
