//! What the user has asked for: flags, torchrun's variables, job files and profiles. Once parsed, it stays fixed.

pub mod accelerate;
pub mod builtin;
pub mod env_file;
pub mod host_filter;
pub mod job_file;
mod options;
pub mod profile;
pub mod roles;
mod spelling;
pub mod values;
mod yaml;

use std::ffi::{OsStr, OsString};

use clap::error::ErrorKind;
use clap::{Parser, ValueEnum};

pub use options::{Comm, ManualFormat, Options, RendezvousBackend, SshClient};

use crate::os::vars::Vars;

/// The version and a hash of the sources. All agents of a job must agree on it.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("RSRUN_BUILD_ID"));

/// A variable for the ranks, and where its value comes from.
#[derive(Debug, Clone)]
pub struct Setting {
    pub name: String,
    pub value: OsString,
    pub source: String,
}

impl Setting {
    pub fn new(name: &str, value: impl AsRef<OsStr>, source: &str) -> Setting {
        Setting { name: name.into(), value: value.as_ref().into(), source: source.into() }
    }
}

/// `arguments` excludes the program's name.
pub fn parse_launch(arguments: &[OsString], vars: &Vars) -> Result<Options, clap::Error> {
    let mut canonical = spelling::canonical(arguments, vars)?;
    let mut options = Options::try_parse_from(&canonical)?;
    options.complete(&options.with_env(vars)).map_err(usage_error)?;
    options.arguments = canonical.split_off(1);
    Ok(options)
}

pub fn usage_error(complaint: impl std::fmt::Display) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{complaint:#}\n"))
}

/// The word by which a flag names this choice.
pub fn value_name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is skipped").get_name().into()
}
