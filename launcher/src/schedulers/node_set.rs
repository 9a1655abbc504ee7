//! The nodes on which a head is to start agents.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use rsrun_proto::job::NodeRange;

use crate::config::values::RankCount;
use crate::os::vars::{Vars, on_path};

#[derive(Debug, PartialEq)]
pub struct NodeSet {
    pub origin: String,
    pub nodes: NodeRange,
    /// The nodes to use, in order.
    pub hosts: Vec<(String, RankCount)>,
    pub spawner: Spawner,
    /// They are not simply the allocation's first ones.
    pub is_picked: bool,
    /// Its steps are not to wait for others on the same nodes.
    pub overlaps: bool,
}

#[derive(Debug, PartialEq)]
pub enum Spawner {
    /// One part for each component of the job.
    Srun(Vec<StepPart>),
    RemoteShell {
        /// Then the GPUs that this shell sees say nothing of other nodes.
        under_scheduler: bool,
        shell: Option<SchedulerShell>,
    },
}

/// A scheduler's stand-in for ssh, under which its assignment of GPUs and its accounting hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SchedulerShell {
    pub program: &'static str,
    /// Set if the program connects no streams to its task. The variable holds a secret that the job's tasks share.
    pub cookie_variable: Option<&'static str>,
}

impl SchedulerShell {
    pub fn if_usable(self, vars: &Vars) -> Option<SchedulerShell> {
        let has_cookie = self.cookie_variable.is_none_or(|name| vars.has(name));
        (has_cookie && on_path(Path::new(self.program), vars).is_some()).then_some(self)
    }
}

impl Spawner {
    pub fn name(&self) -> &'static str {
        match self {
            Spawner::Srun(_) => "srun",
            Spawner::RemoteShell { shell, .. } => shell.map_or("ssh", |shell| shell.program),
        }
    }
}

/// What a step needs to know of one component of a Slurm job.
#[derive(Debug, PartialEq)]
pub struct StepPart {
    /// The number of tasks that the job asked for on each node.
    pub tasks: Vec<u32>,
    pub gpus: Option<GpuRequest>,
}

/// One that a step with a single task on each node would not inherit rightly. Each is a list such as `a100:2`.
#[derive(Debug, PartialEq)]
pub enum GpuRequest {
    PerTask(String),
    Total(String),
}

impl NodeSet {
    pub fn new(origin: String, hosts: Vec<(String, RankCount)>, spawner: Spawner) -> Result<NodeSet> {
        ensure!(!hosts.is_empty(), "{origin} names no host");
        Ok(NodeSet {
            origin,
            nodes: NodeRange::exactly(hosts.len() as u32),
            hosts,
            spawner,
            is_picked: false,
            overlaps: false,
        })
    }

    /// Keeps only these, in this order. A Slurm job must have one component.
    pub fn keep(&mut self, hosts: &[String]) {
        let known: HashMap<&String, usize> = self.hosts.iter().map(|(host, _)| host).zip(0..).collect();
        let indices: Vec<usize> = hosts.iter().filter_map(|host| known.get(host).copied()).collect();
        self.is_picked |= indices.iter().zip(0..).any(|(&index, place)| index != place);
        self.hosts = indices.iter().map(|&index| self.hosts[index].clone()).collect();
        self.nodes = NodeRange::exactly(self.hosts.len() as u32);
        if let Spawner::Srun(parts) = &mut self.spawner {
            let tasks = &mut parts[0].tasks;
            let kept: HashSet<usize> = indices.iter().copied().collect();
            let others = (0..tasks.len()).filter(|index| !kept.contains(index));
            *tasks = indices.iter().copied().chain(others).map(|index| tasks[index]).collect();
        }
    }

    pub fn into_hosts(self) -> Vec<String> {
        self.hosts.into_iter().map(|(host, _)| host).collect()
    }
}
