//! What a launcher's variables say of the process that it has started.

use anyhow::{Result, ensure};

use crate::config::values::RankCount;
use crate::os::hostlist::MAX_NODES;
use crate::os::vars::Vars;

/// This process, as one of those that a launcher has started.
#[derive(Debug)]
pub struct Task {
    pub launcher: &'static str,
    pub origin: String,
    /// Equal in all tasks, and different in every other launch on the same first node.
    pub key: String,
    /// It also differs from that of launches on other nodes, which may share the home directory.
    pub key_is_unique: bool,
    pub run_id: String,
    pub rank: u32,
    pub size: u32,
    /// Otherwise it counts as the only task, though there may be others.
    pub knows_its_place: bool,
    pub local_rank: u32,
    /// 0 if the launcher does not tell.
    pub local_size: u32,
    pub node_count: Option<u32>,
    /// The nodes with their numbers of tasks, in the launcher's order, if it tells.
    pub layout: Option<Vec<(String, u32)>>,
    /// This node's place in that list.
    pub node_index: u32,
    pub has_even_layout: bool,
    /// For messages: the tasks per node, and the option that sets them.
    pub layout_text: String,
    pub layout_option: &'static str,
    /// The default for a task that has a node to itself.
    pub ranks_if_alone: RankCount,
    pub has_own_gpus: bool,
    /// The launcher merges the tasks' output. A platform that runs containers keeps a log of each.
    pub shares_output: bool,
    pub contact: Contact,
}

#[derive(Debug)]
pub enum Contact {
    /// The coordinator is on one of these, which come with the likeliest first. There may be none to go by.
    Hosts {
        hosts: Vec<String>,
        coordinates: bool,
    },
    Endpoint {
        host: String,
        port: u16,
    },
    Pmi {
        descriptor: i32,
    },
}

impl Task {
    pub(super) fn new(
        launcher: &'static str,
        key: String,
        (rank, size): (u32, u32),
        local: (u32, u32),
        hosts: Vec<String>,
    ) -> Result<Task> {
        ensure!(rank < size && size <= 10 * MAX_NODES, "{launcher}'s variables say that this is rank {rank} of {size}");
        Ok(Task {
            launcher,
            origin: launcher.into(),
            run_id: format!("{:016x}", stable_hash(&key)),
            key: format!("{launcher} {key}"),
            key_is_unique: true,
            rank,
            size,
            knows_its_place: true,
            local_rank: local.0,
            local_size: local.1,
            node_count: (local.1 == size).then_some(1),
            layout: None,
            node_index: 0,
            has_even_layout: true,
            layout_text: local.1.to_string(),
            layout_option: "",
            ranks_if_alone: RankCount::Exactly(1),
            has_own_gpus: false,
            shares_output: true,
            contact: Contact::Hosts { hosts, coordinates: rank == 0 },
        })
    }

    /// Of a launcher that does not say how many tasks it has started, so that only torchrun's flags can join them.
    pub(super) fn without_place(launcher: &'static str) -> Result<Task> {
        let task = Task::new(launcher, String::new(), (0, 1), (0, 1), Vec::new())?;
        Ok(Task { ranks_if_alone: RankCount::PerGpuOrOne, knows_its_place: false, ..task })
    }

    /// A platform starts one container on each node, and lists them.
    pub(super) fn on_platform(
        launcher: &'static str,
        key: &str,
        rank: u32,
        hosts: Vec<String>,
        gpus: Option<u32>,
    ) -> Result<Task> {
        let size = hosts.len() as u32;
        Ok(Task {
            node_count: Some(size),
            ranks_if_alone: gpus.map_or(RankCount::PerGpuOrOne, |gpus| RankCount::SlotsOrGpus(gpus.max(1))),
            shares_output: false,
            key_is_unique: false,
            node_index: rank,
            layout: Some(hosts.iter().map(|host| (host.clone(), 1)).collect()),
            ..Task::new(launcher, key.into(), (rank, size), (0, 1), hosts.into_iter().take(1).collect())?
        })
    }

    /// In order, if the launcher lists them.
    pub fn hosts(&self) -> Vec<String> {
        self.layout.iter().flatten().map(|(host, _)| host.clone()).collect()
    }
}

pub(super) fn pair(vars: &Vars, rank: &str, size: &str) -> Result<Option<(u32, u32)>> {
    Ok(vars.number(rank)?.zip(vars.number(size)?))
}

pub(super) fn joined(vars: &Vars, names: &[&str]) -> String {
    names.iter().filter_map(|name| vars.text(name)).collect::<Vec<_>>().join(" ")
}

/// FNV-1a. It must not change between builds, or different ones would never meet to say that they differ.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
