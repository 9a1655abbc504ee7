//! Puts events and snapshots into words. Nothing here does any I/O.

pub mod diagnosis;
pub mod verdict;
