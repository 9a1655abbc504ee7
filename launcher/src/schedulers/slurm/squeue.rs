//! The user's running jobs.

use std::process::Command;

use anyhow::{Result, ensure};

pub struct RunningJob {
    pub id: String,
    /// It differs from the id for a job of an array.
    pub shown_id: String,
    pub name: String,
}

/// There are none on a machine without Slurm.
pub fn running_jobs() -> Result<Vec<RunningJob>> {
    let listing = Command::new("squeue").args(["--me", "--noheader", "--states=RUNNING", "--format=%A %i %j"]).output();
    let Ok(listing) = listing else { return Ok(Vec::new()) };
    ensure!(listing.status.success(), "squeue failed: {}", String::from_utf8_lossy(&listing.stderr).trim());
    let job = |line: &str| {
        let mut fields = line.splitn(3, ' ').map(String::from);
        Some(RunningJob { id: fields.next()?, shown_id: fields.next()?, name: fields.next()? })
    };
    Ok(String::from_utf8_lossy(&listing.stdout).lines().filter_map(job).collect())
}
