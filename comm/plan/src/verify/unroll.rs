//! Spells out what each block does in a call of one size.
//!
//! Operands start at the start of a chunk, so a byte keeps its offset within its chunk wherever it goes. All chunks are
//! therefore cut into the same *pieces*, at each offset where a slice or a window starts or ends, and the verifier
//! follows pieces in place of bytes. A *cell* is one piece of one chunk of memory.

use std::collections::BTreeSet;
use std::ops::Range;

use super::rules::MAX_CHUNKS;
use super::sizes::Size;
use crate::ir::{Action, Area, Block, BlockShare, Flaw, MemoryLayout, Operand, Pipeline, Program, Transfer};

/// For all ranks together, in one call of a one-sided program.
const MAX_TASKS: u64 = 1 << 20;

/// One action in one round. A step without actions has a task too.
pub struct RoundAction<'a> {
    pub step: usize,
    pub action: Option<&'a Action>,
    pub is_first_round: bool,
    /// What a transfer works on, counted from the start of each operand.
    pub pieces: Range<usize>,
}

pub struct Unrolled<'a> {
    /// By rank and block.
    pub tasks: Vec<Vec<Vec<RoundAction<'a>>>>,
    pub pieces: Pieces,
    pub calls: usize,
}

pub struct Pieces {
    chunk_bytes: u64,
    starts: Vec<u64>,
    in_scratch_chunk: usize,
}

impl Pieces {
    pub fn in_chunk(&self) -> usize {
        self.starts.len()
    }

    /// The chunk that has an operand's n-th piece, and which piece of that chunk it is.
    pub fn locate(&self, operand: Operand, n: usize) -> (Operand, usize) {
        // Most programs have whole chunks, and the divisions would slow their check down.
        if self.in_chunk() == 1 {
            return (operand.after(n), 0);
        }
        let piece = n % self.in_chunk();
        let is_scratch = operand.place.area == Area::Scratch;
        (operand.after(n / self.in_chunk()), if is_scratch { piece % self.in_scratch_chunk } else { piece })
    }

    /// Of an operand's n-th piece.
    pub fn cell(&self, memory: &MemoryLayout, rank: usize, call: usize, operand: Operand, n: usize) -> usize {
        let (chunk, piece) = self.locate(operand, n);
        memory.number_in_call(rank, chunk, call) * self.in_chunk() + piece
    }

    fn before(&self, offset: u64) -> usize {
        let whole_chunks = (offset / self.chunk_bytes) as usize;
        whole_chunks * self.in_chunk() + self.starts.partition_point(|&start| start < offset % self.chunk_bytes)
    }
}

/// The program must keep [`super::rules`].
pub fn unroll(program: &Program, size: Size) -> Result<Unrolled<'_>, Flaw> {
    // Messages leave nothing behind. With double scratch memory, the third call is the first to use any again.
    let calls = if program.one_sided.is_some() { 3 } else { 1 };
    let unroller = Unroller { size, alignment: Size::smallest(program).chunk_bytes };
    let blocks = || program.ranks.iter().flat_map(|rank| &rank.blocks);
    let mut budget = Budget { tasks: u64::MAX, pieces: MAX_CHUNKS };
    if program.one_sided.is_some() {
        budget = Budget { tasks: MAX_TASKS, pieces: MAX_CHUNKS / calls };
    }
    let pieces = unroller.pieces(blocks(), &budget)?;
    let mut tasks = Vec::new();
    for rank in &program.ranks {
        let of_block = |block| unroller.tasks(block, &pieces, program.one_sided.is_some(), &mut budget);
        tasks.push(rank.blocks.iter().map(of_block).collect::<Result<_, _>>()?);
    }
    Ok(Unrolled { tasks, pieces, calls })
}

/// What is left of the limits.
struct Budget {
    tasks: u64,
    pieces: usize,
}

fn too_many_tasks() -> Flaw {
    format!("too large: with its pipelines unrolled, a call has more than the limit of {MAX_TASKS} operations").into()
}

pub fn too_many_pieces() -> Flaw {
    format!("too large: the ranks hold or handle more than the limit of {MAX_CHUNKS} chunks or pieces of chunks").into()
}

struct Unroller {
    size: Size,
    alignment: u64,
}

