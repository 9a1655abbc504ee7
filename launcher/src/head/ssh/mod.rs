//! Starts an agent on another host through ssh, or through a scheduler's stand-in for it.
//!
//! The remote command is always the same short script. All that varies, the environment and the user's arguments
//! included, goes through its stdin, where no shell reads it and `ps` does not show it.

mod builtin;
mod known_hosts;
mod settings;

use std::ffi::OsString;
use std::fs;
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::connection::AgentConnection;
use super::{bootstrap, call_back};
use crate::config::SshClient;
use crate::os::gpus::VISIBILITY_VARIABLES;
use crate::os::vars::Vars;
use crate::placement::is_loopback;
use crate::schedulers::SchedulerShell;
use builtin::SshError;

const CONNECT_SECONDS: u64 = 15;

/// What belongs to a login session or a machine, and is set anew on each host.
const OF_THE_SESSION: [&str; 9] =
    ["SSH_", "XDG_SESSION_", "XDG_RUNTIME_DIR", "DBUS_", "DISPLAY", "XAUTHORITY", "KRB5CCNAME", "HOSTNAME", "LOGNAME"];

pub fn carried_variables(vars: &Vars, under_scheduler: bool) -> Vec<(OsString, OsString)> {
    let stays = |name: &str| {
        let is_listed =
            OF_THE_SESSION.iter().any(|entry| name == *entry || entry.ends_with('_') && name.starts_with(entry));
        is_listed
            || name == "USER"
            || under_scheduler && (name.contains("_VISIBLE_DEVICES") || VISIBILITY_VARIABLES.contains(&name))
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

/// Returns the connection once the agent runs, and by what means it was made. `before_fallback` gets the notice that
/// ssh takes the place of the scheduler's shell, and may forbid that.
pub fn start_agent(
    host: &str,
    client: SshClient,
    schedulers_shell: Option<SchedulerShell>,
    silence_limit: Duration,
    signals: &str,
    vars: &Vars,
    before_fallback: impl FnOnce(String) -> Result<()>,
) -> Result<(AgentConnection, String)> {
    let (mut connection, client_used) = connect(host, client, schedulers_shell, silence_limit, vars, before_fallback)?;
    match bootstrap::introduce_binary(&mut connection, signals) {
        Ok(true) => Ok((connection, client_used)),
        Ok(false) | Err(_) => {
            drop(connection.input);
            Err(anyhow!((connection.finish)()))
        }
    }
}

/// A scheduler may list a node by its full name where `hostname` gives the short one, or the other way round.
fn is_this_machine(host: &str) -> Result<bool> {
    let own = hostname::get()?.to_string_lossy().to_lowercase();
    let host = host.to_lowercase();
    let is_short_for = |short: &str, full: &str| full.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'));
    let has_an_address_here = || {
        let mut addresses = (host.as_str(), 0).to_socket_addrs().into_iter().flatten();
        addresses.any(|address| UdpSocket::bind(address).is_ok())
    };
    Ok(is_loopback(&host)
        || own == host
        || (is_short_for(&own, &host) || is_short_for(&host, &own)) && has_an_address_here())
}

fn connect(
    host: &str,
    client: SshClient,
    schedulers_shell: Option<SchedulerShell>,
    silence_limit: Duration,
    vars: &Vars,
    before_fallback: impl FnOnce(String) -> Result<()>,
) -> Result<(AgentConnection, String)> {
    let script = bootstrap::install_script();
    if client == SshClient::Auto && is_this_machine(host)? {
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]);
        return Ok((
            AgentConnection::to_command(shell, Some)?,
            format!("{} to the others", schedulers_shell.map_or("ssh", |shell| shell.program)),
        ));
    }
    let remote_command = format!("exec sh -c '{script}'");
    match schedulers_shell.filter(|_| client == SshClient::Auto) {
        Some(SchedulerShell { program, cookie_variable: None }) => {
            let mut command = Command::new(program);
            command.args([host, &remote_command]);
            return Ok((AgentConnection::to_command(command, Some)?, program.into()));
        }
        Some(SchedulerShell { program, cookie_variable: Some(variable) }) => {
            match call_back::start(program, variable, host, silence_limit, vars) {
                Ok(connection) => return Ok((connection, program.into())),
                Err(error) => before_fallback(format!(
                    "rsrun: using ssh, outside the scheduler's accounting, since {program} failed for {host}: {error:#}\n\
                     hint: each node needs rsrun at the same path, and must be able to reach a port of this one"
                ))?,
            }
        }
        None => {}
    }
    let mut client_used = "the system's ssh".to_string();
    if client != SshClient::System {
        let (settings, has_system_ssh) = settings::resolve(host, vars)?;
        match builtin::connect(&settings, &remote_command, silence_limit) {
            Ok(connection) => return Ok((connection, "built-in ssh".into())),
            Err(SshError::BeyondUs(reason)) if client == SshClient::Auto && has_system_ssh => {
                client_used += &format!(": {reason}")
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
    Ok((AgentConnection::to_command(ssh, Some)?, client_used))
}
