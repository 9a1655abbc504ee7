//! Turns a group of sends and receives into kernel launches.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rsrun_kernels::cuda::{self as abi, CHANNEL_BITS, LANE_BYTES, LANES, MAX_MESSAGES, MAX_RANKS, OFFERED};
use rsrun_sys::record::Operation;

use super::flags::{FlagKind, SLOTS};
use super::in_stream::{await_delivery, await_flags};
use super::layout::Reach;
use super::memory::is_open_to_peers;
use super::node::NodeExecutor;
use super::peer_addresses::PeerAddresses;
use crate::{Direction, Message, Result, Stream};

/// What the lanes hold together.
const WINDOW_BYTES: usize = LANES * LANE_BYTES;
const MAX_CHANNELS: usize = 2 * MAX_RANKS;

pub struct Exchanger<'a> {
    pub node: &'a NodeExecutor,
    /// This rank, and how many the communicator has.
    pub place: (usize, usize),
    pub link_to: &'a dyn Fn(usize) -> PeerAddresses,
    pub stream: Stream,
    pub is_captured: bool,
}

impl Exchanger<'_> {
    /// # Safety
    /// The buffers and the stream must be valid on the communicator's GPU.
    pub unsafe fn run(&self, messages: &[Message]) -> Result<()> {
        let is_one_channel = messages.windows(2).all(|pair| channel_of(&pair[0]) == channel_of(&pair[1]));
        let launch = |messages: &[Message]| {
            let (parameter, blocks) = self.describe(messages);
            // SAFETY: the caller vouches for the buffers, and all other addresses are the communicator's.
            unsafe { self.node.kernels.exchange.launch(blocks, &parameter, self.stream) }
        };
        // A stream can only wait for all of several flags, which could hold up one channel for another.
        if self.node.peer_memory.layout.messages_wait_in_stream() && is_one_channel {
            // SAFETY: as the caller promises.
            messages.iter().try_for_each(|message| unsafe { self.run_by_windows(message) })?;
        } else if (1..=MAX_CHANNELS).contains(&messages.len()) {
            launch(messages)?;
        } else {
            launches(messages, self.place).iter().try_for_each(|messages| launch(messages))?;
        }
        let sent = messages.iter().filter(|message| message.direction == Direction::Send);
        let distant = sent.map(|sent| ((self.link_to)(sent.peer), sent.bytes)).filter(|(link, _)| link.place.is_none());
        let flags = distant.flat_map(|(link, bytes)| lanes(bytes).map(move |lane| link.awaited(FlagKind::Free, lane)));
        // SAFETY: the flags are the communicator's.
        unsafe { await_delivery(flags.collect::<BTreeSet<_>>().into_iter(), self.stream) }
    }

    unsafe fn run_by_windows(&self, message: &Message) -> Result<()> {
        let (mut parameter, blocks) = self.describe(&[*message]);
        let link = (self.link_to)(message.peer);
        let (awaited, _) = FlagKind::of(message.direction);
        (0..message.bytes).step_by(WINDOW_BYTES).try_for_each(|start| {
            parameter.first_byte = start as u64;
            parameter.last_byte = (start + WINDOW_BYTES) as u64;
            // SAFETY: as the caller promises.
            unsafe {
                await_flags(lanes(message.bytes - start).map(|lane| link.awaited(awaited, lane)), self.stream)?;
                self.node.kernels.exchange.launch(blocks, &parameter, self.stream)
            }
        })
    }

    /// Where the receiver can read a message that would wait for it anyway.
    fn offer(&self, message: &Message, link: &PeerAddresses) -> Option<u64> {
        let peer_memory = &self.node.peer_memory;
        let place = link.place.filter(|_| message.direction == Direction::Send && message.bytes > WINDOW_BYTES)?;
        match peer_memory.layout.reach {
            Reach::None => None,
            Reach::Exported => {
                Some(peer_memory.registry.as_ref()?.addresses(message.buffer, message.bytes, self.is_captured)?[place])
            }
            Reach::Allocations => is_open_to_peers(message.buffer).then_some(message.buffer as u64),
            Reach::All => Some(message.buffer as u64),
        }
    }

    /// Returns the kernel's parameter and its grid.
    fn describe(&self, messages: &[Message]) -> (abi::Exchange, (usize, usize)) {
        let mut parameter = abi::Exchange {
            control: self.node.peer_memory.control(Operation::Messages, 0),
            message_count: messages.len() as u64,
            first_byte: 0,
            last_byte: u64::MAX,
            channels: [abi::MessageChannel::default(); MAX_CHANNELS],
            messages: [abi::Message::default(); MAX_MESSAGES],
        };
        // The longest message that each channel copies.
        let mut longest = [0; MAX_CHANNELS];
        let mut channels = 0;
        for (entry, message) in parameter.messages.iter_mut().zip(messages) {
            let link = (self.link_to)(message.peer);
            let own = link.channel(message.direction, SLOTS);
            let index = parameter.channels[..channels]
                .iter()
                .position(|known| known.awaited == own.awaited)
                .unwrap_or(channels);
            (parameter.channels[index], channels) = (own, channels.max(index + 1));
            let packed = (message.bytes << CHANNEL_BITS | index) as u64;
            *entry = match self.offer(message, &link) {
                Some(buffer) => abi::Message { buffer, packed: packed | OFFERED },
                None => {
                    longest[index] = longest[index].max(message.bytes);
                    abi::Message { buffer: message.buffer as u64, packed }
                }
            };
        }
        let copying = longest.iter().filter(|&&bytes| bytes > 0).count();
        let room = (self.node.peer_memory.layout.message_blocks / copying.max(1)).max(1);
        for (channel, bytes) in parameter.channels.iter_mut().zip(longest) {
            // A sender's block has two lanes at least, and fills one while the other is being read.
            let most = if channel.sends { LANES / 2 } else { LANES };
            channel.blocks = lanes(bytes).len().next_power_of_two().min(most).min(1 << room.ilog2()) as u8;
        }
        let blocks = parameter.channels.iter().map(|channel| usize::from(channel.blocks)).max().unwrap_or(1);
        (parameter, (blocks, channels))
    }
}

