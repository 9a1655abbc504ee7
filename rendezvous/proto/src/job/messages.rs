//! What agents and the coordinator say to each other. None of it is a command line or code.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls::{CallBatch, CallMismatch};
use super::network::{Interface, NetworkInfo, ProbeResult, Target};
use super::{AgentId, Diagnosis, FailoverState, Frame, Identity, NodeSnapshot, PriorState, RankSet, Status};
use super::{Event, GpuShortage, GpuView, HardwareFault, NumericsFinding, NumericsReading, OutputPiece};

/// The first message in each direction. Every build must be able to read it, to name a mismatch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub build: String,
    /// Tells this job from any other that an address may lead to.
    pub job: String,
    pub host: String,
    /// The caller was told to come to exactly this place, so it is not just trying whether its job is here.
    pub insists: bool,
}

impl Hello {
    /// Why the two cannot be in one job.
    pub fn conflict_with(&self, other: &Hello) -> Option<String> {
        let (here, there) = (&self.host, &other.host);
        if self.build != other.build {
            return Some(format!("{here} runs rsrun {} but {there} runs rsrun {}", self.build, other.build));
        }
        (self.job != other.job).then(|| {
            format!("{here} has {} but the job on {there} has {}\nhint: two jobs need two ports", self.job, other.job)
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRange {
    pub min: u32,
    pub max: u32,
}

impl NodeRange {
    pub fn exactly(count: u32) -> NodeRange {
        NodeRange { min: count, max: count }
    }
}

impl fmt::Display for NodeRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.min) } else { write!(f, "{}:{}", self.min, self.max) }
    }
}

/// What an agent brings to the job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinRequest {
    pub host: String,
    pub nodes: NodeRange,
    pub node_rank: Option<u32>,
    /// Otherwise it takes any place if its own is taken, as under torchrun's c10d rendezvous.
    pub insists_on_node_rank: bool,
    pub ranks: u32,
    pub role: String,
    /// Agents that name the same machine make up one node. Without a name, each is a node of its own.
    pub machine: Option<String>,
    pub network_info: NetworkInfo,
    pub gpus: Option<GpuView>,
    /// Why this agent cannot run its ranks. It joins all the same, so that the others learn of it.
    pub fault: Option<String>,
    /// What `--local-addr` said.
    pub advertised: Option<String>,
    pub identity: Identity,
    /// All from which its ranks may call the store.
    pub addresses: Vec<IpAddr>,
    /// Where it will coordinate if it has to.
    pub contact: Option<SocketAddr>,
    pub prior_state: Option<PriorState>,
}

