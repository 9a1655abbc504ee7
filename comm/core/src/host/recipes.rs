//! The plans that a rank has used, with what the executor needs to know about each.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rsrun_kernels::{DataType, host};
use rsrun_plan::{Algorithm, Collective, Plan, Round};

use crate::transport::Switchboard;

/// For partial results, however many nodes there are.
const PARTIAL_BYTES: usize = 16 << 20;
const SHORTEST_SLICE_BYTES: usize = 4 << 10;
/// A rank that passes data on does so after this much, while it is still in the cache.
const RELAY_SLICE_BYTES: usize = 512 << 10;

pub struct Recipe {
    pub plan: Plan,
    /// All that it talks to, and all that it hears from.
    pub peers: BTreeSet<usize>,
    pub sources: BTreeSet<usize>,
    /// The next rank, unless the first round sends to it anyway.
    pub greeted: Option<usize>,
    /// In place, a fold overwrites what its round sends.
    pub overwrites: bool,
    /// How many a reduction reads.
    pub input_chunks: usize,
    /// The same on all ranks.
    slice_bytes: usize,
}

impl Recipe {
    fn new(collective: Collective, algorithm: Algorithm, board: &Switchboard) -> Recipe {
        let (rank, layout, ranks) = (board.rank, &board.layout, board.layout.ranks());
        let plan = Plan::new(collective, algorithm, rank, layout);
        let others = |peer: &usize| *peer != rank;
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        let senders = plan.rounds.iter().flat_map(Round::receives).map(|(peer, _)| peer);
        let sources: BTreeSet<usize> = senders.chain([previous]).filter(others).collect();
        let receivers = plan.rounds.iter().flat_map(|round| &round.sends).map(|send| send.peer);
        let peers = receivers.chain([next]).chain(sources.iter().copied()).filter(others).collect();
        let is_sent_to = plan.rounds.iter().take(1).flat_map(|round| &round.sends).any(|send| send.peer == next);
        let slice_bytes = match algorithm {
            Algorithm::TreePerRank(_) if collective.reduces() => {
                (PARTIAL_BYTES / ranks.div_ceil(layout.fewest_on_a_node())).clamp(SHORTEST_SLICE_BYTES, board.window())
            }
            _ if collective.reduces() => board.window(),
            Algorithm::OneTree(_) | Algorithm::TreePerRank(_) if layout.nodes() > 1 => RELAY_SLICE_BYTES,
            _ => usize::MAX,
        };
        Recipe {
            input_chunks: if collective == Collective::ReduceScatter { ranks } else { plan.cuts },
            plan,
            peers,
            sources,
            greeted: (others(&next) && !is_sent_to).then_some(next),
            overwrites: collective == Collective::AllReduce && algorithm == Algorithm::OneShot,
            slice_bytes,
        }
    }
}

/// A recipe as it applies to one size and type. The lengths are in elements.
#[derive(Clone)]
pub struct Choice {
    pub recipe: Arc<Recipe>,
    pub chunk: usize,
    pub slice: usize,
}

type Question = (Collective, usize, DataType);

#[derive(Default)]
pub struct Recipes {
    known: HashMap<(Collective, Algorithm), Arc<Recipe>>,
    /// Programs repeat themselves, and choosing takes as long as a small collective does.
    last: Option<(Question, Choice)>,
}

impl Recipes {
    pub fn choose(&mut self, question @ (collective, count, data_type): Question, board: &Switchboard) -> &Choice {
        self.last.take_if(|(last, _)| *last != question);
        let (_, choice) = self.last.get_or_insert_with(|| {
            let algorithm = rsrun_plan::choose(collective, count * data_type.size(), &board.layout);
            let entry = self.known.entry((collective, algorithm));
            let recipe = entry.or_insert_with(|| Arc::new(Recipe::new(collective, algorithm, board))).clone();
            let has_partials = collective.reduces() && board.layout.nodes() > 1;
            let widest = if has_partials { host::partial_size(data_type) } else { data_type.size() };
            // Every chunk is then as well aligned as the buffer.
            let chunk =
                if recipe.plan.cuts > 1 { count.div_ceil(recipe.plan.cuts).next_multiple_of(64) } else { count };
            (question, Choice { chunk, slice: (recipe.slice_bytes / widest).min(isize::MAX as usize), recipe })
        });
        choice
    }
}
