//! A job file: any option, the environment, the command, and what `rsrun submit` asks of Slurm.

use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use clap::{Arg, Command, CommandFactory, Id};

use super::options::Options;
use super::roles::RoleSpec;
use super::spelling::{complaint_about, name, spell, takes_value};
use super::yaml::{YamlDocument, YamlNode, plain_key};
use super::{accelerate, values};
use crate::os::text_file;
use crate::os::vars::{Vars, is_name};

/// Options that say what to do with a job, and so are no part of one.
const NOT_OF_A_JOB: [&str; 6] = ["config", "dry-run", "json", "print-completion", "print-include-dir", "print-manual"];
const SECTIONS: [&str; 5] = ["command", "roles", "slurm", "setup", "version"];
const ROLE_KEYS: [&str; 3] = ["command", "service", "wait-for"];
const PATHS: [&str; 7] = ["algo", "env-file", "log-dir", "hostfile", "metrics", "profile", "trace"];
const MAX_ROLES: usize = 64;

#[derive(Default)]
pub struct JobFile {
    /// As `--name=value`.
    pub flags: Vec<OsString>,
    /// The options that have a value, be it `false`.
    pub given: Vec<Id>,
    pub env: Vec<(String, String)>,
    pub command: Vec<String>,
    /// Options of `sbatch`, with their values if they take any.
    pub slurm: Vec<(String, Option<String>)>,
    /// Shell commands to run in the batch script before rsrun.
    pub setup: Vec<String>,
    pub roles: Vec<RoleSpec>,
}

impl JobFile {
    pub fn load(path: &Path, vars: &Vars) -> Result<JobFile> {
        let document = YamlDocument::parse(&path.display().to_string(), &text_file::read(path)?)?;
        let mut job = JobFile::default();
        if accelerate::is_its_file(&document) {
            job.apply(accelerate::read(&document, vars)?, &document)?;
            return Ok(job);
        }
        for (key, value) in &document.entries {
            match plain_key(key).as_str() {
                "setup" => job.setup = document.items_of(key, value)?,
                "slurm" => job.slurm = slurm_options(&document, key, value)?,
                "roles" => job.roles = roles(&document.section(key, value)?, vars)?,
                _ => job.take(&document, (key, value), &SECTIONS, vars)?,
            }
        }
        if let Some(role) = job.roles.iter().find(|role| role.command.is_empty() && job.command.is_empty()) {
            return Err(document.error(&["roles", &role.name], format!("role `{}` has no `command`", role.name)));
        }
        Ok(job)
    }

