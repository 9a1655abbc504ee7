//! Reads the command line and torchrun's variables.

pub mod commands;
pub mod job_file;
mod options;
mod spelling;
pub mod values;

use std::ffi::OsString;
use std::io::Write;

use clap::Parser;
use clap::error::ErrorKind;

pub use options::{Comm, Options, RendezvousBackend, SshClient, StatusOptions, StoreOptions, SubmitOptions};

use crate::algo::AlgoCommand;
use crate::trace_command::TraceOptions;
use crate::vars::Vars;

pub enum Invocation {
    Algo(AlgoCommand),
    Bench,
    Doctor,
    Launch(Box<Options>),
    Status(StatusOptions),
    Store(StoreOptions),
    Submit(SubmitOptions),
    Trace(TraceOptions),
    Tune,
}

/// `arguments` excludes the program's name. Help, completions, the manual and bad usage end the process here.
pub fn parse(arguments: &[OsString], vars: &Vars) -> Invocation {
    match arguments.first().and_then(|first| first.to_str()) {
        Some("algo") => return Invocation::Algo(AlgoCommand::parse_from(arguments)),
        Some("bench") => return Invocation::Bench,
        Some("doctor") => return Invocation::Doctor,
        Some("status") => return Invocation::Status(StatusOptions::parse_from(arguments)),
        Some("store") => return Invocation::Store(StoreOptions::parse_from(arguments)),
        Some("submit") => return Invocation::Submit(SubmitOptions::parse_from(arguments)),
        Some("trace") => return Invocation::Trace(TraceOptions::parse_from(arguments)),
        Some("tune") => return Invocation::Tune,
        _ => {}
    }
    let options = parse_launch(arguments, vars).unwrap_or_else(|error| error.exit());
    let printed = options.print_completion.map(commands::completion);
    if let Some(text) = printed.or(options.print_manual.map(crate::manual::render)) {
        std::process::exit(std::io::stdout().write_all(text.as_bytes()).is_err().into());
    }
    Invocation::Launch(Box::new(options))
}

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
