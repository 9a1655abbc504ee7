//! `rsrun status`: shows a job.

pub mod client;
pub mod search;
mod views;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Parser;

use super::records::{self, summary};
use crate::os::vars::Vars;
use crate::report::record::JobRecord;

const REFRESH: Duration = Duration::from_secs(1);
const MAX_ENDED_SHOWN: usize = 8;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Shows a job of yours: what its ranks are doing, or how it has ended and where its time went.
#[derive(Debug, Parser)]
#[command(name = "rsrun status", bin_name = "rsrun status")]
pub struct StatusOptions {
    /// Slurm's job id, the --rdzv-id, or the process id of rsrun [default: your only running job, else your last]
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

pub fn run(options: &StatusOptions, vars: &Vars) -> Result<i32> {
    let wanted = options.job.as_deref();
    if options.relay {
        return client::on_this_node(wanted)?.pop().map_or(Ok(1), |job| job.relay().map(|()| 0));
    }
    let search::Found { mut live, ended } = search::find(wanted, vars)?;
    if live.is_empty() {
        return records::print(&show_ended(&ended, options));
    }
    loop {
        let mut lines = Vec::new();
        let mut answering = Vec::new();
        for mut job in live {
            let Some(status) = job.ask()? else { continue };
            if !options.json && !lines.is_empty() {
                lines.push(String::new());
            }
            match options.json {
                true => lines.push(views::json(&job.job_info.title, &status, options.stacks).to_string()),
                false => lines.extend(views::text(&job.job_info.title, &status, options)),
            }
            answering.push(job);
        }
        live = answering;
        if live.is_empty() {
            break;
        }
        if !options.json && !options.watch && !ended.is_empty() {
            lines.push(String::new());
            lines.extend(show_ended(&ended, options));
        }
        let clear = if options.watch && !options.json && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        if writeln!(io::stdout(), "{clear}{}", lines.join("\n")).is_err() || !options.watch {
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

/// `records` has the newest first, and that is printed last.
fn show_ended(records: &[JobRecord], options: &StatusOptions) -> Vec<String> {
    if options.json {
        return records.iter().rev().map(|record| summary::json(record).to_string()).collect();
    }
    let mut sections: Vec<Vec<String>> = records.iter().take(MAX_ENDED_SHOWN).rev().map(summary::text).collect();
    if records.len() > MAX_ENDED_SHOWN {
        sections.push(vec!["rsrun jobs lists the earlier ones".into()]);
    }
    sections.join(&String::new())
}