impl Unroller {
    fn rounds(&self, pipeline: Option<Pipeline>) -> u64 {
        pipeline.map_or(1, |its| its.chunks.saturating_mul(self.size.chunk_bytes).div_ceil(its.window_bytes))
    }

    /// Counted from the start of each operand.
    fn bytes(&self, transfer: &Transfer, pipeline: Option<Pipeline>, round: u64) -> Range<u64> {
        let units = transfer.count as u64 * self.size.chunk_bytes / self.alignment;
        let BlockShare { index, of } = transfer.slice;
        let edge = |index: u64| (index * (units / u64::from(of)) + index.min(units % u64::from(of))) * self.alignment;
        let (start, end) = (edge(index.into()), edge(u64::from(index) + 1));
        match pipeline.filter(|_| transfer.keeps_to_window) {
            Some(Pipeline { window_bytes, .. }) => {
                end.min(start + round * window_bytes)..end.min(start + (round + 1) * window_bytes)
            }
            None => start..end,
        }
    }

    fn pieces<'a>(&self, blocks: impl Iterator<Item = &'a Block>, budget: &Budget) -> Result<Pieces, Flaw> {
        let Size { chunk_bytes, scratch_chunk_bytes } = self.size;
        let period = scratch_chunk_bytes.unwrap_or(chunk_bytes);
        let mut cuts = BTreeSet::from([0, chunk_bytes % period]);
        let mut tasks = budget.tasks;
        for (_, steps, pipeline) in blocks.flat_map(Block::runs) {
            let rounds = self.rounds(pipeline);
            let in_round: u64 = steps.iter().map(|step| step.actions.len().max(1) as u64).sum();
            tasks = tasks.checked_sub(rounds.saturating_mul(in_round)).ok_or_else(too_many_tasks)?;
            for transfer in steps.iter().flat_map(|step| step.transfers()).filter(|_| chunk_bytes > 1) {
                for Range { start, end } in (0..rounds).map(|round| self.bytes(transfer, pipeline, round)) {
                    cuts.extend([start, end].map(|offset| offset % chunk_bytes % period));
                }
            }
        }
        let periods = (0..chunk_bytes.div_ceil(period)).map(|number| number * period);
        let starts = periods.flat_map(|start| cuts.iter().map(move |cut| start + cut));
        let starts = starts.filter(|&start| start < chunk_bytes).collect();
        Ok(Pieces { chunk_bytes, starts, in_scratch_chunk: cuts.len() })
    }

    fn tasks<'a>(
        &self,
        block: &'a Block,
        all_pieces: &Pieces,
        is_one_sided: bool,
        budget: &mut Budget,
    ) -> Result<Vec<RoundAction<'a>>, Flaw> {
        let mut tasks = Vec::with_capacity(block.steps.len());
        for (first, steps, pipeline) in block.runs() {
            for (round, (step, each)) in
                (0..self.rounds(pipeline)).flat_map(|n| (first..).zip(steps).map(move |its| (n, its)))
            {
                let task = |action, pieces| RoundAction { step, action, is_first_round: round == 0, pieces };
                if each.actions.is_empty() {
                    tasks.push(task(None, 0..0));
                }
                for action in &each.actions {
                    let Action::Transfer(transfer) = action else {
                        tasks.push(task(Some(action), 0..0));
                        continue;
                    };
                    let bytes = self.bytes(transfer, pipeline, round);
                    let pieces = all_pieces.before(bytes.start)..all_pieces.before(bytes.end);
                    let operands = if is_one_sided { transfer.operands().count() } else { 1 };
                    let handled = pieces.len().max(1).saturating_mul(operands);
                    budget.pieces = budget.pieces.checked_sub(handled).ok_or_else(too_many_pieces)?;
                    if transfer.has_packets() && pieces.len() > 1 {
                        // A packet orders only what happens to its own bytes.
                        let more = pieces.len() as u64;
                        budget.tasks = budget.tasks.checked_sub(more).ok_or_else(too_many_pieces)?;
                        tasks.extend(pieces.map(|piece| task(Some(action), piece..piece + 1)));
                    } else {
                        tasks.push(task(Some(action), pieces));
                    }
                }
            }
        }
        Ok(tasks)
    }
}
