//! What a block does in one step: it moves data, or it signals and waits.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    /// As its format calls it.
    pub name: &'static str,
    pub actions: Vec<Action>,
    /// A block of the same rank, and a step in it. Only two-sided programs have these dependencies.
    pub awaits: Option<(usize, usize)>,
    pub is_awaited: bool,
}

impl Step {
    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.actions.iter().filter_map(|action| if let Action::Transfer(each) = action { Some(each) } else { None })
    }
}

/// An action that names a thread is done by that thread of the block alone. All threads share the others.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Transfer(Transfer),
    Signal(CounterUse),
    Wait(CounterUse),
    /// Waits until the port has read the sources of its earlier copies.
    Flush(CounterUse),
    /// The block's threads wait for each other.
    Join,
    Arrive(Barrier),
    /// Waits until all have arrived.
    Leave(Barrier),
    Pipeline(Pipeline),
}

/// Reduces the sources in their order, and stores the result in every destination.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Transfer {
    /// A message from the block's peer comes before the sources.
    pub receives: bool,
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    /// The result also goes to the block's peer.
    pub sends: bool,
    /// The chunks in each operand.
    pub count: usize,
    pub slice: BlockShare,
    /// In a pipeline, it works on the round's window, and not on the whole slice.
    pub keeps_to_window: bool,
    /// The block only asks this port for the copy, and goes on.
    pub port: Option<CounterUse>,
}

impl Transfer {
    pub fn new(sources: Vec<Operand>, destinations: Vec<Operand>, count: usize) -> Transfer {
        Transfer {
            receives: false,
            sources,
            destinations,
            sends: false,
            count,
            slice: BlockShare::WHOLE,
            keeps_to_window: true,
            port: None,
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.destinations)
    }

    pub fn has_packets(&self) -> bool {
        self.operands().any(|operand| operand.encoding != Encoding::Plain)
    }

    pub fn reduces(&self) -> bool {
        usize::from(self.receives) + self.sources.len() > 1
    }
}

/// A block's share of the operands of a transfer that a group of blocks does together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BlockShare {
    pub index: u32,
    pub of: u32,
}

impl BlockShare {
    pub const WHOLE: BlockShare = BlockShare { index: 0, of: 1 };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    /// The rank that has the memory, if it is not the step's own.
    pub peer: Option<usize>,
    pub place: ChunkRef,
    pub encoding: Encoding,
}

impl Operand {
    pub fn local(place: ChunkRef) -> Operand {
        Operand { peer: None, place, encoding: Encoding::Plain }
    }

    pub fn after(self, chunks: usize) -> Operand {
        Operand { place: self.place.area.at(self.place.chunk + chunks), ..self }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.place)?;
        self.peer.map_or(Ok(()), |peer| write!(f, " of rank {peer}"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    Plain,
    /// Data with the call's number beside it, for which a reader waits.
    Packets,
    /// Packets that are read without that wait.
    UnpolledPackets,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

impl Area {
    pub(crate) const NAMES: [(&str, Area); 3] = [("i", Area::Input), ("o", Area::Output), ("s", Area::Scratch)];

    pub(crate) fn letter(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub(crate) fn name(self) -> &'static str {
        ["input", "output", "scratch"][self as usize]
    }

    pub(crate) fn at(self, chunk: usize) -> ChunkRef {
        ChunkRef { area: self, chunk }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ChunkRef {
    pub(crate) area: Area,
    pub(crate) chunk: usize,
}

impl fmt::Display for ChunkRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} chunk {}", self.area.name(), self.chunk)
    }
}

/// Pairs the n-th wait with the n-th signal or message. It keeps its count between calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Counter {
    pub kind: CounterKind,
    pub from: usize,
    pub to: usize,
    /// Among those of its kind between the two ranks.
    pub number: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum CounterKind {
    Messages,
    MemoryChannel,
    PortChannel,
    Semaphore,
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Counter { kind, from, to, number } = self;
        match kind {
            CounterKind::Messages => write!(f, "channel {number}"),
            CounterKind::MemoryChannel => write!(f, "memory channel {number} from rank {from} to rank {to}"),
            CounterKind::PortChannel => write!(f, "port channel {number} from rank {from} to rank {to}"),
            CounterKind::Semaphore => write!(f, "semaphore {number}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CounterUse {
    pub counter: Counter,
    pub thread: usize,
    /// It orders what the threads do, but does not make their writes visible.
    pub is_relaxed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Barrier {
    pub id: usize,
    pub blocks: usize,
}

/// Repeats the steps after it, each time on the next window of their operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pipeline {
    pub steps: usize,
    pub window_bytes: u64,
    /// The windows together cover this many chunks.
    pub chunks: u64,
}
