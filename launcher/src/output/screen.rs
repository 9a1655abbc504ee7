//! rsrun's own stdout and stderr.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use super::lines::Lines;
use super::queue::{COMFORTABLE_BYTES, WriteQueue};
use super::{Destinations, OutputSink, RankStream, StandardStream};

/// How long whole lines wait for another rank's unfinished one: briefly if a person is watching.
const TERMINAL_TIMEOUT: Duration = Duration::from_millis(250);
const FILE_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL: Duration = Duration::from_millis(50);

pub struct Screen {
    /// The same console twice if both streams go to one place.
    consoles: [Arc<Console>; 2],
    /// That of a job file, which rsrun's own messages then name.
    role: Option<String>,
}

impl Screen {
    pub fn open(role: Option<&str>) -> io::Result<Screen> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino()));
        let merged = identity(&stdout)? == identity(&stderr)?;
        let first = Console::start(stdout);
        let second = if merged { first.clone() } else { Console::start(stderr) };
        Ok(Screen { consoles: [first, second], role: role.map(String::from) })
    }

    /// Lets go of the unfinished lines.
    pub fn close_all(&self) {
        for console in &self.consoles {
            let _ = console.update(Lines::close_all);
        }
    }

    /// Waits until all is written. `gives_up` is told for how long a stream's reader has taken nothing.
    pub fn drain(&self, mut gives_up: impl FnMut(Duration) -> bool) {
        for queue in StandardStream::BOTH.map(|stream| self.queue(stream)) {
            while !queue.await_backlog(0, DRAIN_POLL) && !gives_up(queue.stalled_for()) {}
        }
    }

    /// Why output has been lost, if a write has failed.
    pub fn failure(&self) -> Option<String> {
        let failure = |stream: StandardStream| {
            Some(format!("{} could not be written: {}", stream.name(), self.queue(stream).loss()?))
        };
        StandardStream::BOTH.into_iter().find_map(failure)
    }

    pub fn queue(&self, stream: StandardStream) -> &WriteQueue {
        &self.console(stream).queue
    }

    fn console(&self, stream: StandardStream) -> &Console {
        &self.consoles[stream as usize]
    }
}

impl OutputSink for Screen {
    fn destinations(&self) -> Destinations {
        Destinations {
            terminals: StandardStream::BOTH.map(|stream| terminal_size(&self.queue(stream).file)),
            merged: Arc::ptr_eq(&self.consoles[0], &self.consoles[1]),
        }
    }

    fn output(&self, source: RankStream, bytes: &[u8]) -> io::Result<()> {
        self.console(source.stream).update(|lines| lines.push(source, bytes, Instant::now()))
    }

    fn await_room(&self, stream: StandardStream, limit: Duration) -> bool {
        self.queue(stream).await_backlog(COMFORTABLE_BYTES, limit)
    }

    fn close(&self, source: RankStream) {
        let _ = self.console(source.stream).update(|lines| lines.close(source));
    }

    fn say(&self, message: &str) {
        let named = self.role.as_ref().map(|role| message.replacen("rsrun: ", &format!("rsrun: role {role}: "), 1));
        let message = named.as_deref().unwrap_or(message);
        let _ = self.console(StandardStream::Stderr).update(|lines| lines.interject(format!("{message}\n").as_bytes()));
    }
}

struct Console {
    queue: Arc<WriteQueue>,
    lines: Mutex<Lines<RankStream>>,
    deadline_moved: Condvar,
}

impl Console {
    fn start(file: File) -> Arc<Console> {
        let limit = if terminal_size(&file).is_some() { TERMINAL_TIMEOUT } else { FILE_TIMEOUT };
        let lines = Mutex::new(Lines::new(limit));
        let console = Arc::new(Console { queue: WriteQueue::start(file), lines, deadline_moved: Condvar::new() });
        let timer = console.clone();
        std::thread::spawn(move || timer.keep_deadlines());
        console
    }

    fn update(&self, change: impl FnOnce(&mut Lines<RankStream>)) -> io::Result<()> {
        let mut lines = self.lines.lock().unwrap();
        change(&mut lines);
        if lines.deadline().is_some() {
            self.deadline_moved.notify_one();
        }
        self.queue.push(&lines.take_ready())
    }

    fn keep_deadlines(&self) {
        let mut lines = self.lines.lock().unwrap();
        loop {
            lines.advance(Instant::now());
            let _ = self.queue.push(&lines.take_ready());
            lines = match lines.deadline() {
                Some(deadline) => self.deadline_moved.wait_timeout(lines, deadline - Instant::now()).unwrap().0,
                None => self.deadline_moved.wait(lines).unwrap(),
            };
        }
    }
}

fn terminal_size(file: &File) -> Option<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request fills in one `winsize`.
    (unsafe { libc::ioctl(file.as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0).then_some((size.ws_row, size.ws_col))
}
