//! An agent's side of its talk with the head.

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
use rsrun_proto::job::Identity;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Brief, Down, HEARTBEAT, Opening, Up, frames, link_limit};
use crate::agent::{Agent, Whereabouts};
use crate::cli;
use crate::output::queue::{COMFORTABLE_BYTES, WriteQueue};
use crate::output::{Audience, Destinations, Source, Stream};
use crate::process::signals::{Injector, Interruptions};
use crate::process::tree;
use crate::rank::command::interpreter_beside_binary;
use crate::topology::Place;
use crate::vars::Vars;
use crate::verdict::Ending;

/// Runs as an agent of the head that is behind stdin and stdout.
pub async fn serve_head(interruptions: Interruptions) -> Result<i32> {
    let (vars, opening) = (Vars::capture(), receive::<Opening>()?);
    let offset = if opening.through_ssh { Some(0) } else { vars.number("SLURM_PROCID")? };
    let node = opening.first_node + offset.context("SLURM_PROCID is not set")?;
    let sender = Sender { node, queue: WriteQueue::start(File::from(io::stdout().as_fd().try_clone_to_owned()?)) };
    sender.send(&Up::Present)?;
    let heart = sender.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(HEARTBEAT);
            // Whatever is on its way will do as well.
            if heart.queue.backlog() == 0 {
                let _ = heart.send(&Up::Present);
            }
        }
    });
    let outcome = run_agent(sender.clone(), opening, vars, interruptions).await;
    tree::clear(&[], Duration::ZERO);
    let gave_up = outcome.is_err();
    let host = hostname::get()?;
    let ending = outcome.with_context(|| format!("on {}", host.display())).unwrap_or_else(Ending::from);
    sender.send(&Up::Ended { ending, gave_up })?;
    while !sender.queue.await_backlog(0, HEARTBEAT) {}
    // The head has the outcome. Any other code would make srun add a line for each node.
    Ok(0)
}

async fn run_agent(
    sender: Sender,
    Opening { build, through_ssh, .. }: Opening,
    mut vars: Vars,
    interruptions: Interruptions,
) -> Result<Ending> {
    ensure!(build == crate::BUILD, "rsrun is {} here, but {build} where the job was started", crate::BUILD);
    let (brief, node): (Brief, _) = (receive()?, sender.node);
    // Another account has its own home.
    let is_unusable_home = |name: &OsStr, value: &OsStr| name == "HOME" && access(value, AccessFlags::W_OK).is_err();
    brief
        .vars
        .into_iter()
        .filter(|(name, value)| !is_unusable_home(name, value))
        .for_each(|(name, value)| vars.set(name, value));
    if let Some(directory) = brief.directory {
        std::env::set_current_dir(&directory)
            .with_context(|| format!("cannot enter the job's directory, {}", directory.display()))?;
    }
    let options = cli::parse_launch(&brief.arguments, &vars)?;
    let mut vars = options.with_env(&vars);
    if let Some(interpreter) = brief
        .interpreter
        .filter(|path| !vars.has("PYTHON_EXEC") && interpreter_beside_binary().is_none() && Path::new(path).is_file())
    {
        vars.set("PYTHON_EXEC", interpreter);
    }
    let place = Place::under_head(
        &options,
        node,
        brief.nodes,
        brief.has_spares,
        *brief.ranks.get(&node).context("the job has no such node")?,
        &brief.job,
    );

    let (stdin, stdin_feed) = io::pipe()?;
    let (announcements, coordinator) = mpsc::unbounded_channel();
    let signals = interruptions.injector();
    let audience = Arc::new(Uplink {
        sender: sender.clone(),
        is_full: Mutex::default(),
        has_room: Condvar::new(),
        destinations: brief.destinations,
        reader_left: Default::default(),
        missed_beats: 0.into(),
    });
    if through_ssh {
        let (uplink, limit) = (audience.clone(), link_limit(&options));
        std::thread::spawn(move || {
            while uplink.missed_beats.fetch_add(1, Ordering::Relaxed) * HEARTBEAT < limit {
                std::thread::sleep(HEARTBEAT);
            }
            tree::abandon()
        });
    }
    let uplink = audience.clone();
    std::thread::spawn(move || obey_head(&uplink, stdin_feed, &announcements, &signals));
    let head = Some(HeadLine { sender, secret: brief.secret, stdin, coordinator });
    Agent { options, vars, place: Place { origin: Some(brief.origin), hosts: brief.hosts, ..place }, audience, head }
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
    fn send(&self, message: &Up) -> io::Result<()> {
        self.queue.push(&frames::encode(self.node, message))
    }
}

