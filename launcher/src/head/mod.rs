//! A head starts an agent on each node, shows their output, and passes on stdin and signals. It talks to them over
//! their standard streams.
//!
//! That needs no port and no route from the head to the nodes. It also lets the head merge all ranks' output
//! itself: `srun` would cut long lines and hold back prompts.

mod agents;
mod bootstrap;
pub mod call_back;
mod connection;
mod reader;
mod ssh;
mod stdin;

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, mpsc as blocking};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::{Signal, kill};
use rsrun_proto::job::{Cause, Coordination, Event as JobEvent};
use rsrun_server::running_time::{now, sleep_until};
use rsrun_sys::random;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::MissedTickBehavior;

use crate::agent::uplink::protocol::{FromHead, HEARTBEAT, HeadHello, JobSpec, ToHead, link_limit};
use crate::config::Options;
use crate::config::values::Signals;
use crate::history::History;
use crate::os::gpus;
use crate::os::python::interpreter_beside_binary;
use crate::os::signals::{Interruption, Interruptions};
use crate::os::vars::Vars;
use crate::os::vars::on_path;
use crate::os::{hostlist, tree};
use crate::output::OutputSink;
use crate::output::screen::Screen;
use crate::report::verdict::{self, Ending};
use crate::schedulers::slurm::srun;
use crate::schedulers::{NodeSet, Spawner};
use agents::{AgentState, AgentTable};
use connection::AgentConnection;
use reader::{AgentReader, ReaderEvent};

/// Once the outcome is known, how many beats each agent gets at least, and one that owes no output at most.
const CLOSING_BEATS: u32 = 3;
const RECEIPT_DELAY: Duration = Duration::from_millis(10);

pub async fn run(
    node_set: &NodeSet,
    options: &Options,
    vars: &Vars,
    job: String,
    screen: Arc<Screen>,
    history: History,
    mut interruptions: Interruptions,
) -> Result<Ending> {
    let run_id = options.rdzv_id.clone().unwrap_or(job.clone());
    history.note(JobEvent::Coordinating(Coordination { run_id, ..Coordination::default() }));
    let count = node_set.hosts.len() as u32;
    let (events, mut incoming) = mpsc::unbounded_channel();
    let reader = AgentReader::new(screen.clone(), events, count);
    let mut head = Head {
        node_set,
        history,
        reader,
        inputs: Vec::new(),
        open: 0,
        agents: AgentTable::new(count as usize),
        owe_stdin: None,
        stdin_overdue: None,
        owed_receipts: Vec::new(),
        receipts_due: None,
        first_notice: options.wait_limits().first_notice,
        ending: None,
        local_ending: None,
        interrupted: None,
        user_signal_ago: None,
        is_hurried: false,
        closing_beats: 0,
        has_dismissed: false,
        may_restart: options.max_restarts > 0,
    };
    let secret = random::id()?;
    let job_spec = |nodes: Range<u32>, directory, vars| JobSpec {
        arguments: options.arguments.clone(),
        job: job.clone(),
        secret: secret.clone(),
        origin: node_set.origin.clone(),
        nodes: node_set.nodes,
        has_spares: count > node_set.nodes.max,
        hosts: node_set.hosts.iter().filter(|_| nodes.contains(&0)).map(|(host, _)| host.clone()).collect(),
        ranks: nodes.map(|node| (node, node_set.hosts[node as usize].1)).collect(),
        destinations: screen.destinations(),
        directory,
        vars,
        gpus_of_head: None,
        listed_as: None,
        interpreter: interpreter_beside_binary().map(Into::into),
    };
    let signals = Signals(options.handled_signals()).to_string();
    let is_ending = Arc::new(AtomicBool::new(false));
    match &node_set.spawner {
        Spawner::Srun(parts) => {
            ensure!(
                on_path(Path::new("srun"), vars).is_some(),
                "cannot start the nodes of {}, because there is no srun here\n\
                 hint: if rsrun runs in a container, put srun in front of the container's command",
                node_set.origin
            );
            for step in srun::steps(parts, node_set, vars)? {
                let job_spec = job_spec(step.nodes.clone(), None, srun::withheld(vars));
                head.start_step(step, job_spec, &signals)?;
            }
        }
        &Spawner::RemoteShell { under_scheduler, shell } => {
            let directory = ssh::working_directory(vars)?;
            let carried = ssh::carried_variables(vars, under_scheduler);
            let first_fallback = Arc::new(Once::new());
            for (node, (host, _)) in (0..).zip(&node_set.hosts) {
                let mut job_spec = job_spec(node..node + 1, Some(directory.clone()), carried.clone());
                job_spec.gpus_of_head = gpus::listed(vars).filter(|_| under_scheduler).map(|ids| ids.len() as u32);
                job_spec.listed_as = Some(host.clone());
                let limit = link_limit(options);
                let host = host.clone();
                let client = options.ssh;
                let signals = signals.clone();
                let vars = vars.clone();
                let screen = screen.clone();
                let first_fallback = first_fallback.clone();
                let is_ending = is_ending.clone();
                head.connect(node..node + 1, move || {
                    let before_fallback = |notice: String| {
                        ensure!(!is_ending.load(Relaxed), "the job has ended");
                        first_fallback.call_once(|| screen.say(&notice));
                        Ok(())
                    };
                    let (connection, client_used) =
                        ssh::start_agent(&host, client, shell, limit, &signals, &vars, before_fallback)?;
                    job_spec.origin += &format!(", {client_used}");
                    Ok((connection, job_spec))
                });
            }
        }
    }

    head.read_stdin();
    head.serve(options, &mut incoming, &mut interruptions).await;
    is_ending.store(true, Relaxed);
    // srun takes its step down when it is asked, but not when it is killed.
    for process in tree::descendants(&[]).iter() {
        let _ = kill(process.pid, Signal::SIGTERM);
    }
    tree::clear(&[], CLOSING_BEATS * HEARTBEAT);
    head.conclude()
}

