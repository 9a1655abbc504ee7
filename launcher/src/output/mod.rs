//! The way from a rank's streams to the user's terminal and the log files.

mod causes;
pub mod fault_dump;
pub mod last_words;
mod lines;
pub mod log_file;
pub mod logs;
pub mod pump;
pub mod queue;
pub mod recent;
pub mod screen;
pub mod secrets;
mod traceback;

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StandardStream {
    Stdout,
    Stderr,
}

impl StandardStream {
    pub const BOTH: [StandardStream; 2] = [StandardStream::Stdout, StandardStream::Stderr];

    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

/// One stream of one rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankStream {
    pub rank: u32,
    pub stream: StandardStream,
}

/// What the user's stdout and stderr are connected to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destinations {
    /// For each stream that is a terminal, its rows and columns.
    pub terminals: [Option<(u16, u16)>; 2],
    /// Both streams go to the same place.
    pub merged: bool,
}

/// Whoever sees an agent's output: the user, or the rsrun that started the agent. Only `await_room` waits.
pub trait OutputSink: Send + Sync {
    fn destinations(&self) -> Destinations;
    /// An error means that nobody reads this stream any more.
    fn output(&self, source: RankStream, bytes: &[u8]) -> std::io::Result<()>;
    /// Returns whether the reader keeps up. Whoever has much to write should wait for that.
    fn await_room(&self, stream: StandardStream, limit: Duration) -> bool;
    fn close(&self, source: RankStream);
    /// A message of rsrun's own, without the final line end.
    fn say(&self, message: &str);
}
