//! Algorithms in which every rank talks straight to every other.

use crate::Buffer::{Input, Output};
use crate::{Buffer, Collective, Fold, Round, Send, Source, Span};

/// Shares of a buffer start at multiples of this, so that they are as well aligned as the buffer. A second round would
/// spare no link anything of a buffer that is no longer.
pub const ONE_SHARE_BYTES: usize = 16;

/// The rounds of one rank. All ranks get equally many, though some of a rank's may be empty.
pub fn schedule(collective: Collective, count: usize, element_bytes: usize, rank: usize, ranks: usize) -> Vec<Round> {
    let me = RoundBuilder { rank, ranks };
    let whole = |buffer| Span { buffer, start: 0, count };
    let block = |buffer, owner: usize| Span { buffer, start: owner * count, count };
    let share = |buffer: Buffer, owner: usize| {
        let size = count.div_ceil(ranks).next_multiple_of(ONE_SHARE_BYTES / element_bytes);
        let start = count.min(owner * size);
        Span { buffer, start, count: size.min(count - start) }
    };
    let everyone = |_: usize| true;
    match collective {
        // Two ranks send the same amount either way.
        Collective::AllReduce if ranks <= 2 || count * element_bytes <= ONE_SHARE_BYTES => {
            vec![me.reduce(everyone, |_| whole(Input), whole(Output))]
        }
        Collective::AllReduce => vec![
            me.reduce(everyone, |owner| share(Input, owner), share(Output, rank)),
            me.copy(everyone, everyone, |_| share(Output, rank), |owner| share(Output, owner)),
        ],
        Collective::Reduce { root } => vec![me.reduce(|to| to == root, |_| whole(Input), whole(Output))],
        Collective::ReduceScatter => vec![me.reduce(everyone, |to| block(Input, to), whole(Output))],
        Collective::Broadcast { root } => {
            vec![me.copy(|from| from == root, everyone, |_| whole(Input), |_| whole(Output))]
        }
        Collective::AllGather => vec![me.copy(everyone, everyone, |_| whole(Input), |from| block(Output, from))],
        Collective::AllToAll => vec![me.copy(everyone, everyone, |to| block(Input, to), |from| block(Output, from))],
        Collective::Gather { root } => {
            vec![me.copy(everyone, |to| to == root, |_| whole(Input), |from| block(Output, from))]
        }
        Collective::Scatter { root } => {
            vec![me.copy(|from| from == root, everyone, |to| block(Input, to), |_| whole(Output))]
        }
    }
}

struct RoundBuilder {
    rank: usize,
    ranks: usize,
}

impl RoundBuilder {
    /// Every rank gives `part(to)` to each receiver, which reduces all that it gets.
    fn reduce(&self, receives: impl Fn(usize) -> bool, part: impl Fn(usize) -> Span, into: Span) -> Round {
        let fold = Fold { into, sources: (0..self.ranks).map(|from| self.source(from, &part)).collect() };
        let folds = receives(self.rank).then_some(fold).into_iter().collect();
        Round { sends: self.sends(receives, part), folds, reduces: true }.map_spans(|span| span)
    }

    /// Each sender gives `part(to)` to each receiver, which stores it in `place(from)`.
    fn copy(
        &self,
        sends: impl Fn(usize) -> bool,
        receives: impl Fn(usize) -> bool,
        part: impl Fn(usize) -> Span,
        place: impl Fn(usize) -> Span,
    ) -> Round {
        let senders = (0..self.ranks).filter(|&from| sends(from) && receives(self.rank));
        let folds = senders.map(|from| Fold { into: place(from), sources: vec![self.source(from, &part)] }).collect();
        Round { sends: self.sends(|to| sends(self.rank) && receives(to), part), folds, reduces: false }
            .map_spans(|span| span)
    }

    /// Starts with the next rank, so that not all send to the same one first.
    fn sends(&self, receives: impl Fn(usize) -> bool, part: impl Fn(usize) -> Span) -> Vec<Send> {
        let peers = (1..self.ranks).map(|distance| (self.rank + distance) % self.ranks);
        peers.filter(|&peer| receives(peer)).map(|peer| Send { from: part(peer), peer }).collect()
    }

    fn source(&self, from: usize, part: impl Fn(usize) -> Span) -> Source {
        if from == self.rank { Source::Local(part(from)) } else { Source::Peer(from) }
    }
}
