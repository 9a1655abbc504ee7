//! What rsrun adds to a rank's environment, and why.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rsrun_comm::algorithm_files;
use rsrun_proto::job::Assignment;
use rsrun_sys::ring::TRACE_VARIABLE;

use crate::bundle;
use crate::config::{self, Comm, Options, Setting};
use crate::os::gpus;
use crate::os::vars::Vars;
use crate::placement::network;
use crate::placement::node::Node;
use crate::placement::slots::LocalRank;
use crate::schedulers::{self, RankInfo};

/// The sources of values that are not known before the job starts.
pub const FROM_STORE: &str = "the store";
pub const FROM_NETWORK: &str = "the chosen network";
pub const FROM_LOGS: &str = "the log directory";

/// What the ranks of one agent have in common in one attempt.
pub struct Environment<'a> {
    pub options: &'a Options,
    pub inherited: &'a Vars,
    pub node: &'a Node,
    pub run_id: &'a str,
    pub assignment: &'a Assignment,
    pub store_host: &'a str,
    pub bundle: &'a Path,
}

impl Environment<'_> {
    /// `index` counts this agent's ranks.
    pub fn settings(&self, index: u32, error_file: Option<&Path>) -> Vec<Setting> {
        let slot = &self.node.slots[index as usize];
        let rank = self.assignment.first_rank + index;
        let place_on_node = self.assignment.first_local_rank() + index;
        let local_rank = match slot.local_rank {
            LocalRank::PlaceOnNode => place_on_node,
            LocalRank::Gpu(index) => index,
            LocalRank::AmongGpus(count) => self.assignment.earlier_gpu_sharers % count,
        };
        let mut settings = self.node.profile_settings.clone();
        if let Some(gpu) = &slot.gpu {
            for name in gpus::variables_to_narrow(self.inherited) {
                settings.push(Setting::new(name, gpu, "--share-gpus, --gpus-per-rank or --virtual-local-rank"));
            }
        }
        settings.extend(self.as_torchrun(index, local_rank));
        settings.push(Setting::new("TORCHELASTIC_ERROR_FILE", error_file.unwrap_or(Path::new("")), FROM_LOGS));
        let info = RankInfo { assignment: self.assignment, global: rank, local: place_on_node };
        for (name, value) in schedulers::rank_variables(&info, self.inherited) {
            settings.push(Setting::new(name, value, "the placement, to agree with RANK"));
        }
        settings.extend(self.defaults().into_iter().filter(|default| !self.is_users(&default.name)));
        settings.extend(self.for_bundled_library());
        settings
    }

    fn is_users(&self, name: &str) -> bool {
        self.inherited.has(name)
            || self.node.nccl_conf.iter().chain(&self.node.profile_settings).any(|setting| setting.name == name)
    }

    fn as_torchrun(&self, index: u32, local_rank: u32) -> Vec<Setting> {
        let options = self.options;
        let assignment = self.assignment;
        let placement = [
            ("RANK", assignment.first_rank + index),
            ("WORLD_SIZE", assignment.world_size()),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", assignment.node_ranks.len() as u32),
            ("GROUP_RANK", assignment.node_rank),
            ("GROUP_WORLD_SIZE", assignment.node_count()),
            ("ROLE_RANK", assignment.role_first_rank + index),
            ("ROLE_WORLD_SIZE", assignment.role_size),
        ];
        let others = [
            ("MASTER_ADDR", self.store_host.into(), FROM_STORE),
            ("MASTER_PORT", assignment.store_port.to_string(), FROM_STORE),
            ("ROLE_NAME", options.role.clone(), "--role"),
            ("TORCHELASTIC_RUN_ID", self.run_id.into(), "--rdzv-id, or made up"),
            ("TORCHELASTIC_RESTART_COUNT", assignment.restarts.to_string(), "the restarts so far"),
            ("TORCHELASTIC_MAX_RESTARTS", options.max_restarts.to_string(), "--max-restarts"),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", options.signals_to_handle.to_string(), "--signals-to-handle"),
            ("TORCHELASTIC_USE_AGENT_STORE", "True".into(), "as under torchrun"),
        ];
        let placement = placement.map(|(name, number)| (name, number.to_string(), "the placement"));
        placement.into_iter().chain(others).map(|(name, value, source)| Setting::new(name, value, source)).collect()
    }

    /// What is set unless the user has set it.
    fn defaults(&self) -> Vec<Setting> {
        let (interface, source) = match (&self.assignment.network, &self.node.named_interface) {
            (Some(chosen), _) => (chosen.name.as_str(), FROM_NETWORK),
            (None, Some(named)) => (named.name.as_str(), "--interface"),
            (None, None) => ("lo", "a job of one node stays on loopback"),
        };
        let mut defaults = vec![
            Setting::new("GLOO_SOCKET_IFNAME", interface, source),
            Setting::new("TP_SOCKET_IFNAME", interface, source),
            Setting::new("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", "as under torchrun"),
        ];
        // On one node NCCL chooses for itself, because its communicators may include processes on other hosts.
        if self.assignment.network.is_some() || self.node.named_interface.is_some() {
            // Without RDMA, NCCL spreads its traffic over all that it is given.
            let equals = self.assignment.equal_interfaces.iter().map(String::as_str);
            let names: Vec<&str> = [interface].into_iter().chain(equals).collect();
            let pattern = network::nccl_pattern(&names, &self.node.addresses);
            defaults.push(Setting::new("NCCL_SOCKET_IFNAME", pattern, source));
        }
        if self.options.share_gpus {
            defaults.push(Setting::new(
                "XLA_PYTHON_CLIENT_PREALLOCATE",
                "false",
                "--share-gpus, since JAX would take most",
            ));
        }
        if self.assignment.node_ranks.len() > 1 {
            defaults.push(Setting::new("OMP_NUM_THREADS", "1", "as under torchrun, for several ranks on a node"));
        }
        defaults
    }

    fn for_bundled_library(&self) -> Vec<Setting> {
        let address = self.assignment.network.as_ref().map_or("127.0.0.1".into(), |interface| interface.ip.to_string());
        let mut settings = vec![
            self.put_first("PYTHONPATH", self.bundle, "rsrun's start-up hook"),
            Setting::new("RSRUN_COMM", config::value_name(&self.options.comm), "--comm"),
            Setting::new("RSRUN_ADDRESS", address, FROM_NETWORK),
            // For the start-up hook, since programs overwrite the originals.
            Setting::new("RSRUN_MASTER_ADDR", self.store_host, FROM_STORE),
            Setting::new("RSRUN_MASTER_PORT", self.assignment.store_port.to_string(), FROM_STORE),
        ];
        settings.extend(self.options.trace.as_ref().map(|_| Setting::new(TRACE_VARIABLE, "1", "--trace")));
        if self.options.share_gpus {
            let gpus = gpus::visible(self.inherited).map_or(1, |gpus| gpus.len().max(1));
            let sharers = self.assignment.node_ranks.len().div_ceil(gpus);
            settings.push(Setting::new("RSRUN_SHARE_GPUS", sharers.to_string(), "--share-gpus: the ranks on a GPU"));
        }
        let checks_numerics = self.options.check_numerics;
        if checks_numerics {
            settings.push(Setting::new("RSRUN_CHECK_NUMERICS", "1", "--check-numerics"));
        }
        settings.extend(algorithm_files_setting(&self.options.algo));
        if self.options.comm != Comm::Vendor {
            settings.push(self.put_first("LD_LIBRARY_PATH", &self.bundle.join(bundle::SHIM_DIRECTORY), "--comm"));
        }
        settings
    }

    fn put_first(&self, name: &str, directory: &Path, source: &str) -> Setting {
        let from_profile = self.node.profile_settings.iter().rfind(|setting| setting.name == name);
        let rest = from_profile.map(|setting| setting.value.as_os_str()).or(self.inherited.raw(name));
        let mut path = OsString::from(directory);
        // An empty entry would stand for the working directory.
        path.extend(rest.filter(|rest| !rest.is_empty()).into_iter().flat_map(|rest| [":".as_ref(), rest]));
        Setting::new(name, path, source)
    }
}

/// The paths are absolute, because a program may change its directory before it makes a communicator.
fn algorithm_files_setting(paths: &[PathBuf]) -> Option<Setting> {
    let absolute = paths.iter().map(|path| std::path::absolute(path).unwrap_or(path.clone()).into_os_string());
    let lines = absolute.collect::<Vec<_>>().join("\n".as_ref());
    (!paths.is_empty()).then(|| Setting::new(algorithm_files::VARIABLE, lines, "--algo"))
}
