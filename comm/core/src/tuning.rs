//! The records that `rsrun tune` saves, and that `--comm auto` follows.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cuda::nvml;
use crate::tracer::fingerprint;
use crate::{Collective, Communicator, DataType, Gpu, GpuLocations, Result, Topology, nccl_settings};

/// Version 1 has no conditions, failures or times beside compute. It is read as it is.
const VERSION: u32 = 2;
/// Reductions are timed for these types only.
pub const TIMED_TYPES: [DataType; 3] = [DataType::F32, DataType::Bf16, DataType::F16];
/// Those that change which code of ours runs.
const VARIABLES: [&str; 7] = [
    "NCCL_MAX_CTAS",
    "NCCL_P2P_DISABLE",
    "RSRUN_GPU_WAIT",
    "RSRUN_GPU_DIRECT",
    "RSRUN_ALGO",
    "MSCCL_XML_FILES",
    "MSCCL_ALGO_DIR",
];
/// Those that our transports read, and so that count for a record of several nodes.
pub const NETWORK_VARIABLES: [&str; 14] = [
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE",
    "NCCL_IB_DISABLE",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_IB_PKEY",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_ROCE_VERSION_NUM",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_TIMEOUT",
    "NCCL_NET_PLUGIN",
    "NCCL_SOCKET_NTHREADS",
    "RSRUN_TRANSPORT",
];
/// Ours must win by more than noise, and may lose by no more than that beside compute.
const MARGIN: f64 = 1.03;

#[derive(Serialize, Deserialize)]
pub struct TuningTable {
    version: u32,
    pub setups: Vec<Setup>,
}

/// The record of one kind of communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub gpu: String,
    pub nodes: usize,
    pub ranks: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conditions: Option<Conditions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// By [`name_of`] the collective.
    pub collectives: BTreeMap<String, Vec<Timing>>,
}

/// What else must be the same for a record to hold.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub topology: String,
    pub driver: String,
    pub nccl: String,
    pub kernels: String,
    pub settings: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    /// The call's count times the size of its type.
    pub bytes: u64,
    #[serde(flatten)]
    pub alone: Times,
    /// Until both the call and its share of a matrix product have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beside_compute: Option<Times>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub rsrun_us: f64,
    pub nccl_us: f64,
}

impl Times {
    pub fn speed_up(self) -> f64 {
        self.nccl_us / self.rsrun_us
    }
}

impl Timing {
    pub fn is_won(&self) -> bool {
        self.alone.speed_up() > MARGIN && self.beside_compute.is_some_and(|times| times.speed_up() * MARGIN > 1.0)
    }
}

pub fn name_of(collective: Collective) -> &'static str {
    ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"]
        [collective.number()]
}

