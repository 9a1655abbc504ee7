//! Rewrites a command line as torchrun accepts it into the one spelling that clap is told about.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use super::job_file::JobFile;
use super::options::{OWN_HEADING, Options};
use super::roles::ROLE_FLAG;
use super::{env_file, usage_error};
use crate::os::vars::Vars;

/// The flags of torchrun that have no `PET_` variable.
const WITHOUT_VARIABLE: [&str; 4] = ["help", "numa-binding", "logs-specs", "print-completion"];

/// Returns the program's name, the flags that `PET_` variables stand for, those of the job file, the typed ones,
/// all as `--name=value` and the later winning, then `--`, and the script and its arguments as they were.
pub fn canonical(arguments: &[OsString], vars: &Vars) -> Result<Vec<OsString>, clap::Error> {
    let mut command = Options::command();
    command.build();
    let mut flags = Vec::new();
    let mut given = HashSet::new();
    let mut job = JobFile::default();
    let mut config = None;
    let mut rest = arguments.iter().peekable();
    while let Some(argument) = rest.next_if(|argument| matches!(argument.as_bytes(), [b'-', _, ..])) {
        let Some(typed) = TypedFlag::parse(argument) else { break };
        let Some(flag) = typed.identify(&command)? else {
            // Clap has the better message, with a suggestion.
            return Ok(vec!["rsrun".into(), argument.clone()]);
        };
        let is_value = |next: &&OsString| !next.as_bytes().starts_with(b"--") || next.as_bytes().contains(&b' ');
        let value = typed
            .attached
            .or_else(|| rest.next_if(|next| takes_value(flag) && is_value(next)).map(OsString::as_os_str));
        given.insert(flag.get_id());
        match value.filter(|_| name(flag) == "config") {
            Some(path) => (job, config) = (JobFile::load(Path::new(path), vars).map_err(usage_error)?, Some(path)),
            None => flags.push(spell(flag, value)),
        }
    }

    if let Some(path) = config.filter(|_| job.command.is_empty() && job.roles.is_empty() && rest.peek().is_none()) {
        return Err(usage_error(format!("{} has no `command`, and no script follows it", path.display())));
    }
    given.extend(&job.given);
    let mut line = vec![OsString::from("rsrun")];
    for flag in command.get_arguments().filter(|flag| is_torchruns(flag) && !given.contains(flag.get_id())) {
        line.extend(from_variable(flag, vars)?);
    }
    line.extend(job.flags);
    line.extend(job.env.iter().map(|(name, value)| format!("--job-file-env={name}={value}").into()));
    line.extend(job.roles.iter().map(|role| format!("{ROLE_FLAG}{}", serde_json::json!(role)).into()));
    line.extend(flags);
    let mut line = with_env_files_read(line)?;
    line.push("--".into());
    if rest.peek().is_some() {
        line.extend(rest.cloned())
    } else {
        line.extend(job.command.into_iter().map(OsString::from))
    }
    Ok(line)
}

/// Other nodes may not see the files.
fn with_env_files_read(flags: Vec<OsString>) -> Result<Vec<OsString>, clap::Error> {
    let mut line = Vec::new();
    for flag in flags {
        let Some(path) = flag.as_bytes().strip_prefix(b"--env-file=") else {
            line.push(flag);
            continue;
        };
        let variables = env_file::read(Path::new(OsStr::from_bytes(path))).map_err(usage_error)?;
        line.extend(variables.iter().map(|(name, value)| format!("--env={name}={value}").into()));
    }
    Ok(line)
}

/// An argument that begins with a dash.
pub struct TypedFlag<'a> {
    name: TypedName,
    /// The value in the same argument.
    pub attached: Option<&'a OsStr>,
}

enum TypedName {
    Short(char),
    /// With dashes for underscores.
    Long(String),
}

impl<'a> TypedFlag<'a> {
    pub fn parse(argument: &'a OsStr) -> Option<TypedFlag<'a>> {
        match argument.as_bytes() {
            b"--" => None,
            [b'-', b'-', long @ ..] => {
                let mut parts = long.splitn(2, |&byte| byte == b'=');
                let name = String::from_utf8_lossy(parts.next()?).replace('_', "-");
                Some(TypedFlag { name: TypedName::Long(name), attached: parts.next().map(OsStr::from_bytes) })
            }
            [b'-', letter, rest @ ..] => {
                let attached = (!rest.is_empty()).then(|| OsStr::from_bytes(rest.strip_prefix(b"=").unwrap_or(rest)));
                Some(TypedFlag { name: TypedName::Short((*letter).into()), attached })
            }
            _ => None,
        }
    }

    pub fn exact_match<'c>(&self, command: &'c Command) -> Option<&'c Arg> {
        command.get_arguments().find(|flag| match &self.name {
            TypedName::Short(letter) => flag.get_short() == Some(*letter),
            TypedName::Long(typed) => flag.get_long().is_some_and(|long| long.replace('_', "-") == *typed),
        })
    }

    /// The launch flag of this name, or else those that begin with it.
    pub fn matches<'c>(&self, command: &'c Command) -> Vec<&'c Arg> {
        let exact = self.exact_match(command);
        let (TypedName::Long(typed), None) = (&self.name, exact) else { return Vec::from_iter(exact) };
        let begins_so =
            |flag: &&Arg| flag.get_long().is_some_and(|long| long.starts_with(typed)) && !flag.is_hide_set();
        let mut matches: Vec<&Arg> = command.get_arguments().filter(begins_so).collect();
        // A prefix that is unique in torchrun stays so, whatever flags rsrun adds.
        if matches.iter().any(|flag| is_torchruns(flag)) {
            matches.retain(|flag| is_torchruns(flag));
        }
        matches
    }

    fn identify<'c>(&self, command: &'c Command) -> Result<Option<&'c Arg>, clap::Error> {
        let mut matches = self.matches(command);
        if let (TypedName::Long(typed), 2..) = (&self.name, matches.len()) {
            let names: Vec<String> = matches.iter().map(|flag| format!("--{}", name(flag))).collect();
            return Err(usage_error(format!("--{typed} could be {}", names.join(" or "))));
        }
        Ok(matches.pop())
    }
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
