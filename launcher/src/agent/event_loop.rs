//! The one place where an agent takes orders, signals and news of its ranks, and passes from phase to phase.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rsrun_proto::job::{Assignment, Failure, Finishers, NodeSnapshot, Order, Report};
use rsrun_server::probe;
use rsrun_server::running_time::{now, since, sleep_until};
use rsrun_sys::clock;

use super::attempt::{AttemptEvent, NodeAttempt};
use super::join;
use super::member::Member;
use super::start::{self, RankStarter};
use super::status_server::StatusServer;
use crate::monitor::recorder::Recorder;
use crate::monitor::{Monitor, site_command};
use crate::os::signals::{Interruption, Interruptions};
use crate::report::verdict::Ending;
use crate::schedulers::slurm;

/// How long to wait for other nodes to take our last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(30 * 60);

enum AgentPhase {
    /// No rank runs. A node that has done its part well stops waiting for the others at the time given.
    Idle {
        leave_at: Option<Instant>,
        is_needed: bool,
    },
    /// The attempt has begun, and `--preload` has not done its imports yet.
    Preloading(Box<Assignment>, Monitor),
    Running(Box<NodeAttempt>),
    /// The ranks have ended before the coordinator has told the time, without which their trace cannot be written.
    AwaitingClock(Box<NodeAttempt>),
}

const IDLE: AgentPhase = AgentPhase::Idle { leave_at: None, is_needed: false };

enum LoopEvent {
    Order(Order),
    Disconnected,
    Interruption(Interruption),
    ExitBarrierTimeout,
    /// With what the imports have printed.
    Preloaded(Result<String>),
    Attempt(AttemptEvent),
}

pub struct EventLoop {
    member: Member,
    interruptions: Interruptions,
    status_server: StatusServer,
    starter: RankStarter,
    phase: AgentPhase,
    /// Of the latest attempt. The coordinator may ask about its ranks after they have ended.
    monitor: Option<Monitor>,
    recorder: Option<Recorder>,
    finishers: Option<Finishers>,
}

impl EventLoop {
    pub fn new(member: Member, interruptions: Interruptions) -> Result<EventLoop> {
        let reporter = member.membership.reporter.clone();
        if member.membership.coordinates {
            member.begin_speaking(false);
        }
        Ok(EventLoop {
            status_server: StatusServer::open(
                &member.agent.placement,
                &member.agent.options,
                &member.agent.vars,
                reporter,
            )?,
            member,
            interruptions,
            starter: RankStarter::default(),
            phase: IDLE,
            monitor: None,
            recorder: None,
            finishers: None,
        })
    }

