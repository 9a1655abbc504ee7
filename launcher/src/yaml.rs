//! Job files and profiles as trees of text. A value stays as it was typed, so `1.10` and `010` are not numbers.

use std::fmt;

use anyhow::{Error, Result, anyhow};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_yaml::Value;

/// Of both formats.
const VERSION: &str = "1";

pub enum Node {
    Empty,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

pub struct Document {
    name: String,
    text: String,
    /// All but `version`.
    pub entries: Vec<(String, Node)>,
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
        Some((key, value)) if crate::vars::is_name(&key.trim().replace('-', "_")) => format!("{indent}{key}: {value}"),
        _ => indent + content,
    }
}

impl Document {
    pub fn parse(name: &str, text: &str) -> Result<Document> {
        let text: String = text.split_inclusive('\n').map(with_plain_spaces).collect();
        let parse = || Shaped(&serde_yaml::from_str(&text)?).deserialize(serde_yaml::Deserializer::from_str(&text));
        let entries = match parse().map_err(|error| anyhow!("{name}: {error}"))? {
            Node::Map(entries) => entries,
            Node::Empty => Vec::new(),
            _ => return Err(anyhow!("{name} must consist of `key: value` lines")),
        };
        let mut document = Document { name: name.into(), text, entries };
        let mut seen = std::collections::HashSet::new();
        for (key, value) in &document.entries {
            if !seen.insert(plain_key(key)) {
                return Err(document.error(&[key], format!("`{}` is given twice", plain_key(key))));
            }
            if plain_key(key) == "version" && document.text_of(&[key], value)? != VERSION {
                return Err(document.error(&[key], format!("this rsrun reads version {VERSION} only")));
            }
        }
        document.entries.retain(|(key, _)| plain_key(key) != "version");
        Ok(document)
    }

    /// An error that names the line of the key at `path`.
    pub fn error(&self, path: &[&str], complaint: impl fmt::Display) -> Error {
        let found = Find(path).deserialize(serde_yaml::Deserializer::from_str(&self.text)).err();
        let line = found.and_then(|found| found.location()).map(|place| format!(", line {}", place.line()));
        anyhow!("{}{}: {complaint}", self.name, line.unwrap_or_default())
    }

    pub fn unknown_key<'a>(&self, key: &str, known: impl Iterator<Item = &'a str>) -> Error {
        let typed = plain_key(key);
        let closest = known.max_by(|a, b| strsim::jaro_winkler(a, &typed).total_cmp(&strsim::jaro_winkler(b, &typed)));
        self.error(&[key], format!("unknown key `{key}`\nhint: did you mean `{}`?", closest.unwrap_or_default()))
    }

    pub fn text_of(&self, path: &[&str], node: &Node) -> Result<String> {
        match node {
            Node::Empty => Ok(String::new()),
            Node::Text(text) if !text.contains('\0') => Ok(text.clone()),
            _ => Err(self.error(path, format!("`{}` takes a single value", path.join(".")))),
        }
    }

    /// A list's items, or a single value as the only one.
    pub fn items_of(&self, key: &str, node: &Node) -> Result<Vec<String>> {
        match node {
            Node::Empty => Ok(Vec::new()),
            Node::List(items) => items.iter().map(|item| self.text_of(&[key], item)).collect(),
            single => Ok(vec![self.text_of(&[key], single)?]),
        }
    }

    /// `name: value` lines, or a list of `name=value`.
    pub fn pairs_of(&self, key: &str, node: &Node) -> Result<Vec<(String, String)>> {
        if let Node::Map(entries) = node {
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

    pub fn variables_of(&self, key: &str, node: &Node) -> Result<Vec<(String, String)>> {
        let variables = self.pairs_of(key, node)?;
        match variables.iter().find(|(name, _)| !crate::vars::is_name(name)) {
            Some((name, _)) => Err(self.error(&[key, name], format!("{name:?} is not the name of a variable"))),
            None => Ok(variables),
        }
    }
}

/// Reads a node again, knowing its shape from a first reading. Only by asking for text does one get it unchanged.
struct Shaped<'a>(&'a Value);

impl<'de> DeserializeSeed<'de> for Shaped<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Node, D::Error> {
        match self.0 {
            Value::Null => IgnoredAny::deserialize(input).map(|_| Node::Empty),
            Value::Sequence(_) => input.deserialize_seq(self),
            Value::Mapping(_) => input.deserialize_map(self),
            Value::Tagged(tagged) => {
                Err(de::Error::custom(format!("a value that begins with {} needs quotes", tagged.tag)))
            }
            _ => String::deserialize(input).map(Node::Text),
        }
    }
}

impl<'de> Visitor<'de> for Shaped<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or `key: value` lines")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        // In a list, such as a command, `null` and `~` are words like any other.
        let word = Value::from("");
        let shapes =
            self.0.as_sequence().into_iter().flatten().map(|shape| if shape.is_null() { &word } else { shape });
        shapes
            .filter_map(|shape| items.next_element_seed(Shaped(shape)).transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let shapes = self.0.as_mapping().into_iter().flat_map(|mapping| mapping.values());
        let entries =
            shapes.filter_map(|shape| entries.next_entry_seed(std::marker::PhantomData, Shaped(shape)).transpose());
        entries.collect::<Result<_, _>>().map(Node::Map)
    }
}

/// Fails at the key with this path, because the parser tells a position only in an error.
#[derive(Clone, Copy)]
struct Find<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for Find<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Find<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        if self.0 == [key] { Err(E::custom("here")) } else { Ok(self.0.first() == Some(&key)) }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<bool, A::Error> {
        while let Some(on_the_path) = entries.next_key_seed(self)? {
            if on_the_path {
                return entries.next_value_seed(Find(&self.0[1..]));
            }
            entries.next_value::<IgnoredAny>()?;
        }
        Ok(false)
    }
}