struct Head<'a> {
    node_set: &'a NodeSet,
    history: History,
    reader: AgentReader,
    inputs: Vec<blocking::Sender<Arc<String>>>,
    /// How many connections have not closed.
    open: usize,
    agents: AgentTable,
    /// The agents that have not yet taken the last part of stdin.
    owe_stdin: Option<BTreeSet<u32>>,
    /// When to name them, once another has taken it.
    stdin_overdue: Option<Instant>,
    /// The nodes that have ended and have not been told that the head knows, and when to tell them.
    owed_receipts: Vec<u32>,
    receipts_due: Option<Instant>,
    first_notice: Duration,
    ending: Option<Ending>,
    /// That of the first agent which has lost the job. It counts only if no other has an outcome.
    local_ending: Option<Ending>,
    interrupted: Option<Signal>,
    user_signal_ago: Option<Duration>,
    /// The user does not want to wait any longer.
    is_hurried: bool,
    /// How many have passed since the job began to end.
    closing_beats: u32,
    has_dismissed: bool,
    may_restart: bool,
}

impl Head<'_> {
    /// Returns when every agent has ended, or counts as lost.
    async fn serve(
        &mut self,
        options: &Options,
        incoming: &mut UnboundedReceiver<ReaderEvent>,
        interruptions: &mut Interruptions,
    ) {
        let mut latecomers_due = Some(now() + self.first_notice);
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.open > 0 {
            tokio::select! {
                Some(event) = incoming.recv() => self.handle(event),
                _ = heartbeat.tick() => if !self.beat(options) {
                    return;
                },
                interruption = interruptions.next() => {
                    let signal = match interruption {
                        Interruption::Stop(signal) => signal,
                        Interruption::Kill => Signal::SIGKILL,
                        Interruption::Pass { signal, .. } => {
                            self.send(&FromHead::Signal(signal as i32));
                            continue;
                        }
                    };
                    self.interrupted.get_or_insert(signal);
                    if self.agents.such_that(|node| node.is_present).is_empty() {
                        // A step that waits for its resources has no agent to tell.
                        return;
                    }
                    self.send(&FromHead::Signal(signal as i32));
                    if signal == Signal::SIGKILL && !std::mem::replace(&mut self.is_hurried, true) {
                        self.closing_beats = 0;
                    }
                }
                () = sleep_until(latecomers_due) => {
                    latecomers_due = None;
                    self.name_the_absent();
                }
                () = sleep_until(self.receipts_due) => self.send_receipts(),
                () = sleep_until(self.stdin_overdue) => self.name_who_holds_up_stdin(),
            }
        }
    }

    /// Returns whether any agent is still worth waiting for.
    fn beat(&mut self, options: &Options) -> bool {
        if matches!(self.node_set.spawner, Spawner::RemoteShell { .. }) {
            self.send(&FromHead::Alive);
        }
        for (node, heard) in self.agents.nodes.iter_mut().zip(self.reader.heard.iter()) {
            node.silent_beats = if heard.swap(false, Relaxed) { 0 } else { node.silent_beats + 1 };
        }
        if self.ending.is_none() && self.local_ending.is_none() && self.interrupted.is_none() {
            return true;
        }
        self.closing_beats += 1;
        if self.closing_beats <= CLOSING_BEATS {
            return true;
        }
        // An agent that has missed the verdict would go on looking for the job.
        if self.ending.is_some() && !std::mem::replace(&mut self.has_dismissed, true) {
            self.send(&FromHead::Signal(Signal::SIGTERM as i32));
        }
        // A job that has failed may have done so because a node is dead.
        let has_succeeded = self.ending.as_ref().is_some_and(|ending| ending.code == 0);
        let limit = if has_succeeded { link_limit(options) } else { options.rdzv_conf.silence_limit };
        let owing = self.agents.owing();
        let is_awaited = |(number, node): (u32, &AgentState)| {
            let limit = if owing.contains(&number) { limit } else { CLOSING_BEATS * HEARTBEAT };
            node.is_live() && node.silent_beats * HEARTBEAT < limit
        };
        !self.is_hurried && (0..).zip(&self.agents.nodes).any(is_awaited)
    }

    fn conclude(mut self) -> Result<Ending> {
        let host = hostname::get()?.to_string_lossy().into_owned();
        let interrupted =
            self.interrupted.map(|signal| Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
        let ending = self.ending.take().or(interrupted).or(self.local_ending.take());
        let mut ending = ending.ok_or_else(|| anyhow!("the agents ended without an outcome"))?;
        let incomplete = self.agents.incomplete();
        let owing = self.agents.owing();
        if ending.code == 0 && !owing.is_empty() {
            let hosts = self.hosts_of(owing.iter());
            ending = anyhow!("the ranks have ended well, but output was lost: the connection to {hosts} ended before its last lines came").into();
        } else if !incomplete.is_empty() {
            self.reader
                .screen
                .say(&format!("rsrun: the last output of {} may be missing", self.hosts_of(incomplete.iter())));
        }
        Ok(Ending { user_signal_ago: self.user_signal_ago, ..ending })
    }

    fn start_step(&mut self, step: srun::SlurmStep, job_spec: JobSpec, signals: &str) -> Result<()> {
        let mut command = step.command();
        command.args(bootstrap::task_command(signals)?);
        let nodes = step.nodes.clone();
        let reader = self.reader.clone();
        let sending = Once::new();
        let take_complaint = move |line: String| {
            if line == bootstrap::REQUEST {
                sending.call_once(|| {
                    let srun = step.command_beside();
                    let events = reader.events.clone();
                    std::thread::spawn(move || {
                        if let Err(error) = bootstrap::send_to_all(srun) {
                            let _ = events.send(ReaderEvent::NotSent(error));
                        }
                    });
                });
            } else if !srun::is_noise(&line) {
                reader.screen.say(&line);
            }
            None
        };
        self.connect(nodes, move || Ok((AgentConnection::to_command(command, take_complaint)?, job_spec)));
        Ok(())
    }

    /// Opens and serves a connection on threads of its own. What is sent meanwhile waits behind the job's description.
    fn connect(
        &mut self,
        nodes: Range<u32>,
        open: impl FnOnce() -> Result<(AgentConnection, JobSpec)> + Send + 'static,
    ) {
        let (input, lines) = blocking::channel::<Arc<String>>();
        self.inputs.push(input);
        self.open += 1;
        let reader = self.reader.clone();
        let through_ssh = matches!(self.node_set.spawner, Spawner::RemoteShell { .. });
        let hello = HeadHello { build: crate::config::BUILD.into(), first_node: nodes.start, through_ssh };
        std::thread::spawn(move || {
            let how = open().map_or_else(
                |error| format!("{error:#}"),
                |(AgentConnection { mut input, output, finish }, job_spec)| {
                    let first = [line_of(&hello), line_of(&job_spec)];
                    std::thread::spawn(move || {
                        first.into_iter().chain(lines).try_for_each(|line| input.write_all(line.as_bytes()))
                    });
                    reader.read(output);
                    finish()
                },
            );
            let _ = reader.events.send(ReaderEvent::Closed(nodes, how));
        });
    }

    fn handle(&mut self, event: ReaderEvent) {
        match event {
            ReaderEvent::Stdin(part) if part.is_empty() => self.send(&FromHead::StdinEnd),
            ReaderEvent::Stdin(part) => {
                self.send(&FromHead::Stdin(BASE64_STANDARD.encode(part)));
                self.owe_stdin = Some(self.agents.such_that(AgentState::is_live));
            }
            ReaderEvent::ReaderLeft(stream) => self.send(&FromHead::ReaderLeft(stream)),
            ReaderEvent::Full(stream, is_full) => self.send(&FromHead::Full(stream, is_full)),
            ReaderEvent::NotSent(error) => {
                self.note_ending(error.context("cannot send rsrun to the nodes that do not have it").into(), true)
            }
            ReaderEvent::Closed(nodes, how) => self.closed(nodes, &how),
            // The head speaks for the job, whichever agent coordinates.
            ReaderEvent::From(_, ToHead::Event(event)) if *event == JobEvent::Resigned => {}
            ReaderEvent::From(_, ToHead::Event(event)) => self.history.note(*event),
            ReaderEvent::From(node, ToHead::Present) => self.node(node).is_present = true,
            ReaderEvent::From(node, ToHead::Joined(identity)) => self.node(node).identity = Some(identity),
            ReaderEvent::From(node, ToHead::OutputEnded(attempt)) => self.node(node).delivered = Some(attempt),
            ReaderEvent::From(_, ToHead::Listening(announced_address)) => {
                self.send(&FromHead::Coordinator(announced_address))
            }
            ReaderEvent::From(node, ToHead::StdinTaken) => {
                self.stdin_overdue = Some(now() + self.first_notice);
                self.settle_stdin(node);
            }
            ReaderEvent::From(node, ToHead::Ended { ending, gave_up }) => {
                self.node(node).has_ended = true;
                self.owe_receipt(node);
                self.settle_stdin(node);
                self.note_ending(ending, gave_up);
            }
            ReaderEvent::From(..) => {}
        }
    }

    fn node(&mut self, node: u32) -> &mut AgentState {
        &mut self.agents.nodes[node as usize]
    }

    fn closed(&mut self, nodes: Range<u32>, how: &str) {
        self.open -= 1;
        let lost: Vec<u32> = nodes.filter(|&node| self.node(node).is_live()).collect();
        for &node in &lost {
            self.node(node).is_closed = true;
            self.settle_stdin(node);
        }
        let Some(&node) = lost.first() else { return };
        let was_present = self.node(node).is_present;
        let live = self.agents.such_that(AgentState::is_live).len();
        let host = &self.node_set.hosts[node as usize].0;
        let complaint = match self.node_set.spawner {
            Spawner::Srun(_) => format!("the step in {} ended before the job did: {how}", self.node_set.origin),
            Spawner::RemoteShell { .. } if was_present => format!("the connection to {host} was lost: {how}"),
            Spawner::RemoteShell { .. } => format!("cannot start rsrun on {host}: {how}"),
        };
        // An elastic job goes on, or not, as its coordinator decides.
        if (node != 0 || self.may_restart) && live >= self.node_set.nodes.min as usize && self.ending.is_none() {
            self.reader.screen.say(&format!("rsrun: {complaint}"));
        } else {
            self.note_ending(anyhow!(complaint).into(), true);
        }
    }

    fn hosts_of<'n>(&self, nodes: impl Iterator<Item = &'n u32>) -> String {
        hostlist::summarize(&nodes.map(|&node| self.node_set.hosts[node as usize].0.clone()).collect::<Vec<_>>())
    }

    fn name_who_holds_up_stdin(&mut self) {
        self.stdin_overdue = None;
        let hosts = self.hosts_of(self.owe_stdin.iter().flatten());
        let waited = verdict::duration(self.first_notice);
        let hint = "hint: each node gets a copy, at the pace of the slowest; give a large input as a file";
        let notice = format!("rsrun: after {waited}, stdin waits for {hosts} to read on\n{hint}");
        self.reader.screen.say(&notice);
    }

    fn name_the_absent(&self) {
        let hosts = self.hosts_of(self.agents.such_that(|node| node.is_live() && !node.is_present).iter());
        let waited = verdict::duration(self.first_notice);
        let hint = if matches!(self.node_set.spawner, Spawner::Srun(_)) {
            "\nhint: unless the nodes are just slow, squeue --steps shows whether another step holds the job's resources"
        } else {
            ""
        };
        if !hosts.is_empty() {
            let notice = format!("rsrun: after {waited}, rsrun has not started on {hosts}{hint}");
            self.reader.screen.say(&notice);
        }
    }

    fn note_ending(&mut self, mut ending: Ending, gave_up: bool) {
        self.agents.finishers = ending.finishers.take().or(self.agents.finishers.take());
        self.user_signal_ago = self.user_signal_ago.or(ending.user_signal_ago);
        if ending.is_local && ending.code == 0 {
            return;
        } else if ending.is_local {
            self.local_ending.take_if(|known| known.message.is_none());
            self.local_ending.get_or_insert(ending);
            return;
        }
        if gave_up && self.ending.is_none() {
            self.send(&FromHead::Signal(Signal::SIGTERM as i32));
        }
        // Of the agents that are told the verdict, only the coordinator's puts it into words.
        if ending.message.is_some() || ending.code == 0 {
            self.ending.get_or_insert(ending);
        }
    }

    /// Every node gets every message, so one receipt serves all that end at about the same time.
    fn owe_receipt(&mut self, node: u32) {
        self.owed_receipts.push(node);
        self.receipts_due.get_or_insert(now() + RECEIPT_DELAY);
        if self.owed_receipts.len() >= self.agents.nodes.len() {
            self.send_receipts();
        }
    }

    fn send_receipts(&mut self) {
        self.receipts_due = None;
        let nodes = std::mem::take(&mut self.owed_receipts);
        self.send(&FromHead::Received(nodes));
    }

    fn settle_stdin(&mut self, node: u32) {
        if self.owe_stdin.take_if(|nodes| nodes.remove(&node) && nodes.is_empty()).is_some() {
            self.stdin_overdue = None;
            self.read_stdin();
        }
    }

    fn read_stdin(&self) {
        let events = self.reader.events.clone();
        std::thread::spawn(move || drop(events.send(ReaderEvent::Stdin(stdin::next_part()))));
    }

    fn send(&self, message: &FromHead) {
        let line = line_of(message);
        for input in &self.inputs {
            let _ = input.send(line.clone());
        }
    }
}

fn line_of(message: &impl serde::Serialize) -> Arc<String> {
    Arc::new(serde_json::to_string(message).expect("messages are plain data") + "\n")
}
