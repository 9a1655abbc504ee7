//! Turns schedules into stream waits, and kernels that start when they can finish.

use cudarc::driver::sys;
use rsrun_kernels::cuda::{self as abi, MAX_RANKS, NO_SIGNATURE};
use rsrun_plan::{Buffer, Fold, ONE_SHARE_BYTES, Round, Send, Source, Span};

use super::driver::cuda;
use super::flags::{FlagKind, SLOTS};
use super::inbox::PARTIAL_BYTES;
use super::module::Kernels;
use super::parameters::{CallContext, arithmetic};
use super::peer_memory::PeerMemory;
use super::rooted;
use crate::{Call, Collective, Result, Stream};

/// Less than this is not worth another block of threads.
const BYTES_PER_BLOCK: u64 = 32 << 10;

/// Every slice is announced to every peer, even if it has nothing for it. So all ranks count the same slices, and
/// each sees every other's signature.
///
/// `slices_run` chooses the slots. A captured call keeps its choice, which is safe because each slot has its own flags.
///
/// # Safety
/// The call's buffers and stream must be valid on the communicator's GPU.
pub unsafe fn run(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    call: &Call,
    origin: CallContext,
    (slices_run, by_copy_engines): (&mut usize, bool),
) -> Result<()> {
    let slice_elements = peer_memory.peer_region.slot_bytes / call.data_type.size();
    let mut steps = Vec::new();
    let (rounds, longest) = schedule(peer_memory, call);
    for round in rounds {
        let mut slices = round.slices(slice_elements).collect::<Vec<_>>();
        slices.resize(slices.len().max(longest.div_ceil(slice_elements)), Round::default());
        let first = *slices_run;
        let slot = |index: usize| (first + index) % SLOTS;
        // All slots are filled before the first is awaited, so that a rank does as much as it can in its turn.
        for index in 0..slices.len() + SLOTS - 1 {
            steps.extend(slices.get(index).map(|slice| sends(peer_memory, call, origin.signature, slice, slot(index))));
            let earlier = index.checked_sub(SLOTS - 1);
            steps.extend(
                earlier.map(|earlier| folds(peer_memory, call, origin.signature, &slices[earlier], slot(earlier))),
            );
        }
        *slices_run += slices.len();
    }
    // SAFETY: a schedule stays within the call's buffers, and a slice within a slot.
    unsafe { launch_all(peer_memory, kernels, steps, (origin.control, by_copy_engines), call.stream) }
}

/// Only exchanges the call's signature.
///
/// # Safety
/// The stream must be valid on the communicator's GPU.
pub unsafe fn compare(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    signature: u64,
    stream: Stream,
    slices_run: &mut usize,
) -> Result<()> {
    let empty = Call::on_bytes(Collective::AllReduce, 0, 0, 0);
    let steps = [sends, folds].map(|half| half(peer_memory, &empty, signature, &Round::default(), *slices_run % SLOTS));
    *slices_run += 1;
    // SAFETY: as the caller promises. The steps touch no buffer.
    unsafe { launch_all(peer_memory, kernels, steps.into(), (peer_memory.untraced_control(), false), stream) }
}

unsafe fn launch_all(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    steps: Vec<abi::StreamStep>,
    (control, by_copy_engines): (abi::Control, bool),
    stream: Stream,
) -> Result<()> {
    let last = steps.len().saturating_sub(1);
    steps.into_iter().enumerate().try_for_each(|(index, step)| {
        let step = abi::StreamStep { control, opens: (index == 0).into(), closes: (index == last).into(), ..step };
        // SAFETY: as the caller promises.
        unsafe { launch(peer_memory, kernels, step, by_copy_engines, stream) }
    })
}

/// Also returns the longest span that any rank has in a round, if this rank's may be shorter.
fn schedule(peer_memory: &PeerMemory, call: &Call) -> (Vec<Round>, usize) {
    let layout = &peer_memory.layout;
    let rank = peer_memory.rank;
    let needs_shares = layout.relays_in_streams() && call.bytes() > ONE_SHARE_BYTES;
    match call.collective {
        // Where ranks take turns on a GPU, a second round costs more than sending a slot's worth to everyone.
        Collective::AllReduce if layout.takes_turns && call.bytes() <= peer_memory.peer_region.slot_bytes => {
            let [from, into] =
                [Buffer::Input, Buffer::Output].map(|buffer| Span { buffer, start: 0, count: call.count });
            let source = |peer| if peer == rank { Source::Local(from) } else { Source::Peer(peer) };
            let sends = peer_memory.peers().map(|(peer, _)| Send { from, peer }).collect();
            let folds = vec![Fold { into, sources: (0..layout.ranks).map(source).collect() }];
            (vec![Round { sends, folds, reduces: true }], 0)
        }
        Collective::Broadcast { root } if needs_shares => rooted::broadcast(call.count, root, rank, layout.ranks),
        Collective::Reduce { root } if needs_shares => {
            let longest = peer_memory.peer_region.slot_bytes.min(PARTIAL_BYTES) / call.data_type.size();
            rooted::reduce((call.count, call.data_type.size()), longest, root, rank, layout.ranks)
        }
        _ => (call.schedule(rank, layout.ranks), 0),
    }
}

fn address(peer_memory: &PeerMemory, call: &Call, span: Span) -> u64 {
    match span.buffer {
        Buffer::Partial => peer_memory.partial + (span.start * call.data_type.size()) as u64,
        _ => call.address(span) as u64,
    }
}

