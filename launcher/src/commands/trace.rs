//! `rsrun trace`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use rsrun_trace::{Analysis, Naming, Trace};

use crate::os::hostlist;

/// Says which rank arrives late and which link is slow. Writes DIR/report.html, and DIR/trace.json for Perfetto.
#[derive(Debug, Parser)]
#[command(name = "rsrun trace", bin_name = "rsrun trace")]
pub struct TraceOptions {
    /// What --trace was given, for its newest attempt, or one of the run-* directories in it
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(TraceOptions { directory }: &TraceOptions) -> Result<i32> {
    let trace = Trace::read(directory)?;
    let analysis = Analysis::of(&trace);
    let words = analysis.words(Naming { numbers: hostlist::summarize_numbers, hosts: hostlist::summarize });
    write!(std::io::stdout(), "{words}")?;
    let page = directory.join("report.html");
    let chrome_trace = directory.join("trace.json");
    analysis.write_page(&words, &page)?;
    analysis.write_chrome_trace(&chrome_trace)?;
    eprintln!("rsrun: wrote {}, and {} for Perfetto", page.display(), chrome_trace.display());
    Ok(0)
}
