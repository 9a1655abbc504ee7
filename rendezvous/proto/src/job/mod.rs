//! Membership: which nodes run which ranks, when they restart, and how the job ends.

mod attempt;
pub mod calls;
mod coordinator;
mod events;
mod failover_state;
mod failures;
mod gpus;
mod hardware;
mod lingering;
mod messages;
pub mod network;
mod numerics;
mod progress;
mod quorum;
mod rank_set;
mod roster;
mod search;
#[cfg(test)]
mod simulation;
mod snapshot;
#[cfg(test)]
mod tests;
mod watch;

pub use coordinator::{Coordinator, HOST, Rules};
pub use events::*;
pub use failover_state::*;
pub use failures::Failures;
pub use gpus::{GpuShortage, GpuView};
pub use hardware::{HardwareFault, Severity};
pub use messages::*;
pub use numerics::{NotFiniteSource, NumericsFinding, NumericsReading};
pub use rank_set::RankSet;
pub use search::Search;
pub use snapshot::*;
pub use watch::HangLimits;

/// Names one agent's connection to the coordinator.
pub type AgentId = u64;
