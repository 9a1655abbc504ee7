//! The job's life: forming, running, stopping, and then another attempt or the verdict.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::attempt::Attempt;
use super::network::{Progress, Survey};
use super::roster::Roster;
use super::{
    AgentId, Assignment, Cause, Diagnosis, NodeRange, Notice, Offer, Order, Patience, Report, Snapshot, Status,
};

/// The agent that the coordinator runs beside. The job cannot outlive it.
pub const HOST: AgentId = 0;
const SIGTERM: i32 = 15;
/// How long a job that cannot start waits to tell that to agents which are still on their way.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Rules {
    pub nodes: NodeRange,
    /// The nodes' names in order, where the launcher lists them.
    pub hosts: Vec<String>,
    /// How many machines the agents must be on, where none of them could check that.
    pub machines: Option<u32>,
    pub max_restarts: u32,
    /// How long to wait for the minimum number of nodes.
    pub join_timeout: Duration,
    /// How long to wait for more once the minimum is there.
    pub last_call: Duration,
    /// The agents were started as one. So a lost one cannot be replaced, and they share their output.
    pub started_together: bool,
    pub patience: Patience,
    /// Says why ranks wait, if any do.
    pub diagnose: fn(&Snapshot) -> Option<Diagnosis>,
}

enum Phase {
    Forming {
        since: Instant,
        last_call_ends: Option<Instant>,
        next_notice: Duration,
    },
    /// These agents, in rank order, are trying their networks.
    Surveying(Vec<AgentId>, Survey),
    /// The job will not start, for a reason that `told` agents have been given.
    Refusing {
        cause: Cause,
        told: u32,
        until: Instant,
    },
    /// The agent of rank 0 is emptying the store, so that no rank reads what an earlier attempt wrote.
    Preparing(Vec<(AgentId, Assignment)>),
    Running(Box<Attempt>),
    Ended,
}

pub struct Coordinator {
    rules: Rules,
    roster: Roster,
    phase: Phase,
    surveys: u32,
    attempts: u32,
    restarts: u32,
    /// Agents that got a signal. They leave when the attempt's ranks have stopped.
    leaving: BTreeMap<AgentId, Cause>,
    orders: Vec<(AgentId, Order)>,
}

impl Coordinator {
    pub fn new(rules: Rules, own_offer: Offer, now: Instant) -> Self {
        let mut coordinator = Coordinator {
            phase: forming(&rules, now),
            rules,
            roster: Roster::default(),
            surveys: 0,
            attempts: 0,
            restarts: 0,
            leaving: BTreeMap::new(),
            orders: Vec::new(),
        };
        coordinator.report(HOST, Report::Join(Box::new(own_offer)), now);
        coordinator
    }

