//! Follows a node's processes from the start of an attempt until none is left, and decides which signal each
//! gets, and when.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rsrun_proto::job::{Exit, Killed};
use rsrun_server::running_time::now;

use super::leftovers::{LAST_GRACE, Leftovers};
use crate::monitor::hooks::Leaving;
use crate::os::sentinel::Sentinel;
use crate::os::tree::{self, Process};
use crate::os::user_signals;

/// How long after the last sign of it a rank still counts as leaving, and how long such a rank is spared.
const EXIT_WINDOW: Duration = Duration::from_secs(5);
/// How uncertain the order of two events on different nodes is, since only their ages travel.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

struct RankProcess {
    /// Also its process group. `None` if it could not be started.
    pid: Option<Pid>,
    running: bool,
    exit: Option<Exit>,
    leaving: Option<Leaving>,
    told_to_stop: bool,
    /// Since when it had been leaving when the stop began.
    left_before_stop: Option<Instant>,
}

impl RankProcess {
    fn exiting_since(&self, now: Instant) -> Option<Instant> {
        self.leaving.filter(|leaving| now - leaving.last_seen < EXIT_WINDOW).map(|leaving| leaving.since)
    }
}

/// A rank that ended badly without being told to stop.
pub struct FailedRank {
    pub index: usize,
    pub exit: Exit,
    pub began: Instant,
}

struct Stop {
    signal: Signal,
    trouble_began: Option<Instant>,
    began: Instant,
}

pub struct Ranks {
    ranks: Vec<RankProcess>,
    grace: Duration,
    stop: Option<Stop>,
    /// Set if the grace has been cut short.
    kill_by: Option<Instant>,
    /// No rank is told to stop before this.
    hold_until: Option<Instant>,
    sentinel: Option<Sentinel>,
    /// The signals that end the job, and the one that somebody else has sent to all processes.
    handled: Vec<Signal>,
    outside_signal: Option<Signal>,
    leftovers: Option<Leftovers>,
    first_rank: u32,
    pub killed: Killed,
    /// Processes that outlast the attempt.
    spared: Vec<Pid>,
    pub failed_ranks: Vec<FailedRank>,
}

pub enum StopProgress {
    /// Call [`Ranks::advance`] again after any event, and by this time.
    Waiting(Option<Instant>),
    /// Nothing is left but these processes, which SIGKILL has not ended.
    Over { unkillable: Vec<u32> },
}

impl Ranks {
    /// `grace` is the time between a rank's stop signal and SIGKILL.
    pub fn new(first_rank: u32, grace: Duration, handled: Vec<Signal>) -> Ranks {
        Ranks {
            ranks: Vec::new(),
            grace,
            stop: None,
            kill_by: None,
            hold_until: None,
            sentinel: Sentinel::start(),
            handled,
            outside_signal: None,
            leftovers: None,
            first_rank,
            killed: Killed::default(),
            spared: Vec::new(),
            failed_ranks: Vec::new(),
        }
    }

    /// Adds the next rank: its process, or the exit code that stands for its failure to start.
    pub fn add(&mut self, started: Result<Pid, i32>) {
        if let Err(code) = started {
            self.failed_ranks.push(FailedRank { index: self.ranks.len(), exit: Exit::Code(code), began: now() });
        }
        self.ranks.push(RankProcess {
            pid: started.ok(),
            running: started.is_ok(),
            exit: None,
            leaving: None,
            left_before_stop: None,
            told_to_stop: false,
        });
    }

    /// Takes what is known of each rank.
    pub fn note_leaving(&mut self, signs: Vec<Option<Leaving>>) {
        self.ranks.iter_mut().zip(signs).for_each(|(rank, leaving)| rank.leaving = leaving);
    }

