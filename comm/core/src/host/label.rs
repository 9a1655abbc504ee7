//! What every frame says about the call that it belongs to. Sender and receiver must have written the same.

use std::fmt;

use rsrun_kernels::{DataType, Operator};
use rsrun_sys::record::Operation;

use crate::{Call, Error, ErrorKind};

const KINDS: [&str; 10] = [
    "AllReduce",
    "Reduce",
    "Broadcast",
    "AllGather",
    "ReduceScatter",
    "AllToAll",
    "Gather",
    "Scatter",
    "Barrier",
    "UnevenAllToAll",
];
const BARRIER: u8 = 8;
const UNEVEN: u8 = 9;
const MESSAGE: u8 = 10;
const GROUP: u8 = 11;
const PREMULTIPLIED_SUM: u8 = Operator::ALL.len() as u8;
const ABSENT: u8 = u8::MAX;
const NO_ROOT: u32 = u32::MAX;
/// In the sequence: it counts slices, and so means nothing to a user.
const SLICE: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label {
    /// The call's number, or a message's tag.
    pub sequence: u64,
    /// Of a message, its bytes. Of a group, its hash, and in the lowest 16 bits the number of its calls.
    pub count: u64,
    root: u32,
    kind: u8,
    data_type: u8,
    operator: u8,
}

impl Label {
    pub fn of_call(call: &Call) -> Label {
        let operator = call.reduction.factor.map_or(call.reduction.operator as u8, |_| PREMULTIPLIED_SUM);
        Label {
            sequence: 0,
            count: call.count as u64,
            root: call.collective.root().map_or(NO_ROOT, |root| root as u32),
            kind: call.collective.number() as u8,
            data_type: call.data_type as u8,
            operator: if call.collective.reduces() { operator } else { ABSENT },
        }
    }

    /// For a slice of a GPU's call.
    pub fn of_slice(call: &Call) -> Label {
        Label { sequence: SLICE, ..Label::of_call(call) }
    }

    /// For GPU calls that run as one.
    pub fn of_group(calls: u64, hash: u64) -> Label {
        Label { sequence: SLICE, count: hash << 16 | calls, ..Label::plain(GROUP, None) }
    }

    pub fn of_barrier() -> Label {
        Label::plain(BARRIER, None)
    }

    /// The count is then that between the two ranks.
    pub fn of_uneven(data_type: DataType) -> Label {
        Label::plain(UNEVEN, Some(data_type))
    }

    pub fn of_message(tag: u64, bytes: usize, data_type: Option<DataType>) -> Label {
        Label { sequence: tag, count: bytes as u64, ..Label::plain(MESSAGE, data_type) }
    }

    pub fn is_uneven(self) -> bool {
        self.kind == UNEVEN
    }

    /// Of a collective's label.
    pub fn operation(self) -> Operation {
        if self.kind == UNEVEN { Operation::AllToAll } else { Operation::ALL[usize::from(self.kind)] }
    }

    fn plain(kind: u8, data_type: Option<DataType>) -> Label {
        let data_type = data_type.map_or(ABSENT, |known| known as u8);
        Label { sequence: 0, count: 0, root: NO_ROOT, kind, data_type, operator: ABSENT }
    }

    /// A greeting carries the label and nothing else.
    pub fn encode(self, is_greeting: bool) -> [u64; 3] {
        let small = u32::from_le_bytes([self.kind, self.data_type, self.operator, is_greeting.into()]);
        [self.sequence, self.count, u64::from(self.root) << 32 | u64::from(small)]
    }

    pub fn decode([sequence, count, rest]: [u64; 3]) -> (Label, bool) {
        let [kind, data_type, operator, is_greeting] = (rest as u32).to_le_bytes();
        (Label { sequence, count, root: (rest >> 32) as u32, kind, data_type, operator }, is_greeting != 0)
    }

    pub fn difference(self, rank: usize, peer: usize, theirs: Label) -> Error {
        ErrorKind::InvalidUsage.because(match self.kind {
            MESSAGE => format!("rank {rank} expects {self}, but rank {peer} sent {theirs}"),
            _ => format!("rank {rank} is in {self}, but rank {peer} is in {theirs}"),
        })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let data_type = DataType::ALL.get(usize::from(self.data_type));
        let count = self.count;
        if self.kind == GROUP {
            return write!(f, "a group of {} calls (hash {:x})", count as u16, (count >> 16) as u16);
        }
        let Some(kind) = KINDS.get(usize::from(self.kind)) else {
            let (size, unit) = data_type.map_or((1, "bytes"), |known| (known.size() as u64, known.name()));
            write!(f, "a message of {} {unit}", count / size)?;
            return if self.sequence == 0 { Ok(()) } else { write!(f, " with tag {}", self.sequence) };
        };
        if self.sequence & SLICE == 0 {
            write!(f, "call {}, ", self.sequence)?;
        }
        f.write_str(kind)?;
        if self.root != NO_ROOT {
            write!(f, " {{ root: {} }}", self.root)?;
        }
        data_type.map_or(Ok(()), |known| write!(f, " of {count} {}", known.name()))?;
        match Operator::ALL.get(usize::from(self.operator)) {
            Some(operator) => write!(f, " by {operator:?}"),
            None if self.operator == PREMULTIPLIED_SUM => write!(f, " by PremultipliedSum"),
            None => Ok(()),
        }
    }
}
