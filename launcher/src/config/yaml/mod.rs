//! Job files and profiles as trees of text. A value stays as it was typed, so `1.10` and `010` are not numbers.

mod tree;

use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use anyhow::{Error, Result, anyhow, ensure};

use tree::KeyOffsets;
pub use tree::YamlNode;

/// Of both formats.
const VERSION: &str = "1";
/// The parser's time grows with the square of the depth, and it has no limit of its own until it has read all.
const MAX_OPEN_BRACKETS: usize = 128;

pub struct YamlDocument {
    name: String,
    text: Rc<str>,
    keys: Rc<KeyOffsets>,
    /// The keys that lead to these entries.
    path: Vec<String>,
    /// All but `version`.
    pub entries: Vec<(String, YamlNode)>,
}

/// Keys may be typed in any case, and with underscores or the dashes of a flag.
pub fn plain_key(key: &str) -> String {
    key.trim().trim_start_matches('-').replace(['_', ' '], "-").to_lowercase()
}

/// YAML forbids indenting with tabs, and a no-break space after a key, which comes with text from a web page.
fn with_plain_spaces(line: &str) -> String {
    let content = line.trim_start_matches(['\t', '\u{a0}']);
    let indent = line[..line.len() - content.len()].replace('\t', "    ").replace('\u{a0}', " ");
    match content.split_once(":\u{a0}") {
        Some((key, value)) if crate::os::vars::is_name(&key.trim().replace('-', "_")) => {
            format!("{indent}{key}: {value}")
        }
        _ => indent + content,
    }
}

/// Brackets in quotes and comments count too, since only the parser can tell them from the others.
fn check_brackets(name: &str, text: &str) -> Result<()> {
    let mut open = 0usize;
    for (index, line) in text.lines().enumerate() {
        for letter in line.bytes() {
            open = (open + usize::from(b"[{".contains(&letter))).saturating_sub(b"]}".contains(&letter).into());
            ensure!(
                open <= MAX_OPEN_BRACKETS,
                "{name}, line {}: more than {MAX_OPEN_BRACKETS} brackets are open",
                index + 1
            );
        }
    }
    Ok(())
}

impl YamlDocument {
    pub fn parse(name: &str, text: &str) -> Result<YamlDocument> {
        let text: String = text.split_inclusive('\n').map(with_plain_spaces).collect();
        ensure!(!text.trim_start().starts_with("```"), "{name} begins with Markdown's ```\nhint: remove those lines");
        check_brackets(name, &text)?;
        let (root, keys) = tree::read(&text).map_err(|error| anyhow!("{name}: {error}"))?;
        let entries = match root {
            YamlNode::Map(entries) => entries,
            YamlNode::Empty => Vec::new(),
            _ => return Err(anyhow!("{name} must consist of `key: value` lines")),
        };
        let mut document =
            YamlDocument { name: name.into(), text: text.into(), keys: keys.into(), path: Vec::new(), entries };
        document.check_for_repeats()?;
        for (key, value) in &document.entries {
            if plain_key(key) == "version" && document.text_of(&[key], value)? != VERSION {
                return Err(document.error(&[key], format!("this rsrun reads version {VERSION} only")));
            }
        }
        document.entries.retain(|(key, _)| plain_key(key) != "version" && !plain_key(key).starts_with("x-"));
        Ok(document)
    }

    /// The entries below one key, as a document of their own.
    pub fn section(&self, key: &str, node: &YamlNode) -> Result<YamlDocument> {
        let entries = match node {
            YamlNode::Map(entries) => entries.clone(),
            YamlNode::Empty => Vec::new(),
            _ => return Err(self.error(&[key], format!("`{key}` takes indented `name: value` lines"))),
        };
        let path = [&self.path[..], &[key.into()]].concat();
        let section =
            YamlDocument { name: self.name.clone(), text: self.text.clone(), keys: self.keys.clone(), path, entries };
        section.check_for_repeats().map(|()| section)
    }

    fn check_for_repeats(&self) -> Result<()> {
        let mut seen = HashSet::new();
        match self.entries.iter().find(|(key, _)| !seen.insert(plain_key(key))) {
            Some((key, _)) => Err(self.error(&[key], format!("`{}` is given twice", plain_key(key)))),
            None => Ok(()),
        }
    }

    /// An error that names the line of the key at `path`.
    pub fn error(&self, path: &[&str], complaint: impl fmt::Display) -> Error {
        let is_meant = |its: &[String]| its.strip_prefix(&self.path[..]).is_some_and(|rest| rest == path);
        let offset = self.keys.iter().find(|(its, _)| is_meant(its)).map(|(_, offset)| *offset);
        let line = offset.map(|offset| format!(", line {}", self.text[..offset].matches('\n').count() + 1));
        anyhow!("{}{}: {complaint}", self.name, line.unwrap_or_default())
    }

    pub fn unknown_key<'a>(&self, key: &str, known: impl Iterator<Item = &'a str>) -> Error {
        let typed = plain_key(key);
        if self.text.lines().any(|line| line.strip_prefix(key).is_some_and(|rest| rest.starts_with(": &"))) {
            return self
                .error(&[key], format!("unknown key `{key}`\nhint: if it only holds an anchor, call it `x-{key}`"));
        }
        let closest = known.max_by(|a, b| strsim::jaro_winkler(a, &typed).total_cmp(&strsim::jaro_winkler(b, &typed)));
        self.error(&[key], format!("unknown key `{key}`\nhint: did you mean `{}`?", closest.unwrap_or_default()))
    }

    pub fn text_of(&self, path: &[&str], node: &YamlNode) -> Result<String> {
        match node {
            YamlNode::Empty => Ok(String::new()),
            YamlNode::Text(text) if !text.contains('\0') => Ok(text.clone()),
            _ => Err(self.error(path, format!("`{}` takes a single value", path.join(".")))),
        }
    }

    /// A list's items, or a single value as the only one.
    pub fn items_of(&self, key: &str, node: &YamlNode) -> Result<Vec<String>> {
        match node {
            YamlNode::Empty => Ok(Vec::new()),
            YamlNode::List(items) => items.iter().map(|item| self.text_of(&[key], item)).collect(),
            single => Ok(vec![self.text_of(&[key], single)?]),
        }
    }

    /// `name: value` lines, or a list of `name=value`.
    pub fn pairs_of(&self, key: &str, node: &YamlNode) -> Result<Vec<(String, String)>> {
        if let YamlNode::Map(entries) = node {
            return entries
                .iter()
                .map(|(name, value)| Ok((name.clone(), self.text_of(&[key, name], value)?)))
                .collect();
        }
        let pairs = self
            .items_of(key, node)?
            .into_iter()
            .map(|item| item.split_once('=').map(|(name, value)| (name.into(), value.into())));
        pairs
            .collect::<Option<_>>()
            .ok_or_else(|| self.error(&[key], format!("`{key}` takes indented `name: value` lines")))
    }

    pub fn variables_of(&self, key: &str, node: &YamlNode) -> Result<Vec<(String, String)>> {
        let variables = self.pairs_of(key, node)?;
        match variables.iter().find(|(name, _)| !crate::os::vars::is_name(name)) {
            Some((name, _)) => Err(self.error(&[key, name], format!("{name:?} is not the name of a variable"))),
            None => Ok(variables),
        }
    }
}
