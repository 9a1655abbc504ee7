//! What a rank is started with, and the two ways to start it: as a new process, or as a fork of the preloader.

pub mod command;
pub mod container;
pub mod environment;
pub mod preload;
pub mod routes;
pub mod script;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use rsrun_sys::cpus;

use crate::os::spawn::spawn;
use crate::os::{limits, tree};

pub struct RankSpec {
    /// The program comes first.
    pub argv: Vec<OsString>,
    /// All of its variables.
    pub env: BTreeMap<OsString, OsString>,
    pub cpus: Option<cpus::CpuSet>,
    /// Its stdin, stdout and stderr.
    pub stdio: [OwnedFd; 3],
}

/// Why a rank could not be started.
pub struct StartError {
    /// What a shell would give.
    pub code: i32,
    pub message: String,
}

impl RankSpec {
    /// Starts it in a session of its own. Call this from the main thread: the rank dies with the calling thread.
    pub fn spawn(self) -> Result<Pid, StartError> {
        let program = self.argv[0].display().to_string();
        self.try_spawn().map_err(|error| StartError {
            code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 },
            message: format!("cannot run {program}: {error}"),
        })
    }

    fn try_spawn(self) -> io::Result<Pid> {
        let mut mask = CpuSet::new();
        for &cpu in self.cpus.iter().flatten() {
            mask.set(cpu)?;
        }
        let [stdin, stdout, stderr] = &self.stdio;
        let prepare = || {
            dup2_stdin(stdin)?;
            dup2_stdout(stdout)?;
            dup2_stderr(stderr)?;
            setsid()?;
            set_pdeathsig(Signal::SIGKILL)?;
            limits::restore_open_files()?;
            if self.cpus.is_some() {
                sched_setaffinity(Pid::from_raw(0), &mask)?;
            }
            Ok(())
        };
        let _alive = tree::ABANDONED.lock();
        // SAFETY: `prepare` makes system calls only.
        unsafe { spawn(&self.argv, &self.env, prepare) }
    }
}
