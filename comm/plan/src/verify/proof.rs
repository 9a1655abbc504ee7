//! Takes a program through the verifier's stages.

use super::dataflow::Dataflow;
use super::events::StepEvents;
use super::sizes::{self, Size};
use super::unroll::{too_many_pieces, unroll};
use super::{order, races, rules};
use crate::Collective;
use crate::ir::{Flaw, MemoryLayout, Program};

/// That a program computes its collective, however its blocks are interleaved.
pub struct Proof<'a> {
    pub(crate) program: &'a Program,
    pub(super) dataflow: Dataflow,
    tolerated_races: Vec<Flaw>,
}

impl Proof<'_> {
    /// Whether the ranks of an all-reduce add in different orders, so that their floats may differ in the last bits.
    pub fn ranks_round_differently(&self) -> bool {
        self.program.collective == Collective::AllReduce && !self.dataflow.has_equal_outputs()
    }

    /// What could go wrong if the program ran as it is written. None of it applies to [`Proof::plans`].
    pub fn warnings(&self) -> Vec<String> {
        let program = self.program;
        let mut warnings: Vec<String> = self.tolerated_races.iter().map(Flaw::to_string).collect();
        if let Some(size @ Size { scratch_chunk_bytes: Some(room), .. }) = sizes::wrapping(program)
            && let Err(flaw) = program.verify_at(size)
        {
            let bytes = room * program.chunks as u64;
            warnings.push(format!("above {bytes} bytes, its pipelines wrap around in scratch memory: {flaw}"));
        }
        warnings.extend(program.one_sided.iter().flat_map(|its| its.warnings.clone()));
        warnings
    }
}

impl Program {
    /// One interleaving is run on symbols. If no two steps race, all others give the same.
    pub fn verify(&self) -> Result<Proof<'_>, Flaw> {
        rules::check(self)?;
        let sizes = sizes::samples(self);
        let mut proof = self.verify_at(sizes[0])?;
        for &size in &sizes[1..] {
            let bytes = size.call_bytes(self);
            let at_size = |flaw: Flaw| Flaw { text: format!("{} (in a call of {bytes} bytes)", flaw.text), ..flaw };
            let races = self.verify_at(size).map_err(at_size)?.tolerated_races;
            if races.len() > proof.tolerated_races.len() {
                proof.tolerated_races = races;
            }
        }
        Ok(proof)
    }

    fn verify_at(&self, size: Size) -> Result<Proof<'_>, Flaw> {
        let unrolled = unroll(self, size)?;
        let pieces = &unrolled.pieces;
        let memories: Vec<MemoryLayout> = self.buffer_modes.iter().map(|&mode| MemoryLayout::new(self, mode)).collect();
        if memories.iter().any(|memory| memory.chunks.saturating_mul(pieces.in_chunk()) > rules::MAX_CHUNKS) {
            return Err(too_many_pieces());
        }
        let (events, ending) = order::run(self, &unrolled);
        ending?;
        let mut proof = None;
        for (buffer_mode, memory) in self.buffer_modes.iter().zip(&memories) {
            let in_mode = |flaw: Flaw| match self.buffer_modes.len() {
                1 => flaw,
                _ => Flaw { text: format!("{} (when run {buffer_mode})", flaw.text), ..flaw },
            };
            let tolerated_races = races::check(self, &events, memory, pieces).map_err(in_mode)?;
            let dataflow = Dataflow::trace(self, &events, memory, pieces).map_err(in_mode)?;
            proof = Some(Proof { program: self, dataflow, tolerated_races });
        }
        proof.ok_or_else(|| "neither inplace nor outofplace is 1, so it fits no call".to_string().into())
    }

    /// Shows `look` as much of the smallest call as can run.
    pub(crate) fn with_events<T>(&self, look: impl FnOnce(&StepEvents) -> T) -> T {
        match rules::check(self).and_then(|()| unroll(self, Size::smallest(self))) {
            Ok(unrolled) => look(&order::run(self, &unrolled).0),
            Err(_) => look(&StepEvents::default()),
        }
    }
}
