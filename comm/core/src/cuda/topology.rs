//! Where a communicator's GPUs are, and what joins each pair. Finding that out touches no peer's memory.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use super::layout::{machine_identity, node_identity};
use super::nvml::{self, Capability};
use crate::{Communicator, Result, nccl_settings};

#[derive(Serialize, Deserialize)]
struct RankLocation {
    machine: String,
    /// Containers with process numbers of their own count apart.
    node: String,
    process: u32,
    uuid: [u8; 16],
    has_rdma: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Interconnect {
    SameGpu,
    /// With the number of NVLinks that are up, on the GPU that has fewer.
    NvSwitch(usize),
    NvLink(usize),
    Tcp,
    Rdma,
    NoAtomics,
    Pcie,
    PcieAcrossSockets,
    NoPeerAccess,
    Mig,
    SeparateContainers,
    Unknown,
}

/// Every rank has the same.
pub struct GpuLocations(Vec<RankLocation>);

/// How many pairs of ranks have each kind of link, and the first of them. Every rank has the same.
#[derive(Default, Serialize, Deserialize)]
pub struct Topology(Vec<(Interconnect, usize, [usize; 2])>);

impl GpuLocations {
    /// All ranks call this together.
    pub fn gather(communicator: &Communicator, gpu: Gpu) -> Result<GpuLocations> {
        let here = RankLocation {
            machine: machine_identity()?,
            node: node_identity()?,
            process: std::process::id(),
            uuid: gpu.uuid()?,
            has_rdma: !nccl_settings::is_on("NCCL_IB_DISABLE") && rsrun_sys::Sysfs::default().has_rdma(),
        };
        communicator.share(&here).map(GpuLocations)
    }

    pub fn nodes(&self) -> usize {
        self.0.iter().map(|rank| &rank.node).collect::<BTreeSet<_>>().len()
    }

    pub fn has_shared_gpu(&self) -> bool {
        self.find_pair(RankLocation::gpu, |_, _| true).is_some()
    }

    pub fn has_shared_process(&self) -> bool {
        self.find_pair(RankLocation::process, |_, _| true).is_some()
    }

    /// Two ranks that are separate processes on one GPU.
    pub fn processes_on_one_gpu(&self) -> Option<[usize; 2]> {
        self.find_pair(RankLocation::gpu, |one, other| one.process() != other.process())
    }

    /// All ranks call this together. Each reads its links to the ranks before it.
    pub fn read_links(&self, communicator: &Communicator) -> Result<Topology> {
        let rank = communicator.rank();
        let mut own = Topology::default();
        let mut all = Topology::default();
        (0..rank).for_each(|earlier| own.add((self.0[rank].link_to(&self.0[earlier]), 1, [earlier, rank])));
        communicator.share(&own)?.into_iter().flat_map(|its| its.0).for_each(|pairs| all.add(pairs));
        Ok(all)
    }

    /// A rank that fits the first one with the same key.
    fn find_pair<'a, K: Hash + Eq>(
        &'a self,
        key: fn(&'a RankLocation) -> K,
        fits: fn(&RankLocation, &RankLocation) -> bool,
    ) -> Option<[usize; 2]> {
        let mut firsts = HashMap::new();
        let mut pairs =
            self.0.iter().enumerate().map(|(rank, location)| [*firsts.entry(key(location)).or_insert(rank), rank]);
        pairs.find(|&[one, other]| one != other && fits(&self.0[one], &self.0[other]))
    }
}

impl RankLocation {
    fn gpu(&self) -> (&str, [u8; 16]) {
        (&self.machine, self.uuid)
    }

    fn process(&self) -> (&str, u32) {
        (&self.node, self.process)
    }

    fn link_to(&self, other: &RankLocation) -> Interconnect {
        if self.machine != other.machine {
            if self.has_rdma && other.has_rdma { Interconnect::Rdma } else { Interconnect::Tcp }
        } else if self.node != other.node {
            Interconnect::SeparateContainers
        } else if self.uuid == other.uuid {
            Interconnect::SameGpu
        } else {
            link_between([self.uuid, other.uuid])
        }
    }
}

fn link_between(uuids: [[u8; 16]; 2]) -> Interconnect {
    if uuids.iter().any(|&uuid| nvml::NvmlDevice::with_uuid("MIG", uuid).is_some()) {
        return Interconnect::Mig;
    }
    let [Some(one), Some(other)] = uuids.map(|uuid| nvml::NvmlDevice::with_uuid("GPU", uuid)) else {
        return Interconnect::Unknown;
    };
    let both_can = |capability| one.can(capability, other) && other.can(capability, one);
    if !both_can(Capability::Read) || !both_can(Capability::Write) {
        Interconnect::NoPeerAccess
    } else if !both_can(Capability::NvLink) {
        if one.is_across_sockets_from(other) { Interconnect::PcieAcrossSockets } else { Interconnect::Pcie }
    } else if !both_can(Capability::Atomics) {
        Interconnect::NoAtomics
    } else {
        match one.nvlinks().min(other.nvlinks()) {
            (count, true) => Interconnect::NvSwitch(count),
            (count, false) => Interconnect::NvLink(count),
        }
    }
}

impl Topology {
    /// Why our kernels must not be tried here. They send between all pairs at once, which PCIe carries badly, and
    /// CUDA promises the atomicity that their flags need only on links with native atomics.
    pub fn objection(&self) -> Option<String> {
        let (link, _, [one, other]) = self.0.last().filter(|(link, ..)| *link > Interconnect::Rdma)?;
        Some(format!("the GPUs of ranks {one} and {other} have {link}"))
    }

    fn add(&mut self, pairs @ (link, count, _): (Interconnect, usize, [usize; 2])) {
        match self.0.binary_search_by_key(&link, |(known, ..)| *known) {
            Ok(index) => self.0[index].1 += count,
            Err(index) => self.0.insert(index, pairs),
        }
    }
}

/// The same for like machines, in whatever order the ranks have their GPUs.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let parts = self.0.iter().map(|&(link, count, _)| format!("{count} pair{} with {link}", plural(count)));
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

/// Completes "the GPUs have".
impl fmt::Display for Interconnect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Interconnect::SameGpu => write!(f, "one GPU"),
            Interconnect::NvSwitch(count) => write!(f, "{count} NVLinks to a switch"),
            Interconnect::NvLink(count) => write!(f, "{count} NVLinks and no switch"),
            Interconnect::Tcp => write!(f, "a network without RDMA"),
            Interconnect::Rdma => write!(f, "a network with RDMA"),
            Interconnect::NoAtomics => write!(f, "NVLink without native atomics"),
            Interconnect::Pcie => write!(f, "only PCIe"),
            Interconnect::PcieAcrossSockets => write!(f, "only PCIe, across CPU sockets"),
            Interconnect::NoPeerAccess => write!(f, "no peer access"),
            Interconnect::Mig => write!(f, "no peer access, because of MIG"),
            Interconnect::SeparateContainers => write!(f, "no peer access, because they are in separate containers"),
            Interconnect::Unknown => write!(f, "a link that NVML does not describe"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_on_one_machine_have_no_peer_access() {
        let rank = |machine: &str, node: &str| RankLocation {
            machine: machine.into(),
            node: node.into(),
            process: 1,
            uuid: [0; 16],
            has_rdma: true,
        };
        assert_eq!(rank("a", "a 1").link_to(&rank("a", "a 2")), Interconnect::SeparateContainers);
        assert_eq!(rank("a", "a 1").link_to(&rank("b", "b 1")), Interconnect::Rdma);
    }
}
