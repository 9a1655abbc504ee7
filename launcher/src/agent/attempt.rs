//! One attempt on one node: starts the ranks, watches them, and reports how they ended.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use rsrun_proto::job::{Assignment, FENCE_GRACE, Killed, Notice, Order, Report};
use rsrun_server::running_time::{now, since, sleep_until};
use rsrun_sys::clock;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::ranks::{Progress, Ranks};
use super::{Member, autopsy};
use crate::cli::Comm;
use crate::lookout::Lookout;
use crate::output::pump;
use crate::process::signals::Interruption;
use crate::recorder::Recorder;
use crate::{hostlist, scontrol};

/// How often the ranks are asked where they are, unless the user wants word of shorter waits.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop for a failure waits to learn which ranks are handling an exception, and so may be its cause.
const POLL_PATIENCE: Duration = Duration::from_millis(200);
/// How long a signal is held back, because its sender may be about to reach the ranks by itself. Slurm's reaches
/// the nodes one after the other.
const SIGNAL_SPREAD: Duration = Duration::from_millis(50);
const SLURMS_SIGNAL_SPREAD: Duration = Duration::from_secs(1);
/// Slurm is asked for its grace only about ranks that take longer than this to stop.
const QUICK_STOP: Duration = Duration::from_millis(1500);

impl Member {
    /// Returns whether all ranks ended well by themselves.
    pub(super) async fn run_attempt(&mut self, assignment: &Assignment) -> Result<bool> {
        let (store, started) = (self.membership.server.store(), now());
        let count = self.equipment.node.slots.len();
        self.recorder =
            Recorder::start(&self.agent.options, (&self.host, count), assignment, self.agent.audience.clone());
        let inbox = self.recorder.as_ref().map(|recorder| recorder.inbox.clone());
        let lookout = Lookout::new(count, store, assignment.store_port, inbox)?;
        self.lookout = Some(lookout.clone());
        self.announce(assignment);
        if self.interrupted || !self.preload(assignment).await {
            self.report(Report::Finished { failures: Vec::new() });
            return Ok(false);
        }
        let (all_ended, end_of_ranks) = io::pipe()?;
        let progress = Arc::new(pump::Progress { is_ending: false.into(), all_ended });
        let options = &self.agent.options;
        let mut ranks = Ranks::new(assignment.first_rank, options.shutdown_timeout(), options.handled_signals());
        let records = self.start_ranks(assignment, &mut ranks, &lookout, &progress)?;
        self.watch(&mut ranks, &lookout, &progress, assignment.first_rank).await?;
        drop(end_of_ranks);
        self.report_kills(std::mem::take(&mut ranks.killed));
        // The hooks' last messages may be for the recorder.
        lookout.catch_up();
        self.finish_recording().await;
        let failures = self.autopsy(records, &ranks, &lookout, started).await;
        let went_well = !ranks.is_stopping() && failures.is_empty();
        self.report(Report::Finished { failures });
        Ok(went_well)
    }

    fn report_kills(&mut self, mut killed: Killed) {
        if !killed.working.is_empty() || !killed.idle.is_empty() {
            killed.hosts.push(self.host.clone());
        } else if killed.ranks.iter().next().is_none() {
            return;
        }
        match self.last_contact {
            None => self.report(Report::Killed(killed)),
            Some(_) => self.serve(Order::Tell(Notice::Killed(killed))),
        }
    }

    fn stop_by_signal(&self, ranks: &mut Ranks, signal: Signal) {
        if !ranks.is_stopping() {
            let may_be_slurms = signal == Signal::SIGTERM && scontrol::job_id(&self.agent.vars).is_some();
            let spread = if may_be_slurms { SLURMS_SIGNAL_SPREAD } else { SIGNAL_SPREAD };
            ranks.stop(signal, None);
            ranks.hold_signals(Some(now() + spread.min(self.agent.options.shutdown_timeout() / 4)));
        }
    }

    /// `slurms_grace` gets the answer, if there is reason to ask.
    fn interrupt(&mut self, ranks: &mut Ranks, signal: Signal, slurms_grace: &mut JoinSet<Option<Duration>>) {
        if self.interrupted {
            return;
        }
        self.report_interruption(signal as i32);
        self.stop_by_signal(ranks, signal);
        let (usual, came) = (self.agent.options.shutdown_timeout(), now());
        let may_be_slurms = ![Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP].contains(&signal);
        if let Some(job) = scontrol::job_id(&self.agent.vars)
            && may_be_slurms
            && self.agent.options.shutdown_timeout.is_none()
        {
            slurms_grace.spawn(async move {
                sleep_until(Some(came + QUICK_STOP)).await;
                tokio::task::spawn_blocking(move || scontrol::grace(&job, since(came), usual)).await.ok()?
            });
        }
    }

    /// Ranks can end before the coordinator has told the time.
    async fn finish_recording(&mut self) {
        while self.recorder.as_ref().is_some_and(Recorder::awaits_the_time)
            && let Some(order) = self.membership.link.orders.recv().await
        {
            self.serve(order);
        }
        if let Some(recorder) = self.recorder.take()
            && !recorder.finish().await
        {
            self.say(&format!("the trace of {} is incomplete, because its files cannot be written in time", self.host));
        }
    }

    pub(super) fn ask_the_time(&self) {
        if self.recorder.is_some() {
            self.report(Report::Clock(clock::now()));
        }
    }

