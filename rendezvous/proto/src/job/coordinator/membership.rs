//! Agents that come and go.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Coordinator, HOST, JobPhase};
use crate::job::attempt::SIGTERM;
use crate::job::{AgentId, Cause, FailoverState, JoinRequest, Loss, Notice, Order};

/// How long a job that cannot start waits to tell that to agents which are still on their way.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

impl Coordinator {
    pub(super) fn join(&mut self, agent: AgentId, offer: JoinRequest, now: Instant) {
        // It has missed us before we missed it.
        if let Some(earlier) = self.roster.with_identity(offer.identity).filter(|&earlier| earlier != HOST) {
            self.disconnected(earlier, Loss::CutOff(Duration::ZERO), now);
        }
        let host = offer.host.clone();
        let identity = offer.identity;
        let prior_state = offer.prior_state.clone();
        match &mut self.phase {
            JobPhase::Ended => return,
            JobPhase::Refusing { cause, told, .. } => {
                *told += 1;
                return self.orders.push((agent, Order::End(Some(cause.clone()))));
            }
            _ => {}
        }
        if let Err(conflict) = self.roster.admit(agent, offer) {
            let cause = Cause::Conflict(conflict);
            if agent != HOST {
                self.orders.push((agent, Order::End(Some(cause.clone()))));
            }
            // A job that has already run is not brought down by a newcomer's mistake.
            if self.attempts == 0 {
                self.refuse(cause, now);
            }
            return;
        }
        let is_spare = self.roster.len() > self.rules.nodes.max;
        if !is_spare || prior_state.is_some() {
            self.form_again(now);
        }
        if let Some(prior_state) = prior_state {
            self.quorum.admit(identity, &prior_state, now);
            if matches!(self.phase, JobPhase::Forming { .. }) {
                self.attempts = self.attempts.max(prior_state.failover_state.attempts);
                self.restarts = self.restarts.max(prior_state.failover_state.restarts);
            }
            if self.successors.is_empty() {
                self.successors = prior_state.failover_state.successors;
            }
        }
        self.plan_revision(now);
        self.send_failover_state(agent, None);
        if let JobPhase::Running(attempt) = &mut self.phase {
            if attempt.agents() >= self.rules.nodes.max || self.roster.keeps_failing(agent) {
                self.tell_to_stand_by(agent);
            } else if attempt.is_running_everywhere() {
                attempt.stop_for(Cause::NodeJoined { host }, SIGTERM, now);
            }
        }
    }

    /// An agent that was meant to come here is of another job or build.
    pub fn stranger(&mut self, conflict: String, now: Instant) {
        if self.attempts == 0 && matches!(self.phase, JobPhase::Forming { .. }) {
            self.refuse(Cause::Conflict(conflict), now);
        }
        self.advance(now);
    }

    pub fn disconnected(&mut self, agent: AgentId, loss: Loss, now: Instant) {
        let had_quorum = self.quorum.shortfall().is_none();
        let had_place = self.roster.place_of(agent).is_some();
        let Some(host) = self.forget(agent, loss, now) else { return };
        self.plan_revision(now);
        let can_form = self.can_form();
        let lost_quorum = had_quorum && self.quorum.shortfall().is_some();
        match &mut self.phase {
            JobPhase::Running(attempt) => {
                attempt.disconnected(agent, host.clone(), loss, now);
                if lost_quorum && self.restarts < self.rules.max_restarts {
                    attempt.stop_for(Cause::NodeLost { host }, SIGTERM, now);
                    self.broadcast(Order::Fence);
                }
            }
            JobPhase::Refusing { .. } | JobPhase::Ended => {}
            _ if !can_form => self.end(Some(Cause::NodeLost { host })),
            _ if had_place || self.rules.max_restarts > 0 => self.form_again(now),
            _ => {}
        }
        self.advance(now);
    }

    pub(super) fn interrupted(&mut self, agent: AgentId, host: String, signal: i32, now: Instant) {
        let cause = Cause::Interrupted { host, signal };
        match &mut self.phase {
            JobPhase::Running(attempt) if agent == HOST || attempt.is_running_on(agent) => {
                attempt.stop_for(cause.clone(), signal, now);
                self.leaving.insert(agent, cause);
            }
            _ if agent == HOST => self.end(Some(cause)),
            _ => {
                self.orders.push((agent, Order::End(Some(cause))));
                self.disconnected(agent, Loss::Closed, now);
            }
        }
    }

    /// The two sides of a healed partition, or a job and its restarted first node, become one again.
    pub(super) fn found_senior(&mut self, address: SocketAddr, now: Instant) {
        if let JobPhase::Running(attempt) = &mut self.phase {
            if attempt.agents() >= self.rules.nodes.max || !attempt.is_running_everywhere() {
                return;
            }
            attempt.stop_for(Cause::NodeJoined { host: address.ip().to_string() }, SIGTERM, now);
        }
        self.senior = Some(address);
        self.form_again(now);
    }

    /// Returns its host, if it was there.
    pub(super) fn forget(&mut self, agent: AgentId, loss: Loss, now: Instant) -> Option<String> {
        let offer = self.roster.remove(agent)?;
        self.health_checks.forget(agent, &offer.host);
        self.quorum.remove(offer.identity, loss, now);
        Some(offer.host)
    }

    pub(super) fn can_form(&self) -> bool {
        !self.rules.started_together || self.roster.len() + self.quorum.absent() >= self.rules.nodes.min
    }

    pub(super) fn tell_to_stand_by(&mut self, agent: AgentId) {
        let notice = if self.roster.keeps_failing(agent) { Notice::LeftOut } else { Notice::Spare };
        self.orders.push((agent, Order::Tell(notice(self.roster.offer(agent).host.clone()))));
    }

    pub(super) fn send_failover_states(&mut self, survey: Option<u32>) {
        for agent in self.roster.agents().collect::<Vec<_>>() {
            self.send_failover_state(agent, survey);
        }
    }

    /// Without restarts, a job ends with its coordinator, and needs none.
    fn send_failover_state(&mut self, agent: AgentId, survey: Option<u32>) {
        if self.rules.max_restarts == 0 {
            return;
        }
        let failover_state = FailoverState {
            views: self.quorum.views_of(self.roster.offer(agent).identity),
            coordinator: Some(self.roster.offer(HOST).identity),
            successors: self.successors.clone(),
            // The attempt that is being prepared may start without this agent hearing of it.
            attempts: self.attempts + u32::from(matches!(self.phase, JobPhase::Preparing { .. })),
            restarts: self.restarts,
            is_running: matches!(self.phase, JobPhase::Running(_)),
            place: self.roster.place_of(agent),
        };
        self.orders.push((agent, Order::FailoverState { failover_state, survey }));
    }

    /// Dismisses the agents that have joined. The one that the conflict is with already knows.
    fn refuse(&mut self, cause: Cause, now: Instant) {
        let others = self.roster.agents().filter(|&agent| agent != HOST);
        self.orders.extend(others.map(|agent| (agent, Order::End(Some(cause.clone())))));
        self.phase = JobPhase::Refusing { cause, told: self.roster.len() + 1, until: now + REFUSAL_TIMEOUT };
    }
}
