//! A job file: any option, the environment, the command, and what `rsrun submit` asks of Slurm.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use clap::{Arg, CommandFactory, Id};

use super::options::Options;
use super::spelling::{complaint_about, name, spell, takes_value};
use super::values;
use super::yaml::{Document, YamlNode, plain_key};
use crate::os::text_file;
use crate::os::vars::Vars;

/// Options that say what to do with a job, and so are no part of one.
const NOT_OF_A_JOB: [&str; 7] =
    ["builtin", "config", "dry-run", "json", "print-completion", "print-manual", "job-file-env"];
const SECTIONS: [&str; 4] = ["command", "slurm", "setup", "version"];
const PATHS: [&str; 6] = ["algo", "log-dir", "hostfile", "metrics", "profile", "trace"];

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
}

impl JobFile {
    pub fn load(path: &Path, vars: &Vars) -> Result<JobFile> {
        let document = Document::parse(&path.display().to_string(), &text_file::read(path)?)?;
        let options = Options::command();
        let flags =
            || options.get_arguments().filter(|flag| !flag.is_positional() && !NOT_OF_A_JOB.contains(&name(flag)));
        let mut job = JobFile::default();
        for (key, value) in &document.entries {
            match plain_key(key).as_str() {
                "command" => job.command = command(&document, key, value)?,
                "env" => job.env = document.variables_of(key, value)?,
                "setup" => job.setup = document.items_of(key, value)?,
                "slurm" => job.slurm = slurm_options(&document, key, value)?,
                plain => {
                    let flag = flags().find(|flag| name(flag) == plain);
                    let flag = flag.ok_or_else(|| document.unknown_key(key, flags().map(name).chain(SECTIONS)))?;
                    job.flags.extend(argument(&document, key, value, flag, vars)?);
                    if !matches!(value, YamlNode::Empty) {
                        job.given.push(flag.get_id().clone());
                    }
                }
            }
        }
        if let Some(script) = job.command.first_mut() {
            *script = with_home(script, vars);
        }
        Ok(job)
    }
}

fn argument(document: &Document, key: &str, value: &YamlNode, flag: &Arg, vars: &Vars) -> Result<Option<OsString>> {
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
fn command(document: &Document, key: &str, value: &YamlNode) -> Result<Vec<String>> {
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
        let (rest, was_between_words) = (letters.as_str(), is_between_words);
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

fn slurm_options(document: &Document, key: &str, value: &YamlNode) -> Result<Vec<(String, Option<String>)>> {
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
