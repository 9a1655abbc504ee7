//! Cloud platforms that start one container on each node.

use anyhow::{Context, Result};

use super::task::{Task, joined};
use crate::os::vars::Vars;

pub fn sagemaker(vars: &Vars) -> Result<Option<Task>> {
    let Some((list, own)) = vars.text("SM_HOSTS").zip(vars.text("SM_CURRENT_HOST")) else { return Ok(None) };
    let hosts: Vec<String> = serde_json::from_str(list).context("SM_HOSTS is not a JSON list of hosts")?;
    let rank =
        hosts.iter().position(|host| host == own).with_context(|| format!("SM_HOSTS lacks SM_CURRENT_HOST, {own}"))?;
    Task::on_platform(
        "SageMaker",
        &joined(vars, &["TRAINING_JOB_NAME"]),
        rank as u32,
        hosts,
        vars.number("SM_NUM_NEURONS")?.filter(|&cores| cores > 0).or(vars.number("SM_NUM_GPUS")?),
    )
    .map(Some)
}

pub fn skypilot(vars: &Vars) -> Result<Option<Task>> {
    let Some((list, rank)) = vars.text("SKYPILOT_NODE_IPS").zip(vars.number("SKYPILOT_NODE_RANK")?) else {
        return Ok(None);
    };
    let hosts = list.split_whitespace().map(String::from).collect();
    let gpus = vars.number("SKYPILOT_NUM_GPUS_PER_NODE")?;
    Task::on_platform("SkyPilot", &joined(vars, &["SKYPILOT_TASK_ID"]), rank, hosts, gpus).map(Some)
}
