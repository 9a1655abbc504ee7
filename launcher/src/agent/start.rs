//! Starts one attempt's ranks, as new processes or as forks of one that has done their imports.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use nix::sys::signal::{Signal, killpg};
use rsrun_proto::job::{Assignment, Order};

use super::autopsy::{ERROR_FILE, Record};
use super::ranks::Ranks;
use super::routes::{self, Writer};
use super::{Member, calling};
use crate::lookout::{Lookout, hooks};
use crate::output::pump;
use crate::process::signals::Interruption;
use crate::rank::environment::Environment;
use crate::rank::preload::Preloader;
use crate::rank::{self, command, script};
use crate::verdict;

impl Member {
    /// Returns whether the ranks are still wanted. From the first failure on, they start normally.
    pub(super) async fn preload(&mut self, assignment: &Assignment) -> bool {
        let modules = std::mem::take(&mut self.agent.options.preload);
        if !modules.is_empty() && self.check_script(&self.command(assignment, 0).0).is_ok() {
            let started = Preloader::start(&self.command(assignment, 0).0, &modules, &self.equipment.bundle);
            self.preloader = started.map_err(|error| self.give_up_preloading(&error)).ok();
        }
        while let Some(preloader) = &mut self.preloader {
            tokio::select! {
                outcome = preloader.ready() => {
                    match outcome {
                        Ok(printed) if printed.is_empty() => {}
                        Ok(printed) => self.agent.audience.say(&printed),
                        Err(error) => self.give_up_preloading(&error),
                    }
                    break;
                }
                interruption = self.interruptions.next() => if let Interruption::Stop(signal) = interruption {
                    self.report_interruption(signal as i32);
                    return false;
                },
                order = self.membership.link.orders.recv() => match order {
                    None | Some(Order::Stop { .. } | Order::Fence) => return false,
                    Some(order) => self.serve(order),
                },
            }
        }
        true
    }

    fn check_script(&self, command: &Command) -> Result<(), (i32, String)> {
        script::check(command, &self.agent.options, &self.agent.vars)
    }

    fn give_up_preloading(&mut self, reason: &Error) {
        self.preloader.take().into_iter().for_each(|preloader| _ = killpg(preloader.pid, Signal::SIGKILL));
        if self.speaks() {
            self.say(&format!("--preload cannot be used, so the ranks start normally: {reason:#}"));
        }
    }

    pub(super) fn announce(&self, assignment: &Assignment) {
        if !self.agent.place.started_together || assignment.first_rank == 0 {
            self.agent.place.remark.iter().for_each(|remark| self.say(remark));
            let store = calling::host_and_port(self.store_host(assignment), assignment.store_port);
            self.agent.audience.say(&verdict::start_line(assignment, self.agent.place.origin.as_deref(), &store));
        }
    }

    pub(super) fn start_ranks(
        &mut self,
        assignment: &Assignment,
        ranks: &mut Ranks,
        lookout: &Lookout,
        progress: &Arc<pump::Progress>,
    ) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        let count = self.equipment.node.slots.len() as u32;
        for index in 0..count {
            let (agent, (mut command, directory)) = (&self.agent, self.command(assignment, index));
            if let Some(directory) = &directory {
                fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
            }
            let rank = assignment.first_rank + index;
            let writer = Writer {
                rank,
                local_rank: assignment.first_local_rank() + index,
                host: &self.host,
                directory: directory.as_deref(),
                is_temporary: self.equipment.logs.is_temporary(),
            };
            let pumps = routes::plan(&agent.options, &writer, agent.audience.destinations())?.into_iter();
            let pumps = pumps.map(|route| pump::start(route, agent.audience.clone(), progress.clone()));
            let (streams, tails): (Vec<_>, _) =
                pumps.collect::<io::Result<_>>().context("cannot carry the ranks' output")?;
            let stdin = agent
                .head
                .as_ref()
                .map_or(io::stdin().as_fd().try_clone_to_owned(), |head| head.stdin.as_fd().try_clone_to_owned())?;
            let (stdout, stderr) = (streams[0].try_clone()?, File::from(streams[streams.len() - 1].try_clone()?));
            command.env(hooks::VARIABLE, lookout.instructions(index, &stderr));

            let cpus = self.equipment.node.slots[index as usize].cpus.clone();
            let checked = self.check_script(&command);
            let fork = |preloader: &mut Preloader| {
                preloader.fork(
                    &command,
                    [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()],
                    cpus.as_ref(),
                    index + 1 == count,
                )
            };
            let forked = self
                .preloader
                .as_mut()
                .filter(|_| checked.is_ok())
                .map(fork)
                .and_then(|outcome| outcome.map_err(|error| self.give_up_preloading(&error)).ok());
            let failure_to_start = describe_start_error(&command);
            command.stdin(stdin).stdout(stdout).stderr(stderr);
            let spawn = || rank::spawn(command, cpus.as_ref()).map_err(failure_to_start);
            let started = checked.and_then(|()| forked.map_or_else(spawn, Ok));
            ranks.add(started.as_ref().copied().map_err(|(code, _)| *code));
            lookout.started(index as usize, started.as_ref().ok().copied());
            let start_error = started.err().map(|(_, message)| message);
            records.push(Record { rank, directory, streams: tails, start_error });
            if !ranks.casualties.is_empty() {
                break;
            }
        }
        ranks.spare(self.preloader.as_ref().map(|preloader| preloader.pid));
        Ok(records)
    }

    /// Also returns the rank's log directory.
    fn command(&self, assignment: &Assignment, index: u32) -> (Command, Option<PathBuf>) {
        let (agent, local_rank) = (&self.agent, assignment.first_local_rank() + index);
        let environment = Environment {
            options: &agent.options,
            inherited: &agent.vars,
            run_id: &agent.place.run_id,
            assignment,
            store_host: self.store_host(assignment),
            node: &self.equipment.node,
            bundle: &self.equipment.bundle,
        };
        let directory = self.equipment.logs.rank(assignment.attempt, local_rank);
        let settings = environment.settings(index, directory.as_ref().map(|path| path.join(ERROR_FILE)).as_deref());
        let mut command = command::build(&agent.options, &agent.vars, local_rank);
        command
            .env_clear()
            .envs(agent.vars.iter())
            .envs(settings.into_iter().map(|setting| (setting.name, setting.value)));
        command.env_remove(hooks::VARIABLE);
        (command, directory)
    }

    fn store_host<'a>(&'a self, assignment: &'a Assignment) -> &'a str {
        let is_named = assignment.store_is_at_coordinator && self.membership.is_at_endpoint;
        self.membership.named_host.as_ref().filter(|_| is_named).unwrap_or(&assignment.store_host)
    }
}

/// Turns a failure to run `command` into the exit code that a shell would give, and a message.
fn describe_start_error(command: &Command) -> impl FnOnce(io::Error) -> (i32, String) + use<> {
    let program = command.get_program().display().to_string();
    move |error| {
        (if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }, format!("cannot run {program}: {error}"))
    }
}
