//! One end of a link: a queue pair on each of its rails, and the memory that they share.

use std::os::fd::BorrowedFd;
use std::slice;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::abi::IbvCompletion;
use super::queue_pair::{QueuePair, QueuePairAddress};
use super::settings::VerbsSettings;
use super::striping::{NOTICES_IN_FLIGHT, RailState, SlotNotice, Striping};
use crate::transport::rdma::affinity::Nearness;
use crate::transport::rdma::endpoint::{Endpoint, RING_BYTES, Rings, SLOT_BYTES, own_host_name};
use crate::{ErrorKind, Result, agent};

/// One core cannot fill more.
pub const MAX_RAILS: usize = 4;
/// Each notice may follow a write.
pub const DEPTHS: [u32; 2] = [2 * NOTICES_IN_FLIGHT as u32, RECEIVES as u32];
/// After the rings comes the target of trial writes, and then the notices of each rail.
pub const EXTRA_BYTES: usize = TRIAL_BYTES + MAX_RAILS * (NOTICES_IN_FLIGHT + RECEIVES) * size_of::<SlotNotice>();
const RECEIVES: usize = 64;
const COMPLETIONS_PER_POLL: usize = 16;
/// Several packets of the largest size, which a switch with a small MTU drops.
const TRIAL_BYTES: usize = 16 << 10;
/// A receive's id is the number of its buffer.
const SEND_ID: u64 = u64::MAX;

/// What one end tells the other.
#[derive(Serialize, Deserialize)]
pub struct VerbsDescription {
    pub host: String,
    pub memory: u64,
    /// Each with its port's place among the node's, or in an answer with that of its partner in the offer.
    pub rails: Vec<(usize, QueuePairAddress)>,
}

struct Rail {
    queue_pair: QueuePair,
    peer: QueuePairAddress,
    notices_sent: usize,
}

pub struct VerbsConnection {
    /// Until the answer has come.
    offered: Vec<Option<(QueuePair, Nearness)>>,
    rails: Vec<Rail>,
    /// It is dropped after the queue pairs.
    rings: Rings,
    settings: VerbsSettings,
    peer_host: String,
    peer_memory: u64,
    striping: Striping,
    /// Why the last rail was given up.
    failure: Option<String>,
    /// It is held back until another rail has been seen to work, since the whole peer may have died.
    has_unreported_failure: bool,
    /// One that has worked. The untried ones have then had their time.
    has_lost_a_rail: bool,
}

impl VerbsConnection {
    pub fn new(queue_pairs: Vec<(QueuePair, Nearness)>, rings: Rings, settings: VerbsSettings) -> VerbsConnection {
        VerbsConnection {
            offered: queue_pairs.into_iter().map(Some).collect(),
            rails: Vec::new(),
            rings,
            settings,
            peer_host: String::new(),
            peer_memory: 0,
            striping: Striping::new([]),
            failure: None,
            has_unreported_failure: false,
            has_lost_a_rail: false,
        }
    }

    /// Each of the peer's rails comes with the index of our queue pair for it. Both ends must list them in one order.
    pub fn join(&mut self, peer: VerbsDescription) -> Result<()> {
        self.peer_host = peer.host;
        self.peer_memory = peer.memory;
        let mut nearness = Vec::new();
        for (index, peer) in peer.rails {
            let unknown = || ErrorKind::Remote.because("the peer names a rail that was not offered");
            let (queue_pair, its_nearness) = self.offered.get_mut(index).and_then(Option::take).ok_or_else(unknown)?;
            self.rails.push(Rail { queue_pair, peer, notices_sent: 0 });
            nearness.push(its_nearness);
        }
        self.offered.clear();
        self.striping = Striping::new(nearness);
        for rail in 0..self.rails.len() {
            let Rail { queue_pair, peer, .. } = &self.rails[rail];
            let outcome = (0..RECEIVES).try_for_each(|buffer| self.expect_notice(rail, buffer));
            if let Err(error) = outcome.and_then(|()| queue_pair.connect(peer, &self.settings)) {
                self.give_up(rail, &error.message);
            }
        }
        self.health()
    }

    fn notice_buffer(&self, rail: usize, buffer: usize) -> *mut SlotNotice {
        let first = self.rings.start().wrapping_add(2 * RING_BYTES + TRIAL_BYTES).cast::<SlotNotice>();
        first.wrapping_add(rail * (RECEIVES + NOTICES_IN_FLIGHT) + buffer)
    }

    fn expect_notice(&self, rail: usize, buffer: usize) -> Result<()> {
        let into = (self.notice_buffer(rail, buffer).cast(), size_of::<SlotNotice>());
        // SAFETY: the buffer is registered, and is read only after its completion.
        unsafe { self.rails[rail].queue_pair.receive(buffer as u64, into) }
    }

    fn transmit(&mut self) {
        while let Some((rail, notice)) = self.striping.next_notice() {
            let offset = Rings::offset_of(notice.sequence);
            self.send(rail, notice, [offset, RING_BYTES + offset], notice.bytes as usize);
        }
    }

    /// The data goes from the first offset in our memory to the second in the peer's.
    fn send(&mut self, rail: usize, notice: SlotNotice, [from, into]: [usize; 2], bytes: usize) {
        let buffer = self.notice_buffer(rail, RECEIVES + self.rails[rail].notices_sent % NOTICES_IN_FLIGHT);
        let data = ((self.rings.start().wrapping_add(from), bytes), self.peer_memory + into as u64);
        let Rail { queue_pair, peer, notices_sent } = &mut self.rails[rail];
        *notices_sent += 1;
        // SAFETY: the buffer's last notice has completed, since only so many are in flight. The slot is not free yet.
        let outcome = unsafe {
            buffer.write(notice);
            queue_pair.send(SEND_ID, (bytes > 0).then_some(data), (buffer.cast(), size_of::<SlotNotice>()), peer)
        };
        if let Err(error) = outcome {
            self.give_up(rail, &error.message);
        }
    }

