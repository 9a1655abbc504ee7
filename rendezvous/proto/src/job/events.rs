//! What has happened to a job, in order. Its record, its metrics and its alerts are made from these.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, GpuUse, Notice, RankUsage};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// From an agent that now speaks for the job. It comes first.
    Coordinating(Coordination),
    /// From one that has handed the job to another.
    Resigned,
    /// With each node's name and number of ranks, in the order of the ranks.
    Started {
        attempt: u32,
        nodes: Vec<(String, u32)>,
    },
    /// One agent's, under `--log-dir`.
    LogDirectory(String),
    Notice(Notice),
    Progress(Progress),
    Output {
        attempt: u32,
        pieces: Vec<OutputPiece>,
    },
    AttemptEnded {
        cause: Option<Cause>,
        hosts_at_fault: Vec<String>,
        /// Those were lost or have broken hardware. Otherwise they have only run the ranks that are to blame.
        is_fault_of_node: bool,
        /// It is not known if the coordinator was lost.
        account: Option<Account>,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coordination {
    /// Equal for the agents of one job.
    pub job: String,
    pub run_id: String,
    /// The scheduler's name for the agent's node.
    pub node: String,
    /// Another has spoken for the job before.
    pub takes_over: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub account: Account,
    /// Of the waits that are worth a notice.
    pub longest_wait: Duration,
    pub stragglers: u32,
    /// In the order of the ranks, as far as there is room.
    pub ranks: Vec<RankProgress>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankProgress {
    pub rank: u32,
    pub host: String,
    pub collectives: Option<u64>,
    pub usage: Option<RankUsage>,
    pub gpu: Option<GpuUse>,
}

/// The parts of an attempt's time in which it did not train.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Until the last rank had joined its process group.
    pub start_up: Duration,
    /// Waits and stalls that were worth a notice.
    pub hangs: Duration,
    pub stragglers: Duration,
    /// Since the failure or the signal that has ended it.
    pub stopping: Duration,
}

/// What a rank has written to its two streams since its last piece.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputPiece {
    pub rank: u32,
    /// How many bytes before these are left out.
    pub skipped: u64,
    pub text: String,
}

/// How many bytes of each rank's output are kept.
pub fn tail_bytes(world_size: u32) -> usize {
    ((2 << 20) / world_size.max(1) as usize).clamp(64, 16 << 10)
}

/// How often agents report their ranks' progress and output, so that the coordinator's load stays the same.
pub fn progress_interval(world_size: u32) -> Duration {
    Duration::from_secs(2) * world_size.div_ceil(1024).max(1)
}
