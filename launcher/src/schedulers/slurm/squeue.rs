//! The user's jobs that run or wait.

use std::process::Command;

use anyhow::{Result, ensure};

pub struct QueuedJob {
    pub id: String,
    /// It differs from the id for a job of an array.
    pub shown_id: String,
    pub name: String,
    pub is_running: bool,
}

/// There are none on a machine without Slurm.
pub fn jobs() -> Result<Vec<QueuedJob>> {
    let arguments = ["--me", "--noheader", "--states=RUNNING,PENDING,CONFIGURING", "--format=%T %A %i %j"];
    let Ok(listing) = Command::new("squeue").args(arguments).output() else { return Ok(Vec::new()) };
    ensure!(listing.status.success(), "squeue failed: {}", String::from_utf8_lossy(&listing.stderr).trim());
    let job = |line: &str| {
        let mut fields = line.splitn(4, ' ').map(String::from);
        let is_running = fields.next()? == "RUNNING";
        Some(QueuedJob { id: fields.next()?, shown_id: fields.next()?, name: fields.next()?, is_running })
    };
    Ok(String::from_utf8_lossy(&listing.stdout).lines().filter_map(job).collect())
}
