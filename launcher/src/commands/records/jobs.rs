//! `rsrun jobs`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::Parser;
use serde_json::json;

use super::{print, summary};
use crate::history::files::{JobFiles, state_of};
use crate::os::vars::Vars;
use crate::os::{clock, hostlist};
use crate::report::record::JobRecord;
use crate::report::record::account::in_words;
use crate::report::{one_line, table};

const JSON_VERSION: u32 = 1;
const DEFAULT_COUNT: usize = 20;
const COMMAND_CHARS: usize = 30;
const CAUSE_CHARS: usize = 60;
/// A program's own error also falls on some node, and on the same one after a restart.
const JOBS_TO_EXCLUDE: usize = 2;

/// Lists your jobs, running and finished, with the newest last.
#[derive(Debug, Parser)]
#[command(name = "rsrun jobs", bin_name = "rsrun jobs")]
pub struct JobsOptions {
    /// Read only so many of the newest jobs [default: 20, or all with --nodes]
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// Read all jobs
    #[arg(long, conflicts_with = "last")]
    all: bool,
    /// Rank the hosts by the failures that they have caused, and print a list for Slurm's --exclude
    #[arg(long)]
    nodes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &JobsOptions, vars: &Vars) -> Result<i32> {
    let count = options.last.unwrap_or(if options.all || options.nodes { usize::MAX } else { DEFAULT_COUNT });
    let all = super::called(None, vars)?;
    let read = |files: &JobFiles| files.read().inspect_err(|error| eprintln!("rsrun: {error:#}")).ok();
    let records = all.iter().take(count).rev().filter_map(read);
    if options.nodes {
        return print(&nodes(records, options.json));
    }
    if options.json {
        let jobs: Vec<_> = records.map(|record| summary::brief_json(&record)).collect();
        return print(&[json!({ "version": JSON_VERSION, "jobs": jobs }).to_string()]);
    }
    let headings = ["JOB", "STARTED", "STATE", "RANKS", "NODES", "TIME", "RESTARTS", "COMMAND", "CAUSE"];
    let rows: Vec<_> =
        [headings.map(String::from).to_vec()].into_iter().chain(records.map(|record| row(&record))).collect();
    print(&table(&rows))
}

fn row(record: &JobRecord) -> Vec<String> {
    let state = state_of(record);
    let end = if state == "running" { clock::now() } else { record.updated };
    vec![
        record.name().into(),
        clock::local(record.started),
        state.replace('_', " "),
        record.ranks().to_string(),
        record.nodes.len().to_string(),
        in_words(end - record.started),
        record.restarts().to_string(),
        one_line(&record.command, COMMAND_CHARS),
        one_line(summary::cause_of(record).unwrap_or_default(), CAUSE_CHARS),
    ]
}

#[derive(Default)]
struct HostFailures {
    count: u32,
    /// The places of those jobs in the list.
    jobs: BTreeSet<usize>,
    /// It was lost, or its hardware was found broken.
    is_certain: bool,
    last_time: f64,
    last_job: String,
    last_cause: String,
}

fn nodes(records: impl Iterator<Item = JobRecord>, as_json: bool) -> Vec<String> {
    let mut by_host = BTreeMap::<String, HostFailures>::new();
    for (place, record) in records.enumerate() {
        for attempt in &record.attempts {
            // In a job of one node, any failure is on that node.
            let suspects =
                attempt.hosts_at_fault.iter().filter(|host| attempt.is_fault_of_node || attempt.hosts != **host);
            for host in suspects {
                let failures = by_host.entry(host.clone()).or_default();
                failures.count += 1;
                failures.jobs.insert(place);
                failures.is_certain |= attempt.is_fault_of_node;
                failures.last_time = attempt.ended.unwrap_or_default();
                failures.last_job = record.name().into();
                failures.last_cause = attempt.cause.clone().unwrap_or_default();
            }
        }
    }
    let mut ranked: Vec<(String, HostFailures)> = by_host.into_iter().collect();
    let is_bad = |failures: &HostFailures| failures.is_certain || failures.jobs.len() >= JOBS_TO_EXCLUDE;
    // Slurm knows nodes by their short names.
    let short = |host: &String| host.split('.').next().unwrap_or_default().to_string();
    let bad: Vec<String> =
        ranked.iter().filter(|(_, failures)| is_bad(failures)).map(|(host, _)| short(host)).collect();
    let exclude = hostlist::compress(&bad);
    ranked.sort_by_key(|(_, failures)| std::cmp::Reverse(failures.count));
    if as_json {
        let describe = |(host, its): &(String, HostFailures)| json!({ "host": host, "failures": its.count, "last_time": its.last_time, "last_job": its.last_job, "last_cause": its.last_cause });
        let hosts: Vec<_> = ranked.iter().map(describe).collect();
        return vec![json!({ "version": JSON_VERSION, "hosts": hosts, "exclude": exclude }).to_string()];
    }
    let row = |(host, its): (String, HostFailures)| {
        vec![
            host,
            its.count.to_string(),
            clock::local(its.last_time),
            its.last_job,
            one_line(&its.last_cause, CAUSE_CHARS),
        ]
    };
    let headings = ["HOST", "FAILURES", "LAST", "JOB", "CAUSE"].map(String::from).to_vec();
    let mut lines = table(&[headings].into_iter().chain(ranked.into_iter().map(row)).collect::<Vec<_>>());
    if !bad.is_empty() {
        lines.push(format!("\n--exclude='{exclude}'"));
    }
    lines
}