    /// Returns when no process is left.
    async fn watch(
        &mut self,
        ranks: &mut Ranks,
        lookout: &Lookout,
        progress: &pump::Progress,
        first_rank: u32,
    ) -> Result<()> {
        let mut child_ended = signal(SignalKind::child())?;
        let watches_shim = self.agent.options.comm != Comm::Vendor && first_rank == 0;
        let patience = self.agent.options.patience();
        let shortest_wait = patience.first_notice.min(patience.hang_timeout.unwrap_or(Duration::MAX)) / 2;
        let interval = PATROL_INTERVAL.min(shortest_wait / 2);
        let (mut connected, mut reported, mut next_patrol) = (true, 0, now() + interval);
        let mut slurms_grace = JoinSet::new();
        let (mut is_stuck, mut is_polling) = (false, false);
        self.ask_the_time();
        loop {
            // A notice comes before the exit that it announces.
            ranks.note_leaving(lookout.leaving());
            ranks.reap().into_iter().for_each(|(index, exit)| lookout.ended(index, exit));
            if let Some(signal) = ranks.outside_signal() {
                self.interrupt(ranks, signal, &mut slurms_grace);
            }
            if lookout.take_has_raised() {
                self.report(Report::Raised);
            }
            if !is_stuck && let Some((failure, came)) = lookout.first_library_failure() {
                is_stuck = true;
                self.report(Report::Failing { ago: since(came), kind: failure.kind() });
                self.report(Report::Stuck);
            }
            while let Some(casualty) = ranks.casualties.get(reported).filter(|_| !ranks.is_stopping()) {
                reported += 1;
                let (began, kind) = (casualty.began, autopsy::first_impression(lookout, casualty.index));
                self.report(Report::Failing { ago: since(began), kind });
                // Otherwise the coordinator first looks for the peer.
                if !kind.blames_peer() {
                    is_polling |= stop_for_failure(ranks, lookout, began);
                }
            }
            if is_polling && !lookout.awaits_answers() {
                is_polling = false;
                ranks.note_leaving(lookout.leaving());
                ranks.hold_signals(None);
            }
            let deadline = match ranks.advance() {
                Progress::Waiting(deadline) => deadline,
                Progress::Over { unkillable } if unkillable.is_empty() => return Ok(()),
                Progress::Over { unkillable } => {
                    self.warn_of_unkillable(&unkillable);
                    return Ok(());
                }
            };
            progress.is_ending.store(ranks.are_ending(), Ordering::Relaxed);
            if let Some(processes) = ranks.take_awaited() {
                self.report(Report::Awaiting(processes, self.agent.options.shutdown_timeout()));
            }
            tokio::select! {
                () = lookout.listen() => {}
                Some(Ok(Some(grace))) = slurms_grace.join_next() => ranks.change_grace(grace),
                () = sleep_until(Some(next_patrol)) => {
                    next_patrol = now() + interval;
                    lookout.patrol(shortest_wait).into_iter().for_each(|longest| self.report(Report::Waiting(longest)));
                    self.ask_the_time();
                    if let Some(cause) = watches_shim.then(|| lookout.patrol_shim()).flatten() {
                        self.say(&format!("NCCL calls go to NVIDIA's library, not to rsrun's: {cause}"));
                    }
                }
                _ = child_ended.recv() => {}
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Stop(signal) => self.interrupt(ranks, signal, &mut slurms_grace),
                    Interruption::Kill => ranks.kill(),
                    Interruption::Pass { has_reached_all: true, .. } => self.user_signal = Some(now()),
                    Interruption::Pass { signal, .. } => {
                        let deaf: Vec<u32> = ranks.pass_on(signal).into_iter().map(|index| first_rank + index).collect();
                        if deaf.len() < ranks.running() {
                            self.user_signal = Some(now());
                        }
                        if !deaf.is_empty() && (first_rank == 0 || !self.agent.place.started_together) {
                            let deaf = hostlist::summarize_numbers(&deaf);
                            self.say(&format!("{signal} is kept from rank {deaf}, for want of a handler"));
                        }
                    }
                },
                order = self.membership.link.orders.recv(), if connected => match order {
                    Some(Order::Stop { signal, trouble_began }) => {
                        match trouble_began.and_then(|ago| now().checked_sub(ago)) {
                            Some(began) => is_polling |= stop_for_failure(ranks, lookout, began),
                            None => self.stop_by_signal(ranks, signal.try_into().unwrap_or(Signal::SIGTERM)),
                        }
                    }
                    Some(Order::Fence) => {
                        ranks.stop(Signal::SIGTERM, None);
                        ranks.kill_within(FENCE_GRACE);
                    }
                    Some(Order::KillWithin(grace)) => ranks.kill_within(grace),
                    Some(order) => self.serve(order),
                    None => {
                        connected = false;
                        if self.speaks_without_coordinator() && !ranks.is_stopping() {
                            self.serve(Order::Tell(Notice::NodeLost(self.membership.coordinator_name.clone())));
                        }
                        self.note_loss();
                        ranks.stop(Signal::SIGTERM, None);
                        if self.job_may_go_on() || is_stuck {
                            ranks.kill_within(FENCE_GRACE);
                        }
                    }
                },
                () = sleep_until(deadline) => {}
            }
        }
    }
}

/// Returns whether the signals now wait for the hooks' answers.
fn stop_for_failure(ranks: &mut Ranks, lookout: &Lookout, began: Instant) -> bool {
    if ranks.is_stopping() {
        return false;
    }
    lookout.poll();
    ranks.stop(Signal::SIGTERM, Some(began));
    ranks.hold_signals(Some(now() + POLL_PATIENCE));
    true
}