fn channel_of(message: &Message) -> (usize, Direction) {
    (message.peer, message.direction)
}

/// The slots that so many bytes pass through.
fn lanes(bytes: usize) -> std::ops::Range<usize> {
    SLOTS..SLOTS + bytes.div_ceil(LANE_BYTES).min(LANES)
}

/// A turn is every channel's first message, or every second one, and so on, as far as the receivers are at a like
/// distance from their senders. Both ends of a message have it in the same turn, but may cut their groups in different
/// places. So launches hold whole turns, in order: the earliest turn that is unfinished anywhere is then running on
/// all ranks that need it.
fn launches(messages: &[Message], (rank, ranks): (usize, usize)) -> Vec<Vec<Message>> {
    const { assert!(MAX_CHANNELS <= MAX_MESSAGES) };
    let mut turns = BTreeMap::<_, Vec<Message>>::new();
    let mut counts = HashMap::<_, usize>::new();
    for &message in messages {
        let (sender, receiver) =
            if message.direction == Direction::Send { (rank, message.peer) } else { (message.peer, rank) };
        let count = counts.entry(channel_of(&message)).or_default();
        turns.entry((*count, (receiver + ranks - sender) % ranks / MAX_RANKS)).or_default().push(message);
        *count += 1;
    }
    let mut launches = Vec::<Vec<Message>>::new();
    for turn in turns.into_values() {
        let has_room = |launch: &Vec<Message>| {
            let channels: HashSet<_> = launch.iter().chain(&turn).map(channel_of).collect();
            launch.len() + turn.len() <= MAX_MESSAGES && channels.len() <= MAX_CHANNELS
        };
        match launches.last_mut().filter(|launch| has_room(launch)) {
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

    /// All sends come first, as an expert rebalancing posts them.
    fn group_of(rank: usize, counts: &[Vec<usize>]) -> Vec<Message> {
        let all = |direction| {
            (0..counts.len()).filter(move |&peer| peer != rank).flat_map(move |peer| {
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
        fn no_group_deadlocks_even_without_buffering(counts in prop_oneof![8 => square(8, 24), 1 => square(70, 3)]) {
            let ranks = counts.len();
            let mut queues: Vec<_> = (0..ranks).map(|rank| VecDeque::from(launches(&group_of(rank, &counts), (rank, ranks)))).collect();
            for launch in queues.iter().flatten() {
                prop_assert!(launch.len() <= MAX_MESSAGES && HashSet::<_>::from_iter(launch.iter().map(channel_of)).len() <= MAX_CHANNELS);
            }
            while (0..ranks * ranks).filter(|pair| advance(&mut queues, pair / ranks, pair % ranks)).count() > 0 {}
            prop_assert!(queues.iter().all(VecDeque::is_empty));
        }
    }

    /// How many messages each rank sends to each.
    fn square(ranks: usize, most: usize) -> impl Strategy<Value = Vec<Vec<usize>>> {
        prop::collection::vec(prop::collection::vec(0..most, ranks), ranks)
    }
}
