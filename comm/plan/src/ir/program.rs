//! A program: ranks with blocks of steps, which work on chunks of their buffers.

use std::fmt;
use std::ops::RangeInclusive;

use super::step::{Action, Area, Pipeline, Step};
use crate::Collective;

pub(crate) const MAX_RANKS: usize = 1024;
const MAX_NAME_CHARACTERS: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: String,
    pub collective: Collective,
    /// Into how many chunks the larger of a rank's two buffers is cut.
    pub chunks: usize,
    pub(crate) buffer_modes: Vec<BufferMode>,
    /// The sizes of that buffer for which it is meant.
    pub bytes: RangeInclusive<u64>,
    /// Without it, ranks only exchange messages, and each step of a block ends before the next begins.
    pub(crate) one_sided: Option<OneSided>,
    pub(crate) ranks: Vec<RankProgram>,
}

/// The settings of a program whose ranks use each other's memory.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct OneSided {
    /// Chunks and slices are multiples of this many bytes.
    pub alignment: u64,
    /// Odd and even calls have separate scratch memory.
    pub has_double_scratch: bool,
    /// If there is only this much scratch memory for a call, pipelines wrap around in it.
    pub scratch_bytes: Option<u64>,
    /// What its reader has to say about it.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum BufferMode {
    InPlace,
    OutOfPlace,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct RankProgram {
    pub scratch_chunks: usize,
    /// The count with which each starts.
    pub semaphores: Vec<usize>,
    pub blocks: Vec<Block>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    /// The peers and the channel of its messages.
    pub sends_to: Option<usize>,
    pub receives_from: Option<usize>,
    pub channel: usize,
    pub steps: Vec<Step>,
    /// In a one-sided program, where each step is in the file: in the block, and in the pipeline if it is in one.
    pub positions: Vec<(usize, Option<usize>)>,
}

impl Block {
    /// Cuts the steps into single ones and the bodies of pipelines, and gives the index of the first of each run.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &[Step], Option<Pipeline>)> {
        let mut next = 0usize;
        std::iter::from_fn(move || {
            let start = next;
            let pipeline = start.checked_sub(1).and_then(|before| match self.steps.get(before)?.actions[..] {
                [Action::Pipeline(pipeline)] if pipeline.steps > 0 => Some(pipeline),
                _ => None,
            });
            next += pipeline.map_or(1, |pipeline| pipeline.steps);
            Some((start, self.steps.get(start..next)?, pipeline))
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StepId {
    pub rank: usize,
    pub block: usize,
    pub step: usize,
}

/// Why a file cannot be used.
#[derive(Debug, Clone)]
pub struct Flaw {
    /// With its place in words.
    pub(crate) step: Option<(StepId, String)>,
    pub(crate) text: String,
}

impl From<String> for Flaw {
    fn from(text: String) -> Flaw {
        Flaw { step: None, text }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.step.as_ref().map_or(Ok(()), |(_, place)| write!(f, "{place}: "))?;
        f.write_str(&self.text)
    }
}

impl std::error::Error for Flaw {}

/// A name is printed on terminals and written into XML.
pub(crate) fn printable_name(name: &str) -> String {
    let is_printable = |letter: char| !letter.is_control() && !matches!(letter, '\u{fffe}' | '\u{ffff}');
    name.chars().take(MAX_NAME_CHARACTERS).map(|letter| if is_printable(letter) { letter } else { ' ' }).collect()
}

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
    pub(crate) fn cuts(&self) -> usize {
        self.chunks / self.blocks_per_buffer()
    }

    pub(crate) fn chunks_in(&self, rank: usize, area: Area) -> usize {
        match area {
            Area::Scratch => self.ranks[rank].scratch_chunks,
            _ => self.collective.blocks(rank, self.ranks())[area as usize] * self.cuts(),
        }
    }

    pub(crate) fn each_step(&self) -> impl Iterator<Item = (StepId, &Step)> {
        self.ranks.iter().enumerate().flat_map(|(rank, RankProgram { blocks, .. })| {
            blocks.iter().enumerate().flat_map(move |(block, Block { steps, .. })| {
                steps.iter().enumerate().map(move |(step, each)| (StepId { rank, block, step }, each))
            })
        })
    }

    pub(crate) fn block(&self, id: StepId) -> &Block {
        &self.ranks[id.rank].blocks[id.block]
    }

    /// What its format calls a step.
    pub fn step_noun(&self) -> &'static str {
        if self.one_sided.is_some() { "operation" } else { "step" }
    }

    /// In the terms of its format.
    pub fn chunks_in_words(&self) -> String {
        match self.one_sided {
            Some(_) if self.chunks == 1 => "1 chunk".into(),
            Some(_) => format!("{} chunks", self.chunks),
            None => format!("nchunksperloop {}", self.chunks),
        }
    }

    /// Numbered as in the file, where operation 5.2 is number 2 in the pipeline that is operation 5.
    pub(crate) fn place_in_rank(&self, id: StepId) -> String {
        let StepId { block, step, .. } = id;
        if self.one_sided.is_none() {
            return format!("block {block}, step {step}");
        }
        let (outer, inner) = self.block(id).positions[step];
        let inner = inner.map(|inner| format!(".{inner}")).unwrap_or_default();
        format!("block {block}, operation {outer}{inner} ({})", self.block(id).steps[step].name)
    }

    pub(crate) fn place(&self, id: StepId) -> String {
        format!("rank {}, {}", id.rank, self.place_in_rank(id))
    }

    pub(crate) fn flaw(&self, id: StepId, text: impl Into<String>) -> Flaw {
        Flaw { step: Some((id, self.place(id))), text: text.into() }
    }
}

impl fmt::Display for BufferMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == BufferMode::InPlace { "in place" } else { "out of place" })
    }
}
