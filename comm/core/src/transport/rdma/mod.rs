//! Links between nodes over RDMA: by verbs on InfiniBand and RoCE, or by one of NCCL's network plug-ins.
//!
//! Data passes through slots of ours that are registered once, because a registration of the program's own memory would
//! outlive an `munmap`. Each link keeps the socket by which it was set up, since only that tells of the peer's end.

mod affinity;
mod endpoint;
pub mod handshake;
mod locked_memory;
mod plugin;
pub mod rail_test;
mod slot_stream;
pub mod verbs;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

pub use endpoint::RdmaProvider;
use rsrun_sys::Sysfs;

use crate::{ErrorKind, Result};

/// A trial that has been lost is not worth its time again.
static HAS_LOST: AtomicBool = AtomicBool::new(false);

/// It loads no library.
pub fn is_worth_trying() -> bool {
    !HAS_LOST.load(Ordering::Relaxed) && (!plugin::names().is_empty() || verbs::has_ports(&Sysfs::default()))
}

pub fn stop_trying() {
    HAS_LOST.store(true, Ordering::Relaxed);
}

/// `gpu` is the place in the PCI tree that the data is for. Ranks of one node should differ in `local_rank`.
pub fn open(gpu: Option<&Path>, local_rank: usize, distant_ranks: usize) -> Result<Box<dyn RdmaProvider>> {
    let preference = affinity::Preference { gpu, local_rank };
    let names = plugin::names();
    let network: Box<dyn RdmaProvider> = if !names.is_empty() {
        Box::new(plugin::PluginNetwork::open(&names, &preference)?)
    } else if verbs::has_ports(&Sysfs::default()) {
        Box::new(verbs::VerbsNetwork::open(&preference, |_| true)?)
    } else {
        Box::new(plugin::PluginNetwork::open(&[plugin::DEFAULT_NAME.into()], &preference).map_err(|error| {
            ErrorKind::System.because(format!("no InfiniBand or RoCE port is active and allowed, and {error}"))
        })?)
    };
    locked_memory::ensure_room(network.locked_bytes_per_link(), distant_ranks)?;
    Ok(network)
}
