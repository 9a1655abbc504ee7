//! The `srun` commands by which rsrun starts itself on a job's nodes.

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;

use anyhow::Result;

use super::{multiply_gpus, step_id};
use crate::os::vars::Vars;
use crate::schedulers::StepPart;

/// `srun` takes these as options. They describe the job's own tasks, or would change how the streams are carried.
const OPTION_VARIABLES: [&str; 19] = [
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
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

/// A job's components each get a step of their own, because one `srun` gives its stdin to only one of them.
/// Returns a command for each, with its nodes among the first `count` of the job.
pub fn commands(
    parts: &[StepPart],
    count: usize,
    agent_arguments: &[String],
    vars: &Vars,
) -> Result<Vec<(Command, Range<u32>)>> {
    let (mut commands, mut first) = (Vec::new(), 0);
    for (component, part) in parts.iter().enumerate() {
        let tasks = &part.tasks[..part.tasks.len().min(count - first)];
        if tasks.is_empty() {
            break;
        }
        let mut command = Command::new("srun");
        command.args((parts.len() > 1).then(|| format!("--het-group={component}")));
        command.args([format!("--nodes={}", tasks.len()), format!("--ntasks={}", tasks.len())]);
        // Each agent gets all that the job has on its node, even GPUs that are tied to tasks which this step lacks.
        command.args(["--ntasks-per-node=1", "--relative=0", "--whole", "--cpu-bind=none", "--export=ALL"]);
        if let Some(each) = &part.gpus_per_task {
            command.arg(format!("--gpus={}", multiply_gpus(each, tasks.iter().sum())?));
        }
        // The step of an interactive shell holds the same resources.
        command.args(step_id(vars).map(|_| "--overlap"));
        // rsrun, not Slurm, decides what a failure means.
        command.args(["--wait=0", "--kill-on-bad-exit=0", "--no-kill", "--input=all", "--mpi=none", "--quiet"]);
        command.arg(std::env::current_exe()?).args(agent_arguments);
        withheld(vars).iter().for_each(|(name, _)| _ = command.env_remove(name));
        commands.push((command, first as u32..(first + tasks.len()) as u32));
        first += tasks.len();
    }
    Ok(commands)
}

/// The variables that `srun` is not shown, and that the ranks get back.
pub fn withheld(vars: &Vars) -> Vec<(OsString, OsString)> {
    let is_option = |name: &str| name.split("_HET_GROUP_").next().is_some_and(|stem| OPTION_VARIABLES.contains(&stem));
    vars.iter()
        .filter(|(name, _)| is_option(&name.to_string_lossy()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// What `srun` says about our own options on a cluster that needs none of them.
pub fn is_noise(line: &str) -> bool {
    line.ends_with("lacks support for cpu binding")
}

/// Runs this binary once on the first node of a running job. Slurm allows that only to the job's owner.
pub fn beside_job(id: &str, step_name: &str) -> Result<Command> {
    let mut srun = Command::new("srun");
    // This shell may belong to another job, whose variables srun would take as options.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("SLURM_") && !text.starts_with("SLURM_CONF") {
            srun.env_remove(&name);
        }
    }
    srun.args([format!("--jobid={id}"), format!("--job-name={step_name}")]);
    srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--relative=0", "--mpi=none", "--quiet"]);
    srun.arg(std::env::current_exe()?);
    Ok(srun)
}
