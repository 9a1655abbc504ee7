//! Reads the command line and torchrun's variables.

pub mod commands;
pub mod job_file;
mod options;
mod spelling;
pub mod values;

use std::ffi::OsString;

use clap::Parser;
use clap::error::ErrorKind;

pub use options::{Comm, Options, RendezvousBackend, SshClient};

use crate::vars::Vars;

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
