//! Traces as files, and what they say about a job. docs/traces.md gives the rules.

mod bandwidth;
mod calls;
mod chrome;
pub mod files;
mod lateness;
mod links;
mod numbers;
pub mod page;
mod reading;
#[cfg(test)]
mod tests;
mod words;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::calls::TracedCalls;
use crate::lateness::Lateness;
use crate::links::Links;
pub use crate::reading::Trace;
pub use crate::words::{Naming, Summary};

pub struct Analysis<'a> {
    trace: &'a Trace,
    calls: TracedCalls<'a>,
    lateness: Lateness,
    links: Links,
}

impl<'a> Analysis<'a> {
    pub fn of(trace: &'a Trace) -> Analysis<'a> {
        let calls = TracedCalls::of(trace);
        Analysis { lateness: Lateness::of(trace, &calls), links: Links::of(trace, &calls), calls, trace }
    }

    pub fn words(&self, naming: Naming) -> Summary {
        Summary::of(self, naming)
    }

    pub fn write_chrome_trace(&self, path: &Path) -> Result<()> {
        write_file(path, |file| chrome::write(self, file))
    }

    pub fn write_page(&self, words: &Summary, path: &Path) -> Result<()> {
        write_file(path, |file| file.write_all(page::html(self, words).as_bytes()))
    }
}

/// The file is as private as the trace, because it holds the command line too. It takes its place by renaming, so that
/// a link in someone else's trace leads nowhere.
pub fn write_file(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = NamedTempFile::new_in(path.with_file_name(".")).and_then(|draft| {
        let mut draft = BufWriter::with_capacity(1 << 20, draft);
        fill(&mut draft)?;
        Ok(draft.into_inner()?.persist(path).map(drop)?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}
