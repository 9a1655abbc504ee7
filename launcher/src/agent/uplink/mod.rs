//! An agent's side of its talk with the head.

pub mod frames;
pub mod protocol;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, mpsc as blocking};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use rsrun_proto::job::{Event, Identity};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::Agent;
use super::join::CoordinatorAddress;
use crate::config;
use crate::os::gpus;
use crate::os::python::interpreter_beside_binary;
use crate::os::signals::{Interruptions, SignalSender};
use crate::os::vars::Vars;
use crate::os::{helper, tree};
use crate::output::queue::{COMFORTABLE_BYTES, WriteQueue};
use crate::output::{Destinations, OutputSink, RankStream, StandardStream};
use crate::placement::Placement;
use crate::report::verdict::Ending;
use crate::schedulers::slurm;
use protocol::{FromHead, HEARTBEAT, HeadHello, JobSpec, ToHead, link_limit};

const RECEIPT_TIMEOUT: Duration = Duration::from_secs(60);
/// The head may be what has failed.
const RECEIPT_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Runs as an agent of the head that is behind stdin and stdout.
pub async fn serve_head(interruptions: Interruptions) -> Result<i32> {
    let vars = Vars::capture();
    let hello: HeadHello = receive()?;
    let node = hello.first_node + if hello.through_ssh { 0 } else { slurm::task_number(&vars)? };
    let sender = Sender { node, queue: WriteQueue::start(File::from(io::stdout().as_fd().try_clone_to_owned()?)) };
    sender.send(&ToHead::Present)?;
    let heart = sender.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(HEARTBEAT);
            // Whatever is on its way will do as well.
            if heart.queue.backlog() == 0 {
                let _ = heart.send(&ToHead::Present);
            }
        }
    });
    let (receipts, receipt) = blocking::channel();
    let outcome = run_agent(sender.clone(), hello, vars, interruptions, receipts).await;
    helper::disown_all();
    tree::clear(&[], Duration::ZERO);
    let gave_up = outcome.is_err();
    let host = hostname::get()?;
    let ending = outcome.with_context(|| format!("on {}", host.display())).unwrap_or_else(Ending::from);
    let receipt_timeout = if ending.code == 0 { RECEIPT_TIMEOUT } else { RECEIPT_TIMEOUT_AFTER_FAILURE };
    sender.send(&ToHead::Ended { ending, gave_up })?;
    while !sender.queue.await_backlog(0, HEARTBEAT) {}
    // Once a task has been killed, srun exits with the last task, and drops the output that is still on its way.
    let _ = receipt.recv_timeout(receipt_timeout);
    // The head has the outcome. Any other code would make srun add a line for each node.
    Ok(0)
}

async fn run_agent(
    sender: Sender,
    HeadHello { build, through_ssh, .. }: HeadHello,
    mut vars: Vars,
    interruptions: Interruptions,
    receipts: blocking::Sender<()>,
) -> Result<Ending> {
    ensure!(
        build == crate::config::BUILD,
        "rsrun is {} here, but {build} where the job was started",
        crate::config::BUILD
    );
    let (job_spec, node): (JobSpec, _) = (receive()?, sender.node);
    // Another account has its own home.
    let is_unusable_home = |name: &OsStr, value: &OsStr| name == "HOME" && access(value, AccessFlags::W_OK).is_err();
    job_spec
        .vars
        .into_iter()
        .filter(|(name, value)| !is_unusable_home(name, value))
        .for_each(|(name, value)| vars.set(name, value));
    if let Some(directory) = job_spec.directory {
        std::env::set_current_dir(&directory)
            .with_context(|| format!("cannot enter the job's directory, {}", directory.display()))?;
    }
    let options = config::parse_launch(&job_spec.arguments, &vars)?;
    let mut vars = options.with_env(&vars);
    if let Some(interpreter) = job_spec
        .interpreter
        .filter(|path| !vars.has("PYTHON_EXEC") && interpreter_beside_binary().is_none() && Path::new(path).is_file())
    {
        vars.set("PYTHON_EXEC", interpreter);
    }
    if let Some((given, here)) = job_spec.gpus_of_head.zip(gpus::count_by_device_files()) {
        ensure!(
            gpus::listed(&vars).is_some() || here <= given,
            "{} has {given} of the GPUs of its first node, but nothing tells rsrun which of the {here} here are the job's\n\
             hint: start rsrun on each node with the scheduler's mpiexec, or ask for whole nodes",
            job_spec.origin
        );
    }
    let placement = Placement::under_head(
        &options,
        node,
        job_spec.nodes,
        job_spec.has_spares,
        *job_spec.ranks.get(&node).context("the job has no such node")?,
        &job_spec.job,
    );

    let placement = Placement { listed_as: job_spec.listed_as, ..placement };

    let (stdin, stdin_feed) = io::pipe()?;
    let (announcements, coordinator) = mpsc::unbounded_channel();
    let signals = interruptions.signal_sender();
    let sink = Arc::new(Uplink {
        sender: sender.clone(),
        is_full: Mutex::default(),
        has_room: Condvar::new(),
        destinations: job_spec.destinations,
        reader_left: Default::default(),
        missed_beats: 0.into(),
    });
    if through_ssh {
        let uplink = sink.clone();
        let limit = link_limit(&options);
        std::thread::spawn(move || {
            while uplink.missed_beats.fetch_add(1, Ordering::Relaxed) * HEARTBEAT < limit {
                std::thread::sleep(HEARTBEAT);
            }
            tree::abandon()
        });
    }
    let uplink = sink.clone();
    std::thread::spawn(move || obey_head(&uplink, stdin_feed, &announcements, &signals, &receipts));
    let head = Some(HeadConnection { sender, secret: job_spec.secret, stdin, coordinator });
    Agent {
        options,
        vars,
        placement: Placement { origin: Some(job_spec.origin), hosts: job_spec.hosts, ..placement },
        sink,
        head,
        history: None,
    }
    .run(interruptions)
    .await
}

