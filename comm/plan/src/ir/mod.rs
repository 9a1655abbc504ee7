//! The one form that files and built-in algorithms take for the verifier: each rank runs blocks side by side, and each
//! block runs its steps in order.

mod memory;
mod names;
mod program;
mod step;
mod two_sided;

pub(crate) use memory::MemoryLayout;
#[cfg(test)]
pub(crate) use names::collectives;
pub use names::{collective_name, collective_named};
pub(crate) use program::{Block, BufferMode, MAX_RANKS, OneSided, RankProgram, StepId, printable_name};
pub use program::{Flaw, Program};
pub(crate) use step::{
    Action, Area, Barrier, BlockShare, ChunkRef, Counter, CounterKind, CounterUse, Encoding, Operand, Pipeline, Step,
    Transfer,
};
pub(crate) use two_sided::{StepKind, TwoSidedStep};
