//! What the library prints. It goes to stderr, which may be closed, in one piece.

use std::io::Write;

pub fn warn(text: &str) {
    let _ = std::io::stderr().write_all(format!("rsrun: {text}\n").as_bytes());
}

/// For those who have asked NCCL for details.
pub fn info(text: impl FnOnce() -> String) {
    if std::env::var("NCCL_DEBUG").is_ok_and(|level| ["INFO", "TRACE"].contains(&level.to_uppercase().as_str())) {
        warn(&text());
    }
}
