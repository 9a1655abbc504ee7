//! One attempt on one node: starts the ranks, watches them, and reports how they ended.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use rsrun_proto::job::{Assignment, FENCE_GRACE, Notice, Order, Report};
use rsrun_sys::clock;
use tokio::signal::unix::{SignalKind, signal};

use super::ranks::{Progress, Ranks};
use super::{Member, last_words, sleep_until};
use crate::cli::Comm;
use crate::hostlist;
use crate::lookout::Lookout;
use crate::output::say_in_background;
use crate::process::signals::Interruption;
use crate::recorder::Recorder;

/// How often the ranks are asked where they are, unless the user wants word of shorter waits.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);

impl Member {
    /// Returns whether all ranks ended well by themselves.
    pub(super) async fn run_attempt(&mut self, assignment: &Assignment) -> Result<bool> {
        let (store, started) = (self.membership.server.store(), Instant::now());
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
        let mut ranks = Ranks::new(self.agent.options.shutdown_timeout());
        let records = self.start_ranks(assignment, &mut ranks, &lookout, Arc::new(all_ended))?;
        self.watch(&mut ranks, &lookout, assignment.first_rank).await?;
        drop(end_of_ranks);
        // This also reads the hooks' last messages, which may be for the recorder.
        lookout.take_exit_notices();
        self.finish_recording().await;
        self.report(Report::Finished { failures: self.autopsy(records, &ranks, &lookout, started).await });
        Ok(!ranks.is_stopping() && ranks.casualties.is_empty())
    }

    /// Ranks can end before the coordinator has told the time.
    async fn finish_recording(&mut self) {
        while self.recorder.as_ref().is_some_and(Recorder::awaits_the_time)
            && let Some(order) = self.membership.link.orders.recv().await
        {
            self.serve(order);
        }
        if let Some(recorder) = self.recorder.take() {
            recorder.finish().await;
        }
    }

    pub(super) fn ask_the_time(&self) {
        if self.recorder.is_some() {
            self.report(Report::Clock(clock::now()));
        }
    }

    /// Returns when no process is left.
    async fn watch(&mut self, ranks: &mut Ranks, lookout: &Lookout, first_rank: u32) -> Result<()> {
        let mut child_ended = signal(SignalKind::child())?;
        let watches_shim = self.agent.options.comm != Comm::Vendor && first_rank == 0;
        let patience = self.agent.options.patience();
        let shortest_wait = patience.first_notice.min(patience.hang_timeout.unwrap_or(Duration::MAX)) / 2;
        let interval = PATROL_INTERVAL.min(shortest_wait / 2);
        let (mut connected, mut reported, mut next_patrol) = (true, 0, Instant::now() + interval);
        let audience = self.agent.audience.clone();
        let say = |message| say_in_background(audience.clone(), format!("rsrun: {message}"));
        self.ask_the_time();
        loop {
            // A notice comes before the exit that it announces.
            lookout.take_exit_notices().into_iter().for_each(|index| ranks.note_exit_notice(index));
            ranks.reap().into_iter().for_each(|(index, exit)| lookout.ended(index, exit));
            while let Some(casualty) = ranks.casualties.get(reported).filter(|_| !ranks.is_stopping()) {
                reported += 1;
                let blames_peer = lookout.raised(casualty.index).as_deref().is_some_and(last_words::blames_a_peer);
                self.report(Report::Failing { ago: casualty.began.elapsed(), blames_peer });
                // Otherwise the coordinator first looks for the peer.
                if !blames_peer {
                    ranks.stop(Signal::SIGTERM, Some(casualty.began));
                }
            }
            let deadline = match ranks.advance() {
                Progress::Waiting(deadline) => deadline,
                Progress::Over { unkillable } if unkillable.is_empty() => return Ok(()),
                Progress::Over { unkillable } => {
                    self.warn_of_unkillable(&unkillable);
                    return Ok(());
                }
            };
            tokio::select! {
                () = lookout.listen() => {}
                () = sleep_until(Some(next_patrol)) => {
                    next_patrol = Instant::now() + interval;
                    lookout.patrol(shortest_wait).into_iter().for_each(|longest| self.report(Report::Waiting(longest)));
                    self.ask_the_time();
                    if let Some(cause) = watches_shim.then(|| lookout.patrol_shim()).flatten() {
                        say(format!("NCCL calls go to NVIDIA's library, not to rsrun's: {cause}"));
                    }
                }
                _ = child_ended.recv() => {}
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Stop(signal) => {
                        self.report_interruption(signal as i32);
                        ranks.stop(signal, None);
                    }
                    Interruption::Kill => ranks.kill(),
                    Interruption::Pass { has_reached_all: true, .. } => {}
                    Interruption::Pass { signal, .. } => {
                        let deaf: Vec<u32> = ranks.pass_on(signal).into_iter().map(|index| first_rank + index).collect();
                        if !deaf.is_empty() && (first_rank == 0 || !self.agent.place.started_together) {
                            let deaf = hostlist::summarize_numbers(&deaf);
                            say(format!("{signal} is kept from rank {deaf}, for want of a handler"));
                        }
                    }
                },
                order = self.membership.link.orders.recv(), if connected => match order {
                    Some(Order::Stop { signal, trouble_began }) => {
                        let began = trouble_began.and_then(|ago| Instant::now().checked_sub(ago));
                        ranks.stop(signal.try_into().unwrap_or(Signal::SIGTERM), began);
                    }
                    Some(Order::Fence) => ranks.stop_within(FENCE_GRACE),
                    Some(order) => self.serve(order),
                    None => {
                        connected = false;
                        if self.speaks_without_coordinator() && !ranks.is_stopping() {
                            self.serve(Order::Tell(Notice::NodeLost(self.membership.coordinator_name.clone())));
                        }
                        self.note_loss();
                        match self.job_may_go_on() {
                            true => ranks.stop_within(FENCE_GRACE),
                            false => ranks.stop(Signal::SIGTERM, None),
                        }
                    }
                },
                () = sleep_until(deadline) => {}
            }
        }
    }
}
