//! One attempt on one node, from the start of its ranks until no process is left.

use std::io::{self, PipeWriter};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use rsrun_proto::job::{Assignment, FENCE_GRACE, Failure, Notice, Report};
use rsrun_server::running_time::{now, since, sleep_until};
use tokio::signal::unix::{self, SignalKind};
use tokio::task::JoinSet;

use super::advice::Advice;
use super::autopsy::{self, RankOutput};
use super::calls::CallReports;
use super::member::Member;
use super::progress::ProgressReports;
use super::ranks::{Ranks, StopProgress};
use super::start::RankStarter;
use crate::config::Comm;
use crate::monitor::Monitor;
use crate::monitor::hardware::Hardware;
use crate::os::hostlist;
use crate::os::signals::Interruption;
use crate::output::pump;
use crate::schedulers::slurm::scontrol;

/// How often the ranks are asked where they are, unless the user wants word of shorter waits.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop for a failure waits to learn which ranks are handling an exception, and so may be its cause.
const POLL_TIMEOUT: Duration = Duration::from_millis(200);
/// How long a signal is held back, because its sender may be about to reach the ranks by itself. Slurm's reaches
/// the nodes one after the other.
const SIGNAL_SPREAD: Duration = Duration::from_millis(50);
const SLURMS_SIGNAL_SPREAD: Duration = Duration::from_secs(1);
/// Slurm is asked for its grace only about ranks that take longer than this to stop.
const QUICK_STOP: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
pub enum AttemptEvent {
    /// A hook has spoken, a child has ended or a deadline has passed. [`NodeAttempt::advance`] finds out which.
    Changed,
    SampleDue,
    /// How long Slurm lets the ranks take after its signal.
    SlurmsGrace(Duration),
}

pub struct NodeAttempt {
    pub assignment: Assignment,
    started: Instant,
    ranks: Ranks,
    monitor: Monitor,
    outputs: Vec<RankOutput>,
    reports: ProgressReports,
    calls: CallReports,
    /// Only on the first node, in the first attempt.
    advice: Option<Advice>,
    output_progress: Arc<pump::AttemptProgress>,
    /// Closing it tells the pumps that no process is left.
    end_of_ranks: Option<PipeWriter>,
    child_ended: unix::Signal,
    slurms_grace: JoinSet<Option<Duration>>,
    /// Shorter waits are not reported.
    shortest_wait: Duration,
    next_sample: Instant,
    next_deadline: Option<Instant>,
    reported_failures: usize,
    /// The library has failed, so a rank may never end by itself.
    is_stuck: bool,
    /// The signals wait for the hooks' answers.
    is_polling: bool,
}

impl NodeAttempt {
    pub fn start(
        assignment: Assignment,
        monitor: Monitor,
        starter: &mut RankStarter,
        member: &Member,
    ) -> Result<NodeAttempt> {
        let started = now();
        let options = &member.agent.options;
        let (all_ended, end_of_ranks) = io::pipe()?;
        let output_progress = Arc::new(pump::AttemptProgress { is_ending: false.into(), all_ended });
        let mut ranks = Ranks::new(assignment.first_rank, options.shutdown_timeout(), options.handled_signals());
        let outputs = starter.start_ranks(member, &assignment, &mut ranks, &monitor, &output_progress)?;
        let wait_limits = options.wait_limits();
        let shortest_wait = wait_limits.first_notice.min(wait_limits.hang_timeout.unwrap_or(Duration::MAX)) / 2;
        let recent = outputs.iter().map(|output| (output.rank, output.recent.clone())).collect();
        Ok(NodeAttempt {
            reports: ProgressReports::new(&assignment, recent, member),
            calls: CallReports::new(),
            advice: (assignment.first_rank == 0 && assignment.attempt == 0).then(Advice::default),
            assignment,
            started,
            ranks,
            monitor,
            outputs,
            output_progress,
            end_of_ranks: Some(end_of_ranks),
            child_ended: unix::signal(SignalKind::child())?,
            slurms_grace: JoinSet::new(),
            shortest_wait,
            next_sample: next_sample(shortest_wait),
            next_deadline: None,
            reported_failures: 0,
            is_stuck: false,
            is_polling: false,
        })
    }

    pub async fn next_event(&mut self) -> AttemptEvent {
        tokio::select! {
            () = self.monitor.listen() => AttemptEvent::Changed,
            _ = self.child_ended.recv() => AttemptEvent::Changed,
            () = sleep_until(self.next_deadline) => AttemptEvent::Changed,
            () = sleep_until(Some(self.next_sample)) => AttemptEvent::SampleDue,
            Some(Ok(Some(grace))) = self.slurms_grace.join_next() => AttemptEvent::SlurmsGrace(grace),
        }
    }

    pub fn handle(&mut self, event: AttemptEvent, member: &Member) {
        match event {
            AttemptEvent::Changed => {}
            AttemptEvent::SampleDue => self.sample(member),
            AttemptEvent::SlurmsGrace(grace) => self.ranks.change_grace(grace),
        }
    }

