//! Finds what a name stands for: running jobs, and the records of those that have ended.

use std::cell::LazyCell;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::client::{self, JobConnection};
use crate::commands::records;
use crate::history::files::{JobFiles, state_of};
use crate::os::vars::Vars;
use crate::report::record::JobRecord;
use crate::schedulers::slurm::squeue::{self, QueuedJob};

/// The job may hang for the very reason that the home directory does.
const RECORD_TIMEOUT: Duration = Duration::from_secs(3);
/// An allocation may run rsrun many times.
const MAX_RECORDS: usize = 64;

#[derive(Default)]
pub struct Found {
    pub live: Vec<JobConnection>,
    /// The newest first.
    pub ended: Vec<JobRecord>,
}

/// There are several only if they share an allocation, or are the roles of one job file.
pub fn find(wanted: Option<&str>, vars: &Vars) -> Result<Found> {
    let live = client::on_this_node(wanted)?;
    let allocation = live.first().and_then(|first| first.job_info.slurm_job.clone());
    let share_allocation = allocation.is_some() && live.iter().all(|job| job.job_info.slurm_job == allocation);
    let choice =
        |job: &JobConnection| format!("\n  rsrun status {}    # {}", job.job_info.names[0], job.job_info.title);
    let list: String = live.iter().map(choice).collect();
    let share_pid = live.iter().all(|job| job.job_info.names[0] == live[0].job_info.names[0]);
    ensure!(share_pid || share_allocation, "{} jobs of yours run on this node; choose one:{list}", live.len());
    if !live.is_empty() {
        let whole = allocation.filter(|id| wanted.is_none_or(|wanted| wanted == id));
        let records = whole.map(|id| recorded(Some(&id), vars)).unwrap_or_default();
        return Ok(with_records(live, records));
    }

    let queue = in_slurms_queue(wanted);
    let waiting = queue.iter().flatten().find(|job| !job.is_running).map(|job| job.shown_id.clone());
    let slurm_job = queue.and_then(only_running);
    let id = slurm_job.as_ref().ok().and_then(Option::as_deref);
    let mut found = with_records(live, recorded(id.or(wanted), vars));
    match slurm_job {
        Ok(Some(id)) if found.live.is_empty() && found.ended.is_empty() => {
            match client::through_slurm(&id, None, &id) {
                Ok(job) => found.live.push(job),
                Err(_)
                    if wanted.is_none()
                        && let Some(last) = recorded(None, vars).into_iter().next() =>
                {
                    eprintln!("rsrun: Slurm job {id} runs no rsrun at the moment");
                    found.ended.push(last)
                }
                Err(error) => return Err(error),
            }
        }
        Err(error) if found.live.is_empty() && found.ended.is_empty() => return Err(error),
        _ => {}
    }
    if let Some(id) = waiting.filter(|_| found.live.is_empty()) {
        ensure!(!found.ended.is_empty(), "Slurm job {id} is still waiting in the queue");
        eprintln!("rsrun: Slurm job {id} is waiting in the queue");
    }
    let called = wanted.map(|name| format!(" called {name}")).unwrap_or_default();
    match found.live.is_empty() && found.ended.is_empty() {
        true => Err(anyhow!(
            "no job of yours{called} is running here, or has a record\nhint: ask on one of the job's nodes"
        )),
        false => Ok(found),
    }
}

/// The Slurm jobs that have that name, or all of the user's.
fn in_slurms_queue(wanted: Option<&str>) -> Result<Vec<QueuedJob>> {
    let mut jobs = squeue::jobs()?;
    jobs.retain(|job| wanted.is_none_or(|wanted| [&job.id, &job.shown_id, &job.name].iter().any(|its| *its == wanted)));
    Ok(jobs)
}

/// Returns its id.
fn only_running(mut jobs: Vec<QueuedJob>) -> Result<Option<String>> {
    jobs.retain(|job| job.is_running);
    let choice = |job: &QueuedJob| format!("\n  rsrun status {}    # {}", job.shown_id, job.name);
    let list: String = jobs.iter().take(20).map(choice).collect();
    ensure!(jobs.len() < 2, "{} Slurm jobs of yours are running; choose one:{list}", jobs.len());
    Ok(jobs.pop().map(|job| job.id))
}

/// The newest with that name, and those of the same allocation if the name is the allocation's.
fn recorded(name: Option<&str>, vars: &Vars) -> Vec<JobRecord> {
    let name = name.map(String::from);
    let vars = vars.clone();
    let (sender, records) = mpsc::channel();
    std::thread::spawn(move || {
        let all = records::called(name.as_deref(), &vars).unwrap_or_default();
        let read = |files: &JobFiles| files.read().inspect_err(|error| eprintln!("rsrun: {error:#}")).ok();
        let mut records = all.iter().take(MAX_RECORDS).filter_map(read);
        let newest = records.next();
        let is_allocation = name.is_some() && newest.as_ref().is_some_and(|newest| newest.slurm_job == name);
        let parent = newest.as_ref().filter(|newest| newest.role.is_some()).map(|newest| newest.writer.pid);
        let others = records.take_while(|record| is_allocation || Some(record.writer.pid) == parent);
        sender.send(
            newest
                .into_iter()
                .chain(others.take(if is_allocation || parent.is_some() { MAX_RECORDS } else { 0 }))
                .collect(),
        )
    });
    records.recv_timeout(RECORD_TIMEOUT).unwrap_or_else(|_| {
        eprintln!("rsrun: the directory of records does not answer");
        Vec::new()
    })
}

/// Connects to the recorded jobs that still run.
fn with_records(mut live: Vec<JobConnection>, records: Vec<JobRecord>) -> Found {
    let mut ended = Vec::new();
    let queue = LazyCell::new(|| squeue::jobs().unwrap_or_default());
    for record in records {
        let is_running = state_of(&record) == "running";
        if is_running && live.iter().any(|job| job.job_info.job == record.writer.job) {
            continue;
        }
        let is_allocated = |id: &&String| queue.iter().any(|job| job.is_running && job.id == **id);
        let connect = |id: &String| match record.writer.node.as_str() {
            // The record is a moment behind a job that has just begun.
            "" if live.is_empty() => client::through_slurm(id, None, id).ok(),
            "" => None,
            node => client::through_slurm(id, Some(node), &record.writer.job).ok(),
        };
        match record.slurm_job.as_ref().filter(|_| is_running).filter(is_allocated).and_then(connect) {
            Some(job) => live.push(job),
            None => ended.push(record),
        }
    }
    Found { live, ended }
}
