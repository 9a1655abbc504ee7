//! When `--comm auto` prefers NVIDIA's library.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::config::asks_for_encryption;
use crate::outcome::answer;
use crate::routes::TABLE;
use crate::vendor::{self, forward};

/// How a communicator's ranks, or a job's, are spread.
#[derive(Debug, Clone, Copy)]
pub struct Spread {
    pub machines: usize,
    /// Containers with process numbers of their own count apart.
    pub nodes: usize,
    pub ranks: usize,
    pub has_rdma: bool,
}

impl Spread {
    /// Why NVIDIA's library must do better, if it must.
    pub fn objection(self) -> Option<&'static str> {
        if self.nodes <= 1 {
            None
        } else if self.machines < self.nodes {
            Some("ranks of one machine are in separate containers")
        } else if self.has_rdma {
            Some("the nodes have RDMA")
        } else if self.ranks > self.nodes {
            Some("it crosses the network once for all GPUs of a node")
        } else if self.ranks > MOST_NODES {
            Some("there are more nodes than rsrun's GPU collectives serve")
        } else {
            None
        }
    }
}

const MOST_NODES: usize = 32;

static ENCRYPTED: AtomicBool = AtomicBool::new(false);

/// Why all of this job's communicators should be NVIDIA's from the start. Whoever makes a unique id decides that for
/// all who use it, so a large job never depends on rsrun's connections.
pub fn objection_to_job() -> Option<&'static str> {
    if ENCRYPTED.load(Ordering::Relaxed) {
        return Some("the program asked for encryption");
    }
    if std::env::var_os("NCCL_COMM_ID").is_some() {
        return Some("NCCL_COMM_ID says where the ranks meet");
    }
    if rsrun_comm::is_driver_hidden() {
        return Some("a stub libcuda.so hides the driver from rsrun");
    }
    let number = |name| std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(1);
    let (nodes, ranks) = (number("GROUP_WORLD_SIZE"), number("WORLD_SIZE"));
    let was_timed =
        || TABLE.iter().flat_map(|table| &table.setups).any(|setup| (setup.nodes, setup.ranks) == (nodes, ranks));
    Spread { machines: nodes, nodes, ranks, has_rdma: has_rdma() }.objection().filter(|_| !was_timed())
}

pub fn has_rdma() -> bool {
    !std::env::var("NCCL_IB_DISABLE").is_ok_and(|value| value == "1")
        && has_active_port(Path::new("/sys/class/infiniband"))
}

/// InfiniBand, RoCE and EFA adapters are all listed there.
fn has_active_port(devices: &Path) -> bool {
    let entries = |directory: &Path| directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut ports = entries(devices).flat_map(|device| entries(&device.join("ports")));
    ports.any(|port| std::fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE")))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclSetEncryption(config: *const c_void) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        if asks_for_encryption(config)? || ENCRYPTED.load(Ordering::Relaxed) {
            vendor::required_by("encryption")?;
            forward!(ncclSetEncryption(config))?;
            ENCRYPTED.store(true, Ordering::Relaxed);
        }
        Ok(())
    })
}

crate::profiling_names::twins!(ncclSetEncryption);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvidias_library_is_preferred_only_between_nodes() {
        let objection = |nodes, ranks, has_rdma| Spread { machines: nodes, nodes, ranks, has_rdma }.objection();
        assert_eq!(objection(1, 8, true), None);
        assert_eq!(objection(4, 4, false), None);
        assert_eq!(objection(2, 2, true), Some("the nodes have RDMA"));
        assert!(objection(2, 16, false).is_some() && objection(33, 33, false).is_some());
        assert!(Spread { machines: 1, nodes: 2, ranks: 2, has_rdma: false }.objection().is_some());
    }

    #[test]
    fn an_adapter_counts_only_with_an_active_port() {
        let devices = tempfile::tempdir().unwrap();
        let port = devices.path().join("mlx5_0/ports/1");
        std::fs::create_dir_all(&port).unwrap();
        for (state, expected) in [("1: DOWN\n", false), ("4: ACTIVE\n", true)] {
            std::fs::write(port.join("state"), state).unwrap();
            assert_eq!(has_active_port(devices.path()), expected);
        }
    }
}
