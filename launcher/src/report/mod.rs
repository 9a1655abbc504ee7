//! Puts events and snapshots into words. Nothing here does any I/O.

pub mod diagnosis;
pub mod verdict;

/// As in "1 rank" and "2 ranks".
pub fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
