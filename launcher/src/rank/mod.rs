//! What a rank is started with: its command line, environment, GPU and CPUs.

pub mod command;
pub mod environment;
pub mod preload;
pub mod script;
pub mod slots;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, setsid};
use rsrun_sys::cpus;

use crate::process::{limits, tree};

/// Starts a rank in a session of its own. Call it from the main thread: the rank dies with the calling thread.
pub fn spawn(mut command: Command, cpus: Option<&cpus::CpuSet>) -> io::Result<Pid> {
    let mut mask = CpuSet::new();
    cpus.into_iter().flatten().try_for_each(|&cpu| mask.set(cpu))?;
    let cpus = cpus.map(|_| mask);
    let prepare = move || {
        setsid()?;
        set_pdeathsig(Signal::SIGKILL)?;
        limits::restore_open_files()?;
        Ok(cpus.map_or(Ok(()), |cpus| sched_setaffinity(Pid::from_raw(0), &cpus))?)
    };
    // SAFETY: `prepare` makes system calls only, and does not allocate.
    unsafe { command.pre_exec(prepare) };
    let _alive = tree::ABANDONED.lock();
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}
