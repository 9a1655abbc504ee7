use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use super::*;
use crate::ir::{Area, BufferMode, MemoryLayout, Program};
use crate::verify::Proof;

/// An element is the list of (rank, input index) that went into it, in order.
type Element = Vec<(usize, usize)>;

/// Runs all ranks' schedules slice by slice, and returns their outputs.
fn run(collective: Collective, count: usize, ranks: usize, slice: usize) -> Vec<HashMap<usize, Element>> {
    let schedules: Vec<_> = (0..ranks).map(|rank| schedule(collective, count, 8, rank, ranks)).collect();
    let mut outputs = vec![HashMap::<usize, Element>::new(); ranks];
    for round in 0..schedules[0].len() {
        let slices: Vec<Vec<Round>> = schedules.iter().map(|rounds| rounds[round].slices(slice).collect()).collect();
        for step in 0..slices.iter().map(Vec::len).max().unwrap() {
            let read = |outputs: &[HashMap<usize, Element>], rank: usize, span: Span| -> Vec<Element> {
                let element = |index| {
                    if span.buffer == Buffer::Input { vec![(rank, index)] } else { outputs[rank][&index].clone() }
                };
                (span.start..span.start + span.count).map(element).collect()
            };
            let parts = || slices.iter().enumerate().filter_map(|(rank, slices)| Some((rank, slices.get(step)?)));
            let mut messages = HashMap::new();
            for (rank, send) in parts().flat_map(|(rank, part)| part.sends.iter().map(move |send| (rank, send))) {
                assert!(messages.insert((rank, send.peer), read(&outputs, rank, send.from)).is_none());
            }
            for (rank, fold) in parts().flat_map(|(rank, part)| part.folds.iter().map(move |fold| (rank, fold))) {
                let mut result = vec![Element::new(); fold.into.count];
                for source in &fold.sources {
                    let elements = match *source {
                        Source::Local(span) => read(&outputs, rank, span),
                        Source::Peer(peer) => messages.remove(&(peer, rank)).expect("nobody sends this"),
                    };
                    assert_eq!(elements.len(), result.len());
                    result.iter_mut().zip(elements).for_each(|(sum, element)| sum.extend(element));
                }
                outputs[rank].extend((fold.into.start..).zip(result));
            }
            assert!(messages.is_empty(), "nobody receives these");
        }
    }
    outputs
}

pub(crate) fn expected(collective: Collective, count: usize, ranks: usize, rank: usize) -> Vec<Element> {
    let sum = |index: usize| (0..ranks).map(|from| (from, index)).collect();
    let blocks =
        |offset: usize| (0..ranks * count).map(|index| vec![(index / count, offset + index % count)]).collect();
    match collective {
        Collective::Reduce { root } | Collective::Gather { root } if rank != root => Vec::new(),
        Collective::AllReduce | Collective::Reduce { .. } => (0..count).map(sum).collect(),
        Collective::ReduceScatter => (rank * count..(rank + 1) * count).map(sum).collect(),
        Collective::Broadcast { root } => (0..count).map(|index| vec![(root, index)]).collect(),
        Collective::Scatter { root } => (0..count).map(|index| vec![(root, rank * count + index)]).collect(),
        Collective::AllGather | Collective::Gather { .. } => blocks(0),
        Collective::AllToAll => blocks(rank * count),
    }
}

