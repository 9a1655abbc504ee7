//! A trace on disk: `DIR/run-<time>-attempt-<number>/rank-<rank>.json`, and beside each its `.records`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rsrun_sys::record::{RECORD_WORDS, Record};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
pub const RECORD_BYTES: usize = RECORD_WORDS * size_of::<u64>();

/// What a rank's `.json` holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub version: u32,
    /// The command line.
    pub job: String,
    pub host: String,
    pub rank: u32,
    pub world_size: u32,
    /// Records that newer ones overwrote before the agent had read them.
    pub dropped_in_memory: u64,
    /// The oldest records, which newer ones overwrote once the file was full.
    pub dropped_on_disk: u64,
    /// By how much the rank's times may differ from the coordinator's, in nanoseconds.
    pub clock_error: u64,
}

/// `run` is when the job's coordinator started, in microseconds since 1970. Attempts count from 1.
pub fn attempt_directory(trace: &Path, run: u64, attempt: u32) -> PathBuf {
    trace.join(format!("run-{run}-attempt-{attempt}"))
}

/// The run and the attempt that a directory's name stands for.
pub(crate) fn attempt_named(name: &str) -> Option<(u64, u32)> {
    let (run, attempt) = name.strip_prefix("run-")?.split_once("-attempt-")?;
    run.parse().ok().zip(attempt.parse().ok())
}

/// The rank whose heading has this name.
pub(crate) fn rank_named(name: &str) -> Option<u32> {
    name.strip_prefix("rank-")?.strip_suffix(".json")?.parse().ok()
}

/// Writes one rank's files. Its records are little-endian words in no order, with times since 1970 on the
/// coordinator's clock.
pub struct RankFileWriter {
    pub heading: Heading,
    saved: Heading,
    path: PathBuf,
    records: File,
    capacity: u64,
    written: u64,
}

impl RankFileWriter {
    pub fn create(directory: &Path, heading: Heading, most_bytes: u64) -> io::Result<RankFileWriter> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join(format!("rank-{}.json", heading.rank));
        let mut writer = RankFileWriter {
            heading: Heading { version: VERSION, ..heading },
            saved: Heading::default(),
            records: create_private(&path.with_extension("records"))?,
            path,
            capacity: (most_bytes / RECORD_BYTES as u64).max(1),
            written: 0,
        };
        writer.save_heading().map(|()| writer)
    }

    pub fn append(&mut self, mut records: &[Record]) -> io::Result<()> {
        while !records.is_empty() {
            let place = self.written % self.capacity;
            let (fitting, rest) = records.split_at(records.len().min((self.capacity - place) as usize));
            let words: Vec<_> = fitting.iter().map(|record| record.encode().map(u64::to_le_bytes)).collect();
            self.records.write_all_at(words.as_flattened().as_flattened(), place * RECORD_BYTES as u64)?;
            self.written += fitting.len() as u64;
            records = rest;
        }
        self.heading.dropped_on_disk = self.written.saturating_sub(self.capacity);
        Ok(())
    }

    /// A reader finds the old heading or the new one, and never a part.
    pub fn save_heading(&mut self) -> io::Result<()> {
        if self.heading != self.saved {
            let draft = self.path.with_extension("draft");
            create_private(&draft)?.write_all(&serde_json::to_vec_pretty(&self.heading)?)?;
            fs::rename(draft, &self.path)?;
            self.saved = self.heading.clone();
        }
        Ok(())
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
