//! One attempt on one node: starts the ranks, watches them, and reports how they ended.

use std::fs::{self, File};
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use rsrun_proto::job::{Assignment, Notice, Order, Report};
use tokio::signal::unix::{SignalKind, signal};

use super::autopsy::{ERROR_FILE, Record};
use super::ranks::{Progress, Ranks};
use super::routes::{self, Writer};
use super::{Equipment, Member, last_words, sleep_until};
use crate::cli::Comm;
use crate::lookout::{Lookout, hooks};
use crate::output::pump;
use crate::process::signals::Interruption;
use crate::rank::environment::Environment;
use crate::rank::{self, command};

/// How often the ranks are asked where they are, unless the user wants word of shorter waits.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);

impl Member {
    /// Returns whether all ranks ended well by themselves.
    pub(super) async fn run_attempt(&mut self, assignment: &Assignment) -> Result<bool> {
        if self.interrupted {
            self.report(Report::Finished { failures: Vec::new() });
            return Ok(false);
        }
        let (store, started) = (self.membership.server.store(), Instant::now());
        let lookout = Lookout::new(self.equipment.node.slots.len(), store, assignment.store_port)?;
        self.lookout = Some(lookout.clone());
        let (all_ended, end_of_ranks) = io::pipe()?;
        let mut ranks = Ranks::new(self.agent.options.shutdown_timeout());
        let records = self.start_ranks(assignment, &mut ranks, &lookout, Arc::new(all_ended))?;
        let watches_shim = self.agent.options.comm != Comm::Vendor && assignment.first_rank == 0;
        self.watch(&mut ranks, &lookout, watches_shim).await?;
        drop(end_of_ranks);
        self.report(Report::Finished { failures: self.autopsy(records, &ranks, &lookout, started).await });
        Ok(!ranks.is_stopping() && ranks.casualties.is_empty())
    }

    fn start_ranks(
        &self,
        assignment: &Assignment,
        ranks: &mut Ranks,
        lookout: &Lookout,
        all_ended: Arc<io::PipeReader>,
    ) -> Result<Vec<Record>> {
        let (agent, Equipment { node, bundle, logs }) = (&self.agent, &self.equipment);
        let store_host = self.store_host(assignment);
        self.announce(assignment, &store_host);
        let environment = Environment {
            options: &agent.options,
            inherited: &agent.vars,
            run_id: &agent.place.run_id,
            assignment,
            store_host: &store_host,
            node,
            bundle,
        };
        let destinations = agent.audience.destinations();
        let mut records = Vec::new();
        for (index, slot) in (0..).zip(&node.slots) {
            let local_rank = assignment.first_local_rank() + index;
            let directory = logs.rank(assignment.attempt, local_rank);
            if let Some(directory) = &directory {
                fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
            }
            let (mut vars, error_file) = (agent.vars.clone(), directory.as_ref().map(|path| path.join(ERROR_FILE)));
            environment
                .settings(index, error_file.as_deref())
                .into_iter()
                .for_each(|setting| vars.set(setting.name, setting.value));
            let mut command = command::build(&agent.options, &agent.vars, local_rank);
            command.env_clear().envs(vars.iter());
            if let Some(head) = &agent.head {
                command.stdin(head.stdin.try_clone()?);
            }

            let rank = assignment.first_rank + index;
            let writer = Writer {
                rank,
                local_rank,
                host: &self.host,
                directory: directory.as_deref(),
                is_temporary: logs.is_temporary(),
            };
            let pumps = routes::plan(&agent.options, &writer, destinations)?.into_iter();
            let pumps = pumps.map(|route| pump::start(route, agent.audience.clone(), all_ended.clone()));
            let (streams, tails): (Vec<_>, _) =
                pumps.collect::<io::Result<_>>().context("cannot carry the ranks' output")?;
            let stderr = File::from(streams[streams.len() - 1].try_clone()?);
            command.env(hooks::VARIABLE, lookout.instructions(index, &stderr));
            command.stdout(streams[0].try_clone()?).stderr(stderr);

            let failure_to_start = describe_start_error(&command);
            let started = rank::spawn(command, slot.cpus.as_ref()).map_err(failure_to_start);
            ranks.add(started.as_ref().copied().map_err(|(code, _)| *code));
            lookout.started(index as usize, started.as_ref().ok().copied());
            let start_error = started.err().map(|(_, message)| message);
            records.push(Record { rank, directory, streams: tails, start_error });
            if !ranks.casualties.is_empty() {
                break;
            }
        }
        Ok(records)
    }

    fn store_host(&self, assignment: &Assignment) -> String {
        let named = self.membership.named_host.as_ref().filter(|_| assignment.store_is_at_coordinator);
        named.unwrap_or(&assignment.store_host).clone()
    }

    /// Returns when no process is left.
    async fn watch(&mut self, ranks: &mut Ranks, lookout: &Lookout, watches_shim: bool) -> Result<()> {
        let mut child_ended = signal(SignalKind::child())?;
        let patience = self.agent.options.patience();
        let shortest_wait = patience.first_notice.min(patience.hang_timeout.unwrap_or(Duration::MAX)) / 2;
        let interval = PATROL_INTERVAL.min(shortest_wait / 2);
        let (mut connected, mut reported, mut next_patrol) = (true, 0, Instant::now() + interval);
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
                    if let Some(cause) = watches_shim.then(|| lookout.patrol_shim()).flatten() {
                        self.say(&format!("NCCL calls go to NVIDIA's library, not to rsrun's: {cause}"));
                    }
                }
                _ = child_ended.recv() => {}
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Stop(signal) => {
                        self.report_interruption(signal as i32);
                        ranks.stop(signal, None);
                    }
                    Interruption::Kill => ranks.kill(),
                },
                order = self.membership.link.orders.recv(), if connected => match order {
                    Some(Order::Stop { signal, trouble_began }) => {
                        let began = trouble_began.and_then(|ago| Instant::now().checked_sub(ago));
                        ranks.stop(signal.try_into().unwrap_or(Signal::SIGTERM), began);
                    }
                    Some(order) => self.serve(order),
                    None => {
                        connected = false;
                        if self.speaks_without_coordinator() && !ranks.is_stopping() {
                            self.serve(Order::Tell(Notice::NodeLost(self.membership.coordinator_name.clone())));
                        }
                        ranks.stop(Signal::SIGTERM, None);
                    }
                },
                () = sleep_until(deadline) => {}
            }
        }
    }
}

/// Turns a failure to run `command` into the exit code that a shell would give, and a message.
fn describe_start_error(command: &Command) -> impl FnOnce(io::Error) -> (i32, String) + use<> {
    let program = command.get_program().display().to_string();
    move |error| {
        (if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }, format!("cannot run {program}: {error}"))
    }
}
