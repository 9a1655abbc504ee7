//! Waits for the processes that a node's ranks have left behind, or ends them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rsrun_proto::job::Killed;

use crate::os::idle::{self, Idle};
use crate::os::tree::Process;

/// Most end by themselves within this time, as Python's resource tracker does.
const SETTLING: Duration = Duration::from_millis(20);
const SHORTEST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// Processes that have all idled for this long are not just waiting for each other's next step.
const IDLE_SAMPLE: Duration = Duration::from_millis(50);
const NOTABLE_WAIT: Duration = Duration::from_secs(1);
/// Between SIGTERM and SIGKILL, for those whose time has run out after a success.
pub const LAST_GRACE: Duration = Duration::from_secs(2);

pub struct Leftovers {
    pub since: Instant,
    terminated: HashSet<Pid>,
    idle: Option<(Instant, Vec<(Pid, Idle)>)>,
    written: HashMap<Pid, u64>,
    has_written: bool,
    is_announced: bool,
    /// Whom rsrun waits for, to be said once.
    pub announcement: Option<BTreeSet<String>>,
}

impl Leftovers {
    pub fn new(since: Instant) -> Leftovers {
        let (terminated, written) = Default::default();
        Leftovers {
            since,
            terminated,
            idle: None,
            written,
            has_written: false,
            is_announced: false,
            announcement: None,
        }
    }

    pub fn next_look(&self, now: Instant) -> Instant {
        now + ((now - self.since) / 4).clamp(SHORTEST_POLL, LONGEST_POLL)
    }

    /// Those that are at work are left alone until `deadline`.
    pub fn after_success(&mut self, processes: &[Process], deadline: Instant, now: Instant, killed: &mut Killed) {
        if now < deadline {
            killed.idle.extend(self.end_if_all_idle(processes, deadline, now));
            // What they write just after the ranks' end is their farewell, and no sign of work that goes on.
            if now - self.since >= NOTABLE_WAIT.min((deadline - self.since) / 4) {
                self.note_writes(processes);
            }
            if now - self.since >= NOTABLE_WAIT && !std::mem::replace(&mut self.is_announced, true) {
                self.announcement = Some(processes.iter().filter_map(Process::name).collect());
            }
            return;
        }
        if killed.working.is_empty() {
            self.note_writes(processes);
            let is_connected = |process: &Process| idle::has_tcp_connection(process.pid);
            killed.cuts_work_short = self.has_written || processes.iter().any(is_connected);
            killed.working.extend(processes.iter().filter_map(Process::name));
            killed.after = deadline - self.since;
        }
        for process in processes {
            if self.terminated.insert(process.pid) || now >= deadline + LAST_GRACE {
                let _ = kill(process.pid, if now < deadline + LAST_GRACE { Signal::SIGTERM } else { Signal::SIGKILL });
            }
        }
    }

    /// For those outside the ranks' groups, which the stop has not reached unless somebody has signalled them all.
    pub fn after_stop(&mut self, processes: &[Process], are_signalled: bool, deadline: Instant, now: Instant) {
        if now - self.since < SETTLING {
            return;
        }
        for process in processes {
            if self.terminated.insert(process.pid) && !are_signalled {
                let _ = kill(process.pid, Signal::SIGTERM);
            }
        }
        self.end_if_all_idle(processes, deadline, now);
    }

    /// Returns the names of those that it has signalled.
    fn end_if_all_idle(&mut self, processes: &[Process], deadline: Instant, now: Instant) -> Vec<String> {
        if now - self.since < SETTLING || self.idle.as_ref().is_some_and(|(taken, _)| now - *taken < IDLE_SAMPLE) {
            return Vec::new();
        }
        // An idle parent need not reap its children.
        let living: Vec<&Process> = processes.iter().filter(|process| process.state != 'Z').collect();
        let examine = |process: &&Process| Some((process.pid, idle::examine(process, deadline - now)?));
        let sample: Option<Vec<_>> = living.iter().map(examine).collect();
        let before = std::mem::replace(&mut self.idle, sample.map(|sample| (now, sample)));
        let Some((_, sample)) = self.idle.take_if(|(_, sample)| before.is_some_and(|(_, before)| before == *sample))
        else {
            return Vec::new();
        };
        // Readers come last: a `sort` writes only when its input has ended.
        let only_readers = sample.iter().all(|(_, idle)| idle.is_reader);
        let chosen = living.iter().zip(&sample).filter(|(_, (_, idle))| only_readers || !idle.is_reader);
        let end = |(process, _): (&&Process, _)| {
            let name = process.name();
            let _ =
                kill(process.pid, if self.terminated.insert(process.pid) { Signal::SIGTERM } else { Signal::SIGKILL });
            name
        };
        chosen.filter_map(end).collect()
    }

    fn note_writes(&mut self, processes: &[Process]) {
        for process in processes {
            if let Some(bytes) = idle::bytes_written(process.pid) {
                self.has_written |= *self.written.entry(process.pid).or_insert(bytes) < bytes;
            }
        }
    }
}
