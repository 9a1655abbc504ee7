//! The plans that a rank has used, with what the executor needs to know about each.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rsrun_kernels::{DataType, host};
use rsrun_plan::partial_chunks;
use rsrun_plan::{Algorithm, Collective, Plan, Round};

use super::subgroup::Subgroup;
use crate::algorithm_files::Imported;
use crate::log;

/// For partial results, however many nodes there are.
const PARTIAL_BYTES: usize = 16 << 20;
const SHORTEST_SLICE_BYTES: usize = 4 << 10;
const CACHE_LINE_BYTES: usize = 64;
/// A rank that passes data on does so after this much, while it is still in the cache.
const RELAY_SLICE_BYTES: usize = 512 << 10;

pub struct CachedPlan {
    name: String,
    pub plan: Plan,
    /// All that it talks to, and all that it hears from.
    pub peers: BTreeSet<usize>,
    pub sources: BTreeSet<usize>,
    /// The next rank, unless the first round sends to it anyway.
    pub greeted: Option<usize>,
    /// The rank before, unless that is this one.
    pub previous: Option<usize>,
    /// In place, a fold overwrites what its round sends.
    pub overwrites: bool,
    /// How many a reduction reads.
    pub input_chunks: usize,
    pub partial_chunks: usize,
    /// The same on all ranks.
    slice_bytes: usize,
}

impl CachedPlan {
    fn built_in(collective: Collective, algorithm: Algorithm, group: &Subgroup) -> CachedPlan {
        let layout = &group.layout;
        let ranks = group.members.len();
        let slice_bytes = match algorithm {
            Algorithm::TreePerRank(_) if collective.reduces() => {
                (PARTIAL_BYTES / ranks.div_ceil(layout.fewest_on_a_node())).clamp(SHORTEST_SLICE_BYTES, group.window)
            }
            _ if collective.reduces() => group.window,
            Algorithm::OneTree(_) | Algorithm::TreePerRank(_) if layout.nodes() > 1 => RELAY_SLICE_BYTES,
            _ => usize::MAX,
        };
        let mut plan = Plan::new(collective, algorithm, group.rank, layout);
        group.renumber(&mut plan);
        CachedPlan {
            overwrites: collective == Collective::AllReduce && algorithm == Algorithm::OneShot,
            ..CachedPlan::new(algorithm.to_string(), collective, plan, slice_bytes, group)
        }
    }

    fn imported(file: &Imported, group: &Subgroup) -> CachedPlan {
        log::info(|| file.first_use(group.rank));
        let longest = if file.collective.reduces() { group.window } else { RELAY_SLICE_BYTES };
        let slice_bytes = (PARTIAL_BYTES / file.partial_chunks.next_power_of_two()).clamp(CACHE_LINE_BYTES, longest);
        CachedPlan::new(file.name.clone(), file.collective, file.plan.clone(), slice_bytes, group)
    }

    fn new(name: String, collective: Collective, plan: Plan, slice_bytes: usize, group: &Subgroup) -> CachedPlan {
        let (rank, ranks) = (group.after(0), group.members.len());
        let others = |peer: &usize| *peer != rank;
        let next = group.after(1);
        let previous = group.after(ranks - 1);
        let senders = plan.rounds.iter().flat_map(Round::receives).map(|(peer, _)| peer);
        let sources: BTreeSet<usize> = senders.chain([previous]).filter(others).collect();
        let receivers = plan.rounds.iter().flat_map(|round| &round.sends).map(|send| send.peer);
        let peers = receivers.chain([next]).chain(sources.iter().copied()).filter(others).collect();
        let is_sent_to = plan.rounds.iter().take(1).flat_map(|round| &round.sends).any(|send| send.peer == next);
        CachedPlan {
            name,
            input_chunks: plan.cuts * if collective == Collective::ReduceScatter { ranks } else { 1 },
            partial_chunks: partial_chunks(&plan),
            plan,
            peers,
            sources,
            greeted: (others(&next) && !is_sent_to).then_some(next),
            previous: Some(previous).filter(others),
            overwrites: false,
            slice_bytes,
        }
    }
}

/// A cached plan as it applies to one size and type. The lengths are in elements.
#[derive(Clone)]
pub struct PlanChoice {
    pub cached: Arc<CachedPlan>,
    pub chunk: usize,
    pub slice: usize,
}

/// The last is whether all ranks have the same count, without which they could choose different files.
type PlanKey = (Collective, usize, DataType, bool);

pub struct PlanCache {
    pub group: Subgroup,
    files: Vec<(Imported, Option<Arc<CachedPlan>>)>,
    known: HashMap<(Collective, Algorithm), Arc<CachedPlan>>,
    /// Programs repeat themselves, and choosing takes as long as a small collective does.
    last: Option<(PlanKey, PlanChoice)>,
}

impl PlanCache {
    pub fn new(group: Subgroup, files: Vec<Imported>) -> PlanCache {
        PlanCache {
            group,
            files: files.into_iter().map(|file| (file, None)).collect(),
            known: HashMap::new(),
            last: None,
        }
    }

    pub fn take_files(&mut self) -> Vec<Imported> {
        self.last = None;
        self.files.drain(..).map(|(file, _)| file).collect()
    }

    pub fn has_file_for(&self, collective: Collective) -> bool {
        self.files.iter().any(|(file, _)| file.collective == collective)
    }

    pub fn last_name(&self) -> Option<&str> {
        self.last.as_ref().map(|(_, choice)| choice.cached.name.as_str())
    }

    pub fn choose(&mut self, question: PlanKey) -> &PlanChoice {
        let (collective, count, data_type, is_even) = question;
        let group = &self.group;
        self.last.take_if(|(last, _)| *last != question);
        let (_, choice) = self.last.get_or_insert_with(|| {
            let fits = |file: &Imported| is_even && file.fits(collective, count, data_type.size());
            if let Some((file, cached)) = self.files.iter_mut().find(|(file, _)| fits(file)) {
                let cached = cached.get_or_insert_with(|| Arc::new(CachedPlan::imported(file, group))).clone();
                let slice = cached.slice_bytes / host::partial_size(data_type);
                return (question, PlanChoice { chunk: count / cached.plan.cuts, slice, cached });
            }
            let algorithm = rsrun_plan::choose(collective, count * data_type.size(), &group.layout);
            let entry = self.known.entry((collective, algorithm));
            let cached = entry.or_insert_with(|| Arc::new(CachedPlan::built_in(collective, algorithm, group))).clone();
            let has_partials = collective.reduces() && group.layout.nodes() > 1;
            let widest = if has_partials { host::partial_size(data_type) } else { data_type.size() };
            // Every chunk is then as well aligned as the buffer.
            let chunk =
                if cached.plan.cuts > 1 { count.div_ceil(cached.plan.cuts).next_multiple_of(64) } else { count };
            (question, PlanChoice { chunk, slice: (cached.slice_bytes / widest).min(isize::MAX as usize), cached })
        });
        choice
    }
}
