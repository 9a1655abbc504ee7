//! The subcommands that run as jobs, and so take the flags of a launch beside their own.

use std::ffi::OsString;

use clap::{Command, CommandFactory, ValueEnum};

use super::options::Options;
use super::spelling::{TypedFlag, takes_value};

/// Makes rsrun a rank. It is followed by the subcommand's name and its own arguments.
pub const RANK_ARGUMENT: &str = "--rank-of";
/// The exit code of the doctor's rank that has reported a fault.
pub const DOCTOR_FOUND_FAULTS: i32 = 3;
/// The agent's binary, which on a node that is reached by ssh may be a copy in another place.
const THIS_BINARY: &str = "/proc/self/exe";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Builtin {
    Bench,
    Doctor,
    Tune,
}

impl Builtin {
    /// Returns the subcommand's name with its own arguments, and the launch flags. A flag that both have, or neither,
    /// is the subcommand's.
    pub fn separate(self, mut own_flags: Command, arguments: &[OsString]) -> (Vec<OsString>, Vec<OsString>) {
        let mut launch_flags = Options::command();
        own_flags.build();
        launch_flags.build();
        let mut own = vec![super::value_name(&self).into()];
        let mut launch = Vec::new();
        let mut rest = arguments.iter();
        while let Some(argument) = rest.next() {
            let Some(typed) = TypedFlag::parse(argument) else {
                own.push(argument.clone());
                continue;
            };
            let (list, flag) = match (typed.exact_match(&own_flags), typed.matches(&launch_flags).pop()) {
                (None, Some(flag)) => (&mut launch, Some(flag)),
                (flag, _) => (&mut own, flag),
            };
            list.push(argument.clone());
            if flag.is_some_and(takes_value) && typed.attached.is_none() {
                list.extend(rest.next().cloned());
            }
        }
        (own, launch)
    }

    /// The arguments of a job whose ranks run `program`.
    pub fn launch_line(self, launch_flags: Vec<OsString>, program: Vec<OsString>) -> Vec<OsString> {
        let name = super::value_name(&self);
        let rank = ["--builtin", &name, "--no-python", "--", THIS_BINARY, RANK_ARGUMENT].map(OsString::from);
        [launch_flags, rank.into(), program].concat()
    }

    /// What to say in place of a verdict, if a rank that ends with this code has already explained itself.
    pub fn own_verdict(self, exit_code: i32) -> Option<&'static str> {
        (self == Builtin::Doctor && exit_code == DOCTOR_FOUND_FAULTS).then_some("the doctor has found a fault")
    }
}

/// The job's command as the user would say it.
pub fn command_line(options: &Options) -> String {
    let joined = |words: &[OsString]| words.join(" ".as_ref()).to_string_lossy().into_owned();
    match options.builtin {
        Some(_) => format!("rsrun {}", joined(options.command.get(2..).unwrap_or_default())),
        None => joined(&options.command),
    }
}
