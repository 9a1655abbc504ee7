//! Turns a group of sends and receives into kernel launches.

use std::collections::{BTreeSet, HashMap};

use rsrun_kernels::cuda::{self as abi, CHANNEL_BITS, LANE_BYTES, LANES, MAX_MESSAGES, MAX_RANKS};
use rsrun_sys::record::Operation;

use super::flags::{FlagKind, SLOTS};
use super::in_stream::{await_delivery, await_flags};
use super::module::Kernels;
use super::peer_memory::PeerMemory;
use crate::{Direction, Message, Result, Stream};

/// What the lanes hold together.
const WINDOW_BYTES: usize = LANES * LANE_BYTES;

/// # Safety
/// The buffers and the stream must be valid on the communicator's GPU.
pub unsafe fn run(peer_memory: &PeerMemory, kernels: &Kernels, messages: &[Message], stream: Stream) -> Result<()> {
    let channel = |message: &Message| (message.peer, message.direction);
    let is_one_channel = messages.windows(2).all(|pair| channel(&pair[0]) == channel(&pair[1]));
    // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
    unsafe {
        // A stream can only wait for all of several flags, which could hold up one channel for another.
        if peer_memory.layout.messages_wait_in_stream() && is_one_channel {
            messages.iter().try_for_each(|message| run_by_windows(peer_memory, kernels, message, stream))?;
        } else {
            for launch in launches(messages) {
                let (parameter, blocks) = describe(peer_memory, &launch);
                kernels.exchange.launch(blocks, &parameter, stream)?;
            }
        }
        let relayed =
            messages.iter().filter(|sent| sent.direction == Direction::Send && peer_memory.links[sent.peer].is_relayed);
        let flags = relayed
            .flat_map(|sent| lanes(sent.bytes).map(|lane| peer_memory.links[sent.peer].awaited(FlagKind::Free, lane)));
        await_delivery(flags.collect::<BTreeSet<_>>().into_iter(), stream)
    }
}

unsafe fn run_by_windows(peer_memory: &PeerMemory, kernels: &Kernels, message: &Message, stream: Stream) -> Result<()> {
    let (mut parameter, blocks) = describe(peer_memory, &[*message]);
    let link = &peer_memory.links[message.peer];
    let (awaited, _) = FlagKind::of(message.direction);
    (0..message.bytes).step_by(WINDOW_BYTES).try_for_each(|start| {
        parameter.first_byte = start as u64;
        parameter.last_byte = (start + WINDOW_BYTES) as u64;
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
fn describe(peer_memory: &PeerMemory, messages: &[Message]) -> (abi::Exchange, (usize, usize)) {
    let mut parameter = abi::Exchange {
        control: peer_memory.control(Operation::Messages, 0),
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
        parameter.channels[channel] = peer_memory.channel(peer, direction, SLOTS);
        *entry = abi::Message { buffer: buffer as u64, packed: (bytes << CHANNEL_BITS | channel) as u64 };
    }
    let room = (peer_memory.layout.message_blocks / channels.len()).max(1);
    let useful = messages.iter().map(|message| lanes(message.bytes).len()).max().unwrap_or(1).next_power_of_two();
    (parameter, (useful.min(1 << room.ilog2()), channels.len()))
}

/// A turn is every channel's first message, or every second one, and so on. Both ends of a message have it in the same
/// turn, but may cut their groups in different places. So launches hold whole turns, in order: the earliest turn that
/// is unfinished anywhere is then running on all ranks that need it.
fn launches(messages: &[Message]) -> Vec<Vec<Message>> {
    const { assert!(2 * MAX_RANKS <= MAX_MESSAGES) };
    let (mut turns, mut counts) = (Vec::<Vec<Message>>::new(), HashMap::<_, usize>::new());
    for &message in messages {
        let turn = counts.entry((message.peer, message.direction)).or_default();
        turns.resize_with(turns.len().max(*turn + 1), Vec::new);
        turns[*turn].push(message);
        *turn += 1;
    }
    let mut launches = Vec::<Vec<Message>>::new();
    for turn in turns {
        match launches.last_mut().filter(|launch| launch.len() + turn.len() <= MAX_MESSAGES) {
            Some(launch) => launch.extend(turn),
            None => launches.push(turn),
        }
    }
    launches
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const RANKS: usize = 8;

    /// All sends come first, as an expert rebalancing posts them.
    fn group_of(rank: usize, counts: &[[usize; RANKS]; RANKS]) -> Vec<Message> {
        let all = |direction| {
            (0..RANKS).filter(move |&peer| peer != rank).flat_map(move |peer| {
                let count = if direction == Direction::Send { counts[rank][peer] } else { counts[peer][rank] };
                vec![Message { direction, peer, buffer: 0, bytes: 1, stream: Stream(0) }; count]
            })
        };
        all(Direction::Send).chain(all(Direction::Receive)).collect()
    }

    /// Passes one message whose two ends are both in a running launch.
    fn advance(queues: &mut [VecDeque<Vec<Message>>], from: usize, to: usize) -> bool {
        let find = |rank: usize, direction, peer| {
            queues[rank].front()?.iter().position(|message| (message.direction, message.peer) == (direction, peer))
        };
        let (Some(send), Some(receive)) = (find(from, Direction::Send, to), find(to, Direction::Receive, from)) else {
            return false;
        };
        for (rank, index) in [(from, send), (to, receive)] {
            queues[rank][0].remove(index);
            queues[rank].pop_front_if(|launch| launch.is_empty());
        }
        true
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn no_group_deadlocks_even_without_buffering(counts in prop::array::uniform8(prop::array::uniform8(0..24usize))) {
            let mut queues: Vec<_> = (0..RANKS).map(|rank| VecDeque::from(launches(&group_of(rank, &counts)))).collect();
            prop_assert!(queues.iter().flatten().all(|launch| launch.len() <= MAX_MESSAGES));
            while (0..RANKS * RANKS).filter(|pair| advance(&mut queues, pair / RANKS, pair % RANKS)).count() > 0 {}
            prop_assert!(queues.iter().all(VecDeque::is_empty));
        }
    }
}
