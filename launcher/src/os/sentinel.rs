//! Tells whether somebody else has signalled the ranks, as Slurm and systemd do when they signal every process.
//!
//! The sentinel stands where a rank does, and like a rank it is not rsrun's binary. It blocks all signals, so that
//! those which it was sent stay visible.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use procfs::process::Process;

use super::{helper, tree};

pub struct Sentinel(Child);

impl Sentinel {
    /// `None` in a container that has no `cat`.
    pub fn start() -> Option<Sentinel> {
        let mut command = Command::new("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        helper::block_signals(&mut command);
        command.spawn().ok().map(Sentinel)
    }

    pub fn has_got(&self, signal: Signal) -> bool {
        let status = Process::new(self.0.id() as i32).and_then(|process| process.status());
        status.is_ok_and(|status| tree::is_in_mask(signal, status.shdpnd))
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        // If it has been reaped with the ranks, its pid may be another's.
        if let Ok(None) = self.0.try_wait() {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}
