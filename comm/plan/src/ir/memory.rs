//! Numbers the chunks of all ranks, so that two names for the same memory get the same number.

use super::program::{BufferMode, Program};
use super::step::{Area, ChunkRef, Encoding, Operand};

pub(crate) struct MemoryLayout {
    /// By rank and area.
    starts: Vec<[usize; 3]>,
    /// By rank.
    scratch_chunks: Vec<usize>,
    halves: usize,
    pub chunks: usize,
}

impl MemoryLayout {
    pub fn new(program: &Program, buffer_mode: BufferMode) -> MemoryLayout {
        let halves = 1 + usize::from(program.one_sided.as_ref().is_some_and(|its| its.has_double_scratch));
        // Packets lie at other addresses than the plain chunks that have their indices.
        let encodings = 1 + usize::from(program.one_sided.is_some());
        let mut memory = MemoryLayout { starts: Vec::new(), scratch_chunks: Vec::new(), halves, chunks: 0 };
        for rank in 0..program.ranks() {
            let [inputs, outputs, scratch] = Area::NAMES.map(|(_, area)| program.chunks_in(rank, area));
            let within = |own, other| if own < other && other > program.cuts() { rank * program.cuts() } else { 0 };
            let offsets = match buffer_mode {
                BufferMode::InPlace => [within(inputs, outputs), within(outputs, inputs), inputs.max(outputs)],
                BufferMode::OutOfPlace => [0, inputs, inputs + outputs],
            };
            memory.starts.push(offsets.map(|offset| memory.chunks + offset));
            memory.scratch_chunks.push(scratch);
            memory.chunks += offsets[2] + scratch * halves * encodings;
        }
        memory
    }

    /// Of plain data in the first call.
    pub fn number(&self, rank: usize, place: ChunkRef) -> usize {
        self.starts[rank][place.area as usize] + place.chunk
    }

    /// `rank` is that of the step.
    pub fn number_in_call(&self, rank: usize, Operand { peer, place, encoding }: Operand, call: usize) -> usize {
        let rank = peer.unwrap_or(rank);
        let copy = match (place.area, encoding) {
            (Area::Input | Area::Output, _) => 0,
            (Area::Scratch, Encoding::Plain) => call % self.halves,
            (Area::Scratch, _) => self.halves + call % self.halves,
        };
        self.number(rank, place) + copy * self.scratch_chunks[rank]
    }
}
