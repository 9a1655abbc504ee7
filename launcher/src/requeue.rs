//! `--requeue`: puts the Slurm job back into the queue if it is being ended by preemption or by its time limit.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::cli::Options;
use crate::output::Audience;
use crate::vars::Vars;

/// A SIGTERM this close to the time limit is taken for the warning that `sbatch --signal` asks for.
const LONGEST_WARNING: Duration = Duration::from_secs(15 * 60);

pub struct Requeue {
    job: String,
    audience: Arc<dyn Audience>,
    progress: Mutex<Progress>,
}

enum Progress {
    NotAsked,
    /// With the job's count of restarts at that time.
    Asked {
        reason: &'static str,
        restarts: u32,
    },
    Requeued,
}

impl Requeue {
    /// Of several tasks, the first sees to it.
    pub fn if_wanted(options: &Options, vars: &Vars, audience: Arc<dyn Audience>) -> Result<Option<Arc<Requeue>>> {
        if !options.requeue || vars.text("SLURM_PROCID").is_some_and(|task| task != "0") {
            return Ok(None);
        }
        let job = match vars.text("SLURM_ARRAY_JOB_ID").zip(vars.text("SLURM_ARRAY_TASK_ID")) {
            // The id of an array's last job also stands for the whole array.
            Some((array, index)) => format!("{array}_{index}"),
            None => vars.text("SLURM_JOB_ID").context("--requeue works only in a Slurm job")?.into(),
        };
        Ok(Some(Arc::new(Requeue { job, audience, progress: Progress::NotAsked.into() })))
    }

    /// For a job that got SIGTERM. Requeueing starts Slurm's countdown to SIGKILL, so before the ranks have ended it
    /// is done only if that has started anyway.
    pub fn consider(&self, ranks_have_ended: bool) {
        match self.advance(&mut self.progress.lock().unwrap(), ranks_have_ended) {
            Ok(()) => {}
            // A slow scontrol is killed with what the ranks leave behind. The call after their end makes up for it.
            Err(error) if !ranks_have_ended && error.to_string().is_empty() => {}
            Err(error) => self.audience.say(&format!("rsrun: cannot requeue Slurm job {}: {error:#}", self.job)),
        }
    }

    /// Goes by the job's count of restarts, because the supervisor reaps every child and may take scontrol's status.
    fn advance(&self, progress: &mut Progress, ranks_have_ended: bool) -> Result<()> {
        if let Progress::Requeued = progress {
            return Ok(());
        }
        let description = self.describe()?;
        let restarts_now = count_of_restarts(&description)?;
        if let Progress::NotAsked = progress
            && (ranks_have_ended || field(&description, "JobState") != Some("RUNNING"))
            && let Some(reason) = reason_to_requeue(&description)
        {
            *progress = Progress::Asked { reason, restarts: restarts_now };
        }
        let Progress::Asked { reason, restarts } = *progress else { return Ok(()) };
        if restarts_now == restarts {
            let answer = scontrol(&["requeue", &self.job])?;
            ensure!(count_of_restarts(&self.describe()?)? > restarts, "{answer}");
        }
        *progress = Progress::Requeued;
        self.audience.say(&format!("rsrun: Slurm job {} {reason}, and has been requeued", self.job));
        Ok(())
    }

    fn describe(&self) -> Result<String> {
        let answer = scontrol(&["--oneliner", "show", "job", &self.job])?;
        ensure!(field(&answer, "JobState").is_some(), "{answer}");
        Ok(answer)
    }
}

/// Returns all that it says.
fn scontrol(arguments: &[&str]) -> Result<String> {
    let (mut said, writer) = std::io::pipe()?;
    let mut command = Command::new("scontrol");
    command.args(arguments).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // Requeueing makes Slurm send SIGTERM to all of the job's processes, this one among them.
    // SAFETY: one system call, which installs no handler.
    unsafe { command.pre_exec(|| Ok(signal(Signal::SIGTERM, SigHandler::SigIgn).map(drop)?)) };
    let (mut child, mut text) = (command.spawn().context("cannot run scontrol")?, Vec::new());
    // It holds the pipe open.
    drop(command);
    said.read_to_end(&mut text)?;
    let _ = child.wait();
    Ok(String::from_utf8_lossy(&text).trim().into())
}

fn count_of_restarts(description: &str) -> Result<u32> {
    field(description, "Restarts").and_then(|count| count.parse().ok()).context("scontrol gives no count of restarts")
}

fn field<'a>(description: &'a str, name: &str) -> Option<&'a str> {
    description.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

fn reason_to_requeue(description: &str) -> Option<&'static str> {
    let field = |name| field(description, name);
    let time_left = || Some(duration(field("TimeLimit")?)?.saturating_sub(duration(field("RunTime")?)?));
    let is_warned = field("JobState") == Some("RUNNING") && time_left().is_some_and(|left| left <= LONGEST_WARNING);
    if field("PreemptTime").is_some_and(|time| time != "None") {
        Some("was preempted")
    } else {
        (is_warned || field("Reason") == Some("TimeLimit")).then_some("is out of time")
    }
}

/// As in `2-03:00:00`.
fn duration(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86400]);
    parts.map(|(number, unit)| Some(number.parse::<u64>().ok()? * unit)).sum::<Option<u64>>().map(Duration::from_secs)
}
