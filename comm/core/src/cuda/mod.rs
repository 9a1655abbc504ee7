//! Collectives on device memory. kernels/cuda explains the protocols.

mod clock;
pub mod connect;
pub mod driver;
pub mod executor;
mod exports;
pub mod flags;
mod fusion;
mod imported;
pub mod importers;
mod imports;
mod in_kernel;
mod in_stream;
mod inbox;
pub mod layout;
pub mod memory;
mod messages;
pub mod module;
mod network;
mod node;
pub mod nvml;
pub mod order;
mod packet_plan;
mod packing;
mod parameters;
mod peer_addresses;
mod peer_memory;
mod plan_tables;
pub mod registry;
mod rooted;
mod segments;
mod self_test;
pub mod stop;
pub mod topology;
pub mod trace;
mod watcher;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::HostExecutor;
use crate::{ErrorKind, Result, abridged};

/// Gives every rank each rank's value, or else the same error. So a step that fails on one rank leaves none waiting,
/// and all can turn to another library together.
fn agree<T: Serialize + DeserializeOwned>(host: &mut HostExecutor, outcome: Result<T>) -> Result<Vec<T>> {
    let outcome = outcome.map_err(|error| (error.kind == ErrorKind::Remote, abridged(&error.message)));
    let outcomes = host.share(&outcome)?;
    let failures =
        outcomes.iter().zip(host.members()).filter_map(|(outcome, &rank)| Some((outcome.as_ref().err()?, rank)));
    // A rank that has lost a peer is seldom the cause.
    match failures.min_by_key(|((is_remote, _), rank)| (*is_remote, *rank)) {
        // The ranks of a node have agreed on it before.
        Some(((_, complaint), _)) if complaint.starts_with("on rank ") => Err(ErrorKind::System.because(complaint)),
        Some(((_, complaint), rank)) => Err(ErrorKind::System.because(format!("on rank {rank}, {complaint}"))),
        None => Ok(outcomes.into_iter().flatten().collect()),
    }
}

/// Like [`agree`], for a value that stays with its rank.
fn agree_on_success<T>(host: &mut HostExecutor, outcome: Result<T>) -> Result<T> {
    agree(host, outcome.as_ref().map(drop).map_err(Clone::clone)).and(outcome)
}
