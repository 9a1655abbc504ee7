//! The collectives of a group as few kernels: one for the small calls of each kind, and one for the large ones.

use rsrun_kernels::cuda::{self as abi, MAX_FUSED, MAX_FUSED_LARGE, MAX_FUSED_OFFERS};

use super::in_kernel::{self, NO_OFFER, is_small};
use super::inbox::{SHARE_ALIGNMENT, small_limit};
use super::layout::GpuLayout;
use super::module::Kernels;
use super::parameters::Origin;
use super::peer_memory::PeerMemory;
use crate::{Call, Result};

/// A call gets more than an even part of the blocks only if it has this much for each.
const BYTES_PER_EXTRA_BLOCK: usize = 256 << 10;

/// Calls of one kind can share a kernel.
fn kind(call: &Call, ranks: usize) -> impl Ord + use<> {
    let arithmetic = (call.data_type as u32, call.reduction.operator as u32);
    (call.count > 0, !is_small(call, ranks), call.collective.number(), call.collective.root(), arithmetic)
}

/// Puts the calls of one kind together. NCCL does not keep the order of a group's collectives either.
pub fn sort(layout: &GpuLayout, calls: &mut [Call]) {
    calls.sort_by_key(|call| kind(call, layout.ranks));
}

/// How many of the first calls can run as one.
pub fn count_fusable(layout: &GpuLayout, calls: &[Call]) -> usize {
    let alike = calls.iter().take_while(|call| kind(call, layout.ranks) == kind(&calls[0], layout.ranks));
    if is_small(&calls[0], layout.ranks) {
        let totals = alike.take(MAX_FUSED).scan(0, |total, call| {
            *total += call.bytes().next_multiple_of(8);
            Some(*total)
        });
        totals.take_while(|&total| total <= small_limit(layout.ranks)).count()
    } else if layout.uses_copy_engines {
        1
    } else {
        alike.take(MAX_FUSED_LARGE.min(MAX_FUSED_OFFERS / layout.ranks)).count()
    }
}

/// They run in the first one's stream, and with its factor.
///
/// # Safety
/// As for [`in_kernel::run`], and [`count_fusable`] must count all of them.
pub unsafe fn run(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: Origin) -> Result<()> {
    let run = if is_small(&calls[0], peer_memory.layout.ranks) { run_small } else { run_large };
    // SAFETY: as the caller promises.
    unsafe { run(peer_memory, kernels, calls, origin) }
}

unsafe fn run_small(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: Origin) -> Result<()> {
    let collective = in_kernel::describe(peer_memory, &calls[0], origin);
    let mut fused = abi::Fused { collective, count: calls.len() as u64, calls: [abi::FusedCall::default(); _] };
    let mut words = 0;
    for (entry, call) in fused.calls.iter_mut().zip(calls) {
        let bytes = call.bytes() as u32;
        *entry = abi::FusedCall { input: call.input as u64, output: call.output as u64, bytes, first_word: words };
        words += bytes.div_ceil(8);
    }
    fused.collective.bytes = 8 * u64::from(words);
    in_kernel::choose_shots(&mut fused.collective, &calls[0], None);
    // SAFETY: as the caller promises.
    unsafe { in_kernel::launch_small(kernels.fused, &peer_memory.layout, 8 * words as usize, &fused, calls[0].stream) }
}

unsafe fn run_large(peer_memory: &PeerMemory, kernels: &Kernels, calls: &[Call], origin: Origin) -> Result<()> {
    let layout = &peer_memory.layout;
    let mut collective = in_kernel::describe(peer_memory, &calls[0], origin);
    in_kernel::exempt_root(&mut collective, &calls[0]);
    let total: usize = calls.iter().map(Call::bytes).sum();
    collective.bytes = total as u64;
    collective.share_bytes = in_kernel::share_bytes(&collective, total).next_multiple_of(SHARE_ALIGNMENT) as u64;
    let mut fused =
        abi::FusedLarge { collective, count: calls.len() as u64, calls: Default::default(), offers: [NO_OFFER; _] };
    let mut assigned = 0;
    for (index, call) in calls.iter().enumerate() {
        let work = in_kernel::share_bytes(&fused.collective, call.bytes()) * layout.ranks;
        let wanted = (layout.blocks / calls.len()).max(work / BYTES_PER_EXTRA_BLOCK).clamp(1, layout.blocks);
        let blocks = wanted.min(in_kernel::useful_blocks(&fused.collective, call.bytes()));
        let part = in_kernel::cut(&fused.collective, call, blocks);
        fused.calls[index] = abi::LargeCall { first_block: (assigned % layout.blocks) as u32, ..part };
        fused.collective.slot_bytes = fused.collective.slot_bytes.max(part.chunk_bytes);
        assigned += blocks;
        if let Some(offers) = in_kernel::offers(peer_memory, call, origin.is_captured) {
            fused.offers[index * layout.ranks..][..layout.ranks].copy_from_slice(&offers[..layout.ranks]);
        }
        // SAFETY: as the caller promises.
        unsafe { in_kernel::copy_at_root(&fused.collective, &Call { stream: calls[0].stream, ..*call }) }?;
    }
    // SAFETY: as the caller promises, and all other addresses are the communicator's.
    unsafe { kernels.fused_large.launch((assigned.min(layout.blocks), 1), &fused, calls[0].stream) }
}
