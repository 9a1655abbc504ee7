//! rsrun's own stdout and stderr.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::lines::Lines;
use super::{Audience, Destinations, Source, Stream};

/// How long whole lines wait for another rank's unfinished one: briefly if a person is watching.
const TERMINAL_PATIENCE: Duration = Duration::from_millis(250);
const FILE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Screen {
    /// The same console twice if both streams go to one place.
    consoles: [Arc<Console>; 2],
}

impl Screen {
    pub fn open() -> io::Result<Screen> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino()));
        let merged = identity(&stdout)? == identity(&stderr)?;
        let first = Console::start(stdout);
        let second = if merged { first.clone() } else { Console::start(stderr) };
        Ok(Screen { consoles: [first, second] })
    }

    /// Writes what is still held back. It fails if any output has been lost.
    pub fn finish(&self) -> Result<()> {
        for console in &self.consoles {
            let _ = console.update(Lines::close_all);
        }
        for stream in Stream::BOTH {
            if let Some(cause) = self.console(stream).loss.get() {
                bail!("output was lost, because {} could not be written: {cause}", stream.name());
            }
        }
        Ok(())
    }

    fn console(&self, stream: Stream) -> &Console {
        &self.consoles[stream as usize]
    }
}

impl Audience for Screen {
    fn destinations(&self) -> Destinations {
        Destinations {
            terminals: Stream::BOTH.map(|stream| terminal_size(&self.console(stream).file)),
            merged: Arc::ptr_eq(&self.consoles[0], &self.consoles[1]),
        }
    }

    fn output(&self, source: Source, bytes: &[u8]) -> io::Result<()> {
        self.console(source.stream).update(|lines| lines.push(source, bytes, Instant::now()))
    }

    fn close(&self, source: Source) {
        let _ = self.console(source.stream).update(|lines| lines.close(source));
    }

    fn say(&self, message: &str) {
        let _ = self.console(Stream::Stderr).update(|lines| lines.interject(format!("{message}\n").as_bytes()));
    }
}

struct Console {
    file: File,
    lines: Mutex<Lines<Source>>,
    deadline_moved: Condvar,
    /// Why a write first failed, unless its reader had left.
    loss: OnceLock<String>,
}

impl Console {
    fn start(file: File) -> Arc<Console> {
        let patience = if terminal_size(&file).is_some() { TERMINAL_PATIENCE } else { FILE_PATIENCE };
        let lines = Mutex::new(Lines::new(patience));
        let console = Arc::new(Console { file, lines, deadline_moved: Condvar::new(), loss: OnceLock::new() });
        let timer = console.clone();
        std::thread::spawn(move || timer.keep_deadlines());
        console
    }

    fn update(&self, change: impl FnOnce(&mut Lines<Source>)) -> io::Result<()> {
        let mut lines = self.lines.lock().unwrap();
        change(&mut lines);
        if lines.deadline().is_some() {
            self.deadline_moved.notify_one();
        }
        self.write(&lines.take_ready())
    }

    fn keep_deadlines(&self) {
        let mut lines = self.lines.lock().unwrap();
        loop {
            lines.advance(Instant::now());
            let _ = self.write(&lines.take_ready());
            lines = match lines.deadline() {
                Some(deadline) => self.deadline_moved.wait_timeout(lines, deadline - Instant::now()).unwrap().0,
                None => self.deadline_moved.wait(lines).unwrap(),
            };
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
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(error),
                // A disk may be full only for a while, which is no reason to end a long job.
                Err(error) => {
                    self.loss.get_or_init(|| error.to_string());
                    break;
                }
            }
        }
        Ok(())
    }
}

fn terminal_size(file: &File) -> Option<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request fills in one `winsize`.
    (unsafe { libc::ioctl(file.as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0).then_some((size.ws_row, size.ws_col))
}
