//! What the handles of channels stand for, and the communicator that each was made from.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rsrun_comm::{Channels, ErrorKind, Result};
use rsrun_sys::fork::OwningProcess;

use crate::handle::CommHandle;

struct ChannelsEntry {
    origin: OwningProcess,
    /// Null once it has ended, because its address may be used again.
    comm: CommHandle,
    channels: Arc<Channels>,
}

fn table() -> MutexGuard<'static, BTreeMap<usize, ChannelsEntry>> {
    static TABLE: Mutex<BTreeMap<usize, ChannelsEntry>> = Mutex::new(BTreeMap::new());
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn insert(channels: Channels, comm: CommHandle) -> usize {
    static NEXT_KEY: AtomicUsize = AtomicUsize::new(1);
    let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
    table().insert(key, ChannelsEntry { origin: OwningProcess::here(), comm, channels: Arc::new(channels) });
    key
}

pub fn find(key: usize) -> Result<Arc<Channels>> {
    match table().get(&key) {
        Some(entry) if entry.origin.is_here() => Ok(entry.channels.clone()),
        Some(_) => Err(ErrorKind::InvalidUsage.because("the channels were made before this process was forked")),
        None => Err(ErrorKind::InvalidArgument.because("the channels are null or destroyed")),
    }
}

pub fn remove(key: usize) {
    let removed = table().remove(&key);
    drop(removed);
}

fn made_from(comm: CommHandle) -> Vec<Arc<Channels>> {
    let is_it = |entry: &&ChannelsEntry| comm != CommHandle::NULL && entry.comm == comm && entry.origin.is_here();
    table().values().filter(is_it).map(|entry| entry.channels.clone()).collect()
}

/// It must come before the communicator's own abort, which may wait for the whole GPU.
pub fn abort_with(comm: CommHandle) {
    made_from(comm).iter().for_each(|channels| channels.abort());
}

pub fn health_of(comm: CommHandle) -> Result<()> {
    made_from(comm).iter().find_map(|channels| channels.failure()).map_or(Ok(()), Err)
}

pub fn forget(comm: CommHandle) {
    table().values_mut().filter(|entry| entry.comm == comm).for_each(|entry| entry.comm = CommHandle::NULL);
}
