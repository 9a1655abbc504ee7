//! Who is blocked, and on what. A client has one wait at most, because it blocks until the reply.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{ClientId, Key};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum KeyEvent {
    /// The key gets a value, or its queue an item.
    Appears,
    /// The key's barrier is full.
    BarrierFull,
}

struct KeyWait {
    event: KeyEvent,
    /// Orders the clients on one key: the time of arrival, or the size of the barrier.
    position: i64,
    keys: HashSet<Key>,
}

#[derive(Default)]
pub struct KeyWaits {
    /// A wait without keys has ended, and its client has not been told.
    by_client: Vec<Option<KeyWait>>,
    by_key: HashMap<(KeyEvent, Key), BTreeSet<(i64, ClientId)>>,
    newly_released: Vec<ClientId>,
}

impl KeyWaits {
    pub fn block(&mut self, client: ClientId, event: KeyEvent, position: i64, keys: HashSet<Key>) {
        for key in &keys {
            self.by_key.entry((event, key.clone())).or_default().insert((position, client));
        }
        self.by_client.resize_with(self.by_client.len().max(client + 1), || None);
        self.by_client[client] = Some(KeyWait { event, position, keys });
    }

    pub fn cancel(&mut self, client: ClientId) {
        let Some(wait) = self.by_client.get_mut(client).and_then(Option::take) else { return };
        for key in wait.keys {
            let index = (wait.event, key);
            let line = self.by_key.get_mut(&index).expect("every awaited key is indexed");
            line.remove(&(wait.position, client));
            if line.is_empty() {
                self.by_key.remove(&index);
            }
        }
    }

    /// Counts `key` for the clients at the front of its line, for as long as `admit` accepts their position.
    pub fn satisfy(&mut self, event: KeyEvent, key: &Key, mut admit: impl FnMut(i64) -> bool) {
        let index = (event, key.clone());
        let Some(line) = self.by_key.get_mut(&index) else { return };
        while let Some(&(position, client)) = line.first()
            && admit(position)
        {
            line.pop_first();
            let wait = self.by_client[client].as_mut().expect("every indexed client waits");
            wait.keys.remove(key);
            if wait.keys.is_empty() {
                self.newly_released.push(client);
            }
        }
        if line.is_empty() {
            self.by_key.remove(&index);
        }
    }

    pub fn awaited_by(&self, client: ClientId) -> impl Iterator<Item = &Key> {
        self.by_client.get(client).into_iter().flatten().flat_map(|wait| &wait.keys)
    }

    pub fn take_release(&mut self, client: ClientId) -> bool {
        self.by_client.get_mut(client).and_then(|wait| wait.take_if(|wait| wait.keys.is_empty())).is_some()
    }

    pub fn newly_released(&mut self) -> impl Iterator<Item = ClientId> {
        self.newly_released.drain(..)
    }
}
