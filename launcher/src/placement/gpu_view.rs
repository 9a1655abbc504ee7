//! The GPUs that this agent was given, for the coordinator's last check before the ranks start.

use std::collections::HashSet;

use rsrun_proto::job::GpuView;

use super::Placement;
use crate::config::Options;
use crate::os::gpus;
use crate::os::vars::Vars;
use crate::schedulers::{self, slurm};

/// `None` if the job was given no GPUs, or shares them on purpose. It asks no driver, which would delay the start.
pub fn of(placement: &Placement, options: &Options, vars: &Vars) -> Option<GpuView> {
    let listed = gpus::listed(vars);
    if options.share_gpus || listed.as_ref().is_some_and(Vec::is_empty) {
        return None;
    }
    let can_open = || gpus::count_by_device_files();
    let count = match &listed {
        None => schedulers::assigns_gpus(vars).then(can_open)??,
        Some(ids) => {
            let distinct = ids.iter().collect::<HashSet<_>>().len() as u32;
            // MIG's slices and Intel's tiles have no device files of that kind.
            let are_whole = ids.iter().all(|id| id.parse::<u32>().is_ok() || id.starts_with("GPU-"));
            are_whole.then(can_open).flatten().map_or(distinct, |can_open| can_open.min(distinct))
        }
    };
    // Behind a cgroup, each task's GPUs are numbered from 0.
    let lists = gpus::VISIBILITY_VARIABLES.map(|name| vars.text(name));
    let key = (!placement.has_own_gpus).then(|| format!("{lists:?} {:?}", gpus::device_files()));

    let names = [gpus::visibility_variable(vars)].into_iter().chain(slurm::GPU_SETTINGS);
    let mut settings: Vec<String> = names.filter_map(|name| Some(format!("{name}={}", vars.text(name)?))).collect();
    settings.extend(options.nproc_per_node.map(|_| "and --nproc-per-node".into()));
    let key = key.map(|key| format!("{:016x}", schedulers::stable_hash(&key)));
    Some(GpuView { count, key, settings: settings.join(", ") })
}
