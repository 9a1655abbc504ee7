//! Drives the state machines of `rsrun-proto` with sockets and timers.
//!
//! One port serves both the store and the coordinator, because a job is often allowed only the one that its
//! user named. The first byte of a connection says which is wanted.
#![forbid(unsafe_code)]

mod control;
mod coordinator;
mod listener;
pub mod probe;
mod store;

pub use control::{Greeted, Link, greet};
pub use coordinator::coordinate;
pub use listener::{Listener, Server};
pub use store::SharedStore;
