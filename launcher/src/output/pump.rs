//! Carries one stream of one rank to where it is wanted, on a thread of its own, so that a stalled terminal or
//! disk delays no kill.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use rsrun_server::running_time::now;
use tokio::sync::oneshot;

use super::log_file::LogFile;
use super::recent::RecentOutput;
use super::traceback::{LineKind, Traceback};
use super::{OutputSink, RankStream, StandardStream};

const READ_BYTES: usize = 64 << 10;
const MARK_ROOM: usize = 32;
const TAIL_BYTES: usize = 16 << 10;
/// A longer line is matched against the filters in parts.
const MAX_FILTERED_LINE: usize = 16 << 20;

/// How much a rank may write past a stalled reader while it is being stopped, so that a message from its signal handler
/// does not cost its checkpoint. After its end as much again is taken, which is more than a pipe holds.
const OVERDRAFT_BYTES: usize = 2 << 20;
const STALL_POLL: Duration = Duration::from_millis(50);

/// How far the attempt has come.
pub struct AttemptProgress {
    pub is_ending: AtomicBool,
    /// Closes when no process is left.
    pub all_ended: PipeReader,
}

/// Where a stream goes.
pub struct Destination {
    pub source: RankStream,
    pub shown: bool,
    /// The rank gets a terminal, because the user has one.
    pub on_terminal: bool,
    pub prefix: String,
    pub log: Option<LogFile>,
    pub log_is_requested: bool,
    /// Lines that contain one of the strings are copied to the file.
    pub filter: Option<(Vec<String>, File)>,
}

/// What a stream leaves behind.
#[derive(Default)]
pub struct StreamTail {
    pub tail: Vec<u8>,
    /// The traceback of an uncaught exception or a crash.
    pub traceback: Vec<u8>,
    /// The console would have shown it.
    pub is_withheld: bool,
}

/// Returns the descriptor for the rank, and a receiver for the end of what it wrote. The pump stops at the end of
/// the stream, or once all processes have ended and nothing is left: a process outside the job may hold the stream.
pub fn start(
    route: Destination,
    recent: RecentOutput,
    sink: Arc<dyn OutputSink>,
    progress: Arc<AttemptProgress>,
) -> io::Result<(OwnedFd, oneshot::Receiver<StreamTail>)> {
    let (ours, theirs) =
        if route.on_terminal { pseudo_terminal()? } else { io::pipe().map(|(a, b)| (a.into(), b.into()))? };
    let pump = Pump {
        route,
        recent,
        sink,
        input: ours.into(),
        previous: b'\n',
        line: Vec::new(),
        tail: VecDeque::new(),
        traceback: Traceback::default(),
        is_withheld: false,
        overdraft: 0,
    };
    pump.follow_terminal_size();
    let (done, tail) = oneshot::channel();
    std::thread::Builder::new().spawn(move || done.send(pump.run(&progress)))?;
    Ok((theirs, tail))
}

fn pseudo_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let pair = nix::pty::openpty(None, None)?;
    // The user's terminal translates line ends; doing it here too would do it twice.
    let mut settings = tcgetattr(&pair.slave)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&pair.slave, SetArg::TCSANOW, &settings)?;
    for end in [&pair.master, &pair.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    Ok((pair.master, pair.slave))
}

struct Pump {
    route: Destination,
    recent: RecentOutput,
    sink: Arc<dyn OutputSink>,
    input: File,
    /// The last byte seen, which decides whether a prefix is due.
    previous: u8,
    /// The unfinished line, if lines are filtered.
    line: Vec<u8>,
    tail: VecDeque<u8>,
    traceback: Traceback,
    is_withheld: bool,
    /// How much has been passed on although the reader had no room.
    overdraft: usize,
}

