//! One entry of a trace. Kernels write the same words, in `kernels/cuda/trace.cuh`, and trace files hold them.

pub const RECORD_WORDS: usize = 7;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// A rank has entered a call. It is all that remains of one that never ended.
    #[default]
    Began,
    /// The whole call.
    Ended,
    // The phases. A record sums up one phase of one call, with one peer.
    Send,
    /// Its busy time runs from the first byte of each message to the last, so it leaves out the wait for the sender.
    Receive,
    Reduce,
    Wait,
}

impl Kind {
    pub const ALL: [Kind; 6] = [Kind::Began, Kind::Ended, Kind::Send, Kind::Receive, Kind::Reduce, Kind::Wait];
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operation {
    #[default]
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// Sends and receives. Only the ranks at their ends make them, so their call numbers match no other rank's.
    Messages,
}

impl Operation {
    pub const ALL: [Operation; 10] = {
        use Operation::*;
        [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter, Barrier, Messages]
    };

    pub fn name(self) -> &'static str {
        match self {
            Operation::AllReduce => "all_reduce",
            Operation::Reduce => "reduce",
            Operation::Broadcast => "broadcast",
            Operation::AllGather => "all_gather",
            Operation::ReduceScatter => "reduce_scatter",
            Operation::AllToAll => "all_to_all",
            Operation::Gather => "gather",
            Operation::Scatter => "scatter",
            Operation::Barrier => "barrier",
            Operation::Messages => "send_recv",
        }
    }
}

/// What did the work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Venue {
    #[default]
    Host,
    /// Our kernels. They work for all peers at once, so a phase's busy time is not that of one link.
    Gpu,
    /// The thread that carries GPU data between nodes. It records each message, and does not know its call.
    Relay,
    /// NVIDIA's library, which shows no phases.
    Forwarded,
    /// Stock gloo, which shows only that a call began.
    Gloo,
}

impl Venue {
    pub const ALL: [Venue; 5] = [Venue::Host, Venue::Gpu, Venue::Relay, Venue::Forwarded, Venue::Gloo];
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Record {
    /// The same on all its ranks.
    pub communicator: u64,
    /// Counts the communicator's collectives, alike on all its ranks.
    pub call: u32,
    /// The writer's rank in the communicator.
    pub member: u32,
    pub kind: Kind,
    pub operation: Operation,
    pub venue: Venue,
    /// For a phase, the other rank in the communicator. For a call, how many ranks that has.
    pub peer: u32,
    /// For a call, its count times the size of its type.
    pub bytes: u64,
    /// In nanoseconds, as are the next two.
    pub begin: u64,
    pub end: u64,
    /// How much of the time between them a phase took. Phases take turns when a call is cut into slices.
    pub busy: u64,
}

impl Record {
    pub fn encode(&self) -> [u64; RECORD_WORDS] {
        let halves = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let what = u32::from_le_bytes([self.kind as u8, self.operation as u8, self.venue as u8, 0]);
        let place = halves(self.call, self.member);
        let what = halves(what, self.peer);
        [self.communicator, place, what, self.bytes, self.begin, self.end, self.busy]
    }

    /// `None` if it holds a number that stands for nothing.
    pub fn decode([communicator, place, what, bytes, begin, end, busy]: [u64; RECORD_WORDS]) -> Option<Record> {
        let [kind, operation, venue, _] = (what as u32).to_le_bytes().map(usize::from);
        Some(Record {
            communicator,
            call: place as u32,
            member: (place >> 32) as u32,
            kind: *Kind::ALL.get(kind)?,
            operation: *Operation::ALL.get(operation)?,
            venue: *Venue::ALL.get(venue)?,
            peer: (what >> 32) as u32,
            bytes,
            begin,
            end,
            busy,
        })
    }
}
