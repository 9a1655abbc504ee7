//! Writes to a descriptor on a thread of its own, so that a reader which has stalled holds up nobody.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rsrun_server::running_time::{now, since};

/// Above this, those who can wait should.
pub const COMFORTABLE_BYTES: usize = 256 << 10;
/// Small enough for a slow reader's progress to show.
const WRITE_BYTES: usize = 16 << 10;

pub struct WriteQueue {
    pub file: File,
    state: Mutex<QueueState>,
    filled: Condvar,
    drained: Condvar,
}

struct QueueState {
    pending: Vec<u8>,
    /// With what the thread has taken and not yet written.
    backlog: usize,
    last_progress: Instant,
    reader_has_left: bool,
    /// Why a write first failed, unless its reader had left.
    loss: Option<String>,
}

impl WriteQueue {
    pub fn start(file: File) -> Arc<WriteQueue> {
        let state =
            QueueState { pending: Vec::new(), backlog: 0, last_progress: now(), reader_has_left: false, loss: None };
        let queue = Arc::new(WriteQueue { file, state: state.into(), filled: Condvar::new(), drained: Condvar::new() });
        let writer = queue.clone();
        std::thread::spawn(move || writer.write_for_ever());
        queue
    }

    /// Never waits. An error means that the reader has left.
    pub fn push(&self, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        if state.reader_has_left {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !bytes.is_empty() {
            if state.backlog == 0 {
                state.last_progress = now();
            }
            state.pending.extend_from_slice(bytes);
            state.backlog += bytes.len();
            self.filled.notify_one();
        }
        Ok(())
    }

    /// Returns whether at most `bytes` are left to write.
    pub fn await_backlog(&self, bytes: usize, limit: Duration) -> bool {
        let (state, _) = self.drained.wait_timeout_while(self.state(), limit, |state| state.backlog > bytes).unwrap();
        state.backlog <= bytes
    }

    pub fn backlog(&self) -> usize {
        self.state().backlog
    }

    pub fn stalled_for(&self) -> Duration {
        let state = self.state();
        if state.backlog == 0 { Duration::ZERO } else { since(state.last_progress) }
    }

    pub fn loss(&self) -> Option<String> {
        self.state().loss.clone()
    }

    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap()
    }

    fn write_for_ever(&self) {
        loop {
            let mut state = self.filled.wait_while(self.state(), |state| state.pending.is_empty()).unwrap();
            let batch = std::mem::take(&mut state.pending);
            drop(state);
            let mut rest = &batch[..];
            while !rest.is_empty() {
                let (part, later) = rest.split_at(end_of_part(rest));
                let outcome = self.write(part);
                let mut state = self.state();
                match outcome {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => state.reader_has_left = true,
                    // A disk may be full only for a while, which is no reason to end a long job.
                    Err(error) => _ = state.loss.get_or_insert(error.to_string()),
                    Ok(()) => {}
                }
                state.backlog -= part.len();
                state.last_progress = now();
                self.drained.notify_all();
                rest = later;
            }
        }
    }

    /// Waits where a write would block: whoever shares the descriptor may have made it non-blocking.
    fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.file).write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    let _ = poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// At the end of a line, because other processes may append to the same file.
fn end_of_part(bytes: &[u8]) -> usize {
    let beyond = bytes.get(WRITE_BYTES..).and_then(|rest| memchr::memchr(b'\n', rest));
    beyond.map_or(bytes.len(), |at| WRITE_BYTES + at + 1)
}