    /// When a rank that had to be stopped had begun to leave by itself.
    pub fn left_before_stop(&self, index: usize) -> Option<Instant> {
        self.ranks[index].left_before_stop
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    pub fn stopped_for_failure(&self) -> bool {
        self.stop.as_ref().map_or(!self.failed_ranks.is_empty(), |stop| stop.trouble_began.is_some())
    }

    pub fn exit_of(&self, index: usize) -> Option<&Exit> {
        self.ranks[index].exit.as_ref()
    }

    /// Only the first call counts. A rank that was exiting before the trouble began is left to finish, because it
    /// may be the cause and a signal would hide its exit code.
    pub fn stop(&mut self, signal: Signal, trouble_began: Option<Instant>) {
        self.stop.get_or_insert(Stop { signal, trouble_began, began: now() });
    }

    /// A stop for a failure keeps the grace that it has.
    pub fn change_grace(&mut self, grace: Duration) {
        if !self.stopped_for_failure() {
            self.grace = grace;
        }
    }

    pub fn running(&self) -> usize {
        self.ranks.iter().filter(|rank| rank.running).count()
    }

    /// Whether they have been signalled, or have all ended.
    pub fn are_ending(&self) -> bool {
        self.leftovers.is_some() || self.ranks.iter().any(|rank| rank.told_to_stop)
    }

    pub fn outside_signal(&self) -> Option<Signal> {
        self.outside_signal
    }

    /// The processes that rsrun has begun to wait for since the last call.
    pub fn take_awaited(&mut self) -> Option<BTreeSet<String>> {
        self.leftovers.as_mut()?.announcement.take()
    }

    fn kill_at(&self) -> Option<Instant> {
        self.stop.iter().map(|stop| stop.began + self.grace).chain(self.kill_by).min()
    }

    fn consult_sentinel(&mut self) {
        let Some(sentinel) = self.sentinel.as_ref().filter(|_| self.outside_signal.is_none()) else { return };
        self.outside_signal = self.handled.iter().copied().find(|&signal| sentinel.has_got(signal));
        if self.outside_signal.is_some() {
            self.ranks.iter_mut().for_each(|rank| rank.told_to_stop |= rank.running);
        }
    }

    /// Also cuts short a grace period that has begun.
    pub fn kill_within(&mut self, grace: Duration) {
        self.kill_by = self.kill_by.into_iter().chain([now() + grace]).min();
    }

    pub fn hold_signals(&mut self, until: Option<Instant>) {
        self.hold_until = until;
    }

    pub fn spare(&mut self, process: Option<Pid>) {
        self.spared.extend(process);
    }

    /// Returns the ranks that would have died of the signal, and so did not get it.
    pub fn pass_on(&self, signal: Signal) -> Vec<u32> {
        let leaders: Vec<Option<Pid>> = self.ranks.iter().map(|rank| rank.pid.filter(|_| rank.running)).collect();
        let living = (0..).zip(tree::families(&leaders)).filter(|(_, family)| !family.is_empty());
        living.filter(|(_, family)| !user_signals::deliver(signal, family)).map(|(index, _)| index).collect()
    }

    pub fn kill(&mut self) {
        self.stop = Some(Stop { signal: Signal::SIGKILL, trouble_began: None, began: now() });
        self.kill_within(Duration::ZERO);
    }

    /// Returns the ranks that have ended.
    pub fn reap(&mut self) -> Vec<(usize, Exit)> {
        let _alive = tree::ABANDONED.lock();
        let mut ended = Vec::new();
        for (pid, exit) in tree::reap() {
            let Some(index) = self.ranks.iter().position(|rank| rank.running && rank.pid == Some(pid)) else {
                continue;
            };
            if exit != Exit::Code(0) {
                self.consult_sentinel();
            }
            let rank = &mut self.ranks[index];
            let now = now();
            rank.running = false;
            rank.exit = Some(exit.clone());
            ended.push((index, exit.clone()));
            if exit != Exit::Code(0) && !rank.told_to_stop {
                self.failed_ranks.push(FailedRank { index, exit, began: rank.exiting_since(now).unwrap_or(now) });
            }
        }
        ended
    }

    /// Sends the signals that are due.
    pub fn advance(&mut self) -> StopProgress {
        let now = now();
        if self.kill_by.is_some_and(|kill_by| now >= kill_by) {
            self.stop(Signal::SIGTERM, Some(now));
        }
        let next_signal = self.signal_ranks(now);
        let kill_at = self.kill_at();
        if self.ranks.iter().any(|rank| rank.running) && kill_at.is_none_or(|kill_at| now < kill_at) {
            return StopProgress::Waiting(next_signal.into_iter().chain(kill_at).min());
        }
        self.sentinel = None;
        let processes = tree::descendants(&self.spared);
        let leftovers = self.leftovers.get_or_insert_with(|| Leftovers::new(now));
        let deadline = kill_at.unwrap_or(leftovers.since + self.grace);
        if processes.is_empty() || now > deadline + LAST_GRACE + tree::KILL_TIMEOUT {
            let mut unkillable: Vec<u32> = processes.iter().map(|process| process.pid.as_raw() as u32).collect();
            unkillable.sort();
            return StopProgress::Over { unkillable };
        }
        let next_look = leftovers.next_look(now);
        match &self.stop {
            None => leftovers.after_success(&processes, deadline, now, &mut self.killed),
            Some(_) if now < deadline => {
                // A wrapper script dies of the stop signal at once, while the program in its group may be writing a
                // checkpoint. That program has had its signal, and gets the whole grace period.
                let groups: Vec<Pid> =
                    self.ranks.iter().filter(|rank| rank.told_to_stop).filter_map(|rank| rank.pid).collect();
                let others: Vec<Process> =
                    processes.into_iter().filter(|process| !groups.contains(&process.group)).collect();
                leftovers.after_stop(&others, self.outside_signal.is_some(), deadline, now);
            }
            Some(stop) => {
                if self.killed.ranks.iter().next().is_none() && self.killed.working.is_empty() {
                    self.note_kills(&processes, deadline - stop.began);
                }
                for process in processes.iter() {
                    let _ = kill(process.pid, Signal::SIGKILL);
                }
            }
        }
        StopProgress::Waiting(Some(next_look))
    }

    fn note_kills(&mut self, processes: &[Process], after: Duration) {
        let living = || processes.iter().filter(|process| !process.is_dying && process.state != 'Z');
        let is_of = |rank: &RankProcess, process: &Process| rank.pid == Some(process.group);
        let ranks =
            (self.first_rank..).zip(&self.ranks).filter(|(_, rank)| living().any(|process| is_of(rank, process)));
        self.killed.ranks = ranks.map(|(number, _)| number).collect();
        let others = living().filter(|process| !self.ranks.iter().any(|rank| is_of(rank, process)));
        self.killed.working = others.filter_map(Process::name).collect();
        self.killed.after = after;
    }

    /// Returns when a rank that has been spared is due.
    fn signal_ranks(&mut self, now: Instant) -> Option<Instant> {
        if self.stop.is_some() && self.ranks.iter().any(|rank| rank.running && !rank.told_to_stop) {
            self.consult_sentinel();
        }
        let stop = self.stop.as_ref()?;
        let may_wait = self.kill_at().is_some_and(|kill_at| now < kill_at);
        if let Some(until) = self.hold_until.filter(|&until| may_wait && now < until) {
            return Some(until);
        }
        let mut next = Vec::new();
        for rank in self.ranks.iter_mut().filter(|rank| rank.running && !rank.told_to_stop) {
            let Some(pid) = rank.pid else { continue };
            let may_be_the_cause =
                |leaving: &Leaving| stop.trouble_began.is_some_and(|began| leaving.since < began + CLOCK_SLACK);
            let spared_until =
                rank.leaving.filter(may_be_the_cause).map(|its| its.last_seen.min(stop.began) + EXIT_WINDOW);
            if let Some(until) = spared_until.filter(|&until| may_wait && now < until) {
                next.push(until);
            // A large process closes its connections long before it can be reaped, and its death is not our doing.
            } else if stop.trouble_began.is_none() || !Process::inspect(pid).is_some_and(|process| process.is_dying) {
                rank.told_to_stop = true;
                rank.left_before_stop = rank.exiting_since(stop.began).filter(|&since| since < stop.began);
                // A stopped process acts on no other signal.
                for signal in [stop.signal, Signal::SIGCONT] {
                    let _ = killpg(pid, signal);
                }
            }
        }
        next.into_iter().min()
    }
}
