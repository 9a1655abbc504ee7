//! The `rsrun` binary. docs/architecture.md shows how its processes fit together.

mod agent;
mod algo;
mod bench;
mod builtin;
mod bundle;
mod cli;
mod diagnosis;
mod doctor;
mod dry_run;
#[cfg(test)]
mod fuzzing;
mod gpus;
mod hostlist;
mod launch;
mod lookout;
mod manual;
mod network;
mod node;
mod output;
mod process;
mod profile;
mod rank;
mod recorder;
mod remote;
mod requeue;
mod scontrol;
mod status;
mod store_command;
mod submit;
mod text_file;
mod topology;
mod trace_command;
mod tune;
mod vars;
mod verdict;
mod yaml;

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;
use clap::Parser;

use crate::cli::values::Signals;
use crate::process::guard;
use crate::vars::Vars;

/// The version and a hash of the sources. All agents of a job must agree on it.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("RSRUN_BUILD_ID"));

fn main() {
    let code = run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    });
    std::process::exit(code)
}

fn run() -> Result<i32> {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.first().is_some_and(|name| name == gpus::PROBE_NAME) {
        return gpus::probe();
    }
    if let [_, flag, signals] = &arguments[..]
        && flag == remote::AGENT_ARGUMENT
    {
        let Signals(handled) = signals.to_string_lossy().parse()?;
        return guard::run(&handled, |lifeline| launch::serve_head(lifeline, &handled));
    }
    let vars = Vars::capture();
    if let [_, flag, program @ ..] = &arguments[..]
        && flag == builtin::RANK_ARGUMENT
    {
        return builtin::run_rank(program, &vars);
    }
    let line = &arguments[1..];
    match line.first().and_then(|first| first.to_str()) {
        Some("algo") => algo::run(&Parser::parse_from(line)),
        Some("bench") => bench::launch(&line[1..], vars),
        Some("doctor") => doctor::launch(&line[1..], vars),
        Some("status") => status::run(&Parser::parse_from(line)),
        Some("store") => store_command::run(&Parser::parse_from(line)),
        Some("submit") => submit::run(&Parser::parse_from(line), &vars),
        Some("trace") => trace_command::run(&Parser::parse_from(line)),
        Some("tune") => tune::launch(&line[1..], vars),
        _ => {
            let options = cli::parse_launch(line, &vars).unwrap_or_else(|error| error.exit());
            match options.print_completion.map(cli::commands::completion).or(options.print_manual.map(manual::render)) {
                Some(text) => Ok(std::io::stdout().write_all(text.as_bytes()).is_err().into()),
                None => start_job(options, vars),
            }
        }
    }
}

fn start_job(options: cli::Options, vars: Vars) -> Result<i32> {
    algo::check_before_launch(&options.algo)?;
    if options.dry_run {
        return dry_run::run(&options, &vars);
    }
    guard::run(&options.handled_signals(), |lifeline| launch::supervise(lifeline, options, vars))
}

fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future);
    // A name lookup that never returns must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
