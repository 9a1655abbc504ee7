//! Which of this machine's file systems have no room left.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;
use nix::unistd::Pid;
use procfs::process::MountInfos;

use rsrun_sys::proc_files;

/// A dead network file system never answers.
const TIMEOUT: Duration = Duration::from_millis(300);
const MAX_MOUNTS: usize = 64;
/// Asking would mount the first, and the others hold no files of a program's.
const SKIPPED_KINDS: [&str; 6] = ["autofs", "devtmpfs", "efivarfs", "hugetlbfs", "squashfs", "iso9660"];

pub struct Space {
    pub mount_point: PathBuf,
    pub bytes: u64,
    pub free_bytes: u64,
    pub has_free_inodes: bool,
}

impl Space {
    pub fn of(mount_point: PathBuf) -> Option<Space> {
        let its = statvfs(&mount_point).ok().filter(|its| its.blocks() > 0)?;
        Some(Space {
            mount_point,
            bytes: its.blocks() * its.fragment_size(),
            free_bytes: its.blocks_available() * its.fragment_size(),
            has_free_inodes: its.files() == 0 || its.files_available() > 0,
        })
    }

    fn is_full(&self) -> bool {
        !self.has_free_inodes || self.free_bytes <= (self.bytes / 100).min(64 << 20)
    }
}

/// The writable ones, each at one of its mount points.
pub fn full_ones() -> Vec<Space> {
    let mounts = proc_files::parse::<MountInfos>(Pid::this(), "mountinfo");
    let mut devices = HashSet::new();
    let (answers, answered) = mpsc::channel();
    let writable = mounts.into_iter().flatten().filter(|mount| mount.mount_options.contains_key("rw"));
    let distinct = writable.filter(|its| !SKIPPED_KINDS.contains(&&*its.fs_type) && devices.insert(its.majmin.clone()));
    for mount in distinct.take(MAX_MOUNTS) {
        let answers = answers.clone();
        let _ = std::thread::Builder::new().spawn(move || answers.send(Space::of(mount.mount_point)));
    }
    drop(answers);
    let deadline = Instant::now() + TIMEOUT;
    let spaces = std::iter::from_fn(|| answered.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    let mut full: Vec<Space> = spaces.flatten().filter(Space::is_full).collect();
    full.sort_by_key(|space| std::cmp::Reverse(space.bytes));
    full
}
