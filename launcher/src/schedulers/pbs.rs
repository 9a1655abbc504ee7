//! PBS and Torque.

use std::path::Path;

use anyhow::{Context, Result};

use super::host_slots::HostSlots;
use super::{NodeSet, SchedulerShell, Task};
use crate::os::vars::Vars;

/// Torque does not have it.
const TMRSH: SchedulerShell = SchedulerShell { program: "pbs_tmrsh", cookie_variable: Some("PBS_JOBCOOKIE") };

pub fn allocation(vars: &Vars) -> Result<Option<NodeSet>> {
    let Some(path) = vars.text("PBS_NODEFILE") else { return Ok(None) };
    let mut slots = HostSlots::default();
    slots.add_file(Path::new(path)).context("PBS_NODEFILE")?;
    let origin = vars.text("PBS_JOBID").map_or("PBS job".into(), |id| format!("PBS job {id}"));
    slots.into_allocation(origin, TMRSH.if_usable(vars)).map(Some)
}

/// What `pbsdsh` or `pbs_tmrsh` has started. The job's script is task 1 on node 0.
pub fn task(vars: &Vars) -> Result<Option<Task>> {
    let differs = |name, usual: &str| vars.text(name).is_some_and(|number| number.trim_start_matches('0') != usual);
    (differs("PBS_TASKNUM", "1") || differs("PBS_NODENUM", "")).then(|| Task::without_place("pbsdsh")).transpose()
}
