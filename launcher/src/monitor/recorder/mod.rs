//! `--trace`: moves the ranks' records into files, in a thread of its own, since the disk may be slow.

pub mod gloo;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use rsrun_proto::job::{Assignment, ClockReading};
use rsrun_sys::clock::{self, Alignment};
use rsrun_sys::record::Record;
use rsrun_sys::ring::{Ring, RingReader};
use rsrun_trace::files::{self, Heading, RankFileWriter};
use tokio::sync::oneshot;

use crate::config::Options;
use crate::output::OutputSink;

/// Each wake-up can take a core from a rank, and then all ranks wait.
const INTERVAL: Duration = Duration::from_millis(200);
/// Renaming a file burdens a shared file system.
const HEADING_INTERVAL: Duration = Duration::from_secs(10);
/// The quickest of these answers sets the clock. Afterwards there is one question with each sample.
const FIRST_QUESTIONS: u32 = 16;
const LEAST_BYTES_PER_RANK: u64 = 64 << 10;
/// A file system that hangs must not keep the job from ending.
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a rank has to record.
pub enum RecordSource {
    Ring(Ring),
    /// With the number that were lost before them.
    Records(Vec<Record>, u64),
}

/// Takes sources, each with its rank's index on this agent.
pub type Inbox = Sender<Option<(usize, RecordSource)>>;

#[derive(Clone, Copy, Default)]
struct JobClock {
    /// It names the directory.
    run: u64,
    best: Option<Alignment>,
    answers: u32,
}

pub struct Recorder {
    pub inbox: Inbox,
    clock: Arc<Mutex<JobClock>>,
    thread: thread::Thread,
    done: oneshot::Receiver<()>,
}

/// So that a wrong path is an error before any rank starts.
pub fn prepare(directory: &Path) -> Result<()> {
    let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let tried = created.and_then(|()| tempfile::tempfile_in(directory));
    tried.map(drop).with_context(|| format!("--trace cannot write to {}", directory.display()))
}

impl Recorder {
    /// `None` unless the job is traced.
    pub fn start(
        options: &Options,
        (host, ranks): (&str, usize),
        assignment: &Assignment,
        sink: Arc<dyn OutputSink>,
    ) -> Option<Recorder> {
        let directory = options.trace.clone()?;
        let world_size = assignment.world_size();
        let job = crate::config::builtin::command_line(options);
        let heading = |rank| Heading { job: job.clone(), host: host.into(), rank, world_size, ..Heading::default() };
        let trace_writer = TraceWriter {
            directory: directory.clone(),
            attempt: assignment.attempt + 1,
            bytes_per_rank: ((u64::from(options.trace_size) << 20) / u64::from(world_size)).max(LEAST_BYTES_PER_RANK),
            clock: Arc::default(),
            ranks: (assignment.first_rank..).take(ranks).map(|rank| RankTrace::new(heading(rank))).collect(),
        };
        let clock = trace_writer.clock.clone();
        let host = host.to_owned();
        let (inbox, sources) = mpsc::channel();
        let (finished, done) = oneshot::channel();
        let thread = thread::spawn(move || {
            if let Err(error) = trace_writer.run(&sources) {
                let directory = directory.display();
                sink.say(&format!("rsrun: the trace of {host} ends here: cannot write to {directory}: {error}"));
            }
            let _ = finished.send(());
        });
        Some(Recorder { inbox, clock, thread: thread.thread().clone(), done })
    }

    /// Takes the coordinator's answer, and returns whether to ask again at once.
    pub fn set_clock(&self, reading: ClockReading) -> bool {
        let measured = Alignment::new(reading.asked, reading.time, clock::now());
        let mut clock = self.clock.lock().unwrap();
        *clock = JobClock {
            run: reading.started / 1000,
            best: Some(measured.or_earlier(clock.best)),
            answers: clock.answers + 1,
        };
        clock.answers < FIRST_QUESTIONS
    }

    /// Until then it cannot name its directory.
    pub fn awaits_the_time(&self) -> bool {
        self.clock.lock().unwrap().best.is_none()
    }

    /// For when the ranks have ended. Returns whether the thread has finished in time.
    pub async fn finish(self) -> bool {
        let _ = self.inbox.send(None);
        self.thread.unpark();
        rsrun_server::running_time::timeout(TIMEOUT, self.done).await.is_some()
    }
}

struct TraceWriter {
    directory: PathBuf,
    attempt: u32,
    bytes_per_rank: u64,
    clock: Arc<Mutex<JobClock>>,
    ranks: Vec<RankTrace>,
}

impl TraceWriter {
    fn run(mut self, sources: &Receiver<Option<(usize, RecordSource)>>) -> io::Result<()> {
        let mut writers = Vec::new();
        let mut saved = Instant::now();
        let mut is_last = false;
        while !is_last {
            thread::park_timeout(INTERVAL);
            is_last = loop {
                match sources.try_recv() {
                    Ok(Some((index, source))) => self.ranks[index].add(source),
                    end => break end.err() != Some(TryRecvError::Empty),
                }
            };
            let JobClock { run, best: Some(clock), .. } = *self.clock.lock().unwrap() else { continue };
            for rank in &self.ranks[writers.len()..] {
                let directory = files::attempt_directory(&self.directory, run, self.attempt);
                writers.push(RankFileWriter::create(&directory, rank.heading.clone(), self.bytes_per_rank)?);
            }
            for (rank, writer) in self.ranks.iter_mut().zip(&mut writers) {
                rank.drain(writer, clock, is_last)?;
            }
            if is_last || saved.elapsed() > HEADING_INTERVAL {
                writers.iter_mut().try_for_each(RankFileWriter::save_heading)?;
                saved = Instant::now();
            }
        }
        Ok(())
    }
}

struct RankTrace {
    heading: Heading,
    readers: Vec<RingReader>,
    /// On the node's clock.
    pending: Vec<Record>,
    lost: u64,
}

impl RankTrace {
    fn new(heading: Heading) -> RankTrace {
        RankTrace { heading, readers: Vec::new(), pending: Vec::new(), lost: 0 }
    }

    fn add(&mut self, source: RecordSource) {
        match source {
            RecordSource::Ring(ring) => self.readers.push(RingReader::new(ring)),
            RecordSource::Records(records, lost) => {
                self.pending.extend(records);
                self.lost += lost;
            }
        }
    }

    fn drain(&mut self, writer: &mut RankFileWriter, clock: Alignment, is_last: bool) -> io::Result<()> {
        for reader in &mut self.readers {
            let offset = reader.ring.header().clock_offset.load(Relaxed);
            reader.read(is_last, |record| self.pending.push(shifted(record, offset)));
        }
        self.pending.iter_mut().for_each(|record| *record = shifted(*record, clock.offset));
        writer.append(&self.pending)?;
        let heading = &mut writer.heading;
        heading.dropped_in_memory = self.lost + self.readers.iter().map(|reader| reader.dropped).sum::<u64>();
        if self.pending.drain(..).next().is_some() {
            let of_gpus = self.readers.iter().map(|reader| reader.ring.header().clock_error.load(Relaxed)).max();
            heading.clock_error = heading.clock_error.max(clock.error + of_gpus.unwrap_or(0));
        }
        Ok(())
    }
}

fn shifted(record: Record, offset: u64) -> Record {
    Record { begin: record.begin.wrapping_add(offset), end: record.end.wrapping_add(offset), ..record }
}
