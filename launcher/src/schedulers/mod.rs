//! All that rsrun knows of each scheduler, launcher and platform.

pub mod host_slots;
pub mod kubernetes;
mod lsf;
mod mpi;
mod node_set;
mod pbs;
mod platforms;
pub mod slurm;
mod task;
mod torchrun;

use anyhow::Result;
use rsrun_proto::job::Assignment;

pub use mpi::offers_mpi_world;
pub use node_set::{GpuRequest, NodeSet, SchedulerShell, Spawner, StepPart};
pub use task::{Contact, Task, stable_hash};

use crate::os::vars::Vars;

/// Gives `None` if its scheduler or launcher is not present.
type Detector<T> = fn(&Vars) -> Result<Option<T>>;

/// Launchers nest, and the outer ones' variables stay set and wrong. So all facts come from the first that is present.
const LAUNCHERS: &[Detector<Task>] = &[
    torchrun::task,
    mpi::open_mpi,
    mpi::hydra,
    mpi::pals,
    mpi::jsrun,
    mpi::flux,
    slurm::task,
    platforms::sagemaker,
    platforms::skypilot,
    torchrun::task_from_variables,
    lsf::task,
    pbs::task,
];

/// Their nodes are reached through ssh or a stand-in for it.
const SCHEDULERS_WITHOUT_SRUN: &[Detector<NodeSet>] = &[pbs::allocation, lsf::allocation];

fn detect<T>(detectors: &[Detector<T>], vars: &Vars) -> Result<Option<T>> {
    detectors.iter().find_map(|detector| detector(vars).transpose()).transpose()
}

/// This process, as the launcher that started it sees it.
pub fn innermost(vars: &Vars) -> Result<Option<Task>> {
    detect(LAUNCHERS, vars)
}

pub fn allocation_without_srun(vars: &Vars) -> Result<Option<NodeSet>> {
    detect(SCHEDULERS_WITHOUT_SRUN, vars)
}

/// Puts the job's id in the place of each `%j`.
pub fn with_job_id(path: &std::ffi::OsStr, run_id: &str, vars: &Vars) -> std::path::PathBuf {
    let id = slurm::job_id(vars).unwrap_or(run_id).replace('/', "_");
    path.to_str().map_or(path.into(), |path| path.replace("%j", &id).into())
}

/// The nodes of the scheduler's job, if there is one that can be read.
pub fn allocated_hosts(vars: &Vars) -> Vec<String> {
    let nodes = match slurm::Allocation::read(vars) {
        Some(allocation) => allocation.whole().ok(),
        None => allocation_without_srun(vars).ok().flatten(),
    };
    nodes.map(NodeSet::into_hosts).unwrap_or_default()
}

/// Whether a scheduler has decided which GPUs this process may open.
pub fn assigns_gpus(vars: &Vars) -> bool {
    slurm::has_assigned_gpus(vars) || kubernetes::is_in_pod(vars) && vars.has("NVIDIA_VISIBLE_DEVICES")
}

pub struct RankInfo<'a> {
    pub assignment: &'a Assignment,
    pub global: u32,
    pub local: u32,
}

/// Many programs believe Slurm's or MPI's variables before torchrun's, so those must tell the same story.
pub fn rank_variables(rank: &RankInfo, inherited: &Vars) -> Vec<(&'static str, String)> {
    [slurm::rank_variables(rank, inherited), mpi::rank_variables(rank, inherited)].concat()
}