fn obey_head(
    uplink: &Uplink,
    mut stdin_feed: PipeWriter,
    announcements: &mpsc::UnboundedSender<Whereabouts>,
    signals: &Injector,
) {
    let sender = uplink.sender.clone();
    // On a thread of its own, because the ranks may never read.
    let (stdin_parts, parts) = blocking::channel::<String>();
    std::thread::spawn(move || {
        for part in parts {
            let _ = stdin_feed.write_all(&BASE64_STANDARD.decode(part).unwrap_or_default());
            let _ = sender.send(&Up::StdinTaken);
        }
    });
    let mut stdin_parts = Some(stdin_parts);
    while let Ok(message) = receive() {
        uplink.missed_beats.store(0, Ordering::Relaxed);
        match message {
            Down::Alive => {}
            Down::Full(stream, is_full) => {
                uplink.is_full.lock().unwrap()[stream as usize] = is_full;
                uplink.has_room.notify_all();
            }
            Down::Coordinator(whereabouts) => drop(announcements.send(whereabouts)),
            Down::Stdin(part) => drop(stdin_parts.as_ref().map(|parts| parts.send(part))),
            Down::ReaderLeft(stream) => uplink.reader_left[stream as usize].store(true, Ordering::Relaxed),
            Down::StdinEnd => stdin_parts = None,
            Down::Signal(signal) => signals.send(signal.try_into().unwrap_or(Signal::SIGTERM)),
        }
    }
    tree::abandon()
}

/// What an agent gets from its head, beyond an audience.
pub struct HeadLine {
    sender: Sender,
    pub secret: String,
    /// For the ranks.
    pub stdin: PipeReader,
    coordinator: mpsc::UnboundedReceiver<Whereabouts>,
}

impl HeadLine {
    pub fn announce(&self, whereabouts: Whereabouts) {
        let _ = self.sender.send(&Up::Listening(whereabouts));
    }

    pub fn joined(&self, identity: Identity) {
        let _ = self.sender.send(&Up::Joined(identity));
    }

    pub fn output_has_ended(&self, attempt: u32) {
        let _ = self.sender.send(&Up::OutputEnded(attempt));
    }

    /// What node 0 has announced.
    pub async fn coordinator(&mut self) -> Result<Whereabouts> {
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

impl Audience for Uplink {
    fn destinations(&self) -> Destinations {
        self.destinations
    }

    fn output(&self, source: Source, bytes: &[u8]) -> io::Result<()> {
        if self.reader_left[source.stream as usize].load(Ordering::Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.sender.send(&Up::Output(source, BASE64_STANDARD.encode(bytes)))
    }

    fn await_room(&self, stream: Stream, patience: Duration) -> bool {
        let is_full = |streams: &mut [bool; 2]| streams[stream as usize];
        let has_room =
            !is_full(&mut self.has_room.wait_timeout_while(self.is_full.lock().unwrap(), patience, is_full).unwrap().0);
        has_room && self.sender.queue.await_backlog(COMFORTABLE_BYTES, patience)
    }

    fn close(&self, source: Source) {
        let _ = self.sender.send(&Up::Closed(source));
    }

    fn say(&self, message: &str) {
        let _ = self.sender.send(&Up::Message(message.into()));
    }
}
