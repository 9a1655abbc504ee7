//! Starts one attempt's ranks, as new processes or as forks of one that has done their imports.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rsrun_proto::job::Assignment;

use super::autopsy::{ERROR_FILE, RankOutput};
use super::join::host_and_port;
use super::member::Member;
use super::ranks::Ranks;
use crate::monitor::{Monitor, hooks};
use crate::mpi::{self, MpiService};
use crate::os::hostlist;
use crate::output::pump;
use crate::output::recent::RecentOutput;
use crate::rank::environment::Environment;
use crate::rank::preload::Preloader;
use crate::rank::routes::{self, RankLabel};
use crate::rank::{RankSpec, StartError, command, container, script};
use crate::report::verdict;
use crate::schedulers;

/// Keeps the preloader from one attempt to the next. From its first failure on, ranks start normally.
#[derive(Default)]
pub struct RankStarter {
    preloader: Option<Preloader>,
    has_tried_preloading: bool,
    /// Of the latest attempt.
    mpi: Option<MpiService>,
}

impl RankStarter {
    /// Starts the preloader for the first attempt. Returns whether there is one, whose imports must then be awaited.
    pub fn preload(&mut self, member: &Member, assignment: &Assignment) -> bool {
        let Member { agent, setup, .. } = member;
        if !agent.options.preload.is_empty() && !std::mem::replace(&mut self.has_tried_preloading, true) {
            let argv = command::argv(&agent.options, &agent.vars, assignment.first_local_rank());
            if script::check(&argv, &agent.options, &agent.vars).is_ok() {
                let directory = setup.logs.rank(assignment.attempt, assignment.first_local_rank());
                let env = variables(member, assignment, 0, directory.as_deref());
                match Preloader::start(&argv, env, &agent.options.preload, &setup.bundle) {
                    Ok(preloader) => self.preloader = Some(preloader),
                    Err(error) => self.give_up_preloading(&error, member),
                }
            }
        }
        self.preloader.is_some()
    }

    /// Waits for the imports, and returns what they have printed.
    pub async fn imports(&mut self) -> Result<String> {
        match &mut self.preloader {
            Some(preloader) => preloader.ready().await,
            None => Ok(String::new()),
        }
    }

    pub fn take_imports(&mut self, outcome: Result<String>, member: &Member) {
        match outcome {
            Ok(printed) if printed.is_empty() => {}
            Ok(printed) => member.agent.sink.say(&printed),
            Err(error) => self.give_up_preloading(&error, member),
        }
    }

    fn give_up_preloading(&mut self, reason: &Error, member: &Member) {
        if let Some(preloader) = self.preloader.take() {
            let _ = killpg(preloader.pid, Signal::SIGKILL);
        }
        if member.speaks() {
            member.agent.say(&format!("--preload cannot be used, so the ranks start normally: {reason:#}"));
        }
    }

    /// Stops at the first rank that cannot be started.
    pub fn start_ranks(
        &mut self,
        member: &Member,
        assignment: &Assignment,
        ranks: &mut Ranks,
        monitor: &Monitor,
        progress: &Arc<pump::AttemptProgress>,
    ) -> Result<Vec<RankOutput>> {
        let mut outputs = Vec::new();
        let count = member.setup.node.slots.len() as u32;
        self.mpi = mpi_share(member, assignment)
            .map(|share| MpiService::new(share, member.agent.vars.clone(), monitor.mpi_state()));
        for index in 0..count {
            let (spec, mut output) = prepare(member, assignment, index, monitor, self.mpi.as_mut(), progress)?;
            let started = self.start(spec, index + 1 == count, member);
            ranks.add(started.as_ref().copied().map_err(|error| error.code));
            monitor.started(index as usize, started.as_ref().ok().copied());
            output.start_error = started.err().map(|error| error.message);
            outputs.push(output);
            if !ranks.failed_ranks.is_empty() {
                break;
            }
        }
        ranks.spare(self.preloader.as_ref().map(|preloader| preloader.pid));
        Ok(outputs)
    }

    fn start(&mut self, spec: RankSpec, is_last: bool, member: &Member) -> Result<Pid, StartError> {
        script::check(&spec.argv, &member.agent.options, &member.agent.vars)?;
        if let Some(preloader) = &mut self.preloader {
            match preloader.fork(&spec, is_last) {
                Ok(pid) => return Ok(pid),
                Err(error) => self.give_up_preloading(&error, member),
            }
        }
        spec.spawn()
    }
}

