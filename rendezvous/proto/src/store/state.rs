//! What each request does.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use super::waits::{KeyEvent, KeyWaits};
use super::{ClientId, Key, Replies, Request, Value, Violation, group_keys};

const RELEASED: [u8; 1] = [0];
const CANCELLED: [u8; 1] = [1];

#[derive(Default)]
pub struct Store {
    values: HashMap<Key, Value>,
    /// Holds no empty queue.
    queues: HashMap<Key, VecDeque<Value>>,
    waits: KeyWaits,
    waits_begun: i64,
}

impl Store {
    pub fn serve(&mut self, client: ClientId, request: Request, replies: &mut Replies) -> Result<(), Violation> {
        // A release must go out before the reply to a cancellation that crossed it.
        self.collect_release(client, replies);
        match request {
            Request::Set(key, value) => self.set(key, value),
            Request::MultiSet(pairs) => pairs.into_iter().for_each(|(key, value)| self.set(key, value)),
            Request::CompareSet { key, expected, desired } => self.compare_set(key, &expected, desired, replies),
            Request::Append(key, more) => {
                Arc::make_mut(self.values.entry(key.clone()).or_default()).extend(more);
                self.announce(&key);
            }
            Request::Add(key, amount) => {
                replies.integer(self.add(&key, amount)?);
                self.announce(&key);
            }
            Request::Get(key) => replies.value(self.values.get(&key)),
            Request::MultiGet(keys) => keys.iter().for_each(|key| replies.value(self.values.get(key))),
            Request::Delete(key) => replies.integer(self.values.remove(&key).is_some().into()),
            Request::CountKeys => replies.integer(self.values.len() as i64),
            Request::ListKeys => {
                replies.integer(self.values.len() as i64);
                self.values.keys().for_each(|key| replies.bytes(key));
            }
            Request::Check(keys) => replies.raw(&[keys.iter().any(|key| !self.is_present(key)).into()]),
            Request::Wait(keys) => self.wait(client, keys, replies),
            Request::Barrier(key, size) => self.barrier(client, key, size, replies)?,
            Request::CancelWait => {
                self.waits.cancel(client);
                replies.raw(&CANCELLED);
            }
            Request::Ping(nonce) => replies.raw(&nonce),
            Request::QueuePush(key, item) => {
                self.queues.entry(key.clone()).or_default().push_back(item.into());
                let mut first = true;
                self.waits.satisfy(KeyEvent::Appears, &key, |_| std::mem::take(&mut first));
            }
            Request::QueuePop(key) => self.pop(&key, replies),
            Request::QueueLength(key) => replies.integer(self.queue_length(&key)),
        }
        Ok(())
    }

    /// The clients whose wait has ended since the last call. Each should now [`Store::collect_release`].
    pub fn newly_released(&mut self) -> impl Iterator<Item = ClientId> {
        self.waits.newly_released()
    }

    pub fn collect_release(&mut self, client: ClientId, replies: &mut Replies) {
        if self.waits.take_release(client) {
            replies.raw(&RELEASED);
        }
    }

    pub fn disconnect(&mut self, client: ClientId) {
        self.waits.cancel(client);
    }

    pub fn is_blocked(&self, client: ClientId) -> bool {
        self.waits.awaited_by(client).next().is_some()
    }

    /// Whether the client is blocked on a key that PyTorch uses to set up a process group.
    pub fn awaits_a_group(&self, client: ClientId) -> bool {
        self.waits.awaited_by(client).any(|key| group_keys::is_of_a_group(key))
    }

    /// The address that gloo has published for each rank of the default group.
    pub fn published_addresses(&self) -> Vec<(u32, SocketAddr)> {
        let mut published: Vec<_> =
            self.values.iter().filter_map(|(key, value)| group_keys::gloo_address(key, value)).collect();
        published.sort();
        published
    }

    fn is_present(&self, key: &Key) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    fn announce(&mut self, key: &Key) {
        self.waits.satisfy(KeyEvent::Appears, key, |_| true);
    }

    fn set(&mut self, key: Key, value: Vec<u8>) {
        self.announce(&key);
        self.values.insert(key, value.into());
    }

    fn compare_set(&mut self, key: Key, expected: &[u8], desired: Vec<u8>, replies: &mut Replies) {
        if self.values.get(&key).map_or(expected.is_empty(), |value| **value == expected) {
            self.set(key.clone(), desired);
        }
        match self.values.get(&key) {
            // PyTorch's server echoes `expected` for a missing key, and callers are written for that.
            None => replies.bytes(expected),
            stored => replies.value(stored),
        }
    }

    fn add(&mut self, key: &Key, amount: i64) -> Result<i64, Violation> {
        let text = self.values.entry(key.clone()).or_insert_with(|| vec![b'0'].into());
        let sum = leading_integer(text).ok_or(Violation::NotANumber)?.wrapping_add(amount);
        *text = sum.to_string().into_bytes().into();
        Ok(sum)
    }

    fn wait(&mut self, client: ClientId, keys: Vec<Key>, replies: &mut Replies) {
        self.waits.cancel(client);
        let missing: HashSet<Key> = keys.into_iter().filter(|key| !self.is_present(key)).collect();
        if missing.is_empty() {
            replies.raw(&RELEASED);
        } else {
            self.waits_begun += 1;
            self.waits.block(client, KeyEvent::Appears, self.waits_begun, missing);
        }
    }

    fn barrier(&mut self, client: ClientId, key: Key, size: i64, replies: &mut Replies) -> Result<(), Violation> {
        self.waits.cancel(client);
        let arrived = self.add(&key, 1)?;
        self.waits.satisfy(KeyEvent::BarrierFull, &key, |awaited| awaited <= arrived);
        if arrived >= size {
            self.announce(&key);
            replies.raw(&RELEASED);
        } else {
            self.waits.block(client, KeyEvent::BarrierFull, size, [key].into());
        }
        Ok(())
    }

    fn queue_length(&self, key: &Key) -> i64 {
        self.queues.get(key).map_or(0, |queue| queue.len() as i64)
    }

    fn pop(&mut self, key: &Key, replies: &mut Replies) {
        replies.integer(self.queue_length(key));
        let Some(queue) = self.queues.get_mut(key) else { return };
        replies.value(queue.pop_front().as_ref());
        if queue.is_empty() {
            self.queues.remove(key);
        }
    }
}

/// Reads a number as C++'s `stoll` does: white space, a sign, digits, and then anything.
fn leading_integer(text: &[u8]) -> Option<i64> {
    let text = &text[text.iter().position(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'))?..];
    let sign = usize::from(matches!(text[0], b'+' | b'-'));
    let digits = text[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&text[..sign + digits]).ok()?.parse().ok()
}
