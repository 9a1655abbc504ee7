//! Picks an algorithm by an estimate of its time. The inputs are those that all ranks agree on, so all pick the same.

use crate::{Algorithm, Collective, Layout, Shape};

/// Microseconds for a step that waits on the one before, for each message, and for each byte.
struct Medium {
    step: f64,
    message: f64,
    byte: f64,
}

const SHARED_MEMORY: Medium = Medium { step: 0.3, message: 0.1, byte: 1.0 / 20e3 };
/// TCP at 20 Gbit/s, which all ranks of a node share.
const NETWORK: Medium = Medium { step: 20.0, message: 4.0, byte: 1.0 / 2.5e3 };
/// What a rank needs to add a byte that has come over the network.
const FOLD_BYTE: f64 = 1.0 / 8e3;
/// About what a node of a chain receives before it passes anything on.
const PIPELINE_BYTES: f64 = 256e3;
/// When more ranks of a node than this all talk to each other at once, their messages queue, for memory or for CPUs.
const UNCROWDED_RANKS: f64 = 8.0;

const SHAPES: [Shape; 4] = [Shape::Radix(2), Shape::Radix(4), Shape::Radix(8), Shape::Chain];

impl Medium {
    fn time(&self, steps: f64, messages: f64, bytes: f64) -> f64 {
        if messages == 0.0 { 0.0 } else { steps * self.step + messages * self.message + bytes * self.byte }
    }
}

/// `bytes` is the call's count in bytes.
pub fn choose(collective: Collective, bytes: usize, layout: &Layout) -> Algorithm {
    let time = |algorithm: &Algorithm| microseconds(collective, *algorithm, bytes as f64, layout);
    candidates(collective, layout).min_by(|a, b| time(a).total_cmp(&time(b))).expect("every collective has one")
}

pub(crate) fn candidates(collective: Collective, layout: &Layout) -> impl Iterator<Item = Algorithm> {
    let (one_shot, one_tree, tree_per_rank) = match collective {
        Collective::AllReduce => (true, true, true),
        Collective::Reduce { .. } | Collective::Broadcast { .. } => (false, true, false),
        Collective::AllGather | Collective::ReduceScatter => (false, false, true),
        // Each block has one sender and one receiver, so there is nothing for a relay to save.
        Collective::AllToAll | Collective::Gather { .. } | Collective::Scatter { .. } => (true, false, false),
    };
    let shapes = &SHAPES[..if layout.nodes() > 2 { SHAPES.len() } else { 1 }];
    let trees = shapes.iter().flat_map(move |&shape| {
        [one_tree.then_some(Algorithm::OneTree(shape)), tree_per_rank.then_some(Algorithm::TreePerRank(shape))]
    });
    one_shot.then_some(Algorithm::OneShot).into_iter().chain(trees.flatten())
}

fn microseconds(collective: Collective, algorithm: Algorithm, bytes: f64, layout: &Layout) -> f64 {
    let nodes = layout.nodes() as f64;
    let neighbours = layout.most_on_a_node() as f64 - 1.0;
    let passes = if collective == Collective::AllReduce { 2.0 } else { 1.0 };
    let steps_and_fan =
        |shape: Shape| (shape.steps(layout.nodes()) as f64, shape.children(0, layout.nodes()).count() as f64);
    // One rank's sending and receiving add up, because it does the copying for both.
    let through_one_rank = SHARED_MEMORY.time(1.0, neighbours, neighbours * bytes);
    let crowding = ((neighbours + 1.0) / UNCROWDED_RANKS).max(1.0);
    match algorithm {
        Algorithm::OneShot if nodes == 1.0 => {
            SHARED_MEMORY.time(1.0, 2.0 * neighbours * crowding, 2.0 * neighbours * bytes)
        }
        Algorithm::OneShot => {
            // In a tree, the nodes share this work.
            let repeated_folds = (nodes - 1.0).powi(2) / nodes * bytes * FOLD_BYTE;
            2.0 * through_one_rank + NETWORK.time(1.0, nodes - 1.0, (nodes - 1.0) * bytes) + repeated_folds
        }
        Algorithm::OneTree(shape) => {
            let (steps, fan) = steps_and_fan(shape);
            let filling = (steps - 1.0).max(0.0) * bytes.min(PIPELINE_BYTES);
            passes * (SHARED_MEMORY.time(0.0, neighbours, bytes) + through_one_rank)
                + passes * NETWORK.time(steps, fan, fan * bytes + filling)
        }
        Algorithm::TreePerRank(shape) => {
            let (steps, fan) = steps_and_fan(shape);
            let ranks = layout.ranks() as f64;
            let total = if collective == Collective::AllReduce { bytes } else { bytes * ranks };
            let others = neighbours / (neighbours + 1.0);
            passes * SHARED_MEMORY.time(1.0, 2.0 * ranks * others * crowding, 1.5 * total * others)
                + passes * NETWORK.time(steps, fan.max(steps), total * (nodes - 1.0) / nodes)
        }
    }
}
