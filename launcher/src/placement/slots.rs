//! How many ranks this agent runs, and the GPU and CPUs of each.

use anyhow::{Context, Result, ensure};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use rsrun_proto::job::GpuView;
use rsrun_sys::Sysfs;
use rsrun_sys::cpus::{Binding, CpuSet};

use super::Placement;
use crate::config::Options;
use crate::config::values::{NumaBinding, RankCount};
use crate::os::gpus::{self, VisibleGpu};
use crate::os::vars::Vars;
use crate::schedulers::slurm;

pub struct Slot {
    /// The GPU that rsrun shows the rank, if it does not leave that as it is.
    pub gpu: Option<String>,
    pub local_rank: LocalRank,
    pub cpus: Option<CpuSet>,
}

/// Programs take `LOCAL_RANK` for the index of their GPU.
#[derive(Clone, Copy)]
pub enum LocalRank {
    /// The rank's place on its node, as under torchrun.
    PlaceOnNode,
    Gpu(u32),
    /// Its place among the tasks that see the same GPUs, of which there are so many.
    AmongGpus(u32),
}

pub fn count(count: RankCount, vars: &Vars) -> Result<u32> {
    let gpus = || gpus::visible(vars).map(|gpus| gpus.len() as u32);
    let cpus = || granted_cpus().map(|cpus| cpus.len() as u32);
    let ranks = match count {
        RankCount::Exactly(ranks) => ranks,
        RankCount::PerXpu => gpus::count_by_torch("xpu", vars)?,
        RankCount::PerAccelerator => gpus::count_by_torch("accelerator", vars)?,
        RankCount::PerGpuOrOne => gpus()?.max(1),
        RankCount::SlotsOrGpus(slots) => Some(gpus()?).filter(|&gpus| gpus > 0).map_or(slots, |gpus| gpus.min(slots)),
        RankCount::PerGpu => gpus()?,
        RankCount::PerCpu => cpus()?,
        RankCount::Auto => match gpus()? {
            // The program need not be one of torch's, and an old torch knows no accelerators.
            0 => gpus::count_by_torch("accelerator", vars).ok().filter(|&count| count > 0).map_or_else(cpus, Ok)?,
            gpus => gpus,
        },
    };
    ensure!(ranks > 0, "--nproc-per-node asks for one rank per accelerator, but none is visible");
    Ok(ranks)
}

/// `view` is of the GPUs that the job was given.
pub fn plan(
    placement: &Placement,
    options: &Options,
    vars: &Vars,
    view: Option<&GpuView>,
    sysfs: &Sysfs,
) -> Result<Vec<Slot>> {
    let ranks = count(placement.ranks, vars)? as usize;
    let gpus = match options.numa_binding {
        Some(NumaBinding(Some(_))) => gpus::visible(vars)?,
        _ if options.share_gpus => gpus::visible(vars)?,
        None if sysfs.has_several_nodes() => gpus::visible_if_cheap(vars),
        _ => &[],
    };
    ensure!(!options.share_gpus || !gpus.is_empty(), "--share-gpus needs a GPU, but none is visible");
    let task_gpus = view.filter(|view| placement.is_one_of_local_tasks && view.count > 0).map(|view| view.count);
    let tasks_per_gpu = slurm::tasks_per_gpu(vars).filter(|_| stands_for_tasks(placement, options));
    let first = if placement.has_own_gpus { 0 } else { placement.first_local_rank as usize };
    let device_of = |local: usize| match (task_gpus, tasks_per_gpu) {
        _ if options.share_gpus => local % gpus.len(),
        _ if let Some(each) = options.gpus_per_rank => local * each as usize,
        (Some(count), _) if !options.virtual_local_rank => local % count as usize,
        (None, Some(tasks)) => local / tasks as usize,
        _ => local,
    };
    let devices: Vec<usize> = (first..first + ranks).map(device_of).collect();

    let addresses: Vec<String> = gpus.iter().map_while(|gpu| gpu.pci_address.clone()).collect();
    let granted = granted_cpus()?;
    let cpus = match options.numa_binding {
        Some(NumaBinding(Some(binding))) => {
            Some(bind(&addresses, &devices, binding, &granted, sysfs).context("--numa-binding")?)
        }
        Some(NumaBinding(None)) => None,
        None => {
            // A rank with several GPUs has no one place to be.
            let near = (ranks >= gpus.len() && sysfs.has_several_nodes())
                .then(|| bind_if_harmless(&addresses, &devices, &granted, sysfs))
                .flatten();
            let cpus_each = slurm::cpus_per_rank(vars, stands_for_tasks(placement, options));
            match cpus_each.filter(|&each| ranks > 1 && granted.len() >= ranks * each as usize) {
                Some(_) => Some(divide(&near.unwrap_or(vec![granted; ranks]), sysfs)),
                None => near,
            }
        }
    };
    let slots = devices.iter().enumerate().map(|(index, &device)| {
        let gpu = shown_gpu(device, gpus, options, vars)?;
        let local_rank = match (task_gpus, tasks_per_gpu) {
            _ if gpu.is_some() || placement.has_own_gpus => LocalRank::Gpu(0),
            (Some(count), _) => LocalRank::AmongGpus(count),
            (None, Some(_)) => LocalRank::Gpu(device as u32),
            (None, None) => LocalRank::PlaceOnNode,
        };
        Ok(Slot { gpu, local_rank, cpus: cpus.as_ref().map(|cpus| cpus[index].clone()) })
    });
    slots.collect()
}

