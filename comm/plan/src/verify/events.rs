//! One run of a program, as a graph of what must happen before what.

use std::ops::Range;

use crate::ir::{Counter, StepId, Transfer};

/// In the order of the run, so the causes of an event have lower numbers than it has.
#[derive(Default)]
pub struct StepEvents<'a> {
    pub list: Vec<StepEvent<'a>>,
    causes: Vec<(u32, Edge)>,
    /// Where the causes of each event end.
    ends: Vec<u32>,
}

pub struct StepEvent<'a> {
    /// Only the rank means something for [`Effect::Caller`].
    pub id: StepId,
    pub call: usize,
    pub is_first_round: bool,
    /// How often the block's threads have waited for each other before it. A port's own events have none.
    pub joins: Option<usize>,
    pub effect: Effect<'a>,
}

pub enum Effect<'a> {
    None,
    /// On these pieces of its operands.
    Transfer(&'a Transfer, Range<usize>),
    Signal(Counter),
    Wait(Counter),
    /// A thread asks a port for a copy.
    Request(Counter),
    /// A thread asks a port to finish its copies.
    Flush(Counter),
    /// Between two calls, the rank reads its output and does what it likes with both buffers.
    Caller,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Edge {
    /// Within a block, between a block and its port, or between a block and the start or end of a call.
    Sequence,
    /// Between the blocks of a rank.
    Dependency,
    Message,
    Signal,
    // The others make no write visible, except that a packet shows itself.
    RelaxedSignal,
    Packet,
    Flush,
}

impl<'a> StepEvents<'a> {
    pub(super) fn push(&mut self, event: StepEvent<'a>, causes: impl IntoIterator<Item = (usize, Edge)>) -> usize {
        self.causes.extend(causes.into_iter().map(|(cause, edge)| (cause as u32, edge)));
        self.ends.push(self.causes.len() as u32);
        self.list.push(event);
        self.list.len() - 1
    }

    pub fn causes(&self, number: usize) -> impl Iterator<Item = (usize, Edge)> {
        self.causes[self.cause_range(number..number + 1)].iter().map(|&(cause, edge)| (cause as usize, edge))
    }

    /// How many edges lead to these events.
    pub(super) fn edges(&self, numbers: Range<usize>) -> usize {
        self.cause_range(numbers).len()
    }

    pub(super) fn sender(&self, number: usize) -> Option<usize> {
        self.causes(number).find(|(_, edge)| *edge == Edge::Message).map(|(cause, _)| cause)
    }

    fn cause_range(&self, numbers: Range<usize>) -> Range<usize> {
        let start = |number: usize| number.checked_sub(1).map_or(0, |before| self.ends[before] as usize);
        start(numbers.start)..start(numbers.end)
    }
}