/// A connection to the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreCaller {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    OtherHost,
    OtherUser,
    /// Its address is a node's, but that has no such socket or cannot tell.
    Unidentified,
    /// It was closed before its owner could be seen.
    Closed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Join(Box<JoinRequest>),
    /// Answers [`Order::Probe`], with a finding for each address.
    Probed {
        survey: u32,
        findings: Vec<ProbeResult>,
    },
    /// Answers [`Order::Race`], with the indices of the fastest address and its equals.
    Raced {
        survey: u32,
        winners: Vec<usize>,
    },
    /// Answers [`Order::OpenStore`], with its port.
    StoreOpen {
        survey: u32,
        port: u16,
    },
    /// Answers an [`Order::FailoverState`] that asks for it.
    FailoverStateKept {
        survey: u32,
    },
    /// The store wants to know whose connection this is.
    WhoIs(Vec<StoreCaller>),
    /// From the coordinator's own agent: it has nothing by which to know another node.
    CannotForm(String),
    /// Answers [`Order::Identify`].
    Identified(AgentId, Vec<(StoreCaller, Option<Refusal>)>),
    /// The coordinator's own agent has found a coordinator that comes before it.
    Senior(SocketAddr),
    /// A rank began to fail this long ago. Sent at once, so that the other nodes can stop.
    Failing {
        ago: Duration,
        kind: FailureKind,
    },
    /// The collective library has failed in a rank, which may never return from its call.
    Stuck,
    /// A rank has an uncaught exception, and will probably fail.
    Raised,
    /// The ranks here have ended well, and rsrun waits for these processes of theirs for at most so long.
    Awaiting(BTreeSet<String>, Duration),
    /// Comes before [`Report::Finished`].
    Killed(Killed),
    /// Answers [`Order::Start`], once the node has no process left. The likeliest cause is the first failure.
    Finished {
        failures: Vec<Failure>,
    },
    /// For how long the longest wait here has lasted. Sent when that is another wait than before.
    Waiting(Option<Duration>),
    /// For how long none of the agent's ranks has made progress, although none waits for another.
    Stalled(Option<Duration>),
    /// Where one of the agent's ranks was when it was stopped for another's failure.
    StoppedAt(u32, Frame),
    /// All of the agent's ranks have joined their process group.
    Training,
    /// Sent now and then, with only what the samples have shown.
    Progress(NodeSnapshot),
    /// With the attempt's number.
    Output(u32, Vec<OutputPiece>),
    LogDirectory(String),
    /// That rank waits there for a debugger.
    Breakpoint(u32, Frame),
    Hardware(HardwareFault),
    /// In the collective library's words: some traffic takes a slower way than it should.
    Detour(String),
    /// From that rank, under `--check-numerics`.
    Numerics(u32, NumericsReading),
    /// Those that ranks of other agents make too, each batch with its rank.
    Calls(Vec<(u32, CallBatch)>),
    /// Between two of the agent's own ranks.
    CallsDiffer(Box<CallMismatch>),
    /// Answers [`Order::CheckHealth`].
    Health {
        fault: Option<String>,
    },
    /// Answers [`Order::Look`].
    Seen((u32, u32), NodeSnapshot),
    /// The job's owner wants its [`Status`].
    Ask,
    /// What time is it? It carries the agent's own. The server answers, since the coordinator has no clock.
    Clock(u64),
    /// The agent got this signal and is stopping.
    Interrupted {
        signal: i32,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Run the command of `--health-check`.
    CheckHealth,
    /// Try each of another agent's addresses.
    Probe(Target),
    /// Measure which of them is fastest. They come with the most promising first.
    Race(Target),
    /// For the agent of rank 0, when no rank runs anywhere. The store must be empty.
    OpenStore {
        survey: u32,
        assignment: Assignment,
    },
    /// With the number of a survey, if the agent is to confirm it.
    FailoverState {
        failover_state: FailoverState,
        survey: Option<u32>,
    },
    /// That agent's store asks whether one of this node's ranks is the caller.
    Identify(AgentId, Vec<StoreCaller>),
    /// Answers [`Report::WhoIs`].
    Identified(Vec<(StoreCaller, Option<Refusal>)>),
    /// The job may be going on without these nodes, so ranks must end within [`super::FENCE_GRACE`].
    Fence,
    /// This coordinator gives way to that one.
    Move(SocketAddr),
    Start(Assignment),
    /// `trouble_began` is how long ago. A rank that was exiting before then may be the cause, and is left to finish.
    Stop {
        signal: i32,
        trouble_began: Option<Duration>,
    },
    /// Whatever grace the ranks have, they must be gone after this long.
    KillWithin(Duration),
    /// Ask the ranks now whether they are handling an exception, so that its age is known.
    Poll,
    /// Say what the ranks are doing. The numbers are those of the attempt and of the question.
    Look((u32, u32)),
    /// Answers [`Report::Ask`].
    Answer(Status),
    /// Answers [`Report::Clock`].
    Clock(ClockReading),
    /// Tell the user.
    Tell(Notice),
    /// The attempt is over, and another follows.
    Restarting(Cause),
    /// For the coordinator's own agent, to pass on to the job's history.
    Note(Box<Event>),
    /// For the coordinator's own agent, before the end.
    Finishers(Finishers),
    /// The agent's part is over. No cause means success.
    End(Option<Cause>),
}

