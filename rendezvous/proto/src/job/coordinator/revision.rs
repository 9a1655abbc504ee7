//! A new view for a running attempt whose spares have changed, so that those count and can be successors.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Coordinator, JobPhase};
use crate::job::AgentId;

/// So that many comings and goings cost one revision.
const DELAY: Duration = Duration::from_secs(1);

pub(super) enum Revision {
    Due(Instant),
    Unconfirmed(HashSet<AgentId>),
}

impl Coordinator {
    pub(super) fn plan_revision(&mut self, now: Instant) {
        if matches!(self.phase, JobPhase::Running(_)) && !matches!(self.revision, Some(Revision::Due(_))) {
            self.drop_revision();
            self.revision = (self.rules.max_restarts > 0).then_some(Revision::Due(now + DELAY));
        }
    }

    fn drop_revision(&mut self) {
        if self.revision.take().is_some() {
            self.quorum.withdraw_proposal();
        }
    }

    pub(super) fn advance_revision(&mut self, now: Instant) {
        // A node that is lost with its ranks must stay in the view, which makes the next attempt wait for their end.
        let is_calm = matches!(&self.phase, JobPhase::Running(attempt) if !attempt.is_stopping());
        match &self.revision {
            None => {}
            _ if !is_calm || self.quorum.shortfall().is_some() => self.drop_revision(),
            Some(Revision::Due(due)) if now >= *due => {
                self.surveys += 1;
                self.revision = Some(Revision::Unconfirmed(self.propose_view()));
                self.send_failover_states(Some(self.surveys));
            }
            Some(Revision::Unconfirmed(agents)) if agents.is_empty() => {
                self.revision = None;
                self.quorum.commit_proposal();
                self.send_failover_states(None);
            }
            Some(_) => {}
        }
    }

    /// Returns the agents that must confirm it.
    pub(super) fn propose_view(&mut self) -> HashSet<AgentId> {
        self.quorum.propose(self.roster.agents().map(|agent| self.roster.offer(agent).identity).collect());
        self.successors = self.roster.successors();
        self.roster.agents().collect()
    }
}
