//! The collectives of a group as one kernel, for the ranks of one node that wait in kernels.

use std::mem::offset_of;

use rsrun_kernels::cuda::{self as abi, MAX_FUSED, MAX_FUSED_OFFERS, WORK_THREADS};

use super::in_kernel::{self, NO_OFFER, WARP_THREADS};
use super::inbox::small_limit;
use super::module::Kernels;
use super::parameters::{CallContext, kind};
use super::peer_memory::PeerMemory;
use crate::{Call, Result};

/// A call gets more than an even part of the blocks only if it has this much for each.
const BYTES_PER_EXTRA_BLOCK: usize = 1 << 20;
/// The first packets of a slot are kept for the large calls' offers.
const OFFER_PACKETS: usize = 2 * MAX_FUSED;

/// How many of the first calls one kernel can take.
pub fn count_fusable(calls: &[Call], ranks: usize) -> usize {
    let calls = &calls[..calls.len().min(MAX_FUSED)];
    if are_small_and_alike(calls, ranks) { calls.len() } else { calls.len().min(MAX_FUSED_OFFERS / ranks) }
}

/// Whether they can run as one small call.
fn are_small_and_alike(calls: &[Call], ranks: usize) -> bool {
    calls.iter().all(|call| kind(call) == kind(&calls[0]) && call.reduction.factor.is_none())
        && 8 * calls.iter().map(words).sum::<usize>() <= small_limit(ranks)
}

fn words(call: &Call) -> usize {
    call.bytes().div_ceil(8)
}

/// They run in the first one's stream.
///
/// # Safety
/// As for [`in_kernel::run`], and [`count_fusable`] must count all of them.
pub unsafe fn run(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: CallContext) -> Result<()> {
    let run = if are_small_and_alike(calls, peer_memory.layout.ranks) { run_as_small_call } else { run_as_group };
    // SAFETY: as the caller promises.
    unsafe { run(peer_memory, kernels, calls, origin) }
}

unsafe fn run_as_small_call(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    calls: &[Call],
    origin: CallContext,
) -> Result<()> {
    let collective = in_kernel::describe(peer_memory, &calls[0], origin);
    let mut fused = abi::Fused { collective, count: calls.len() as u64, calls: [abi::FusedCall::default(); _] };
    let mut first_word = 0;
    for (entry, call) in fused.calls.iter_mut().zip(calls) {
        let bytes = call.bytes() as u32;
        *entry = abi::FusedCall { input: call.input as u64, output: call.output as u64, bytes, first_word };
        first_word += words(call) as u32;
    }
    fused.collective.bytes = 8 * u64::from(first_word);
    in_kernel::choose_shots(&mut fused.collective, &calls[0], None);
    let threads = in_kernel::small_threads(&fused.collective);
    // SAFETY: as the caller promises.
    unsafe { in_kernel::launch_small(kernels.fused, &peer_memory.layout, threads, &fused, calls[0].stream) }
}

unsafe fn run_as_group(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: CallContext) -> Result<()> {
    let layout = &peer_memory.layout;
    let stream = calls[0].stream;
    let mut by_size = calls.to_vec();
    by_size.sort_by_key(Call::bytes);
    let (small, large) = by_size.split_at(count_in_packets(&by_size, layout.ranks));
    let mut group = abi::FusedGroup {
        collective: in_kernel::describe(peer_memory, &calls[0], origin),
        count: calls.len() as u32,
        large_count: large.len() as u32,
        warps: 0,
        calls: [abi::GroupCall::default(); _],
        offers: [NO_OFFER; _],
    };

    let mut assigned = 0;
    for (index, call) in large.iter().enumerate() {
        let mut collective = in_kernel::describe(peer_memory, call, origin);
        in_kernel::exempt_root(&mut collective, call);
        let work = in_kernel::share_bytes(&collective) * layout.ranks;
        let wanted = (layout.blocks / large.len()).max(work / BYTES_PER_EXTRA_BLOCK).clamp(1, layout.blocks);
        let blocks = wanted.min(in_kernel::useful_blocks(&collective));
        in_kernel::cut(&mut collective, blocks);
        let first_block = (assigned % layout.blocks) as u16;
        group.calls[index] = abi::GroupCall { first_block, blocks: blocks as u16, ..own_fields(&collective) };
        group.collective.slot_bytes = group.collective.slot_bytes.max(collective.slot_bytes);
        assigned += blocks;
        if let Some(offers) = in_kernel::offers(peer_memory, call, origin.is_captured) {
            group.offers[index * layout.ranks..][..layout.ranks].copy_from_slice(&offers[..layout.ranks]);
        }
        // SAFETY: as the caller promises.
        unsafe { in_kernel::copy_at_root(&collective, &Call { stream, ..*call }) }?;
    }

    let mut first_packet = OFFER_PACKETS as u32;
    for (entry, call) in group.calls[large.len()..].iter_mut().zip(small) {
        let mut collective = in_kernel::describe(peer_memory, call, origin);
        in_kernel::choose_shots(&mut collective, call, None);
        *entry = abi::GroupCall { first_warp: group.warps, first_packet, ..own_fields(&collective) };
        group.warps += in_kernel::small_threads(&collective).div_ceil(WARP_THREADS) as u32;
        first_packet += words(call) as u32;
    }

    let blocks = assigned.max((group.warps as usize * WARP_THREADS).div_ceil(WORK_THREADS)).min(layout.blocks);
    let bytes = close_gap(&mut group, large.len() * layout.ranks);
    // SAFETY: as the caller promises, and all other addresses are the communicator's.
    unsafe { kernels.group.launch_with_prefix((blocks, 1), &group, bytes, stream) }
}

/// Moves the offers to where the kernel reads them, right after the last call. Returns where they end.
fn close_gap(group: &mut abi::FusedGroup, offers: usize) -> usize {
    let start = offset_of!(abi::FusedGroup, calls) + group.count as usize * size_of::<abi::GroupCall>();
    let bytes = size_of_val(&group.offers[..offers]);
    let whole = std::ptr::from_mut(group).cast::<u8>();
    // SAFETY: both ranges are within the group. Any bytes are valid for the unused calls that they overwrite.
    unsafe { whole.add(offset_of!(abi::FusedGroup, offers)).copy_to(whole.add(start), bytes) };
    start + bytes
}

/// How many of the first calls fit into a slot's packets together. The others count as large.
fn count_in_packets(calls: &[Call], ranks: usize) -> usize {
    let totals = calls.iter().scan(OFFER_PACKETS, |total, call| {
        *total += words(call);
        Some(*total)
    });
    totals.take_while(|&total| 8 * total <= small_limit(ranks)).count()
}

/// What differs between the calls of a group.
fn own_fields(collective: &abi::Collective) -> abi::GroupCall {
    abi::GroupCall {
        arithmetic: collective.arithmetic,
        input: collective.input,
        output: collective.output,
        bytes: collective.bytes,
        share_bytes: collective.share_bytes,
        senders: collective.senders,
        receivers: collective.receivers,
        chunk_bytes: collective.chunk_bytes,
        chunks: collective.chunks,
        pattern: collective.pattern as u8,
        scales: collective.scales as u8,
        shareless: collective.shareless as u8,
        is_two_shot: collective.is_two_shot as u8,
        has_input_stride: (collective.input_stride > 0).into(),
        has_output_stride: (collective.output_stride > 0).into(),
        ..abi::GroupCall::default()
    }
}
