//! The `srun` commands by which rsrun starts itself on a job's nodes.

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;

use anyhow::{Context, Result};

use super::step_id;
use crate::os::hostlist;
use crate::os::vars::{Vars, is_name};
use crate::schedulers::{GpuRequest, NodeSet, StepPart};

/// `srun` takes these as options. They describe the job's own tasks, or would change how the streams are carried.
const OPTION_VARIABLES: [&str; 21] = [
    "SLURM_GPUS",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];

/// The step that starts the agents of one component of a job. Each has its own, because one `srun` gives its stdin to
/// only one component.
pub struct SlurmStep {
    pub nodes: Range<u32>,
    options: Vec<String>,
    withheld: Vec<OsString>,
}

pub fn steps(parts: &[StepPart], node_set: &NodeSet, vars: &Vars) -> Result<Vec<SlurmStep>> {
    let count = node_set.hosts.len();
    let mut steps = Vec::new();
    let mut first = 0;
    for (component, part) in parts.iter().enumerate() {
        let tasks = &part.tasks[..part.tasks.len().min(count - first)];
        if tasks.is_empty() {
            break;
        }
        let mut options = vec![format!("--nodes={}", tasks.len()), format!("--ntasks={}", tasks.len())];
        if parts.len() > 1 {
            options.push(format!("--het-group={component}"));
        }
        // Each agent gets all that the job has on its node, even GPUs that are tied to tasks which this step lacks.
        options.push("--whole".into());
        options.extend(part.gpus.as_ref().map(|request| gpu_option(request, tasks, part.tasks.len())).transpose()?);
        // The step of an interactive shell holds the same resources.
        if node_set.overlaps || step_id(vars).is_some() {
            options.push("--overlap".into());
        }
        let hosts: Vec<String> = node_set.hosts.iter().map(|(host, _)| host.clone()).collect();
        options.push(match node_set.is_picked {
            true => format!("--nodelist={}", hostlist::compress(&hosts)),
            false => "--relative=0".into(),
        });
        let nodes = first as u32..(first + tasks.len()) as u32;
        let withheld = withheld(vars).into_iter().map(|(name, _)| name).collect();
        steps.push(SlurmStep { nodes, options, withheld });
        first += tasks.len();
    }
    Ok(steps)
}

/// `tasks` are those of the step's nodes, which are the first of the component's `nodes`.
fn gpu_option(request: &GpuRequest, tasks: &[u32], nodes: usize) -> Result<String> {
    Ok(match request {
        // Slurm takes a total from the first nodes as far as they have GPUs, which in an exclusive job is all of them.
        GpuRequest::PerTask(each) if tasks.iter().all(|count| *count == tasks[0]) => {
            format!("--gpus-per-node={}", scaled(each, tasks[0].into(), 1)?)
        }
        GpuRequest::PerTask(each) => format!("--gpus={}", scaled(each, tasks.iter().copied().map(u64::from).sum(), 1)?),
        GpuRequest::Total(total) => format!("--gpus={}", scaled(total, tasks.len() as u64, nodes as u64)?),
    })
}

/// `a100:2` times 3 is `a100:6`.
fn scaled(list: &str, times: u64, divisor: u64) -> Result<String> {
    let entries = list.split(',').map(|request| {
        let (kind, count) = request.split_at(request.rfind(':').map_or(0, |colon| colon + 1));
        Some(format!("{kind}{}", count.parse::<u64>().ok()?.checked_mul(times)? / divisor))
    });
    let entries: Option<Vec<_>> = entries.collect();
    Ok(entries.with_context(|| format!("cannot read the job's request for GPUs, {list}"))?.join(","))
}

impl SlurmStep {
    /// `srun` with its options. The program is still to be added.
    pub fn command(&self) -> Command {
        let mut command = Command::new("srun");
        command.args(&self.options);
        command.args(["--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL", "--job-name=rsrun"]);
        // rsrun, not Slurm, decides what a failure means.
        command.args(["--wait=0", "--kill-on-bad-exit=0", "--no-kill", "--input=all", "--mpi=none", "--quiet"]);
        for name in &self.withheld {
            command.env_remove(name);
        }
        command
    }

    /// The same for a second step, which runs on these nodes while the first does.
    pub fn command_beside(&self) -> Command {
        let mut command = self.command();
        // Without this, Slurm may look for memory that the first step does not hold.
        command.args(["--overlap", "--mem=0"]);
        command
    }
}

/// The variables that the ranks get back: those that `srun` is not shown, and those such as Bash's exported functions,
/// which the shell that starts an agent would drop.
pub fn withheld(vars: &Vars) -> Vec<(OsString, OsString)> {
    let is_option = |name: &str| name.split("_HET_GROUP_").next().is_some_and(|stem| OPTION_VARIABLES.contains(&stem));
    let is_withheld = |name: &str| is_option(name) || !is_name(name);
    vars.iter()
        .filter(|(name, _)| is_withheld(&name.to_string_lossy()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// What `srun` says about our own options on a cluster that needs none of them.
pub fn is_noise(line: &str) -> bool {
    line.ends_with("lacks support for cpu binding")
}

/// Runs this binary once on that node of a running job, or on its first. Slurm allows that only to the job's owner.
pub fn beside_job(id: &str, node: Option<&str>, step_name: &str, options: &[&str]) -> Result<Command> {
    let mut srun = Command::new("srun");
    // This shell may belong to another job, whose variables srun would take as options.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("SLURM_") && !text.starts_with("SLURM_CONF") {
            srun.env_remove(&name);
        }
    }
    srun.args([format!("--jobid={id}"), format!("--job-name={step_name}")]);
    srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet"]);
    srun.arg(node.map_or("--relative=0".into(), |node| format!("--nodelist={node}")));
    srun.args(options).arg(std::env::current_exe()?);
    Ok(srun)
}
