//! The subcommands as clap sees them, for completions and the manual.

use clap::{Arg, Command, CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::algo::AlgoCommand;
use super::bench::BenchOptions;
use super::debug::DebugOptions;
use super::doctor::DoctorOptions;
use super::records::jobs::JobsOptions;
use super::records::logs::LogsOptions;
use super::records::report::ReportOptions;
use super::status::StatusOptions;
use super::store::StoreOptions;
use super::submit::SubmitOptions;
use super::trace::TraceOptions;
use super::tune::TuneOptions;
use crate::config::Options;
use crate::config::builtin::Builtin;

pub fn subcommands() -> Vec<Command> {
    let named = [
        ("submit", SubmitOptions::command()),
        ("status", StatusOptions::command()),
        ("jobs", JobsOptions::command()),
        ("logs", LogsOptions::command()),
        ("report", ReportOptions::command()),
        ("debug", DebugOptions::command()),
        ("doctor", DoctorOptions::command()),
        ("tune", TuneOptions::command()),
        ("bench", BenchOptions::command()),
        ("trace", TraceOptions::command()),
        ("algo", AlgoCommand::command()),
        ("store", StoreOptions::command()),
    ];
    named.into_iter().map(|(name, command)| command.name(name).disable_help_subcommand(true)).collect()
}

pub fn script(shell: Shell) -> String {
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
    let subcommands = subcommands().into_iter().map(|command| {
        if Builtin::from_str(command.get_name(), false).is_ok() { with_launch_flags(command) } else { command }
    });
    Command::new("rsrun")
        .version(crate::config::BUILD)
        .args(flags())
        .subcommands(subcommands)
        .disable_help_subcommand(true)
}
