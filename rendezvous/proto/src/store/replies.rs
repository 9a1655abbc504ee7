//! The bytes that one connection is owed.

use std::collections::VecDeque;

use super::Value;

/// Longer values are referred to, not copied, so a short request cannot make the server allocate much.
const COPY_LIMIT: usize = 64;
/// Most replies fit in this much. It is allocated at once, because growing takes the allocator's slow path.
const FIRST_ROOM: usize = 512;
const BATCH_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Replies {
    /// Each entry is some literal bytes followed by a stored value; `tail` comes after them all.
    queue: VecDeque<(Vec<u8>, Value)>,
    tail: Vec<u8>,
    /// How much of the first entry's value has been taken.
    taken: usize,
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.tail.is_empty()
    }

    /// Whether to send what is here before serving another request.
    pub fn is_full(&self) -> bool {
        !self.queue.is_empty() || self.tail.len() >= BATCH_BYTES
    }

    /// Removes the next bytes to send, about 64 KiB at most. Empty when nothing is owed.
    pub fn take_batch(&mut self) -> Vec<u8> {
        let mut batch = Vec::new();
        while let Some((literal, value)) = self.queue.front_mut() {
            batch.append(literal);
            let end = value.len().min(self.taken + BATCH_BYTES.saturating_sub(batch.len()));
            batch.extend_from_slice(&value[self.taken..end]);
            self.taken = end;
            if end < value.len() {
                return batch;
            }
            self.queue.pop_front();
            self.taken = 0;
        }
        let tail = std::mem::take(&mut self.tail);
        if batch.is_empty() { tail } else { [batch, tail].concat() }
    }

    pub(super) fn raw(&mut self, bytes: &[u8]) {
        if self.is_empty() {
            self.tail = Vec::with_capacity(FIRST_ROOM);
        }
        self.tail.extend_from_slice(bytes);
    }

    pub(super) fn integer(&mut self, number: i64) {
        self.raw(&number.to_ne_bytes());
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        self.integer(bytes.len() as i64);
        self.raw(bytes);
    }

    /// A missing value is sent as an empty one.
    pub(super) fn value(&mut self, value: Option<&Value>) {
        let copy_limit = if self.is_empty() { FIRST_ROOM - size_of::<i64>() } else { COPY_LIMIT };
        match value {
            Some(value) if value.len() > copy_limit => {
                self.integer(value.len() as i64);
                self.queue.push_back((std::mem::take(&mut self.tail), value.clone()));
            }
            Some(value) => self.bytes(value),
            None => self.bytes(&[]),
        }
    }
}
