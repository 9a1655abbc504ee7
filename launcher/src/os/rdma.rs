//! The ports of this node's RDMA adapters, as sysfs shows them.

use rsrun_sys::Sysfs;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Port {
    /// As NCCL writes it, such as `mlx5_0:1`.
    pub name: String,
    pub state: String,
    pub rate: String,
}

impl Port {
    pub fn all(sysfs: &Sysfs) -> Vec<Port> {
        let names_in = |directory: &str| {
            let entries = sysfs.root.join(directory).read_dir().into_iter().flatten().flatten();
            let mut names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
            names.sort();
            names
        };
        let mut ports = Vec::new();
        for device in names_in("class/infiniband") {
            for number in names_in(&format!("class/infiniband/{device}/ports")) {
                let read =
                    |file| sysfs.read(&format!("class/infiniband/{device}/ports/{number}/{file}")).unwrap_or_default();
                // The file has a number first, as in `4: ACTIVE`.
                let state = read("state").rsplit(' ').next().unwrap_or_default().into();
                ports.push(Port { name: format!("{device}:{number}"), state, rate: read("rate") });
            }
        }
        ports
    }

    /// Such as `link_downed`. It is 0 if the adapter has no such counter.
    pub fn counter(&self, name: &str, sysfs: &Sysfs) -> u64 {
        let file = format!("class/infiniband/{}/counters/{name}", self.name.replace(':', "/ports/"));
        sysfs.read(&file).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}
