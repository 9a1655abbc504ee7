//! The nodes on which a head is to start agents.

use anyhow::{Result, ensure};
use rsrun_proto::job::NodeRange;

use crate::config::values::RankCount;

#[derive(Debug, PartialEq)]
pub struct NodeSet {
    pub origin: String,
    pub nodes: NodeRange,
    /// The nodes to use, in order.
    pub hosts: Vec<(String, RankCount)>,
    pub spawner: Spawner,
}

#[derive(Debug, PartialEq)]
pub enum Spawner {
    /// One part for each component of the job.
    Srun(Vec<StepPart>),
    RemoteShell {
        /// Then the GPUs that this shell sees say nothing of other nodes.
        under_scheduler: bool,
        /// The scheduler's stand-in for ssh, under which its assignment of GPUs and its accounting hold.
        program: Option<&'static str>,
    },
}

impl Spawner {
    pub fn name(&self) -> &'static str {
        match self {
            Spawner::Srun(_) => "srun",
            Spawner::RemoteShell { program, .. } => program.unwrap_or("ssh"),
        }
    }
}

/// What a step needs to know of one component of a Slurm job.
#[derive(Debug, PartialEq)]
pub struct StepPart {
    /// The number of tasks that the job asked for on each node.
    pub tasks: Vec<u32>,
    pub gpus_per_task: Option<String>,
}

impl NodeSet {
    pub fn new(origin: String, hosts: Vec<(String, RankCount)>, spawner: Spawner) -> Result<NodeSet> {
        ensure!(!hosts.is_empty(), "{origin} names no host");
        Ok(NodeSet { origin, nodes: NodeRange::exactly(hosts.len() as u32), hosts, spawner })
    }

    pub fn into_hosts(self) -> Vec<String> {
        self.hosts.into_iter().map(|(host, _)| host).collect()
    }
}
