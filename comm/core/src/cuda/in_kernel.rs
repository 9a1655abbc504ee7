//! A collective as one kernel that spins for its peers.

use rsrun_kernels::cuda::{self as abi, MAX_RANKS, Pattern, UNREACHABLE};

use super::driver::cuda;
use super::inbox::{SHARE_ALIGNMENT, STEP_BYTES, aligned_share, packets_per_slot, small_limit, staging_offset};
use super::layout::{GpuLayout, Reach, USUAL_SMALL_THREADS};
use super::memory::is_open_to_peers;
use super::module::{Kernel, Kernels};
use super::parameters::{CallContext, arithmetic};
use super::peer_memory::PeerMemory;
use crate::{Call, Collective, Result, Stream};

/// Less than this is not worth another block of threads.
const BYTES_PER_BLOCK: usize = 16 << 10;
pub const WARP_THREADS: usize = 32;
const PAIR_ONE_SHOT_BYTES: usize = 4 << 20;
pub const NO_OFFER: abi::Offer = abi::Offer { input: UNREACHABLE, output: UNREACHABLE };

/// In how many rounds an all-reduce runs.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Shots {
    /// Each rank sends everything to all, and reduces everything.
    One,
    /// Each rank reduces a share, and sends the result to all.
    Two,
}

/// Without `shots`, the size decides.
///
/// # Safety
/// The call's buffers and stream must be valid on the communicator's GPU.
pub unsafe fn run(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    call: &Call,
    origin: CallContext,
    shots: Option<Shots>,
) -> Result<()> {
    let layout = &peer_memory.layout;
    let mut collective = describe(peer_memory, call, origin);
    let ranks = layout.ranks;
    let bytes = collective.bytes as usize;
    if is_small(call, ranks) {
        choose_shots(&mut collective, call, shots);
        // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
        return unsafe { launch_small(kernels.small, layout, small_threads(&collective), &collective, call.stream) };
    }
    // Two ranks send as much in one shot as in two, and pass one barrier less. They must then use the inboxes.
    let suits_one_shot =
        ranks == 2 && bytes <= PAIR_ONE_SHOT_BYTES && matches!(layout.reach, Reach::None | Reach::Exported);
    let is_one_shot =
        call.collective == Collective::AllReduce && shots.map_or(suits_one_shot, |shots| shots == Shots::One);
    if is_one_shot {
        collective.pattern = Pattern::Pairs;
    }
    exempt_root(&mut collective, call);
    let blocks = useful_blocks(&collective).min(layout.blocks);
    cut(&mut collective, blocks);
    let offers = (!is_one_shot).then(|| offers(peer_memory, call, origin.is_captured)).flatten();
    let large = abi::Large { collective, offers: offers.unwrap_or([NO_OFFER; _]) };
    // SAFETY: as above.
    unsafe {
        copy_at_root(&large.collective, call)?;
        kernels.large.launch((blocks, 1), &large, call.stream)
    }
}

pub fn is_small(call: &Call, ranks: usize) -> bool {
    call.bytes() <= small_limit(ranks)
}

/// For a small call. One shot puts the buffer on a link once for each peer, which is more than a ring does unless there
/// is one peer, or only one word to share.
pub fn choose_shots(collective: &mut abi::Collective, call: &Call, shots: Option<Shots>) {
    let suits_two = collective.pattern == Pattern::Shares && collective.ranks > 2 && collective.bytes > 8;
    if shots.map_or(suits_two, |shots| shots == Shots::Two) {
        collective.is_two_shot = 1;
        exempt_root(collective, call);
        collective.share_bytes = share_bytes(collective).next_multiple_of(8) as u64;
    }
}

/// How many a small call has work for. See `item_count` in kernels/cuda.
pub fn small_threads(collective: &abi::Collective) -> usize {
    match collective.is_two_shot {
        0 => collective.bytes.div_ceil(8) as usize,
        _ => owners(collective) * (collective.share_bytes as usize / 8).next_multiple_of(WARP_THREADS),
    }
}

/// With a share of its own, a root would send or receive nearly twice as much as in a ring.
pub fn exempt_root(collective: &mut abi::Collective, call: &Call) {
    if let Some(root) = call.collective.root().filter(|_| collective.pattern == Pattern::Shares && collective.ranks > 2)
    {
        collective.shareless = root as u32;
        if !call.collective.reduces() {
            collective.receivers &= !(1 << root);
        }
    }
}

/// A large broadcast gives nothing to a root that has no share.
///
/// # Safety
/// As for [`run`].
pub unsafe fn copy_at_root(collective: &abi::Collective, call: &Call) -> Result<()> {
    if collective.shareless != collective.rank || call.collective.reduces() || call.input == call.output {
        return Ok(());
    }
    // SAFETY: as the caller promises.
    unsafe { cuda!(cuMemcpyAsync(call.output as u64, call.input as u64, call.bytes(), call.stream.0 as _)) }
}

