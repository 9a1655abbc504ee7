//! Gets the stack of a rank whose hook cannot get the GIL.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use nix::unistd::Pid;
use serde::Deserialize;

use super::hooks::identity;
use crate::os::tree::{self, Process};

/// The signal makes the hook's thread write all stacks to the pipe.
#[derive(Clone, Deserialize)]
pub struct StackDump {
    thread: i32,
    signal: i32,
    pipe: (i32, String),
}

impl StackDump {
    /// What `faulthandler` writes. `pid` must be one of our descendants.
    pub async fn take(&self, pid: Pid) -> Option<String> {
        let path = format!("/proc/{pid}/fd/{}", self.pipe.0);
        // The program may have closed the pipe, and have one of its own files under that number.
        fs::metadata(&path).ok().map(identity).filter(|file| *file == self.pipe.1)?;
        let mut pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        let thread = tree::known_to_itself_as(self.thread, tree::threads_of(pid))?;
        if !Self::waits_for_the_gil(thread).await {
            return None;
        }
        // SAFETY: the call takes three integers. It is aimed at the hook's thread, so no call of the program's
        // is interrupted.
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), thread.as_raw(), self.signal) };
        tokio::time::sleep(Duration::from_millis(150)).await;
        let mut text = Vec::new();
        let _ = pipe.read_to_end(&mut text);
        Some(String::from_utf8_lossy(&text).into())
    }

    /// Then Python code that resumes must first yield to the hook's thread, so frames stay as they are while it
    /// reads them. A thread that merely lacks a core gives no such promise.
    async fn waits_for_the_gil(thread: Pid) -> bool {
        for _ in 0..20 {
            if Process::inspect(thread).is_some_and(|thread| thread.state == 'S') {
                return true;
            }
            tokio::time::sleep(Duration::from_millis(3)).await;
        }
        false
    }
}
