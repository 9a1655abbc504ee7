//! The way to an attempt: enough nodes, a network, a view that all know, and an empty store.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Coordinator, HOST, JobPhase, Rules};
use crate::job::attempt::Attempt;
use crate::job::network::{Survey, SurveyStep};
use crate::job::{AgentId, Assignment, Cause, Event, Finishers, Notice, Order, gpus};

const SETTLING: Duration = Duration::from_secs(1);
/// After an attempt, a survey may fail just because a node has died and is not missed yet.
const SURVEY_RETRIES: u32 = 4;

impl JobPhase {
    pub(super) fn forming(rules: &Rules, since: Instant) -> JobPhase {
        JobPhase::Forming { since, last_call_ends: None, next_notice: rules.wait_limits.first_notice, wake_at: since }
    }
}

impl Coordinator {
    pub(super) fn advance_forming(&mut self, now: Instant) {
        let JobPhase::Forming { since, last_call_ends, next_notice, wake_at } = &mut self.phase else { return };
        if let Some(senior) = self.senior {
            self.broadcast(Order::Move(senior));
            self.phase = JobPhase::Ended;
            return;
        }
        let rules = &self.rules;
        let present = self.roster.len();
        let waited = now - *since;
        if present >= rules.nodes.min && self.quorum.shortfall().is_none() {
            // After the first attempt nobody is known to be on the way, and a latecomer restarts the job anyway.
            let awaits_more = self.attempts == 0 && present < rules.nodes.max.max(rules.hosts.len() as u32);
            let last_call = awaits_more.then(|| *last_call_ends.get_or_insert(now + rules.last_call));
            *wake_at = last_call.max(self.quorum.quiet_at(rules.silence_limit)).unwrap_or(now).max(self.settled_at);
            if now >= *wake_at && (!rules.checks_health || self.check_health(now)) {
                self.survey(now);
            }
            return;
        }
        *last_call_ends = None;
        let timeout = if self.attempts == 0 { rules.join_timeout } else { rules.reunion_timeout() };
        let is_due = waited >= *next_notice;
        if is_due {
            *next_notice = waited * 3;
        }
        *wake_at = *since + timeout.min(*next_notice);
        if waited >= timeout {
            let cause = if self.attempts == 0 { Cause::NeverFormed } else { Cause::Stranded };
            self.end(Some(cause(self.absence(waited))));
        } else if is_due {
            self.tell(Notice::Absence(self.absence(waited)));
        }
    }

    pub(super) fn absence(&self, waited: Duration) -> String {
        (self.rules.describe_absence)(&self.roster.absence(&self.rules, waited, self.quorum.shortfall()))
    }

    /// Drops an attempt that has not started yet.
    pub(super) fn form_again(&mut self, now: Instant) {
        if matches!(self.phase, JobPhase::Surveying(..) | JobPhase::Preparing { .. }) {
            self.quorum.withdraw_proposal();
            self.settled_at = now + SETTLING;
            self.phase = JobPhase::forming(&self.rules, now);
            // The last call has been made.
            if let JobPhase::Forming { last_call_ends, .. } = &mut self.phase {
                *last_call_ends = Some(now);
            }
        }
    }

    fn survey(&mut self, now: Instant) {
        let members = self.roster.deal_places(self.rules.nodes);
        self.surveys += 1;
        let (survey, progress) =
            Survey::begin(self.surveys, members.iter().map(|&agent| (agent, self.roster.offer(agent))));
        self.phase = JobPhase::Surveying(members, survey);
        self.continue_survey(self.surveys, now, |_| progress);
    }

