//! What rsrun adds to a rank's environment, and why.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use rsrun_proto::job::Assignment;
use rsrun_sys::ring::TRACE_VARIABLE;

use crate::cli::{Comm, Options};
use crate::node::Node;
use crate::topology::slurm::format_counts;
use crate::vars::Vars;
use crate::{bundle, gpus, network};

#[derive(Debug, Clone)]
pub struct Setting {
    pub name: String,
    pub value: OsString,
    pub source: String,
}

impl Setting {
    pub fn new(name: &str, value: impl AsRef<OsStr>, source: &str) -> Setting {
        Setting { name: name.into(), value: value.as_ref().into(), source: source.into() }
    }
}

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
        let local_rank = if slot.sees_own_gpu_only { 0 } else { self.assignment.first_local_rank() + index };
        let mut settings = self.node.profile_settings.clone();
        for name in [gpus::visibility_variable(self.inherited), "CUDA_VISIBLE_DEVICES"] {
            settings
                .extend(slot.gpu.as_ref().map(|gpu| Setting::new(name, gpu, "--share-gpus or --virtual-local-rank")));
        }
        settings.extend(self.as_torchrun(index, local_rank));
        settings.push(Setting::new("TORCHELASTIC_ERROR_FILE", error_file.unwrap_or(Path::new("")), FROM_LOGS));
        settings.extend(self.as_other_launchers(rank, local_rank));
        settings.extend(self.defaults().into_iter().filter(|default| !self.is_users(&default.name)));
        settings.extend(self.for_bundled_library());
        settings
    }

    fn is_users(&self, name: &str) -> bool {
        self.inherited.has(name)
            || self.node.nccl_conf.iter().chain(&self.node.profile_settings).any(|setting| setting.name == name)
    }

    fn as_torchrun(&self, index: u32, local_rank: u32) -> Vec<Setting> {
        let (options, assignment) = (self.options, self.assignment);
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

    /// Many programs believe Slurm's or MPI's variables before torchrun's, so those must tell the same story.
    fn as_other_launchers(&self, rank: u32, local_rank: u32) -> Vec<Setting> {
        let assignment = self.assignment;
        let node_ranks: Vec<String> = assignment.node_ranks.iter().map(u32::to_string).collect();
        let most = assignment.layout.iter().map(|(ranks, _)| *ranks).max().unwrap_or(1);
        let facts: [(&str, String); 9] = [
            ("SLURM_PROCID OMPI_COMM_WORLD_RANK PMI_RANK", rank.to_string()),
            (
                "SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS OMPI_COMM_WORLD_SIZE PMI_SIZE",
                assignment.world_size().to_string(),
            ),
            ("SLURM_LOCALID OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID", local_rank.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS", node_ranks.len().to_string()),
            ("SLURM_GTIDS", node_ranks.join(",")),
            ("SLURM_NODEID", assignment.node_rank.to_string()),
            ("SLURM_NNODES SLURM_STEP_NUM_NODES", assignment.node_count().to_string()),
            ("SLURM_TASKS_PER_NODE SLURM_STEP_TASKS_PER_NODE", format_counts(&assignment.layout)),
            ("SLURM_NTASKS_PER_NODE", most.to_string()),
        ];
        let is_in_use =
            |name: &&str| self.inherited.has(if name.starts_with("SLURM_") { "SLURM_JOB_ID" } else { name });
        let settings = facts.iter().flat_map(|(names, value)| {
            names
                .split(' ')
                .filter(is_in_use)
                .map(move |name| Setting::new(name, value, "the placement, to agree with RANK"))
        });
        settings.collect()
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
            let pattern = network::nccl_pattern(interface, &self.node.addresses);
            defaults.push(Setting::new("NCCL_SOCKET_IFNAME", pattern, source));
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
            Setting::new("RSRUN_COMM", format!("{:?}", self.options.comm).to_lowercase(), "--comm"),
            Setting::new("RSRUN_ADDRESS", address, FROM_NETWORK),
            // For the start-up hook, since programs overwrite the originals.
            Setting::new("RSRUN_MASTER_ADDR", self.store_host, FROM_STORE),
            Setting::new("RSRUN_MASTER_PORT", self.assignment.store_port.to_string(), FROM_STORE),
        ];
        settings.extend(self.options.trace.as_ref().map(|_| Setting::new(TRACE_VARIABLE, "1", "--trace")));
        settings.extend(self.options.share_gpus.then(|| Setting::new("RSRUN_SHARE_GPUS", "1", "--share-gpus")));
        settings.extend(crate::algo::setting(&self.options.algo));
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
