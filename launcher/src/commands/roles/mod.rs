//! Runs a job file's roles. Each gets an rsrun of its own, and so its own ranks, store, restarts and record.

pub mod handover;
pub mod plan;

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rsrun_proto::job::Cause;
use rsrun_server::running_time::{now, since};
use rsrun_sys::random;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::config::Options;
use crate::os::signals::{Interruption, Interruptions};
use crate::os::vars::Vars;
use crate::output::pump::{self, AttemptProgress, Destination};
use crate::output::{OutputSink, RankStream, StandardStream};
use crate::placement::node_choice::{self, NodeChoice};
use crate::report::verdict::{self, Ending};
use crate::schedulers::slurm;
use handover::RoleFiles;
use plan::PlannedRole;

const CALL_INTERVAL: Duration = Duration::from_millis(200);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum RoleState {
    Waiting,
    Running(Pid),
    Ended,
}

enum RoleEvent {
    /// The ports that it waits for have answered.
    Ready,
    Exited(ExitStatus),
}

struct Roles {
    planned: Vec<PlannedRole>,
    files: Vec<RoleFiles>,
    states: Vec<RoleState>,
    events: JoinSet<(usize, RoleEvent)>,
    sink: Arc<dyn OutputSink>,
    progress: Arc<AttemptProgress>,
    pumps: Vec<tokio::sync::oneshot::Receiver<pump::StreamTail>>,
    /// Once it is known, the roles are being stopped.
    ending: Option<Ending>,
}

pub async fn run(
    options: &Options,
    vars: &Vars,
    sink: Arc<dyn OutputSink>,
    mut interruptions: Interruptions,
) -> Result<Ending> {
    let (choice, nodes) = match plan::demand(options, vars)? {
        Some((offered, count)) => {
            // Each role waits for its own GPUs.
            let mut whole_nodes = options.clone();
            whole_nodes.gpus_per_rank = None;
            whole_nodes.nproc_per_node = None;
            whole_nodes.max_restarts = 0;
            let choice = node_choice::choose(&offered, count, &whole_nodes, vars, &*sink).await?;
            let nodes = if choice.nodes.is_empty() { offered.into_hosts() } else { choice.nodes.clone() };
            (choice, nodes)
        }
        None => (NodeChoice::default(), Vec::new()),
    };
    let directory = tempfile::Builder::new().prefix("rsrun-roles-").tempdir_in(vars.temporary_directory())?;
    let job = slurm::job_id(vars).map_or(random::id()?[..8].to_string(), String::from);
    let planned = plan::roles(options, &nodes, &job, directory.path(), vars)?;
    let (all_ended, end_of_roles) = io::pipe()?;
    let mut roles = Roles {
        files: planned.iter().map(|role| RoleFiles::new(directory.path(), &role.spec.name)).collect(),
        states: vec![RoleState::Waiting; planned.len()],
        planned,
        events: JoinSet::new(),
        sink,
        progress: Arc::new(AttemptProgress { is_ending: false.into(), all_ended }),
        pumps: Vec::new(),
        ending: None,
    };
    roles.await_ports(options.wait_limits().first_notice);
    while roles.states.iter().any(|state| *state != RoleState::Ended) {
        tokio::select! {
            Some(Ok((index, event))) = roles.events.join_next() => roles.handle(index, event),
            interruption = interruptions.next() => roles.pass_on(interruption)?,
        }
    }
    drop((end_of_roles, choice));
    for pump in roles.pumps {
        let _ = pump.await;
    }
    let user_signal_ago = roles.files.iter().filter_map(|files| files.ending()?.user_signal_ago).min();
    Ok(Ending { user_signal_ago, ..roles.ending.unwrap_or_default() })
}

impl Roles {
    fn await_ports(&mut self, first_notice: Duration) {
        for (index, role) in self.planned.iter().enumerate() {
            let target = |(name, port): &(String, u16)| {
                let other = self.planned.iter().find(|other| other.spec.name == *name).expect("the file was checked");
                (name.clone(), other.address.clone(), *port)
            };
            let targets: Vec<_> = role.spec.awaited.iter().map(target).collect();
            let name = role.spec.name.clone();
            let sink = self.sink.clone();
            self.events.spawn(async move {
                for (other, address, port) in targets {
                    let began = now();
                    let mut notice = Some(first_notice);
                    while !matches!(timeout(CALL_TIMEOUT, TcpStream::connect((&*address, port))).await, Ok(Ok(_))) {
                        if let Some(waited) = notice.take_if(|limit| since(began) >= *limit).map(verdict::duration) {
                            sink.say(&format!(
                                "rsrun: after {waited}, role {name} waits for {other} to answer at {address}:{port}"
                            ));
                        }
                        sleep(CALL_INTERVAL).await;
                    }
                }
                (index, RoleEvent::Ready)
            });
        }
    }

