//! The job's life: forming, running, stopping, and then another attempt or the verdict.

mod forming;
mod health;
mod membership;
mod revision;

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::attempt::Attempt;
use super::network::Survey;
use super::quorum::Quorum;
use super::roster::Roster;
use super::{
    Absence, AgentId, Assignment, Cause, Diagnosis, Event, FailureKind, Finishers, HangLimits, Identity, JoinRequest,
    Loss, NodeRange, Notice, Order, Refusal, Report, Snapshot, Status, Stragglers,
};
use health::HealthChecks;
use revision::Revision;

/// The agent that the coordinator runs beside.
pub const HOST: AgentId = 0;

#[derive(Debug, Clone)]
pub struct Rules {
    pub nodes: NodeRange,
    /// The nodes' names in order, where the launcher lists them. Those beyond the maximum are spares.
    pub hosts: Vec<String>,
    /// How many machines the agents must be on, where none of them could check that.
    pub machines: Option<u32>,
    pub max_restarts: u32,
    pub checks_health: bool,
    /// How long to wait for the minimum number of nodes.
    pub join_timeout: Duration,
    /// How long to wait for more once the minimum is there.
    pub last_call: Duration,
    /// After how long each end of a silent connection gives it up.
    pub silence_limit: Duration,
    /// The agents were started as one. So a lost one cannot be replaced, and they share their output.
    pub started_together: bool,
    pub wait_limits: HangLimits,
    /// Says why ranks wait, if any do.
    pub diagnose: fn(&Snapshot) -> Option<Diagnosis>,
    pub find_stragglers: fn(&Snapshot) -> Option<Stragglers>,
    /// In words whose length does not grow with the job, since all agents may be told.
    pub describe_absence: fn(&Absence) -> String,
}

impl Rules {
    /// How long the job waits to come together again after an attempt.
    pub fn reunion_timeout(&self) -> Duration {
        if self.started_together { self.last_call + self.silence_limit } else { self.join_timeout }
    }
}

enum JobPhase {
    Forming {
        since: Instant,
        last_call_ends: Option<Instant>,
        next_notice: Duration,
        wake_at: Instant,
    },
    /// These agents, in rank order, are trying their networks.
    Surveying(Vec<AgentId>, Survey),
    /// The job will not start, for a reason that `told` agents have been given.
    Refusing {
        cause: Cause,
        told: u32,
        until: Instant,
    },
    /// The agent of rank 0 is opening an empty store, and all agents are taking note of the attempt's view.
    Preparing {
        assignments: Vec<(AgentId, Assignment)>,
        store_port: Option<u16>,
        unconfirmed: HashSet<AgentId>,
    },
    Running(Box<Attempt>),
    Ended,
}

pub struct Coordinator {
    rules: Rules,
    roster: Roster,
    quorum: Quorum,
    successors: Vec<(Identity, SocketAddr)>,
    phase: JobPhase,
    revision: Option<Revision>,
    health_checks: HealthChecks,
    /// Numbers the surveys and revisions, so that a late answer is known.
    surveys: u32,
    failed_surveys: u32,
    /// No survey begins before this, so that many comings and goings cost one.
    settled_at: Instant,
    attempts: u32,
    restarts: u32,
    finishers: Finishers,
    /// Agents that got a signal. They leave when the attempt's ranks have stopped.
    leaving: BTreeMap<AgentId, Cause>,
    /// The coordinator to give way to, once no rank runs.
    senior: Option<SocketAddr>,
    orders: Vec<(AgentId, Order)>,
    events: Vec<Event>,
}

impl Coordinator {
    pub fn new(rules: Rules, own_offer: JoinRequest, now: Instant) -> Self {
        let mut coordinator = Coordinator {
            phase: JobPhase::forming(&rules, now),
            rules,
            roster: Roster::default(),
            quorum: Quorum::new(own_offer.identity),
            successors: Vec::new(),
            revision: None,
            health_checks: HealthChecks::default(),
            surveys: 0,
            failed_surveys: 0,
            settled_at: now,
            attempts: 0,
            restarts: 0,
            finishers: Finishers::default(),
            leaving: BTreeMap::new(),
            senior: None,
            orders: Vec::new(),
            events: Vec::new(),
        };
        coordinator.report(HOST, Report::Join(Box::new(own_offer)), now);
        coordinator
    }

