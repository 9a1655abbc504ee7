//! What a head and its agents say to each other.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use rsrun_proto::job::{Event, Identity, NodeRange};
use serde::{Deserialize, Serialize};

use crate::agent::join::CoordinatorAddress;
use crate::config::Options;
use crate::config::values::RankCount;
use crate::output::{Destinations, RankStream, StandardStream};
use crate::report::verdict::Ending;

/// Makes rsrun an agent that awaits a [`JobSpec`]. It is followed by the signals to handle.
pub const AGENT_ARGUMENT: &str = "--agent-of-head";

/// An ssh server leaves a command running when its connection drops in silence, and `srun` waits for a dead node. So
/// both sides speak this often. They count beats, not seconds, so that their own suspension is no silence.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// How long the connection between the head and an agent may be silent. TCP's pauses double, so after an outage it may
/// stay silent for as long again.
pub fn link_limit(options: &Options) -> Duration {
    (2 * options.rdzv_conf.silence_limit).max(Duration::from_secs(20))
}

/// The first thing that an agent reads. Every build must be able to.
#[derive(Serialize, Deserialize)]
pub struct HeadHello {
    pub build: String,
    /// Under `srun` several agents read the same, and count on from this as Slurm numbers them.
    pub first_node: u32,
    pub through_ssh: bool,
}

/// The second.
#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    pub arguments: Vec<OsString>,
    pub job: String,
    pub secret: String,
    pub origin: String,
    pub nodes: NodeRange,
    pub has_spares: bool,
    /// The names of all, if the first node reads this.
    pub hosts: Vec<String>,
    /// For the nodes that read this.
    pub ranks: BTreeMap<u32, RankCount>,
    pub destinations: Destinations,
    /// The working directory and the variables, as far as the way of starting agents does not carry them.
    pub directory: Option<OsString>,
    pub vars: Vec<(OsString, OsString)>,
    /// How many GPUs a scheduler has shown the head, if the agent is started in a way that may not tell it its own.
    pub gpus_of_head: Option<u32>,
    /// The name by which the head has reached this node, unless that was through `srun`.
    pub listed_as: Option<String>,
    /// The one beside the head's binary. The agent's may be a copy that stands elsewhere.
    pub interpreter: Option<OsString>,
}

/// From the head to all agents, one JSON value on each line.
#[derive(Serialize, Deserialize)]
pub enum FromHead {
    Coordinator(CoordinatorAddress),
    /// Base64. The next part follows when every agent has taken this one.
    Stdin(String),
    StdinEnd,
    Signal(i32),
    /// Nobody reads this stream of the head's any more.
    ReaderLeft(StandardStream),
    /// Whether the reader of this stream has fallen behind. The head goes on reading, to hear the other messages.
    Full(StandardStream, bool),
    Alive,
    /// All that these nodes have sent has arrived, so they may exit.
    Received(Vec<u32>),
}

/// From an agent to the head.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHead {
    /// The first message, and the heartbeat.
    Present,
    Joined(Identity),
    /// All that the ranks of this attempt have written has been sent before.
    OutputEnded(u32),
    Listening(CoordinatorAddress),
    /// Base64.
    Output(RankStream, String),
    Closed(RankStream),
    Message(String),
    /// For the job's history.
    Event(Box<Event>),
    StdinTaken,
    /// `gave_up` means that the agent failed by itself, and the job may never have heard of it.
    Ended {
        ending: Ending,
        gave_up: bool,
    },
}