pub fn announce(member: &Member, assignment: &Assignment) {
    let agent = &member.agent;
    if !agent.placement.started_together || assignment.first_rank == 0 {
        if let Some(remark) = &agent.placement.remark {
            agent.say(remark);
        }
        let store = host_and_port(member.membership.store_host(assignment), assignment.store_port);
        agent.sink.say(&verdict::start_line(assignment, agent.placement.origin.as_deref(), &store));
    }
}

/// `None` if there is only one rank, or if the launcher of the agents has made an MPI world of just these ranks.
fn mpi_share(member: &Member, assignment: &Assignment) -> Option<mpi::Share> {
    let Member { agent, host, setup, membership, .. } = member;
    let world_size = assignment.world_size();
    let is_its_task =
        agent.placement.agents.max == world_size && agent.placement.position == Some(assignment.first_rank);
    let keeps_outer_world = is_its_task && agent.head.is_none() && schedulers::offers_mpi_world(&agent.vars);
    (world_size > 1 && !(keeps_outer_world && assignment.attempt == 0)).then(|| mpi::Share {
        name: format!("rsrun-{:016x}", assignment.token),
        world_size,
        ranks: assignment.first_rank..assignment.first_rank + setup.node.slots.len() as u32,
        host: hostlist::short_name(host).into(),
        store: (membership.store_host(assignment).into(), assignment.store_port),
    })
}

/// Makes the log directory of this agent's rank `index`, and starts the pumps for its output.
fn prepare(
    member: &Member,
    assignment: &Assignment,
    index: u32,
    monitor: &Monitor,
    mpi: Option<&mut MpiService>,
    progress: &Arc<pump::AttemptProgress>,
) -> Result<(RankSpec, RankOutput)> {
    let Member { agent, host, setup, .. } = member;
    let rank = assignment.first_rank + index;
    let local_rank = assignment.first_local_rank() + index;
    let directory = setup.logs.rank(assignment.attempt, local_rank);
    if let Some(directory) = &directory {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    }
    setup.logs.index(assignment.attempt, local_rank, rank);
    let label =
        RankLabel { rank, local_rank, host, directory: directory.as_deref(), is_temporary: setup.logs.is_temporary() };
    let routes = routes::plan(&agent.options, &label, agent.sink.destinations())?;
    let recent = RecentOutput::default();
    let pumps =
        routes.into_iter().map(|route| pump::start(route, recent.clone(), agent.sink.clone(), progress.clone()));
    let (streams, tails): (Vec<_>, _) = pumps.collect::<io::Result<_>>().context("cannot carry the ranks' output")?;
    let stdin = match &agent.head {
        Some(head) => head.stdin.as_fd().try_clone_to_owned()?,
        None => io::stdin().as_fd().try_clone_to_owned()?,
    };
    let stdout = streams[0].try_clone()?;
    let stderr = File::from(streams[streams.len() - 1].try_clone()?);

    let mut env = variables(member, assignment, index, directory.as_deref());
    env.insert(hooks::VARIABLE.into(), monitor.instructions(index, &stderr).into());
    if let Some(mpi) = mpi {
        env.retain(|name, _| !mpi::is_foreign_variable(name));
        env.extend(mpi.listen_for(index as usize).context("cannot listen for MPI_Init")?);
    }
    let mut spec = RankSpec {
        argv: command::argv(&agent.options, &agent.vars, local_rank),
        env,
        cpus: setup.node.slots[index as usize].cpus.clone(),
        stdio: [stdin, stdout, stderr.into()],
    };
    let _container_script = container::reach_into(&mut spec, &agent.vars, &setup.bundle, directory.as_deref())?;
    Ok((spec, RankOutput { _container_script, rank, directory, streams: tails, recent, start_error: None }))
}

/// All but the one by which the start-up hook finds its agent.
fn variables(
    member: &Member,
    assignment: &Assignment,
    index: u32,
    log_directory: Option<&Path>,
) -> BTreeMap<OsString, OsString> {
    let Member { agent, setup, membership, .. } = member;
    let environment = Environment {
        options: &agent.options,
        inherited: &agent.vars,
        run_id: &agent.placement.run_id,
        assignment,
        store_host: membership.store_host(assignment),
        node: &setup.node,
        bundle: &setup.bundle,
    };
    let error_file = log_directory.map(|directory| directory.join(ERROR_FILE));
    let settings = environment.settings(index, error_file.as_deref());
    let inherited = agent.vars.iter().map(|(name, value)| (name.clone(), value.clone()));
    let all = inherited.chain(settings.into_iter().map(|setting| (setting.name.into(), setting.value)));
    all.filter(|(name, _)| name != hooks::VARIABLE).collect()
}
