//! A snapshot of the environment, so that decisions can be tested against recorded ones.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, anyhow};

/// Whether a shell would take it for the name of a variable.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

pub fn on_path(program: &Path, vars: &Vars) -> Option<PathBuf> {
    let directories = std::env::split_paths(vars.raw("PATH")?);
    directories.map(|directory| directory.join(program)).find(|path| path.is_file())
}

#[derive(Debug, Clone)]
pub struct Vars {
    values: BTreeMap<OsString, OsString>,
    owner: u32,
}

impl Vars {
    pub fn capture() -> Vars {
        std::env::vars_os().collect()
    }

    /// The process that was started with these variables. The supervisor is its child.
    pub fn owner(&self) -> u32 {
        self.owner
    }

    /// The value as it is, even if it is empty.
    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.values.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// The value without surrounding blanks, if anything is left.
    pub fn text(&self, name: &str) -> Option<&str> {
        Some(self.raw(name)?.to_str()?.trim()).filter(|text| !text.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(|text| text.parse().map_err(|_| anyhow!("{name}={text} is not a valid number"))).transpose()
    }

    /// rsrun's directory under one of the XDG variables, or under its default in the home directory.
    pub fn user_directory(&self, variable: &str, in_home: &str) -> Option<PathBuf> {
        let base =
            self.text(variable).map(PathBuf::from).or(self.text("HOME").map(|home| Path::new(home).join(in_home)));
        base.map(|base| base.join("rsrun"))
    }

    pub fn temporary_directory(&self) -> PathBuf {
        self.text("TMPDIR").unwrap_or("/tmp").into()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().filter_map(|name| name.to_str())
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.values.insert(name.into(), value.into());
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.values.iter()
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Vars {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Vars {
        let values = pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Vars { values, owner: std::process::id() }
    }
}
