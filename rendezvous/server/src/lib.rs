//! Drives the state machines of `rsrun-proto` with sockets and timers.
//!
//! One port serves both the store and the coordinator, because a job is often allowed only the one that its
//! user named. The first byte of a connection says which is wanted.
#![deny(unsafe_code)]

mod control;
mod coordinator;
mod gate;
mod handshake;
mod listener;
pub mod probe;
pub mod running_time;
mod server;
mod store;

pub use control::{ControlConnection, CoordinatorLink, silence_limit};
pub use coordinator::coordinate;
pub use gate::{Admission, Gate};
pub use handshake::{Greeted, HandshakePeer, Secret, SharedTrust, Translation, greet, is_signature, signature};
pub use listener::Listener;
pub use server::Server;
pub use store::SharedStore;
