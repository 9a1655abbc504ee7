//! What a rank's GPU does in a collective between nodes.

use rsrun_kernels::cuda::{Row, RowCopy};

use self::Blocks::{Many, One};
use super::slicing::{ALIGNMENT, Cluster, Slice, Slicing};
use super::slots::{Offset, SLOTS, SlotHalf};
use crate::{Call, Collective, Result};

/// Up to this, a second kernel costs more than it saves on the bus.
pub const SMALL_BYTES: usize = 64 << 10;

pub enum SliceStep {
    /// Among the ranks of the node.
    OnNode(Call),
    /// They compare their calls, as they do in [`SliceStep::OnNode`].
    Compare,
    Copy(RowCopy),
    Post {
        slot: usize,
        workers: usize,
    },
    Await {
        slot: usize,
    },
}

/// Which blocks have which rows.
#[derive(Clone, Copy)]
pub enum Rows {
    /// Node by node.
    All,
    /// Likewise, but without those that the node's own kernels exchange.
    Distant,
    /// Of an all-to-all. The rows between two nodes are ordered by receiver, and then by sender.
    Sent,
    Received,
}

impl Rows {
    pub const EACH: [Rows; 4] = [Rows::All, Rows::Distant, Rows::Sent, Rows::Received];

    pub fn table(self, cluster: &Cluster) -> Vec<Row> {
        let near = cluster.neighbours().len();
        let place = cluster.place();
        let mut table = Vec::new();
        for node in (0..cluster.nodes.nodes()).filter(|&node| matches!(self, Rows::All) || cluster.distant_on(node) > 0)
        {
            let members = cluster.nodes.members(node);
            let first = table.len();
            let row = |index: usize| match self {
                Rows::All | Rows::Distant => first + index,
                Rows::Sent => (first + index) * near + place,
                Rows::Received => first * near + place * members.len() + index,
            };
            table.extend(
                members.iter().enumerate().map(|(index, &block)| Row { block: block as u32, row: row(index) as u32 }),
            );
        }
        table
    }
}

/// As the GPU has them.
pub struct Addresses {
    pub slots: usize,
    /// As long as half a slot.
    pub scratch: usize,
    /// With the length of each.
    pub tables: [(u64, usize); Rows::EACH.len()],
}

/// Those of a buffer that pass through a slot.
#[derive(Clone, Copy)]
enum Blocks {
    One { row: usize },
    Many(Rows),
}

pub struct Planner<'a> {
    pub cluster: &'a Cluster,
    pub addresses: &'a Addresses,
    pub call: &'a Call,
    pub slicing: Slicing,
}

