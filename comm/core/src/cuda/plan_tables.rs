//! An algorithm file's plan as the tables that `plan.cuh` and `packet_plan.cuh` in `kernels/cuda` read.

use rsrun_kernels::cuda::{HalfRound, MAX_RANKS, Move, Operand, Storage};
use rsrun_plan::{Buffer, Source, Span};

use crate::algorithm_files::Imported;

#[derive(Default)]
pub struct PlanTables {
    pub halves: Vec<HalfRound>,
    pub moves: Vec<Move>,
    pub sources: Vec<Operand>,
}

impl PlanTables {
    pub fn of(file: &Imported) -> PlanTables {
        let reduces = file.collective.reduces();
        let local = |Span { buffer, start, .. }| {
            let storage = match buffer {
                Buffer::Input => Storage::InInput,
                Buffer::Output => Storage::InOutput,
                Buffer::Partial => Storage::InScratch,
            };
            Operand { index: start as u32, storage, peer: 0, is_wide: reduces && buffer == Buffer::Partial, padding: 0 }
        };
        let mut arrivals: Vec<_> = file.arrivals.iter().map(|buffers| buffers.iter()).collect();
        let mut tables = PlanTables::default();
        for round in &file.plan.rounds {
            let mut sends = HalfRound { sends: 1, ..tables.next_half() };
            for send in &round.sends {
                let into = message(&mut sends, Storage::ToPeer, send.peer, local(send.from).is_wide);
                tables.add_move(into, [local(send.from)]);
            }
            tables.end_half(sends);

            let mut folds = HalfRound { reduces: round.reduces.into(), ..tables.next_half() };
            for fold in &round.folds {
                let sources = fold.sources.iter().map(|&source| match source {
                    Source::Local(span) => local(span),
                    Source::Peer(peer) => {
                        let is_wide = arrivals[peer].next() == Some(&Buffer::Partial) && reduces;
                        message(&mut folds, Storage::FromPeer, peer, is_wide)
                    }
                });
                tables.add_move(local(fold.into), sources);
            }
            tables.end_half(folds);
        }
        tables
    }

    /// Numbers the messages with each peer through the whole call. Returns the most that there are with any.
    pub fn number_through(&mut self) -> usize {
        let mut earlier = [[0; MAX_RANKS]; 2];
        for half in &self.halves {
            let earlier = &mut earlier[half.sends as usize];
            for each in &mut self.moves[half.first_move as usize..][..half.move_count as usize] {
                let sources = &mut self.sources[each.first_source as usize..][..each.source_count as usize];
                let messages = sources.iter_mut().chain([&mut each.into]).filter(|operand| is_message(operand));
                messages.for_each(|message| message.index += earlier[usize::from(message.peer)]);
            }
            earlier.iter_mut().zip(half.messages).for_each(|(count, more)| *count += more);
        }
        earlier.as_flattened().iter().max().map_or(0, |&most| most as usize)
    }

    pub fn has_wide_messages(&self) -> bool {
        self.moves.iter().any(|each| is_message(&each.into) && each.into.is_wide)
    }

    /// All three, one after another.
    pub fn to_bytes(&self) -> Vec<u8> {
        fn bytes<T>(table: &[T]) -> &[u8] {
            // SAFETY: the tables' types have no padding.
            unsafe { std::slice::from_raw_parts(table.as_ptr().cast(), size_of_val(table)) }
        }
        [bytes(&self.halves), bytes(&self.moves), bytes(&self.sources)].concat()
    }

    fn next_half(&self) -> HalfRound {
        HalfRound { first_move: self.moves.len() as u32, move_count: 0, sends: 0, reduces: 0, messages: [0; MAX_RANKS] }
    }

    fn add_move(&mut self, into: Operand, sources: impl IntoIterator<Item = Operand>) {
        let first_source = self.sources.len() as u32;
        self.sources.extend(sources);
        self.moves.push(Move { into, first_source, source_count: self.sources.len() as u32 - first_source });
    }

    fn end_half(&mut self, half: HalfRound) {
        let move_count = self.moves.len() as u32 - half.first_move;
        if move_count > 0 {
            self.halves.push(HalfRound { move_count, ..half });
        }
    }
}

/// The half's next message with the peer.
fn message(half: &mut HalfRound, storage: Storage, peer: usize, is_wide: bool) -> Operand {
    half.messages[peer] += 1;
    Operand { index: half.messages[peer] - 1, storage, peer: peer as u8, is_wide, padding: 0 }
}

fn is_message(operand: &Operand) -> bool {
    matches!(operand.storage, Storage::ToPeer | Storage::FromPeer)
}
