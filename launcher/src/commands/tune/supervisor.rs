//! Runs a rank's worker, and ends it when it hangs or when another rank's has failed.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rsrun_comm::JobStore;
use rsrun_comm::tuning::Setup;
use serde::{Deserialize, Serialize};

/// No step of a worker takes more than seconds.
const MOST_SILENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A line of a worker's output. Any other line is for the user.
#[derive(Serialize, Deserialize)]
pub enum WorkerReport {
    /// What it begins to do.
    Step(String),
    /// As far as it is known.
    Record(Box<Setup>),
    Failed(String),
}

impl WorkerReport {
    pub fn send(self) -> Result<()> {
        Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&self)?)?)
    }
}

struct TuningProcess {
    process: Child,
    lines: Receiver<String>,
    step: String,
    record: Option<Setup>,
}

/// Returns the record and the job's first failure, once all ranks have finished or one has failed.
pub fn run(store: &JobStore, rank: usize, ranks: usize) -> Result<(Option<Setup>, Option<String>)> {
    let mut worker = TuningProcess::start()?;
    let has_failure = || Ok(store.add("failures", 0)? > 0);
    match worker.watch(has_failure)? {
        Some(failure) if store.add("failures", 1)? == 1 => {
            store.set("the first failure", format!("rank {rank} failed {}: {failure}", worker.step).as_bytes())?;
        }
        _ => {}
    }
    let record = worker.end()?;
    store.add("finished", 1)?;
    // The store ends with rank 0's node.
    while rank == 0 && store.add("finished", 0)? < ranks as i64 {
        std::thread::sleep(POLL_INTERVAL);
    }
    let failure = (rank == 0 && has_failure()?).then(|| store.get("the first failure")).transpose()?;
    Ok((record, failure.map(|text| String::from_utf8_lossy(&text).into())))
}

impl TuningProcess {
    fn start() -> Result<TuningProcess> {
        let mut command = Command::new("/proc/self/exe");
        command.args(std::env::args_os().skip(1)).arg("--worker").stdout(Stdio::piped());
        // Our library must not hand calls to NVIDIA's, nor have the agent end the job.
        let mut process = command.env("RSRUN_COMM", "bundled").env_remove("RSRUN_AGENT").spawn()?;
        let output = process.stdout.take().context("the worker has no output")?;
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into()))
        });
        Ok(TuningProcess { process, lines, step: "to start".into(), record: None })
    }

    /// Returns the worker's own failure.
    fn watch(&mut self, another_has_failed: impl Fn() -> Result<bool>) -> Result<Option<String>> {
        let mut last_heard = Instant::now();
        loop {
            match self.lines.recv_timeout(POLL_INTERVAL) {
                Ok(line) => match self.take(&line)? {
                    Some(failure) => return Ok(Some(failure)),
                    None => last_heard = Instant::now(),
                },
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.process.wait()?;
                    return Ok((!status.success()).then(|| format!("its process ended with {status}")));
                }
                Err(RecvTimeoutError::Timeout) if another_has_failed()? => return Ok(None),
                Err(RecvTimeoutError::Timeout) if last_heard.elapsed() > MOST_SILENCE => {
                    return Ok(Some(format!("it hung for {} s", MOST_SILENCE.as_secs())));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn take(&mut self, line: &str) -> Result<Option<String>> {
        match serde_json::from_str(line) {
            Ok(WorkerReport::Step(step)) => self.step = step,
            Ok(WorkerReport::Record(record)) => self.record = Some(*record),
            Ok(WorkerReport::Failed(failure)) => return Ok(Some(failure)),
            Err(_) => writeln!(std::io::stdout(), "{line}")?,
        }
        Ok(None)
    }

    /// It does not wait for the process, which a broken GPU may keep from ending.
    fn end(mut self) -> Result<Option<Setup>> {
        self.process.kill()?;
        while let Ok(line) = self.lines.recv_timeout(POLL_INTERVAL) {
            self.take(&line)?;
        }
        Ok(self.record)
    }
}
