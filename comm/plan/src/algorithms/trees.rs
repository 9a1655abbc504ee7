//! Algorithms that know the nodes.
//!
//! The data is cut into chunks, and each chunk has an owner and a tree. The tree joins one relay on every node, and
//! each relay's other children are its node's ranks, so a chunk crosses the network once for each node. *Spreading*
//! copies chunks down their trees, and *collecting* reduces them upwards. An all-reduce does one and then the other.
//!
//! With a chunk for each rank, trees of radix 2 amount to recursive halving and to Bruck's all-gather, and trees on
//! one node to the two-shot all-reduce. None needs the number of ranks or nodes to be a power of anything.

use std::collections::BTreeMap;
use std::iter::successors;

use crate::Buffer::{Input, Output, Partial};
use crate::{Buffer, Collective, Fold, Layout, Round, Send, Source, Span, schedule};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every rank sends straight to every other. An all-reduce on several nodes does so between one rank of each.
    OneShot,
    /// The whole buffer is one chunk.
    OneTree(Shape),
    TreePerRank(Shape),
}

/// How a tree joins the nodes. They are numbered by their distance from the owner's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    Chain,
    /// In each step, every node that has the chunk passes it to `radix - 1` more.
    Radix(usize),
}

impl Shape {
    /// The parent's distance, and the step in which the two talk.
    fn parent(self, distance: usize) -> (usize, usize) {
        match self {
            Shape::Chain => (distance - 1, distance - 1),
            Shape::Radix(radix) => (distance % radix.pow(distance.ilog(radix)), distance.ilog(radix) as usize),
        }
    }

    pub(crate) fn children(self, distance: usize, nodes: usize) -> impl Iterator<Item = usize> {
        let (first, radix, strides) = match self {
            Shape::Chain => (1, 2, 1),
            Shape::Radix(radix) => (distance.checked_ilog(radix).map_or(1, |step| radix.pow(step + 1)), radix, nodes),
        };
        let strides = successors(Some(first), move |stride| Some(stride * radix)).take(strides);
        let offsets = strides.flat_map(move |stride| (1..radix).map(move |multiple| multiple * stride));
        offsets.map(move |offset| distance + offset).take_while(move |&child| child < nodes)
    }

    pub(crate) fn steps(self, nodes: usize) -> usize {
        if nodes > 1 { self.parent(nodes - 1).1 + 1 } else { 0 }
    }
}

/// One rank's part in a collective. Elements at different offsets within their chunks never meet, so an executor
/// may take a slice of every chunk through all rounds before it starts on the next slice.
#[derive(Debug, Clone)]
pub struct Plan {
    /// None is empty, so the ranks' rounds need not line up.
    pub rounds: Vec<Round>,
    /// Into how many chunks the call's count is cut. Where a buffer has a block for each rank, each block is a chunk.
    pub cuts: usize,
}

impl Plan {
    /// `algorithm` must be one that [`crate::choose`] considers for the collective.
    pub fn new(collective: Collective, algorithm: Algorithm, rank: usize, layout: &Layout) -> Plan {
        let ranks = layout.ranks();
        let trees = |shape, owners| Trees { layout, rank, shape, owners };
        let forest = match algorithm {
            Algorithm::OneShot if collective == Collective::AllReduce && layout.nodes() > 1 => {
                return Plan { rounds: between_leaders(rank, layout), cuts: 1 };
            }
            Algorithm::OneShot => return Plan { rounds: used(schedule(collective, 1, 1, rank, ranks)), cuts: 1 },
            Algorithm::OneTree(shape) => trees(shape, vec![collective.root().unwrap_or(0)]),
            Algorithm::TreePerRank(shape) => trees(shape, (0..ranks).collect()),
        };
        let (rounds, cuts) = match collective {
            Collective::AllReduce => {
                let up = forest.collect(|own| chunk(Output, own));
                let down = forest.spread(|own| chunk(Output, own));
                ([up, down].concat(), forest.owners.len())
            }
            Collective::Reduce { .. } | Collective::ReduceScatter => (forest.collect(|_| chunk(Output, 0)), 1),
            Collective::Broadcast { .. } | Collective::AllGather => (forest.spread(|_| chunk(Input, 0)), 1),
            _ => unreachable!("{collective:?} has no {algorithm:?}"),
        };
        Plan { rounds, cuts }
    }
}

fn chunk(buffer: Buffer, index: usize) -> Span {
    Span { buffer, start: index, count: 1 }
}

fn used(rounds: impl IntoIterator<Item = Round>) -> Vec<Round> {
    rounds.into_iter().filter(|round| !round.sends.is_empty() || !round.folds.is_empty()).collect()
}

/// Reduces in the order of `ranks`, with `own` standing for this one.
fn reduction(into: Span, ranks: impl IntoIterator<Item = usize>, rank: usize, own: Span) -> Fold {
    let source = |from| if from == rank { Source::Local(own) } else { Source::Peer(from) };
    Fold { into, sources: ranks.into_iter().map(source).collect() }
}

