//! A peer, as this GPU addresses it.

use rsrun_kernels::cuda::{DISTANT, MessageChannel};

use super::flags::{self, FlagKind};
use super::inbox::PeerRegion;
use crate::Direction;

#[derive(Clone, Copy, Default)]
pub struct PeerAddresses {
    /// In the communicator.
    pub rank: usize,
    /// On this node, if it is there.
    pub place: Option<usize>,
    pub region: PeerRegion,
    /// Our region in its inbox, and its in ours.
    pub outgoing: u64,
    pub incoming: u64,
    /// The flags about it on our flag table, and about us on its.
    pub own_flags: u64,
    pub its_flags: u64,
}

impl PeerAddresses {
    pub fn awaited(&self, kind: FlagKind, slot: usize) -> u64 {
        self.own_flags + flags::offset_of_flag(kind, slot) as u64
    }

    pub fn signalled(&self, kind: FlagKind, slot: usize) -> u64 {
        self.its_flags + flags::offset_of_flag(kind, slot) as u64
    }

    pub fn channel(&self, direction: Direction, first_lane: usize) -> MessageChannel {
        let sends = direction == Direction::Send;
        let (awaited, signalled) = FlagKind::of(direction);
        MessageChannel {
            lanes: if sends { self.outgoing } else { self.incoming } + self.region.offset(first_lane) as u64,
            awaited: self.awaited(awaited, first_lane),
            signalled: self.signalled(signalled, first_lane),
            peer: self.place.map_or(DISTANT + self.rank as u32, |place| place as u32),
            rank: self.rank as u16,
            sends,
            blocks: 1,
        }
    }
}
