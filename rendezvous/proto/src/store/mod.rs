//! The server side of PyTorch's TCPStore, for clients from torch 2.1 on.

mod group_keys;
mod replies;
mod state;
#[cfg(test)]
mod tests;
mod waits;
mod wire;

use std::sync::Arc;

pub use replies::Replies;
pub use state::Store;
pub use wire::{Decoder, Request};

/// Names one connection for as long as it is open. It indexes tables, so it must be small, like a descriptor.
pub type ClientId = usize;
type Key = Arc<[u8]>;
/// Shared, so that a reply which waits for a slow reader holds no copy.
type Value = Arc<Vec<u8>>;

/// Why a connection is closed. The protocol has no error reply.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("unknown operation {0}")]
    UnknownOperation(u8),
    #[error("{what} of {size} is over the limit of {limit}")]
    TooLarge { what: &'static str, size: u64, limit: usize },
    #[error("the value to add to is not a 64-bit integer")]
    NotANumber,
    #[error("the client speaks TLS")]
    Tls,
}

impl Violation {
    /// What to send before closing: a TLS client understands a "protocol version" alert.
    pub fn farewell(&self) -> &'static [u8] {
        match self {
            Violation::Tls => &[0x15, 3, 3, 0, 2, 2, 0x46],
            _ => &[],
        }
    }
}
