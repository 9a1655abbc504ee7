//! `rsrun status`: shows a running job.

mod client;
mod views;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::Parser;

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Shows a running job of yours: from any of its nodes, or under Slurm from the login node.
#[derive(Debug, Parser)]
#[command(name = "rsrun status", bin_name = "rsrun status")]
pub struct StatusOptions {
    /// Slurm's job id, the --rdzv-id, or the process id of rsrun [default: your only job]
    pub job: Option<String>,
    /// Add the ranks' Python stacks
    #[arg(long)]
    pub stacks: bool,
    /// Print JSON; with --watch, one line for each refresh
    #[arg(long)]
    pub json: bool,
    /// Keep refreshing, with a grid of the ranks, until the job ends
    #[arg(long)]
    pub watch: bool,
    /// Pass the agent's answers on to the `rsrun status` that has started this one
    #[arg(long, hide = true)]
    pub relay: bool,
}

pub fn run(options: &StatusOptions) -> Result<i32> {
    let wanted = options.job.as_deref();
    let job = match client::on_this_node(wanted)? {
        None if !options.relay => client::through_slurm(wanted)?,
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
            true => views::json(&job.job_info.title, &status, options.stacks).to_string(),
            false => views::text(&job.job_info.title, &status, options).join("\n"),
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