    /// An entry that a role may have too.
    fn take(
        &mut self,
        document: &YamlDocument,
        (key, value): (&str, &YamlNode),
        other_keys: &[&str],
        vars: &Vars,
    ) -> Result<()> {
        match plain_key(key).as_str() {
            "command" => {
                self.command = command(document, key, value)?;
                if let Some(script) = self.command.first_mut() {
                    *script = with_home(script, vars);
                }
            }
            "env" => self.env = document.variables_of(key, value)?,
            plain => {
                let known = || flags().map(name).chain(other_keys.iter().copied());
                let flag =
                    flags().find(|flag| name(flag) == plain).ok_or_else(|| document.unknown_key(key, known()))?;
                self.flags.extend(argument(document, key, value, flag, vars)?);
                if !matches!(value, YamlNode::Empty) {
                    self.given.push(flag.get_id().clone());
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, launch: accelerate::Launch, document: &YamlDocument) -> Result<()> {
        self.env = launch.env;
        for (option, value) in launch.flags {
            let argument = OsString::from(format!("--{option}={value}"));
            if let Some(complaint) = complaint_about(&argument) {
                return Err(document.error(&[], complaint));
            }
            self.flags.push(argument);
        }
        Ok(())
    }
}

fn flags<'a>() -> impl Iterator<Item = &'a Arg> {
    static COMMAND: LazyLock<Command> = LazyLock::new(Options::command);
    let is_of_a_job = |flag: &&Arg| !flag.is_positional() && !flag.is_hide_set() && !NOT_OF_A_JOB.contains(&name(flag));
    COMMAND.get_arguments().filter(is_of_a_job)
}

fn roles(section: &YamlDocument, vars: &Vars) -> Result<Vec<RoleSpec>> {
    ensure!(section.entries.len() <= MAX_ROLES, section.error(&[], format!("there are more than {MAX_ROLES} roles")));
    let mut roles = Vec::new();
    for (name, value) in &section.entries {
        if !is_name(&name.replace('-', "_")) {
            return Err(
                section.error(&[name], format!("{name:?} is not a role's name, which has letters, digits, - and _"))
            );
        }
        roles.push(role(name, &section.section(name, value)?, section, vars)?);
    }
    // A role can start once all that it waits for can.
    let mut startable: Vec<&str> = Vec::new();
    while let Some(next) = roles.iter().find(|role: &&RoleSpec| {
        !startable.contains(&role.name.as_str())
            && role.awaited.iter().all(|(other, _)| startable.contains(&other.as_str()))
    }) {
        startable.push(&next.name);
    }
    if let Some(stuck) = roles.iter().find(|role| !startable.contains(&role.name.as_str())) {
        return Err(
            section.error(&[&stuck.name], format!("`{}` can never start, since roles wait in a circle", stuck.name))
        );
    }
    Ok(roles)
}

fn role(name: &str, document: &YamlDocument, all: &YamlDocument, vars: &Vars) -> Result<RoleSpec> {
    let mut job = JobFile::default();
    let mut is_service = false;
    let mut awaited = Vec::new();
    for (key, value) in &document.entries {
        match plain_key(key).as_str() {
            "service" if matches!(value, YamlNode::Empty) => {}
            "service" => {
                is_service =
                    values::truth(&document.text_of(&[key], value)?).map_err(|error| document.error(&[key], error))?
            }
            "wait-for" => {
                for item in document.items_of(key, value)? {
                    let target = item.split_once(':').and_then(|(role, port)| {
                        let (known, _) = all.entries.iter().find(|(known, _)| plain_key(known) == plain_key(role))?;
                        Some((known.clone(), port.trim().parse().ok()?))
                    });
                    let complaint =
                        || document.error(&[key], format!("{item:?} is not ROLE:PORT, with a role of this file"));
                    awaited.push(target.ok_or_else(complaint)?);
                }
            }
            _ => job.take(document, (key, value), &ROLE_KEYS, vars)?,
        }
    }
    let flags = job.flags.iter().map(|flag| flag.to_string_lossy().into());
    let flags = flags.chain(job.env.iter().map(|(name, value)| format!("--job-file-env={name}={value}"))).collect();
    Ok(RoleSpec { name: name.into(), flags, command: job.command, is_service, awaited })
}

fn argument(document: &YamlDocument, key: &str, value: &YamlNode, flag: &Arg, vars: &Vars) -> Result<Option<OsString>> {
    let text = match value {
        YamlNode::Empty => return Ok(None),
        YamlNode::Map(_) => document
            .pairs_of(key, value)?
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join(","),
        _ => document.items_of(key, value)?.join(","),
    };
    if !takes_value(flag) {
        let on = values::truth(&text).map_err(|error| document.error(&[key], error))?;
        return Ok(on.then(|| spell(flag, None)));
    }
    let text = if PATHS.contains(&name(flag)) {
        text.split(',').map(|path| with_home(path, vars)).collect::<Vec<_>>().join(",")
    } else {
        text
    };
    let argument = spell(flag, Some(text.as_ref()));
    complaint_about(&argument).map_or(Ok(Some(argument)), |complaint| Err(document.error(&[key], complaint)))
}

/// A list of words, or one line that is split as a shell would, with nothing expanded.
fn command(document: &YamlDocument, key: &str, value: &YamlNode) -> Result<Vec<String>> {
    match (value, document.items_of(key, value)?) {
        (YamlNode::Text(line), _) if line.contains('\u{a0}') => {
            Err(document.error(&[key], "it has a no-break space\nhint: retype it; a list of words may hold one"))
        }
        (YamlNode::Text(line), _) => {
            shlex::split(&without_continuations(line)).ok_or_else(|| document.error(&[key], "a quote is not closed"))
        }
        (_, words) => Ok(words),
    }
}

/// Drops each backslash that only continues the line. YAML may have folded the line break after it into a space.
fn without_continuations(line: &str) -> String {
    let mut kept = String::new();
    let mut letters = line.chars();
    let mut quote = None;
    let mut is_between_words = true;
    while let Some(letter) = letters.next() {
        let rest = letters.as_str();
        let was_between_words = is_between_words;
        is_between_words = quote.is_none() && letter.is_ascii_whitespace();
        match (letter, quote) {
            ('\\', None) if was_between_words && rest.chars().next().is_none_or(|next| next.is_ascii_whitespace()) => {
                is_between_words = true;
            }
            ('\\', None | Some('"')) => kept.extend([letter].into_iter().chain(letters.next())),
            ('#', None) if was_between_words => {
                letters.find(|&letter| letter == '\n');
                is_between_words = true;
            }
            ('\'' | '"', _) if quote.is_none_or(|open| open == letter) => {
                quote = quote.xor(Some(letter));
                kept.push(letter);
            }
            _ => kept.push(letter),
        }
    }
    kept
}

fn slurm_options(document: &YamlDocument, key: &str, value: &YamlNode) -> Result<Vec<(String, Option<String>)>> {
    let mut options = Vec::new();
    for (typed, value) in document.pairs_of(key, value)? {
        let option = plain_key(&typed);
        if option.len() < 2 || !option.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-') {
            return Err(document.error(&[key, &typed], format!("{typed:?} is not a long option of sbatch")));
        }
        if value.contains(char::is_control) {
            return Err(document.error(&[key, &typed], format!("the value of `{typed}` must be one line")));
        }
        match value.to_lowercase().as_str() {
            "false" | "no" | "off" => {}
            // sbatch would take the next option for this one's value.
            "" => {
                return Err(
                    document.error(&[key, &typed], format!("`{typed}` needs a value, or `true` if it takes none"))
                );
            }
            "true" | "yes" | "on" => options.push((option, None)),
            _ => options.push((option, Some(value))),
        }
    }
    Ok(options)
}

/// No shell has seen the path.
fn with_home(path: &str, vars: &Vars) -> String {
    path.strip_prefix("~/").zip(vars.text("HOME")).map_or(path.into(), |(rest, home)| format!("{home}/{rest}"))
}
