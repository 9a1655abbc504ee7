//! An agent that has joined its job: what it says, what it reports, and how it ends.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rsrun_proto::job::{Cause, Coordination, CutOff, Event, Exit, Loss, Notice, Report};
use rsrun_server::running_time::now;

use super::join::Membership;
use super::{Agent, NodeSetup, status_server};
use crate::bundle;
use crate::os::signals::Interruptions;
use crate::report::verdict::{self, Ending};
use crate::schedulers::slurm;

pub struct Member {
    pub agent: Agent,
    pub host: String,
    pub setup: NodeSetup,
    pub membership: Membership,
    pub is_interrupted: bool,
    /// With a coordinator that has been lost.
    pub last_contact: Option<Instant>,
    /// When a rank last took SIGUSR1 or SIGUSR2.
    pub user_signal: Option<Instant>,
    /// In the latest attempt.
    pub has_last_rank: bool,
}

impl Member {
    pub fn new(agent: Agent, host: String, setup: NodeSetup, membership: Membership) -> Member {
        Member {
            agent,
            host,
            setup,
            membership,
            is_interrupted: false,
            last_contact: None,
            user_signal: None,
            has_last_rank: false,
        }
    }

    pub fn report(&self, report: Report) {
        // A lost coordinator shows when the next order is awaited.
        let _ = self.membership.link.reports.send(report);
    }

    pub fn report_interruption(&mut self, signal: i32) {
        self.is_interrupted = true;
        self.report(Report::Interrupted { signal });
    }

    /// Whether messages about the whole job are this agent's to give.
    pub fn speaks(&self) -> bool {
        !self.agent.placement.started_together || self.membership.coordinates
    }

    /// A head drops the repeats. Otherwise the last agent is the least likely to have been on the lost node too.
    pub fn speaks_without_coordinator(&self) -> bool {
        let placement = &self.agent.placement;
        self.speaks() || self.agent.head.is_some() || placement.position == Some(placement.agents.max - 1)
    }

    /// From now on, the job's events pass through this agent.
    pub fn begin_speaking(&self, takes_over: bool) {
        let Agent { placement, vars, .. } = &self.agent;
        let node = slurm::node_name(vars).unwrap_or(&self.host).into();
        let job = status_server::job_key(placement);
        let run_id = placement.run_id.clone();
        self.agent.note(Event::Coordinating(Coordination { job, run_id, node, takes_over }));
    }

    /// Notes what the lost coordinator no longer can.
    fn take_over_history(&self, cause: &Cause) {
        self.begin_speaking(true);
        let hosts_at_fault = verdict::host_named_by(cause).cloned().into_iter().collect();
        self.agent.note(Event::AttemptEnded {
            cause: Some(cause.clone()),
            hosts_at_fault,
            is_fault_of_node: true,
            account: None,
        });
    }

    pub fn tell(&self, notice: &Notice) {
        self.agent.sink.say(&verdict::notice(notice));
    }

    pub fn announce_restart(&self, cause: &Cause) {
        if self.speaks() {
            self.agent.sink.say(&verdict::screen("rsrun: restarting: ", cause));
        }
    }

    /// The ranks may be able to do without it.
    pub fn restore_bundle(&self) {
        if let Err(error) = bundle::restore(&self.setup.bundle) {
            self.agent.say(&format!("on {}: {error:#}", self.host));
        }
    }

    pub fn keep_logs_after(&self, cause: &Cause) {
        if matches!(cause, Cause::RankFailed { .. } | Cause::Hung { .. } | Cause::NodeLost { .. } | Cause::CutOff(_)) {
            self.setup.logs.keep();
        }
    }

    pub fn ending_by_signal(&self, signal: i32) -> Ending {
        Ending::from(&Cause::Interrupted { host: self.host.clone(), signal })
    }

    /// No cause means success.
    pub async fn end(&self, cause: Option<Cause>, speaks: bool) -> Ending {
        let ending = cause.as_ref().map_or_else(Ending::default, |cause| self.ending_after(cause));
        if let Some(path) = self.setup.logs.verdict_file()
            && let Err(error) = std::fs::write(&path, verdict::file::contents(cause.as_ref(), &ending))
        {
            self.agent.say(&format!("cannot write {}: {error}", path.display()));
        }
        match cause {
            Some(_) if !speaks && self.agent.head.is_some() => Ending { message: None, ..ending },
            Some(_) if !speaks => ending.left_to_another().await,
            _ => ending,
        }
    }

    fn ending_after(&self, cause: &Cause) -> Ending {
        if let Cause::RankFailed { failure, .. } = cause
            && let Exit::Code(code) = failure.exit
            && let Some(message) = self.agent.options.builtin.and_then(|builtin| builtin.own_verdict(code))
        {
            return anyhow!(message).into();
        }
        self.keep_logs_after(cause);
        cause.into()
    }

    pub fn note_loss(&mut self) {
        if self.last_contact.is_none() {
            let loss = self.membership.link.loss.get().copied().unwrap_or(Loss::Closed);
            self.membership.failover_state.note_loss(loss);
            let silence = if let Loss::CutOff(silence) = loss { silence } else { Duration::ZERO };
            self.last_contact = Some(now().checked_sub(silence).unwrap_or_else(now));
        }
    }

    pub fn job_may_go_on(&self) -> bool {
        self.membership.failover_state.job_may_go_on(self.agent.options.max_restarts)
    }

    /// For when the coordinator has been lost, or has moved. Returns how this agent ends, unless it finds the job again.
    pub async fn rejoin(
        &mut self,
        moved_to: Option<SocketAddr>,
        interruptions: &mut Interruptions,
    ) -> Result<Option<Ending>> {
        match moved_to {
            Some(_) => {
                self.membership.failover_state.note_move();
                self.agent.note(Event::Resigned);
            }
            None => self.note_loss(),
        }
        let coordinator = self.membership.coordinator_name.clone();
        let cause = match self.membership.link.loss.get() {
            Some(Loss::CutOff(silence)) if !silence.is_zero() => {
                Cause::CutOff(CutOff { host: self.host.clone(), first_silent: coordinator, silent: 1 })
            }
            _ => Cause::NodeLost { host: coordinator },
        };
        let last_contact = self.last_contact.take().unwrap_or_else(now);
        if self.is_interrupted || !self.job_may_go_on() {
            if self.has_last_rank {
                self.take_over_history(&cause);
            }
            let ending = self.end(Some(cause.clone()), self.speaks_without_coordinator()).await;
            // Without restarts the job is over, and the head must stop the others. With them, this may be a mere spare.
            ensure!(self.agent.head.is_none() || self.agent.options.max_restarts > 0, verdict::headline(&cause));
            return Ok(Some(Ending { is_local: true, ..ending }));
        }
        let likeliest = moved_to.or(self.membership.coordinator_address);
        let is_found = tokio::select! {
            is_found = self.membership.rejoin(likeliest, last_contact) => is_found,
            signal = interruptions.next_stop() => return Ok(Some(self.ending_by_signal(signal as i32))),
        };
        let speaks_now = if is_found { self.membership.coordinates } else { self.has_last_rank };
        if speaks_now {
            self.take_over_history(&cause);
        }
        if is_found {
            if moved_to.is_none() {
                self.announce_restart(&cause);
            }
            return Ok(None);
        }
        let stranded = format!("{} finds no other coordinator, and {}", self.host, verdict::headline(&cause));
        Ok(Some(self.end(Some(Cause::Stranded(stranded)), true).await))
    }
}
