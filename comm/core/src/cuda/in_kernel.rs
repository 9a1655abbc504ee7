//! A collective as one kernel that spins for its peers.

use rsrun_kernels::cuda::{self as abi, MAX_FUSED, MAX_RANKS, Pattern, UNREACHABLE};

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
const ONE_SHOT_BYTES: usize = 4 << 20;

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
    if bytes <= small_limit(ranks) {
        collective.is_two_shot = shots.map_or(suits_two_shots(call, bytes, ranks), |shots| shots == Shots::Two).into();
        // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
        return unsafe { launch_small(kernels.small, layout, bytes, &collective, call.stream) };
    }
    // Two ranks send as much in one shot as in two, and pass one barrier less. They must then use the inboxes.
    let suits_one_shot = ranks == 2 && bytes <= ONE_SHOT_BYTES && matches!(layout.reach, Reach::None | Reach::Exported);
    let is_one_shot =
        call.collective == Collective::AllReduce && shots.map_or(suits_one_shot, |shots| shots == Shots::One);
    if is_one_shot {
        collective.pattern = Pattern::Pairs;
    }
    // With a share of its own, a root would send or receive nearly twice as much as in a ring.
    let shareless = call.collective.root().filter(|_| collective.pattern == Pattern::Shares && ranks > 2);
    if let Some(root) = shareless {
        collective.shareless = root as u32;
        if !call.collective.reduces() {
            collective.receivers &= !(1 << root);
            if peer_memory.rank == root && call.input != call.output {
                // SAFETY: as the caller promises.
                unsafe { cuda!(cuMemcpyAsync(call.output as u64, call.input as u64, bytes, call.stream.0 as _)) }?;
            }
        }
    }
    let owners = if collective.pattern == Pattern::Shares { ranks - usize::from(shareless.is_some()) } else { 1 };
    let part = bytes.div_ceil(owners);
    let blocks = (part * ranks).div_ceil(BYTES_PER_BLOCK).min(layout.blocks);
    let chunks = part.div_ceil(blocks * STEP_BYTES / ranks.next_power_of_two());
    collective.chunks = chunks as u32;
    collective.chunk_bytes = part.div_ceil(blocks * chunks).next_multiple_of(SHARE_ALIGNMENT) as u32;
    collective.share_bytes = part.next_multiple_of(SHARE_ALIGNMENT) as u64;
    let offers = (!is_one_shot).then(|| offers(peer_memory, call, origin.is_captured)).flatten();
    let offers = offers.unwrap_or([abi::Offer { input: UNREACHABLE, output: UNREACHABLE }; _]);
    // SAFETY: as above.
    unsafe { kernels.large.launch((blocks, 1), &abi::Large { collective, offers }, call.stream) }
}

/// For a small call. The second trip takes less time than sending so much would.
fn suits_two_shots(call: &Call, bytes: usize, ranks: usize) -> bool {
    call.collective == Collective::AllReduce && ranks > 2 && bytes * (ranks - 1) > 256 << 10
}

/// How many of the first calls can run as one.
pub fn count_fusable(layout: &GpuLayout, calls: &[Call]) -> usize {
    let kind = |call: &Call| (call.collective, call.data_type, call.reduction.operator);
    let mut bytes = 0;
    let fits = |call: &&Call| {
        bytes += call.bytes().next_multiple_of(8);
        call.count > 0 && bytes <= small_limit(layout.ranks) && kind(call) == kind(&calls[0])
    };
    calls.iter().take(MAX_FUSED).take_while(fits).count()
}

/// They run in the first one's stream, and with its factor.
///
/// # Safety
/// As for [`run`], and [`count_fusable`] must count all of them.
pub unsafe fn run_fused(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: Origin) -> Result<()> {
    let collective = describe(peer_memory, &calls[0], origin);
    let mut fused = abi::Fused { collective, count: calls.len() as u64, calls: [abi::FusedCall::default(); MAX_FUSED] };
    let mut words = 0;
    for (entry, call) in fused.calls.iter_mut().zip(calls) {
        let bytes = call.bytes() as u32;
        *entry = abi::FusedCall { input: call.input as u64, output: call.output as u64, bytes, first_word: words };
        words += bytes.div_ceil(8);
    }
    fused.collective.bytes = 8 * u64::from(words);
    fused.collective.is_two_shot = suits_two_shots(&calls[0], 8 * words as usize, peer_memory.layout.ranks).into();
    // SAFETY: as the caller promises.
    unsafe { launch_small(kernels.fused, &peer_memory.layout, 8 * words as usize, &fused, calls[0].stream) }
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
unsafe fn launch_small<P>(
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

fn offers(peer_memory: &PeerMemory, call: &Call, is_captured: bool) -> Option<[abi::Offer; MAX_RANKS]> {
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
        share_bytes: 0,
        shareless: ranks as u32,
        is_two_shot: 0,
        inboxes: std::array::from_fn(|rank| peer_memory.inboxes.get(rank).copied().unwrap_or(0)),
    }
}
