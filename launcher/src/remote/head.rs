//! The head: starts the agents, shows their output, and passes on stdin and signals.

use std::collections::HashSet;
use std::io::{BufRead, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc as blocking};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::{Signal, kill};
use rsrun_proto::job::Cause;
use rsrun_server::running_time::{now, since, sleep_until};
use rsrun_sys::random;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::MissedTickBehavior;

use super::connection::Connection;
use super::frames::{Decoder, Line};
use super::{Brief, Down, HEARTBEAT, Opening, Up, srun, ssh, stdin};
use crate::cli::Options;
use crate::hostlist;
use crate::output::screen::Screen;
use crate::output::{Audience, Stream, say_in_background};
use crate::process::signals::{Interruption, Interruptions};
use crate::process::tree;
use crate::rank::command::interpreter_beside_binary;
use crate::topology::{Launch, Means};
use crate::vars::Vars;
use crate::verdict::{self, Ending};

/// How long the agents may be silent once the outcome is known. One on a dead node stays so for ever.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(3);
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(1);

enum Event {
    From(u32, Up),
    /// The connection to these nodes has ended, or could not be made.
    Closed(Range<u32>, String),
    Stdin(Vec<u8>),
    ReaderLeft(Stream),
}

pub async fn run(
    launch: &Launch,
    options: &Options,
    vars: &Vars,
    job: String,
    screen: Arc<Screen>,
    mut interruptions: Interruptions,
) -> Result<Ending> {
    let count = launch.hosts.len() as u32;
    let (events, mut incoming) = mpsc::unbounded_channel();
    let reader = Reader {
        screen: screen.clone(),
        events,
        last_heard: Arc::new(Mutex::new(now())),
        last_message: Arc::default(),
    };
    let mut head = Head {
        launch,
        reader,
        inputs: Vec::new(),
        open: 0,
        live: (0..count).collect(),
        present: HashSet::new(),
        owe_stdin: None,
        stdin_overdue: None,
        first_notice: options.patience().first_notice,
        ending: None,
        local_ending: None,
        unanswered_calls: 0,
        may_restart: options.max_restarts > 0,
        give_up_at: None,
    };
    let secret = random::id()?;
    let brief = |nodes: Range<u32>, directory, vars| Brief {
        arguments: options.arguments.clone(),
        job: job.clone(),
        secret: secret.clone(),
        origin: launch.origin.clone(),
        nodes: launch.nodes,
        has_spares: count > launch.nodes.max,
        hosts: launch.hosts.iter().filter(|_| nodes.contains(&0)).map(|(host, _)| host.clone()).collect(),
        ranks: nodes.map(|node| (node, launch.hosts[node as usize].1)).collect(),
        destinations: screen.destinations(),
        directory,
        vars,
        interpreter: interpreter_beside_binary().map(Into::into),
    };
    match &launch.means {
        Means::Srun(parts) => {
            for (command, nodes) in srun::commands(parts, launch.hosts.len(), options, vars)? {
                let screen = screen.clone();
                let show = move |line: String| (!srun::is_noise(&line)).then(|| screen.say(&line)).and(None);
                let brief = brief(nodes.clone(), None, srun::withheld(vars));
                head.connect(nodes, move || Ok((Connection::to_command(command, show)?, brief)));
            }
        }
        &Means::Ssh { under_scheduler } => {
            let (directory, carried) = (ssh::working_directory(vars)?, ssh::carried_variables(vars, under_scheduler));
            for (node, (host, _)) in (0..).zip(&launch.hosts) {
                let mut brief = brief(node..node + 1, Some(directory.clone()), carried.clone());
                let (host, client, signals, vars) =
                    (host.clone(), options.ssh, super::signal_list(options), vars.clone());
                head.connect(node..node + 1, move || {
                    let (connection, means) = ssh::start_agent(&host, client, &signals, &vars)?;
                    brief.origin += &format!(", {means}");
                    Ok((connection, brief))
                });
            }
        }
    }

    head.read_stdin();
    let (mut interrupted, mut heartbeat) = (None, tokio::time::interval(HEARTBEAT));
    let mut latecomers_due = Some(now() + head.first_notice);
    let mut roll_calls = tokio::time::interval(ROLL_CALL_INTERVAL);
    roll_calls.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while head.open > 0 {
        tokio::select! {
            Some(event) = incoming.recv() => head.handle(event),
            _ = heartbeat.tick(), if !matches!(launch.means, Means::Srun(_)) => head.send(&Down::Alive),
            interruption = interruptions.next() => {
                let signal = match interruption {
                    Interruption::Stop(signal) => signal,
                    Interruption::Kill => Signal::SIGKILL,
                    Interruption::Pass { signal, .. } => {
                        head.send(&Down::Signal(signal as i32));
                        continue;
                    }
                };
                interrupted.get_or_insert(signal as i32);
                if head.present.is_empty() {
                    // A step that waits for its resources has no agent to tell.
                    break;
                }
                head.send(&Down::Signal(signal as i32));
                let grace = if signal == Signal::SIGKILL { Duration::ZERO } else { options.shutdown_timeout() };
                head.give_up_at = Some(now() + grace + STRAGGLER_PATIENCE);
            }
            _ = roll_calls.tick(), if head.is_in_doubt() => head.call_the_roll(options.rdzv_conf.silence_limit),
            () = sleep_until(latecomers_due) => {
                latecomers_due = None;
                head.name_the_absent();
            }
            () = sleep_until(head.stdin_overdue) => head.name_who_holds_up_stdin(),
            () = sleep_until(head.give_up_at) => {
                // While output is still coming, or waits for the user's reader, leaving would lose it.
                if head.reader.last_heard.try_lock().is_ok_and(|heard| since(*heard) >= STRAGGLER_PATIENCE) {
                    break;
                }
                head.give_up_at = Some(now() + STRAGGLER_PATIENCE / 4);
            }
        }
    }
    // srun takes its step down when it is asked, but not when it is killed.
    tree::descendants(&[]).iter().for_each(|process| _ = kill(process.pid, Signal::SIGTERM));
    tree::clear(&[], STRAGGLER_PATIENCE);
    let host = hostname::get()?.to_string_lossy().into_owned();
    let ending = head.ending.or(interrupted.map(|signal| Ending::from(&Cause::Interrupted { host, signal })));
    ending.or(head.local_ending).ok_or_else(|| anyhow!("the agents ended without an outcome"))
}

