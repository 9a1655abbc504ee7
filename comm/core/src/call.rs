//! What a caller asks for.

use std::fmt;

use rsrun_kernels::{DataType, Operator};
use rsrun_plan::{Buffer, Collective, Round, Span};

/// A `cudaStream_t`. Calls on host memory have no use for it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// One element, by which a rank's input is multiplied before the sum.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Factor {
    /// The element's bytes, followed by zeros.
    Value([u8; 8]),
    /// Where it is to be read when the call runs.
    At(usize),
}

#[derive(Debug, Clone, Copy)]
pub struct Reduction {
    pub operator: Operator,
    pub factor: Option<Factor>,
}

impl Reduction {
    /// Also what calls that reduce nothing carry.
    pub const SUM: Reduction = Reduction { operator: Operator::Sum, factor: None };
}

/// A collective. Its buffers are addresses in host or device memory, whichever the communicator is for.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub collective: Collective,
    pub input: usize,
    pub output: usize,
    pub count: usize,
    pub data_type: DataType,
    pub reduction: Reduction,
    pub stream: Stream,
}

impl Call {
    pub(crate) fn on_bytes(collective: Collective, input: usize, output: usize, count: usize) -> Call {
        let stream = Stream::default();
        Call { collective, input, output, count, data_type: DataType::U8, reduction: Reduction::SUM, stream }
    }

    /// Of one block.
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Ranks may name different types for a call that only moves bytes.
    pub fn in_bytes_unless_reducing(&self) -> Call {
        if self.collective.reduces() {
            return *self;
        }
        Call { count: self.count * self.data_type.size(), data_type: DataType::U8, ..*self }
    }

    pub(crate) fn schedule(&self, rank: usize, ranks: usize) -> Vec<Round> {
        rsrun_plan::schedule(self.collective, self.count, self.data_type.size(), rank, ranks)
    }

    pub(crate) fn address(&self, span: Span) -> usize {
        (if span.buffer == Buffer::Input { self.input } else { self.output }) + span.start * self.data_type.size()
    }
}

/// All that the ranks must agree on.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Call { collective, count, data_type, reduction, .. } = self;
        if collective.reduces() {
            write!(f, "{collective:?} of {count} {} by {:?}", data_type.name(), reduction.operator)
        } else {
            write!(f, "{collective:?} of {} bytes", count * data_type.size())
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    Send,
    Receive,
}

/// A send or a receive.
#[derive(Debug, Clone, Copy)]
pub struct Message {
    pub direction: Direction,
    pub peer: usize,
    pub buffer: usize,
    pub bytes: usize,
    pub stream: Stream,
}

/// A message from a rank to itself.
pub(crate) struct LocalCopy {
    pub from: usize,
    pub into: usize,
    pub bytes: usize,
}

/// A send or a receive on host memory, with a tag.
#[derive(Debug, Clone, Copy)]
pub struct P2pOp {
    /// The caller's name for it.
    pub op_id: u64,
    pub direction: Direction,
    /// A receive without one takes a message from any rank.
    pub peer: Option<usize>,
    pub tag: u64,
    pub buffer: usize,
    pub bytes: usize,
    /// Both sides must give the same, or none.
    pub data_type: Option<DataType>,
}