impl Pump {
    fn run(mut self, progress: &AttemptProgress) -> StreamTail {
        let mut buffer = vec![0; READ_BYTES + MARK_ROOM];
        loop {
            let limit = self.traceback.due().map(|due| due.saturating_duration_since(now()));
            if limit.is_some_and(|limit| limit.is_zero()) {
                self.release_traceback();
                continue;
            }
            let mut watched =
                [self.input.as_fd(), progress.all_ended.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let timeout = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(PollTimeout::NONE);
            if !matches!(poll(&mut watched, timeout), Ok(1..)) {
                continue;
            }
            if watched[0].any() == Some(false) {
                break;
            }
            let credits =
                usize::from(progress.is_ending.load(Ordering::Relaxed)) + usize::from(watched[1].any() == Some(true));
            // At the end of the stream there is nothing to make room for.
            let is_empty = watched[0].revents().is_some_and(|events| !events.contains(PollFlags::POLLIN));
            let may_overdraw = is_empty || self.overdraft < credits * OVERDRAFT_BYTES;
            let limit = if may_overdraw { Duration::ZERO } else { STALL_POLL };
            let has_room = !self.route.shown || self.sink.await_room(self.route.source.stream, limit);
            if !has_room && !may_overdraw {
                continue;
            }
            // A pseudo-terminal reports its end as an error.
            let Ok(length @ 1..) = self.read(&mut buffer) else { break };
            self.overdraft = if has_room { 0 } else { self.overdraft + length };
            let parts = match self.route.source.stream {
                StandardStream::Stdout => vec![LineKind::Ordinary(&buffer[..length])],
                StandardStream::Stderr => self.traceback.sift(&buffer[..length]),
            };
            if parts.into_iter().try_for_each(|part| self.carry(part)).is_err() {
                // Closing our end gives the rank the error that it would have got by itself, as in `| head`.
                break;
            }
        }
        self.copy_line_if_wanted();
        self.sink.close(self.route.source);
        StreamTail { tail: self.tail.into(), traceback: self.traceback.text, is_withheld: self.is_withheld }
    }

    /// Never ends in the middle of a mark. Those are written whole, so the rest is there.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut length = self.input.read(&mut buffer[..READ_BYTES])?;
        while length < buffer.len()
            && Traceback::may_continue(&buffer[..length])
            && poll(&mut [PollFd::new(self.input.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
            && let Ok(1) = self.input.read(&mut buffer[length..=length])
        {
            length += 1;
        }
        Ok(length)
    }

    fn release_traceback(&mut self) {
        let text = self.traceback.release();
        if std::mem::take(&mut self.is_withheld) {
            let _ = self.show(&text);
        }
    }

    fn carry(&mut self, part: LineKind) -> io::Result<()> {
        let (LineKind::Ordinary(bytes) | LineKind::Withheld(bytes)) = part;
        self.recent.push(bytes);
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        if let Some(Err(error)) = self.route.log.as_mut().map(|log| log.write(bytes)) {
            let consequence = if self.route.log_is_requested { "the rest is shown here" } else { "it ends there" };
            self.sink.say(&format!("rsrun: rank {}'s log failed, so {consequence}: {error:#}", self.route.source.rank));
            self.route.shown |= std::mem::take(&mut self.route.log_is_requested);
            self.route.log = None;
        }
        if self.route.filter.is_some() {
            for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                self.line.extend_from_slice(part);
                if part.ends_with(b"\n") || self.line.len() > MAX_FILTERED_LINE {
                    self.copy_line_if_wanted();
                }
            }
        }
        if !self.route.shown {
            return Ok(());
        }
        // Without a log, the console is the only place that can keep it.
        if matches!(part, LineKind::Withheld(_)) && (self.route.log.is_some() || self.is_withheld) {
            self.is_withheld = true;
            return Ok(());
        }
        self.show(bytes)
    }

    fn show(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.follow_terminal_size();
        let outcome = if self.route.prefix.is_empty() {
            self.sink.output(self.route.source, bytes)
        } else {
            let prefixed = self.with_prefixes(bytes);
            self.sink.output(self.route.source, &prefixed)
        };
        if self.route.log_is_requested { Ok(()) } else { outcome }
    }

    /// Labels each line, and each redrawing of a progress bar.
    fn with_prefixes(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut prefixed = Vec::with_capacity(2 * bytes.len());
        for &byte in bytes {
            if byte != b'\r' && (self.previous == b'\n' || self.previous == b'\r' && byte != b'\n') {
                prefixed.extend_from_slice(self.route.prefix.as_bytes());
            }
            prefixed.push(byte);
            self.previous = byte;
        }
        prefixed
    }

    fn copy_line_if_wanted(&mut self) {
        let line = std::mem::take(&mut self.line);
        let Some((wanted, file)) = &mut self.route.filter else { return };
        let text = String::from_utf8_lossy(&line);
        if !line.is_empty() && wanted.iter().any(|part| text.contains(part)) {
            // One write for the line, because other ranks append to the same file.
            let _ = file
                .write_all(&[self.route.prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat());
        }
    }

    fn follow_terminal_size(&self) {
        if self.route.on_terminal
            && let Some((rows, columns)) = self.sink.destinations().terminals[self.route.source.stream as usize]
        {
            let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
            // SAFETY: the request reads one `winsize`.
            unsafe { libc::ioctl(self.input.as_raw_fd(), libc::TIOCSWINSZ, &size) };
        }
    }
}
