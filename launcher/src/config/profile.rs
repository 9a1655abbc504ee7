//! Site profiles: the settings that a kind of cluster calls for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rsrun_sys::Sysfs;

use super::values::InterfaceChoice;
use super::yaml::{YamlDocument, plain_key};
use crate::os::text_file;
use crate::os::vars::Vars;

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../configs/profiles/", $name, ".yaml")))),*] };
}

/// The first that matches is taken. The last is for a node that none matches.
const BUILT_IN: [(&str, &str); 5] = built_in!("aws-efa", "azure", "infiniband", "roce", "ethernet");

#[derive(Default)]
pub struct Profile {
    pub name: String,
    /// Each sysfs pattern must lead to a file with this text.
    conditions: Vec<(String, String)>,
    pub env: Vec<(String, String)>,
    pub interface: Option<InterfaceChoice>,
    /// How it came to be used.
    pub reason: String,
}

/// `wanted` is a profile's name or a file. Users' profiles come before the built-in ones.
pub fn choose(wanted: Option<&str>, vars: &Vars, sysfs: &Sysfs) -> Result<Profile> {
    let files = match wanted.map(Path::new) {
        Some(path) if path.components().count() > 1 || is_yaml(path) => return load(path).map(asked_for),
        _ => users_files(vars),
    };
    if let Some(wanted) = wanted {
        let file = files.iter().find(|path| stem(path).eq_ignore_ascii_case(wanted)).map(|path| load(path));
        let built_in = || BUILT_IN.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(parse_built_in);
        let Some(profile) = file.or_else(built_in) else {
            let names: Vec<String> =
                files.iter().map(|path| stem(path)).chain(BUILT_IN.map(|(name, _)| name.into())).collect();
            bail!("there is no profile {wanted}\nhint: --profile takes a file, or one of {}", names.join(", "));
        };
        return profile.map(asked_for);
    }
    let [specific @ .., fallback] = &BUILT_IN;
    for profile in files.iter().map(|path| load(path)).chain(specific.iter().map(parse_built_in)) {
        let profile = profile?;
        let holds = |(pattern, text): &(String, String)| {
            sysfs.read_all(pattern).iter().any(|found| found.eq_ignore_ascii_case(text))
        };
        if !profile.conditions.is_empty() && profile.conditions.iter().all(holds) {
            return Ok(Profile { reason: "it matches this node's sysfs".into(), ..profile });
        }
    }
    Ok(Profile { reason: "no other matches this node's sysfs".into(), ..parse_built_in(fallback)? })
}

fn asked_for(profile: Profile) -> Profile {
    Profile { reason: "--profile".into(), ..profile }
}

fn users_files(vars: &Vars) -> Vec<PathBuf> {
    let directories = vars.user_directory("XDG_CONFIG_HOME", ".config").into_iter().chain(["/etc/rsrun".into()]);
    let listings = directories.map(|directory| {
        let entries = fs::read_dir(directory.join("profiles")).into_iter().flatten().flatten();
        let mut files: Vec<PathBuf> =
            entries.map(|entry| entry.path()).filter(|path| is_yaml(path) && !stem(path).starts_with('.')).collect();
        files.sort();
        files
    });
    listings.flatten().collect()
}

fn is_yaml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml"))
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into()
}

fn load(path: &Path) -> Result<Profile> {
    parse(stem(path), &YamlDocument::parse(&path.display().to_string(), &text_file::read(path)?)?)
}

fn parse_built_in(&(name, text): &(&str, &str)) -> Result<Profile> {
    parse(name.into(), &YamlDocument::parse(name, text)?)
}

fn parse(name: String, document: &YamlDocument) -> Result<Profile> {
    let mut profile = Profile { name, ..Profile::default() };
    for (key, value) in &document.entries {
        match plain_key(key).as_str() {
            "match" => {
                let conditions = document.pairs_of(key, value)?.into_iter();
                profile.conditions =
                    conditions.map(|(path, text)| (path.trim_start_matches("/sys/").into(), text)).collect();
            }
            "env" => profile.env = document.variables_of(key, value)?,
            "interface" => {
                profile.interface =
                    Some(document.text_of(&[key], value)?.parse().map_err(|error| document.error(&[key], error))?)
            }
            _ => return Err(document.unknown_key(key, ["match", "env", "interface", "version"].into_iter())),
        }
    }
    Ok(profile)
}
