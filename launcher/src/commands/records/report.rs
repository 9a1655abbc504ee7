//! `rsrun report`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::history::files::state_of;
use crate::os::clock;
use crate::os::vars::Vars;
use crate::report::record::page;

/// Writes a page about a job: its attempts and events over time, the time that it has lost, and its verdict.
#[derive(Debug, Parser)]
#[command(name = "rsrun report", bin_name = "rsrun report")]
pub struct ReportOptions {
    /// Slurm's job id, the --rdzv-id, or the process id of rsrun [default: your last job]
    job: Option<String>,
    /// Where to write it [default: rsrun-JOB.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(options: &ReportOptions, vars: &Vars) -> Result<i32> {
    let (_, record) = super::choose(options.job.as_deref(), vars)?;
    let path = options.output.clone().unwrap_or(format!("rsrun-{}.html", record.name().replace('/', "_")).into());
    let html = page::html(&record, state_of(&record), &clock::local(record.started));
    ensure!(path.metadata().map_or(true, |file| file.is_file()), "{} is not a regular file", path.display());
    rsrun_trace::write_file(&path, |file| file.write_all(html.as_bytes()))?;
    eprintln!("rsrun: wrote {}", path.display());
    Ok(0)
}
