//! Finds the attempt that a directory stands for, and reads its files without trusting them.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rsrun_sys::record::{Kind, RECORD_WORDS, Record};

use crate::files::{Heading, RECORD_BYTES, VERSION, attempt_named, rank_named};

/// Of all ranks together. It bounds the memory of the analysis.
const MOST_RECORDS: usize = 16_000_000;
const MOST_RANKS: u32 = 1 << 20;
const MOST_HEADING_BYTES: u64 = 16 << 20;
const MOST_JOB_LETTERS: usize = 400;
const MOST_HOST_LETTERS: usize = 64;
/// It ends in 2116, which leaves room to add and subtract times.
const PLAUSIBLE_TIMES: Range<u64> = 1..1 << 62;

const NO_RECORDS: &str = "hint: only calls that reach rsrun's library or stock gloo are recorded, and under --comm vendor none reach the library";

pub struct Trace {
    pub(crate) directory: PathBuf,
    pub(crate) other_attempts: usize,
    /// Those that have files, in order. The analysis knows a rank by its index here.
    pub(crate) ranks: Vec<RankFile>,
    /// From the first record to the last.
    pub(crate) time: Range<u64>,
}

pub(crate) struct RankFile {
    pub heading: Heading,
    /// In the order of their beginnings. None ends before it begins.
    pub records: Vec<Record>,
    /// The oldest records, for which there was no room.
    pub unread: u64,
}

impl Trace {
    /// `directory` is one attempt's, or else its newest attempt with records is read.
    pub fn read(directory: &Path) -> Result<Trace> {
        Trace::read_at_most(directory, MOST_RECORDS)
    }

    pub(crate) fn read_at_most(named: &Path, most_records: usize) -> Result<Trace> {
        let mut attempts = entries(named, attempt_named)?;
        if attempts.is_empty() {
            ensure!(
                !entries(named, rank_named)?.is_empty(),
                "{} is not a trace: it has no run-*-attempt-* directory and no rank-*.json\n\
                 hint: `rsrun --trace DIR train.py` records one",
                named.display()
            );
            attempts.push(((0, 0), named.into()));
        }
        for (_, directory) in attempts.iter().rev() {
            let ranks = read_ranks(directory, most_records)?;
            let records = || ranks.iter().flat_map(|rank| &rank.records);
            let first = records().map(|each| each.begin).min();
            let last = records().map(|each| each.end).max();
            if let Some((first, last)) = first.zip(last) {
                let directory = directory.clone();
                let other_attempts = attempts.len() - 1;
                return Ok(Trace { directory, other_attempts, ranks, time: first..last });
            }
        }
        bail!("{} holds no records\n{NO_RECORDS}", named.display())
    }

    pub(crate) fn length(&self) -> f64 {
        (self.time.end - self.time.start) as f64
    }

    pub(crate) fn record_count(&self) -> usize {
        self.ranks.iter().map(|rank| rank.records.len()).sum()
    }

    pub(crate) fn number(&self, rank: usize) -> u32 {
        self.ranks[rank].heading.rank
    }

    pub(crate) fn host(&self, rank: usize) -> &str {
        &self.ranks[rank].heading.host
    }
}

/// Those whose names `parse` accepts, in its order.
fn entries<K: Ord>(directory: &Path, parse: fn(&str) -> Option<K>) -> Result<Vec<(K, PathBuf)>> {
    let all = fs::read_dir(directory).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| format!("cannot read {}", directory.display()))?;
    let mut known: Vec<_> =
        all.iter().filter_map(|entry| Some((parse(entry.file_name().to_str()?)?, entry.path()))).collect();
    known.sort();
    Ok(known)
}

