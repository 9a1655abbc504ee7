//! How the user's ssh is set up for a host.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};

use crate::os::vars::Vars;

/// What OpenSSH would print with no configuration, for a machine that does not have it.
const DEFAULTS: &str = "port 22
identityfile ~/.ssh/id_ed25519
identityfile ~/.ssh/id_ecdsa
identityfile ~/.ssh/id_rsa
userknownhostsfile ~/.ssh/known_hosts
globalknownhostsfile /etc/ssh/ssh_known_hosts";

/// Settings that change where or whether to connect, and that only OpenSSH can follow.
const BEYOND_US: [&str; 9] = [
    "proxyjump",
    "proxycommand",
    "controlpath",
    "identityagent",
    "bindaddress",
    "bindinterface",
    "knownhostscommand",
    "revokedhostkeys",
    "certificatefile",
];

pub struct SshSettings {
    pub address: String,
    pub port: u16,
    pub user: String,
    /// The host's name in `known_hosts`.
    pub known_as: String,
    pub identities: Vec<PathBuf>,
    pub may_use_agent: bool,
    pub known_hosts: Vec<PathBuf>,
    /// The user lets OpenSSH go on when a host key has changed, as after a node has been reinstalled.
    pub tolerates_changed_keys: bool,
    pub beyond_us: Option<&'static str>,
}

/// `host` may begin with `user@`. Also returns whether the system has an `ssh`, which is asked if so: nothing else
/// reads its configuration exactly as it does.
pub fn resolve(host: &str, vars: &Vars) -> Result<(SshSettings, bool)> {
    let (text, has_ssh) = match Command::new("ssh").args(["-G", "--", host]).stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => (DEFAULTS.to_string(), false),
        output => {
            let output = output.context("cannot run ssh -G")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            (String::from_utf8_lossy(&output.stdout).into(), true)
        }
    };
    let all = |key: &'static str| text.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '));
    let one = |key| all(key).next().filter(|value| *value != "none");
    let account = User::from_uid(geteuid()).ok().flatten();
    let home = account
        .as_ref()
        .map(|account| account.dir.clone())
        .or(vars.text("HOME").map(PathBuf::from))
        .unwrap_or_default();
    let path = |text: &str| text.strip_prefix("~/").map_or(text.into(), |rest| home.join(rest));

    let (typed_user, typed_host) = host.rsplit_once('@').map_or((None, host), |(user, host)| (Some(user), host));
    let user = one("user").or(typed_user).or(account.as_ref().map(|account| account.name.as_str()));
    let address = one("hostname").unwrap_or(typed_host).to_lowercase();
    let port = one("port").unwrap_or("22").parse()?;
    let with_port = if port == 22 { address.clone() } else { format!("[{address}]:{port}") };
    let settings = SshSettings {
        known_as: one("hostkeyalias").map_or(with_port, String::from),
        address,
        port,
        user: user.context("this account has no name to log in with")?.into(),
        identities: all("identityfile").map(path).collect(),
        may_use_agent: one("identitiesonly") != Some("yes"),
        known_hosts: all("userknownhostsfile")
            .chain(all("globalknownhostsfile"))
            .flat_map(str::split_whitespace)
            .map(path)
            .collect(),
        tolerates_changed_keys: matches!(one("stricthostkeychecking"), Some("false" | "no" | "off")),
        beyond_us: BEYOND_US.into_iter().find(|key| one(key).is_some()),
    };
    Ok((settings, has_ssh))
}
