//! Copies of this binary that work for a supervisor: for what may hang or crash, and for what starts programs.
//!
//! They and their descendants are no part of the job, so [`tree`] leaves them out. Each ends when its stdin does.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::SigSet;
use nix::unistd::{Pid, setsid};

use super::tree;
use super::vars::Vars;

/// `name` takes the place of the program's name. Its stdin and stdout are pipes.
pub fn start(name: &str, arguments: &[&str], vars: &Vars) -> io::Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(name).args(arguments).envs(vars.iter());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    // A scheduler signals every process, and these are needed after that.
    block_signals(&mut command);
    let mut helpers = tree::HELPERS.lock().unwrap();
    let child = command.spawn()?;
    helpers.push(Pid::from_raw(child.id() as i32));
    Ok(child)
}

/// Has the child block all signals, in a session of its own.
pub(super) fn block_signals(command: &mut Command) {
    // SAFETY: two system calls, and no allocation.
    unsafe { command.pre_exec(|| Ok(SigSet::all().thread_block().and_then(|()| setsid()).map(drop)?)) };
}

/// From now on, they count as any other descendant.
pub fn disown_all() {
    tree::HELPERS.lock().unwrap().clear();
}
