//! Decides which calls our kernels take from a communicator that NVIDIA's library has made.

use std::sync::{LazyLock, OnceLock};

use rsrun_comm::tuning::{Setup, Software, TuningTable};
use rsrun_comm::{BUILD, Communicator, Gpu, GpuLocations, GpuOptions, Result, abridged, log, nccl_settings};
use serde::{Deserialize, Serialize};

use super::settings;
use crate::config::Config;
use crate::routes::Routes;
use crate::vendor::{Vendor, locate};

/// A table that cannot be used is reported, and is no reason to fail.
static TABLE: LazyLock<TuningTable> = LazyLock::new(|| {
    let Some(path) = TuningTable::path() else { return TuningTable::default() };
    let complain = |error: &_| log::warn(&format!("ignoring the tuning table {}: {error}", path.display()));
    TuningTable::read(&path).inspect_err(complain).unwrap_or_default()
});

/// Finding out can take half a minute, so it is not tried again.
static FAILED_SET_UP: OnceLock<String> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub routes: Routes,
    pub reason: String,
}

impl Choice {
    pub fn vendor(reason: &str) -> Choice {
        Choice { routes: Routes::None, reason: abridged(reason) }
    }
}

pub fn lack_of_records() -> Option<&'static str> {
    TABLE.lack()
}

/// Connects the GPUs if ours is to take any call. Every branch depends only on what the ranks have shared, so all take
/// the same one.
pub fn choose(communicator: &mut Communicator, gpu: Gpu, vendor: &Vendor, config: &Config) -> Result<Choice> {
    let locations = GpuLocations::gather(communicator, gpu)?;
    let objections = communicator.share(&objection_here(&locations, config).as_deref().map(abridged))?;
    if let Some(objection) = objections.into_iter().flatten().next() {
        return Ok(Choice::vendor(&objection));
    }
    let topology = locations.read_links(communicator)?;
    if let Some(objection) = topology.objection() {
        return Ok(Choice::vendor(&objection));
    }
    let software = Software { nccl: vendor.version, kernels: BUILD, blocks: config.blocks };
    let wanted = Setup::describe(communicator, gpu, (&locations, &topology), software)?;
    let is_sharing = settings::shares_gpus() && locations.has_shared_gpu();
    let choice = (communicator.rank() == 0).then(|| by_record(TABLE.find(&wanted), is_sharing));
    let choice = communicator.share(&choice)?.swap_remove(0).expect("rank 0 has chosen");
    if choice.routes == Routes::None {
        return Ok(choice);
    }
    let Err(error) = communicator.connect_gpus(GpuOptions { blocks: config.blocks, needs_peer_access: true }) else {
        return Ok(choice);
    };
    if communicator.rank() == 0 {
        log::warn(&format!("NVIDIA's library serves a communicator, because {error}"));
    }
    Ok(Choice::vendor(FAILED_SET_UP.get_or_init(|| error.message)))
}

fn objection_here(locations: &GpuLocations, config: &Config) -> Option<String> {
    if let Some(name) = settings::not_honoured(locations.nodes() > 1).first() {
        Some(format!("{name} is set, and only NVIDIA's library honours it"))
    } else if let Some(name) = config.not_honoured {
        Some(format!("the communicator's {name} is set, and only NVIDIA's library honours it"))
    } else if nccl_settings::is_on("NCCL_P2P_DISABLE") {
        Some("NCCL_P2P_DISABLE turns peer access off".into())
    } else if locate::has_loaded("libnccl-profiler") {
        Some("a profiler plug-in is loaded".into())
    } else {
        FAILED_SET_UP.get().cloned()
    }
}

fn by_record(record: std::result::Result<&Setup, String>, is_sharing: bool) -> Choice {
    match record {
        Err(_) if is_sharing => Choice { routes: Routes::All, reason: "the ranks share a GPU".into() },
        Err(lack) => Choice::vendor(&lack),
        Ok(Setup { failure: Some(failure), .. }) => Choice::vendor(&format!("rsrun tune failed here: {failure}")),
        Ok(record) => match Routes::of(record) {
            Routes::None => Choice::vendor("rsrun tune's record applies, and rsrun's kernels won no call in it"),
            routes => Choice { routes, reason: "rsrun tune's record applies".into() },
        },
    }
}