/// Such as "NCCL 2.28.9".
pub fn nccl_name(version: i32) -> String {
    format!("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

/// What a rank runs with, beyond its GPU.
pub struct Software<'a> {
    /// As `ncclGetVersion` gives it.
    pub nccl: i32,
    /// The build of our library.
    pub kernels: &'a str,
    /// `maxCTAs` of the communicator's configuration.
    pub blocks: Option<usize>,
}

impl Setup {
    /// An empty record for this communicator. All ranks call this together.
    pub fn describe(
        communicator: &Communicator,
        gpu: Gpu,
        (locations, topology): (&GpuLocations, &Topology),
        software: Software,
    ) -> Result<Setup> {
        let names = VARIABLES.iter().chain(NETWORK_VARIABLES.iter().filter(|_| locations.nodes() > 1));
        let variables = names.filter_map(|name| Some(format!("{name}={}", nccl_settings::get(name)?)));
        let others = [
            software.blocks.map(|blocks| format!("maxCTAs={blocks}")),
            gpu.is_under_mps().then(|| "MPS".into()),
            locations.has_shared_process().then(|| "several ranks in a process".into()),
        ];
        let settings = variables.chain(others.into_iter().flatten()).collect::<Vec<_>>().join(", ");
        let settings = match crate::abridged(&settings) {
            shown if shown.is_empty() => "no settings".into(),
            shown if shown == settings => shown,
            shown => format!("{shown} (hash {:x})", fingerprint(&settings)),
        };
        let driver = format!("driver {}", nvml::driver_version().as_deref().unwrap_or("of unknown version"));
        let kernels = format!("build {} of rsrun's library", software.kernels);
        let all = communicator.share(&[gpu.name()?, driver, nccl_name(software.nccl), kernels, settings])?;
        let [gpu, driver, nccl, kernels, settings] = std::array::from_fn(|fact| {
            Vec::from_iter(all.iter().map(|rank| rank[fact].as_str()).collect::<BTreeSet<_>>()).join(" and ")
        });
        Ok(Setup {
            gpu,
            nodes: locations.nodes(),
            ranks: communicator.ranks(),
            conditions: Some(Conditions { topology: topology.to_string(), driver, nccl, kernels, settings }),
            failure: None,
            collectives: BTreeMap::new(),
        })
    }

    pub fn shape(&self) -> String {
        let Setup { gpu, nodes, ranks, .. } = self;
        format!("{ranks} ranks on {nodes} node{} with {gpu}", if *nodes > 1 { "s" } else { "" })
    }

    fn has_shape_of(&self, other: &Setup) -> bool {
        (&self.gpu, self.nodes, self.ranks) == (&other.gpu, other.nodes, other.ranks)
    }

    fn is_like(&self, other: &Setup) -> bool {
        self.has_shape_of(other) && self.conditions == other.conditions
    }

    /// Pairs of this record's conditions and the other's. `None` for a record of version 1.
    fn differences<'a>(&'a self, other: &'a Setup) -> Option<Vec<(&'a String, &'a String)>> {
        let facts = |setup: &'a Setup| {
            let Conditions { topology, driver, nccl, kernels, settings } = setup.conditions.as_ref()?;
            Some([topology, driver, nccl, kernels, settings])
        };
        Some(facts(self)?.into_iter().zip(facts(other)?).filter(|(ours, theirs)| ours != theirs).collect())
    }
}

impl TuningTable {
    pub fn path() -> Option<PathBuf> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let settings = || variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
        variable("RSRUN_TUNING").or_else(|| Some(settings()?.join("rsrun/tuning.json")))
    }

    /// It is empty if there is no such file.
    pub fn read(path: &Path) -> io::Result<TuningTable> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(TuningTable::default()),
            text => text?,
        };
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str(text)? {
            Versioned { version: 1..=VERSION } => Ok(TuningTable { version: VERSION, ..serde_json::from_str(text)? }),
            Versioned { version } => {
                Err(io::Error::other(format!("its format is version {version}, and this rsrun reads 1 to {VERSION}")))
            }
        }
    }

    /// The record that holds for this communicator, or why there is none.
    pub fn find(&self, wanted: &Setup) -> std::result::Result<&Setup, String> {
        let similar = self.setups.iter().rev().filter(|setup| setup.has_shape_of(wanted));
        let nearest = similar.min_by_key(|setup| setup.differences(wanted).map_or(usize::MAX, |all| all.len()));
        let nearest = nearest.ok_or_else(|| format!("rsrun tune has no record for {}", wanted.shape()))?;
        match nearest.differences(wanted).as_deref() {
            Some([]) => Ok(nearest),
            Some([(then, now), ..]) => Err(format!("rsrun tune's record is for {then}, not for {now}")),
            None => Err(OUTDATED.into()),
        }
    }

    /// Why no communicator can have a record, if so.
    pub fn lack(&self) -> Option<&'static str> {
        let reason = if self.setups.is_empty() { "rsrun tune has made no record" } else { OUTDATED };
        self.setups.iter().all(|setup| setup.conditions.is_none()).then_some(reason)
    }

    /// It replaces an earlier record of the same kind of communicator.
    pub fn insert(&mut self, new: Setup) {
        self.setups.retain(|old| !old.is_like(&new));
        self.setups.push(new);
    }
}

const OUTDATED: &str = "rsrun tune's timings are from an earlier rsrun, which proved nothing; run it again";

impl Default for TuningTable {
    fn default() -> TuningTable {
        TuningTable { version: VERSION, setups: Vec::new() }
    }
}
