//! Writes the job's record, on a thread of its own, because the home directory may be slow or hang.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rsrun_proto::job::{Event, tail_bytes};

use super::files::{HEARTBEAT_SECONDS, JobFiles};
use super::pruning;
use crate::os::clock;
use crate::output::secrets::Secrets;
use crate::report::record::JobRecord;
use crate::report::record::tails::Tails;
use crate::report::verdict::Ending;

/// Events come in bursts, and a very short job then writes its record only once.
const DELAY: Duration = Duration::from_millis(200);
/// How long the end of the job waits for its record, unless a write has already taken that long.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Beyond this, output and progress are dropped.
const MAX_BACKLOG: usize = 8192;
/// The file of output is written anew when it has grown to twice what it holds, but not while it is this small.
const SMALL_OUTPUT_BYTES: usize = 64 << 10;

enum WriterTask {
    Event(Box<Event>, f64),
    Finish(Box<Ending>, f64, Sender<Result<()>>),
}

pub struct RecordWriter {
    messages: Sender<WriterTask>,
    progress: Arc<WriterProgress>,
}

#[derive(Default)]
struct WriterProgress {
    backlog: AtomicUsize,
    busy_since: Mutex<Option<Instant>>,
}

impl RecordWriter {
    /// `own` is the record that this rsrun begins, unless it finds one to continue.
    pub fn start(
        directory: PathBuf,
        own: JobRecord,
        array_job: Option<String>,
        takes_over: bool,
        secrets: Secrets,
    ) -> Option<RecordWriter> {
        let (messages, incoming) = mpsc::channel();
        let progress = Arc::<WriterProgress>::default();
        let shared = progress.clone();
        let write = move || {
            let files = JobFiles::new(&directory, &own, array_job.as_deref());
            let mut job = OpenRecord::new(files, own, secrets);
            shared.while_busy(|| job.continue_earlier(&directory, takes_over));
            job.serve(&incoming, &shared, directory);
        };
        std::thread::Builder::new().spawn(write).ok().map(|_| RecordWriter { messages, progress })
    }

    pub fn send(&self, event: Event, time: f64) {
        if self.progress.backlog.load(Relaxed) < MAX_BACKLOG || !is_frequent(&event) {
            self.progress.backlog.fetch_add(1, Relaxed);
            let _ = self.messages.send(WriterTask::Event(Box::new(event), time));
        }
    }

    pub fn finish(self, ending: Ending, time: f64) -> Result<()> {
        const STUCK: &str = "its directory does not answer";
        let (answer, outcome) = mpsc::channel();
        let _ = self.messages.send(WriterTask::Finish(Box::new(ending), time, answer));
        let spent = self.progress.busy_since.lock().unwrap().map(|since| since.elapsed()).unwrap_or_default();
        ensure!(spent < TIMEOUT, STUCK);
        outcome.recv_timeout(TIMEOUT - spent).ok().context(STUCK)?
    }
}

impl WriterProgress {
    fn while_busy<T>(&self, work: impl FnOnce() -> T) -> T {
        *self.busy_since.lock().unwrap() = Some(Instant::now());
        let outcome = work();
        *self.busy_since.lock().unwrap() = None;
        outcome
    }
}

fn is_frequent(event: &Event) -> bool {
    matches!(event, Event::Output { .. } | Event::Progress(_))
}

struct OpenRecord {
    files: JobFiles,
    record: JobRecord,
    secrets: Secrets,
    tails: Tails,
    /// The entries that the file of output lacks, and that file's size if it is fit to be appended to.
    new_entries: String,
    output_bytes: Option<usize>,
    has_saved: bool,
}

impl OpenRecord {
    fn new(files: JobFiles, record: JobRecord, secrets: Secrets) -> OpenRecord {
        let (tails, new_entries) = Default::default();
        OpenRecord { files, record, secrets, tails, new_entries, output_bytes: None, has_saved: false }
    }

    fn continue_earlier(&mut self, directory: &Path, takes_over: bool) {
        let own = &self.record;
        if !takes_over && own.requeues == 0 {
            return;
        }
        let is_the_same = |earlier: &JobRecord| match takes_over {
            true => earlier.writer.job == own.writer.job && earlier.requeues == own.requeues,
            false => earlier.requeues < own.requeues && earlier.command == own.command,
        } && (&earlier.slurm_job, &earlier.slurm_cluster) == (&own.slurm_job, &own.slurm_cluster);
        let mut candidates =
            JobFiles::called(directory, own.slurm_job.as_ref().unwrap_or(&own.run_id)).into_iter().flatten();
        if let Some((files, earlier)) =
            candidates.find_map(|files| files.read().ok().filter(is_the_same).map(|its| (files, its)))
        {
            self.files = files;
            self.take_over(earlier);
        }
    }

    fn take_over(&mut self, mut earlier: JobRecord) {
        earlier.continue_as(&self.record);
        self.record = earlier;
        self.tails = self.files.read_output().unwrap_or_default();
        self.output_bytes = None;
    }

    /// The record as it is stored, if a later coordinator has taken it over, as on the other side of a partition.
    fn superseding(&self) -> Option<JobRecord> {
        let stored = self.has_saved.then(|| self.files.read().ok()).flatten();
        stored.filter(|stored| stored.writer.generation > self.record.writer.generation)
    }

