//! A program: ranks with blocks of steps, which work on chunks of their buffers.

use std::fmt;
use std::ops::RangeInclusive;

use crate::Collective;

pub(super) const MAX_RANKS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: String,
    pub collective: Collective,
    /// Into how many chunks the larger of a rank's two buffers is cut.
    pub chunks: usize,
    pub(super) buffer_modes: Vec<BufferMode>,
    /// The sizes of that buffer for which it is meant.
    pub bytes: RangeInclusive<u64>,
    pub(super) ranks: Vec<RankProgram>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum BufferMode {
    InPlace,
    OutOfPlace,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct RankProgram {
    pub(super) scratch_chunks: usize,
    pub(super) blocks: Vec<Block>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Block {
    pub(super) sends_to: Option<usize>,
    pub(super) receives_from: Option<usize>,
    pub(super) channel: usize,
    pub(super) steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub(super) kind: StepKind,
    /// Each is there if the kind uses it.
    pub(super) source: Option<ChunkRef>,
    pub(super) destination: Option<ChunkRef>,
    pub(super) count: usize,
    /// A block of the same rank, and a step in it.
    pub(super) awaits: Option<(usize, usize)>,
    pub(super) is_awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StepKind {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceCopy,
    ReceiveReduceSend,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Wait,
}

impl StepKind {
    pub(super) const NAMES: [(&str, StepKind); 9] = [
        ("s", StepKind::Send),
        ("r", StepKind::Receive),
        ("rcs", StepKind::ReceiveCopySend),
        ("rrc", StepKind::ReceiveReduceCopy),
        ("rrs", StepKind::ReceiveReduceSend),
        ("rrcs", StepKind::ReceiveReduceCopySend),
        ("cpy", StepKind::Copy),
        ("re", StepKind::Reduce),
        ("nop", StepKind::Wait),
    ];

    pub(super) fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub(super) fn sends(self) -> bool {
        matches!(self, Self::Send | Self::ReceiveCopySend | Self::ReceiveReduceSend | Self::ReceiveReduceCopySend)
    }

    pub(super) fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce | Self::Wait)
    }

    pub(super) fn reads(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend | Self::Wait)
    }

    pub(super) fn writes(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend | Self::Wait)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Area {
    Input,
    Output,
    Scratch,
}

impl Area {
    pub(super) const NAMES: [(&str, Area); 3] = [("i", Area::Input), ("o", Area::Output), ("s", Area::Scratch)];

    pub(super) fn letter(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub(super) fn name(self) -> &'static str {
        ["input", "output", "scratch"][self as usize]
    }

    pub(super) fn at(self, chunk: usize) -> ChunkRef {
        ChunkRef { area: self, chunk }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ChunkRef {
    pub(super) area: Area,
    pub(super) chunk: usize,
}

impl fmt::Display for ChunkRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} chunk {}", self.area.name(), self.chunk)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct StepId {
    pub(super) rank: usize,
    pub(super) block: usize,
    pub(super) step: usize,
}

impl StepId {
    pub(super) fn flaw(self, text: impl Into<String>) -> Flaw {
        Flaw { step: Some(self), text: text.into() }
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {}, block {}, step {}", self.rank, self.block, self.step)
    }
}

/// Why a file cannot be used.
#[derive(Debug, Clone)]
pub struct Flaw {
    pub(super) step: Option<StepId>,
    pub(super) text: String,
}

impl From<String> for Flaw {
    fn from(text: String) -> Flaw {
        Flaw { step: None, text }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.step.map_or(Ok(()), |step| write!(f, "{step}: "))?;
        f.write_str(&self.text)
    }
}

impl std::error::Error for Flaw {}

impl Program {
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    pub fn steps(&self) -> usize {
        self.ranks.iter().flat_map(|rank| &rank.blocks).map(|block| block.steps.len()).sum()
    }

    /// How many times a call's count the larger buffer holds.
    pub fn blocks_per_buffer(&self) -> usize {
        let [inputs, outputs] = self.collective.blocks(self.collective.root().unwrap_or(0), self.ranks());
        inputs.max(outputs)
    }

    /// Into how many chunks a call's count is cut.
    pub(super) fn cuts(&self) -> usize {
        self.chunks / self.blocks_per_buffer()
    }

    pub(super) fn chunks_in(&self, rank: usize, area: Area) -> usize {
        match area {
            Area::Scratch => self.ranks[rank].scratch_chunks,
            _ => self.collective.blocks(rank, self.ranks())[area as usize] * self.cuts(),
        }
    }

    pub(super) fn each_step(&self) -> impl Iterator<Item = (StepId, &Step)> {
        self.ranks.iter().enumerate().flat_map(|(rank, RankProgram { blocks, .. })| {
            blocks.iter().enumerate().flat_map(move |(block, Block { steps, .. })| {
                steps.iter().enumerate().map(move |(step, each)| (StepId { rank, block, step }, each))
            })
        })
    }

    pub(super) fn block(&self, id: StepId) -> &Block {
        &self.ranks[id.rank].blocks[id.block]
    }
}

impl fmt::Display for BufferMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == BufferMode::InPlace { "in place" } else { "out of place" })
    }
}

/// Numbers the chunks of all ranks, so that two names for the same memory get the same cell.
pub(super) struct Memory {
    /// By rank and area.
    pub(super) starts: Vec<[usize; 3]>,
    pub(super) cells: usize,
}

impl Memory {
    pub(super) fn new(program: &Program, buffer_mode: BufferMode) -> Memory {
        let mut starts = Vec::new();
        let mut cells = 0;
        for rank in 0..program.ranks() {
            let [inputs, outputs, scratch] = Area::NAMES.map(|(_, area)| program.chunks_in(rank, area));
            let within = |own, other| if own < other && other > program.cuts() { rank * program.cuts() } else { 0 };
            let offsets = match buffer_mode {
                BufferMode::InPlace => [within(inputs, outputs), within(outputs, inputs), inputs.max(outputs)],
                BufferMode::OutOfPlace => [0, inputs, inputs + outputs],
            };
            starts.push(offsets.map(|offset| cells + offset));
            cells += offsets[2] + scratch;
        }
        Memory { starts, cells }
    }

    pub(super) fn cell(&self, rank: usize, place: ChunkRef) -> usize {
        self.starts[rank][place.area as usize] + place.chunk
    }
}

/// By MSCCL's original names.
pub(super) fn collectives(root: usize) -> [(&'static str, Collective); 8] {
    [
        ("allreduce", Collective::AllReduce),
        ("allgather", Collective::AllGather),
        ("reduce_scatter", Collective::ReduceScatter),
        ("alltoall", Collective::AllToAll),
        ("reduce", Collective::Reduce { root }),
        ("broadcast", Collective::Broadcast { root }),
        ("gather", Collective::Gather { root }),
        ("scatter", Collective::Scatter { root }),
    ]
}

pub fn collective_name(collective: Collective) -> &'static str {
    let mut known = collectives(collective.root().unwrap_or(0)).into_iter();
    known.find(|(_, each)| *each == collective).expect("all are listed").0
}

/// The dialects differ in their underscores.
pub fn collective_named(name: &str, root: usize) -> Result<Collective, String> {
    let plain = |name: &str| name.replace(['_', '-'], "").to_lowercase();
    let found = collectives(root).into_iter().find(|(known, _)| plain(known) == plain(name));
    let choices = collectives(root).map(|(known, _)| known).join(", ");
    found.map(|(_, collective)| collective).ok_or_else(|| format!("the collective {name:?} is not one of {choices}"))
}