impl Order {
    /// Whether it is given only to an agent that has reported the end of all ranks that it was told to start.
    pub fn is_between_attempts(&self) -> bool {
        use Order::*;
        matches!(self, Probe(_) | Race(_) | OpenStore { .. } | Start(_) | Restarting(_) | Move(_) | End(_))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub asked: u64,
    /// When the coordinator started, and what its clock shows now, in nanoseconds since 1970. It is never set.
    pub started: u64,
    pub time: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The first few hosts whose health check is slow.
    CheckingHealth {
        waited: Duration,
        hosts: Vec<String>,
    },
    Unhealthy {
        host: String,
        why: String,
    },
    /// The job has not formed yet.
    Absence(String),
    /// The job has room for no more nodes at present.
    Spare(String),
    LeftOut(String),
    Wait {
        waited: Duration,
        diagnosis: Diagnosis,
        in_full: bool,
    },
    WaitIsOver(Duration),
    NodeLost(String),
    CutOff(CutOff),
    Awaiting {
        host: String,
        processes: BTreeSet<String>,
        limit: Duration,
    },
    Killed(Killed),
    GpuShortage(GpuShortage),
    Hardware(HardwareFault),
    Detour(String),
    /// They have been idle for this long, and all others have finished.
    Lingering(RankSet, Duration),
    /// With a line about them.
    Stragglers(RankSet, String),
    Breakpoint {
        rank: u32,
        host: String,
        place: Frame,
    },
    /// With the host of the first rank that it names.
    Numerics(NumericsFinding, String),
    /// With the two ranks' hosts.
    CallsDiffer(Box<CallMismatch>, [String; 2]),
    /// Ranks' own errors for which the attempt's cause has no room.
    AlsoFailed(Vec<Failure>),
}

/// The agents that have seen the last attempt through, and whose output is therefore due.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finishers {
    pub attempt: u32,
    pub agents: BTreeSet<Identity>,
}

/// What rsrun has had to end, on one node or on several.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Killed {
    /// Those on which processes other than ranks were ended.
    pub hosts: Vec<String>,
    /// They were still there when their grace was over.
    pub ranks: RankSet,
    /// The names of other processes that were.
    pub working: BTreeSet<String>,
    /// That grace.
    pub after: Duration,
    /// One of those processes had been writing, or had a connection, although the ranks had ended well.
    pub cuts_work_short: bool,
    /// The names of processes that were ended at once, because they had nothing to do.
    pub idle: BTreeSet<String>,
}

impl Killed {
    pub fn merge(all: Vec<Killed>) -> Killed {
        let mut merged = Killed { ranks: all.iter().flat_map(|its| its.ranks.iter()).collect(), ..Killed::default() };
        for killed in all {
            merged.hosts.extend(killed.hosts);
            merged.working.extend(killed.working);
            merged.idle.extend(killed.idle);
            merged.after = merged.after.max(killed.after);
            merged.cuts_work_short |= killed.cuts_work_short;
        }
        merged
    }
}

/// At least as many nodes have fallen silent as `host` still hears, itself included. So the fault may be its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutOff {
    pub host: String,
    pub first_silent: String,
    pub silent: u32,
}

/// One agent's place in one attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// Counts from 0, for the whole job.
    pub attempt: u32,
    /// Attempts that followed a failure. Growing the job uses none.
    pub restarts: u32,
    pub node_rank: u32,
    pub first_rank: u32,
    /// All ranks on this node, which may belong to several agents.
    pub node_ranks: Vec<u32>,
    /// How many of them belong to earlier agents, and see the same GPUs as this one.
    pub earlier_gpu_sharers: u32,
    pub role_first_rank: u32,
    pub role_size: u32,
    /// Ranks on each node in order, as runs of (ranks, nodes).
    pub layout: Vec<(u32, u32)>,
    /// The nodes' names in order. Only the agent of rank 0 is told.
    pub hosts: Vec<String>,
    /// Random, and equal on all agents.
    pub token: u64,
    pub store_host: String,
    pub store_port: u16,
    /// The store is also wherever this agent found the coordinator.
    pub store_is_at_coordinator: bool,
    /// Where other nodes reach this one. `None` if there are no others.
    pub network: Option<Interface>,
    /// On other networks that join all nodes and are as fast.
    pub equal_interfaces: Vec<String>,
}

