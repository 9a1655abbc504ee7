//! The end of each rank's output, and the file that holds those of a job.
//!
//! After the heading, each entry is a line with the attempt, the rank, the place in the rank's output and the length,
//! and then that many bytes of text. Entries are appended, and a later one continues or replaces the earlier.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rsrun_proto::job::OutputPiece;

const HEADING: &str = "rsrun output 1\n";
/// Older attempts make room beyond this.
const MAX_BYTES: usize = 3 << 20;
/// What an entry's line takes at most.
const ENTRY_BYTES: usize = 32;
/// No job has more of one rank.
const MAX_TAIL_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tail {
    /// How many bytes the rank has written before these.
    pub offset: u64,
    pub text: String,
}

impl Tail {
    pub fn end(&self) -> u64 {
        self.offset + self.text.len() as u64
    }

    fn add(&mut self, offset: u64, text: &str, most: usize) {
        if offset != self.end() {
            *self = Tail { offset, text: String::new() };
        }
        self.text += text;
        let cut = self.text.ceil_char_boundary(self.text.len().saturating_sub(most));
        self.offset += self.text.drain(..cut).as_str().len() as u64;
    }
}

/// By attempt and rank.
#[derive(Debug, Default, PartialEq)]
pub struct Tails {
    pub all: BTreeMap<(u32, u32), Tail>,
    bytes: usize,
}

impl Tails {
    /// Returns the entry that adds it to the file. Each rank keeps `most` bytes.
    pub fn add(&mut self, attempt: u32, piece: &OutputPiece, most: usize) -> String {
        let offset = self.all.get(&(attempt, piece.rank)).map_or(0, Tail::end) + piece.skipped;
        self.insert((attempt, piece.rank), offset, &piece.text, most);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.all.first_entry().filter(|oldest| oldest.key().0 < attempt)
        {
            self.bytes -= oldest.remove().text.len() + ENTRY_BYTES;
        }
        entry((attempt, piece.rank), offset, &piece.text)
    }

    /// At least the size of [`Tails::contents`].
    pub fn bytes(&self) -> usize {
        HEADING.len() + self.bytes
    }

    pub fn contents(&self) -> String {
        let entries = self.all.iter().map(|(&key, tail)| entry(key, tail.offset, &tail.text));
        [HEADING.to_string()].into_iter().chain(entries).collect()
    }

    /// The last entry may be half written.
    pub fn parse(contents: &[u8]) -> Result<Tails> {
        let contents = contents.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        ensure!(contents.starts_with(HEADING), "it is not rsrun's output of version 1");
        let mut tails = Tails::default();
        let mut rest = &contents[HEADING.len()..];
        while let Some((line, after)) = rest.split_once('\n')
            && let Ok(numbers) = line.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()
            && let [attempt, rank, offset, length] = numbers[..]
            && let Some((text, after)) = after.split_at_checked(length as usize)
        {
            tails.insert((attempt as u32, rank as u32), offset.min(u64::MAX / 2), text, MAX_TAIL_BYTES);
            rest = after;
        }
        Ok(tails)
    }

    fn insert(&mut self, key: (u32, u32), offset: u64, text: &str, most: usize) {
        self.bytes -= self.all.get(&key).map_or(0, |tail| tail.text.len() + ENTRY_BYTES);
        let tail = self.all.entry(key).or_default();
        tail.add(offset, text, most);
        self.bytes += tail.text.len() + ENTRY_BYTES;
    }
}

fn entry((attempt, rank): (u32, u32), offset: u64, text: &str) -> String {
    format!("{attempt} {rank} {offset} {}\n{text}", text.len())
}
