//! The library's own threads.

use crate::Result;
use crate::transport::spawn_quiet;

/// Starts a thread that nobody joins, and that never takes a signal which is meant for the program.
pub fn in_background(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    Ok(spawn_quiet(name, work).map(drop)?)
}
