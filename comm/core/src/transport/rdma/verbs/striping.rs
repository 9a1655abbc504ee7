//! Spreads a link's slots over its rails, and sends them again when a rail dies. It does no I/O.
//!
//! A slot is written into the peer's ring, and a notice follows on the same rail. A slot is used again only when its
//! latest copy has completed and the peer has consumed it, so a second copy can only write the same bytes again. Every
//! notice names the dead rails, which the peer shuts down before it goes on, so no late packet can land in a new slot.

use std::collections::VecDeque;

use crate::transport::rdma::affinity::Nearness;
use crate::transport::rdma::endpoint::SLOTS;

/// The slots, and some notices without one.
pub const NOTICES_IN_FLIGHT: usize = SLOTS + 8;
/// The peer is told when this many more slots are free, unless a notice goes to it anyway.
const SLOTS_PER_RECEIPT: u64 = SLOTS as u64 / 4;

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct SlotNotice {
    pub sequence: u64,
    /// How many of the receiver's slots the sender has consumed.
    consumed: u64,
    /// 0 if no slot comes with it.
    pub bytes: u32,
    /// A bit for each.
    pub dead_rails: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RailState {
    Untried,
    Working,
    Dead,
}

struct RailLoad {
    state: RailState,
    nearness: Nearness,
    /// Each with its slot's sequence number and bytes, if it has one.
    in_flight: VecDeque<Option<(u64, u32)>>,
}

pub struct Striping {
    rails: Vec<RailLoad>,
    /// Slots that no rail has at the moment.
    queued: VecDeque<(u64, u32)>,
    posted: u64,
    consumed_by_peer: u64,
    is_undelivered: [bool; SLOTS],
    /// The bytes in each incoming slot, or 0.
    arrived: [u32; SLOTS],
    consumed: u64,
    /// `None` if the last notice may have been lost.
    reported: Option<u64>,
}

impl Striping {
    pub fn new(rails: impl IntoIterator<Item = Nearness>) -> Striping {
        let rail = |nearness| RailLoad { state: RailState::Untried, nearness, in_flight: VecDeque::new() };
        Striping {
            rails: rails.into_iter().map(rail).collect(),
            queued: VecDeque::new(),
            posted: 0,
            consumed_by_peer: 0,
            is_undelivered: [false; SLOTS],
            arrived: [0; SLOTS],
            consumed: 0,
            reported: Some(0),
        }
    }

    pub fn state(&self, rail: usize) -> RailState {
        self.rails[rail].state
    }

    pub fn has_rail_that_is(&self, state: RailState) -> bool {
        self.rails.iter().any(|rail| rail.state == state)
    }

    /// The sequence number of the slot that may be filled.
    pub fn free_slot(&self) -> Option<u64> {
        let is_free = self.posted - self.consumed_by_peer < SLOTS as u64 && !self.is_undelivered[index(self.posted)];
        is_free.then_some(self.posted)
    }

    pub fn post(&mut self, bytes: u32) {
        self.queued.push_back((self.posted, bytes));
        self.is_undelivered[index(self.posted)] = true;
        self.posted += 1;
    }

    pub fn is_delivered(&self) -> bool {
        !self.is_undelivered.contains(&true)
    }

    /// The sequence number and the bytes of the slot that is to be read.
    pub fn filled_slot(&self) -> Option<(u64, u32)> {
        Some((self.consumed, self.arrived[index(self.consumed)])).filter(|(_, bytes)| *bytes > 0)
    }

    pub fn release(&mut self) {
        self.arrived[index(self.consumed)] = 0;
        self.consumed += 1;
    }

    /// What is to be sent now, and on which rail. Only the nearest of those that work are used.
    pub fn next_notice(&mut self) -> Option<(usize, SlotNotice)> {
        let owes_receipt = self.reported.is_none_or(|reported| self.consumed - reported >= SLOTS_PER_RECEIPT);
        if self.queued.is_empty() && !owes_receipt {
            return None;
        }
        let working = self.rails.iter().enumerate().filter(|(_, rail)| rail.state == RailState::Working);
        let (index, rail) = working.min_by_key(|(_, rail)| (std::cmp::Reverse(rail.nearness), rail.in_flight.len()))?;
        if rail.in_flight.len() == NOTICES_IN_FLIGHT {
            return None;
        }
        let slot = self.queued.pop_front();
        self.reported = Some(self.consumed);
        Some((index, self.notice_on(index, slot)))
    }

    /// One without a slot is also how a rail is tried.
    pub fn notice_on(&mut self, rail: usize, slot: Option<(u64, u32)>) -> SlotNotice {
        self.rails[rail].in_flight.push_back(slot);
        let (sequence, bytes) = slot.unwrap_or_default();
        let dead = (0..self.rails.len()).filter(|&rail| self.state(rail) == RailState::Dead);
        SlotNotice { sequence, bytes, consumed: self.consumed, dead_rails: dead.map(|rail| 1 << rail).sum() }
    }

    /// The oldest notice on that rail has arrived.
    pub fn complete(&mut self, rail: usize) {
        self.prove(rail);
        if let Some(Some((sequence, _))) = self.rails[rail].in_flight.pop_front() {
            self.is_undelivered[index(sequence)] = false;
        }
    }

    /// The rails that it names as dead must have been shut down. It counts even if its own rail has died since.
    pub fn receive(&mut self, rail: usize, notice: SlotNotice) {
        self.prove(rail);
        self.consumed_by_peer = self.consumed_by_peer.max(notice.consumed);
        if notice.bytes > 0 && notice.sequence >= self.consumed {
            self.arrived[index(notice.sequence)] = notice.bytes;
        }
    }

    /// The rail must have been shut down.
    pub fn give_up(&mut self, rail: usize) {
        self.rails[rail].state = RailState::Dead;
        self.queued.extend(self.rails[rail].in_flight.drain(..).flatten());
        self.reported = None;
    }

    fn prove(&mut self, rail: usize) {
        if self.state(rail) == RailState::Untried {
            self.rails[rail].state = RailState::Working;
        }
    }
}

fn index(sequence: u64) -> usize {
    sequence as usize % SLOTS
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RAILS: usize = 3;
    const SLOTS_TO_SEND: u64 = 200;

    /// An end, with what its adapters do. A slot's contents are its sequence number.
    struct End {
        striping: Striping,
        outgoing: [u64; SLOTS],
        incoming: [u64; SLOTS],
        /// What each rail carries to the other end, which it reads from the slot when it is sent.
        packets: [VecDeque<(SlotNotice, u64)>; RAILS],
        /// Notices that have arrived, and `None` for each of ours that has.
        completions: [VecDeque<Option<SlotNotice>>; RAILS],
        received: u64,
    }

    impl End {
        fn new() -> End {
            let mut striping = Striping::new([Nearness::default(); RAILS]);
            (0..RAILS).for_each(|rail| striping.prove(rail));
            End {
                striping,
                outgoing: [0; SLOTS],
                incoming: [u64::MAX; SLOTS],
                packets: Default::default(),
                completions: Default::default(),
                received: 0,
            }
        }

        fn is_dead(&self, rail: usize) -> bool {
            self.striping.state(rail) == RailState::Dead
        }

        fn give_up(&mut self, rail: usize) {
            if !self.is_dead(rail) {
                self.striping.give_up(rail);
            }
        }

        fn step(&mut self, peer: &mut End, action: u8, rail: usize) {
            match action {
                0 if let Some(sequence @ ..SLOTS_TO_SEND) = self.striping.free_slot() => {
                    self.outgoing[index(sequence)] = sequence;
                    self.striping.post(1);
                }
                1 if let Some((sequence, _)) = self.striping.filled_slot() => {
                    assert_eq!(self.incoming[index(sequence)], self.received);
                    self.received += 1;
                    self.striping.release();
                }
                // A packet can arrive long after its sender has given the rail up.
                2 if let Some((notice, contents)) = self.packets[rail].pop_front().filter(|_| !peer.is_dead(rail)) => {
                    if notice.bytes > 0 {
                        peer.incoming[index(notice.sequence)] = contents;
                    }
                    peer.completions[rail].push_back(Some(notice));
                    self.completions[rail].push_back(None);
                }
                3 if let Some(completion) = self.completions[rail].pop_front() => match completion {
                    None => self.striping.complete(rail),
                    Some(notice) => {
                        (0..RAILS)
                            .filter(|dead| notice.dead_rails >> dead & 1 == 1)
                            .for_each(|dead| self.give_up(dead));
                        self.striping.receive(rail, notice);
                    }
                },
                _ => {}
            }
            while let Some((rail, notice)) = self.striping.next_notice() {
                self.packets[rail].push_back((notice, self.outgoing[index(notice.sequence)]));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn every_slot_arrives_whole_and_once_whichever_rails_die(
            steps in prop::collection::vec((any::<bool>(), 0..4u8, 0..RAILS), 0..4000),
            deaths in prop::collection::vec((0..4000usize, any::<bool>(), 1..RAILS), 0..4),
            stuck_rail in 1..RAILS,
        ) {
            let (mut a, mut b) = (End::new(), End::new());
            for (time, &(is_a, action, rail)) in steps.iter().enumerate() {
                for &(_, of_a, rail) in deaths.iter().filter(|death| death.0 == time) {
                    if of_a { a.give_up(rail) } else { b.give_up(rail) }
                }
                let (end, peer) = if is_a { (&mut a, &mut b) } else { (&mut b, &mut a) };
                let is_held_up = action == 2 && rail == stuck_rail && time % 1000 < 900;
                if !is_held_up {
                    end.step(peer, action, rail);
                }
            }
            for step in 0..SLOTS_TO_SEND as usize * 4 * RAILS * 2 {
                a.step(&mut b, step as u8 % 4, step % RAILS);
                b.step(&mut a, step as u8 % 4, step % RAILS);
            }
            for end in [a, b] {
                prop_assert_eq!(end.received, SLOTS_TO_SEND);
                prop_assert!(end.striping.is_delivered());
            }
        }
    }

    #[test]
    fn the_nearest_rails_share_the_slots_and_the_others_wait_for_their_death() {
        let mut striping = Striping::new([(1, true), (3, true), (3, true), (4, true)]);
        (0..3).for_each(|rail| striping.prove(rail));
        (0..4).for_each(|_| striping.post(1));
        let rails = |striping: &mut Striping| Vec::from_iter(std::iter::from_fn(|| Some(striping.next_notice()?.0)));
        assert_eq!(rails(&mut striping), [1, 2, 1, 2]);
        striping.give_up(1);
        striping.give_up(2);
        assert_eq!(rails(&mut striping), [0; 4]);
    }
}
