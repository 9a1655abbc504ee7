//! `rsrun status`: shows a running job.

pub mod desk;
mod finding;
mod views;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use crate::cli::StatusOptions;

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub fn run(options: &StatusOptions) -> Result<i32> {
    let wanted = options.job.as_deref();
    let job = match finding::on_this_node(wanted)? {
        None if !options.relay => finding::through_slurm(wanted)?,
        job => job,
    };
    let called = wanted.map(|name| format!(" called {name}")).unwrap_or_default();
    let mut job =
        job.ok_or_else(|| anyhow!("no job of yours{called} is running here\nhint: ask on one of the job's nodes"))?;
    if options.relay {
        return job.relay().map(|()| 0);
    }
    while let Some(status) = job.ask()? {
        let text = match options.json {
            true => views::json(&job.plate.title, &status, options.stacks).to_string(),
            false => views::text(&job.plate.title, &status, options).join("\n"),
        };
        let clear = if options.watch && !options.json && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        if writeln!(io::stdout(), "{clear}{text}").is_err() || !options.watch {
            return Ok(0);
        }
        std::thread::sleep(REFRESH);
    }
    if !options.watch {
        bail!("the job has just ended");
    }
    eprintln!("rsrun: the job has ended");
    Ok(0)
}
