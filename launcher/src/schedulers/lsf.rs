//! IBM's LSF.

use anyhow::{Context, Result};

use super::host_slots::HostSlots;
use super::{NodeSet, SchedulerShell, Task};
use crate::os::vars::Vars;

const BLAUNCH: SchedulerShell = SchedulerShell { program: "blaunch", cookie_variable: None };

pub fn allocation(vars: &Vars) -> Result<Option<NodeSet>> {
    let (list, words_per_host) = match (vars.text("LSB_MCPU_HOSTS"), vars.text("LSB_HOSTS")) {
        (Some(hosts_with_counts), _) => (hosts_with_counts, 2),
        (None, Some(hosts)) => (hosts, 1),
        (None, None) => return Ok(None),
    };
    let words: Vec<&str> = list.split_whitespace().collect();
    let mut slots = HostSlots::default();
    for entry in words.chunks(words_per_host) {
        slots.add_line(&entry.join(" ")).context("LSF's list of hosts")?;
    }
    let origin = vars.text("LSB_JOBID").map_or("LSF job".into(), |id| format!("LSF job {id}"));
    slots.into_allocation(origin, BLAUNCH.if_usable(vars)).map(Some)
}

pub fn task(vars: &Vars) -> Result<Option<Task>> {
    vars.has("LSF_PM_TASKID").then(|| Task::without_place("blaunch")).transpose()
}