impl Assignment {
    /// That of this agent's first rank.
    pub fn first_local_rank(&self) -> u32 {
        self.node_ranks.iter().take_while(|&&rank| rank < self.first_rank).count() as u32
    }

    pub fn world_size(&self) -> u32 {
        self.layout.iter().map(|(ranks, nodes)| ranks * nodes).sum()
    }

    pub fn node_count(&self) -> u32 {
        self.layout.iter().map(|(_, nodes)| nodes).sum()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// What a shell would put into `$?`.
    pub fn shell_code(&self) -> i32 {
        match self {
            Exit::Code(code) => *code,
            Exit::Signal(signal) => 128 + signal,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FailureKind {
    /// Its own exception, exit code or death.
    Own,
    /// Its program cannot be run.
    CannotStart,
    /// A collective library has seen ranks make different calls.
    Mismatch,
    /// It was stopped, or lost a peer, while it handled an exception of its own. It might have survived that.
    Unfinished,
    /// A peer has gone or is late.
    LostPeer,
    /// It raised an exception of its own while it handled the loss of a peer.
    AfterLostPeer,
}

impl FailureKind {
    pub fn blames_peer(self) -> bool {
        matches!(self, FailureKind::LostPeer | FailureKind::AfterLostPeer)
    }
}

/// A rank that ended badly.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub rank: u32,
    pub host: String,
    /// All that failed in the same way.
    pub ranks: RankSet,
    pub exit: Exit,
    pub ran_for: Duration,
    /// How long before the report it began to end. An age, because nodes' clocks differ.
    pub ago: Duration,
    pub kind: FailureKind,
    /// What the collective library has told the agent.
    pub library_message: Option<String>,
    /// It failed only after it had been told to stop, so it is not the cause.
    pub was_stopped: bool,
    /// The kernel has counted a kill for lack of memory at that time.
    pub out_of_memory: bool,
    /// The line that names its uncaught exception.
    pub exception: Option<String>,
    pub last_words: Vec<String>,
    /// The innermost frame of the user's own code.
    pub place: Option<Frame>,
    /// That of another rank, where their calls differ.
    pub peer_place: Option<(u32, Frame)>,
    /// What its agent has found that may explain it, as whole sentences or hints.
    pub circumstances: Vec<String>,
    /// The traceback that was kept from the console, if the last words are not all of it.
    pub withheld: Option<String>,
    /// The JSON that `@record` wrote.
    pub error_file: Option<String>,
    pub log_directory: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Absence {
    pub waited: Duration,
    pub present: Vec<String>,
    pub needed: u32,
    /// Empty unless every agent present has named its place.
    pub missing_node_ranks: Vec<u32>,
    /// Empty unless the launcher has listed the nodes.
    pub missing_hosts: Vec<String>,
    /// How many of how many earlier members are here, if that is too few to rule out a partition.
    pub minority: Option<(u32, u32)>,
}

/// Why an attempt or a job ended other than well.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// This host and so many others have failed their health check, and too few are left.
    Unhealthy {
        host: String,
        why: String,
        others: u32,
    },
    RankFailed {
        failure: Box<Failure>,
        /// Failures of other kinds that are not those of victims.
        others: Vec<Failure>,
        /// Whom the rank was waiting for, if it failed for want of a peer.
        wait: Option<Diagnosis>,
        world_size: u32,
    },
    /// A wait has outlasted `--hang-timeout`.
    Hung {
        waited: Duration,
        diagnosis: Diagnosis,
    },
    NodeLost {
        host: String,
    },
    CutOff(CutOff),
    /// The ranks have ended well, but a process of theirs was killed at its work.
    WorkCutShort,
    NodeJoined {
        host: String,
    },
    Interrupted {
        host: String,
        signal: i32,
    },
    NeverFormed(String),
    /// Too few nodes have come together again here. Others may have, elsewhere.
    Stranded(String),
    /// The job cannot start as it is set up. The text names the nodes and settings that are at odds.
    Conflict(String),
}

impl Cause {
    pub fn uses_a_restart(&self) -> bool {
        !matches!(self, Cause::NodeJoined { .. })
    }
}