    /// Reports what has happened to the ranks, and sends the signals that are due. Returns whether no process is left.
    pub fn advance(&mut self, member: &mut Member) -> bool {
        // A notice comes before the exit that it announces.
        self.ranks.note_leaving(self.monitor.leaving());
        for (index, exit) in self.ranks.reap() {
            self.monitor.ended(index, exit);
        }
        if let Some(signal) = self.ranks.outside_signal() {
            self.interrupt(signal, member);
        }
        if self.monitor.take_misses_bundle() {
            member.restore_bundle();
        }
        self.reports.report_if_training(&self.monitor, member);
        for (index, place) in self.monitor.take_breakpoints() {
            member.report(Report::Breakpoint(self.assignment.first_rank + index as u32, place));
        }
        self.monitor.take_detours().into_iter().for_each(|text| member.report(Report::Detour(text)));
        self.report_numerics(member);
        self.calls.compare(&self.monitor, &self.assignment, member);
        if let Some(advice) = &mut self.advice {
            advice.on_frameworks(&self.monitor, member, self.assignment.world_size());
        }
        self.report_failures(member);
        if self.is_polling && !self.monitor.awaits_answers() {
            self.is_polling = false;
            self.ranks.note_leaving(self.monitor.leaving());
            self.ranks.hold_signals(None);
        }
        match self.ranks.advance() {
            StopProgress::Waiting(deadline) => self.next_deadline = deadline,
            StopProgress::Over { unkillable } => {
                self.close(&unkillable, member);
                return true;
            }
        }
        self.output_progress.is_ending.store(self.ranks.are_ending(), Ordering::Relaxed);
        if let Some(processes) = self.ranks.take_awaited() {
            member.report(Report::Awaiting(processes, member.agent.options.shutdown_timeout()));
        }
        false
    }

    fn report_numerics(&self, member: &Member) {
        for (index, reading) in self.monitor.take_numerics() {
            member.report(Report::Numerics(self.assignment.first_rank + index as u32, reading));
        }
    }

    fn report_failures(&mut self, member: &Member) {
        if self.monitor.take_has_raised() {
            member.report(Report::Raised);
        }
        if !self.is_stuck
            && let Some((failure, came)) = self.monitor.first_library_failure()
        {
            self.is_stuck = true;
            member.report(Report::Failing { ago: since(came), kind: failure.kind() });
            member.report(Report::Stuck);
        }
        while !self.ranks.is_stopping()
            && let Some(failed_rank) = self.ranks.failed_ranks.get(self.reported_failures)
        {
            self.reported_failures += 1;
            let began = failed_rank.began;
            let kind = autopsy::early_failure_kind(&self.monitor, failed_rank.index);
            member.report(Report::Failing { ago: since(began), kind });
            // Otherwise the coordinator first looks for the peer.
            if !kind.blames_peer() {
                self.stop_for_failure(began);
            }
        }
    }

    fn sample(&mut self, member: &Member) {
        self.next_sample = next_sample(self.shortest_wait);
        if let Some(longest) = self.monitor.sample(self.shortest_wait) {
            member.report(Report::Waiting(longest));
        }
        if let Some(time) = self.monitor.sample_progress(self.shortest_wait) {
            member.report(Report::Stalled(time));
        }
        let start = || {
            let interface = self.assignment.network.as_ref().map(|interface| interface.name.clone());
            Hardware::start(member.host.clone(), interface, member.agent.vars.clone())
        };
        for fault in self.monitor.take_hardware_faults(start) {
            member.report(Report::Hardware(fault));
        }
        self.monitor.sample_memory();
        if let Some(advice) = &mut self.advice {
            advice.on_solitude(&self.monitor, member, Some(since(self.started)));
        }
        self.reports.report_if_due(&self.monitor, member);
        if member.agent.options.comm != Comm::Vendor
            && self.assignment.first_rank == 0
            && let Some(cause) = self.monitor.check_shim()
        {
            member.agent.say(&format!("NCCL calls go to NVIDIA's library, not to rsrun's: {cause}"));
        }
    }

    fn close(&mut self, unkillable: &[u32], member: &Member) {
        if !unkillable.is_empty() {
            let pids = hostlist::summarize_numbers(unkillable);
            let host = &member.host;
            member.agent.say(&format!("processes {pids} on {host} outlast SIGKILL, probably in uninterruptible I/O"));
        }
        self.end_of_ranks = None;
        self.report_kills(member);
        // The hooks' last messages may be for the recorder.
        self.monitor.catch_up();
        self.calls.compare(&self.monitor, &self.assignment, member);
        self.calls.report(&self.assignment, member);
        self.report_numerics(member);
    }

    fn report_kills(&mut self, member: &Member) {
        let mut killed = std::mem::take(&mut self.ranks.killed);
        if !killed.working.is_empty() || !killed.idle.is_empty() {
            killed.hosts.push(member.host.clone());
        } else if killed.ranks.iter().next().is_none() {
            return;
        }
        match member.last_contact {
            None => member.report(Report::Killed(killed)),
            Some(_) => member.tell(&Notice::Killed(killed)),
        }
    }

