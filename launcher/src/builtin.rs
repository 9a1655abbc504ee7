//! Runs a subcommand as a job whose ranks are this binary.
//!
//! The subcommand calls [`launch`]. Each rank then reaches its line in [`run_rank`], and finds the others with
//! `rsrun_comm::Group::join_job`.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, Command, CommandFactory, Parser};

use crate::cli::{self, Options};
use crate::vars::Vars;

/// Makes rsrun a rank. It is followed by the subcommand's name and its own arguments.
pub const RANK_ARGUMENT: &str = "--rank-of";
/// The agent's binary, which on a node that is reached by ssh may be a copy in another place.
const THIS_BINARY: &str = "/proc/self/exe";

/// `arguments` follow the subcommand's name, and mix the flags of `Own` with those of a launch. Bad usage, help and
/// a complaint from `check` come before any rank starts.
pub fn launch<Own: Parser>(
    subcommand: &str,
    arguments: &[OsString],
    vars: Vars,
    check: fn(&Own) -> Result<()>,
) -> Result<i32> {
    let (own, mut line) = separate(Own::command(), arguments);
    let program = [vec![subcommand.into()], own].concat();
    check(&Own::parse_from(&program)).unwrap_or_else(|complaint| cli::usage_error(complaint).exit());
    line.extend(["--no-python", "--", THIS_BINARY, RANK_ARGUMENT].map(OsString::from));
    line.extend(program);
    let options = cli::parse_launch(&line, &vars).unwrap_or_else(|error| error.exit());
    crate::start_job(options, vars)
}

pub fn is_running(subcommand: &str, options: &Options) -> bool {
    options.command.iter().take(3).eq([THIS_BINARY, RANK_ARGUMENT, subcommand])
}

/// The job's command as the user would say it.
pub fn command_line(options: &Options) -> String {
    let line = options.command.join(" ".as_ref());
    line.to_string_lossy().replacen(&format!("{THIS_BINARY} {RANK_ARGUMENT}"), "rsrun", 1)
}

/// `program` is the subcommand's name and its own arguments, ready for `Parser::parse_from`.
pub fn run_rank(program: &[OsString], vars: &Vars) -> Result<i32> {
    match program.first().and_then(|name| name.to_str()) {
        Some("bench") => crate::bench::run_rank(&Parser::parse_from(program)),
        Some("doctor") => crate::doctor::run_rank(vars),
        Some("tune") => crate::tune::run_rank(&Parser::parse_from(program)),
        _ => bail!("{RANK_ARGUMENT} is for rsrun's own use"),
    }
}

/// Returns the subcommand's arguments and the launch flags. A flag that both have, or neither, is the subcommand's.
fn separate(mut subcommand: Command, arguments: &[OsString]) -> (Vec<OsString>, Vec<OsString>) {
    let mut launcher = Options::command();
    subcommand.build();
    launcher.build();
    let (mut own, mut launch) = (Vec::new(), Vec::new());
    let mut rest = arguments.iter().cloned();
    while let Some(argument) = rest.next() {
        let typed = argument.to_string_lossy().replace('_', "-");
        let exact = |command| find(command, &typed, |name, typed| name == typed);
        let (list, flag) = match exact(&subcommand) {
            Some(flag) => (&mut own, Some(flag)),
            None => match exact(&launcher).or(find(&launcher, &typed, |name, typed| name.starts_with(typed))) {
                Some(flag) => (&mut launch, Some(flag)),
                None => (&mut own, None),
            },
        };
        let has_value = if typed.starts_with("--") { typed.contains('=') } else { typed.len() > 2 };
        list.push(argument);
        if flag.is_some_and(|flag| flag.get_action().takes_values()) && !has_value {
            list.extend(rest.next());
        }
    }
    (own, launch)
}

fn find<'a>(command: &'a Command, typed: &str, fits: fn(&str, &str) -> bool) -> Option<&'a Arg> {
    let mut flags = command.get_arguments();
    if let Some(long) = typed.strip_prefix("--") {
        let long = long.split('=').next().filter(|long| !long.is_empty())?;
        return flags.find(|flag| flag.get_long().is_some_and(|name| fits(&name.replace('_', "-"), long)));
    }
    let letter = typed.strip_prefix('-')?.chars().next()?;
    flags.find(|flag| flag.get_short() == Some(letter))
}
