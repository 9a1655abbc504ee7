//! How a call is cut into slices, and what each worker does with its part of one. All ranks work this out alike.
//!
//! A slice is the same stretch of each block of the call. In a slot, each worker has a region with one row for each
//! block that passes through, and a row holds that worker's part of the stretch.

use rsrun_kernels::cuda::MAX_RANKS;
use rsrun_plan::Layout;

use crate::host::Bounds;
use crate::{Call, Collective, DataType, E4M3, E5M2, Factor, Operator, Reduction, f16};

/// Parts and shares begin at multiples of this.
pub const ALIGNMENT: usize = 16;
/// Less is not worth another worker.
const BYTES_PER_WORKER: usize = 192 << 10;
/// Nothing overlaps with the first slice's way up and the last one's way down, so a call has about this many.
const USUAL_SLICES: usize = 8;
const SHORTEST_SLICE_BYTES: usize = 1 << 20;
/// Longer ones leave the CPUs' caches before the workers have read them.
const LONGEST_SLICE_BYTES: usize = 4 << 20;
/// One thread moves a few GB/s, so a node with few ranks has several in each.
const USUAL_WORKERS: usize = 6;

pub struct Cluster {
    pub nodes: Layout,
    pub rank: usize,
    /// On each node. They take turns among its first ranks.
    pub workers: usize,
    /// The ranks are numbered node by node.
    pub is_in_order: bool,
}

#[derive(Clone, Copy)]
pub struct Slice {
    pub index: usize,
    /// In each block.
    pub offset: usize,
    pub bytes: usize,
    pub part_bytes: usize,
}

pub struct Slicing {
    pub workers: usize,
    pub slices: usize,
    block_bytes: usize,
    slice_bytes: usize,
}

impl Slicing {
    pub fn slice(&self, index: usize) -> Slice {
        let offset = index * self.slice_bytes;
        let bytes = self.slice_bytes.min(self.block_bytes - offset);
        Slice { index, offset, bytes, part_bytes: bytes.div_ceil(self.workers).next_multiple_of(ALIGNMENT) }
    }
}

impl Cluster {
    /// `threads` is how many workers each rank is to have.
    pub fn new(nodes: Layout, rank: usize, threads: Option<usize>) -> Cluster {
        let ranks = nodes.fewest_on_a_node();
        let workers = ranks * threads.unwrap_or(USUAL_WORKERS / ranks).clamp(1, MAX_RANKS / ranks);
        let is_in_order = (0..nodes.ranks()).map(|rank| nodes.node_of(rank)).is_sorted();
        Cluster { nodes, rank, workers, is_in_order }
    }

    pub fn node(&self) -> usize {
        self.nodes.node_of(self.rank)
    }

    pub fn neighbours(&self) -> &[usize] {
        self.nodes.members(self.node())
    }

    pub fn place(&self) -> usize {
        self.neighbours().binary_search(&self.rank).expect("it is on its node")
    }

    /// Those that run in this rank's process.
    pub fn own_workers(&self) -> impl Iterator<Item = usize> {
        let ranks = self.nodes.fewest_on_a_node();
        let place = self.place();
        (0..self.workers).filter(move |worker| worker % ranks == place)
    }

    /// The rank that has the worker, on each node.
    pub fn partners(&self, worker: usize) -> Vec<usize> {
        (0..self.nodes.nodes()).map(|node| self.nodes.members(node)[worker % self.nodes.fewest_on_a_node()]).collect()
    }

    /// Whether the node's blocks follow each other in a buffer, so that its own kernels can exchange them.
    pub fn is_consecutive(&self) -> bool {
        let neighbours = self.neighbours();
        neighbours[neighbours.len() - 1] - neighbours[0] < neighbours.len()
    }

    /// How many of a node's blocks reach this node through a slot, in an all-gather or an all-to-all.
    pub fn distant_on(&self, node: usize) -> usize {
        if node == self.node() && self.is_consecutive() { 0 } else { self.nodes.members(node).len() }
    }

    /// For each direction. The shares of a node's ranks may end after the slice does.
    pub fn slot_bytes(&self) -> usize {
        LONGEST_SLICE_BYTES.max(self.most_rows(Collective::AllToAll) * self.workers * ALIGNMENT) + MAX_RANKS * ALIGNMENT
    }

