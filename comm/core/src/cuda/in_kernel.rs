//! A collective as one kernel that spins for its peers.

use rsrun_kernels::cuda::{self as abi, MAX_RANKS, Pattern, UNREACHABLE};
use rsrun_plan::ONE_SHOT_BYTES;

use super::driver::cuda;
use super::inbox::{SHARE_ALIGNMENT, STEP_BYTES, packets_per_slot, small_limit, staging_offset};
use super::layout::{GpuLayout, Reach, USUAL_SMALL_THREADS};
use super::memory::is_open_to_peers;
use super::module::{Kernel, Kernels};
use super::parameters::{Origin, arithmetic};
use super::peer_memory::PeerMemory;
use crate::{Call, Collective, Result, Stream};

/// Less than this is not worth another block of threads.
const BYTES_PER_BLOCK: usize = 16 << 10;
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
    origin: Origin,
    shots: Option<Shots>,
) -> Result<()> {
    let layout = &peer_memory.layout;
    let mut collective = describe(peer_memory, call, origin);
    let ranks = layout.ranks;
    let bytes = collective.bytes as usize;
    if is_small(call, ranks) {
        choose_shots(&mut collective, call, shots);
        // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
        return unsafe { launch_small(kernels.small, layout, bytes, &collective, call.stream) };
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
    let blocks = useful_blocks(&collective, bytes).min(layout.blocks);
    let abi::LargeCall { share_bytes, chunk_bytes, chunks, .. } = cut(&collective, call, blocks);
    let collective = abi::Collective { share_bytes, chunk_bytes, chunks, slot_bytes: chunk_bytes, ..collective };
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

/// For a small call. In one shot, a link may carry the buffer once for each peer.
pub fn choose_shots(collective: &mut abi::Collective, call: &Call, shots: Option<Shots>) {
    let peers = collective.ranks as usize - 1;
    let suits_two =
        collective.pattern == Pattern::Shares && peers > 1 && collective.bytes as usize * peers > ONE_SHOT_BYTES;
    if shots.map_or(suits_two, |shots| shots == Shots::Two) {
        collective.is_two_shot = 1;
        exempt_root(collective, call);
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

/// How much of a block of so many bytes one rank is in charge of.
pub fn share_bytes(collective: &abi::Collective, bytes: usize) -> usize {
    let owners = collective.ranks - u32::from(collective.shareless < collective.ranks);
    if collective.pattern == Pattern::Shares { bytes.div_ceil(owners as usize) } else { bytes }
}

pub fn useful_blocks(collective: &abi::Collective, bytes: usize) -> usize {
    (share_bytes(collective, bytes) * collective.ranks as usize).div_ceil(BYTES_PER_BLOCK)
}

/// Divides a large call among the ranks, and among so many blocks of threads on each.
pub fn cut(collective: &abi::Collective, call: &Call, blocks: usize) -> abi::LargeCall {
    let share = share_bytes(collective, call.bytes());
    let chunks = share.div_ceil(blocks * STEP_BYTES / collective.ranks.next_power_of_two() as usize);
    abi::LargeCall {
        input: call.input as u64,
        output: call.output as u64,
        bytes: call.bytes() as u64,
        share_bytes: share.next_multiple_of(SHARE_ALIGNMENT) as u64,
        chunk_bytes: share.div_ceil(blocks * chunks).next_multiple_of(SHARE_ALIGNMENT) as u32,
        chunks: chunks as u32,
        first_block: 0,
        blocks: blocks as u32,
    }
}

/// Only exchanges the call's headers.
///
/// # Safety
/// The stream must be valid on the communicator's GPU.
pub unsafe fn compare(peer_memory: &PeerMemory, kernels: &Kernels, signature: u64, stream: Stream) -> Result<()> {
    let origin = Origin { signature, control: peer_memory.untraced_control(), is_captured: false };
    let headers = describe(peer_memory, &Call::on_bytes(Collective::AllReduce, 0, 0, 0), origin);
    // SAFETY: as the caller promises. The first block touches no buffer.
    unsafe { launch_small(kernels.small, &peer_memory.layout, 0, &headers, stream) }
}

/// A thread for each word, if there can be so many.
///
/// # Safety
/// As for [`Kernel::launch`].
pub unsafe fn launch_small<P>(
    kernel: Kernel,
    layout: &GpuLayout,
    bytes: usize,
    parameter: &P,
    stream: Stream,
) -> Result<()> {
    let words = bytes.div_ceil(8);
    let threads =
        words.div_ceil(layout.small_blocks).next_multiple_of(32).clamp(USUAL_SMALL_THREADS, layout.small_threads);
    let blocks = 1 + words.div_ceil(threads).min(layout.small_blocks);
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

pub fn describe(peer_memory: &PeerMemory, call: &Call, origin: Origin) -> abi::Collective {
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
