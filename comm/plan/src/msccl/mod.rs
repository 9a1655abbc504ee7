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
mod races;
mod rules;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;

pub use built_in::algorithms;
pub use lowering::partial_chunks;

use self::dataflow::Dataflow;
use crate::Collective;

const MAX_RANKS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: String,
    pub collective: Collective,
    /// Into how many chunks the larger of a rank's two buffers is cut.
    pub chunks: usize,
    placements: Vec<Placement>,
    /// The sizes of that buffer for which it is meant.
    pub bytes: RangeInclusive<u64>,
    ranks: Vec<Rank>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Placement {
    InPlace,
    OutOfPlace,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Rank {
    scratch_chunks: usize,
    blocks: Vec<Block>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Block {
    sends_to: Option<usize>,
    receives_from: Option<usize>,
    channel: usize,
    steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Step {
    kind: Kind,
    /// Each is there if the kind uses it.
    source: Option<Place>,
    destination: Option<Place>,
    count: usize,
    /// A block of the same rank, and a step in it.
    awaits: Option<(usize, usize)>,
    is_awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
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

impl Kind {
    const NAMES: [(&str, Kind); 9] = [
        ("s", Kind::Send),
        ("r", Kind::Receive),
        ("rcs", Kind::ReceiveCopySend),
        ("rrc", Kind::ReceiveReduceCopy),
        ("rrs", Kind::ReceiveReduceSend),
        ("rrcs", Kind::ReceiveReduceCopySend),
        ("cpy", Kind::Copy),
        ("re", Kind::Reduce),
        ("nop", Kind::Wait),
    ];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    fn sends(self) -> bool {
        matches!(self, Self::Send | Self::ReceiveCopySend | Self::ReceiveReduceSend | Self::ReceiveReduceCopySend)
    }

    fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce | Self::Wait)
    }

    fn reads(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend | Self::Wait)
    }

    fn writes(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend | Self::Wait)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Area {
    Input,
    Output,
    Scratch,
}

impl Area {
    const NAMES: [(&str, Area); 3] = [("i", Area::Input), ("o", Area::Output), ("s", Area::Scratch)];

    fn letter(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    fn name(self) -> &'static str {
        ["input", "output", "scratch"][self as usize]
    }

    fn at(self, chunk: usize) -> Place {
        Place { area: self, chunk }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    area: Area,
    chunk: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} chunk {}", self.area.name(), self.chunk)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct StepId {
    rank: usize,
    block: usize,
    step: usize,
}

impl StepId {
    fn flaw(self, text: impl Into<String>) -> Flaw {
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
    step: Option<StepId>,
    text: String,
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

/// That a program computes its collective, however its blocks are interleaved.
pub struct Proof<'a> {
    program: &'a Program,
    dataflow: Dataflow,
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
        for &placement in &self.placements {
            let memory = Memory::new(self, placement);
            let verified = races::check(&events, &memory).and_then(|()| Dataflow::trace(self, &events, &memory));
            let dataflow = verified.map_err(|flaw| match self.placements.len() {
                1 => flaw,
                _ => Flaw { text: format!("{} (when run {placement})", flaw.text), ..flaw },
            })?;
            proof = Some(Proof { program: self, dataflow });
        }
        proof.ok_or_else(|| "neither inplace nor outofplace is 1, so it fits no call".to_string().into())
    }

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
    fn cuts(&self) -> usize {
        self.chunks / self.blocks_per_buffer()
    }

    fn chunks_in(&self, rank: usize, area: Area) -> usize {
        match area {
            Area::Scratch => self.ranks[rank].scratch_chunks,
            _ => self.collective.blocks(rank, self.ranks())[area as usize] * self.cuts(),
        }
    }

    fn each_step(&self) -> impl Iterator<Item = (StepId, &Step)> {
        self.ranks.iter().enumerate().flat_map(|(rank, Rank { blocks, .. })| {
            blocks.iter().enumerate().flat_map(move |(block, Block { steps, .. })| {
                steps.iter().enumerate().map(move |(step, each)| (StepId { rank, block, step }, each))
            })
        })
    }

    fn block(&self, id: StepId) -> &Block {
        &self.ranks[id.rank].blocks[id.block]
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Placement::InPlace { "in place" } else { "out of place" })
    }
}

/// Numbers the chunks of all ranks, so that two names for the same memory get the same cell.
struct Memory {
    /// By rank and area.
    starts: Vec<[usize; 3]>,
    cells: usize,
}

impl Memory {
    fn new(program: &Program, placement: Placement) -> Memory {
        let (mut starts, mut cells) = (Vec::new(), 0);
        for rank in 0..program.ranks() {
            let [inputs, outputs, scratch] = Area::NAMES.map(|(_, area)| program.chunks_in(rank, area));
            let within = |own, other| if own < other && other > program.cuts() { rank * program.cuts() } else { 0 };
            let offsets = match placement {
                Placement::InPlace => [within(inputs, outputs), within(outputs, inputs), inputs.max(outputs)],
                Placement::OutOfPlace => [0, inputs, inputs + outputs],
            };
            starts.push(offsets.map(|offset| cells + offset));
            cells += offsets[2] + scratch;
        }
        Memory { starts, cells }
    }

    fn cell(&self, rank: usize, place: Place) -> usize {
        self.starts[rank][place.area as usize] + place.chunk
    }
}

/// By MSCCL's original names.
fn collectives(root: usize) -> [(&'static str, Collective); 8] {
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
