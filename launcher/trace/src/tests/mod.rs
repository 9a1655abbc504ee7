//! Simulated jobs, written as files and read back.

mod arrivals;
mod links;
mod reading;

use std::collections::HashMap;
use std::path::Path;

use rsrun_sys::record::{Kind, Operation, Record, Venue};
use tempfile::TempDir;

use crate::files::{Heading, RankFileWriter, attempt_directory};
use crate::{Analysis, Naming, Trace};

const MS: u64 = 1_000_000;
const START: u64 = 1_700_000_000_000 * MS;
const WORLD: u64 = 77;
const BYTES: u64 = 1_000_000;
const NAMING: Naming = Naming {
    numbers: |numbers| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    hosts: |hosts| hosts.join(","),
};

struct Job {
    ranks_per_node: usize,
    venue: Venue,
    clock_error: u64,
    /// How long [`BYTES`] take from one rank to another.
    transfer: fn(usize, usize) -> u64,
    now: Vec<u64>,
    records: Vec<Vec<Record>>,
    calls: HashMap<u64, u32>,
}

impl Job {
    fn new(nodes: usize, ranks_per_node: usize) -> Job {
        let ranks = nodes * ranks_per_node;
        let now = vec![START; ranks];
        let records = vec![Vec::new(); ranks];
        let calls = HashMap::new();
        Job { ranks_per_node, venue: Venue::Host, clock_error: 0, transfer: |_, _| MS, now, records, calls }
    }

    fn compute(&mut self, time: impl Fn(usize) -> u64) {
        self.now.iter_mut().enumerate().for_each(|(rank, now)| *now += time(rank));
    }

    /// Each member waits for those that it `needs`, and receives from them all at once.
    fn call(&mut self, communicator: u64, ranks: &[usize], operation: Operation, needs: fn(usize, usize) -> bool) {
        let call = *self.calls.entry(communicator).and_modify(|call| *call += 1).or_insert(1);
        let (arrivals, venue) = (self.now.clone(), self.venue);
        for (member, &rank) in ranks.iter().enumerate() {
            let begin = arrivals[rank];
            let peer = ranks.len() as u32;
            let common = Record { communicator, call, member: member as u32, operation, venue, ..Record::default() };
            let mut records = vec![Record { kind: Kind::Began, peer, bytes: BYTES, begin, ..common }];
            for (peer, &other) in ranks.iter().enumerate().filter(|&(peer, _)| peer != member && needs(member, peer)) {
                let begin = begin.max(arrivals[other]);
                let busy = (self.transfer)(other, rank);
                let peer = peer as u32;
                records.push(Record { kind: Kind::Receive, peer, begin, end: begin + busy, busy, ..records[0] });
                self.now[rank] = self.now[rank].max(begin + busy);
            }
            records.push(Record { kind: Kind::Ended, end: self.now[rank], ..records[0] });
            records.retain(|record| match venue {
                Venue::Gloo => record.kind == Kind::Began,
                Venue::Forwarded => record.kind != Kind::Receive,
                _ => true,
            });
            self.records[rank].extend(records);
        }
    }

    fn everyone(&self) -> Vec<usize> {
        (0..self.now.len()).collect()
    }

    fn all_reduce(&mut self) {
        self.call(WORLD, &self.everyone(), Operation::AllReduce, |_, _| true);
    }

    /// Steps of 10 ms and an all-reduce. `delay` takes the step and the rank.
    fn train(mut self, steps: usize, delay: impl Fn(usize, usize) -> u64) -> Job {
        for step in 0..steps {
            self.compute(|rank| 10 * MS + delay(step, rank));
            self.all_reduce();
        }
        self
    }

    fn write(&self, directory: &Path, most_bytes: u64) {
        for (rank, records) in self.records.iter().enumerate() {
            let heading = Heading {
                host: format!("node{}", rank / self.ranks_per_node + 1),
                rank: rank as u32,
                world_size: self.records.len() as u32,
                clock_error: self.clock_error,
                ..Heading::default()
            };
            let mut writer = RankFileWriter::create(directory, heading, most_bytes).unwrap();
            writer.append(records).and_then(|()| writer.save_heading()).unwrap();
        }
    }

    fn files(&self) -> TempDir {
        let directory = TempDir::new().unwrap();
        self.write(directory.path(), u64::MAX);
        directory
    }

    fn summary(&self) -> String {
        summary(self.files().path())
    }
}

/// Also makes both outputs.
fn summary(directory: &Path) -> String {
    let trace = Trace::read(directory).unwrap();
    let analysis = Analysis::of(&trace);
    let words = analysis.words(NAMING);
    let mut json = Vec::new();
    crate::chrome::write(&analysis, &mut json).unwrap();
    serde_json::from_slice::<serde::de::IgnoredAny>(&json).unwrap();
    let page = crate::page::html(&analysis, &words);
    assert!(!page.contains("NaN") && !page.contains("inf"), "{page}");
    words.to_string()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts.iter() {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Seeded numbers below `limit`.
fn random(seed: impl std::hash::Hash, limit: u64) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(seed) % limit
}

fn only(condition: bool, time: u64) -> u64 {
    if condition { time } else { 0 }
}