    /// For when no process is left. Returns once all output has been passed on.
    pub async fn failures(&mut self, member: &Member) -> Vec<Failure> {
        let has_gone_wrong = self.ranks.is_stopping() || !self.ranks.failed_ranks.is_empty();
        for fault in self.monitor.finish_with_hardware(has_gone_wrong).await {
            member.report(Report::Hardware(fault));
        }
        if let Some(advice) = self.advice.as_mut().filter(|_| !has_gone_wrong) {
            advice.on_solitude(&self.monitor, member, None);
        }
        let outputs = std::mem::take(&mut self.outputs);
        let failures = autopsy::failures(outputs, &self.ranks, &self.monitor, self.started, member).await;
        self.reports.report_output(true, member);
        failures
    }

    pub fn was_stopped(&self) -> bool {
        self.ranks.is_stopping()
    }

    pub fn interruption(&mut self, interruption: Interruption, member: &mut Member) {
        match interruption {
            Interruption::Stop(signal) => self.interrupt(signal, member),
            Interruption::Kill => self.ranks.kill(),
            Interruption::Pass { has_reached_all: true, .. } => member.user_signal = Some(now()),
            Interruption::Pass { signal, .. } => self.pass_on(signal, member),
        }
    }

    fn pass_on(&self, signal: Signal, member: &mut Member) {
        let first_rank = self.assignment.first_rank;
        let skipped: Vec<u32> = self.ranks.pass_on(signal).into_iter().map(|index| first_rank + index).collect();
        if skipped.len() < self.ranks.running() {
            member.user_signal = Some(now());
        }
        if !skipped.is_empty() && (first_rank == 0 || !member.agent.placement.started_together) {
            let ranks = hostlist::summarize_numbers(&skipped);
            member.agent.say(&format!("{signal} is kept from rank {ranks}, for want of a handler"));
        }
    }

    fn interrupt(&mut self, signal: Signal, member: &mut Member) {
        if member.is_interrupted {
            return;
        }
        member.report_interruption(signal as i32);
        self.stop_by_signal(signal, member);
        let options = &member.agent.options;
        let may_be_slurms = ![Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP].contains(&signal);
        if let Some(job) = scontrol::job_name(&member.agent.vars)
            && may_be_slurms
            && options.shutdown_timeout.is_none()
        {
            let usual = options.shutdown_timeout();
            let came = now();
            self.slurms_grace.spawn(async move {
                sleep_until(Some(came + QUICK_STOP)).await;
                tokio::task::spawn_blocking(move || scontrol::grace(&job, since(came), usual)).await.ok()?
            });
        }
    }

    /// `trouble_began` is how long ago, if the stop is for a failure.
    pub fn stop(&mut self, signal: i32, trouble_began: Option<Duration>, member: &Member) {
        match trouble_began.and_then(|ago| now().checked_sub(ago)) {
            Some(began) => self.stop_for_failure(began),
            None => self.stop_by_signal(signal.try_into().unwrap_or(Signal::SIGTERM), member),
        }
    }

    fn stop_by_signal(&mut self, signal: Signal, member: &Member) {
        if !self.ranks.is_stopping() {
            let may_be_slurms = signal == Signal::SIGTERM && scontrol::job_name(&member.agent.vars).is_some();
            let spread = if may_be_slurms { SLURMS_SIGNAL_SPREAD } else { SIGNAL_SPREAD };
            self.ranks.stop(signal, None);
            self.ranks.hold_signals(Some(now() + spread.min(member.agent.options.shutdown_timeout() / 4)));
        }
    }

    fn stop_for_failure(&mut self, began: Instant) {
        if !self.ranks.is_stopping() {
            self.monitor.poll();
            self.is_polling = true;
            self.ranks.stop(Signal::SIGTERM, Some(began));
            self.ranks.hold_signals(Some(now() + POLL_TIMEOUT));
        }
    }

    pub fn fence(&mut self) {
        self.ranks.stop(Signal::SIGTERM, None);
        self.ranks.kill_within(FENCE_GRACE);
    }

    pub fn kill_within(&mut self, grace: Duration) {
        self.ranks.kill_within(grace);
    }

    pub fn coordinator_lost(&mut self, member: &mut Member) {
        if member.speaks_without_coordinator() && !self.ranks.is_stopping() {
            member.tell(&Notice::NodeLost(member.membership.coordinator_name.clone()));
        }
        member.note_loss();
        self.ranks.stop(Signal::SIGTERM, None);
        if member.job_may_go_on() || self.is_stuck {
            self.ranks.kill_within(FENCE_GRACE);
        }
    }
}

fn next_sample(shortest_wait: Duration) -> Instant {
    now() + SAMPLE_INTERVAL.min(shortest_wait / 2)
}