    fn serve(mut self, incoming: &Receiver<WriterTask>, progress: &WriterProgress, directory: PathBuf) {
        let heartbeat = Duration::from_secs_f64(HEARTBEAT_SECONDS);
        let mut record_due = Instant::now() + DELAY;
        let mut output_due = None;
        let mut unpruned = Some(directory);
        loop {
            let due = output_due.map_or(record_due, |output_due: Instant| output_due.min(record_due));
            match incoming.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(WriterTask::Event(event, time)) => {
                    progress.backlog.fetch_sub(1, Relaxed);
                    match &*event {
                        Event::Output { .. } => output_due = output_due.or(Some(Instant::now() + DELAY)),
                        Event::Progress(_) => {}
                        _ => record_due = record_due.min(Instant::now() + DELAY),
                    }
                    progress.while_busy(|| self.apply(&event, time));
                }
                Ok(WriterTask::Finish(ending, time, answer)) => return drop(answer.send(self.finish(&ending, time))),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    output_due = None;
                    let is_record_due = Instant::now() >= record_due;
                    // The next save tries again, and the last one reports.
                    let _ = progress
                        .while_busy(|| if is_record_due { self.save(clock::now()) } else { self.save_output() });
                    if is_record_due {
                        record_due = Instant::now() + heartbeat;
                    }
                    if let Some(directory) = unpruned.take() {
                        let _ = std::thread::Builder::new().spawn(move || pruning::prune_if_due(&directory));
                    }
                }
            }
        }
    }

    fn apply(&mut self, event: &Event, time: f64) {
        // Only the coordinator that has the quorum starts an attempt.
        if matches!(event, Event::Started { .. })
            && let Some(stored) = self.superseding()
        {
            self.take_over(stored);
        }
        self.record.apply(event, time, &self.secrets);
        if let Event::Output { attempt, pieces } = event {
            let attempt = self.record.writer.earlier_attempts + attempt;
            let most = tail_bytes(self.record.ranks());
            for piece in pieces {
                self.new_entries += &self.tails.add(attempt, piece, most);
            }
        }
    }

    fn finish(&mut self, ending: &Ending, time: f64) -> Result<()> {
        if let Some(stored) = self.superseding().filter(|_| !ending.is_local) {
            self.take_over(stored);
        }
        self.record.finish(ending, time, &self.secrets);
        self.save(time)
    }

    fn save(&mut self, time: f64) -> Result<()> {
        if self.superseding().is_some() {
            return Ok(());
        }
        // Whoever follows the output stops at the record's end, so that comes last.
        let output = self.save_output();
        self.record.updated = self.record.updated.max(time);
        self.has_saved = true;
        self.files.write(&self.record).and(output)
    }

    fn save_output(&mut self) -> Result<()> {
        let entries = std::mem::take(&mut self.new_entries);
        if self.tails.all.is_empty() || entries.is_empty() && self.output_bytes.is_some() {
            return Ok(());
        }
        let grown = self.output_bytes.take().map(|bytes| bytes + entries.len());
        let size = match grown.filter(|&bytes| bytes <= SMALL_OUTPUT_BYTES.max(2 * self.tails.bytes())) {
            Some(bytes) => self.files.append_output(&entries).map(|()| bytes)?,
            None => {
                let contents = self.tails.contents();
                self.files.write_output(&contents).map(|()| contents.len())?
            }
        };
        self.output_bytes = Some(size);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rsrun_proto::job::{Cause, Notice, OutputPiece};

    use super::*;

    #[test]
    fn a_job_of_16384_ranks_with_1300_restarts_stays_within_8_mib() {
        let directory = tempfile::tempdir().unwrap();
        let record = JobRecord { run_id: "large".into(), ..JobRecord::default() };
        let mut job = OpenRecord::new(JobFiles::new(directory.path(), &record, None), record, Secrets::default());
        let host = |node: u32| format!("gpu-{:08x}-of-a-cloud.internal", node.wrapping_mul(0x9E37_79B9));
        let nodes: Vec<(String, u32)> = (0..2048).map(|node| (host(node), 8)).collect();
        let mut largest = 0;
        for attempt in 0..1301 {
            // Summing up 2,048 names for each attempt would take most of the test's time.
            let is_whole = attempt == 0 || attempt > 1297;
            let nodes = nodes[..if is_whole { 2048 } else { 16 }].to_vec();
            let cause = Some(Cause::Conflict("\"x\" ".repeat(if attempt > 1290 { 10_000 } else { 100 })));
            job.apply(&Event::Started { attempt, nodes: nodes.clone() }, 0.0);
            job.apply(&Event::Notice(Notice::Absence("y".repeat(1000))), 0.0);
            for first in (0..16_384).step_by(8).filter(|_| is_whole) {
                let piece = |rank| OutputPiece { rank, skipped: 1 << 30, text: "z".repeat(tail_bytes(16_384)) };
                job.apply(&Event::Output { attempt, pieces: (first..first + 8).map(piece).collect() }, 0.0);
            }
            if attempt == 0 {
                let logs =
                    |(host, _): &(String, u32)| Event::LogDirectory(format!("/scratch/project/user/logs/{host}"));
                nodes.iter().for_each(|node| job.apply(&logs(node), 0.0));
            }
            job.apply(
                &Event::AttemptEnded {
                    cause,
                    hosts_at_fault: vec![host(attempt); 9],
                    is_fault_of_node: true,
                    account: None,
                },
                0.0,
            );
            if is_whole {
                job.save(0.0).unwrap();
                let sizes: Vec<u64> =
                    directory.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).collect();
                assert_eq!(sizes.len(), 2);
                largest = largest.max(sizes.iter().sum());
            }
        }
        assert!(largest < 8 << 20, "{largest}");
        let stored = job.files.read().unwrap();
        assert_eq!((stored.restarts(), stored.attempts.len(), stored.dropped_attempts.count), (1300, 1200, 101));
        assert_eq!(job.files.read_output().unwrap().all.range((1300, 0)..).count(), 16_384);
    }
}
