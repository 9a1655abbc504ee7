//! What a node can tell of itself.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use rsrun_sys::Sysfs;
use serde::{Deserialize, Serialize};

use super::devices::Devices;
use super::links::ProbeAddress;
use super::python::{self, Python};
use super::rails::PortFacts;
use super::settings;
use crate::os::vars::Vars;

const SLOW_LOOKUP: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    pub ranks: u64,
    pub address: SocketAddr,
    pub interface: String,
    pub mtu: Option<String>,
    pub name_troubles: Vec<String>,
    pub free_shared_memory: Result<u64, String>,
    /// Soft limits, or `None` where there is none.
    pub open_files: Option<u64>,
    pub processes: Option<u64>,
    pub locked_memory: Option<u64>,
    pub rdma_ports: Vec<PortFacts>,
    pub devices: Result<Devices, String>,
    pub python: Result<Python, String>,
    pub settings: BTreeMap<String, String>,
}

impl Facts {
    pub fn collect(
        vars: &Vars,
        probe_addresses: &[ProbeAddress],
        own: usize,
        rdma_ports: Vec<PortFacts>,
    ) -> Result<Facts> {
        let ProbeAddress { host, address, .. } = probe_addresses[own].clone();
        let sysfs = Sysfs::default();
        let mut addresses = rsrun_sys::interfaces::addresses()?.into_iter();
        let interface =
            addresses.find(|known| known.ip == address.ip()).map(|known| known.interface).unwrap_or_default();
        let limit = |resource| getrlimit(resource).map(|(soft, _)| Some(soft).filter(|&soft| soft != RLIM_INFINITY));
        let first = Some(&probe_addresses[0].host).filter(|first| **first != host);
        let names = [(&host, "its own name")].into_iter().chain(first.map(|first| (first, first.as_str())));
        Ok(Facts {
            name_troubles: names
                .filter_map(|(name, subject)| name_trouble(name, subject, probe_addresses.len() > 1))
                .collect(),
            host,
            ranks: vars.number("LOCAL_WORLD_SIZE")?.unwrap_or(1),
            address,
            mtu: sysfs.read(&format!("class/net/{interface}/mtu")).ok(),
            interface,
            free_shared_memory: free_shared_memory().map_err(|error| error.to_string()),
            open_files: limit(Resource::RLIMIT_NOFILE)?,
            processes: limit(Resource::RLIMIT_NPROC)?,
            locked_memory: limit(Resource::RLIMIT_MEMLOCK)?,
            rdma_ports,
            devices: Devices::try_each(vars).map_err(|error| format!("{error:#}")),
            python: python::inspect(vars).map_err(|error| format!("{error:#}")),
            settings: settings::collect(vars),
        })
    }

    pub fn has_rdma(&self) -> bool {
        self.rdma_ports.iter().any(PortFacts::is_active)
    }

    pub fn has_gpus(&self) -> bool {
        self.devices.as_ref().is_ok_and(|devices| !devices.gpus.is_empty())
    }
}

fn name_trouble(name: &str, subject: &str, has_peers: bool) -> Option<String> {
    let start = Instant::now();
    match (name, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.next()) {
        None => Some(format!("{subject} does not resolve")),
        Some(address) if has_peers && address.ip().is_loopback() => {
            Some(format!("{subject} resolves to {}", address.ip()))
        }
        Some(_) => (start.elapsed() > SLOW_LOOKUP).then(|| format!("{subject} takes over {SLOW_LOOKUP:?} to resolve")),
    }
}

fn free_shared_memory() -> Result<u64> {
    tempfile::tempfile_in("/dev/shm")?;
    let space = statvfs("/dev/shm")?;
    Ok(space.blocks_available() * space.fragment_size())
}