fn read_ranks(directory: &Path, most_records: usize) -> Result<Vec<RankFile>> {
    let files = entries(directory, rank_named)?;
    let mut ranks: Vec<RankFile> = Vec::new();
    for (number, path) in &files {
        let before = ranks.last().map(|rank| &rank.heading);
        let heading = read_heading(path, *number, before).with_context(|| format!("cannot read {}", path.display()))?;
        let path = path.with_extension("records");
        let (records, unread) = read_records(&path, (most_records / files.len()).max(1))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ranks.push(RankFile { heading, records, unread });
    }
    Ok(ranks)
}

/// Opening a pipe would block.
fn open(path: &Path) -> Result<(File, u64)> {
    let facts = fs::metadata(path)?;
    ensure!(facts.is_file(), "it is not a file");
    Ok((File::open(path)?, facts.len()))
}

fn read_heading(path: &Path, number: u32, before: Option<&Heading>) -> Result<Heading> {
    let (file, bytes) = open(path)?;
    ensure!(bytes <= MOST_HEADING_BYTES, "it is larger than {} MiB", MOST_HEADING_BYTES >> 20);
    let fields: serde_json::Value = serde_json::from_reader(BufReader::new(file)).context("it is damaged")?;
    // Another version may have other fields.
    let version = fields["version"].as_u64().context("it is damaged: it has no version")?;
    ensure!(version == u64::from(VERSION), "its format has version {version}, and this rsrun reads version {VERSION}");
    let heading: Heading = serde_json::from_value(fields).context("it is damaged")?;
    let Heading { rank, world_size, .. } = heading;
    ensure!(world_size <= MOST_RANKS, "its job has {world_size} ranks, and the limit is {MOST_RANKS}");
    ensure!(rank == number && rank < world_size, "it is damaged: it speaks of rank {rank} of {world_size}");
    if let Some(before) = before {
        ensure!(before.rank != rank, "there is another file for rank {rank}");
        let other = before.rank;
        let size = before.world_size;
        ensure!(size == world_size, "its job has {world_size} ranks, but that of rank {other} has {size}");
    }
    let job = printable(&heading.job, MOST_JOB_LETTERS);
    let host = printable(&heading.host, MOST_HOST_LETTERS);
    Ok(Heading { job, host, ..heading })
}

/// Nothing in it can steer a terminal.
fn printable(text: &str, most_letters: usize) -> String {
    let mut letters = text.chars().map(|letter| if letter.is_control() { ' ' } else { letter });
    let kept: String = letters.by_ref().take(most_letters).collect();
    if letters.next().is_some() { kept + "…" } else { kept }
}

/// The newest records, and how many others there are. A last record that is not whole was being written.
fn read_records(path: &Path, most: usize) -> Result<(Vec<Record>, u64)> {
    let (file, bytes) = open(path)?;
    let mut file = BufReader::with_capacity(1 << 16, file);
    let count = bytes / RECORD_BYTES as u64;
    let keep_newest = |records: &mut Vec<Record>| {
        if records.len() > most {
            records.select_nth_unstable_by_key(most, |record| Reverse(record.begin));
            records.truncate(most);
        }
    };
    let mut records = Vec::new();
    for index in 0..count {
        let mut words = [[0; 8]; RECORD_WORDS];
        file.read_exact(words.as_flattened_mut())?;
        let record = Record::decode(words.map(u64::from_le_bytes)).and_then(plausible);
        records.push(record.with_context(|| format!("it is damaged at byte {}", index * RECORD_BYTES as u64))?);
        if records.len() == 2 * most {
            keep_newest(&mut records);
        }
    }
    keep_newest(&mut records);
    records.shrink_to_fit();
    records.sort_unstable_by_key(|record| record.begin);
    let unread = count - records.len() as u64;
    Ok((records, unread))
}

fn plausible(record: Record) -> Option<Record> {
    let end = if record.kind == Kind::Began { record.begin } else { record.end.max(record.begin) };
    (PLAUSIBLE_TIMES.contains(&record.begin) && PLAUSIBLE_TIMES.contains(&end)).then_some(Record { end, ..record })
}
