//! The subcommands as clap sees them, for completions and the manual. `main` picks one by hand, so that a script
//! may have any name and any arguments.

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;

use super::Options;
use crate::algo::AlgoCommand;
use crate::bench::BenchOptions;
use crate::doctor::DoctorOptions;
use crate::status::StatusOptions;
use crate::store_command::StoreOptions;
use crate::submit::SubmitOptions;
use crate::trace_command::TraceOptions;
use crate::tune::TuneOptions;

/// They run as jobs, and so take the flags of a launch.
const LAUNCHING: [&str; 3] = ["doctor", "tune", "bench"];

pub fn subcommands() -> Vec<Command> {
    let named = [
        ("submit", SubmitOptions::command()),
        ("status", StatusOptions::command()),
        ("doctor", DoctorOptions::command()),
        ("tune", TuneOptions::command()),
        ("bench", BenchOptions::command()),
        ("trace", TraceOptions::command()),
        ("algo", AlgoCommand::command()),
        ("store", StoreOptions::command()),
    ];
    named.into_iter().map(|(name, command)| command.name(name).disable_help_subcommand(true)).collect()
}

pub fn completion(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut for_completion(), "rsrun", &mut script);
    let script = String::from_utf8_lossy(&script);
    // Where a subcommand may stand, these two would offer nothing else, but most lines name a script there.
    match shell {
        Shell::Fish => format!("{script}complete -c rsrun -n __fish_rsrun_needs_command --force-files\n"),
        Shell::Zsh => script.replacen(":_rsrun_commands", ":{_rsrun_commands; _files}", 1).replacen(
            "case $line[1] in",
            "case $line[1] in (*[./]*) _files ;;",
            1,
        ),
        _ => script.into(),
    }
}

/// Leaves out the script, whose place a subcommand takes.
fn for_completion() -> Command {
    let launch = Options::command();
    let flags = || launch.get_arguments().filter(|flag| !flag.is_positional() && !flag.is_hide_set());
    let with_launch_flags = |command: Command| {
        let clashes = |flag: &Arg| command.get_arguments().any(|own| own.get_id() == flag.get_id());
        let others: Vec<Arg> = flags().filter(|flag| !clashes(flag)).map(|flag| flag.clone().short(None)).collect();
        command.args(others)
    };
    let subcommands = subcommands()
        .into_iter()
        .map(|command| if LAUNCHING.contains(&command.get_name()) { with_launch_flags(command) } else { command });
    Command::new("rsrun").version(crate::BUILD).args(flags()).subcommands(subcommands).disable_help_subcommand(true)
}
