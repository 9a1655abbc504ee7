//! MSCCL's XML, whose programs are two-sided.

mod export;
mod import;
#[cfg(test)]
mod tests;

pub use import::{parse, ranks_in};
