//! Processes, signals and limits.

pub mod guard;
pub mod limits;
pub mod signals;
pub mod tree;
pub mod user_signals;