    pub async fn run(mut self) -> Result<Ending> {
        let ending = loop {
            let event = self.next_event().await;
            if let Some(ending) = self.handle(event).await.transpose() {
                break ending;
            }
            self.advance().await;
        };
        let link = self.member.membership.link;
        drop(link.reports);
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, link.flushed).await;
        Ok(Ending { user_signal_ago: self.member.user_signal.map(since), finishers: self.finishers, ..ending? })
    }

    async fn next_event(&mut self) -> LoopEvent {
        // The search for a lost coordinator begins only when the ranks have ended.
        let takes_orders = !matches!(self.phase, AgentPhase::Running(_)) || self.member.last_contact.is_none();
        let event_of_phase = async {
            match &mut self.phase {
                AgentPhase::Idle { leave_at, .. } => {
                    sleep_until(*leave_at).await;
                    LoopEvent::ExitBarrierTimeout
                }
                AgentPhase::Preloading(..) => LoopEvent::Preloaded(self.starter.imports().await),
                AgentPhase::Running(attempt) => LoopEvent::Attempt(attempt.next_event().await),
                AgentPhase::AwaitingClock(_) => std::future::pending().await,
            }
        };
        tokio::select! {
            order = self.member.membership.link.orders.recv(), if takes_orders => {
                order.map_or(LoopEvent::Disconnected, LoopEvent::Order)
            }
            interruption = self.interruptions.next() => LoopEvent::Interruption(interruption),
            event = event_of_phase => event,
        }
    }

    /// Returns how the agent ends, if it does.
    async fn handle(&mut self, event: LoopEvent) -> Result<Option<Ending>> {
        let member = &mut self.member;
        match (event, &mut self.phase) {
            (LoopEvent::Order(order), _) => return self.obey(order).await,

            (LoopEvent::Disconnected, AgentPhase::Idle { .. }) => {
                self.phase = IDLE;
                return member.rejoin(None, &mut self.interruptions).await;
            }
            (LoopEvent::Disconnected, AgentPhase::Preloading(..)) => self.cancel_start(),
            (LoopEvent::Disconnected, AgentPhase::Running(attempt)) => attempt.coordinator_lost(member),
            (LoopEvent::Disconnected, AgentPhase::AwaitingClock(_)) => self.finish_attempt().await,

            (LoopEvent::Interruption(interruption), AgentPhase::Running(attempt)) => {
                attempt.interruption(interruption, member)
            }
            (LoopEvent::Interruption(Interruption::Stop(signal)), _) => {
                member.report_interruption(signal as i32);
                self.cancel_start();
            }
            (LoopEvent::Interruption(Interruption::Kill), _) => return Ok(Some(member.ending_by_signal(libc::SIGINT))),
            // There is no rank to pass it to.
            (LoopEvent::Interruption(Interruption::Pass { .. }), _) => {}

            (LoopEvent::ExitBarrierTimeout, AgentPhase::Idle { is_needed: true, .. }) => {
                let host = &member.host;
                member
                    .agent
                    .say(&format!("{host} has finished, but stays past --exit-barrier-timeout: the others need it"));
                self.phase = IDLE;
            }
            (LoopEvent::ExitBarrierTimeout, _) => {
                member.agent.say("this node has finished, and leaves the others running (--exit-barrier-timeout)");
                return Ok(Some(Ending { is_local: true, ..Ending::default() }));
            }

            (LoopEvent::Preloaded(outcome), _) => self.start_ranks(outcome)?,
            (LoopEvent::Attempt(event), AgentPhase::Running(attempt)) => {
                attempt.handle(event, member);
                if event == AttemptEvent::SampleDue {
                    self.ask_the_time();
                }
            }
            (LoopEvent::Attempt(_), _) => unreachable!("only a running attempt has events"),
        }
        Ok(None)
    }

    async fn obey(&mut self, order: Order) -> Result<Option<Ending>> {
        ensure!(
            matches!(self.phase, AgentPhase::Idle { .. }) || !order.is_between_attempts(),
            "the ranks of {} still run, but the coordinator orders {order:?}\nhint: this is a bug in rsrun",
            self.member.host
        );
        let member = &mut self.member;
        match order {
            Order::CheckHealth => {
                let command = member.agent.options.health_check.clone();
                let vars = member.agent.vars.clone();
                let reporter = member.membership.reporter.clone();
                std::thread::Builder::new().spawn(move || {
                    let fault =
                        command.and_then(|command| site_command::run(&command, "", HEALTH_CHECK_TIMEOUT, &vars).err());
                    reporter.send(Report::Health { fault: fault.map(|fault| format!("{fault:#}")) })
                })?;
            }
            Order::Probe(target) => {
                let addresses = &member.setup.node.addresses;
                let own: Vec<_> = addresses.iter().map(|address| (address.ip, address.interface.clone())).collect();
                member.report(Report::Probed { survey: target.survey, findings: probe::probe(&target, &own).await });
            }
            Order::Race(target) => {
                member.report(Report::Raced { survey: target.survey, winners: probe::race(&target).await });
            }
            Order::OpenStore { survey, assignment } => {
                let port =
                    join::open_store(&mut member.membership, &member.agent, &member.setup.node, &assignment).await?;
                member.report(Report::StoreOpen { survey, port });
            }
            Order::Start(assignment) => self.begin_attempt(assignment)?,
            Order::Restarting(cause) => {
                self.phase = IDLE;
                member.membership.failover_state.note_restart(&cause);
                member.keep_logs_after(&cause);
                member.announce_restart(&cause);
            }
            Order::Move(senior) => {
                self.phase = IDLE;
                return member.rejoin(Some(senior), &mut self.interruptions).await;
            }
            Order::End(cause) => return Ok(Some(member.end(cause, member.speaks()).await)),

            Order::Stop { signal, trouble_began } => {
                self.stop(|attempt, member| attempt.stop(signal, trouble_began, member))
            }
            Order::Fence => self.stop(|attempt, _| attempt.fence()),
            Order::KillWithin(grace) => self.stop(|attempt, _| attempt.kill_within(grace)),

            Order::Look(number) => {
                let monitor = self.monitor.clone();
                let reports = member.membership.link.reports.downgrade();
                let node_name = slurm::node_name(&member.agent.vars).map(String::from);
                tokio::spawn(async move {
                    let node_snapshot = NodeSnapshot { node_name, ..monitor?.look().await };
                    reports.upgrade()?.send(Report::Seen(number, node_snapshot)).ok()
                });
            }
            Order::Poll => self.monitor.iter().for_each(Monitor::poll),
            Order::FailoverState { failover_state, survey } => {
                member.membership.failover_state = failover_state;
                if let Some(survey) = survey {
                    member.report(Report::FailoverStateKept { survey });
                }
            }
            Order::Identify(asker, callers) => {
                let findings =
                    callers.into_iter().map(|caller| (caller, member.membership.store_auth.identify(caller)));
                member.report(Report::Identified(asker, findings.collect()));
            }
            Order::Identified(findings) => member.membership.store_auth.hear(findings),
            Order::Answer(status) => self.status_server.answer(&status),
            Order::Clock(reading) => {
                if self.recorder.as_ref().is_some_and(|recorder| recorder.set_clock(reading)) {
                    self.ask_the_time();
                }
            }
            Order::Note(event) => member.agent.note(*event),
            Order::Finishers(finishers) => self.finishers = Some(finishers),
            Order::Tell(notice) => member.tell(&notice),
        }
        Ok(None)
    }

    /// An order to stop may cross our report that the ranks have ended, and then means nothing.
    fn stop(&mut self, stop_ranks: impl FnOnce(&mut NodeAttempt, &Member)) {
        match &mut self.phase {
            AgentPhase::Running(attempt) => stop_ranks(attempt, &self.member),
            _ => self.cancel_start(),
        }
    }

    fn begin_attempt(&mut self, assignment: Assignment) -> Result<()> {
        let Member { agent, host, setup, membership, .. } = &self.member;
        let ranks = setup.node.slots.len();
        self.recorder = Recorder::start(&agent.options, (host, ranks), &assignment, agent.sink.clone());
        let inbox = self.recorder.as_ref().map(|recorder| recorder.inbox.clone());
        let monitor = Monitor::new(ranks, membership.server.store(), assignment.store_port, inbox)?;
        self.monitor = Some(monitor.clone());
        self.status_server.let_debug(assignment.first_rank..assignment.first_rank + ranks as u32, monitor.clone());
        self.member.has_last_rank = assignment.first_rank + ranks as u32 == assignment.world_size();
        start::announce(&self.member, &assignment);
        if self.member.is_interrupted {
            self.report_end(&assignment, Vec::new(), false);
            return Ok(());
        }
        if assignment.attempt > 0 {
            self.member.restore_bundle();
        }
        let awaits_imports = self.starter.preload(&self.member, &assignment);
        self.phase = AgentPhase::Preloading(Box::new(assignment), monitor);
        if awaits_imports { Ok(()) } else { self.start_ranks(Ok(String::new())) }
    }

    fn start_ranks(&mut self, imports: Result<String>) -> Result<()> {
        if let AgentPhase::Preloading(assignment, monitor) = std::mem::replace(&mut self.phase, IDLE) {
            self.starter.take_imports(imports, &self.member);
            let attempt = NodeAttempt::start(*assignment, monitor, &mut self.starter, &self.member)?;
            self.phase = AgentPhase::Running(Box::new(attempt));
            self.ask_the_time();
        }
        Ok(())
    }

    /// Ends an attempt whose ranks have not been started.
    fn cancel_start(&mut self) {
        if let AgentPhase::Preloading(assignment, _) = &self.phase {
            self.report_end(&assignment.clone(), Vec::new(), false);
        }
    }

    /// Takes the steps that an event has made possible.
    async fn advance(&mut self) {
        if let AgentPhase::Running(attempt) = &mut self.phase
            && attempt.advance(&mut self.member)
            && let AgentPhase::Running(attempt) = std::mem::replace(&mut self.phase, IDLE)
        {
            self.phase = AgentPhase::AwaitingClock(attempt);
        }
        if !self.recorder.as_ref().is_some_and(Recorder::awaits_the_time)
            && matches!(self.phase, AgentPhase::AwaitingClock(_))
        {
            self.finish_attempt().await;
        }
    }

    async fn finish_attempt(&mut self) {
        let AgentPhase::AwaitingClock(mut attempt) = std::mem::replace(&mut self.phase, IDLE) else { return };
        if let Some(recorder) = self.recorder.take()
            && !recorder.finish().await
        {
            let host = &self.member.host;
            self.member
                .agent
                .say(&format!("the trace of {host} is incomplete, because its files cannot be written in time"));
        }
        let failures = attempt.failures(&self.member).await;
        let went_well = !attempt.was_stopped() && failures.is_empty();
        self.report_end(&attempt.assignment, failures, went_well);
    }

    fn report_end(&mut self, assignment: &Assignment, failures: Vec<Failure>, went_well: bool) {
        let Member { agent, membership, .. } = &self.member;
        self.member.report(Report::Finished { failures });
        if let Some(head) = &agent.head {
            head.output_has_ended(assignment.attempt);
        }
        // The others need the coordinator and the store until they end.
        let is_needed = membership.coordinates || assignment.first_rank == 0;
        // A node that was started with the others cannot come back for a restart, so it stays unless asked.
        let has_limit = agent.options.exit_barrier_timeout.is_some() || !agent.placement.started_together && !is_needed;
        let leave_at = (went_well && has_limit).then(|| now() + agent.options.exit_barrier_timeout());
        self.phase = AgentPhase::Idle { leave_at, is_needed };
    }

    fn ask_the_time(&self) {
        if self.recorder.is_some() {
            self.member.report(Report::Clock(clock::now()));
        }
    }
}