    pub fn take_orders(&mut self) -> Vec<(AgentId, Order)> {
        std::mem::take(&mut self.orders)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// When to call [`Coordinator::advance`] if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Forming { since, last_call_ends, next_notice } => {
                Some(last_call_ends.unwrap_or(since + next_notice.min(self.rules.join_timeout)))
            }
            Phase::Refusing { until, .. } => Some(until),
            Phase::Running(ref attempt) => attempt.deadline(),
            _ => None,
        }
    }

    pub fn report(&mut self, agent: AgentId, report: Report, now: Instant) {
        match (report, self.roster.host_of(agent)) {
            (Report::Join(offer), None) => self.join(agent, *offer, now),
            (Report::Join(_), Some(_)) | (_, None) => {}
            (Report::Probed { survey, findings }, _) => {
                self.continue_survey(survey, |survey| survey.probed(agent, findings))
            }
            (Report::Raced { survey, winner }, _) => self.continue_survey(survey, |survey| survey.raced(winner)),
            (Report::StoreEmpty, _) => self.start(agent, now),
            (Report::Interrupted { signal }, Some(host)) => self.interrupted(agent, host, signal, now),
            (report, _) => self.report_on_ranks(agent, report, now),
        }
        self.advance(now);
    }

    /// An agent that was meant to come here is of another job or build.
    pub fn stranger(&mut self, conflict: String, now: Instant) {
        if self.attempts == 0 && matches!(self.phase, Phase::Forming { .. }) {
            self.refuse(Cause::Conflict(conflict), now);
        }
        self.advance(now);
    }

    pub fn disconnected(&mut self, agent: AgentId, now: Instant) {
        let Some(host) = self.roster.host_of(agent) else { return };
        self.roster.remove(agent);
        let can_form = self.can_form();
        match &mut self.phase {
            Phase::Running(attempt) => attempt.disconnected(agent, host, now),
            Phase::Forming { .. } | Phase::Surveying(..) | Phase::Preparing(_) if !can_form => {
                self.end(Some(Cause::NodeLost { host }))
            }
            Phase::Surveying(members, _) if members.contains(&agent) => self.phase = forming(&self.rules, now),
            Phase::Preparing(members) if members.iter().any(|(member, _)| *member == agent) => {
                self.phase = forming(&self.rules, now);
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Takes the steps that the state and the time call for.
    pub fn advance(&mut self, now: Instant) {
        if let Phase::Running(attempt) = &mut self.phase {
            attempt.advance(now);
            self.orders.append(&mut attempt.orders);
            let (notices, outcome) =
                (std::mem::take(&mut attempt.notices), attempt.is_over().then(|| attempt.outcome(now)));
            notices.into_iter().for_each(|notice| self.tell(notice));
            if let Some(cause) = outcome {
                self.conclude(cause, now);
            }
        }
        if let Phase::Refusing { cause, told, until } = &self.phase
            && (*told >= self.rules.nodes.min || now >= *until)
        {
            self.orders.push((HOST, Order::End(Some(cause.clone()))));
            self.phase = Phase::Ended;
        }
        let Phase::Forming { since, last_call_ends, next_notice } = &mut self.phase else { return };
        let (nodes, present, waited) = (self.rules.nodes, self.roster.len(), now - *since);
        if present >= nodes.min {
            // After the first attempt nobody is known to be on the way, and a latecomer restarts the job anyway.
            let patience = if self.attempts == 0 { self.rules.last_call } else { Duration::ZERO };
            if present >= nodes.max || now >= *last_call_ends.get_or_insert(now + patience) {
                self.survey();
            }
            return;
        }
        *last_call_ends = None;
        if waited >= self.rules.join_timeout {
            self.end(Some(Cause::NeverFormed(self.roster.absence(&self.rules, waited))));
        } else if waited >= *next_notice {
            *next_notice = waited * 3;
            self.tell(Notice::Absence(self.roster.absence(&self.rules, waited)));
        }
    }

    fn join(&mut self, agent: AgentId, offer: Offer, now: Instant) {
        let host = offer.host.clone();
        if let Phase::Refusing { cause, told, .. } = &mut self.phase {
            *told += 1;
            self.orders.push((agent, Order::End(Some(cause.clone()))));
        } else if let Err(conflict) = self.roster.admit(agent, offer) {
            let cause = Cause::Conflict(conflict);
            self.orders.extend((agent != HOST).then(|| (agent, Order::End(Some(cause.clone())))));
            // A job that has already run is not brought down by a newcomer's mistake.
            if self.attempts == 0 {
                self.refuse(cause, now);
            }
        } else if self.roster.len() > self.rules.nodes.max {
            self.orders.push((agent, Order::StandBy));
        } else if let Phase::Surveying(..) | Phase::Preparing(_) = self.phase {
            self.survey();
        } else if let Phase::Running(attempt) = &mut self.phase
            && attempt.is_running_everywhere()
        {
            attempt.stop_for(Cause::NodeJoined { host }, SIGTERM, now);
        }
    }

    /// Dismisses the agents that have joined. The one that the conflict is with already knows.
    fn refuse(&mut self, cause: Cause, now: Instant) {
        let others = self.roster.agents().filter(|&agent| agent != HOST);
        self.orders.extend(others.map(|agent| (agent, Order::End(Some(cause.clone())))));
        self.phase = Phase::Refusing { cause, told: self.roster.len() + 1, until: now + REFUSAL_PATIENCE };
    }

    fn survey(&mut self) {
        let members = self.roster.order(self.rules.nodes.max);
        self.surveys += 1;
        let (survey, progress) =
            Survey::begin(self.surveys, members.iter().map(|&agent| (agent, self.roster.offer(agent))));
        self.phase = Phase::Surveying(members, survey);
        self.continue_survey(self.surveys, |_| progress);
    }

    /// An answer to an earlier survey, which a change of members has cut short, is dropped.
    fn continue_survey(&mut self, number: u32, step: impl FnOnce(&mut Survey) -> Progress) {
        let (Phase::Surveying(members, survey), true) = (&mut self.phase, number == self.surveys) else { return };
        match step(survey) {
            Progress::Asking(orders) => self.orders.extend(orders),
            Progress::Failed(reason) => self.end(Some(Cause::Conflict(reason))),
            Progress::Chosen(networks) => {
                let assignments = self.roster.assign(members, &networks, self.attempts, self.restarts);
                let found = assignments[0].node_count();
                if let Some(expected) = self.rules.machines.filter(|&expected| expected != found) {
                    let conflict =
                        format!("--nnodes is {expected}, but the launcher has started rsrun on {found} nodes");
                    return self.end(Some(Cause::Conflict(conflict)));
                }
                self.orders.push((members[0], Order::EmptyStore));
                self.phase = Phase::Preparing(members.iter().copied().zip(assignments).collect());
            }
        }
    }

    fn start(&mut self, store_holder: AgentId, now: Instant) {
        let Phase::Preparing(assignments) = &mut self.phase else { return };
        if assignments[0].0 != store_holder {
            return;
        }
        let seats = assignments.iter().map(|(agent, its)| (*agent, self.roster.seat(*agent, its.first_rank)));
        let attempt = Attempt::new(&self.rules, &assignments[0].1, seats.collect(), now);
        self.orders.extend(assignments.drain(..).map(|(agent, assignment)| (agent, Order::Start(assignment))));
        self.attempts += 1;
        self.phase = Phase::Running(Box::new(attempt));
    }

    fn report_on_ranks(&mut self, agent: AgentId, report: Report, now: Instant) {
        match (report, &mut self.phase) {
            (Report::Failing { ago, blames_peer }, Phase::Running(attempt)) => attempt.failing(ago, blames_peer, now),
            (Report::Finished { failures }, Phase::Running(attempt)) => attempt.finished(agent, failures, now),
            (Report::Waiting(longest), Phase::Running(attempt)) => attempt.waiting(agent, longest, now),
            (Report::Seen(number, sighting), Phase::Running(attempt)) => attempt.seen(agent, number, sighting),
            (Report::Ask, Phase::Running(attempt)) => attempt.asked_by(agent, now),
            (Report::Ask, phase) => {
                let waited = if let Phase::Forming { since, .. } = phase { now - *since } else { Duration::ZERO };
                self.orders.push((agent, Order::Answer(Status::Forming(self.roster.absence(&self.rules, waited)))));
            }
            _ => {}
        }
    }

    fn interrupted(&mut self, agent: AgentId, host: String, signal: i32, now: Instant) {
        let cause = Cause::Interrupted { host, signal };
        match &mut self.phase {
            Phase::Running(attempt) if agent == HOST || attempt.is_running_on(agent) => {
                attempt.stop_for(cause.clone(), signal, now);
                self.leaving.insert(agent, cause);
            }
            _ if agent == HOST => self.end(Some(cause)),
            _ => {
                self.orders.push((agent, Order::End(Some(cause))));
                self.disconnected(agent, now);
            }
        }
    }

    /// All of an attempt's ranks have ended.
    fn conclude(&mut self, cause: Option<Cause>, now: Instant) {
        let Some(cause) = cause else { return self.end(None) };
        let grows = matches!(cause, Cause::NodeJoined { .. });
        if let Some(leaving) = self.leaving.remove(&HOST) {
            return self.end(Some(if grows { leaving } else { cause }));
        }
        if !grows && self.restarts == self.rules.max_restarts {
            return self.end(Some(cause));
        }
        for (agent, reason) in std::mem::take(&mut self.leaving) {
            self.roster.remove(agent);
            self.orders.push((agent, Order::End(Some(reason))));
        }
        if !self.can_form() {
            return self.end(Some(cause));
        }
        self.restarts += u32::from(!grows);
        self.broadcast(Order::Restarting(cause));
        self.phase = forming(&self.rules, now);
    }

    fn can_form(&self) -> bool {
        !self.rules.started_together || self.roster.len() >= self.rules.nodes.min
    }

    fn end(&mut self, cause: Option<Cause>) {
        self.broadcast(Order::End(cause));
        self.phase = Phase::Ended;
    }

    fn tell(&mut self, notice: Notice) {
        if self.rules.started_together {
            self.orders.push((HOST, Order::Tell(notice)));
        } else {
            self.broadcast(Order::Tell(notice));
        }
    }

    fn broadcast(&mut self, order: Order) {
        self.orders.extend(self.roster.agents().map(|agent| (agent, order.clone())));
    }
}

fn forming(rules: &Rules, since: Instant) -> Phase {
    Phase::Forming { since, last_call_ends: None, next_notice: rules.patience.first_notice }
}