fn sends(peer_memory: &PeerMemory, call: &Call, signature: u64, round: &Round, slot: usize) -> abi::StreamStep {
    let mut step = abi::StreamStep {
        announced: signature,
        ..empty_step(peer_memory, call, FlagKind::Free, FlagKind::Filled, slot)
    };
    for send in &round.sends {
        let into = peer_memory.links[send.peer].outgoing + peer_memory.peer_region.offset(slot) as u64;
        step.peers[send.peer].sent = bytes_of(call, send.from);
        add_copy(&mut step.work, into, address(peer_memory, call, send.from), bytes_of(call, send.from));
    }
    if round.reduces && call.reduction.factor.is_some() {
        step.work.scaled_copies = step.work.copy_count;
    }
    step
}

fn folds(peer_memory: &PeerMemory, call: &Call, signature: u64, round: &Round, slot: usize) -> abi::StreamStep {
    let mut step = abi::StreamStep {
        expected: signature,
        ..empty_step(peer_memory, call, FlagKind::Filled, FlagKind::Free, slot)
    };
    let locate = |source: &Source| match *source {
        Source::Local(span) => address(peer_memory, call, span),
        Source::Peer(peer) => peer_memory.links[peer].incoming + peer_memory.peer_region.offset(slot) as u64,
    };
    round.receives().for_each(|(peer, count)| step.peers[peer].received = (count * call.data_type.size()) as u64);
    for fold in &round.folds {
        let into = address(peer_memory, call, fold.into);
        let bytes = bytes_of(call, fold.into);
        if !round.reduces {
            add_copy(&mut step.work, into, locate(&fold.sources[0]), bytes);
            continue;
        }
        assert!(step.work.fold.bytes == 0, "a round reduces into one span");
        let own = fold.sources.iter().position(|source| matches!(source, Source::Local(_)));
        step.work.fold = abi::Fold {
            bytes,
            source_count: fold.sources.len() as u16,
            target_count: 1,
            scaled_source: call.reduction.factor.and(own).map_or(-1, |index| index as i32),
            sources: std::array::from_fn(|index| fold.sources.get(index).map_or(0, locate)),
            targets: [into; MAX_RANKS],
        };
    }
    step
}

fn empty_step(
    peer_memory: &PeerMemory,
    call: &Call,
    awaited: FlagKind,
    signalled: FlagKind,
    slot: usize,
) -> abi::StreamStep {
    let mut peers = [abi::StepPeer::default(); MAX_RANKS];
    for (peer, link) in peer_memory.peers() {
        peers[peer] = abi::StepPeer {
            awaited: link.awaited(awaited, slot),
            signalled: link.signalled(signalled, slot),
            sent: 0,
            received: 0,
        };
    }
    let copies = [abi::ByteCopy::default(); 2 * MAX_RANKS];
    let work = abi::Work { fold: abi::Fold::default(), copy_count: 0, scaled_copies: 0, longest_copy: 0, copies };
    let expected = NO_SIGNATURE;
    let announced = NO_SIGNATURE;
    let control = abi::Control::default();
    let arithmetic = arithmetic(call);
    abi::StreamStep { control, arithmetic, expected, announced, opens: 0, closes: 0, peers, work }
}

fn bytes_of(call: &Call, span: Span) -> u64 {
    (span.count * call.data_type.size()) as u64
}

fn add_copy(work: &mut abi::Work, into: u64, from: u64, bytes: u64) {
    if into != from {
        work.copies[work.copy_count as usize] = abi::ByteCopy { into, from, bytes };
        work.copy_count += 1;
        work.longest_copy = work.longest_copy.max(bytes);
    }
}

unsafe fn launch(
    peer_memory: &PeerMemory,
    kernels: &Kernels,
    mut step: abi::StreamStep,
    by_copy_engines: bool,
    stream: Stream,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        await_flags(peer_memory.peers().map(|(peer, _)| step.peers[peer].awaited), stream)?;
        let work = &mut step.work;
        // The kernel then only checks and sets the flags.
        if by_copy_engines {
            for copy in &work.copies[..std::mem::take(&mut work.copy_count) as usize] {
                cuda!(cuMemcpyAsync(copy.into, copy.from, copy.bytes as usize, stream.0 as _))?;
            }
        }
        let read = work.fold.bytes * u64::from(work.fold.source_count) + work.longest_copy * u64::from(work.copy_count);
        let blocks = (read.div_ceil(BYTES_PER_BLOCK) as usize).clamp(1, peer_memory.layout.blocks);
        kernels.step.launch((blocks, 1), &step, stream)
    }
}

/// A program may exit as soon as its call is done, so a call is not done while its data has yet to leave the node.
///
/// # Safety
/// As for [`await_flags`].
pub unsafe fn await_delivery(free_flags: impl Iterator<Item = u64>, stream: Stream) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { await_flags(free_flags.map(|flag| flag + std::mem::offset_of!(abi::Flag, delivered) as u64), stream) }
}

/// # Safety
/// The flags and the stream must be valid in the current context.
pub unsafe fn await_flags(flags: impl Iterator<Item = u64>, stream: Stream) -> Result<()> {
    let waits = flags.map(|address| {
        let mut wait = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        wait.waitValue.operation = sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
        wait.waitValue.address = address;
        wait.waitValue.__bindgen_anon_1.value64 = 1;
        wait.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        wait
    });
    // The driver takes fewer than 256 at once.
    waits.collect::<Vec<_>>().chunks_mut(255).try_for_each(|batch| {
        // SAFETY: as the caller promises.
        unsafe { cuda!(cuStreamBatchMemOp_v2(stream.0 as sys::CUstream, batch.len() as u32, batch.as_mut_ptr(), 0)) }
    })
}
