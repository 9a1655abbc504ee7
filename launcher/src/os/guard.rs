//! Makes sure that no process outlives rsrun, even if rsrun gets SIGKILL.
//!
//! The process that the user started is only a guard. It forks a supervisor, which does all the work, and passes
//! signals on to it. Whichever of the two outlives the other clears the process tree. The supervisor has a session,
//! a name and a command line of its own, so that no `kill` or `pkill` aimed at rsrun hits both.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::unistd::{ForkResult, Pid, fork, setsid};
use rsrun_proto::job::Exit;

use super::signals::{self, SignalSender};
use super::user_signals::USER_SIGNALS;
use super::{limits, tree};

const SUPERVISOR_NAME: &CStr = c"job-supervisor";
/// Long enough for `srun` to take its step down, which it does when its input closes.
const ORPHAN_TIMEOUT: Duration = Duration::from_millis(300);
const PANIC_CODE: i32 = 101;

/// Returns an exit code in both processes: the supervisor's is that of `supervise`. No thread may have been started.
pub fn run(handled: &[Signal], supervise: impl FnOnce(GuardPipe) -> Result<i32>) -> Result<i32> {
    prctl::set_child_subreaper(true)?;
    // SAFETY: this installs no handler. Were SIGCHLD ignored, exit codes would be thrown away.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let awaited: SigSet = handled.iter().copied().chain(USER_SIGNALS).chain([Signal::SIGCHLD]).collect();
    awaited.thread_block()?;
    // A shell that became rsrun by `exec` may have left children, such as a `tee`. They are not ours to end.
    let inherited: Vec<Pid> = tree::descendants(&[]).iter().map(|process| process.pid).collect();

    let (guard_pipe, mut held_by_guard) = io::pipe()?;
    // SAFETY: the process has one thread, so the child may do anything.
    let ForkResult::Parent { child: supervisor } = unsafe { fork() }.context("cannot start the supervisor")? else {
        drop(held_by_guard);
        setsid()?;
        prctl::set_child_subreaper(true)?;
        prctl::set_name(SUPERVISOR_NAME)?;
        let _ = replace_command_line();
        limits::raise_open_files();
        limits::survive_file_size_limit();
        return supervise(GuardPipe(guard_pipe));
    };

    let exit = loop {
        match awaited.wait()? {
            Signal::SIGCHLD => {
                if let Some((_, exit)) = tree::reap().find(|(pid, _)| *pid == supervisor) {
                    break exit;
                }
            }
            // Not as a signal, so that the supervisor can tell whether the sender has reached it too.
            signal if USER_SIGNALS.contains(&signal) => drop(held_by_guard.write(&[signal as u8])),
            signal => kill(supervisor, signal)?,
        }
    };
    if matches!(exit, Exit::Signal(_) | Exit::Code(PANIC_CODE)) {
        tree::clear(&inherited, ORPHAN_TIMEOUT);
    }
    if let Exit::Signal(signal) = exit {
        eprintln!("error: rsrun's supervisor process was killed by {}, so the job was ended", signals::name(signal));
    }
    Ok(exit.shell_code())
}

/// Overwrites the memory that `ps` shows.
fn replace_command_line() -> Option<()> {
    let stat = procfs::process::Process::myself().ok()?.stat().ok()?;
    let start = stat.arg_start?;
    let end = stat.arg_end?;
    let mut text = SUPERVISOR_NAME.to_bytes().to_vec();
    text.resize(end.checked_sub(start + 1)? as usize, 0);
    File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&text, start).ok()
}

/// The supervisor's end of a pipe that closes when the guard dies.
pub struct GuardPipe(PipeReader);

impl GuardPipe {
    /// Returns soon after the guard has died.
    pub async fn broken(&self) {
        let mut pipe = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        while poll(&mut pipe, PollTimeout::ZERO) != Ok(1) {
            tokio::time::sleep(ORPHAN_TIMEOUT).await;
        }
    }

    /// Runs `last_act` when the guard dies, on a thread of its own, so that nothing which blocks can delay it.
    pub fn on_break(mut self, signal_sender: SignalSender, last_act: fn() -> !) {
        std::thread::spawn(move || {
            let mut relayed = [0];
            while self.0.read_exact(&mut relayed).is_ok() {
                if let Ok(signal) = Signal::try_from(i32::from(relayed[0])) {
                    signal_sender.send(signal);
                }
            }
            last_act()
        });
    }
}
