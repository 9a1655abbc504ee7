//! torchrun as the launcher of rsrun, and its variables as others set them.

use anyhow::Result;

use super::task::{Contact, Task, joined, pair};
use crate::os::vars::Vars;

/// Its store has taken `MASTER_PORT`, so the agents meet on another port of that host.
pub fn task(vars: &Vars) -> Result<Option<Task>> {
    let (Some(world), true) = (pair(vars, "RANK", "WORLD_SIZE")?, vars.has("TORCHELASTIC_RUN_ID")) else {
        return Ok(None);
    };
    let key = joined(vars, &["TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"]);
    let local = pair(vars, "LOCAL_RANK", "LOCAL_WORLD_SIZE")?.unwrap_or((0, 1));
    let master = vars.text("MASTER_ADDR").map(String::from).into_iter().collect();
    Ok(Some(Task {
        run_id: joined(vars, &["TORCHELASTIC_RUN_ID"]),
        key_is_unique: false,
        node_count: vars.number("GROUP_WORLD_SIZE")?,
        ..Task::new("torchrun", key, world, local, master)?
    }))
}

/// Set by hand, by a container hook, or for each pod by Kubeflow's PyTorchJob. A batch script often exports some
/// for its own use, so there they say nothing.
pub fn task_from_variables(vars: &Vars) -> Result<Option<Task>> {
    let (Some(host), true) = (vars.text("MASTER_ADDR"), vars.has("RANK") && !vars.has("SLURM_JOB_NUM_NODES")) else {
        return Ok(None);
    };
    let Some((world, port)) = pair(vars, "RANK", "WORLD_SIZE")?.zip(vars.number("MASTER_PORT")?) else {
        return Ok(None);
    };
    let local_rank = vars.number("LOCAL_RANK")?;
    // With a local rank but no local size, all that is known is that this process is not meant to start others.
    let local =
        (local_rank.unwrap_or(0), vars.number("LOCAL_WORLD_SIZE")?.unwrap_or(if local_rank.is_some() { 0 } else { 1 }));
    Ok(Some(Task {
        contact: Contact::Endpoint { host: host.into(), port },
        node_count: if local.1 == 1 { Some(world.1) } else { None },
        shares_output: false,
        ..Task::new("RANK and WORLD_SIZE", port.to_string(), world, local, Vec::new())?
    }))
}
