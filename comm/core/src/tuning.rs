//! The table of timings that `rsrun tune` saves, and that `--comm auto` follows.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Table {
    version: u32,
    pub setups: Vec<Setup>,
}

/// The timings of one kind of communicator, by the collective's name.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub gpu: String,
    pub nodes: usize,
    pub ranks: usize,
    pub collectives: BTreeMap<String, Vec<Timing>>,
}

#[derive(Serialize, Deserialize)]
pub struct Timing {
    /// The call's count times the size of its type.
    pub bytes: u64,
    pub rsrun_us: f64,
    pub nccl_us: f64,
}

impl Timing {
    /// A second library costs memory and start-up time, so it must win by more than noise.
    pub fn favours_nccl(&self) -> bool {
        self.rsrun_us > 1.05 * self.nccl_us
    }
}

impl Table {
    pub fn path() -> Option<PathBuf> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let settings = || variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
        variable("RSRUN_TUNING").or_else(|| Some(settings()?.join("rsrun/tuning.json")))
    }

    /// It is empty if there is no such file.
    pub fn read(path: &Path) -> io::Result<Table> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Table { version: VERSION, setups: Vec::new() });
            }
            text => text?,
        };
        match serde_json::from_slice(&text)? {
            Versioned { version: VERSION } => Ok(serde_json::from_slice(&text)?),
            Versioned { version } => Err(io::Error::other(format!("its format is version {version}, not {VERSION}"))),
        }
    }

    pub fn find(&self, gpu: &str, nodes: usize, ranks: usize) -> Option<&Setup> {
        self.setups.iter().find(|setup| (&*setup.gpu, setup.nodes, setup.ranks) == (gpu, nodes, ranks))
    }

    /// It replaces earlier timings of the same kind of communicator.
    pub fn insert(&mut self, new: Setup) {
        self.setups.retain(|old| (&old.gpu, old.nodes, old.ranks) != (&new.gpu, new.nodes, new.ranks));
        self.setups.push(new);
    }
}
