//! Turns a group of sends and receives into kernel launches.

use std::collections::{BTreeSet, HashMap};

use rsrun_kernels::cuda::{self as abi, LANE_BYTES, LANES, MAX_MESSAGES, MAX_RANKS};
use rsrun_sys::record::Operation;

use super::board::{Kind, SLOTS};
use super::fabric::Fabric;
use super::in_stream::{await_delivery, await_flags};
use super::layout::Waiting;
use super::module::Kernels;
use crate::{Direction, Message, Result, Stream};

/// What the lanes hold together.
const WINDOW_BYTES: usize = LANES * LANE_BYTES;

/// # Safety
/// The buffers and the stream must be valid on the fabric's GPU.
pub unsafe fn run(fabric: &Fabric, kernels: &Kernels, messages: &[Message], stream: Stream) -> Result<()> {
    let channel = |message: &Message| (message.peer, message.direction);
    let is_one_channel = messages.windows(2).all(|pair| channel(&pair[0]) == channel(&pair[1]));
    // SAFETY: the caller vouches for the buffers, and all other addresses are the fabric's.
    unsafe {
        // A stream can only wait for all of several flags, which could hold up one channel for another.
        if fabric.layout.waiting == Waiting::InStream && is_one_channel {
            messages.iter().try_for_each(|message| run_by_windows(fabric, kernels, message, stream))?;
        } else {
            for batch in by_turns(messages).chunks(MAX_MESSAGES) {
                let (parameter, blocks) = describe(fabric, batch);
                kernels.exchange.launch(blocks, &parameter, stream)?;
            }
        }
        let relayed =
            messages.iter().filter(|sent| sent.direction == Direction::Send && fabric.links[sent.peer].is_relayed);
        let flags =
            relayed.flat_map(|sent| lanes(sent.bytes).map(|lane| fabric.links[sent.peer].awaited(Kind::Free, lane)));
        await_delivery(flags.collect::<BTreeSet<_>>().into_iter(), stream)
    }
}

unsafe fn run_by_windows(fabric: &Fabric, kernels: &Kernels, message: &Message, stream: Stream) -> Result<()> {
    let (mut parameter, blocks) = describe(fabric, &[*message]);
    let (link, (awaited, _)) = (&fabric.links[message.peer], Kind::of(message.direction));
    (0..message.bytes).step_by(WINDOW_BYTES).try_for_each(|start| {
        (parameter.first_byte, parameter.last_byte) = (start as u64, (start + WINDOW_BYTES) as u64);
        // SAFETY: as the caller promises.
        unsafe {
            await_flags(lanes(message.bytes - start).map(|lane| link.awaited(awaited, lane)), stream)?;
            kernels.exchange.launch(blocks, &parameter, stream)
        }
    })
}

/// The slots that so many bytes pass through.
fn lanes(bytes: usize) -> std::ops::Range<usize> {
    SLOTS..SLOTS + bytes.div_ceil(LANE_BYTES).min(LANES)
}

/// Returns the kernel's parameter and its grid.
fn describe(fabric: &Fabric, messages: &[Message]) -> (abi::Exchange, (usize, usize)) {
    let mut parameter = abi::Exchange {
        watch: fabric.watch(Operation::Messages, 0),
        message_count: messages.len() as u64,
        first_byte: 0,
        last_byte: u64::MAX,
        channels: [abi::Channel::default(); 2 * MAX_RANKS],
        messages: [abi::Message::default(); MAX_MESSAGES],
    };
    let mut channels = HashMap::new();
    for (entry, &Message { direction, peer, buffer, bytes, .. }) in parameter.messages.iter_mut().zip(messages) {
        let next = channels.len();
        let channel = *channels.entry((peer, direction)).or_insert(next);
        parameter.channels[channel] = fabric.channel(peer, direction, SLOTS);
        *entry = abi::Message { buffer: buffer as u64, packed: (bytes << 8 | channel) as u64 };
    }
    // All blocks must fit on the GPU at once. Four fit on a multiprocessor, so this leaves three quarters free.
    let room = (fabric.layout.multiprocessors / channels.len()).max(1);
    let useful = messages.iter().map(|message| lanes(message.bytes).len()).max().unwrap_or(1).next_power_of_two();
    (parameter, (useful.min(1 << room.ilog2()), channels.len()))
}

/// Every channel's first message, then every second one, so that a group which needs several launches has no
/// channel waiting behind another.
fn by_turns(messages: &[Message]) -> Vec<Message> {
    let mut counts = HashMap::new();
    let mut numbered: Vec<(usize, Message)> = messages
        .iter()
        .map(|&message| {
            (*counts.entry((message.peer, message.direction)).and_modify(|turn| *turn += 1).or_insert(0), message)
        })
        .collect();
    numbered.sort_by_key(|(turn, _)| *turn);
    numbered.into_iter().map(|(_, message)| message).collect()
}
