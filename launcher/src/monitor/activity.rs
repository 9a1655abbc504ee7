//! Whether a rank computes, sleeps or cannot run, from two readings of `/proc`.

use std::time::Duration;

use nix::unistd::Pid;
use rsrun_proto::job::Condition;

use crate::os::tree::{self, Process};

/// A rank is busy if it used more than one part in so many of a core.
const BUSY_FRACTION: u32 = 10;

pub struct Families(Vec<Vec<Process>>);

impl Families {
    pub fn sample(leaders: &[Option<Pid>]) -> Families {
        Families(tree::families(leaders))
    }

    pub fn of(&self, index: usize) -> Vec<Pid> {
        self.0[index].iter().map(|process| process.pid).collect()
    }

    /// That one process of a rank's, as the only family.
    pub fn only(&self, index: usize, pid: Option<Pid>) -> Families {
        Families(vec![self.0[index].iter().filter(|process| Some(process.pid) == pid).copied().collect()])
    }

    /// `main` is the process that runs the program, if that is known.
    pub fn condition(&self, index: usize, main: Option<Pid>, before: &Families, interval: Duration) -> Condition {
        let earlier = |process: &Process| before.0[index].iter().find(|earlier| earlier.pid == process.pid);
        let stayed = |process: &&Process| earlier(process).is_some_and(|earlier| earlier.state == process.state);
        let lasting = || self.0[index].iter().filter(stayed);
        let used = |process: &Process| {
            process.cpu_time.saturating_sub(earlier(process).map_or(Duration::ZERO, |its| its.cpu_time))
        };
        let is_busy = self.0[index].iter().map(used).sum::<Duration>() > interval / BUSY_FRACTION
            // On a crowded node, a rank may want a core for the whole interval without getting one.
            || lasting().any(|process| process.state == 'R');
        // A stuck child, such as a data loader, holds up a parent that has nothing else to do.
        let has = |states: &str| {
            lasting().any(|process| states.contains(process.state) && (Some(process.pid) == main || !is_busy))
        };
        match is_busy {
            _ if has("Tt") => Condition::Stopped,
            true => Condition::Busy,
            false if has("D") => Condition::Uninterruptible,
            false => Condition::Asleep,
        }
    }
}
