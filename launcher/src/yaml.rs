//! Job files and profiles as trees of text. A value stays as it was typed, so `1.10` and `010` are not numbers.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use anyhow::{Error, Result, anyhow, ensure};
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, EnumAccess, IgnoredAny, MapAccess, SeqAccess, VariantAccess,
    Visitor,
};
use serde_yaml::Value;

/// Of both formats.
const VERSION: &str = "1";
/// The parser's time grows with the square of the depth, and it has no limit of its own until it has read all.
const MAX_OPEN_BRACKETS: usize = 128;
/// With each alias counted as what it stands for.
const MAX_MEBIBYTES: usize = 16;
const MAX_VALUES: usize = 250_000;
const MERGE_KEY: &str = "<<";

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

impl Document {
    pub fn parse(name: &str, text: &str) -> Result<Document> {
        let text: String = text.split_inclusive('\n').map(with_plain_spaces).collect();
        ensure!(!text.trim_start().starts_with("```"), "{name} begins with Markdown's ```\nhint: remove those lines");
        check_brackets(name, &text)?;
        let input = || serde_yaml::Deserializer::from_str(&text);
        let parse = || {
            Measure(&Size::default()).deserialize(input())?;
            Shaped(&Value::deserialize(input())?, &Size::default()).deserialize(input())
        };
        let entries = match parse().map_err(|error| anyhow!("{name}: {error}"))? {
            Node::Map(entries) => entries,
            Node::Empty => Vec::new(),
            _ => return Err(anyhow!("{name} must consist of `key: value` lines")),
        };
        let mut document = Document { name: name.into(), text, entries };
        let mut seen = HashSet::new();
        for (key, value) in &document.entries {
            if !seen.insert(plain_key(key)) {
                return Err(document.error(&[key], format!("`{}` is given twice", plain_key(key))));
            }
            if plain_key(key) == "version" && document.text_of(&[key], value)? != VERSION {
                return Err(document.error(&[key], format!("this rsrun reads version {VERSION} only")));
            }
        }
        // As in Compose files, a key that begins with `x-` only holds something for an alias to name.
        document.entries.retain(|(key, _)| plain_key(key) != "version" && !plain_key(key).starts_with("x-"));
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
        if self.text.lines().any(|line| line.strip_prefix(key).is_some_and(|rest| rest.starts_with(": &"))) {
            return self
                .error(&[key], format!("unknown key `{key}`\nhint: if it only holds an anchor, call it `x-{key}`"));
        }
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

/// How much has been read, in values and bytes.
#[derive(Default)]
struct Size(Cell<(usize, usize)>);

impl Size {
    fn add<E: de::Error>(&self, length: usize) -> Result<(), E> {
        self.0.update(|(values, bytes)| (values + 1, bytes + length));
        match self.0.get() {
            (values, _) if values > MAX_VALUES => {
                Err(E::custom(format!("with its aliases written out, the file has more than {MAX_VALUES} values")))
            }
            (_, bytes) if bytes > MAX_MEBIBYTES << 20 => {
                Err(E::custom(format!("with its aliases written out, the file is larger than {MAX_MEBIBYTES} MiB")))
            }
            _ => Ok(()),
        }
    }
}

/// Follows every alias and keeps nothing, so that a file which is too large is refused before it takes memory.
#[derive(Clone, Copy)]
struct Measure<'a>(&'a Size);

impl<'de> DeserializeSeed<'de> for Measure<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! measure_scalars {
    ($($method:ident($($scalar:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $scalar)?) -> Result<(), E> {
            self.0.add(0)
        }
    )*};
}

impl<'de> Visitor<'de> for Measure<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    measure_scalars!(visit_none(), visit_unit(), visit_bool(bool), visit_f64(f64));
    measure_scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.0.add(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        self.0.add(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        self.0.add(0)
    }

    /// A value with a tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}

/// Puts what a merge key names in its place. A map's own keys win, and then those of the first that is named.
fn merge<E: de::Error>(mut entries: Vec<(String, Node)>) -> Result<Node, E> {
    let Some(index) = entries.iter().position(|(key, _)| key == MERGE_KEY) else { return Ok(Node::Map(entries)) };
    let sources = match entries.remove(index).1 {
        Node::List(sources) => sources,
        source => vec![source],
    };
    // An option may be spelt with dashes or underscores. The case counts, as it does between variables.
    let identity = |key: &str| key.trim_start_matches('-').replace('_', "-");
    let mut seen: HashSet<String> = entries.iter().map(|(key, _)| identity(key)).collect();
    let mut merged = Vec::new();
    for source in sources {
        let Node::Map(its) = source else { return Err(E::custom("`<<` takes `key: value` lines, or a list of those")) };
        merged.extend(its.into_iter().filter(|(key, _)| seen.insert(identity(key))));
    }
    merged.extend(entries);
    Ok(Node::Map(merged))
}

/// Reads a node again, knowing its shape from a first reading. Only by asking for text does one get it unchanged.
struct Shaped<'a>(&'a Value, &'a Size);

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
            // A number's length shows only now.
            _ => String::deserialize(input).and_then(|text| self.1.add(text.len()).map(|()| Node::Text(text))),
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
            .filter_map(|shape| items.next_element_seed(Shaped(shape, self.1)).transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let shapes = self.0.as_mapping().into_iter().flat_map(|mapping| mapping.values());
        let entries = shapes
            .filter_map(|shape| entries.next_entry_seed(std::marker::PhantomData, Shaped(shape, self.1)).transpose());
        merge(entries.collect::<Result<_, _>>()?)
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
