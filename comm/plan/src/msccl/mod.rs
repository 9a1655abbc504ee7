//! Algorithms in MSCCL's form: each rank runs blocks side by side, and each block runs its steps in order.
//!
//! [`Program::parse`] reads one, and [`Program::verify`] proves it. Only the [`Proof`] can make plans, so nothing
//! unproved runs. [`Program::built_in`] goes the other way.

mod built_in;
mod dataflow;
mod drawing;
mod export;
mod import;
mod lowering;
mod order;
mod program;
mod proof;
mod races;
mod rules;
#[cfg(test)]
mod tests;

pub use built_in::algorithms;
pub use lowering::partial_chunks;
pub use program::{Flaw, Program, collective_name, collective_named};
pub use proof::Proof;
