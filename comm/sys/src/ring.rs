//! Memory in which a rank leaves records and a tally of its waits. Its agent holds it too, so a kill loses nothing.
//!
//! Writers never wait: they overwrite what is oldest. A slot ends with its number and a checksum, by which the reader
//! tells a whole record from a torn or an old one. So writers need no fence, and may be kernels.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::record::{RECORD_WORDS, Record};
use crate::shared_memory::SharedMemory;

/// If this is set, a rank's rings have slots.
pub const TRACE_VARIABLE: &str = "RSRUN_TRACE";
/// Writers that have taken a slot and died leave no longer run of empty ones.
const LONGEST_GAP: u64 = 1024;

type RingSlot = [AtomicU64; RECORD_WORDS + 1];

/// Kernels write its first two words.
#[repr(C, align(64))]
pub struct RingHeader {
    /// For how many nanoseconds collectives have waited for peers, and how often. Brief waits are left out.
    pub waited: AtomicU64,
    pub waits: AtomicU64,
    /// What turns the writers' times into those of [`crate::clock::now`], by a wrapping addition.
    pub clock_offset: AtomicU64,
    pub clock_error: AtomicU64,
    /// Where a kernel leaves its time when it is asked.
    pub clock_reading: AtomicU64,
    /// Only writers on the host count here.
    taken: AtomicU64,
}

#[derive(Clone)]
pub struct Ring {
    pub memory: Arc<SharedMemory>,
}

impl Ring {
    /// `slots` is 0 or a power of two.
    pub fn create(slots: usize) -> io::Result<Ring> {
        Ring::of(SharedMemory::create(size_of::<RingHeader>() + slots * size_of::<RingSlot>())?)
    }

    pub fn of(memory: SharedMemory) -> io::Result<Ring> {
        memory.populate();
        let has_header = memory.size() >= size_of::<RingHeader>();
        has_header.then(|| Ring { memory: Arc::new(memory) }).ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn header(&self) -> &RingHeader {
        // SAFETY: it is at the start of the mapping, and holds only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn capacity(&self) -> u64 {
        ((self.memory.size() - size_of::<RingHeader>()) / size_of::<RingSlot>()) as u64
    }

    /// The ring must have slots.
    pub fn write(&self, records: &[Record]) {
        let first = self.header().taken.fetch_add(records.len() as u64, Relaxed);
        for (number, record) in (first..).zip(records) {
            let words = record.encode();
            let sealed = words.into_iter().chain([seal(number as u32, &words)]);
            self.slot(number).iter().zip(sealed).for_each(|(place, word)| place.store(word, Relaxed));
        }
    }

    /// The record in this number's slot if it is whole, and how much higher its own number is.
    fn peek(&self, number: u64) -> Option<(i32, Record)> {
        let [words @ .., last] = self.slot(number).each_ref().map(|word| word.load(Relaxed));
        let found = (last >> 32) as u32;
        let record = Record::decode(words).filter(|_| last == seal(found, &words))?;
        Some((found.wrapping_sub(number as u32) as i32, record))
    }

    fn slot(&self, number: u64) -> &RingSlot {
        let index = number & self.capacity().checked_sub(1).expect("the ring has slots");
        // SAFETY: the slots follow the header to the end of the mapping, and hold only atomics.
        unsafe { &*self.memory.as_ptr().add(size_of::<RingHeader>()).cast::<RingSlot>().add(index as usize) }
    }
}

fn seal(number: u32, words: &[u64; RECORD_WORDS]) -> u64 {
    let mix = |hash: u64, word: &u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    u64::from(number) << 32 | words.iter().fold(!u64::from(number), mix) >> 32
}

pub struct RingReader {
    pub ring: Ring,
    next: u64,
    /// Records that were overwritten or torn.
    pub dropped: u64,
}

impl RingReader {
    pub fn new(ring: Ring) -> RingReader {
        RingReader { ring, next: 0, dropped: 0 }
    }

    /// Hands over what is new. It stops at a slot that is still being written, unless all writers have ended.
    pub fn read(&mut self, writers_have_ended: bool, mut take: impl FnMut(Record)) {
        let capacity = self.ring.capacity();
        let mut gap = 0;
        // A writer that is faster than the reader must not keep it here.
        for _ in 0..2 * capacity {
            match self.ring.peek(self.next + gap) {
                Some((0, record)) => {
                    take(record);
                    self.skip(std::mem::take(&mut gap));
                    self.next += 1;
                }
                Some((ahead @ 1.., _)) => {
                    self.skip(std::mem::take(&mut gap) + 1 + (ahead as u64).saturating_sub(capacity))
                }
                _ if writers_have_ended && gap < LONGEST_GAP => gap += 1,
                _ => return,
            }
        }
    }

    fn skip(&mut self, records: u64) {
        self.next += records;
        self.dropped += records;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(call: u32) -> Record {
        Record { call, bytes: call.into(), end: !u64::from(call), ..Record::default() }
    }

    fn calls(reader: &mut RingReader, writers_have_ended: bool) -> Vec<u32> {
        let mut calls = Vec::new();
        reader.read(writers_have_ended, |record| {
            assert_eq!(record, numbered(record.call));
            calls.push(record.call);
        });
        calls
    }

    #[test]
    fn what_is_overwritten_is_counted() {
        let mut reader = RingReader::new(Ring::create(8).unwrap());
        assert_eq!(calls(&mut reader, true), []);
        reader.ring.write(&Vec::from_iter((0..1003).map(numbered)));
        assert_eq!((calls(&mut reader, false), reader.dropped), (Vec::from_iter(995..1003), 995));
    }

    #[test]
    fn a_torn_record_holds_up_the_rest_only_while_its_writer_may_live() {
        let mut reader = RingReader::new(Ring::create(8).unwrap());
        reader.ring.write(&[0, 1, 2].map(numbered));
        reader.ring.slot(1)[3].store(7, Relaxed);
        assert_eq!((calls(&mut reader, false), calls(&mut reader, true), reader.dropped), (vec![0], vec![2], 1));
    }

    #[test]
    fn beside_a_writer_every_record_is_read_whole_or_counted() {
        const RECORDS: u32 = 300_000;
        let mut reader = RingReader::new(Ring::create(64).unwrap());
        let mut read = Vec::new();
        let ring = reader.ring.clone();
        let writer = std::thread::spawn(move || (0..RECORDS).for_each(|call| ring.write(&[numbered(call)])));
        while !writer.is_finished() {
            read.extend(calls(&mut reader, false));
        }
        writer.join().unwrap();
        read.extend(calls(&mut reader, true));
        assert!(read.is_sorted_by(|a, b| a < b));
        assert_eq!(read.len() as u64 + reader.dropped, RECORDS.into());
    }
}
