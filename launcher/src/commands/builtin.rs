//! Runs a subcommand as a job whose ranks are this binary. They find each other with `rsrun_comm::Group::join_job`.

use std::ffi::OsString;

use anyhow::Result;
use clap::Parser;

use super::run;
use crate::config;
use crate::config::builtin::Builtin;
use crate::os::vars::Vars;

/// `arguments` follow the subcommand's name, and mix the flags of `Own` with those of a launch. Bad usage, help and
/// a complaint from `check` come before any rank starts.
pub fn launch<Own: Parser>(
    builtin: Builtin,
    arguments: &[OsString],
    vars: Vars,
    check: fn(&Own) -> Result<()>,
) -> Result<i32> {
    let (program, launch_flags) = builtin.separate(Own::command(), arguments);
    check(&Own::parse_from(&program)).unwrap_or_else(|complaint| config::usage_error(complaint).exit());
    let line = builtin.launch_line(launch_flags, program);
    let options = config::parse_launch(&line, &vars).unwrap_or_else(|error| error.exit());
    run::start_job(options, vars)
}
