//! The CUDA kernels as PTX, and their parameters. The layouts repeat those in `cuda/`, where they are explained.

use std::sync::atomic::{AtomicU32, AtomicU64};

// Made from `cuda/` by `compile.py`, and each ended by a NUL. The driver compiles them for the GPU at hand.
pub static COLLECTIVES_PTX: &str = concat!(include_str!("../ptx/collectives.ptx"), "\0");
pub static PLAN_PTX: &str = concat!(include_str!("../ptx/plan.ptx"), "\0");
pub static MARKS_PTX: &str = concat!(include_str!("../ptx/marks.ptx"), "\0");
pub static TUNE_PTX: &str = concat!(include_str!("../ptx/tune.ptx"), "\0");

pub const MAX_RANKS: usize = 32;
pub const MAX_BLOCKS: usize = 64;
pub const WORK_THREADS: usize = 512;
pub const SMALL_THREADS: usize = 256;
pub const EXCHANGE_THREADS: usize = 256;
pub const STATE_BYTES: usize = 784;
/// The counters fit in as many.
pub const JOURNAL_BYTES: usize = 32;
pub const SCRATCH_BYTES: usize = 1 << 20;
pub const MAX_MESSAGES: usize = 112;
pub const LANES: usize = 16;
pub const LANE_BYTES: usize = 128 << 10;
pub const PACKETS_OFFSET: usize = MAX_BLOCKS * MAX_RANKS * 8;
pub const PACKET_BYTES: usize = 16;
pub const HEADER_PACKETS: usize = 8;
pub const UNREACHABLE: u64 = u64::MAX;
pub const NO_SIGNATURE: u64 = 0;
pub const MESSAGE_SIGNATURE: u64 = 15 << 60;

/// Values of [`Report::trouble`].
pub const MISMATCH: u64 = 1;
pub const LOST: u64 = 2;

type Address = u64;

#[repr(C)]
pub struct Report {
    pub trouble: AtomicU64,
    pub ours: AtomicU64,
    pub theirs: AtomicU64,
}

#[repr(C)]
pub struct Status {
    pub aborted: AtomicU32,
    pub gone: AtomicU32,
    pub reports: [Report; MAX_RANKS],
}

#[repr(C, align(64))]
pub struct Flag {
    pub set: AtomicU32,
    pub set_upper: AtomicU32,
    pub delivered: AtomicU32,
    pub delivered_upper: AtomicU32,
    pub signature: AtomicU64,
    pub bytes: AtomicU64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Watch {
    pub status: Address,
    pub state: Address,
    pub trace: Trace,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Trace {
    pub ring: Address,
    pub counters: Address,
    pub journal: Address,
    pub communicator: u64,
    pub bytes: u64,
    pub slots: u32,
    pub member: u32,
    pub ranks: u32,
    pub operation: u16,
    pub venue: u16,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Mark {
    pub trace: Trace,
    pub calls: u32,
    pub weight: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Arithmetic {
    pub data_type: u32,
    pub operator: u32,
    pub factor_address: Address,
    pub factor: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Transfer {
    pub into: Address,
    pub from: Address,
    pub bytes: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Fold {
    pub bytes: u64,
    pub source_count: u16,
    pub target_count: u16,
    pub scaled_source: i32,
    pub sources: [Address; MAX_RANKS],
    pub targets: [Address; MAX_RANKS],
}

#[repr(C)]
pub struct Work {
    pub fold: Fold,
    pub copy_count: u32,
    pub scaled_copies: u32,
    pub longest_copy: u64,
    pub copies: [Transfer; 2 * MAX_RANKS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Peer {
    pub awaited: Address,
    pub signalled: Address,
    pub sent: u64,
    pub received: u64,
}

#[repr(C)]
pub struct Step {
    pub watch: Watch,
    pub arithmetic: Arithmetic,
    pub expected: u64,
    pub announced: u64,
    pub opens: u32,
    pub closes: u32,
    pub peers: [Peer; MAX_RANKS],
    pub work: Work,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    Pairs,
    Gathers,
    Shares,
}

#[repr(C)]
pub struct Collective {
    pub watch: Watch,
    pub arithmetic: Arithmetic,
    pub signature: u64,
    pub input: Address,
    pub output: Address,
    pub bytes: u64,
    pub input_stride: u64,
    pub output_stride: u64,
    pub senders: u32,
    pub receivers: u32,
    pub rank: u32,
    pub ranks: u32,
    pub pattern: Pattern,
    pub scales: u32,
    pub packets_per_slot: u32,
    pub staging_offset: u32,
    pub chunk_bytes: u32,
    pub chunks: u32,
    pub share_bytes: u64,
    pub inboxes: [Address; MAX_RANKS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Offer {
    pub input: Address,
    pub output: Address,
}

#[repr(C)]
pub struct Large {
    pub collective: Collective,
    pub offers: [Offer; MAX_RANKS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Channel {
    pub lanes: Address,
    pub awaited: Address,
    pub signalled: Address,
    pub peer: u32,
    pub sends: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Message {
    pub buffer: Address,
    /// The size, shifted left by 8, and below it the channel's index.
    pub packed: u64,
}

#[repr(C)]
pub struct Exchange {
    pub watch: Watch,
    pub message_count: u64,
    pub first_byte: u64,
    pub last_byte: u64,
    pub channels: [Channel; 2 * MAX_RANKS],
    pub messages: [Message; MAX_MESSAGES],
}

#[repr(u8)]
#[derive(Clone, Copy)]
pub enum Place {
    Input,
    Output,
    Scratch,
    ToPeer,
    FromPeer,
}

#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct Operand {
    pub index: u32,
    pub place: Place,
    pub peer: u8,
    pub is_wide: bool,
    pub padding: u8,
}

#[repr(C)]
pub struct Move {
    pub into: Operand,
    pub first_source: u32,
    pub source_count: u32,
}

#[repr(C)]
pub struct Half {
    pub first_move: u32,
    pub move_count: u32,
    pub sends: u32,
    pub reduces: u32,
    pub messages: [u32; MAX_RANKS],
}

#[repr(C)]
pub struct Plan {
    pub watch: Watch,
    pub arithmetic: Arithmetic,
    pub signature: u64,
    pub input: Address,
    pub output: Address,
    pub scratch: Address,
    /// The halves, the moves and the sources.
    pub tables: [Address; 3],
    pub chunk: u64,
    pub slice: u32,
    pub size: u32,
    pub wide_size: u32,
    pub half_count: u32,
    pub ranks: u32,
    pub partial_chunks: u32,
    pub staged_chunks: u32,
    pub scales: u32,
    pub from: [Channel; MAX_RANKS],
    pub to: [Channel; MAX_RANKS],
}

// cuda/ asserts the same sizes.
const _: () = assert!(size_of::<Step>() == 3224 && size_of::<Collective>() == 448 && size_of::<Exchange>() == 3936);
const _: () = assert!(size_of::<Plan>() == 2240 && size_of::<Half>() == 144 && size_of::<Mark>() == 64);
