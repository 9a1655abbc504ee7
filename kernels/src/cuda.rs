//! The CUDA kernels as PTX, and their parameters. The layouts repeat those in `cuda/`, where they are explained.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// Made from `cuda/` by `compile.py`, and ended by a NUL. The driver compiles it for the GPU at hand.
pub static PTX: &str = concat!(include_str!("../kernels.ptx"), "\0");

pub const MAX_RANKS: usize = 32;
pub const MAX_BLOCKS: usize = 64;
pub const WORK_THREADS: usize = 512;
pub const SMALL_THREADS: usize = 256;
pub const EXCHANGE_THREADS: usize = 256;
pub const STATE_BYTES: usize = 784;
pub const MAX_MESSAGES: usize = 112;
pub const LANES: usize = 16;
pub const LANE_BYTES: usize = 128 << 10;
pub const PACKETS_OFFSET: usize = MAX_BLOCKS * MAX_RANKS * 8;
pub const PACKET_BYTES: usize = 16;
pub const HEADER_PACKETS: usize = 8;
pub const SHARE_ALIGNMENT: usize = 512;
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
    pub bytes: u64,
}

#[repr(C)]
pub struct Step {
    pub watch: Watch,
    pub arithmetic: Arithmetic,
    pub expected: u64,
    pub announced: u64,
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

const _: () = assert!(
    size_of::<Step>() == 2904 && size_of::<Collective>() == 384 && size_of::<Exchange>() == 3880,
    "cuda/ asserts the same sizes"
);