struct Head<'a> {
    launch: &'a Launch,
    reader: Reader,
    inputs: Vec<blocking::Sender<Arc<String>>>,
    /// How many connections have not closed.
    open: usize,
    /// The agents that have not ended, and those that have been heard from.
    live: HashSet<u32>,
    present: HashSet<u32>,
    /// The agents that have not yet taken the last part of stdin.
    owe_stdin: Option<HashSet<u32>>,
    /// When to name them, once another has taken it.
    stdin_overdue: Option<Instant>,
    first_notice: Duration,
    ending: Option<Ending>,
    /// That of the first agent which has lost the job. It counts only if no other has an outcome.
    local_ending: Option<Ending>,
    unanswered_calls: u32,
    may_restart: bool,
    give_up_at: Option<Instant>,
}

impl Head<'_> {
    /// Opens and serves a connection on threads of its own. What is sent meanwhile waits behind the brief.
    fn connect(&mut self, nodes: Range<u32>, open: impl FnOnce() -> Result<(Connection, Brief)> + Send + 'static) {
        let (input, lines) = blocking::channel::<Arc<String>>();
        self.inputs.push(input);
        self.open += 1;
        let reader = self.reader.clone();
        let through_ssh = matches!(self.launch.means, Means::Ssh { .. });
        let opening = Opening { build: crate::BUILD.into(), first_node: nodes.start, through_ssh };
        std::thread::spawn(move || {
            let how = open().map_or_else(
                |error| format!("{error:#}"),
                |(Connection { mut input, output, finish }, brief)| {
                    let first = [line_of(&opening), line_of(&brief)];
                    std::thread::spawn(move || {
                        first.into_iter().chain(lines).try_for_each(|line| input.write_all(line.as_bytes()))
                    });
                    reader.read(output);
                    finish()
                },
            );
            reader.events.send(Event::Closed(nodes, how))
        });
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Stdin(part) if part.is_empty() => self.send(&Down::StdinEnd),
            Event::Stdin(part) => {
                self.send(&Down::Stdin(BASE64_STANDARD.encode(part)));
                self.owe_stdin = Some(self.live.clone());
            }
            Event::ReaderLeft(stream) => self.send(&Down::ReaderLeft(stream)),
            Event::Closed(nodes, how) => self.closed(nodes, &how),
            Event::From(node, Up::Present) => {
                self.present.insert(node);
                self.unanswered_calls = 0;
            }
            Event::From(_, Up::Listening(whereabouts)) => self.send(&Down::Coordinator(whereabouts)),
            Event::From(node, Up::StdinTaken) => {
                self.stdin_overdue = Some(now() + self.first_notice);
                self.settle_stdin(node);
            }
            Event::From(node, Up::Ended { ending, gave_up }) => {
                self.live.remove(&node);
                self.settle_stdin(node);
                self.note_ending(ending, gave_up);
            }
            Event::From(..) => {}
        }
    }

    fn closed(&mut self, nodes: Range<u32>, how: &str) {
        self.open -= 1;
        let Some(node) = nodes.clone().filter(|node| self.live.remove(node)).min() else { return };
        self.settle_stdin(node);
        let host = &self.launch.hosts[node as usize].0;
        let complaint = match self.launch.means {
            Means::Srun(_) => format!("the step in {} ended before the job did: {how}", self.launch.origin),
            Means::Ssh { .. } if self.present.contains(&node) => format!("the connection to {host} was lost: {how}"),
            Means::Ssh { .. } => format!("cannot start rsrun on {host}: {how}"),
        };
        // An elastic job goes on, or not, as its coordinator decides.
        if (node != 0 || self.may_restart) && self.live.len() >= self.launch.nodes.min as usize && self.ending.is_none()
        {
            say_in_background(self.reader.screen.clone(), format!("rsrun: {complaint}"));
        } else {
            self.note_ending(anyhow!(complaint).into(), true);
        }
    }

    fn hosts_of<'n>(&self, nodes: impl Iterator<Item = &'n u32>) -> String {
        hostlist::summarize(&nodes.map(|&node| self.launch.hosts[node as usize].0.clone()).collect::<Vec<_>>())
    }

    fn name_who_holds_up_stdin(&mut self) {
        self.stdin_overdue = None;
        let (hosts, waited) = (self.hosts_of(self.owe_stdin.iter().flatten()), verdict::duration(self.first_notice));
        let hint = "hint: each node gets a copy, at the pace of the slowest; give a large input as a file";
        let notice = format!("rsrun: after {waited}, stdin waits for {hosts} to read on\n{hint}");
        say_in_background(self.reader.screen.clone(), notice);
    }

    fn name_the_absent(&self) {
        let (hosts, waited) =
            (self.hosts_of(self.live.difference(&self.present)), verdict::duration(self.first_notice));
        let hint = if matches!(self.launch.means, Means::Srun(_)) {
            "\nhint: another step may hold the job's resources"
        } else {
            ""
        };
        if !hosts.is_empty() {
            let notice = format!("rsrun: after {waited}, rsrun has not started on {hosts}{hint}");
            say_in_background(self.reader.screen.clone(), notice);
        }
    }

    fn note_ending(&mut self, ending: Ending, gave_up: bool) {
        if ending.is_local {
            self.local_ending.take_if(|known| known.message.is_none());
            self.local_ending.get_or_insert(ending);
            return;
        }
        if gave_up && self.ending.is_none() {
            self.send(&Down::Signal(Signal::SIGTERM as i32));
        }
        // Of the agents that are told the verdict, only the coordinator's puts it into words.
        if ending.message.is_some() || ending.code == 0 {
            self.ending.get_or_insert(ending);
            if !gave_up {
                self.give_up_at = Some(now() + STRAGGLER_PATIENCE);
            }
        }
    }

    /// An agent has given up, and the others may be running on, stopping, or on dead nodes.
    fn is_in_doubt(&self) -> bool {
        self.give_up_at.is_none() && (self.ending.is_some() || self.local_ending.is_some())
    }

    fn call_the_roll(&mut self, silence_limit: Duration) {
        let patience = if self.ending.is_some() { STRAGGLER_PATIENCE } else { silence_limit };
        if ROLL_CALL_INTERVAL * self.unanswered_calls >= patience {
            self.give_up_at = Some(now());
        }
        self.unanswered_calls += 1;
        self.send(&Down::RollCall);
    }

    fn settle_stdin(&mut self, node: u32) {
        if self.owe_stdin.take_if(|nodes| nodes.remove(&node) && nodes.is_empty()).is_some() {
            self.stdin_overdue = None;
            self.read_stdin();
        }
    }

    fn read_stdin(&self) {
        let events = self.reader.events.clone();
        std::thread::spawn(move || events.send(Event::Stdin(stdin::next_part())));
    }

    fn send(&self, message: &Down) {
        let line = line_of(message);
        self.inputs.iter().for_each(|input| _ = input.send(line.clone()));
    }
}

