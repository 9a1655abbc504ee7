//! Membership: which nodes run which ranks, when they restart, and how the job ends.

mod attempt;
mod charter;
mod coordinator;
mod electorate;
mod failures;
mod messages;
pub mod network;
mod rank_set;
mod roster;
mod search;
mod sight;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod watch;

pub use charter::*;
pub use coordinator::{Coordinator, HOST, Rules};
pub use failures::Failures;
pub use messages::*;
pub use rank_set::RankSet;
pub use search::Search;
pub use sight::*;
pub use watch::Patience;

/// Names one agent's connection to the coordinator.
pub type AgentId = u64;
