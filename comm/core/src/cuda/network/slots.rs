//! The pinned memory that the ranks of a node share with its workers.
//!
//! Slices take the slots in turn. Each rank posts a slot to the workers once it has written its share of the outgoing
//! half, and the last worker to fill the incoming half tells all ranks. A rank posts a slot again only after it has
//! read that half, so neither half needs a flag that says it is free.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rsrun_kernels::cuda::{Flag, MAX_RANKS};
use rsrun_sys::shared_memory::SharedMemory;

use crate::cuda::flags::let_streams_through;
use crate::{Error, ErrorKind, abridged};

/// One is being filled and one is being read. The others let a worker get ahead of the rest.
pub const SLOTS: usize = 5;
const HEADER_BYTES: usize = size_of::<SlotsHeader>().next_multiple_of(4096);

#[repr(C)]
struct SlotsHeader {
    /// By slot, worker and rank: the call's signature, or 0.
    posted: [[[AtomicU64; MAX_RANKS]; MAX_RANKS]; SLOTS],
    /// By rank and slot.
    done: [[Flag; SLOTS]; MAX_RANKS],
    finished_workers: [AtomicU32; SLOTS],
    failures: AtomicU32,
    /// The first failure's kind is written after its text.
    failure_kind: AtomicU32,
    failure_text: [AtomicU8; 512],
}

#[derive(Clone, Copy)]
pub enum SlotHalf {
    Outgoing,
    Incoming,
}

/// Where things are, from the start of the memory.
pub struct Offset;

impl Offset {
    pub fn posted(slot: usize, place: usize) -> usize {
        offset_of!(SlotsHeader, posted) + (slot * MAX_RANKS * MAX_RANKS + place) * size_of::<u64>()
    }

    pub fn done(slot: usize, place: usize) -> usize {
        offset_of!(SlotsHeader, done) + (place * SLOTS + slot) * size_of::<Flag>()
    }

    pub fn half(slot: usize, half: SlotHalf, slot_bytes: usize) -> usize {
        HEADER_BYTES + (2 * slot + half as usize) * slot_bytes.next_multiple_of(4096)
    }

    pub fn end(slot_bytes: usize) -> usize {
        Offset::half(SLOTS, SlotHalf::Outgoing, slot_bytes)
    }
}

/// One rank's view.
pub struct SharedSlots {
    pub memory: Arc<SharedMemory>,
    pub place: usize,
    pub ranks: usize,
}

impl SharedSlots {
    /// The call's signature, once all ranks have posted the slot.
    pub fn take_posted(&self, slot: usize, worker: usize) -> Option<u64> {
        let words = &self.header().posted[slot][worker][..self.ranks];
        let signature = words.iter().all(|word| word.load(Acquire) != 0).then(|| words[0].load(Relaxed))?;
        words.iter().for_each(|word| word.store(0, Relaxed));
        Some(signature)
    }

    /// For each of so many workers.
    pub fn finish(&self, slot: usize, workers: usize) {
        let header = self.header();
        if header.finished_workers[slot].fetch_add(1, AcqRel) as usize + 1 == workers {
            header.finished_workers[slot].store(0, Relaxed);
            // This rank comes last, since it may then exit.
            (1..=self.ranks)
                .for_each(|after| header.done[(self.place + after) % self.ranks][slot].set.store(1, Release));
        }
    }

    pub fn let_streams_through(&self) {
        let_streams_through(&self.header().done[self.place]);
    }

    /// All ranks of the node wait for the worker that has failed, so all learn why.
    pub fn fail(&self, error: &Error) {
        let header = self.header();
        if header.failures.fetch_add(1, AcqRel) == 0 {
            header
                .failure_text
                .iter()
                .zip(abridged(&error.message).bytes())
                .for_each(|(place, byte)| place.store(byte, Relaxed));
            header.failure_kind.store(error.kind as u32, Release);
        }
    }

    pub fn failure(&self) -> Option<Error> {
        let header = self.header();
        let kind = match header.failure_kind.load(Acquire) {
            0 => return None,
            kind if kind == ErrorKind::InvalidUsage as u32 => ErrorKind::InvalidUsage,
            _ => ErrorKind::Remote,
        };
        let text: Vec<u8> =
            header.failure_text.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0).collect();
        Some(kind.because(String::from_utf8_lossy(&text)))
    }

    fn header(&self) -> &SlotsHeader {
        // SAFETY: it is at the start of the mapping, and holds only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }
}
