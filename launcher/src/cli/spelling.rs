//! Rewrites a command line as torchrun accepts it into the one spelling that clap is told about.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use super::job_file::JobFile;
use super::options::{OWN_HEADING, Options};
use super::usage_error;
use crate::vars::Vars;

/// The flags of torchrun that have no `PET_` variable.
const WITHOUT_VARIABLE: [&str; 4] = ["help", "numa-binding", "logs-specs", "print-completion"];

/// Returns the program's name, the flags that `PET_` variables stand for, those of the job file, the typed ones,
/// all as `--name=value` and the later winning, then `--`, and the script and its arguments as they were.
pub fn canonical(arguments: &[OsString], vars: &Vars) -> Result<Vec<OsString>, clap::Error> {
    let mut command = Options::command();
    command.build();
    let (mut flags, mut given, mut job) = (Vec::new(), HashSet::new(), JobFile::default());
    let (mut rest, mut config) = (arguments.iter().peekable(), None);
    while let Some(argument) = rest.next_if(|argument| matches!(argument.as_bytes(), [b'-', _, ..])) {
        if argument == "--" {
            break;
        }
        let Some((flag, attached)) = identify(&command, argument)? else {
            // Clap has the better message, with a suggestion.
            return Ok(vec!["rsrun".into(), argument.clone()]);
        };
        let is_value = |next: &&OsString| !next.as_bytes().starts_with(b"--") || next.as_bytes().contains(&b' ');
        let value =
            attached.or_else(|| rest.next_if(|next| takes_value(flag) && is_value(next)).map(OsString::as_os_str));
        given.insert(flag.get_id());
        match value.filter(|_| name(flag) == "config") {
            Some(path) => (job, config) = (JobFile::load(Path::new(path), vars).map_err(usage_error)?, Some(path)),
            None => flags.push(spell(flag, value)),
        }
    }

    if let Some(path) = config.filter(|_| job.command.is_empty() && rest.peek().is_none()) {
        return Err(usage_error(format!("{} has no `command`, and no script follows it", path.display())));
    }
    given.extend(&job.given);
    let mut line = vec![OsString::from("rsrun")];
    for flag in command.get_arguments().filter(|flag| is_torchruns(flag) && !given.contains(flag.get_id())) {
        line.extend(from_variable(flag, vars)?);
    }
    line.extend(job.flags);
    line.extend(job.env.iter().map(|(name, value)| format!("--job-file-env={name}={value}").into()));
    line.extend(flags);
    line.push("--".into());
    if rest.peek().is_some() {
        line.extend(rest.cloned())
    } else {
        line.extend(job.command.into_iter().map(OsString::from))
    }
    Ok(line)
}

/// Finds the flag that an argument names, and the value attached to it.
fn identify<'a>(
    command: &'a Command,
    argument: &'a OsStr,
) -> Result<Option<(&'a Arg, Option<&'a OsStr>)>, clap::Error> {
    let Some(long) = argument.as_bytes().strip_prefix(b"--") else {
        let (letter, attached) = (argument.as_bytes()[1], &argument.as_bytes()[2..]);
        let attached =
            (!attached.is_empty()).then(|| OsStr::from_bytes(attached.strip_prefix(b"=").unwrap_or(attached)));
        return Ok(command
            .get_arguments()
            .find(|flag| flag.get_short() == Some(letter.into()))
            .map(|flag| (flag, attached)));
    };
    let mut parts = long.splitn(2, |&byte| byte == b'=');
    let typed = String::from_utf8_lossy(parts.next().unwrap_or_default()).replace('_', "-");
    let attached = parts.next().map(OsStr::from_bytes);

    let mut matches: Vec<&Arg> =
        command.get_arguments().filter(|flag| flag.get_long().is_some_and(|long| long.starts_with(&typed))).collect();
    if let Some(exact) = matches.iter().find(|flag| name(flag) == typed) {
        return Ok(Some((exact, attached)));
    }
    matches.retain(|flag| !flag.is_hide_set());
    // A prefix that is unique in torchrun stays so, whatever flags rsrun adds.
    if matches.iter().any(|flag| is_torchruns(flag)) {
        matches.retain(|flag| is_torchruns(flag));
    }
    if matches.len() > 1 {
        let names: Vec<String> = matches.iter().map(|flag| format!("--{}", name(flag))).collect();
        return Err(usage_error(format!("--{typed} could be {}", names.join(" or "))));
    }
    Ok(matches.pop().map(|flag| (flag, attached)))
}

fn from_variable(flag: &Arg, vars: &Vars) -> Result<Option<OsString>, clap::Error> {
    let variable = format!("PET_{}", name(flag).replace('-', "_").to_uppercase());
    if !vars.has(&variable) || WITHOUT_VARIABLE.contains(&name(flag)) {
        return Ok(None);
    }
    if !takes_value(flag) {
        let switch: Option<i64> = vars.number(&variable).map_err(usage_error)?;
        return Ok((switch != Some(0)).then(|| spell(flag, None)));
    }
    let argument = spell(flag, vars.raw(&variable));
    complaint_about(&argument)
        .map_or(Ok(Some(argument)), |complaint| Err(usage_error(format!("{variable}: {complaint}"))))
}

/// Tries a flag alone, so that a complaint can name where it came from: the user did not type it.
pub fn complaint_about(argument: &OsStr) -> Option<String> {
    let error = Options::command()
        .try_get_matches_from([OsStr::new("rsrun"), argument, OsStr::new("script")])
        .err()?
        .to_string();
    error.trim_start_matches("error: ").split("\n\n").next().map(String::from)
}

pub fn spell(flag: &Arg, value: Option<&OsStr>) -> OsString {
    let mut argument = OsString::from(format!("--{}", name(flag)));
    if let Some(value) = value {
        argument.extend([OsStr::new("="), value]);
    }
    argument
}

pub fn name(flag: &Arg) -> &str {
    flag.get_long().unwrap_or_default()
}

pub fn takes_value(flag: &Arg) -> bool {
    flag.get_action().takes_values()
}

fn is_torchruns(flag: &Arg) -> bool {
    !flag.is_positional() && flag.get_help_heading() != Some(OWN_HEADING) && name(flag) != "version"
}
