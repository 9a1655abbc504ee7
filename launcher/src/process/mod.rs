//! Processes, signals and limits.

pub mod guard;
pub mod idle;
pub mod limits;
pub mod sentinel;
pub mod signals;
pub mod tree;
pub mod user_signals;
