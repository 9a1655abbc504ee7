//! Which agents the head has heard from, and whose output it must still wait for.

use std::collections::{BTreeSet, HashSet};

use rsrun_proto::job::{Finishers, Identity};

#[derive(Clone, Default)]
pub struct AgentState {
    pub is_present: bool,
    pub identity: Option<Identity>,
    /// The last attempt whose output has all arrived.
    pub delivered: Option<u32>,
    /// It has sent its last message.
    pub has_ended: bool,
    pub is_closed: bool,
    pub silent_beats: u32,
}

impl AgentState {
    pub fn is_live(&self) -> bool {
        !self.has_ended && !self.is_closed
    }
}

pub struct AgentTable {
    pub nodes: Vec<AgentState>,
    pub finishers: Option<Finishers>,
}

impl AgentTable {
    pub fn new(nodes: usize) -> AgentTable {
        AgentTable { nodes: vec![AgentState::default(); nodes], finishers: None }
    }

    pub fn such_that(&self, condition: impl Fn(&AgentState) -> bool) -> BTreeSet<u32> {
        (0..).zip(&self.nodes).filter(|(_, node)| condition(node)).map(|(number, _)| number).collect()
    }

    /// Those whose last lines, of any attempt, may not have arrived.
    pub fn incomplete(&self) -> BTreeSet<u32> {
        let is_delivered =
            |node: &AgentState| self.finishers.as_ref().is_some_and(|last| node.delivered == Some(last.attempt));
        self.such_that(|node| node.is_present && !node.has_ended && !is_delivered(node))
    }

    /// Of those, the ones that the job has not gone on without.
    pub fn owing(&self) -> BTreeSet<u32> {
        let mut owing = self.incomplete();
        if let Some(Finishers { agents, .. }) = &self.finishers {
            let known: HashSet<Identity> = self.nodes.iter().filter_map(|node| node.identity).collect();
            let is_any_unknown = agents.iter().any(|agent| !known.contains(agent));
            owing
                .retain(|&node| self.nodes[node as usize].identity.map_or(is_any_unknown, |its| agents.contains(&its)));
        }
        owing
    }
}
