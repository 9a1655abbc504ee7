//! The verifier. [`crate::ir::Program::verify`] proves a program, and only its [`Proof`] can make plans, so nothing
//! unproved runs.
//!
//! After the `rules` that need no run, the program is taken at each of a few `sizes`. There, `unroll` spells out its
//! pipelines and slices, `order` runs it once into `events`, `races` shows that every other interleaving does the same,
//! and `dataflow` shows that this is the collective.

mod dataflow;
mod events;
mod lowering;
mod order;
mod proof;
mod races;
mod rules;
mod sizes;
mod unroll;

pub(crate) use events::{Edge, Effect, StepEvents};
pub use lowering::partial_chunks;
pub use proof::Proof;
