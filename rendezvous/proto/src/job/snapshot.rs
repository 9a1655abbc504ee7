//! What agents see of their ranks. Hang reports, verdicts and `rsrun status` are all made from it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Exit, HardwareFault, RankSet};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Forming(String),
    Running(Snapshot),
}

/// A running attempt at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub attempt: u32,
    pub running_for: Duration,
    pub store: String,
    /// In the order of their ranks. `None` for an agent that did not answer in time.
    pub agents: Vec<(AgentInfo, Option<NodeSnapshot>)>,
}

/// An agent's share of the job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentInfo {
    pub host: String,
    pub first_rank: u32,
    pub ranks: u32,
    /// Equal for agents that share their interfaces.
    pub network_stack: String,
    pub addresses: Vec<(String, IpAddr)>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSnapshot {
    pub ranks: Vec<RankSnapshot>,
    /// The distinct Python stacks, each with the outermost frame first.
    pub stacks: Vec<Vec<Frame>>,
    /// Empty unless this agent holds the job's store.
    pub store: StoreSnapshot,
    /// No rank here waits for another, and none gets on.
    pub is_stalled: bool,
    /// Those of the last minute.
    pub hardware: Vec<HardwareFault>,
    pub memory_growth: Option<MemoryGrowth>,
    /// What the scheduler calls the node.
    pub node_name: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSnapshot {
    pub pid: Option<u32>,
    pub condition: Condition,
    pub stage: Stage,
    /// Its call that needs other ranks, and for how long nothing has moved.
    pub wait: Option<(SeenCall, Duration)>,
    /// How many the default group has begun.
    pub collectives: Option<u64>,
    /// An index into the agent's stacks.
    pub stack: Option<usize>,
    /// Likewise, for the native code in which the main thread has stayed. Those frames have no lines.
    pub native_stack: Option<usize>,
    /// Its processes that are in a `torch.distributed` world other than the job's.
    pub members: Vec<GroupMember>,
    pub usage: Option<RankUsage>,
    /// The GPU on which it has the most memory.
    pub gpu: Option<GpuUse>,
    /// Its other Python threads and processes.
    pub workers: Vec<Worker>,
    /// The kernel does not let its agent read the process.
    pub is_unreadable: bool,
    /// How many process groups it has made, with the default one.
    pub groups: Option<u32>,
    /// An exception of its own that it is still handling, and the index of its stack.
    pub handling: Option<(String, Option<usize>)>,
    /// The exception that ends it.
    pub raised: Option<String>,
    /// That exception only says that a peer has gone or is late.
    pub blames_peer: bool,
    /// Which library serves its NCCL calls, if it has made any.
    pub library: Option<String>,
    pub sockets: Sockets,
    /// Over a short window and a long one.
    pub paces: Vec<Pace>,
    /// How many milliseconds it has waited in collectives since its start.
    pub waited: u64,
}

/// Of its main process, over the last seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankUsage {
    pub resident_bytes: u64,
    /// Of one core.
    pub cpu_percent: Option<u32>,
    pub collectives_per_minute: Option<u32>,
}

/// The job's memory on a node has grown steadily.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryGrowth {
    pub bytes_per_minute: u64,
    /// Until it reaches its limit at that rate.
    pub time_left: Duration,
    /// The index of the rank that accounts for most of it, if one does.
    pub rank_index: Option<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Stragglers {
    pub ranks: Vec<u32>,
    pub line: String,
    /// The last stretch of time, in which they were behind.
    pub window: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMember {
    pub rank: u32,
    pub size: u32,
    pub seen: RankSnapshot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUse {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// Of the whole GPU.
    pub busy_percent: Option<u32>,
    /// Of this rank.
    pub bytes: Option<u64>,
}

/// A thread other than a rank's main one, or a process that the rank has started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub kind: WorkerKind,
    /// An index into the agent's stacks.
    pub stack: usize,
    /// The call of `torch.distributed` that it is in.
    pub call: Option<SeenCall>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkerKind {
    /// With its name.
    Thread(String),
    Process(u32),
}

/// How much a rank has lately waited in collectives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub halves: [WaitSummary; 2],
    /// How often it was looked at, if that is all that is known.
    pub glimpses: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub struct WaitSummary {
    pub milliseconds: u32,
    /// How many of them it waited, in how many waits.
    pub waited: u32,
    pub waits: u32,
}

// With their names, the four of each rank would double the size of a snapshot.
impl From<[u32; 3]> for WaitSummary {
    fn from([milliseconds, waited, waits]: [u32; 3]) -> WaitSummary {
        WaitSummary { milliseconds, waited, waits }
    }
}

impl From<WaitSummary> for [u32; 3] {
    fn from(stretch: WaitSummary) -> [u32; 3] {
        [stretch.milliseconds, stretch.waited, stretch.waits]
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Asleep,
    Busy,
    /// By a signal or a debugger.
    Stopped,
    Uninterruptible,
    /// Its interpreter is ending.
    Exiting,
    Exited(Exit),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    /// The start-up hook has not spoken, as in a program that is not Python.
    #[default]
    Unknown,
    Started,
    Importing,
    Imported,
    Joined,
    /// It has destroyed its process group.
    Left,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenCall {
    pub name: String,
    /// PyTorch's name for the group, unless it is the default one.
    pub group: Option<String>,
    /// The ranks that it needs, unless that is all of them.
    pub members: Option<RankSet>,
    /// A send or a receive, whose `members` holds just the peer.
    pub is_pairwise: bool,
    /// Where `init_process_group` looks for the store.
    pub store: Option<String>,
    /// The size and type of a tensor that must be alike on all ranks.
    pub argument: Option<String>,
}

impl SeenCall {
    pub const NEW_GROUP: &str = "new_group";
    pub const INIT: &str = "init_process_group";
    /// One of the program's own, which waits on a channel.
    pub const KERNEL: &str = "a kernel";
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// A few of a rank's TCP sockets of each kind.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    /// Our ends of the connections to the store's port.
    pub to_store: Vec<SocketAddr>,
    pub listening: Vec<SocketAddr>,
    /// The far ends to which the kernel has had to send again and again, whether to connect or later.
    pub unanswered: Vec<SocketAddr>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreSnapshot {
    /// Each client, and how long it has waited for a key of a process group.
    pub clients: Vec<(SocketAddr, Option<Duration>)>,
    /// Where gloo has told the other ranks of the default group to find each rank.
    pub published: Vec<(u32, SocketAddr)>,
}

/// Why ranks wait, in words whose length does not grow with the job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// Who waits for whom.
    pub line: String,
    /// The same with the culprit first, if there is one.
    pub blame: Option<String>,
    pub details: Vec<String>,
    /// The host of the ranks that are to blame, if there is just one.
    pub culprit_host: Option<String>,
    /// Equal for waits that have the same reason, such as rank 0 writing each epoch's checkpoint.
    pub reason: String,
    /// It does not look like work that will end.
    pub is_suspicious: bool,
}