impl Planner<'_> {
    /// The first step is one that shows a mismatch within the node.
    pub fn each_step(&self, take: &mut impl FnMut(SliceStep) -> Result<()>) -> Result<()> {
        let call = self.call;
        let first_block = self.cluster.neighbours()[0] * self.call.bytes();
        match call.collective {
            Collective::AllGather if self.cluster.is_consecutive() => {
                take(SliceStep::OnNode(Call { output: call.output + first_block, ..*call }))?
            }
            Collective::AllToAll if self.cluster.is_consecutive() => take(SliceStep::OnNode(Call {
                input: call.input + first_block,
                output: call.output + first_block,
                ..*call
            }))?,
            collective if collective.reduces() => {}
            _ => take(SliceStep::Compare)?,
        }
        let Slicing { slices, workers, .. } = self.slicing;
        let lead = slices.min(SLOTS) - 1;
        for index in 0..slices + lead {
            if index < slices {
                self.fill(self.slicing.slice(index), take)?;
                take(SliceStep::Post { slot: index % SLOTS, workers })?;
            }
            if let Some(index) = index.checked_sub(lead) {
                take(SliceStep::Await { slot: index % SLOTS })?;
                self.drain(self.slicing.slice(index), take)?;
            }
        }
        Ok(())
    }

    fn fill(&self, slice: Slice, take: &mut impl FnMut(SliceStep) -> Result<()>) -> Result<()> {
        let call = self.call;
        let place = self.cluster.place();
        let slot = self.half(slice, SlotHalf::Outgoing);
        let blocks = match call.collective {
            Collective::Broadcast { root } | Collective::Scatter { root } if root != self.cluster.rank => return Ok(()),
            Collective::AllReduce | Collective::Reduce { .. } | Collective::Broadcast { .. } => One { row: 0 },
            Collective::ReduceScatter | Collective::Scatter { .. } => Many(Rows::All),
            Collective::AllGather | Collective::Gather { .. } => One { row: place },
            Collective::AllToAll => Many(Rows::Sent),
        };
        let (reduction, _) = self.cluster.split_reduction(call);
        let is_alone = self.cluster.neighbours().len() == 1 && reduction.factor.is_none();
        if !call.collective.reduces() || is_alone {
            return take(self.copy(slice, SlotHalf::Outgoing, blocks, slot));
        }
        let (bytes, share) = self.shares(slice, SlotHalf::Outgoing, blocks);
        let mut input = call.input + slice.offset;
        let reduce = |collective, input, output, bytes: usize| {
            SliceStep::OnNode(Call {
                collective,
                input,
                output,
                count: bytes / call.data_type.size(),
                reduction,
                ..*call
            })
        };
        let is_laid_out = matches!(blocks, One { .. }) || self.cluster.is_in_order && slice.part_bytes == call.bytes();
        if !is_laid_out || bytes > SMALL_BYTES && share * self.cluster.neighbours().len() != bytes {
            input = self.addresses.scratch;
            take(self.copy(slice, SlotHalf::Outgoing, blocks, input))?;
        }
        take(match bytes {
            ..=SMALL_BYTES => reduce(Collective::Reduce { root: 0 }, input, slot, bytes),
            _ => reduce(Collective::ReduceScatter, input, slot + place * share, share),
        })
    }

    fn drain(&self, slice: Slice, take: &mut impl FnMut(SliceStep) -> Result<()>) -> Result<()> {
        let call = self.call;
        let place = self.cluster.place();
        let near = self.cluster.neighbours().len();
        let slot = self.half(slice, SlotHalf::Incoming);
        let (blocks, is_for_all) = match call.collective {
            Collective::Reduce { root } | Collective::Gather { root } if root != self.cluster.rank => return Ok(()),
            Collective::AllReduce | Collective::Broadcast { .. } => (One { row: 0 }, true),
            Collective::AllGather => (Many(Rows::Distant), true),
            Collective::Reduce { .. } => (One { row: 0 }, false),
            Collective::Gather { .. } => (Many(Rows::All), false),
            Collective::ReduceScatter | Collective::Scatter { .. } => (One { row: place }, false),
            Collective::AllToAll => (Many(Rows::Received), false),
        };
        let (bytes, share) = self.shares(slice, SlotHalf::Incoming, blocks);
        if !is_for_all || near == 1 || bytes <= SMALL_BYTES {
            return take(self.copy(slice, SlotHalf::Incoming, blocks, slot));
        }
        // Each rank reads a share over its own bus.
        let gather = |output| {
            SliceStep::OnNode(Call {
                stream: call.stream,
                ..Call::on_bytes(Collective::AllGather, slot + place * share, output, share)
            })
        };
        if matches!(blocks, One { .. }) && share * near == bytes {
            return take(gather(call.output + slice.offset));
        }
        take(gather(self.addresses.scratch))?;
        take(self.copy(slice, SlotHalf::Incoming, blocks, self.addresses.scratch))
    }

    /// How much of the slot is used, and how much of that is one rank's.
    fn shares(&self, slice: Slice, half: SlotHalf, blocks: Blocks) -> (usize, usize) {
        let bytes =
            if matches!(blocks, Many(_)) { self.slicing.workers * self.region_bytes(slice, half) } else { slice.bytes };
        (bytes, bytes.div_ceil(self.cluster.neighbours().len()).next_multiple_of(ALIGNMENT))
    }

    fn region_bytes(&self, slice: Slice, half: SlotHalf) -> usize {
        self.cluster.rows(self.call.collective)[half as usize] * slice.part_bytes
    }

    fn half(&self, slice: Slice, half: SlotHalf) -> usize {
        self.addresses.slots + Offset::half(slice.index % SLOTS, half, self.cluster.slot_bytes())
    }

    /// `slot` may also be the scratch memory.
    fn copy(&self, slice: Slice, half: SlotHalf, blocks: Blocks, slot: usize) -> SliceStep {
        let fills_slot = matches!(half, SlotHalf::Outgoing);
        let ((rows, row_count), only_row) = match blocks {
            One { row } => ((0, 1), row as u32),
            Many(rows) => (self.addresses.tables[rows as usize], 0),
        };
        SliceStep::Copy(RowCopy {
            buffer: (if fills_slot { self.call.input } else { self.call.output } + slice.offset) as u64,
            slot: slot as u64,
            rows,
            block_bytes: self.call.bytes() as u64,
            slice_bytes: slice.bytes as u32,
            part_bytes: slice.part_bytes as u32,
            region_bytes: self.region_bytes(slice, half) as u32,
            row_count: row_count as u32,
            only_row,
            fills_slot: fills_slot.into(),
        })
    }
}
