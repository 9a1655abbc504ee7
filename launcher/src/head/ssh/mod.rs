//! Starts an agent on another host through ssh.
//!
//! The remote command is always the same short script. All that varies, the environment and the user's arguments
//! included, goes through its stdin, where no shell reads it and `ps` does not show it.

mod builtin;
mod known_hosts;
mod settings;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::connection::Connection;
use crate::config::SshClient;
use crate::os::vars::Vars;
use crate::placement::is_loopback;
use builtin::SshError;

/// Reads a binary's path, its build, its size and the signals to handle. Runs that binary or a cached copy, and
/// asks for one if it has neither. It has no quote or `!`, so that it passes any login shell as one quoted word.
const BOOTSTRAP: &str = include_str!("bootstrap.sh");
const CONNECT_SECONDS: u64 = 15;

/// What belongs to a login session or a machine, and is set anew on each host.
const OF_THE_SESSION: [&str; 9] =
    ["SSH_", "XDG_SESSION_", "XDG_RUNTIME_DIR", "DBUS_", "DISPLAY", "XAUTHORITY", "KRB5CCNAME", "HOSTNAME", "LOGNAME"];

pub fn carried_variables(vars: &Vars, under_scheduler: bool) -> Vec<(OsString, OsString)> {
    let stays = |name: &str| {
        let is_listed =
            OF_THE_SESSION.iter().any(|entry| name == *entry || entry.ends_with('_') && name.starts_with(entry));
        is_listed || name == "USER" || under_scheduler && name.ends_with("_VISIBLE_DEVICES")
    };
    vars.iter()
        .filter(|(name, _)| !stays(&name.to_string_lossy()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// As the shell spells it: the path behind its links may be another on other hosts.
pub fn working_directory(vars: &Vars) -> Result<OsString> {
    let identity = |path: &Path| fs::metadata(path).map(|found| (found.dev(), found.ino())).ok();
    let logical =
        vars.raw("PWD").map(Path::new).filter(|path| path.is_absolute() && identity(path) == identity(Path::new(".")));
    Ok(logical.map_or_else(std::env::current_dir, |path| Ok(path.into()))?.into())
}

/// Returns the connection once the agent runs, and by what means it was made.
pub fn start_agent(
    host: &str,
    client: SshClient,
    silence_limit: Duration,
    signals: &str,
    vars: &Vars,
) -> Result<(Connection, String)> {
    let (mut connection, spawner) = connect(host, client, silence_limit, vars)?;
    match introduce_binary(&mut connection, signals) {
        Ok(true) => Ok((connection, spawner)),
        Ok(false) | Err(_) => {
            drop(connection.input);
            Err(anyhow!((connection.finish)()))
        }
    }
}

fn connect(host: &str, client: SshClient, silence_limit: Duration, vars: &Vars) -> Result<(Connection, String)> {
    let script = BOOTSTRAP.replace('\n', " ");
    if client == SshClient::Auto && (is_loopback(host) || hostname::get()?.eq_ignore_ascii_case(host)) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]);
        return Ok((Connection::to_command(shell, Some)?, "ssh to the others".into()));
    }
    let remote_command = format!("exec sh -c '{script}'");
    let mut spawner = "the system's ssh".to_string();
    if client != SshClient::System {
        let (settings, has_system_ssh) = settings::resolve(host, vars)?;
        match builtin::connect(&settings, &remote_command, silence_limit) {
            Ok(connection) => return Ok((connection, "built-in ssh".into())),
            Err(SshError::BeyondUs(reason)) if client == SshClient::Auto && has_system_ssh => {
                spawner += &format!(": {reason}")
            }
            Err(SshError::BeyondUs(reason)) => bail!("the built-in ssh client cannot log in: {reason}"),
            Err(SshError::Final(error)) => return Err(error),
        }
    }
    let mut ssh = Command::new("ssh");
    // Nobody could answer a question from each of many hosts.
    ssh.args(["-T", "-x", "-oBatchMode=yes", "-oRemoteCommand=none", "-oServerAliveInterval=5"]);
    ssh.arg(format!("-oServerAliveCountMax={}", silence_limit.as_secs() / 5));
    ssh.arg(format!("-oConnectTimeout={CONNECT_SECONDS}")).args(["--", host, &remote_command]);
    Ok((Connection::to_command(ssh, Some)?, spawner))
}

/// Returns whether the agent has started.
fn introduce_binary(connection: &mut Connection, signals: &str) -> io::Result<bool> {
    let mut binary = File::open("/proc/self/exe")?;
    let path = std::env::current_exe()?.to_string_lossy().replace('\n', "");
    let size = binary.metadata()?.len();
    connection.input.write_all(format!("{path}\n{}\n{size}\n{signals}\n", crate::config::BUILD).as_bytes())?;
    // Other lines come from the login shell's start-up files.
    for line in (&mut connection.output).split(b'\n') {
        match &line?[..] {
            b"@rsrun-ready" => return Ok(true),
            b"@rsrun-send" => drop(io::copy(&mut binary, &mut connection.input)?),
            _ => {}
        }
    }
    Ok(false)
}
