//! The verifier.

use super::dataflow::Dataflow;
use super::program::{Flaw, Memory, Program};
use super::{order, races, rules};
use crate::Collective;

/// That a program computes its collective, however its blocks are interleaved.
pub struct Proof<'a> {
    pub(super) program: &'a Program,
    pub(super) dataflow: Dataflow,
}

impl Proof<'_> {
    /// Whether the ranks of an all-reduce add in different orders, so that their floats may differ in the last bits.
    pub fn ranks_round_differently(&self) -> bool {
        self.program.collective == Collective::AllReduce && !self.dataflow.has_equal_outputs()
    }
}

impl Program {
    /// One interleaving is run on symbols. If no two steps race, all others give the same.
    pub fn verify(&self) -> Result<Proof<'_>, Flaw> {
        rules::check(self)?;
        let (events, ending) = order::run(self);
        ending?;
        let mut proof = None;
        for &buffer_mode in &self.buffer_modes {
            let memory = Memory::new(self, buffer_mode);
            let verified = races::check(&events, &memory).and_then(|()| Dataflow::trace(self, &events, &memory));
            let dataflow = verified.map_err(|flaw| match self.buffer_modes.len() {
                1 => flaw,
                _ => Flaw { text: format!("{} (when run {buffer_mode})", flaw.text), ..flaw },
            })?;
            proof = Some(Proof { program: self, dataflow });
        }
        proof.ok_or_else(|| "neither inplace nor outofplace is 1, so it fits no call".to_string().into())
    }
}
