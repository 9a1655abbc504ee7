//! A job's record, as it is stored, and how events change it. However long the job, its size has a bound.

pub mod account;
pub mod page;
pub mod tails;
#[cfg(test)]
mod tests;

use rsrun_proto::job::{Account, Cause, Event, Notice};
use serde::{Deserialize, Serialize};

use super::one_line;
use super::verdict::{self, Ending};
use crate::os::hostlist;
use crate::output::secrets::Secrets;

pub const VERSION: u32 = 1;
/// Beyond this, the first and the latest are kept.
const MAX_ATTEMPTS: usize = 1200;
/// So many of the latest keep their whole verdict.
const MAX_VERDICTS: usize = 8;
const MAX_VERDICT_BYTES: usize = 16 << 10;
const MAX_EVENTS: usize = 500;
const MAX_LINE_BYTES: usize = 300;
const MAX_HOSTS_AT_FAULT: usize = 4;
const MAX_LOG_DIRECTORIES: usize = 4096;

/// Times are seconds since 1970.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub version: u32,
    pub command: String,
    pub directory: String,
    pub run_id: String,
    /// Its name in a job file that has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    pub slurm_job: Option<String>,
    pub slurm_cluster: Option<String>,
    /// Whoever has written this.
    pub writer: RecordAuthor,
    pub started: f64,
    pub updated: f64,
    /// How often Slurm has started the job again, and how long it has waited for that.
    pub requeues: u32,
    pub queued_seconds: f64,
    /// Each node's name and number of ranks in the latest attempt, in the order of the ranks.
    pub nodes: Vec<(String, u32)>,
    /// The agents' own, since the last requeue.
    pub log_directories: Vec<String>,
    pub attempts: Vec<AttemptRecord>,
    /// The sum of those that were dropped.
    pub dropped_attempts: DroppedAttempts,
    pub events: Vec<TimedEvent>,
    pub end: Option<EndRecord>,
    /// When the wait began that has been told of and is not over.
    #[serde(skip)]
    pub waiting_since: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordAuthor {
    /// Each that continues the record counts on.
    pub generation: u32,
    pub host: String,
    pub pid: u32,
    /// What the job's agents say of themselves, and the node of one of them.
    pub job: String,
    pub node: String,
    /// How many attempts there were before the last requeue, after which the job counts from 0 again.
    pub earlier_attempts: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub number: u32,
    pub started: f64,
    pub ended: Option<f64>,
    pub ranks: u32,
    pub hosts: String,
    pub outcome: Option<String>,
    pub cause: Option<String>,
    pub verdict: Option<String>,
    pub hosts_at_fault: Vec<String>,
    /// Those were lost or have broken hardware. Otherwise they have only run the ranks that are to blame.
    pub is_fault_of_node: bool,
    pub start_up_seconds: f64,
    pub hang_seconds: f64,
    pub straggler_seconds: f64,
    pub stopping_seconds: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DroppedAttempts {
    pub count: u32,
    pub training_seconds: f64,
    pub hang_seconds: f64,
    pub straggler_seconds: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimedEvent {
    pub time: f64,
    pub text: String,
    /// How long the wait that it tells of had lasted by then.
    pub waited_seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndRecord {
    pub exit_code: i32,
    pub outcome: String,
    pub cause: Option<String>,
    pub verdict: Option<String>,
}

impl JobRecord {
    /// What the user calls the job.
    pub fn name(&self) -> &str {
        const SHOWN_OF_A_RANDOM_ID: usize = 8;
        let is_random = self.run_id.len() == 32 && self.run_id.bytes().all(|letter| letter.is_ascii_hexdigit());
        let slurm_job = self.slurm_job.as_deref().filter(|_| self.role.is_none());
        slurm_job.unwrap_or(if is_random { &self.run_id[..SHOWN_OF_A_RANDOM_ID] } else { &self.run_id })
    }

    pub fn ranks(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.ranks)
    }

    pub fn restarts(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    pub fn apply(&mut self, event: &Event, time: f64, secrets: &Secrets) {
        // Another node's clock may be behind.
        let time = time.max(self.updated);
        match event {
            Event::Coordinating(coordination) => {
                self.writer.job = coordination.job.clone();
                self.writer.node = coordination.node.clone();
                self.run_id = one_line(&coordination.run_id, MAX_LINE_BYTES);
            }
            Event::Started { attempt, nodes } => self.start_attempt(*attempt, nodes, time),
            Event::LogDirectory(directory) => {
                if self.log_directories.len() < MAX_LOG_DIRECTORIES && !self.log_directories.contains(directory) {
                    self.log_directories.push(directory.clone());
                }
            }
            Event::Notice(notice) => {
                let waited = match notice {
                    Notice::Wait { waited, .. } | Notice::WaitIsOver(waited) => Some(waited.as_secs_f64()),
                    _ => None,
                };
                if let Some(waited) = waited {
                    self.waiting_since = matches!(notice, Notice::Wait { .. }).then_some(time - waited);
                }
                self.add_event(time, secrets.masked(&verdict::notice(notice)).trim_start_matches("rsrun: "), waited);
            }
            Event::Progress(progress) => self.open_attempt().into_iter().for_each(|its| its.take(progress.account)),
            Event::AttemptEnded { cause, hosts_at_fault, is_fault_of_node, account } => {
                if let Some(since) = self.waiting_since.take() {
                    let stopped = time - account.unwrap_or_default().stopping.as_secs_f64();
                    self.add_event(stopped, "the attempt has ended in that wait", Some(stopped - since));
                }
                if let Some(attempt) = self.open_attempt() {
                    account.iter().for_each(|account| attempt.take(*account));
                    attempt.is_fault_of_node = *is_fault_of_node;
                    attempt.end(cause.as_ref(), hosts_at_fault, time, secrets);
                }
            }
            Event::Resigned | Event::Output { .. } => {}
        }
        self.updated = time;
    }

    pub fn finish(&mut self, ending: &Ending, time: f64, secrets: &Secrets) {
        self.updated = time.max(self.updated);
        let (outcome, cause) = ending.cause.clone().map_or(("success".into(), None), |(word, line)| (word, Some(line)));
        let cause = cause.map(|cause| one_line(&secrets.masked(&cause), MAX_LINE_BYTES));
        self.close_attempt(&outcome, cause.clone());
        let verdict = ending.message.as_ref().map(|message| bounded(&secrets.masked(message)));
        self.end = Some(EndRecord { exit_code: ending.code, outcome, cause, verdict });
    }

    /// For a record that another rsrun has begun. `later` is the one that this would have begun.
    pub fn continue_as(&mut self, later: &JobRecord) {
        if later.requeues > self.requeues {
            self.close_attempt("lost", None);
            self.queued_seconds += (later.started - self.updated).max(0.0);
            self.updated = self.updated.max(later.started);
            self.add_event(self.updated, "Slurm has started the job again", None);
            self.requeues = later.requeues;
            self.log_directories.clear();
            self.writer.earlier_attempts = self.attempts.last().map_or(0, |attempt| attempt.number + 1);
        }
        let RecordAuthor { generation, earlier_attempts, .. } = self.writer;
        self.writer = RecordAuthor { generation: generation + 1, earlier_attempts, ..later.writer.clone() };
        self.end = None;
    }

    fn start_attempt(&mut self, number: u32, nodes: &[(String, u32)], time: f64) {
        self.close_attempt("lost", None);
        let hosts: Vec<String> = nodes.iter().map(|(host, _)| host.clone()).collect();
        self.attempts.push(AttemptRecord {
            number: self.writer.earlier_attempts + number,
            started: time,
            ranks: nodes.iter().map(|(_, ranks)| ranks).sum(),
            hosts: one_line(&hostlist::summarize(&hosts), MAX_LINE_BYTES),
            ..AttemptRecord::default()
        });
        self.nodes = nodes.to_vec();
        if let Some(old) = self.attempts[1..].iter_mut().rev().nth(MAX_VERDICTS) {
            old.verdict = None;
        }
        if self.attempts.len() > MAX_ATTEMPTS {
            let old = self.attempts.remove(1);
            let sum = &mut self.dropped_attempts;
            sum.count += 1;
            sum.training_seconds += old.training_seconds(time);
            sum.hang_seconds += old.hang_seconds;
            sum.straggler_seconds += old.straggler_seconds;
        }
    }

    fn open_attempt(&mut self) -> Option<&mut AttemptRecord> {
        self.attempts.last_mut().filter(|attempt| attempt.ended.is_none())
    }

    /// For one whose end the coordinator has not told.
    fn close_attempt(&mut self, outcome: &str, cause: Option<String>) {
        let time = self.updated;
        if let Some(attempt) = self.open_attempt() {
            attempt.ended = Some(time);
            attempt.outcome = Some(outcome.into());
            attempt.cause = cause;
        }
    }

    fn add_event(&mut self, time: f64, text: &str, waited_seconds: Option<f64>) {
        self.events.push(TimedEvent { time, text: one_line(text, MAX_LINE_BYTES), waited_seconds });
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }
}

impl AttemptRecord {
    fn take(&mut self, account: Account) {
        [self.start_up_seconds, self.hang_seconds, self.straggler_seconds, self.stopping_seconds] =
            [account.start_up, account.hangs, account.stragglers, account.stopping]
                .map(|part| part.as_millis() as f64 / 1e3);
    }

    fn end(&mut self, cause: Option<&Cause>, hosts_at_fault: &[String], time: f64, secrets: &Secrets) {
        let has_grown = matches!(cause, Some(Cause::NodeJoined { .. }));
        self.ended = Some(time);
        self.outcome = Some(if has_grown { "node_joined" } else { verdict::outcome(cause) }.into());
        self.cause = cause.map(|cause| one_line(&secrets.masked(&verdict::headline(cause)), MAX_LINE_BYTES));
        self.verdict = cause.map(|cause| bounded(&secrets.masked(&verdict::screen("", cause))));
        self.hosts_at_fault = hosts_at_fault.iter().take(MAX_HOSTS_AT_FAULT).cloned().collect();
    }
}

/// A long verdict starts with a traceback, so its end says most.
fn bounded(verdict: &str) -> String {
    verdict[verdict.ceil_char_boundary(verdict.len().saturating_sub(MAX_VERDICT_BYTES))..].into()
}