    /// An answer to an earlier survey, which a change of members has cut short, is dropped.
    pub(super) fn continue_survey(&mut self, number: u32, now: Instant, step: impl FnOnce(&mut Survey) -> SurveyStep) {
        let (JobPhase::Surveying(members, survey), true) = (&mut self.phase, number == self.surveys) else { return };
        match step(survey) {
            SurveyStep::Asking(orders) => self.orders.extend(orders),
            SurveyStep::Failed(_) if self.attempts > 0 && self.failed_surveys < SURVEY_RETRIES => {
                self.failed_surveys += 1;
                self.form_again(now);
            }
            SurveyStep::Failed(reason) => self.end(Some(Cause::Conflict(reason))),
            SurveyStep::Chosen(networks) => {
                let assignments = self.roster.assign(members, &networks, self.attempts, self.restarts);
                let found = assignments[0].node_count();
                if let Some(expected) = self.rules.machines.filter(|&expected| expected != found) {
                    let conflict =
                        format!("--nnodes is {expected}, but the launcher has started rsrun on {found} nodes");
                    return self.end(Some(Cause::Conflict(conflict)));
                }
                let offers: Vec<_> = members.iter().map(|&agent| self.roster.offer(agent)).collect();
                let shortage = gpus::shortage(&offers).filter(|_| self.attempts == 0);
                let assignments = members.iter().copied().zip(assignments).collect();
                if let Some(shortage) = shortage {
                    self.tell(Notice::GpuShortage(shortage));
                }
                self.prepare(assignments);
            }
        }
    }

    fn prepare(&mut self, assignments: Vec<(AgentId, Assignment)>) {
        let (store_holder, assignment) = assignments[0].clone();
        self.orders.push((store_holder, Order::OpenStore { survey: self.surveys, assignment }));
        let unconfirmed = if self.rules.max_restarts > 0 { self.propose_view() } else { HashSet::new() };
        self.phase = JobPhase::Preparing { assignments, store_port: None, unconfirmed };
        self.send_failover_states(Some(self.surveys));
    }

    pub(super) fn prepared(&mut self, survey: u32, confirmer: Option<AgentId>, port: Option<u16>, now: Instant) {
        let (JobPhase::Preparing { assignments, store_port, unconfirmed }, true) =
            (&mut self.phase, survey == self.surveys)
        else {
            return;
        };
        if let Some(agent) = &confirmer {
            let _ = unconfirmed.remove(agent);
        }
        *store_port = store_port.or(port);
        let (Some(port), true) = (*store_port, unconfirmed.is_empty()) else { return };
        let mut assignments = std::mem::take(assignments);
        assignments.iter_mut().for_each(|(_, assignment)| assignment.store_port = port);
        let own_host = self.roster.offer(HOST).host.clone();
        let agent_infos =
            assignments.iter().map(|(agent, its)| (*agent, self.roster.agent_info(*agent, its.first_rank)));
        self.phase = JobPhase::Running(Box::new(Attempt::new(
            &self.rules,
            &assignments[0].1,
            agent_infos.collect(),
            own_host,
            now,
        )));
        let mut nodes = Vec::<(String, u32)>::new();
        for offer in assignments.iter().map(|(agent, _)| self.roster.offer(*agent)) {
            match nodes.last_mut().filter(|(host, _)| *host == offer.host) {
                Some((_, ranks)) => *ranks += offer.ranks,
                None => nodes.push((offer.host.clone(), offer.ranks)),
            }
        }
        self.events.push(Event::Started { attempt: self.attempts, nodes });
        self.finishers = Finishers { attempt: self.attempts, ..Finishers::default() };
        self.attempts += 1;
        self.failed_surveys = 0;
        self.health_checks = Default::default();
        self.quorum.commit_proposal();
        self.send_failover_states(None);
        self.orders.extend(assignments.into_iter().map(|(agent, assignment)| (agent, Order::Start(assignment))));
        let is_idle = |&agent: &AgentId| self.roster.place_of(agent).is_none() && self.roster.is_healthy(agent);
        let idle: Vec<AgentId> = self.roster.agents().filter(is_idle).collect();
        for agent in idle {
            self.tell_to_stand_by(agent);
        }
    }
}
