//! Turns a built-in algorithm into a program: each rank gets a block for each peer and direction, and one for local
//! steps. Two steps that use the same chunk keep the order that they have in the plan.

use std::fmt;

use foldhash::HashMap;

use super::cost;
use crate::ir::{Area, Block, BufferMode, ChunkRef, MemoryLayout, Program, RankProgram, StepKind, TwoSidedStep};
use crate::{Algorithm, Buffer, Collective, Fold, Layout, Plan, Shape, Source, Span};

/// Those that the library chooses from.
pub fn candidates(collective: Collective, layout: &Layout) -> Vec<Algorithm> {
    cost::candidates(collective, layout).collect()
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Algorithm::OneShot => write!(f, "one-shot"),
            Algorithm::OneTree(Shape::Chain) => write!(f, "one-chain"),
            Algorithm::OneTree(Shape::Radix(radix)) => write!(f, "one-tree-{radix}"),
            Algorithm::TreePerRank(Shape::Chain) => write!(f, "chain-per-rank"),
            Algorithm::TreePerRank(Shape::Radix(radix)) => write!(f, "tree-per-rank-{radix}"),
        }
    }
}

impl Program {
    /// `algorithm` must be one of [`candidates`].
    pub fn built_in(collective: Collective, algorithm: Algorithm, layout: &Layout) -> Program {
        let plans: Vec<Plan> = (0..layout.ranks()).map(|rank| Plan::new(collective, algorithm, rank, layout)).collect();
        Program::from_plans(algorithm.to_string(), collective, &plans)
    }

    pub(crate) fn from_plans(name: String, collective: Collective, plans: &[Plan]) -> Program {
        // The executor copies the input of an in-place all-to-all first.
        let buffer_modes =
            &[BufferMode::InPlace, BufferMode::OutOfPlace][usize::from(collective == Collective::AllToAll)..];
        let ranks = vec![RankProgram::default(); plans.len()];
        let mut program = Program {
            name,
            collective,
            chunks: 0,
            buffer_modes: buffer_modes.into(),
            bytes: 0..=u64::MAX,
            one_sided: None,
            ranks,
        };
        program.chunks = plans[0].cuts * program.blocks_per_buffer();
        let memory = MemoryLayout::new(&program, buffer_modes[0]);
        for (rank, plan) in plans.iter().enumerate() {
            let mut writer = ProgramBuilder::new(&memory, rank);
            for round in &plan.rounds {
                for send in &round.sends {
                    let from = writer.place(send.from);
                    writer.push(StepKind::Send, Some(send.peer), Some(from), None);
                }
                round.folds.iter().for_each(|fold| writer.fold(fold));
            }
            program.ranks[rank] = writer.rank;
        }
        program
    }
}

/// A block, and a step in it.
type Position = (usize, usize);

struct ProgramBuilder<'a> {
    memory: &'a MemoryLayout,
    id: usize,
    rank: RankProgram,
    /// By the peers that they send to and receive from.
    blocks: HashMap<(Option<usize>, Option<usize>), usize>,
    partials: HashMap<usize, ChunkRef>,
    /// Of each chunk, the last write and the reads since.
    uses: HashMap<usize, (Option<Position>, Vec<Position>)>,
}

impl ProgramBuilder<'_> {
    fn new(memory: &MemoryLayout, id: usize) -> ProgramBuilder<'_> {
        let (blocks, partials, uses) = Default::default();
        ProgramBuilder { memory, id, rank: RankProgram::default(), blocks, partials, uses }
    }

    fn new_scratch(&mut self) -> ChunkRef {
        self.rank.scratch_chunks += 1;
        Area::Scratch.at(self.rank.scratch_chunks - 1)
    }

    fn place(&mut self, Span { buffer, start, .. }: Span) -> ChunkRef {
        match buffer {
            Buffer::Input => Area::Input.at(start),
            Buffer::Output => Area::Output.at(start),
            Buffer::Partial => self.partials.get(&start).copied().unwrap_or_else(|| {
                let place = self.new_scratch();
                self.partials.insert(start, place);
                place
            }),
        }
    }

    /// A sum grows in scratch memory, because in place its destination may be one of its later operands.
    fn fold(&mut self, fold: &Fold) {
        let into = self.place(fold.into);
        let total = if fold.sources.len() > 1 { self.new_scratch() } else { into };
        for (index, source) in fold.sources.iter().enumerate() {
            match *source {
                Source::Peer(peer) if index == 0 => self.push(StepKind::Receive, Some(peer), None, Some(total)),
                Source::Peer(peer) => self.push(StepKind::ReceiveReduceCopy, Some(peer), Some(total), Some(total)),
                Source::Local(span) => {
                    let from = self.place(span);
                    self.push(
                        if index == 0 { StepKind::Copy } else { StepKind::Reduce },
                        None,
                        Some(from),
                        Some(total),
                    );
                }
            }
        }
        if total != into {
            self.push(StepKind::Copy, None, Some(total), Some(into));
        }
    }

    fn push(&mut self, kind: StepKind, peer: Option<usize>, source: Option<ChunkRef>, destination: Option<ChunkRef>) {
        let (sends_to, receives_from) = if kind.sends() { (peer, None) } else { (None, peer) };
        let blocks = &mut self.rank.blocks;
        let block = *self.blocks.entry((sends_to, receives_from)).or_insert_with(|| {
            blocks.push(Block { sends_to, receives_from, ..Block::default() });
            blocks.len() - 1
        });
        let [read, written] = [source, destination].map(|place| place.map(|place| self.memory.number(self.id, place)));
        let mut earlier: Vec<Position> = read.and_then(|chunk| self.uses.get(&chunk)?.0).into_iter().collect();
        if let Some((writer, readers)) = written.and_then(|chunk| self.uses.remove(&chunk)) {
            earlier.extend(writer.into_iter().chain(readers));
        }
        earlier.retain(|&(other, _)| other != block);
        earlier.dedup();
        earlier.iter().for_each(|&(other, step)| blocks[other].steps[step].is_awaited = true);

        // A step has room for one dependency.
        let steps = &mut blocks[block].steps;
        let awaits = earlier.pop();
        let wait =
            TwoSidedStep { kind: StepKind::Wait, source: None, destination: None, count: 0, awaits, is_awaited: false };
        steps.extend(earlier.into_iter().map(|position| TwoSidedStep { awaits: Some(position), ..wait }.into()));
        let position = (block, steps.len());
        steps.push(TwoSidedStep { kind, source, destination, count: 1, ..wait }.into());
        read.into_iter().for_each(|chunk| self.uses.entry(chunk).or_default().1.push(position));
        self.uses.extend(written.map(|chunk| (chunk, (Some(position), Vec::new()))));
    }
}
