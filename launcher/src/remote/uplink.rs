//! An agent's side of its talk with the head.

use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc as blocking};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Brief, Down, HEARTBEAT, MISSED_BEATS, Opening, Up, frames};
use crate::agent::{Agent, Whereabouts};
use crate::cli;
use crate::output::{Audience, Destinations, Source};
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
    send(node, &Up::Present)?;
    let outcome = run_agent(node, opening, vars, interruptions).await;
    tree::clear(&[], Duration::ZERO);
    let gave_up = outcome.is_err();
    let host = hostname::get()?;
    let ending = outcome.with_context(|| format!("on {}", host.display())).unwrap_or_else(Ending::from);
    send(node, &Up::Ended { ending, gave_up })?;
    // The head has the outcome. Any other code would make srun add a line for each node.
    Ok(0)
}

async fn run_agent(
    node: u32,
    Opening { build, through_ssh, .. }: Opening,
    mut vars: Vars,
    interruptions: Interruptions,
) -> Result<Ending> {
    ensure!(build == crate::BUILD, "rsrun is {} here, but {build} where the job was started", crate::BUILD);
    let brief: Brief = receive()?;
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
        node,
        destinations: brief.destinations,
        reader_left: Default::default(),
        missed_beats: 0.into(),
    });
    if through_ssh {
        let uplink = audience.clone();
        std::thread::spawn(move || {
            // Beats are counted, not seconds, so that a pause of this process does not look like the head's.
            while uplink.missed_beats.fetch_add(1, Ordering::Relaxed) < MISSED_BEATS {
                std::thread::sleep(HEARTBEAT);
            }
            tree::abandon()
        });
    }
    let uplink = audience.clone();
    std::thread::spawn(move || obey_head(&uplink, stdin_feed, &announcements, &signals));
    let head = Some(HeadLine { node, secret: brief.secret, stdin, coordinator });
    Agent { options, vars, place: Place { origin: Some(brief.origin), hosts: brief.hosts, ..place }, audience, head }
        .run(interruptions)
        .await
}

fn receive<T: DeserializeOwned>() -> Result<T> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    serde_json::from_str(&line).context("cannot read what the rsrun that started this one says")
}

fn send(node: u32, message: &Up) -> io::Result<()> {
    io::stdout().lock().write_all(&frames::encode(node, message))
}

fn obey_head(
    uplink: &Uplink,
    mut stdin_feed: PipeWriter,
    announcements: &mpsc::UnboundedSender<Whereabouts>,
    signals: &Injector,
) {
    let node = uplink.node;
    // On a thread of its own, because the ranks may never read.
    let (stdin_parts, parts) = blocking::channel::<String>();
    std::thread::spawn(move || {
        for part in parts {
            let _ = stdin_feed.write_all(&BASE64_STANDARD.decode(part).unwrap_or_default());
            let _ = send(node, &Up::StdinTaken);
        }
    });
    let mut stdin_parts = Some(stdin_parts);
    while let Ok(message) = receive() {
        uplink.missed_beats.store(0, Ordering::Relaxed);
        match message {
            Down::Alive => {}
            // Sending waits while the user's reader is stalled, and this thread must go on counting heartbeats.
            Down::RollCall => drop(std::thread::spawn(move || send(node, &Up::Present))),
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
    node: u32,
    pub secret: String,
    /// For the ranks.
    pub stdin: PipeReader,
    coordinator: mpsc::UnboundedReceiver<Whereabouts>,
}

impl HeadLine {
    pub fn announce(&self, whereabouts: Whereabouts) {
        let _ = send(self.node, &Up::Listening(whereabouts));
    }

    /// What node 0 has announced.
    pub async fn coordinator(&mut self) -> Result<Whereabouts> {
        self.coordinator.recv().await.context("the rsrun that started this one has gone")
    }
}

struct Uplink {
    node: u32,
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
        send(self.node, &Up::Output(source, BASE64_STANDARD.encode(bytes)))
    }

    fn close(&self, source: Source) {
        let _ = send(self.node, &Up::Closed(source));
    }

    fn say(&self, message: &str) {
        let _ = send(self.node, &Up::Message(message.into()));
    }
}
