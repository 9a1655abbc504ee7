//! The shell scripts that start an agent on a node which may not have this binary, and the sending of it.
//!
//! They have no quote or `!`, so that each passes any login shell as one quoted word.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::connection::{AgentConnection, last_lines};
use crate::agent::uplink::protocol::AGENT_ARGUMENT;
use crate::config::BUILD;

const COMMON: &str = include_str!("common.sh");
/// The line by which a script asks for the binary.
pub const REQUEST: &str = "@rsrun-send";

/// Reads a binary's path, its build, its size and the signals to handle. Runs that binary or a cached copy, and asks for
/// one if it has neither. If the signals are `none`, it only sees to it that there is one.
pub fn install_script() -> String {
    [COMMON, include_str!("install.sh")].concat().replace('\n', " ")
}

/// The program for a step of Slurm's, whose tasks all get the same stdin and so cannot be sent different things. A task
/// without the binary asks for it on stderr, and waits until [`send_to_all`] has put a copy into its cache.
pub fn task_command(signals: &str) -> Result<[OsString; 7]> {
    let at_once = format!(r#"[ -x "$1" ] && exec "$1" {AGENT_ARGUMENT} "$3"; "#);
    let script = [&at_once, COMMON, include_str!("await_copy.sh")].concat().replace('\n', " ");
    let binary = std::env::current_exe()?.into_os_string();
    Ok(["/bin/sh".into(), "-c".into(), script.into(), "sh".into(), binary, BUILD.into(), signals.into()])
}

/// `srun` starts one task on each node.
pub fn send_to_all(mut srun: Command) -> Result<()> {
    srun.args(["/bin/sh", "-c", &install_script()]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = srun.spawn().context("cannot run srun")?;
    let (mut input, errors) = child.stdin.take().zip(child.stderr.take()).expect("both are piped");
    std::thread::spawn(move || -> io::Result<u64> {
        let mut binary = write_header(&mut input, "none")?;
        io::copy(&mut binary, &mut input)
    });
    let complaints = last_lines(errors, Some);
    // The supervisor reaps every child, and may have taken the status.
    ensure!(child.wait().map_or(true, |status| status.success()), "{complaints}");
    Ok(())
}

/// Talks with [`install_script`]. Returns whether the agent has started.
pub fn introduce_binary(connection: &mut AgentConnection, signals: &str) -> io::Result<bool> {
    let mut binary = write_header(&mut connection.input, signals)?;
    // Other lines come from the login shell's start-up files.
    for line in (&mut connection.output).split(b'\n') {
        match &line?[..] {
            b"@rsrun-ready" => return Ok(true),
            line if line == REQUEST.as_bytes() => drop(io::copy(&mut binary, &mut connection.input)?),
            _ => {}
        }
    }
    Ok(false)
}

/// Returns the binary.
fn write_header(input: &mut impl Write, signals: &str) -> io::Result<File> {
    let binary = File::open("/proc/self/exe")?;
    let path = std::env::current_exe()?.to_string_lossy().replace('\n', "");
    let size = binary.metadata()?.len();
    input.write_all(format!("{path}\n{BUILD}\n{size}\n{signals}\n").as_bytes())?;
    Ok(binary)
}
