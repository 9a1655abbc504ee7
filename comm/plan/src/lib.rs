//! Collective algorithms as data. A schedule says who sends and combines what, and in which order; an executor
//! decides how bytes move.
//!
//! [`schedule`] gives all-pairs rounds whose spans count elements. A [`Plan`] holds rounds whose spans count chunks,
//! so one plan serves every size; [`choose`] picks its algorithm.
//!
//! A file is read by [`formats`] into an [`ir::Program`], which [`verify`] proves and turns into plans.
#![forbid(unsafe_code)]

pub mod algorithms;
pub mod formats;
pub mod ir;
#[cfg(test)]
mod tests;
pub mod verify;

pub use algorithms::{Algorithm, Layout, ONE_SHARE_BYTES, Plan, Shape, choose, schedule};
pub use verify::partial_chunks;

/// As in NCCL, a call's count is that of one rank's block for the last five, and of the whole buffer otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Collective {
    AllReduce,
    Reduce { root: usize },
    Broadcast { root: usize },
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather { root: usize },
    Scatter { root: usize },
}

impl Collective {
    pub fn all(root: usize) -> [Collective; 8] {
        use Collective::*;
        [
            AllReduce,
            Reduce { root },
            Broadcast { root },
            AllGather,
            ReduceScatter,
            AllToAll,
            Gather { root },
            Scatter { root },
        ]
    }

    /// Its place in [`Collective::all`].
    pub fn number(self) -> usize {
        match self {
            Self::AllReduce => 0,
            Self::Reduce { .. } => 1,
            Self::Broadcast { .. } => 2,
            Self::AllGather => 3,
            Self::ReduceScatter => 4,
            Self::AllToAll => 5,
            Self::Gather { .. } => 6,
            Self::Scatter { .. } => 7,
        }
    }

    pub fn root(self) -> Option<usize> {
        match self {
            Self::Reduce { root } | Self::Broadcast { root } | Self::Gather { root } | Self::Scatter { root } => {
                Some(root)
            }
            Self::AllReduce | Self::AllGather | Self::ReduceScatter | Self::AllToAll => None,
        }
    }

    /// How many times the call's count a rank reads from its input, and writes to its output.
    pub fn blocks(self, rank: usize, ranks: usize) -> [usize; 2] {
        let on_root = usize::from(self.root() == Some(rank));
        match self {
            Self::AllReduce => [1, 1],
            Self::Reduce { .. } => [1, on_root],
            Self::Broadcast { .. } => [on_root, 1],
            Self::AllGather => [1, ranks],
            Self::ReduceScatter => [ranks, 1],
            Self::AllToAll => [ranks, ranks],
            Self::Gather { .. } => [1, on_root * ranks],
            Self::Scatter { .. } => [on_root * ranks, 1],
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce { .. } | Self::ReduceScatter)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Buffer {
    Input,
    Output,
    /// The executor's own, for the reduction over some of the ranks or for a chunk in transit. Only a [`Plan`] uses it.
    Partial,
}

/// A run of elements in a buffer, or in a [`Plan`] one chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Send {
    pub from: Span,
    pub peer: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Local(Span),
    /// What that rank sends in the same round.
    Peer(usize),
}

/// Combines the sources in their order, which makes the result the same on every rank and in every run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fold {
    pub into: Span,
    pub sources: Vec<Source>,
}

/// One rank's part of a round. It holds no empty span. From [`schedule`] it holds at most one message to each peer and
/// one from each; in a [`Plan`] there may be several, and they are matched in order.
///
/// A fold may overwrite what the round sends, but only the element at the same distance from its span's start.
/// So an executor may work through a round in [`Round::slices`], doing each slice's sends before its folds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Round {
    pub sends: Vec<Send>,
    pub folds: Vec<Fold>,
    /// Folds reduce, and one into the output then covers all ranks. Otherwise they only copy.
    pub reduces: bool,
}

impl Round {
    /// Cuts the round into rounds whose spans have at most `limit` elements.
    pub fn slices(&self, limit: usize) -> impl Iterator<Item = Round> {
        let counts = self.sends.iter().map(|send| send.from.count).chain(self.folds.iter().map(|fold| fold.into.count));
        (0..counts.max().unwrap_or(0)).step_by(limit).map(move |offset| {
            self.map_spans(|span| Span {
                start: span.start + offset,
                count: span.count.saturating_sub(offset).min(limit),
                ..span
            })
        })
    }

    /// Drops the sends and folds that become empty.
    fn map_spans(&self, change: impl Fn(Span) -> Span) -> Round {
        let source = |source: &Source| match *source {
            Source::Local(span) => Source::Local(change(span)),
            peer => peer,
        };
        let sends = self.sends.iter().map(|send| Send { from: change(send.from), ..*send });
        let folds = self
            .folds
            .iter()
            .map(|fold| Fold { into: change(fold.into), sources: fold.sources.iter().map(source).collect() });
        Round {
            sends: sends.filter(|send| send.from.count > 0).collect(),
            folds: folds.filter(|fold| fold.into.count > 0).collect(),
            reduces: self.reduces,
        }
    }

    /// The peers that this rank hears from, with the number of elements from each.
    pub fn receives(&self) -> impl Iterator<Item = (usize, usize)> {
        self.folds.iter().flat_map(|fold| {
            fold.sources.iter().filter_map(|source| match source {
                Source::Peer(peer) => Some((*peer, fold.into.count)),
                Source::Local(_) => None,
            })
        })
    }
}
