//! One thread for the process, which notices that a peer on this node has gone. It also reports
//! failures, because a program that is blocked in CUDA would otherwise hang without a word.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::flags::FlagTable;
use crate::{Result, agent, in_background};

const TICK: Duration = Duration::from_millis(100);
/// A program that handles a failure aborts or revokes the communicator. PyTorch looks for one every second at least.
const TIME_TO_HANDLE: Duration = Duration::from_millis(1300);

struct Watched {
    flag_table: Weak<FlagTable>,
    /// Places on the node, with the paths and inodes of their flag tables.
    peers: Vec<(usize, PathBuf, u64)>,
    failed_at: Option<Instant>,
}

/// The thread runs while this is not empty.
static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

pub fn watch(flag_table: &Arc<FlagTable>, paths: Vec<PathBuf>) -> Result<()> {
    let peers = paths.into_iter().enumerate().map(|(peer, path)| path.metadata().map(|file| (peer, path, file.ino())));
    let peers = peers.collect::<std::io::Result<_>>()?;
    let entry = Watched { flag_table: Arc::downgrade(flag_table), peers, failed_at: None };
    let mut watched = WATCHED.lock().unwrap();
    if watched.is_empty() {
        in_background("rsrun-watcher", run)?;
    }
    watched.push(entry);
    Ok(())
}

fn run() {
    loop {
        std::thread::sleep(TICK);
        let mut watched = WATCHED.lock().unwrap();
        watched.retain_mut(Watched::look);
        if watched.is_empty() {
            return;
        }
    }
}

impl Watched {
    /// Returns whether to look again.
    fn look(&mut self) -> bool {
        let Some(flag_table) = self.flag_table.upgrade().filter(|flag_table| !flag_table.is_aborted()) else {
            return false;
        };
        // Unlike a socket, this is not kept alive by the peer's forked workers.
        let is_gone = |(_, path, inode): &mut (usize, PathBuf, u64)| match path.metadata() {
            Ok(file) => file.ino() != *inode,
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        self.peers.extract_if(.., is_gone).for_each(|(peer, ..)| flag_table.mark_gone(peer));
        let Err(failure) = flag_table.health() else { return true };
        if self.failed_at.get_or_insert_with(Instant::now).elapsed() < TIME_TO_HANDLE {
            return true;
        }
        agent::tell_of_failure(&failure, false);
        false
    }
}
