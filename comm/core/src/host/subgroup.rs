//! Some of a communicator's ranks, which run collectives among themselves over its links.

use rsrun_plan::{Layout, Plan, Source};

use crate::transport::Connections;

pub struct Subgroup {
    /// The communicator's ranks, in the order that the subgroup numbers them.
    pub members: Vec<usize>,
    /// This rank's place among them.
    pub rank: usize,
    pub layout: Layout,
}

impl Subgroup {
    /// This rank must be one of the members.
    pub fn new(members: Vec<usize>, connections: &Connections) -> Subgroup {
        let rank = members.iter().position(|&member| member == connections.rank).expect("it is a member");
        let layout = Layout::new(members.iter().map(|&member| connections.layout.node_of(member)));
        Subgroup { members, rank, layout }
    }

    pub fn of_all(connections: &Connections) -> Subgroup {
        Subgroup::new((0..connections.layout.ranks()).collect(), connections)
    }

    /// The member that is so many places after this rank, in a ring.
    pub fn after(&self, distance: usize) -> usize {
        self.members[(self.rank + distance) % self.members.len()]
    }

    /// Gives a plan's peers their numbers in the communicator.
    pub fn renumber(&self, plan: &mut Plan) {
        for round in &mut plan.rounds {
            round.sends.iter_mut().for_each(|send| send.peer = self.members[send.peer]);
            for source in round.folds.iter_mut().flat_map(|fold| &mut fold.sources) {
                if let Source::Peer(peer) = source {
                    *peer = self.members[*peer];
                }
            }
        }
    }
}
