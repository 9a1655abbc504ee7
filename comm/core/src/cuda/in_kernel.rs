//! A collective as one kernel that spins for its peers.

use rsrun_kernels::cuda::{self as abi, MAX_RANKS, Pattern, SMALL_THREADS, UNREACHABLE};

use super::inbox::{SHARE_ALIGNMENT, STEP_BYTES, packets_per_slot, small_limit, staging_offset};
use super::layout::Reach;
use super::memory::is_open_to_peers;
use super::module::Kernels;
use super::parameters::{arithmetic, signature};
use super::peer_memory::PeerMemory;
use crate::{Call, Collective, Result};

/// Less than this is not worth another block of threads.
const BYTES_PER_BLOCK: usize = 16 << 10;
const ONE_SHOT_BYTES: usize = 4 << 20;

/// # Safety
/// The call's buffers and stream must be valid on the communicator's GPU.
pub unsafe fn run(peer_memory: &PeerMemory, kernels: &Kernels, call: &Call) -> Result<()> {
    let layout = &peer_memory.layout;
    let mut collective = describe(peer_memory, call);
    let ranks = layout.ranks;
    let bytes = collective.bytes as usize;
    if bytes <= small_limit(ranks) {
        let blocks = 1 + bytes.div_ceil(8 * SMALL_THREADS).min(layout.small_blocks);
        // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
        return unsafe { kernels.small.launch((blocks, 1), &collective, call.stream) };
    }
    // Two ranks send as much in one shot as in two, and pass one barrier less. They must then use the inboxes.
    let is_one_shot = call.collective == Collective::AllReduce
        && ranks == 2
        && bytes <= ONE_SHOT_BYTES
        && matches!(layout.reach, Reach::None | Reach::Registered);
    if is_one_shot {
        collective.pattern = Pattern::Pairs;
    }
    let part = if collective.pattern == Pattern::Shares { bytes.div_ceil(ranks) } else { bytes };
    let blocks = (part * ranks).div_ceil(BYTES_PER_BLOCK).min(layout.blocks);
    let chunks = part.div_ceil(blocks * STEP_BYTES / ranks.next_power_of_two());
    collective.chunks = chunks as u32;
    collective.chunk_bytes = part.div_ceil(blocks * chunks).next_multiple_of(SHARE_ALIGNMENT) as u32;
    collective.share_bytes = part.next_multiple_of(SHARE_ALIGNMENT) as u64;
    let offers = offers(peer_memory, call)
        .filter(|_| !is_one_shot)
        .unwrap_or([abi::Offer { input: UNREACHABLE, output: UNREACHABLE }; _]);
    // SAFETY: as above.
    unsafe { kernels.large.launch((blocks, 1), &abi::Large { collective, offers }, call.stream) }
}

/// Only exchanges the call's headers.
///
/// # Safety
/// The stream must be valid on the communicator's GPU.
pub unsafe fn compare(peer_memory: &PeerMemory, kernels: &Kernels, call: &Call) -> Result<()> {
    let headers = abi::Collective { control: peer_memory.untraced_control(), bytes: 0, ..describe(peer_memory, call) };
    // SAFETY: as the caller promises. The first block touches no buffer.
    unsafe { kernels.small.launch((1, 1), &headers, call.stream) }
}

fn offers(peer_memory: &PeerMemory, call: &Call) -> Option<[abi::Offer; MAX_RANKS]> {
    // Peers do not know this rank's factor, and in an all-to-all in place they would read what it overwrites.
    if call.reduction.factor.is_some() || call.collective == Collective::AllToAll && call.input == call.output {
        return None;
    }
    let addresses = |buffer: usize| match peer_memory.layout.reach {
        Reach::None => None,
        Reach::Registered if buffer != 0 => peer_memory.registry.as_ref()?.addresses(buffer),
        Reach::Allocations if buffer != 0 && !is_open_to_peers(buffer) => None,
        _ => Some([buffer as u64; MAX_RANKS]),
    };
    let inputs = addresses(call.input)?;
    let outputs = addresses(call.output)?;
    Some(std::array::from_fn(|rank| abi::Offer { input: inputs[rank], output: outputs[rank] }))
}

fn describe(peer_memory: &PeerMemory, call: &Call) -> abi::Collective {
    let ranks = peer_memory.layout.ranks;
    let bytes = (call.count * call.data_type.size()) as u64;
    let all = u32::MAX >> (MAX_RANKS - ranks);
    let (pattern, senders, receivers, input_stride, output_stride) = match call.collective {
        Collective::AllReduce => (Pattern::Shares, all, all, 0, 0),
        Collective::Reduce { root } => (Pattern::Shares, all, 1 << root, 0, 0),
        Collective::Broadcast { root } => (Pattern::Shares, 1 << root, all, 0, 0),
        Collective::AllGather => (Pattern::Gathers, all, all, 0, bytes),
        Collective::ReduceScatter => (Pattern::Pairs, all, all, bytes, 0),
        Collective::AllToAll => (Pattern::Pairs, all, all, bytes, bytes),
        Collective::Gather { root } => (Pattern::Pairs, all, 1 << root, 0, bytes),
        Collective::Scatter { root } => (Pattern::Pairs, 1 << root, all, bytes, 0),
    };
    abi::Collective {
        control: peer_memory.control_for(call),
        arithmetic: arithmetic(call),
        signature: signature(call),
        input: call.input as u64,
        output: call.output as u64,
        bytes,
        input_stride,
        output_stride,
        senders,
        receivers,
        rank: peer_memory.rank as u32,
        ranks: ranks as u32,
        pattern,
        scales: call.reduction.factor.is_some().into(),
        packets_per_slot: packets_per_slot(ranks) as u32,
        staging_offset: staging_offset(ranks) as u32,
        chunk_bytes: 0,
        chunks: 0,
        share_bytes: 0,
        inboxes: std::array::from_fn(|rank| peer_memory.inboxes.get(rank).copied().unwrap_or(0)),
    }
}
