//! The `rsrun` binary. docs/architecture.md shows how its modules and processes fit together.

mod agent;
mod bundle;
mod commands;
mod config;
#[cfg(test)]
mod fuzzing;
mod head;
mod history;
mod monitor;
mod mpi;
mod os;
mod output;
mod placement;
mod rank;
mod report;
mod schedulers;

fn main() {
    let arguments: Vec<_> = std::env::args_os().collect();
    let code = commands::dispatch(&arguments).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    });
    std::process::exit(code)
}