    fn take(&mut self, rail: usize, completion: IbvCompletion) {
        if completion.status != 0 {
            // The first failure flushes all other requests.
            if self.striping.state(rail) != RailState::Dead {
                self.give_up(rail, &self.rails[rail].queue_pair.explain(completion));
            }
        } else if completion.wr_id == SEND_ID {
            self.striping.complete(rail);
            if self.striping.state(rail) == RailState::Working && self.striping.is_delivered() {
                self.report_failure();
            }
        } else {
            let buffer = completion.wr_id as usize;
            // SAFETY: the adapter has finished with the buffer, and any bytes are a notice.
            let mut notice = unsafe { self.notice_buffer(rail, buffer).read() };
            notice.bytes = notice.bytes.min(SLOT_BYTES as u32);
            for dead in (0..self.rails.len()).filter(|dead| notice.dead_rails >> dead & 1 == 1) {
                // It is for the other end to report.
                let is_unreported = self.has_unreported_failure;
                self.give_up(dead, "the other end has given it up");
                self.has_unreported_failure = is_unreported;
            }
            self.striping.receive(rail, notice);
            if let Err(error) = self.expect_notice(rail, buffer) {
                self.give_up(rail, &error.message);
            }
        }
    }

    fn give_up(&mut self, rail: usize, reason: &str) {
        let state = self.striping.state(rail);
        if state != RailState::Dead {
            self.rails[rail].queue_pair.shut_down();
            self.striping.give_up(rail);
            self.failure = Some(format!("RDMA {} has failed: {reason}", self.describe_rail(rail)));
            // Many machines have a port that leads nowhere.
            self.has_unreported_failure = state == RailState::Working;
            self.has_lost_a_rail |= state == RailState::Working;
        }
    }

    fn report_failure(&mut self) {
        if let Some(failure) = self.failure.as_ref().filter(|_| std::mem::take(&mut self.has_unreported_failure)) {
            agent::tell_of_detour(&format!("{failure}. The other rails carry its traffic"));
        }
    }

    fn health(&self) -> Result<()> {
        let has_hope = self.is_ready() || !self.has_lost_a_rail && self.striping.has_rail_that_is(RailState::Untried);
        match &self.failure {
            Some(failure) if !has_hope => Err(ErrorKind::Remote.because(failure)),
            _ => Ok(()),
        }
    }

    fn describe_rail(&self, rail: usize) -> String {
        let Rail { queue_pair, peer, .. } = &self.rails[rail];
        let end = |address: &QueuePairAddress, host: &str| {
            format!("{} ({}) on {host}", address.port, address.gid.to_canonical())
        };
        format!("from {} to {}", end(&queue_pair.address, &own_host_name()), end(peer, &self.peer_host))
    }
}

impl Endpoint for VerbsConnection {
    fn connect(&mut self, answer: Value) -> Result<()> {
        self.join(serde_json::from_value(answer)?)?;
        for rail in 0..self.rails.len() {
            if self.striping.state(rail) == RailState::Untried {
                let notice = self.striping.notice_on(rail, None);
                self.send(rail, notice, [2 * RING_BYTES; 2], TRIAL_BYTES);
            }
        }
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.striping.has_rail_that_is(RailState::Working)
    }

    fn describe(&self) -> String {
        self.describe_rail(0)
    }

    fn progress(&mut self) -> Result<()> {
        let mut room = [IbvCompletion::default(); COMPLETIONS_PER_POLL];
        for rail in 0..self.rails.len() {
            loop {
                let polled = self.rails[rail].queue_pair.poll(&mut room);
                let completions = polled.inspect_err(|error| self.give_up(rail, &error.message)).unwrap_or_default();
                completions.iter().for_each(|&completion| self.take(rail, completion));
                if completions.len() < COMPLETIONS_PER_POLL {
                    break;
                }
            }
        }
        self.transmit();
        self.health()
    }

    fn free_slot(&mut self) -> Option<&mut [u8]> {
        // SAFETY: no adapter reads a free slot.
        Some(unsafe { slice::from_raw_parts_mut(self.rings.outgoing(self.striping.free_slot()?), SLOT_BYTES) })
    }

    fn post(&mut self, bytes: usize) {
        self.striping.post(bytes as u32);
        self.transmit();
    }

    fn filled_slot(&mut self) -> Option<&[u8]> {
        let (sequence, bytes) = self.striping.filled_slot()?;
        // SAFETY: until it is released, the peer can at most write the same bytes again.
        Some(unsafe { slice::from_raw_parts(self.rings.incoming(sequence), bytes as usize) })
    }

    fn release(&mut self) {
        self.striping.release();
        self.transmit();
    }

    fn is_delivered(&self) -> bool {
        self.striping.is_delivered()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.rails.iter().map(|rail| rail.queue_pair.descriptor()).collect()
    }

    fn arm(&mut self) {
        self.rails.iter().for_each(|rail| rail.queue_pair.arm());
    }

    fn disarm(&mut self) {
        self.rails.iter().for_each(|rail| rail.queue_pair.disarm());
    }
}
