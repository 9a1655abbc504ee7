//! What Slurm's controller says of the running job, and the time that it leaves the ranks after a signal.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::os::vars::Vars;

/// A signal this close to the time limit is taken for the warning that `sbatch --signal` asks for.
const LONGEST_WARNING: Duration = Duration::from_secs(15 * 60);
/// Slurm's SIGKILL takes rsrun too, which could then not report it.
const TIME_TO_REPORT: Duration = Duration::from_secs(1);

/// What `scontrol` calls this job.
pub fn job_name(vars: &Vars) -> Option<String> {
    match vars.text("SLURM_ARRAY_JOB_ID").zip(vars.text("SLURM_ARRAY_TASK_ID")) {
        // The id of an array's last job also stands for the whole array.
        Some((array, index)) => Some(format!("{array}_{index}")),
        None => super::job_id(vars).map(String::from),
    }
}

pub struct JobStatus(String);

impl JobStatus {
    pub fn describe(id: &str) -> Result<JobStatus> {
        let job = JobStatus(run(&["--oneliner", "show", "job", id])?);
        ensure!(job.field("JobState").is_some(), "{}", job.0);
        Ok(job)
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Otherwise Slurm's countdown to SIGKILL has begun.
    pub fn is_running(&self) -> bool {
        self.field("JobState") == Some("RUNNING")
    }

    /// The time that is left, if a signal which came this long ago was a warning of the job's end.
    pub fn left_after_warning(&self, ago: Duration) -> Option<Duration> {
        let end = Duration::from_secs(self.field("EndTime")?.parse().ok()?);
        let left = end.saturating_sub(UNIX_EPOCH.elapsed().ok()?);
        (self.is_running() && (left + ago <= LONGEST_WARNING || self.is_preempted())).then_some(left)
    }

    pub fn is_preempted(&self) -> bool {
        self.field("PreemptTime").is_some_and(|time| time != "None")
    }
}

/// How long ranks may take after a signal that came this long ago. `usual` holds where Slurm sets no limit.
pub fn grace(id: &str, ago: Duration, usual: Duration) -> Option<Duration> {
    let job = JobStatus::describe(id).ok()?;
    let settings = run(&["show", "config"]).ok()?;
    let setting = settings.lines().find_map(|line| line.strip_prefix("KillWait")?.split_whitespace().nth(1));
    let kill_wait = Duration::from_secs(setting?.parse().ok()?);
    Some(match job.left_after_warning(ago) {
        Some(left) => (ago + left + kill_wait).saturating_sub(TIME_TO_REPORT),
        None if job.is_running() => kill_wait.max(usual),
        None => kill_wait.saturating_sub(TIME_TO_REPORT),
    })
}

/// Returns all that it says.
pub fn run(arguments: &[&str]) -> Result<String> {
    let (mut said, writer) = std::io::pipe()?;
    let mut command = Command::new("scontrol");
    command.args(arguments).env("SLURM_TIME_FORMAT", "%s");
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // Requeueing makes Slurm send SIGTERM to all of the job's processes, this one among them.
    // SAFETY: one system call, which installs no handler.
    unsafe { command.pre_exec(|| Ok(signal(Signal::SIGTERM, SigHandler::SigIgn).map(drop)?)) };
    let mut child = command.spawn().context("cannot run scontrol")?;
    let mut text = Vec::new();
    // It holds the pipe open.
    drop(command);
    said.read_to_end(&mut text)?;
    let _ = child.wait();
    Ok(String::from_utf8_lossy(&text).trim().into())
}
