//! Schedules for a broadcast and a reduce in which no link carries more than the buffer. Each rank but the root has a
//! share, which it passes on. Beside the rounds, they return the longest span that any rank has in one.

use rsrun_plan::{Buffer, Fold, Round, Send, Source, Span};

use super::inbox::aligned_share;

/// A stretch of a buffer, divided among the ranks other than the root.
struct Shares {
    start: usize,
    count: usize,
    element_bytes: usize,
    root: usize,
    ranks: usize,
}

impl Shares {
    fn longest(&self) -> usize {
        aligned_share(self.count.div_ceil(self.ranks - 1) * self.element_bytes) / self.element_bytes
    }

    fn of(&self, owner: usize, buffer: Buffer) -> Span {
        let offset = self.count.min((owner - usize::from(owner > self.root)) * self.longest());
        Span { buffer, start: self.start + offset, count: self.longest().min(self.count - offset) }
    }

    fn owners_besides(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(move |&other| other != self.root && other != rank)
    }

    fn copy(&self, owner: usize, source: Source) -> Fold {
        Fold { into: self.of(owner, Buffer::Output), sources: vec![source] }
    }
}

/// Its elements are bytes.
pub fn broadcast(count: usize, root: usize, rank: usize, ranks: usize) -> (Vec<Round>, usize) {
    let shares = Shares { start: 0, count, element_bytes: 1, root, ranks };
    let others = || shares.owners_besides(rank);
    let mut rounds = vec![Round::default(); 2];
    if rank == root {
        rounds[0].sends.extend(others().map(|peer| Send { from: shares.of(peer, Buffer::Input), peer }));
        rounds[1]
            .folds
            .extend(others().map(|owner| shares.copy(owner, Source::Local(shares.of(owner, Buffer::Input)))));
    } else {
        rounds[0].folds.push(shares.copy(rank, Source::Peer(root)));
        rounds[1].sends.extend(others().map(|peer| Send { from: shares.of(rank, Buffer::Output), peer }));
        rounds[1].folds.extend(others().map(|owner| shares.copy(owner, Source::Peer(owner))));
    }
    (rounds, shares.longest())
}

/// Only the root has an output, so the others keep their shares in `room` partial elements, a stretch at a time.
pub fn reduce(
    (count, element_bytes): (usize, usize),
    room: usize,
    root: usize,
    rank: usize,
    ranks: usize,
) -> (Vec<Round>, usize) {
    let stretch = room * (ranks - 1);
    let rounds = (0..count).step_by(stretch).flat_map(|start| {
        let shares = Shares { start, count: stretch.min(count - start), element_bytes, root, ranks };
        let others = || shares.owners_besides(rank);
        let sends = others().map(|peer| Send { from: shares.of(peer, Buffer::Input), peer }).collect();
        let mut reducing = Round { sends, folds: Vec::new(), reduces: true };
        let mut collecting = Round::default();
        if rank == root {
            collecting.folds.extend(others().map(|owner| shares.copy(owner, Source::Peer(owner))));
        } else {
            let own = shares.of(rank, Buffer::Input);
            let partial = Span { buffer: Buffer::Partial, start: 0, ..own };
            let source = |peer| if peer == rank { Source::Local(own) } else { Source::Peer(peer) };
            reducing.folds.push(Fold { into: partial, sources: (0..ranks).map(source).collect() });
            collecting.sends.push(Send { from: partial, peer: root });
        }
        [reducing, collecting]
    });
    (rounds.collect(), room)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn every_send_is_received_and_no_link_carries_more_than_the_buffer(
            (ranks, root) in (3..=32usize).prop_flat_map(|ranks| (Just(ranks), 0..ranks)),
            count in 1..100_000usize,
            reduces: bool,
        ) {
            let of = |rank| if reduces { reduce((count, 1), 1024, root, rank, ranks) } else { broadcast(count, root, rank, ranks) };
            let schedules: Vec<_> = (0..ranks).map(of).collect();
            for (rank, (rounds, longest)) in schedules.iter().enumerate() {
                let (mut sent, mut received) = (0, 0);
                for (index, round) in rounds.iter().enumerate() {
                    for send in &round.sends {
                        prop_assert!(send.from.count <= *longest);
                        prop_assert!(schedules[send.peer].0[index].receives().any(|it| it == (rank, send.from.count)));
                        sent += send.from.count;
                    }
                    received += round.receives().map(|(_, count)| count).sum::<usize>();
                }
                // In each stretch, the first shares are longer than the others by their alignment.
                let slack = rounds.len() / 2 * ranks * 16;
                prop_assert!(sent.max(received) <= count + slack);
                prop_assert!(rank != root || sent == count && received == count * usize::from(reduces));
            }
        }
    }
}
