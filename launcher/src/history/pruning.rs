//! Keeps the directory of records within its limits, by deleting the oldest jobs.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry};
use std::path::Path;
use std::time::Duration;

const MAX_JOBS: usize = 10_000;
const MAX_BYTES: u64 = 64 << 20;
/// A quota counts whole blocks.
const BLOCK_BYTES: u64 = 4096;
/// Jobs of an array start by the hundred, and one look at the directory does for all.
const INTERVAL: Duration = Duration::from_secs(60);
/// A job that has written its record since then may still be running.
const RECENT: Duration = Duration::from_secs(300);

pub fn prune_if_due(directory: &Path) {
    let stamp = directory.with_file_name("pruned");
    if fs::metadata(&stamp).is_ok_and(|stamp| is_younger(&stamp, INTERVAL)) {
        return;
    }
    let mut jobs = BTreeMap::<String, Vec<DirEntry>>::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some((stem, _)) = name.split_once('.').filter(|(stem, _)| stem.contains('+')) {
            jobs.entry(stem.into()).or_default().push(entry);
        }
    }
    let mut count = 0;
    let mut bytes = 0;
    for files in jobs.into_values().rev() {
        let details: Vec<fs::Metadata> = files.iter().filter_map(|file| file.metadata().ok()).collect();
        count += 1;
        bytes += details.iter().map(|file| file.len().next_multiple_of(BLOCK_BYTES)).sum::<u64>();
        let may_be_running = || details.iter().any(|file| is_younger(file, RECENT));
        if (count > MAX_JOBS || bytes > MAX_BYTES) && !may_be_running() {
            files.iter().for_each(|file| drop(fs::remove_file(file.path())));
        }
    }
    let _ = fs::write(stamp, "\n");
}

fn is_younger(file: &fs::Metadata, age: Duration) -> bool {
    file.modified().is_ok_and(|time| time.elapsed().unwrap_or_default() < age)
}