/// Runs all ranks' plans with one element in each chunk. A round ends only when its messages have been taken, as
/// with the smallest of buffers. Returns the outputs, and how many chunks crossed the network.
pub(crate) fn run_plans(plans: &[Plan], layout: &Layout) -> (Vec<Vec<Element>>, usize) {
    let mut memory = HashMap::<(usize, bool, usize), Element>::new();
    let read = |memory: &HashMap<_, Element>, rank: usize, span: Span| match span.buffer {
        Buffer::Input => vec![(rank, span.start)],
        other => memory[&(rank, other == Buffer::Output, span.start)].clone(),
    };
    let mut messages = HashMap::<(usize, usize), VecDeque<Element>>::new();
    // Each rank's round, and the next fold in it once the round's messages are sent.
    let mut states = vec![(0, None); plans.len()];
    let mut crossings = 0;
    loop {
        let before = states.clone();
        for (rank, (round, next_fold)) in states.iter_mut().enumerate() {
            let Some(Round { sends, folds, reduces }) = plans[rank].rounds.get(*round) else { continue };
            for send in sends.iter().filter(|_| next_fold.is_none()) {
                messages.entry((rank, send.peer)).or_default().push_back(read(&memory, rank, send.from));
                crossings += usize::from(layout.node_of(rank) != layout.node_of(send.peer));
            }
            let next = next_fold.get_or_insert(0);
            let is_waiting = |from, to| messages.get(&(from, to)).is_some_and(|queue| !queue.is_empty());
            let Some(fold) = folds.get(*next) else {
                if !sends.iter().any(|send| is_waiting(rank, send.peer)) {
                    *round += 1;
                    *next_fold = None;
                }
                continue;
            };
            if fold.sources.iter().all(|source| !matches!(*source, Source::Peer(peer) if !is_waiting(peer, rank))) {
                assert!(*reduces || fold.sources.len() == 1);
                let parts = fold.sources.iter().flat_map(|source| match *source {
                    Source::Local(span) => read(&memory, rank, span),
                    Source::Peer(peer) => messages.get_mut(&(peer, rank)).unwrap().pop_front().unwrap(),
                });
                let result = parts.collect();
                memory.insert((rank, fold.into.buffer == Buffer::Output, fold.into.start), result);
                *next += 1;
            }
        }
        if states == before {
            break;
        }
    }
    assert!(states.iter().zip(plans).all(|(state, plan)| state.0 == plan.rounds.len()), "deadlock at {states:?}");
    let output = |rank| (0..).map_while(|index| memory.get(&(rank, true, index)).cloned()).collect();
    ((0..plans.len()).map(output).collect(), crossings)
}

/// Runs plans with the smallest of buffers.
pub(crate) fn assert_plans_are_right(collective: Collective, plans: &[Plan], layout: &Layout) {
    for (rank, mut output) in run_plans(plans, layout).0.into_iter().enumerate() {
        output.iter_mut().for_each(|element| element.sort());
        assert_eq!(output, expected(collective, plans[0].cuts, plans.len(), rank));
    }
}

/// Also in place, and in whatever order the executor does the parts of a round.
pub(crate) fn assert_lowering_is_right(proof: &Proof) {
    let (program, plans) = (proof.program, proof.plans());
    assert_plans_are_right(program.collective, &plans, &Layout::new(plans.iter().map(|_| 0)));
    Program::from_plans(String::new(), program.collective, &plans).verify().unwrap();
    let memory = MemoryLayout::new(program, BufferMode::InPlace);
    for (rank, plan) in plans.iter().enumerate().filter(|_| program.collective.reduces()) {
        let cell = |span: Span| match span.buffer {
            Buffer::Input => memory.number(rank, Area::Input.at(span.start)),
            Buffer::Output => memory.number(rank, Area::Output.at(span.start)),
            Buffer::Partial => memory.chunks + span.start,
        };
        for Round { sends, folds, .. } in &plan.rounds {
            for fold in folds {
                let others = folds.iter().filter(|other| *other != fold).flat_map(|other| &other.sources);
                let local =
                    others.filter_map(|source| if let Source::Local(span) = source { Some(*span) } else { None });
                assert!(local.chain(sends.iter().map(|send| send.from)).all(|read| cell(read) != cell(fold.into)));
            }
        }
    }
}

pub(crate) struct Dice(TestRng);

impl Dice {
    pub fn new() -> Dice {
        Dice(TestRng::deterministic_rng(RngAlgorithm::XorShift))
    }

    pub fn seeded(seed: usize) -> Dice {
        let bytes = (seed as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).to_le_bytes();
        Dice(TestRng::from_seed(RngAlgorithm::XorShift, &bytes))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }
}