fn line_of(message: &impl serde::Serialize) -> Arc<String> {
    Arc::new(serde_json::to_string(message).expect("messages are plain data") + "\n")
}

#[derive(Clone)]
struct Reader {
    screen: Arc<Screen>,
    events: UnboundedSender<Event>,
    /// Locked while output is being shown.
    last_heard: Arc<Mutex<Instant>>,
    last_message: Arc<Mutex<Option<(u32, String)>>>,
}

impl Reader {
    /// Shows output here, where a stalled terminal holds up nothing else, and passes the other messages on.
    fn read(&self, output: impl BufRead) {
        let mut decoder = Decoder::default();
        for line in output.split(b'\n').map_while(Result::ok) {
            match decoder.read(&line) {
                Line::Part => {}
                Line::Foreign => self.screen.say(&String::from_utf8_lossy(&line)),
                Line::Message(_, Up::Output(source, data)) => {
                    let mut last_heard = self.last_heard.lock().unwrap();
                    let shown = self.screen.output(source, &BASE64_STANDARD.decode(data).unwrap_or_default());
                    if shown.is_err() {
                        let _ = self.events.send(Event::ReaderLeft(source.stream));
                    }
                    *last_heard = now();
                }
                Line::Message(_, Up::Closed(source)) => self.screen.close(source),
                Line::Message(node, Up::Message(message)) => {
                    let last = self.last_message.lock().unwrap().replace((node, message.clone()));
                    // What all nodes have to say is said once.
                    if last.is_none_or(|(its_node, text)| its_node == node || text != message) {
                        self.screen.say(&message);
                    }
                }
                Line::Message(node, message) => drop(self.events.send(Event::From(node, message))),
            }
        }
    }
}
