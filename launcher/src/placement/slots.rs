//! How many ranks this agent runs, and the GPU and CPUs of each.

use anyhow::{Context, Result, ensure};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use rsrun_sys::Sysfs;
use rsrun_sys::cpus::{Binding, CpuSet};

use super::Placement;
use crate::config::Options;
use crate::config::values::{NumaBinding, RankCount};
use crate::os::gpus::{self, Gpu};
use crate::os::vars::Vars;

pub struct Slot {
    /// The GPU that rsrun shows the rank, if it does not leave that as it is.
    pub gpu: Option<String>,
    /// The rank's GPU is its device 0, so its `LOCAL_RANK` must be 0.
    pub sees_own_gpu_only: bool,
    pub cpus: Option<CpuSet>,
}

pub fn count(count: RankCount, vars: &Vars) -> Result<u32> {
    let gpus = || gpus::visible(vars).map(|gpus| gpus.len() as u32);
    let cpus = || granted_cpus().map(|cpus| cpus.len() as u32);
    let ranks = match count {
        RankCount::Exactly(ranks) => ranks,
        RankCount::PerXpu => gpus::count_by_torch("xpu", vars)?,
        RankCount::PerGpuOrOne => gpus()?.max(1),
        RankCount::PerGpu => gpus()?,
        RankCount::Auto => Some(gpus()?).filter(|&gpus| gpus > 0).map_or_else(cpus, Ok)?,
        RankCount::PerCpu => cpus()?,
    };
    ensure!(ranks > 0, "--nproc-per-node asks for one rank per accelerator, but none is visible");
    Ok(ranks)
}

pub fn plan(placement: &Placement, options: &Options, vars: &Vars, sysfs: &Sysfs) -> Result<Vec<Slot>> {
    let ranks = count(placement.ranks, vars)? as usize;
    let binds_if_known = options.numa_binding.is_none() && sysfs.has_several_nodes();
    let gpus = match options.numa_binding {
        Some(NumaBinding(Some(_))) => gpus::visible(vars)?,
        _ if options.share_gpus => gpus::visible(vars)?,
        _ if binds_if_known => gpus::visible(vars).unwrap_or_default(),
        _ => &[],
    };
    ensure!(!options.share_gpus || !gpus.is_empty(), "--share-gpus needs a GPU, but none is visible");
    let first = if placement.has_own_gpus { 0 } else { placement.first_local_rank as usize };
    let devices: Vec<usize> =
        (first..first + ranks).map(|local| if options.share_gpus { local % gpus.len() } else { local }).collect();

    let addresses: Vec<String> = gpus.iter().map_while(|gpu| gpu.pci_address.clone()).collect();
    let cpus = match options.numa_binding {
        Some(NumaBinding(Some(binding))) => {
            Some(bind(&addresses, &devices, binding, &granted_cpus()?, sysfs).context("--numa-binding")?)
        }
        // A rank with several GPUs has no one place to be.
        None if binds_if_known && ranks >= gpus.len() => {
            bind_if_harmless(&addresses, &devices, &granted_cpus()?, sysfs)
        }
        _ => None,
    };
    let slots = devices.iter().enumerate().map(|(index, &device)| {
        let gpu = shown_gpu(device, gpus, options, vars)?;
        Ok(Slot {
            sees_own_gpu_only: gpu.is_some() || placement.has_own_gpus,
            gpu,
            cpus: cpus.as_ref().map(|cpus| cpus[index].clone()),
        })
    });
    slots.collect()
}

fn shown_gpu(device: usize, gpus: &[Gpu], options: &Options, vars: &Vars) -> Result<Option<String>> {
    if options.share_gpus || !options.virtual_local_rank {
        return Ok(options.share_gpus.then(|| gpus[device].id.clone()));
    }
    let Some(listed) = gpus::listed(vars) else { return Ok(Some(device.to_string())) };
    let (variable, known) = (gpus::visibility_variable(vars), listed.len());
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
        ensure!(device < addresses.len(), "the CUDA driver shows no GPU {device}");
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
        let (devices, sysfs) = (Vec::from_iter(0..8), Sysfs { root: root.path().into() });
        let addresses: Vec<String> = devices.iter().map(usize::to_string).collect();
        let sockets = devices.iter().map(|device| (device / 4 * 4..device / 4 * 4 + 4).collect()).collect();
        assert_eq!(bind_if_harmless(&addresses, &devices, &(0..8).collect(), &sysfs), Some(sockets));
    }
}