fn receive<T: DeserializeOwned>() -> Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    serde_json::from_str(&line).context("cannot read what the rsrun that started this one says")
}

#[derive(Clone)]
struct Sender {
    node: u32,
    queue: Arc<WriteQueue>,
}

impl Sender {
    fn send(&self, message: &ToHead) -> io::Result<()> {
        self.queue.push(&frames::encode(self.node, message))
    }
}

fn obey_head(
    uplink: &Uplink,
    mut stdin_feed: PipeWriter,
    announcements: &mpsc::UnboundedSender<CoordinatorAddress>,
    signals: &SignalSender,
    receipts: &blocking::Sender<()>,
) {
    let sender = uplink.sender.clone();
    // On a thread of its own, because the ranks may never read.
    let (stdin_parts, parts) = blocking::channel::<String>();
    std::thread::spawn(move || {
        for part in parts {
            let _ = stdin_feed.write_all(&BASE64_STANDARD.decode(part).unwrap_or_default());
            let _ = sender.send(&ToHead::StdinTaken);
        }
    });
    let mut stdin_parts = Some(stdin_parts);
    while let Ok(message) = receive() {
        uplink.missed_beats.store(0, Ordering::Relaxed);
        match message {
            FromHead::Alive => {}
            FromHead::Received(nodes) => drop(nodes.contains(&uplink.sender.node).then(|| receipts.send(()))),
            FromHead::Full(stream, is_full) => {
                uplink.is_full.lock().unwrap()[stream as usize] = is_full;
                uplink.has_room.notify_all();
            }
            FromHead::Coordinator(announced_address) => drop(announcements.send(announced_address)),
            FromHead::Stdin(part) => drop(stdin_parts.as_ref().map(|parts| parts.send(part))),
            FromHead::ReaderLeft(stream) => uplink.reader_left[stream as usize].store(true, Ordering::Relaxed),
            FromHead::StdinEnd => stdin_parts = None,
            FromHead::Signal(signal) => signals.send(signal.try_into().unwrap_or(Signal::SIGTERM)),
        }
    }
    tree::abandon()
}

/// What an agent gets from its head, beyond a place for its output.
pub struct HeadConnection {
    sender: Sender,
    pub secret: String,
    /// For the ranks.
    pub stdin: PipeReader,
    coordinator: mpsc::UnboundedReceiver<CoordinatorAddress>,
}

impl HeadConnection {
    pub fn announce(&self, announced_address: CoordinatorAddress) {
        let _ = self.sender.send(&ToHead::Listening(announced_address));
    }

    pub fn joined(&self, identity: Identity) {
        let _ = self.sender.send(&ToHead::Joined(identity));
    }

    pub fn note(&self, event: Event) {
        let _ = self.sender.send(&ToHead::Event(Box::new(event)));
    }

    pub fn output_has_ended(&self, attempt: u32) {
        let _ = self.sender.send(&ToHead::OutputEnded(attempt));
    }

    /// What node 0 has announced.
    pub async fn coordinator(&mut self) -> Result<CoordinatorAddress> {
        self.coordinator.recv().await.context("the rsrun that started this one has gone")
    }
}

struct Uplink {
    sender: Sender,
    /// For each stream, whether the head's reader has fallen behind.
    is_full: Mutex<[bool; 2]>,
    has_room: Condvar,
    destinations: Destinations,
    reader_left: [AtomicBool; 2],
    missed_beats: AtomicU32,
}

impl OutputSink for Uplink {
    fn destinations(&self) -> Destinations {
        self.destinations
    }

    fn output(&self, source: RankStream, bytes: &[u8]) -> io::Result<()> {
        if self.reader_left[source.stream as usize].load(Ordering::Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.sender.send(&ToHead::Output(source, BASE64_STANDARD.encode(bytes)))
    }

    fn await_room(&self, stream: StandardStream, limit: Duration) -> bool {
        let is_full = |streams: &mut [bool; 2]| streams[stream as usize];
        let has_room =
            !is_full(&mut self.has_room.wait_timeout_while(self.is_full.lock().unwrap(), limit, is_full).unwrap().0);
        has_room && self.sender.queue.await_backlog(COMFORTABLE_BYTES, limit)
    }

    fn close(&self, source: RankStream) {
        let _ = self.sender.send(&ToHead::Closed(source));
    }

    fn say(&self, message: &str) {
        let _ = self.sender.send(&ToHead::Message(message.into()));
    }
}
