//! All that the host and the kernels must agree on. `cargo test -p rsrun-kernels` writes `include/layouts.cuh` from it.

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::shared::shared;

/// As the GPU has it.
type Pointer = u64;

shared! {
    /// On one node. One warp has a thread for each.
    const MAX_RANKS: usize = 32;
    const MAX_BLOCKS: usize = 64;
    const WORK_THREADS: usize = 512;
    /// The most that a block of a small call has.
    const SMALL_THREADS: usize = 1024;
    /// The calls in one kernel.
    const MAX_FUSED: usize = 128;
    /// For all those calls and ranks together. A kernel's parameter must be shorter than 32 KiB.
    const MAX_FUSED_OFFERS: usize = 1024;
    /// For each block that runs an algorithm file.
    const SCRATCH_BYTES: usize = 1 << 20;
    /// Of an algorithm file that runs in packets.
    const TABLE_BYTES: usize = 12 << 10;
    const MAX_MESSAGES: usize = 112;
    const LANES: usize = 32;
    const LANE_BYTES: usize = 128 << 10;
    /// In an inbox, the packets follow the barriers' flags.
    const PACKETS_OFFSET: usize = MAX_BLOCKS * MAX_RANKS * 8;
    const PACKET_BYTES: usize = 16;
    /// A header's packets come first in a slot, and take a whole cache line.
    const HEADER_PACKETS: usize = 8;
    const UNREACHABLE: u64 = u64::MAX;
    /// What a free flag carries.
    const NO_SIGNATURE: u64 = 0;
    const MESSAGE_SIGNATURE: u64 = 15 << 60;
    const CHANNEL_BITS: u32 = 8;
    /// Among those bits: the message's buffer is as the receiver addresses it, who then reads it there.
    const OFFERED: u64 = 1 << 7;
    /// A peer is its place on this node, or else this plus its rank.
    const DISTANT: u32 = MAX_RANKS as u32;
    /// Values of [`PeerError::cause`].
    const MISMATCH: u64 = 1;
    const LOST: u64 = 2;
    ---
    /// How a large call is spread over the ranks.
    enum Pattern: u32 {
        /// Each sender gives each receiver a block.
        Pairs,
        /// Every rank gives all the same block.
        Gathers,
        /// Each rank makes its share of the result, and gives that to the receivers.
        Shares,
    }

    enum Storage: u8 {
        InInput,
        InOutput,
        InScratch,
        ToPeer,
        FromPeer,
    }

    /// How `rsrun tune` writes a whole number.
    enum NumberEncoding: u32 {
        Integer8,
        Integer32,
        Integer64,
        Float16,
        BrainFloat16,
        Float32,
        Float64,
    }
    ---
    /// For the whole context. They are in device memory, because not every bus has atomics.
    struct TraceCounters {
        waited: u64,
        waits: u64,
        taken: u32,
    }

    /// For one communicator, in device memory, so that a replayed graph counts on.
    struct Journal {
        calls: u32,
        messages: u32,
        call_began: u64,
        step_began: u64,
        step_ended: u64,
    }

    struct TraceTarget: Clone Copy Default {
        /// In host memory, and followed by its slots. It is null if not even waits are tallied.
        ring: Pointer as "RingHeader*",
        counters: Pointer as "TraceCounters*",
        journal: Pointer as "Journal*",
        communicator: u64,
        /// Of the call.
        bytes: u64,
        /// A power of two, or 0 unless the call is traced.
        slots: u32,
        member: u32,
        ranks: u32,
        operation: u16,
        venue: u16,
    }

    struct Mark: Clone Copy {
        trace: TraceTarget,
        /// How many it closes, or 0 if it opens one.
        calls: u32,
        /// For so many calls it counts in the tally.
        weight: u32,
    }

    struct PeerError {
        cause: AtomicU64,
        peer: AtomicU64,
        /// The signatures of the two calls.
        ours: AtomicU64,
        theirs: AtomicU64,
    }

    /// In host memory, so that the host can read and write it without CUDA.
    struct HostStatus {
        aborted: AtomicU32,
        /// A bit for each peer that will send no more.
        gone: AtomicU32,
        /// The last is for all peers on other nodes.
        errors: [PeerError; MAX_RANKS + 1],
    }

    /// In the rank's own device memory, and all zeros at first. Whatever changes from call to call is here and not in a
    /// kernel's parameter, so that a captured graph can be replayed.
    struct KernelState {
        /// After an abort, no later kernel may touch a buffer or tell a peer anything. The host sets it too.
        dead: u32,
        started: u32,
        finished: u32,
        gate: u32,
        calls: [u32; MAX_BLOCKS],
        barriers: [u64; MAX_BLOCKS],
    }

    /// What every kernel that waits needs.
    struct Control: Clone Copy Default {
        status: Pointer as "HostStatus*",
        state: Pointer as "KernelState*",
        trace: TraceTarget,
    }

    /// A stream waits for all 64 bits of `set` or `delivered`. The host sets their upper halves to let it through for good.
    struct Flag align(64) {
        set: AtomicU32,
        set_upper: AtomicU32,
        /// On a free flag: what filled the slot has left for the other node.
        delivered: AtomicU32,
        delivered_upper: AtomicU32,
        /// Of the call that filled the slot.
        signature: AtomicU64,
        /// In the slot.
        bytes: AtomicU64,
        /// If not 0, the slot is unused and the message is to be read here.
        address: AtomicU64,
    }

    /// One direction to one peer. Each of its lanes has a slot in the receiver's inbox, and a flag on each side.
    struct MessageChannel: Clone Copy Default {
        lanes: Pointer as "u8*",
        awaited: Pointer as "Flag*",
        signalled: Pointer as "Flag*",
        /// See [`DISTANT`].
        peer: u32,
        rank: u16,
        sends: bool,
        /// How many work on its messages. It divides [`LANES`].
        blocks: u8,
    }

    struct Arithmetic: Clone Copy Default {
        data_type: u32,
        op: u32 as "Operator",
        /// If null, the factor is in `factor`.
        factor_address: Pointer as "const void*",
        factor: u64,
    }

    struct ByteCopy: Clone Copy Default {
        into: Pointer as "u8*",
        from: Pointer as "const u8*",
        bytes: u64,
    }

    /// Combines the sources in their order, and stores the result in every target.
    struct Fold: Default {
        bytes: u64,
        source_count: u16,
        target_count: u16,
        /// Which source to multiply by the factor, or -1.
        scaled_source: i32,
        sources: [Pointer; MAX_RANKS] as "const u8*",
        targets: [Pointer; MAX_RANKS] as "u8*",
    }

    struct Work {
        fold: Fold,
        copy_count: u32,
        /// So many of the first copies multiply by the factor.
        scaled_copies: u32,
        longest_copy: u64,
        copies: [ByteCopy; 2 * MAX_RANKS],
    }

    struct StepPeer: Clone Copy Default {
        /// Null at the rank itself, and past the last.
        awaited: Pointer as "Flag*",
        signalled: Pointer as "Flag*",
        /// In bytes.
        sent: u64,
        received: u64,
    }

    struct StreamStep {
        control: Control,
        arithmetic: Arithmetic,
        /// The signature on each awaited flag.
        expected: u64,
        /// The signature for each signalled flag.
        announced: u64,
        /// Whether it is the call's first step, and its last.
        opens: u32,
        closes: u32,
        peers: [StepPeer; MAX_RANKS],
        work: Work,
    }

    struct Collective {
        control: Control,
        arithmetic: Arithmetic,
        signature: u64,
        input: Pointer as "const u8*",
        output: Pointer as "u8*",
        /// Of one block.
        bytes: u64,
        /// Between the blocks for different receivers, or 0 if they get the same.
        input_stride: u64,
        /// Between the blocks from different senders, or 0 if they make one.
        output_stride: u64,
        /// A bit for each rank.
        senders: u32,
        receivers: u32,
        rank: u32,
        ranks: u32,
        pattern: Pattern,
        /// Whether the input is multiplied by the factor.
        scales: u32,
        packets_per_slot: u32,
        staging_offset: u32,
        /// What a block takes through the inboxes.
        chunk_bytes: u32,
        chunks: u32,
        /// How far apart the chunks are in an inbox.
        slot_bytes: u32,
        share_bytes: u64,
        /// A rank that has no share, if it is one of the ranks.
        shareless: u32,
        /// For a small call: each word has an owner, which makes that part of the result for all receivers.
        is_two_shot: u32,
        /// Each holds the barriers' flags, the packets, and from `staging_offset` the chunks.
        inboxes: [Pointer; MAX_RANKS] as "u8*",
    }

    /// One of several small calls.
    struct FusedCall: Clone Copy Default {
        input: Pointer as "const u8*",
        output: Pointer as "u8*",
        bytes: u32,
        /// How many words of 8 bytes the calls before it take.
        first_word: u32,
    }

    /// The calls take the place of the collective's buffers, and their words follow each other in its bytes.
    struct Fused {
        collective: Collective,
        count: u64,
        calls: [FusedCall; MAX_FUSED],
    }

    /// This rank's buffers as one rank addresses them. Either every rank's `input` is [`UNREACHABLE`], or none.
    struct Offer: Clone Copy Default {
        input: u64,
        output: u64,
    }

    struct Large {
        collective: Collective,
        offers: [Offer; MAX_RANKS],
    }

    /// One of several calls of any kinds and sizes. The fields replace the collective's.
    struct GroupCall: Clone Copy Default {
        arithmetic: Arithmetic,
        input: Pointer as "const u8*",
        output: Pointer as "u8*",
        bytes: u64,
        share_bytes: u64,
        senders: u32,
        receivers: u32,
        chunk_bytes: u32,
        chunks: u32,
        /// Of a large call, the blocks that work on it. The first block follows the last.
        first_block: u16,
        blocks: u16,
        /// Of a small call, how many warps and packets those before it take.
        first_warp: u32,
        first_packet: u32,
        pattern: u8,
        scales: u8,
        shareless: u8,
        is_two_shot: u8,
        has_input_stride: u8,
        has_output_stride: u8,
    }

    /// The large calls come first.
    struct FusedGroup {
        collective: Collective,
        count: u32,
        large_count: u32,
        /// That the small calls take together.
        warps: u32,
        calls: [GroupCall; MAX_FUSED],
        /// By large call and rank. They are moved up to the last call, so that a launch copies only what is used.
        offers: [Offer; MAX_FUSED_OFFERS],
    }

    /// Copies the buffers of several calls into one, or back. Each block of that has the same block of every call.
    struct Pack {
        state: Pointer as "const KernelState*",
        packed: Pointer as "u8*",
        block_bytes: u32,
        blocks: u32,
        unpacks: u32,
        calls: [FusedCall; MAX_FUSED],
    }

    /// Its pieces take the channel's lanes in turn.
    struct Message: Clone Copy Default {
        buffer: Pointer as "u8*",
        /// The size, shifted left by [`CHANNEL_BITS`], and below it the channel's index.
        packed: u64,
    }

    struct Exchange {
        control: Control,
        message_count: u64,
        /// The part of each message that this launch is for.
        first_byte: u64,
        last_byte: u64,
        channels: [MessageChannel; 2 * MAX_RANKS],
        messages: [Message; MAX_MESSAGES],
    }

    /// A block of the program's buffer, and its place in a slot.
    struct Row: Clone Copy Debug {
        block: u32,
        row: u32,
    }

    /// Copies a slice of some blocks to or from a slot. That has a region for each worker, with a part of each row.
    struct RowCopy: Clone Copy Default {
        /// Where the slice starts in the first block.
        buffer: Pointer as "u8*",
        slot: Pointer as "u8*",
        /// If null, only the first block is copied, and has `only_row`.
        rows: Pointer as "const Row*",
        block_bytes: u64,
        slice_bytes: u32,
        part_bytes: u32,
        region_bytes: u32,
        row_count: u32,
        only_row: u32,
        fills_slot: u32,
    }

    /// Hands one slot to the workers, waits until they are done with one, and copies. Each of the three may be absent.
    struct ProxyStep: Clone Copy Default {
        control: Control,
        /// This rank's word for the first worker. Those for the others follow at intervals of [`MAX_RANKS`].
        posted: Pointer as "u64*",
        signature: u64,
        workers: u32,
        /// A bit for each rank of the node.
        neighbours: u32,
        done: Pointer as "Flag*",
        copy: RowCopy,
    }

    struct Operand align(8): Clone Copy {
        /// Of the chunk, or among the round's messages with the peer.
        index: u32,
        storage: Storage,
        peer: u8,
        /// It is a partial result, which has the type to compute in.
        is_wide: bool,
        padding: u8,
    }

    struct Move {
        into: Operand,
        first_source: u32,
        source_count: u32,
    }

    /// A round's sends, or its folds.
    struct HalfRound {
        first_move: u32,
        move_count: u32,
        sends: u32,
        reduces: u32,
        messages: [u32; MAX_RANKS],
    }

    /// An algorithm file for a small call. Here an operand's index counts the whole call's messages with the peer.
    struct PacketPlan {
        /// Its bytes are those of a chunk.
        collective: Collective,
        scratch: Pointer as "u64*",
        /// The halves, the moves and the sources follow each other.
        tables: Pointer as "const u64*",
        half_count: u32,
        move_count: u32,
        table_words: u32,
        /// How many words a partial result has for each word of the input.
        widening: u32,
        /// The same for the room that each message has.
        message_widening: u32,
        words_per_block: u32,
    }

    struct Plan {
        control: Control,
        arithmetic: Arithmetic,
        signature: u64,
        input: Pointer as "u8*",
        output: Pointer as "u8*",
        scratch: Pointer as "u8*",
        halves: Pointer as "const HalfRound*",
        moves: Pointer as "const Move*",
        sources: Pointer as "const Operand*",
        /// In elements, as is the slice.
        chunk: u64,
        slice: u32,
        /// Of an element.
        size: u32,
        wide_size: u32,
        half_count: u32,
        ranks: u32,
        partial_chunks: u32,
        /// If not 0, the input is read from a copy in scratch memory, after the partial results.
        staged_chunks: u32,
        scales: u32,
        from: [MessageChannel; MAX_RANKS],
        to: [MessageChannel; MAX_RANKS],
    }
}