    pub fn take_orders(&mut self) -> Vec<(AgentId, Order)> {
        std::mem::take(&mut self.orders)
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, JobPhase::Ended)
    }

    /// From then on, only agents that know the job's secret may join.
    pub fn has_formed(&self) -> bool {
        self.attempts > 0
    }

    /// When to call [`Coordinator::advance`] if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            JobPhase::Forming { wake_at, .. } => Some(wake_at),
            JobPhase::Refusing { until, .. } => Some(until),
            JobPhase::Running(ref attempt) => match self.revision {
                Some(Revision::Due(due)) => attempt.deadline().into_iter().chain([due]).min(),
                _ => attempt.deadline(),
            },
            _ => None,
        }
    }

    pub fn report(&mut self, agent: AgentId, report: Report, now: Instant) {
        match (report, self.roster.host_of(agent)) {
            _ if self.has_ended() => {}
            (Report::Join(offer), None) => self.join(agent, *offer, now),
            (Report::Join(_), Some(_)) | (_, None) => {}
            (Report::Probed { survey, findings }, _) => {
                self.continue_survey(survey, now, |survey| survey.probed(agent, findings))
            }
            (Report::Raced { survey, winners }, _) => {
                self.continue_survey(survey, now, |survey| survey.raced(&winners))
            }
            (Report::StoreOpen { survey, port }, _) => self.prepared(survey, None, Some(port), now),
            (Report::FailoverStateKept { survey }, _) => match &mut self.revision {
                Some(Revision::Unconfirmed(agents)) if survey == self.surveys => drop(agents.remove(&agent)),
                _ => self.prepared(survey, Some(agent), None, now),
            },
            (Report::Output(attempt, pieces), _) => self.events.push(Event::Output { attempt, pieces }),
            (Report::LogDirectory(directory), _) => self.events.push(Event::LogDirectory(directory)),
            (Report::Health { fault }, Some(host)) => self.note_health(agent, host, fault),
            (Report::Interrupted { signal }, Some(host)) => self.interrupted(agent, host, signal, now),
            (Report::Senior(address), _) if agent == HOST => self.found_senior(address, now),
            (Report::CannotForm(reason), _) if self.roster.len() == 1 && self.rules.nodes.min > 1 => {
                self.stranger(reason, now)
            }
            (Report::WhoIs(mut callers), _) => {
                callers.sort_by_key(|caller| caller.from.ip());
                for neighbours in callers.chunk_by(|a, b| a.from.ip() == b.from.ip()) {
                    let refused = neighbours.iter().map(|&caller| (caller, Some(Refusal::OtherHost)));
                    self.orders.push(match self.roster.at_address(neighbours[0].from.ip()) {
                        Some(trust) => (trust, Order::Identify(agent, neighbours.into())),
                        None => (agent, Order::Identified(refused.collect())),
                    })
                }
            }
            (Report::Identified(asker, findings), _) => self.orders.push((asker, Order::Identified(findings))),
            (report, _) => self.report_on_ranks(agent, report, now),
        }
        self.advance(now);
    }

    /// Takes the steps that the state and the time call for.
    pub fn advance(&mut self, now: Instant) {
        if let JobPhase::Running(attempt) = &mut self.phase {
            attempt.advance(now);
            self.orders.append(&mut attempt.orders);
            let ending = attempt.is_over().then(|| {
                let cause = attempt.outcome(now);
                let at_fault = cause.as_ref().and_then(|cause| attempt.host_at_fault(cause));
                (cause, at_fault, attempt.broken_hosts().clone(), attempt.account(now))
            });
            for notice in std::mem::take(&mut attempt.notices) {
                self.tell(notice);
            }
            if let Some((cause, at_fault, broken, account)) = ending {
                at_fault.iter().for_each(|host| self.roster.strike(host.clone()));
                broken.iter().for_each(|host| self.roster.strike_out(host.clone()));
                let is_fault_of_node = !broken.is_empty() || matches!(cause, Some(Cause::NodeLost { .. }));
                let hosts_at_fault =
                    at_fault.into_iter().filter(|host| !broken.contains(host)).chain(broken.clone()).collect();
                self.events.push(Event::AttemptEnded {
                    cause: cause.clone(),
                    hosts_at_fault,
                    is_fault_of_node,
                    account: Some(account),
                });
                self.conclude(cause, now);
            }
        }
        if let JobPhase::Refusing { cause, told, until } = &self.phase
            && (*told >= self.rules.nodes.min || now >= *until)
        {
            self.orders.push((HOST, Order::End(Some(cause.clone()))));
            self.phase = JobPhase::Ended;
        }
        self.advance_revision(now);
        self.advance_forming(now);
    }

    fn report_on_ranks(&mut self, agent: AgentId, report: Report, now: Instant) {
        match (report, &mut self.phase) {
            (Report::Failing { ago, kind }, JobPhase::Running(attempt)) => attempt.failing(ago, kind, now),
            (Report::StoppedAt(rank, place), JobPhase::Running(attempt)) => attempt.stopped_at(rank, place),
            (Report::Hardware(fault), JobPhase::Running(attempt)) => attempt.hardware_fault(fault, now),
            (Report::Numerics(rank, reading), JobPhase::Running(attempt)) => attempt.numerics(rank, reading, now),
            (Report::Calls(batches), JobPhase::Running(attempt)) => attempt.calls(batches),
            (Report::CallsDiffer(mismatch), JobPhase::Running(attempt)) => attempt.calls_differ(*mismatch),
            (Report::Training, JobPhase::Running(attempt)) => attempt.training(agent, now),
            (Report::Progress(node_snapshot), JobPhase::Running(attempt)) => {
                self.events.extend(attempt.progress(agent, node_snapshot, now).map(Event::Progress))
            }
            (Report::Breakpoint(rank, place), JobPhase::Running(attempt)) => attempt.breakpoint(rank, place),
            (Report::Detour(text), JobPhase::Running(attempt)) => attempt.detour(text, now),
            (Report::Stuck, JobPhase::Running(attempt)) => attempt.stuck(),
            (Report::Raised, JobPhase::Running(attempt)) => attempt.raised(now),
            (Report::Finished { failures }, JobPhase::Running(attempt)) => {
                self.finishers.agents.insert(self.roster.offer(agent).identity);
                attempt.finished(agent, failures, now)
            }
            (Report::Awaiting(processes, limit), JobPhase::Running(attempt)) => {
                attempt.awaiting(self.roster.offer(agent).host.clone(), processes, limit)
            }
            (Report::Killed(killed), JobPhase::Running(attempt)) => attempt.killed(killed),
            (Report::Waiting(longest), JobPhase::Running(attempt)) => attempt.waiting(agent, longest, now),
            (Report::Stalled(time), JobPhase::Running(attempt)) => attempt.stalled(agent, time, now),
            (Report::Seen(number, node_snapshot), JobPhase::Running(attempt)) => {
                attempt.seen(agent, number, node_snapshot)
            }
            (Report::Ask, JobPhase::Running(attempt)) => attempt.asked_by(agent, now),
            (Report::Ask, phase) => {
                let waited = if let JobPhase::Forming { since, .. } = phase { now - *since } else { Duration::ZERO };
                self.orders.push((agent, Order::Answer(Status::Forming(self.absence(waited)))));
            }
            _ => {}
        }
    }

    /// All of an attempt's ranks have ended.
    fn conclude(&mut self, cause: Option<Cause>, now: Instant) {
        let Some(cause) = cause else { return self.end(None) };
        if let Some(leaving) = self.leaving.remove(&HOST) {
            return self.end(Some(if cause.uses_a_restart() { cause } else { leaving }));
        }
        // A program that has never started will not do so next time, unless a node that lacks it can be left out.
        let is_hopeless = matches!(&cause, Cause::RankFailed { failure, .. } if failure.kind == FailureKind::CannotStart
            && self.attempts == 1 && self.roster.len().saturating_sub(failure.ranks.iter().count() as u32) < self.rules.nodes.min);
        if is_hopeless
            || cause == Cause::WorkCutShort
            || cause.uses_a_restart() && self.restarts >= self.rules.max_restarts
        {
            return self.end(Some(cause));
        }
        for (agent, reason) in std::mem::take(&mut self.leaving) {
            self.forget(agent, Loss::Closed, now);
            self.orders.push((agent, Order::End(Some(reason))));
        }
        if !self.can_form() {
            return self.end(Some(cause));
        }
        self.restarts += u32::from(cause.uses_a_restart());
        self.broadcast(Order::Restarting(cause));
        self.phase = JobPhase::forming(&self.rules, now);
    }

    fn end(&mut self, cause: Option<Cause>) {
        if self.rules.started_together {
            self.orders.push((HOST, Order::Finishers(std::mem::take(&mut self.finishers))));
        }
        self.broadcast(Order::End(cause));
        self.phase = JobPhase::Ended;
    }

    fn tell(&mut self, notice: Notice) {
        self.events.push(Event::Notice(notice.clone()));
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
