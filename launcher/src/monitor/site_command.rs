//! Runs a shell command of the user's, such as that of `--health-check`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;

use crate::os::signals;
use crate::os::vars::Vars;
use crate::output::last_words;
use crate::report::verdict;

const TAIL_BYTES: u64 = 4096;

/// The error has the command's last line.
pub fn run(command: &str, input: &str, limit: Duration, vars: &Vars) -> Result<()> {
    let stdin = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all_at(input.as_bytes(), 0)?;
    // Unlike a pipe, it does not make us wait for what the command leaves running.
    let output = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).envs(vars.iter()).process_group(0);
    // SAFETY: one system call, and no allocation.
    unsafe { shell.pre_exec(|| Ok(SigSet::all().thread_unblock()?)) };
    shell.stdin(stdin).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = shell.spawn().context("cannot run /bin/sh")?;
    let group = Pid::from_raw(child.id() as i32);
    let (ending, ended) = mpsc::channel();
    std::thread::Builder::new().spawn(move || ending.send(child.wait()))?;
    let status = ended.recv_timeout(limit);
    let _ = killpg(group, Signal::SIGKILL);
    let status = status.map_err(|_| anyhow!("it has not ended after {}", verdict::duration(limit)))??;
    let how = match (status.code(), status.signal()) {
        (Some(0), _) => return Ok(()),
        (Some(code), _) => format!("exit code {code}"),
        (None, signal) => signals::name(signal.unwrap_or_default()),
    };
    let size = output.metadata()?.len();
    let mut tail = vec![0; size.min(TAIL_BYTES) as usize];
    output.read_exact_at(&mut tail, size.saturating_sub(TAIL_BYTES))?;
    Err(match last_words::pick(&tail, false).lines.last() {
        Some(line) => anyhow!("{line} ({how})"),
        None => anyhow!(how),
    })
}