/// Whether this agent runs a rank for each of the tasks that the job has asked for on its node.
fn stands_for_tasks(placement: &Placement, options: &Options) -> bool {
    options.nproc_per_node.is_none() && matches!(placement.ranks, RankCount::Exactly(2..))
}

/// Gives the ranks that have the same CPUs a part each, as Slurm does with tasks. A core's threads stay together.
fn divide(sets: &[CpuSet], sysfs: &Sysfs) -> Vec<CpuSet> {
    let first_thread_of_core = |cpu: usize| {
        let threads = sysfs.read(&format!("devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        threads.ok().and_then(|list| list.split([',', '-']).next()?.parse().ok()).unwrap_or(cpu)
    };
    let part = |(index, set): (usize, &CpuSet)| {
        let sharers = |among: &[CpuSet]| among.iter().filter(|other| *other == set).count();
        let position = sharers(&sets[..index]);
        let parts = sharers(sets);
        if set.len() < parts {
            return set.clone();
        }
        let mut cpus = Vec::from_iter(set.iter().copied());
        cpus.sort_by_cached_key(|&cpu| first_thread_of_core(cpu));
        cpus[position * cpus.len() / parts..(position + 1) * cpus.len() / parts].iter().copied().collect()
    };
    sets.iter().enumerate().map(part).collect()
}

fn shown_gpu(device: usize, gpus: &[VisibleGpu], options: &Options, vars: &Vars) -> Result<Option<String>> {
    if let Some(each @ 2..) = options.gpus_per_rank {
        let own = gpus::listed(vars).unwrap_or_default().into_iter().skip(device).take(each as usize);
        return Ok(Some(own.collect::<Vec<_>>().join(",")));
    }
    if !options.share_gpus && gpus::must_be_shown_singly(vars) {
        return Ok(gpus::visible(vars)?.get(device).map(|slice| slice.id.clone()));
    }
    if options.share_gpus || !options.virtual_local_rank {
        return Ok(options.share_gpus.then(|| gpus[device].id.clone()));
    }
    let Some(listed) = gpus::listed(vars) else { return Ok(Some(device.to_string())) };
    let variable = gpus::visibility_variable(vars);
    let known = listed.len();
    listed.get(device).cloned().map(Some).with_context(|| {
        format!("--virtual-local-rank has no GPU for local rank {device}: {variable} lists {known}\nhint: --share-gpus lets ranks share them")
    })
}

fn bind(
    addresses: &[String],
    devices: &[usize],
    binding: Binding,
    granted: &CpuSet,
    sysfs: &Sysfs,
) -> Result<Vec<CpuSet>> {
    let near = |&device: &usize| {
        ensure!(device < addresses.len(), "no driver says where GPU {device} is");
        Ok(sysfs.cpus_near(addresses, device, binding, granted)?)
    };
    devices.iter().map(near).collect()
}

/// Binds to NUMA nodes, or else to sockets, unless that would leave a granted CPU unused or crowd some ranks.
fn bind_if_harmless(addresses: &[String], devices: &[usize], granted: &CpuSet, sysfs: &Sysfs) -> Option<Vec<CpuSet>> {
    addresses.iter().try_for_each(|address| sysfs.known_node_of(address).map(drop))?;
    let is_harmless = |sets: &Vec<CpuSet>| {
        let sharers = |set: &CpuSet| sets.iter().filter(|other| *other == set).count();
        let has_half_its_share = |set: &CpuSet| 2 * set.len() * sets.len() >= granted.len() * sharers(set);
        granted.iter().all(|cpu| sets.iter().any(|set| set.contains(cpu))) && sets.iter().all(has_half_its_share)
    };
    let bindings = [Binding::Node, Binding::Socket].into_iter();
    bindings.filter_map(|binding| bind(addresses, devices, binding, granted, sysfs).ok()).find(is_harmless)
}

fn granted_cpus() -> Result<CpuSet> {
    let granted = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..nix::sched::CpuSet::count()).filter(|&cpu| granted.is_set(cpu) == Ok(true)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_bound_only_where_the_topology_is_known_and_the_grant_allows() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("devices/system/node/node0/cpulist", "0-7"),
            ("devices/system/node/node1/cpulist", "8-15"),
            ("bus/pci/devices/a/numa_node", "0"),
            ("bus/pci/devices/b/numa_node", "1"),
            ("bus/pci/devices/unknown/numa_node", "-1"),
        ];
        for (file, text) in files.map(|(file, text)| (root.path().join(file), text)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let bound = |addresses: [&str; 2], granted: std::ops::Range<usize>| {
            bind_if_harmless(
                &addresses.map(String::from),
                &[0, 1],
                &granted.collect(),
                &Sysfs { root: root.path().into() },
            )
        };
        assert_eq!(bound(["a", "b"], 4..16), Some(vec![(4..8).collect(), (8..16).collect()]));
        assert_eq!(bound(["a", "b"], 7..16), None);
        assert_eq!(bound(["a", "a"], 0..16), None);
        assert_eq!(bound(["a", "unknown"], 0..16), None);
        assert_eq!(bound(["a", "unreadable"], 0..16), None);
    }

    #[test]
    fn shares_of_cpus_are_whole_cores_near_the_gpu() {
        let root = tempfile::tempdir().unwrap();
        for cpu in 0..16 {
            let topology = root.path().join(format!("devices/system/cpu/cpu{cpu}/topology"));
            std::fs::create_dir_all(&topology).unwrap();
            std::fs::write(topology.join("thread_siblings_list"), format!("{},{}", cpu % 8, cpu % 8 + 8)).unwrap();
        }
        let [left, right] = [0, 4].map(|first| (first..first + 4).flat_map(|cpu| [cpu, cpu + 8]).collect::<CpuSet>());
        let shares = divide(&[right.clone(), left.clone(), right, left], &Sysfs { root: root.path().into() });
        assert_eq!(shares, [[4, 5, 12, 13], [0, 1, 8, 9], [6, 7, 14, 15], [2, 3, 10, 11]].map(CpuSet::from));
    }

    /// A DGX A100 has its GPUs on every other one of eight NUMA nodes.
    #[test]
    fn ranks_get_their_socket_where_some_numa_nodes_have_no_gpu() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: String, text: String| {
            std::fs::create_dir_all(root.path().join(&file).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(file), text).unwrap();
        };
        for (index, node) in [3, 3, 1, 1, 7, 7, 5, 5].into_iter().enumerate() {
            write(format!("bus/pci/devices/{index}/numa_node"), node.to_string());
            write(format!("devices/system/node/node{index}/cpulist"), index.to_string());
            write(
                format!("devices/system/cpu/cpu{index}/topology/core_siblings_list"),
                ["0-3", "4-7"][index / 4].into(),
            );
        }
        let devices = Vec::from_iter(0..8);
        let sysfs = Sysfs { root: root.path().into() };
        let addresses: Vec<String> = devices.iter().map(usize::to_string).collect();
        let sockets = devices.iter().map(|device| (device / 4 * 4..device / 4 * 4 + 4).collect()).collect();
        assert_eq!(bind_if_harmless(&addresses, &devices, &(0..8).collect(), &sysfs), Some(sockets));
    }
}