    pub fn slicing(&self, call: &Call) -> Slicing {
        let block_bytes = call.bytes();
        let rows = self.most_rows(call.collective);
        let total = block_bytes * rows;
        let workers = (total / BYTES_PER_WORKER).min(block_bytes / ALIGNMENT).clamp(1, self.workers);
        let wanted = (total / USUAL_SLICES).next_power_of_two().clamp(SHORTEST_SLICE_BYTES, LONGEST_SLICE_BYTES);
        let part_bytes = ALIGNMENT.max(1 << (wanted / rows / workers).max(1).ilog2());
        let slice_bytes = workers * part_bytes;
        Slicing { workers, slices: block_bytes.div_ceil(slice_bytes), block_bytes, slice_bytes }
    }

    /// How many rows go to the workers, and how many come from them.
    pub fn rows(&self, collective: Collective) -> [usize; 2] {
        let all = self.nodes.ranks();
        let near = self.neighbours().len();
        let distant = all - near + self.distant_on(self.node());
        match collective {
            Collective::AllReduce | Collective::Reduce { .. } | Collective::Broadcast { .. } => [1, 1],
            Collective::AllGather => [near, distant],
            Collective::Gather { .. } => [near, all],
            Collective::ReduceScatter | Collective::Scatter { .. } => [all, near],
            Collective::AllToAll => [distant * near; 2],
        }
    }

    /// What a worker runs with its partners, on its regions for the two directions. The nodes are the ranks of that.
    pub fn between_nodes(&self, call: &Call, slice: Slice, [input, output]: [usize; 2]) -> (Call, Option<Bounds>) {
        let part = slice.part_bytes / call.data_type.size();
        let near = self.neighbours().len();
        let by_node = |rows: &dyn Fn(usize) -> usize| {
            let ends = (0..self.nodes.nodes()).scan(0, |end, node| {
                *end += rows(node) * part;
                Some(*end)
            });
            [0].into_iter().chain(ends).collect::<Vec<_>>()
        };
        let own = || vec![0, near * part];
        let all = || by_node(&|node| self.nodes.members(node).len());
        let most = self.nodes.most_on_a_node();
        let (rows, bounds) = match call.collective {
            Collective::AllReduce | Collective::Reduce { .. } | Collective::Broadcast { .. } => (1, None),
            Collective::AllGather => (most, Some([own(), by_node(&|node| self.distant_on(node))])),
            Collective::Gather { .. } => (most, Some([own(), all()])),
            Collective::ReduceScatter | Collective::Scatter { .. } => (most, Some([all(), own()])),
            Collective::AllToAll => {
                (most * most, Some([(); 2].map(|()| by_node(&|node| self.distant_on(node) * near))))
            }
        };
        let root = call.collective.root().map_or(0, |root| self.nodes.node_of(root));
        let collective = Collective::all(root)[call.collective.number()];
        (Call { collective, input, output, count: rows * part, ..*call }, bounds)
    }

    /// What the node's kernels do of a reduction, and what the workers then divide an average by. The sum of a type
    /// with little range could overflow, so its inputs are first divided by a power of two, which is exact.
    pub fn split_reduction(&self, call: &Call) -> (Reduction, f64) {
        let ranks = self.nodes.ranks();
        if call.reduction.operator != Operator::Average {
            return (call.reduction, 1.0);
        }
        // The least value of e4m3 is 2^-9.
        let power = ranks.next_power_of_two().min(if call.data_type.size() == 1 { 512 } else { usize::MAX }) as f32;
        let bits = match call.data_type {
            DataType::F16 => f16::from_f32(power.recip()).to_bits(),
            DataType::F8E4M3 => E4M3::from_f32(power.recip()).0.into(),
            DataType::F8E5M2 => E5M2::from_f32(power.recip()).0.into(),
            _ => return (Reduction::SUM, ranks as f64),
        };
        let factor = Some(Factor::Value(u64::from(bits).to_le_bytes()));
        (Reduction { factor, ..Reduction::SUM }, ranks as f64 / f64::from(power))
    }

    /// In a slot of any node.
    fn most_rows(&self, collective: Collective) -> usize {
        match collective {
            Collective::AllReduce | Collective::Reduce { .. } | Collective::Broadcast { .. } => 1,
            Collective::AllToAll => self.nodes.ranks() * self.nodes.most_on_a_node(),
            _ => self.nodes.ranks(),
        }
    }
}
