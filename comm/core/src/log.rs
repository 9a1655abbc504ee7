//! What the library prints. It goes to stderr, which may be closed, in one piece.

use std::io::Write;
use std::sync::Once;

pub fn warn(text: &str) {
    let _ = std::io::stderr().write_all(format!("rsrun: {text}\n").as_bytes());
}

/// Once for the whole job, where the process knows its place in one.
pub fn warn_once(once: &Once, rank: usize, text: &str) {
    if std::env::var("RANK").map_or(rank == 0, |in_job| in_job == "0") {
        once.call_once(|| warn(text));
    }
}

/// For those who have asked NCCL for details.
pub fn info(text: impl FnOnce() -> String) {
    if crate::nccl_settings::get("NCCL_DEBUG")
        .is_some_and(|level| ["INFO", "TRACE"].contains(&level.to_uppercase().as_str()))
    {
        warn(&text());
    }
}