fn between_leaders(rank: usize, layout: &Layout) -> Vec<Round> {
    let members = layout.members(layout.node_of(rank));
    let result = chunk(Output, 0);
    let send = |from, peers: &[usize]| {
        peers.iter().filter(|&&peer| peer != rank).map(|&peer| Send { from, peer }).collect::<Vec<_>>()
    };
    let round = |sends, fold: Option<Fold>, reduces| Round { sends, folds: fold.into_iter().collect(), reduces };
    if rank != members[0] {
        let copy = Fold { into: result, sources: vec![Source::Peer(members[0])] };
        return vec![round(send(chunk(Input, 0), &members[..1]), None, true), round(Vec::new(), Some(copy), false)];
    }
    let leaders: Vec<usize> = (0..layout.nodes()).map(|node| layout.members(node)[0]).collect();
    let own = chunk(if members.len() > 1 { Partial } else { Input }, 0);
    let on_node = (members.len() > 1).then(|| reduction(own, members.iter().copied(), rank, chunk(Input, 0)));
    used([
        round(Vec::new(), on_node, true),
        round(send(own, &leaders), Some(reduction(result, leaders.iter().copied(), rank, own)), true),
        round(send(result, members), None, false),
    ])
}

struct Trees<'a> {
    layout: &'a Layout,
    rank: usize,
    shape: Shape,
    /// Of each chunk.
    owners: Vec<usize>,
}

/// This rank's place in one tree. Steps are counted from the owner down, and the last is within the nodes.
struct TreePosition {
    /// With its step.
    parent: Option<(usize, usize)>,
    /// By step.
    children: BTreeMap<usize, Vec<usize>>,
}

impl Trees<'_> {
    fn last_step(&self) -> usize {
        self.shape.steps(self.layout.nodes())
    }

    fn place(&self, owner: usize) -> TreePosition {
        let layout = self.layout;
        let nodes = self.layout.nodes();
        let home = layout.node_of(owner);
        let node = layout.node_of(self.rank);
        let relay = |distance: usize| layout.relay((home + distance) % nodes, owner);
        let distance = (node + nodes - home) % nodes;
        let mut children = BTreeMap::<usize, Vec<usize>>::new();
        if self.rank != relay(distance) {
            return TreePosition { parent: Some((relay(distance), self.last_step())), children };
        }
        let remote = self.shape.children(distance, nodes).map(|child| (relay(child), self.shape.parent(child).1));
        let local = layout.members(node).iter().filter(|&&member| member != self.rank);
        for (child, step) in remote.chain(local.map(|&member| (member, self.last_step()))) {
            children.entry(step).or_default().push(child);
        }
        let parent = (distance > 0).then(|| self.shape.parent(distance)).map(|(parent, step)| (relay(parent), step));
        TreePosition { parent, children }
    }

    /// `origin` says where an owner has its chunk.
    fn spread(&self, origin: impl Fn(usize) -> Span) -> Vec<Round> {
        let mut rounds = vec![Round::default(); self.last_step() + 1];
        for (index, &owner) in self.owners.iter().enumerate() {
            let place = self.place(owner);
            let into = chunk(Output, index);
            let from = if owner == self.rank { origin(index) } else { into };
            match place.parent {
                Some((parent, step)) => rounds[step].folds.push(Fold { into, sources: vec![Source::Peer(parent)] }),
                None if from == into => {}
                None => {
                    let step = place.children.keys().next().unwrap_or(&0);
                    rounds[*step].folds.push(Fold { into, sources: vec![Source::Local(from)] });
                }
            }
            for (step, children) in place.children {
                rounds[step].sends.extend(children.into_iter().map(|peer| Send { from, peer }));
            }
        }
        used(rounds)
    }

    /// `destination` says where an owner puts its chunk.
    fn collect(&self, destination: impl Fn(usize) -> Span) -> Vec<Round> {
        let mut rounds = vec![Round { reduces: true, ..Round::default() }; self.last_step() + 1];
        for (index, &owner) in self.owners.iter().enumerate() {
            let mut place = self.place(owner);
            let mut so_far = chunk(Input, index);
            if self.layout.ranks() == 1 {
                place.children.insert(0, Vec::new());
            }
            while let Some((step, mut ranks)) = place.children.pop_last() {
                let is_complete = owner == self.rank && place.children.is_empty();
                let into = if is_complete { destination(index) } else { chunk(Partial, index) };
                ranks.push(self.rank);
                ranks.sort();
                rounds[step].folds.push(reduction(into, ranks, self.rank, so_far));
                so_far = into;
            }
            if let Some((peer, step)) = place.parent {
                rounds[step].sends.push(Send { from: so_far, peer });
            }
        }
        used(rounds.into_iter().rev())
    }
}
