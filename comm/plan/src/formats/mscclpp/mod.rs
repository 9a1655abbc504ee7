//! MSCCL++'s execution plans in JSON, whose programs are one-sided.

mod document;
mod export;
mod import;
mod operations;
mod scope;
#[cfg(test)]
mod tests;

pub use export::export;
pub use import::{parse, ranks_in};
