//! The layout of a rank's inbox, which is the memory that its peers write to.
//!
//! Where ranks wait in the kernel, it begins with the barriers' flags, the packets, the chunks and a copy of the flag table.
//! Then comes a region for each peer.

use rsrun_kernels::cuda::{HEADER_PACKETS, LANE_BYTES, PACKET_BYTES, PACKETS_OFFSET};

use super::flags::{self, FIRST_PLAN_LANE, FLAGS_PER_KIND, SLOTS};
use super::layout::{GpuLayout, Waiting};

/// Chunks and long shares start at multiples of this, so that they are as well aligned as the buffer.
pub const SHARE_ALIGNMENT: usize = 512;
/// A call is small while the blocks that a rank gets from all ranks are no larger than this.
const SMALL_BYTES: usize = 512 << 10;
/// The chunks that one block of threads gets from all ranks between two barriers, each of which takes 2 µs.
pub const STEP_BYTES: usize = 512 << 10;
/// Where ranks wait in the stream, each has this much for its share of a reduce.
pub const PARTIAL_BYTES: usize = 4 << 20;
/// What a rank's slots take together.
const SLOT_BUDGET: usize = 64 << 20;

/// What one peer has in an inbox: the slots of collectives that wait in the stream, and then the lanes.
#[derive(Clone, Copy, Default)]
pub struct PeerRegion {
    pub slot_bytes: usize,
    /// With the lanes.
    pub slots: usize,
}

impl PeerRegion {
    pub fn of(layout: &GpuLayout, has_files: bool) -> PeerRegion {
        let share = SLOT_BUDGET / SLOTS / (layout.ranks - 1).next_power_of_two();
        let slot_bytes = if layout.waits_in_streams() { share } else { 0 };
        PeerRegion { slot_bytes, slots: if has_files { FLAGS_PER_KIND } else { FIRST_PLAN_LANE } }
    }

    pub fn only_lanes(self) -> PeerRegion {
        PeerRegion { slot_bytes: 0, ..self }
    }

    /// Where a slot starts.
    pub fn offset(self, slot: usize) -> usize {
        slot.min(SLOTS) * self.slot_bytes + slot.saturating_sub(SLOTS) * LANE_BYTES
    }

    pub fn bytes(self) -> usize {
        self.offset(self.slots)
    }
}

/// Rounding a share up adds to its owner's link, so a short one is aligned only for a thread's loads.
pub fn aligned_share(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes < 128 * SHARE_ALIGNMENT { 16 } else { SHARE_ALIGNMENT })
}

/// The longest block of a small call.
pub fn small_limit(ranks: usize) -> usize {
    SMALL_BYTES / ranks.next_power_of_two()
}

pub fn packets_per_slot(ranks: usize) -> usize {
    HEADER_PACKETS + small_limit(ranks) / 8
}

pub fn staging_offset(ranks: usize) -> usize {
    (PACKETS_OFFSET + 2 * ranks * packets_per_slot(ranks) * PACKET_BYTES).next_multiple_of(SHARE_ALIGNMENT)
}

pub fn flags_offset(layout: &GpuLayout) -> usize {
    staging_offset(layout.ranks) + layout.blocks * 2 * STEP_BYTES
}

/// All before it must be zeros at first.
pub fn peer_regions_offset(layout: &GpuLayout) -> usize {
    let bytes = flags_offset(layout) + flags::offset_of_peer(layout.ranks);
    if layout.waiting == Waiting::InKernel { bytes.next_multiple_of(SHARE_ALIGNMENT) } else { 0 }
}
