//! Which CPUs are near a PCI device, read from sysfs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use crate::Sysfs;

pub type CpuSet = BTreeSet<usize>;

/// The meanings of torchrun's `--numa-binding`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Binding {
    /// The device's NUMA node.
    Node,
    /// All NUMA nodes of the device's socket.
    Socket,
    /// An even share of the node's physical cores, which no other device gets.
    Exclusive,
    /// The CPUs behind one of the node's last-level caches, dealt to its devices in turn.
    CoreComplex,
}

impl Sysfs {
    /// The CPUs among `allowed` for `devices[index]`. Devices are PCI addresses such as `0000:1b:00.0`.
    pub fn cpus_near(
        &self,
        devices: &[String],
        index: usize,
        binding: Binding,
        allowed: &CpuSet,
    ) -> io::Result<CpuSet> {
        let nodes = devices.iter().map(|device| self.known_node_of(device).unwrap_or(0)).collect::<Vec<_>>();
        let on_node = self.list(&format!("devices/system/node/node{}/cpulist", nodes[index]))?;
        let near = &on_node & allowed;
        let on_same_node = |nodes_of_devices: &[usize]| nodes_of_devices.iter().filter(|&&n| n == nodes[index]).count();
        let position = on_same_node(&nodes[..index]);
        let sharers = on_same_node(&nodes);
        let cpus = match binding {
            Binding::Node => near,
            Binding::Socket => {
                let socket = self.group(&on_node, |cpu| self.cpu_list(cpu, "topology/core_siblings_list"))?;
                socket.first().map(|(whole, _)| whole & allowed).unwrap_or_default()
            }
            Binding::Exclusive => {
                let cores = self.group(&near, |cpu| self.cpu_list(cpu, "topology/thread_siblings_list"))?;
                let start = |position: usize| position * (cores.len() / sharers) + position.min(cores.len() % sharers);
                cores[start(position)..start(position + 1)].iter().flat_map(|(_, cpus)| cpus).copied().collect()
            }
            Binding::CoreComplex => {
                let mut caches = self.group(&near, |cpu| self.last_level_cache(cpu))?;
                caches.sort_by_key(|(_, cpus)| std::cmp::Reverse(cpus.len()));
                caches.into_iter().cycle().nth(position).map(|(_, cpus)| cpus).unwrap_or_default()
            }
        };
        if cpus.is_empty() {
            return Err(io::Error::other(format!("none of the granted CPUs is left for device {}", devices[index])));
        }
        Ok(cpus)
    }

    /// Whether binding can make a difference.
    pub fn has_several_nodes(&self) -> bool {
        self.list("devices/system/node/online").is_ok_and(|nodes| nodes.len() > 1)
    }

    /// The device's NUMA node, unless the machine does not say.
    pub fn known_node_of(&self, device: &str) -> Option<usize> {
        self.read(&format!("bus/pci/devices/{device}/numa_node")).ok()?.parse().ok()
    }

    /// Splits `cpus` by the unit that each belongs to, as pairs of the whole unit and its part of `cpus`.
    fn group(&self, cpus: &CpuSet, unit: impl Fn(usize) -> io::Result<CpuSet>) -> io::Result<Vec<(CpuSet, CpuSet)>> {
        let mut groups = BTreeMap::<CpuSet, CpuSet>::new();
        for &cpu in cpus {
            groups.entry(unit(cpu)?).or_default().insert(cpu);
        }
        Ok(groups.into_iter().collect())
    }

    fn last_level_cache(&self, cpu: usize) -> io::Result<CpuSet> {
        let cache = |index: usize| self.cpu_list(cpu, &format!("cache/index{index}/shared_cpu_list"));
        (1..).map_while(|index| cache(index).ok()).last().map_or_else(|| cache(0), Ok)
    }

    fn cpu_list(&self, cpu: usize, file: &str) -> io::Result<CpuSet> {
        self.list(&format!("devices/system/cpu/cpu{cpu}/{file}"))
    }

    /// Reads a list such as `0-3,8`.
    fn list(&self, file: &str) -> io::Result<CpuSet> {
        let mut cpus = CpuSet::new();
        for range in self.read(file)?.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().map_err(io::Error::other)?..=last.parse().map_err(io::Error::other)?);
        }
        Ok(cpus)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// One socket with two NUMA nodes of four cores. CPUs `n` and `n + 8` share a core, and two cores a cache.
    fn bind(index: usize, binding: Binding, allowed: impl Iterator<Item = usize>) -> io::Result<Vec<usize>> {
        let root = tempfile::tempdir()?;
        let write = |file: String, text: String| {
            fs::create_dir_all(root.path().join(&file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text + "\n").unwrap();
        };
        write("devices/system/node/node0/cpulist".into(), "0-3,8-11".into());
        write("devices/system/node/node1/cpulist".into(), "4-7,12-15".into());
        for cpu in 0..16 {
            let directory = format!("devices/system/cpu/cpu{cpu}");
            let core = cpu % 8;
            let pair = cpu % 8 / 2 * 2;
            write(format!("{directory}/topology/core_siblings_list"), "0-15".into());
            write(format!("{directory}/topology/thread_siblings_list"), format!("{core},{}", core + 8));
            write(format!("{directory}/cache/index0/shared_cpu_list"), format!("{core},{}", core + 8));
            write(
                format!("{directory}/cache/index1/shared_cpu_list"),
                format!("{pair}-{},{}-{}", pair + 1, pair + 8, pair + 9),
            );
        }
        let devices = ["a", "b", "c", "d"].map(String::from);
        for (device, node) in devices.iter().zip(["-1", "1", "1", "1"]) {
            write(format!("bus/pci/devices/{device}/numa_node"), node.into());
        }
        let cpus = Sysfs { root: root.path().into() }.cpus_near(&devices, index, binding, &allowed.collect())?;
        Ok(cpus.into_iter().collect())
    }

    #[test]
    fn each_binding_picks_its_cpus() {
        assert_eq!(bind(0, Binding::Node, 0..16).unwrap(), [0, 1, 2, 3, 8, 9, 10, 11]);
        assert_eq!(bind(1, Binding::Socket, 2..6).unwrap(), [2, 3, 4, 5]);
        let shares = [1, 2, 3].map(|device| bind(device, Binding::Exclusive, 0..16).unwrap());
        assert_eq!(shares, [vec![4, 5, 12, 13], vec![6, 14], vec![7, 15]]);
        let complexes = [1, 2, 3].map(|device| bind(device, Binding::CoreComplex, 5..8).unwrap());
        assert_eq!(complexes, [vec![6, 7], vec![5], vec![6, 7]]);
    }

    #[test]
    fn a_device_with_no_granted_cpu_nearby_is_an_error() {
        assert!(bind(1, Binding::Node, 0..4).unwrap_err().to_string().contains("device b"));
    }
}
