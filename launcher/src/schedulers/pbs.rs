//! PBS and Torque.

use std::path::Path;

use anyhow::{Context, Result};

use super::NodeSet;
use super::host_slots::Slots;
use crate::os::vars::Vars;

pub fn allocation(vars: &Vars) -> Result<Option<NodeSet>> {
    let Some(path) = vars.text("PBS_NODEFILE") else { return Ok(None) };
    let mut slots = Slots::default();
    slots.add_file(Path::new(path)).context("PBS_NODEFILE")?;
    let origin = vars.text("PBS_JOBID").map_or("PBS job".into(), |id| format!("PBS job {id}"));
    slots.into_node_set(origin, true).map(Some)
}
