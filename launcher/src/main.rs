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

use anyhow::Result;

use crate::cli::Invocation;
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
    match cli::parse(&arguments[1..], &vars) {
        Invocation::Algo(command) => algo::run(&command),
        Invocation::Store(options) => store_command::run(&options),
        Invocation::Status(options) => status::run(&options),
        Invocation::Submit(options) => submit::run(&options, &vars),
        Invocation::Trace(options) => trace_command::run(&options),
        Invocation::Bench => bench::launch(&arguments[2..], vars),
        Invocation::Doctor => doctor::launch(&arguments[2..], vars),
        Invocation::Tune => tune::launch(&arguments[2..], vars),
        Invocation::Launch(options) => start_job(*options, vars),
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
