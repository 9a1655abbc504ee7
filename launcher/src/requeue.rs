//! `--requeue`: puts the Slurm job back into the queue if it is being ended by preemption or by its time limit.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cli::Options;
use crate::output::Audience;
use crate::vars::Vars;

/// A SIGTERM this close to the time limit is taken for the warning that `sbatch --signal` asks for.
const LONGEST_WARNING: Duration = Duration::from_secs(15 * 60);

pub struct Requeue {
    job: String,
    audience: Arc<dyn Audience>,
    is_done: Mutex<bool>,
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
        Ok(Some(Arc::new(Requeue { job, audience, is_done: false.into() })))
    }

    /// For a job that got SIGTERM. Requeueing starts Slurm's countdown to SIGKILL, so before the ranks have ended it
    /// is done only if that has started anyway.
    pub fn consider(&self, ranks_have_ended: bool) {
        let mut is_done = self.is_done.lock().unwrap();
        let mut requeue = || -> Result<()> {
            let description = scontrol(&["--oneliner", "show", "job", &self.job])?;
            let is_due = ranks_have_ended || field(&description, "JobState") != Some("RUNNING");
            if let Some(reason) =
                reason_to_requeue(&description).filter(|_| is_due && !std::mem::replace(&mut *is_done, true))
            {
                scontrol(&["requeue", &self.job])?;
                self.audience.say(&format!("rsrun: Slurm job {} {reason}, and has been requeued", self.job));
            }
            Ok(())
        };
        if let Err(error) = requeue() {
            self.audience.say(&format!("rsrun: cannot requeue Slurm job {}: {error:#}", self.job));
        }
    }
}

fn scontrol(arguments: &[&str]) -> Result<String> {
    let (mut said, writer) = std::io::pipe()?;
    let spawned = Command::new("scontrol")
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn();
    let (mut child, mut text) = (spawned.context("cannot run scontrol")?, Vec::new());
    said.read_to_end(&mut text)?;
    let text = String::from_utf8_lossy(&text);
    // The supervisor reaps every child, and may have taken this one's status.
    ensure!(child.wait().ok().is_none_or(|status| status.success()), "{}", text.trim());
    Ok(text.into())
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