#[test]
fn the_algorithm_follows_the_size_and_the_layout() {
    let node = Layout::new([0; 8]);
    let cluster = Layout::new((0..512).map(|rank| rank / 8));
    assert_eq!(choose(Collective::AllReduce, 8, &node), Algorithm::OneShot);
    assert!(matches!(choose(Collective::AllReduce, 8, &Layout::new([0; 64])), Algorithm::OneTree(_)));
    assert!(matches!(choose(Collective::AllReduce, 1 << 20, &node), Algorithm::TreePerRank(_)));
    assert!(matches!(choose(Collective::AllReduce, 8, &cluster), Algorithm::OneTree(Shape::Radix(_))));
    assert!(matches!(choose(Collective::AllReduce, 1 << 26, &cluster), Algorithm::TreePerRank(Shape::Radix(_))));
    assert_eq!(choose(Collective::Broadcast { root: 3 }, 1 << 28, &cluster), Algorithm::OneTree(Shape::Chain));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn every_schedule_computes_its_collective(kind in 0..9usize, ranks in 1..10usize, root in 0..9usize, count in 0..40usize, slice in 1..50usize) {
        let kinds = Collective::all(root % ranks);
        // The ninth kind is an all-reduce that is large enough for two rounds.
        let (collective, count) = kinds.get(kind).map_or((Collective::AllReduce, count + (33 << 10) / ranks.max(2).saturating_sub(1)), |&kind| (kind, count));
        for (rank, output) in run(collective, count, ranks, slice).into_iter().enumerate() {
            prop_assert!(output == expected(collective, count, ranks, rank).into_iter().enumerate().collect());
        }
    }

    #[test]
    fn every_plan_computes_its_collective(kind in 0..8usize, root in 0..20usize, nodes in 1..14u8, names in prop::collection::vec(any::<u8>(), 1..20)) {
        let layout = Layout::new(names.iter().map(|name| name % nodes));
        let ranks = layout.ranks();
        let collective = Collective::all(root % layout.ranks())[kind];
        for algorithm in algorithms::candidates(collective, &layout) {
            let plans: Vec<Plan> = (0..ranks).map(|rank| Plan::new(collective, algorithm, rank, &layout)).collect();
            let (outputs, crossings) = run_plans(&plans, &layout);
            // Equal orders of reduction are what makes equal bits.
            prop_assert!(collective != Collective::AllReduce || outputs.iter().all(|output| *output == outputs[0]));
            for (rank, mut output) in outputs.into_iter().enumerate() {
                if layout.nodes() > 1 {
                    output.iter_mut().for_each(|element| element.sort());
                }
                prop_assert_eq!(output, expected(collective, plans[0].cuts, ranks, rank), "{:?}", algorithm);
            }
            let trees = match algorithm {
                Algorithm::OneShot => continue,
                Algorithm::OneTree(_) => 1,
                Algorithm::TreePerRank(_) => ranks,
            };
            let passes = 1 + usize::from(collective == Collective::AllReduce);
            prop_assert_eq!(crossings, passes * trees * (layout.nodes() - 1));
        }
    }
}

/// What the library would run for a large call.
fn large_plans(nodes: usize) -> (Layout, [(Collective, Algorithm); 3]) {
    let layout = Layout::new((0..8 * nodes).map(|rank| rank / 8));
    let collectives = [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter];
    let chosen = collectives.map(|collective| (collective, choose(collective, 1 << 30, &layout)));
    (layout, chosen)
}

#[test]
fn on_large_clusters_no_link_carries_more_than_in_a_ring() {
    // Like nodes have like plans, but for their numbers.
    for (nodes, counted_nodes) in [(48, Vec::from_iter(0..48)), (1024, vec![0, 341, 1023])] {
        let (layout, chosen) = large_plans(nodes);
        for ((collective, algorithm), &node) in
            chosen.iter().flat_map(|its| counted_nodes.iter().map(|node| (*its, node)))
        {
            let in_ring = (1 + usize::from(collective == Collective::AllReduce)) * (layout.ranks() - 1);
            for &rank in layout.members(node) {
                let rounds = Plan::new(collective, algorithm, rank, &layout).rounds;
                let sent: Vec<usize> = rounds.iter().flat_map(|round| &round.sends).map(|send| send.peer).collect();
                let received: Vec<usize> = rounds.iter().flat_map(Round::receives).map(|(peer, _)| peer).collect();
                for mut peers in [sent, received] {
                    assert_eq!(peers.len(), in_ring);
                    peers.retain(|&peer| layout.node_of(peer) != node);
                    // A ring crosses each node's network link once, which its 8 adapters share here.
                    assert!(8 * peers.len() <= in_ring);
                    peers.sort();
                    peers.dedup();
                    assert!(peers.len() <= 5 * nodes.ilog2() as usize, "{algorithm} has {} distant peers", peers.len());
                }
            }
        }
    }
}

#[test]
fn plans_for_large_clusters_pass_the_verifier() {
    let verify = |collective, algorithm, layout: &Layout| {
        let program = Program::built_in(collective, algorithm, layout);
        assert!(!program.verify().unwrap().ranks_round_differently());
    };
    let (layout, chosen) = large_plans(48);
    chosen.into_iter().for_each(|(collective, algorithm)| verify(collective, algorithm, &layout));
    // A tree for each of 8,192 ranks makes 268 million steps. The trees share no chunk, so some are verified alone.
    let (layout, [(_, Algorithm::TreePerRank(shape)), ..]) = large_plans(1024) else { panic!("it has one tree") };
    verify(Collective::AllReduce, Algorithm::OneTree(shape), &layout);
    for root in [1, 2730, 8191] {
        verify(Collective::Reduce { root }, Algorithm::OneTree(shape), &layout);
        verify(Collective::Broadcast { root }, Algorithm::OneTree(shape), &layout);
    }
}
