//! What a command line asks for: a job, a subcommand, or one of the roles in which rsrun starts itself.

mod algo;
mod bench;
mod builtin;
mod completion;
mod debug;
mod doctor;
mod dry_run;
mod manual;
mod records;
mod roles;
mod run;
mod status;
mod store;
mod submit;
mod trace;
mod tune;

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Result, bail};
use clap::Parser;

use crate::agent::uplink::protocol::AGENT_ARGUMENT;
use crate::config::builtin::RANK_ARGUMENT;
use crate::head::call_back;
use crate::history::event_command;
use crate::monitor::hardware::gpu_reader;
use crate::mpi::pmix;
use crate::os::gpus;
use crate::os::vars::Vars;
use crate::{bundle, config};
use roles::handover::{self, RoleFiles};

/// Returns the exit code. A subcommand is picked by hand, so that a script may have any name and any arguments.
pub fn dispatch(arguments: &[OsString]) -> Result<i32> {
    let vars = Vars::capture();
    let line = match arguments {
        [name, ..] if name == gpus::PROBE_NAME => return gpus::probe(),
        [name] if name == gpu_reader::NAME => return gpu_reader::serve(&vars),
        [name] if name == pmix::NAME => return pmix::serve(&vars),
        [name, command] if name == event_command::NAME => {
            return event_command::serve(&command.to_string_lossy(), &vars);
        }
        [_, flag, signals] if flag == AGENT_ARGUMENT => return run::as_agent_of_head(signals),
        [_, flag, files] if flag == handover::ARGUMENT => {
            let arguments = RoleFiles(files.into()).arguments()?;
            return run::start_job(config::parse_launch(&arguments, &vars)?, vars);
        }
        [_, flag, rest @ ..] if flag == call_back::ARGUMENT => return call_back::call_head(rest, &vars),
        [_, flag, program @ ..] if flag == RANK_ARGUMENT => return run_builtin_rank(program, &vars),
        _ => arguments.get(1..).unwrap_or_default(),
    };
    match line.first().and_then(|first| first.to_str()) {
        Some("algo") => algo::run(&Parser::parse_from(line)),
        Some("bench") => bench::launch(&line[1..], vars),
        Some("debug") => debug::run(&Parser::parse_from(line), &vars),
        Some("doctor") => doctor::launch(&line[1..], vars),
        Some("jobs") => records::jobs::run(&Parser::parse_from(line), &vars),
        Some("logs") => records::logs::run(&Parser::parse_from(line), &vars),
        Some("report") => records::report::run(&Parser::parse_from(line), &vars),
        Some("status") => status::run(&Parser::parse_from(line), &vars),
        Some("store") => store::run(&Parser::parse_from(line)),
        Some("submit") => submit::run(&Parser::parse_from(line), &vars),
        Some("trace") => trace::run(&Parser::parse_from(line)),
        Some("tune") => tune::launch(&line[1..], vars),
        _ => {
            let options = config::parse_launch(line, &vars).unwrap_or_else(|error| error.exit());
            let headers = options.print_include_dir.then(|| bundle::extract_headers(&vars)).transpose()?;
            let text = options.print_completion.map(completion::script).or(options.print_manual.map(manual::render));
            match text.or(headers.map(|directory| format!("{}\n", directory.display()))) {
                Some(text) => Ok(std::io::stdout().write_all(text.as_bytes()).is_err().into()),
                None => run::start_job(options, vars),
            }
        }
    }
}

/// `program` is the subcommand's name and its own arguments.
fn run_builtin_rank(program: &[OsString], vars: &Vars) -> Result<i32> {
    match program.first().and_then(|name| name.to_str()) {
        Some("bench") => bench::run_rank(&Parser::parse_from(program)),
        Some("doctor") => doctor::run_rank(vars),
        Some("tune") => tune::run_rank(&Parser::parse_from(program)),
        _ => bail!("{RANK_ARGUMENT} is for rsrun's own use"),
    }
}