fn owners(collective: &abi::Collective) -> usize {
    (collective.ranks - u32::from(collective.shareless < collective.ranks)) as usize
}

/// How much of a block one rank is in charge of.
pub fn share_bytes(collective: &abi::Collective) -> usize {
    let bytes = collective.bytes as usize;
    if collective.pattern == Pattern::Shares { bytes.div_ceil(owners(collective)) } else { bytes }
}

pub fn useful_blocks(collective: &abi::Collective) -> usize {
    (share_bytes(collective) * collective.ranks as usize).div_ceil(BYTES_PER_BLOCK)
}

/// Divides a large call among the ranks, and among so many blocks of threads on each.
pub fn cut(collective: &mut abi::Collective, blocks: usize) {
    let share = aligned_share(share_bytes(collective));
    let chunks = share.div_ceil(blocks * STEP_BYTES / collective.ranks.next_power_of_two() as usize);
    collective.share_bytes = share as u64;
    collective.chunks = chunks as u32;
    collective.chunk_bytes = share.div_ceil(blocks * chunks).next_multiple_of(SHARE_ALIGNMENT) as u32;
    collective.slot_bytes = collective.chunk_bytes;
}

/// Only exchanges the call's headers.
///
/// # Safety
/// The stream must be valid on the communicator's GPU.
pub unsafe fn compare(peer_memory: &PeerMemory, kernels: &Kernels, signature: u64, stream: Stream) -> Result<()> {
    let origin = CallContext { signature, control: peer_memory.untraced_control(), is_captured: false };
    let headers = describe(peer_memory, &Call::on_bytes(Collective::AllReduce, 0, 0, 0), origin);
    // SAFETY: as the caller promises. The first block touches no buffer.
    unsafe { launch_small(kernels.small, &peer_memory.layout, 0, &headers, stream) }
}

/// With the `wanted` threads, if there can be so many.
///
/// # Safety
/// As for [`Kernel::launch`].
pub unsafe fn launch_small<P>(
    kernel: Kernel,
    layout: &GpuLayout,
    wanted: usize,
    parameter: &P,
    stream: Stream,
) -> Result<()> {
    let each = wanted.div_ceil(layout.small_blocks).next_multiple_of(WARP_THREADS);
    let threads = each.clamp(USUAL_SMALL_THREADS, layout.small_threads);
    let blocks = 1 + wanted.div_ceil(threads).min(layout.small_blocks);
    // SAFETY: as the caller promises.
    unsafe { kernel.with_threads(threads).launch((blocks, 1), parameter, stream) }
}

pub fn offers(peer_memory: &PeerMemory, call: &Call, is_captured: bool) -> Option<[abi::Offer; MAX_RANKS]> {
    // Peers do not know this rank's factor, and in an all-to-all in place they would read what it overwrites.
    if call.reduction.factor.is_some() || call.collective == Collective::AllToAll && call.input == call.output {
        return None;
    }
    let [inputs, outputs] = call.collective.blocks(peer_memory.rank, peer_memory.layout.ranks);
    // How much of each buffer the peers touch.
    let (inputs, outputs) = match call.collective {
        Collective::AllGather | Collective::Gather { .. } => (0, outputs),
        Collective::ReduceScatter | Collective::AllToAll | Collective::Scatter { .. } => (inputs, 0),
        Collective::AllReduce | Collective::Reduce { .. } | Collective::Broadcast { .. } => (inputs, outputs),
    };
    let addresses = |buffer: usize, blocks: usize| match peer_memory.layout.reach {
        Reach::None => None,
        Reach::Exported if blocks > 0 => {
            peer_memory.registry.as_ref()?.addresses(buffer, blocks * call.bytes(), is_captured)
        }
        Reach::Allocations if blocks > 0 && !is_open_to_peers(buffer) => None,
        _ => Some([buffer as u64; MAX_RANKS]),
    };
    let (inputs, outputs) = addresses(call.input, inputs).zip(addresses(call.output, outputs))?;
    Some(std::array::from_fn(|rank| abi::Offer { input: inputs[rank], output: outputs[rank] }))
}

pub fn describe(peer_memory: &PeerMemory, call: &Call, origin: CallContext) -> abi::Collective {
    let ranks = peer_memory.layout.ranks;
    let bytes = call.bytes() as u64;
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
        control: origin.control,
        arithmetic: arithmetic(call),
        signature: origin.signature,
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
        slot_bytes: 0,
        share_bytes: 0,
        shareless: ranks as u32,
        is_two_shot: 0,
        inboxes: std::array::from_fn(|rank| peer_memory.inboxes.get(rank).copied().unwrap_or(0)),
    }
}