    fn handle(&mut self, index: usize, event: RoleEvent) {
        match event {
            RoleEvent::Ready if self.states[index] != RoleState::Waiting => {}
            RoleEvent::Ready => match self.start(index) {
                Ok(pid) => self.states[index] = RoleState::Running(pid),
                Err(error) => {
                    self.end(error.context(format!("cannot start role {}", self.planned[index].spec.name)).into())
                }
            },
            RoleEvent::Exited(status) => {
                self.states[index] = RoleState::Ended;
                self.after_exit(index, status);
            }
        }
    }

    fn start(&mut self, index: usize) -> Result<Pid> {
        self.files[index].write_arguments(&self.planned[index].arguments)?;
        let destinations = self.sink.destinations();
        let mut streams = Vec::new();
        for &stream in &StandardStream::BOTH[usize::from(destinations.merged)..] {
            let route = Destination {
                source: RankStream { rank: index as u32, stream },
                shown: true,
                on_terminal: destinations.terminals[stream as usize].is_some(),
                prefix: String::new(),
                log: None,
                log_is_requested: false,
                filter: None,
            };
            let (descriptor, pump) = pump::start(route, Default::default(), self.sink.clone(), self.progress.clone())?;
            streams.push(descriptor);
            self.pumps.push(pump);
        }
        let reads_stdin = self.planned.iter().position(|role| !role.spec.is_service) == Some(index);
        let mut child = Command::new("/proc/self/exe")
            .arg0("rsrun")
            .args([handover::ARGUMENT.as_ref(), self.files[index].0.as_os_str()])
            .stdin(if reads_stdin { Stdio::inherit() } else { Stdio::null() })
            .stdout(streams[0].try_clone()?)
            .stderr(streams[streams.len() - 1].try_clone()?)
            .spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        self.events
            .spawn_blocking(move || (index, RoleEvent::Exited(child.wait().unwrap_or(ExitStatus::from_raw(1 << 8)))));
        Ok(pid)
    }

    fn after_exit(&mut self, index: usize, status: ExitStatus) {
        let name = self.planned[index].spec.name.clone();
        let roles = || self.planned.iter().zip(&self.states);
        let waits_for_it = |role: &PlannedRole| role.spec.awaited.iter().any(|(other, _)| *other == name);
        let stranded = roles().find(|(role, state)| **state == RoleState::Waiting && waits_for_it(role));
        let has_work_left = roles().any(|(role, state)| !role.spec.is_service && *state != RoleState::Ended);
        if !status.success() {
            let ending = self.files[index].ending().filter(|ending| ending.code != 0);
            self.end(ending.unwrap_or_else(|| anyhow!("the rsrun of role {name} has ended with {status}").into()));
        } else if let Some((role, _)) = stranded {
            self.end(
                anyhow!("role {name} has finished before its port answered, so {} cannot start", role.spec.name).into(),
            );
        } else if !has_work_left && !self.planned[index].spec.is_service && self.ending.is_none() {
            self.files.iter().for_each(RoleFiles::dismiss);
            self.end(Ending::default());
        }
    }

    fn pass_on(&mut self, interruption: Interruption) -> Result<()> {
        match interruption {
            Interruption::Stop(signal) => {
                let host = hostname::get()?.to_string_lossy().into();
                self.stop(signal, Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
            }
            Interruption::Kill => self.signal(Signal::SIGINT),
            Interruption::Pass { has_reached_all: true, .. } => {}
            Interruption::Pass { signal, .. } => self.signal(signal),
        }
        Ok(())
    }

    fn end(&mut self, ending: Ending) {
        self.stop(Signal::SIGTERM, ending);
    }

    /// The first reason stands.
    fn stop(&mut self, signal: Signal, ending: Ending) {
        if self.ending.is_some() {
            return;
        }
        self.ending = Some(ending);
        self.signal(signal);
        for state in self.states.iter_mut().filter(|state| **state == RoleState::Waiting) {
            *state = RoleState::Ended;
        }
    }

    fn signal(&self, signal: Signal) {
        for state in &self.states {
            if let RoleState::Running(pid) = state {
                let _ = kill(*pid, signal);
            }
        }
    }
}
