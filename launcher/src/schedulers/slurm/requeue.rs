//! `--requeue`: puts the Slurm job back into the queue if it is being ended by preemption or by its time limit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::scontrol::{self, JobStatus};
use super::step_id;
use crate::config::Options;
use crate::os::tree::Process;
use crate::os::user_signals::USER_SIGNALS;
use crate::os::vars::Vars;
use crate::output::OutputSink;

pub struct Requeue {
    job: String,
    sink: Arc<dyn OutputSink>,
    progress: Mutex<RequeueState>,
}

enum RequeueState {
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
    pub fn if_wanted(options: &Options, vars: &Vars, sink: Arc<dyn OutputSink>) -> Result<Option<Arc<Requeue>>> {
        if !options.requeue || vars.text("SLURM_PROCID").is_some_and(|task| task != "0") {
            return Ok(None);
        }
        let job = scontrol::job_name(vars).context("--requeue works only in a Slurm job")?;
        if step_id(vars).is_none() && is_below_batch_shell() {
            sink.say(
                "rsrun: --requeue may not work here: the batch shell gets the warning of --signal=B:, and Slurm ends \
                 the job when that shell dies\nhint: start rsrun with exec",
            );
        }
        Ok(Some(Arc::new(Requeue { job, sink, progress: RequeueState::NotAsked.into() })))
    }

    /// Asks Slurm, so it may take a while.
    pub fn warn_if_forbidden(&self) {
        let Ok(job) = JobStatus::describe(&self.job) else { return };
        let obstacle = match (job.field("BatchFlag"), job.field("Requeue")) {
            (Some("0"), _) => "is not a batch job",
            (_, Some("0")) => "may not be requeued\nhint: give sbatch --requeue too",
            _ => return,
        };
        self.sink.say(&format!("rsrun: --requeue cannot work, because Slurm job {} {obstacle}", self.job));
    }

    /// Requeueing starts Slurm's countdown to SIGKILL, so before the ranks have ended it is done only if that has
    /// started anyway.
    pub fn after_sigterm(&self) {
        self.consider(Duration::ZERO, false);
    }

    /// A program that has saved its work on a warning ends with any code, and often with 0. A job that is warned while
    /// it stops for a failure ends with that failure's code.
    pub fn after_the_end(&self, exit_code: i32, stop_signal: Option<Signal>, user_signal_ago: Option<Duration>) {
        let is_warning = |signal| exit_code == 128 + signal as i32 || exit_code != 0 && stop_signal == Some(signal);
        let was_stopped = USER_SIGNALS.into_iter().chain([Signal::SIGTERM]).any(is_warning);
        if let Some(ago) = was_stopped.then_some(Duration::ZERO).or(user_signal_ago) {
            self.consider(ago, true);
        }
    }

    fn consider(&self, signal_ago: Duration, ranks_have_ended: bool) {
        match self.advance(&mut self.progress.lock().unwrap(), signal_ago, ranks_have_ended) {
            Ok(()) => {}
            // A slow scontrol is killed with what the ranks leave behind. The call after their end makes up for it.
            Err(error) if !ranks_have_ended && error.to_string().is_empty() => {}
            Err(error) => self.sink.say(&format!("rsrun: cannot requeue Slurm job {}: {error:#}", self.job)),
        }
    }

    /// Goes by the job's count of restarts, because the supervisor reaps every child and may take scontrol's status.
    fn advance(&self, progress: &mut RequeueState, signal_ago: Duration, ranks_have_ended: bool) -> Result<()> {
        if let RequeueState::Requeued = progress {
            return Ok(());
        }
        let job = JobStatus::describe(&self.job)?;
        let restarts_now = count_of_restarts(&job)?;
        if let RequeueState::NotAsked = progress
            && (ranks_have_ended || !job.is_running())
            && let Some(reason) = reason_to_requeue(&job, signal_ago)
        {
            *progress = RequeueState::Asked { reason, restarts: restarts_now };
        }
        let RequeueState::Asked { reason, restarts } = *progress else { return Ok(()) };
        if restarts_now == restarts {
            let answer = scontrol::run(&["requeue", &self.job])?;
            ensure!(count_of_restarts(&JobStatus::describe(&self.job)?)? > restarts, "{answer}");
        }
        *progress = RequeueState::Requeued;
        self.sink.say(&format!("rsrun: Slurm job {} {reason}, and has been requeued", self.job));
        Ok(())
    }
}

fn count_of_restarts(job: &JobStatus) -> Result<u32> {
    job.field("Restarts").and_then(|count| count.parse().ok()).context("scontrol gives no count of restarts")
}

fn reason_to_requeue(job: &JobStatus, signal_ago: Duration) -> Option<&'static str> {
    if job.is_preempted() {
        return Some("was preempted");
    }
    (job.left_after_warning(signal_ago).is_some() || job.field("Reason") == Some("TimeLimit"))
        .then_some("is out of time")
}

/// Whether something stands between Slurm's daemon and the guard, which is this process's parent.
fn is_below_batch_shell() -> bool {
    let ancestors = std::iter::successors(Process::inspect(Pid::parent()), |process| Process::inspect(process.parent));
    let is_daemon = |process: Process| process.name().is_some_and(|name| name.starts_with("slurmstepd"));
    ancestors.map(is_daemon).position(|is_daemon| is_daemon).is_some_and(|depth| depth > 1)
}
