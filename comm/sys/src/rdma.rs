//! The ports of this node's RDMA adapters, as sysfs shows them.

use std::net::Ipv6Addr;
use std::path::PathBuf;

use crate::Sysfs;

#[derive(Debug, Clone)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// Of the adapter, in the PCI tree. It is empty for one that is made in software.
    pub path: PathBuf,
}

/// An entry in a port's table of addresses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// InfiniBand counts as 1.
    pub roce_version: u8,
}

impl Port {
    /// In the order of the PCI tree, which like nodes have in common even if their adapters' names differ.
    pub fn all(sysfs: &Sysfs) -> Vec<Port> {
        let mut ports = Vec::new();
        for device in sysfs.names_in("class/infiniband") {
            let path = sysfs.root.join(format!("class/infiniband/{device}/device")).canonicalize().unwrap_or_default();
            let numbers = sysfs.names_in(&format!("class/infiniband/{device}/ports"));
            let port = |number: &String| {
                Some(Port { device: device.clone(), number: number.parse().ok()?, path: path.clone() })
            };
            ports.extend(numbers.iter().filter_map(port));
        }
        ports.sort_by_key(|port| (port.path.clone(), port.device.clone(), port.number));
        ports
    }

    /// As NCCL writes it, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// The text of one of the port's files, such as `rate`, or nothing.
    pub fn read(&self, file: &str, sysfs: &Sysfs) -> String {
        sysfs.read(&format!("{}/{file}", self.directory())).unwrap_or_default()
    }

    pub fn state(&self, sysfs: &Sysfs) -> String {
        // The file has a number first, as in `4: ACTIVE`.
        self.read("state", sysfs).rsplit(' ').next().unwrap_or_default().into()
    }

    pub fn is_active(&self, sysfs: &Sysfs) -> bool {
        self.state(sysfs) == "ACTIVE"
    }

    /// Such as `link_downed`. It is 0 if the adapter has no such counter.
    pub fn counter(&self, name: &str, sysfs: &Sysfs) -> u64 {
        let in_directory = |directory| self.read(&format!("{directory}/{name}"), sysfs).parse().ok();
        in_directory("counters").or_else(|| in_directory("hw_counters")).unwrap_or(0)
    }

    /// `None` if the entry is empty, or belongs to another container.
    pub fn gid(&self, index: u8, sysfs: &Sysfs) -> Option<Gid> {
        let address: Ipv6Addr = self.read(&format!("gids/{index}"), sysfs).parse().ok()?;
        // InfiniBand's empty entries have only the subnet's prefix.
        if address.to_bits() as u64 == 0 {
            return None;
        }
        let kind = sysfs.read(&format!("{}/gid_attrs/types/{index}", self.directory())).ok()?;
        Some(Gid { index, address, roce_version: if kind.ends_with("v2") { 2 } else { 1 } })
    }

    pub fn gids(&self, sysfs: &Sysfs) -> Vec<Gid> {
        (0..=u8::MAX).filter_map(|index| self.gid(index, sysfs)).collect()
    }

    fn directory(&self) -> String {
        format!("class/infiniband/{}/ports/{}", self.device, self.number)
    }
}
