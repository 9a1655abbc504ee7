//! `--on-event`. A helper runs the command, so that it is neither taken for a rank's process nor stopped with the ranks.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use anyhow::Result;
use nix::sys::prctl;

use crate::monitor::site_command;
use crate::os::vars::Vars;
use crate::os::{helper, tree};
use crate::output::OutputSink;
use crate::report::verdict;

/// The name under which this binary runs [`serve`].
pub const NAME: &str = "event-runner";
const TIMEOUT: Duration = Duration::from_secs(30);
/// For all that are still due when the job has ended.
const LAST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUEUED: usize = 1024;
const MAX_COMPLAINTS: usize = 3;

pub struct EventCommand {
    lines: SyncSender<String>,
    /// Closes when the helper has ended.
    ended: Receiver<()>,
    sink: Arc<dyn OutputSink>,
}

impl EventCommand {
    pub fn start(command: &str, vars: &Vars, sink: Arc<dyn OutputSink>) -> Option<EventCommand> {
        let started = helper::start(NAME, &[command], vars);
        let child = started.inspect_err(|error| sink.say(&format!("rsrun: cannot run --on-event: {error}"))).ok()?;
        let mut input = child.stdin?;
        let complaints = BufReader::new(child.stdout?);
        let (lines, queued) = mpsc::sync_channel::<String>(MAX_QUEUED);
        std::thread::spawn(move || queued.into_iter().try_for_each(|line| input.write_all(line.as_bytes())));
        let (running, ended) = mpsc::channel();
        let screen = sink.clone();
        std::thread::spawn(move || {
            let complaints = complaints.lines().map_while(Result::ok).enumerate();
            for (_, complaint) in complaints.filter(|(count, _)| *count < MAX_COMPLAINTS) {
                screen.say(&format!("rsrun: --on-event has failed: {complaint}"));
            }
            drop(running);
        });
        Some(EventCommand { lines, ended, sink })
    }

    pub fn send(&self, line: String) {
        let _ = self.lines.try_send(line);
    }

    pub fn finish(self) {
        drop(self.lines);
        if self.ended.recv_timeout(LAST_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            let limit = verdict::duration(LAST_TIMEOUT);
            self.sink.say(&format!("rsrun: --on-event has not taken the last events {limit} after the job's end"));
        }
    }
}

/// Runs the command once for each line on stdin, and prints a line for each failure.
pub fn serve(command: &str, vars: &Vars) -> Result<i32> {
    prctl::set_child_subreaper(true)?;
    for line in io::stdin().lines() {
        if let Err(error) = site_command::run(command, &(line? + "\n"), TIMEOUT, vars) {
            let _ = writeln!(io::stdout(), "{error:#}");
        }
        tree::clear(&[], Duration::ZERO);
    }
    Ok(0)
}
