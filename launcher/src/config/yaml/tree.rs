//! Reads YAML into a tree whose values are text as it was typed.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// With each alias counted as what it stands for.
const MAX_MEBIBYTES: usize = 16;
const MAX_VALUES: usize = 250_000;
/// That of `roles.trainer.env.NAME`.
const LONGEST_PATH: usize = 4;
const MERGE_KEY: &str = "<<";

#[derive(Clone)]
pub enum YamlNode {
    Empty,
    Text(String),
    List(Vec<YamlNode>),
    Map(Vec<(String, YamlNode)>),
}

/// Where the keys are in the text, by their paths.
pub type KeyOffsets = Vec<(Vec<String>, usize)>;

pub fn read(text: &str) -> Result<(YamlNode, KeyOffsets), serde_yaml::Error> {
    let source = YamlSource { text, values: Cell::new(0), bytes: Cell::new(0), keys: RefCell::default() };
    let reader = NodeReader { source: &source, path: &[], key: "" };
    let root = reader.deserialize(serde_yaml::Deserializer::from_str(text))?;
    Ok((root, source.keys.into_inner()))
}

struct YamlSource<'a> {
    text: &'a str,
    /// How much has been read.
    values: Cell<usize>,
    bytes: Cell<usize>,
    keys: RefCell<KeyOffsets>,
}

impl YamlSource<'_> {
    fn count<E: de::Error>(&self, length: usize) -> Result<(), E> {
        self.values.update(|values| values + 1);
        self.bytes.update(|bytes| bytes + length);
        if self.values.get() > MAX_VALUES {
            return Err(E::custom(format!("with its aliases written out, the file has more than {MAX_VALUES} values")));
        }
        if self.bytes.get() > MAX_MEBIBYTES << 20 {
            return Err(E::custom(format!(
                "with its aliases written out, the file is larger than {MAX_MEBIBYTES} MiB"
            )));
        }
        Ok(())
    }

    fn keep<E: de::Error>(&self, text: &str) -> Result<YamlNode, E> {
        self.count(text.len()).map(|()| YamlNode::Text(text.into()))
    }

    /// serde_yaml lends out a part of the text for each scalar that has no escapes.
    fn offset_of(&self, part: &str) -> Option<usize> {
        part.as_ptr().addr().checked_sub(self.text.as_ptr().addr()).filter(|&offset| offset <= self.text.len())
    }

    /// The scalar that follows the key or the anchor which ends at `offset`.
    fn word_after(&self, offset: usize) -> Option<&str> {
        let rest = self.text[offset..].split(['\n', '\r']).filter_map(|line| line.split('#').next());
        let mut words = rest.flat_map(|line| line.split([' ', '\t', ':', ',', '}', ']', '"', '\'']));
        let word = words.find(|word| !word.is_empty() && !word.starts_with(['&', '!']))?;
        let Some(name) = word.strip_prefix('*') else { return Some(word) };
        let anchor = format!("&{name}");
        let mut ends = self.text[..offset].rmatch_indices(&anchor).map(|(start, _)| start + anchor.len());
        let end = ends.find(|&end| end < offset && self.text[end..].starts_with(char::is_whitespace))?;
        self.word_after(end)
    }
}

/// Unless it has escapes, it is a part of the text.
#[derive(Deserialize)]
#[serde(transparent)]
struct Word<'a>(#[serde(borrow)] Cow<'a, str>);

/// Reads the value of `key`, which `path` ends with.
#[derive(Clone, Copy)]
struct NodeReader<'a> {
    source: &'a YamlSource<'a>,
    path: &'a [String],
    key: &'a str,
}

impl NodeReader<'_> {
    /// Of a value that may also be a list, serde_yaml gives a number's worth, and `1.10` would become `1.1`.
    fn as_typed<E: de::Error>(self, value: impl ToString) -> Result<YamlNode, E> {
        let typed = self.source.offset_of(self.key).and_then(|key| self.source.word_after(key + self.key.len()));
        self.source.keep(typed.unwrap_or(&value.to_string()))
    }

    /// In a list, such as a command, `null` and `~` are words like any other.
    fn next_word<'de, A: SeqAccess<'de>>(self, items: &mut A) -> Result<Option<YamlNode>, A::Error> {
        let Some(Word(word)) = items.next_element()? else { return Ok(None) };
        // A reader of text is not told of a tag.
        let before = &self.source.text[..self.source.offset_of(&word).unwrap_or(0)];
        let previous = before.trim_end_matches(' ').rsplit([' ', '\n', '\r', '[', ',']).next().unwrap_or_default();
        if previous.starts_with('!') && !previous.starts_with("!!") {
            return Err(needs_quotes(previous));
        }
        self.source.keep(&word).map(Some)
    }
}

fn needs_quotes<E: de::Error>(tag: &str) -> E {
    E::custom(format!("a value that begins with !{} needs quotes", tag.trim_start_matches('!')))
}

impl<'de> DeserializeSeed<'de> for NodeReader<'_> {
    type Value = YamlNode;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<YamlNode, D::Error> {
        // As in Compose files, a key that begins with `x-` only holds something for an alias to name.
        if self.path.len() == 1 && super::plain_key(self.key).starts_with("x-") {
            return IgnoredAny::deserialize(input).map(|_| YamlNode::Empty);
        }
        input.deserialize_any(self)
    }
}

macro_rules! visit_as_typed {
    ($($method:ident($scalar:ty)),*) => {$(
        fn $method<E: de::Error>(self, value: $scalar) -> Result<YamlNode, E> {
            self.as_typed(value)
        }
    )*};
}

impl<'de> Visitor<'de> for NodeReader<'_> {
    type Value = YamlNode;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    visit_as_typed!(visit_bool(bool), visit_f64(f64), visit_i64(i64), visit_u64(u64));
    visit_as_typed!(visit_i128(i128), visit_u128(u128));

    fn visit_none<E: de::Error>(self) -> Result<YamlNode, E> {
        self.visit_unit()
    }

    fn visit_unit<E: de::Error>(self) -> Result<YamlNode, E> {
        Ok(YamlNode::Empty)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<YamlNode, E> {
        self.source.keep(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<YamlNode, A::Error> {
        let mut nodes = Vec::new();
        loop {
            self.source.count(0)?;
            let item = if self.key == MERGE_KEY { items.next_element_seed(self) } else { self.next_word(&mut items) };
            let Some(node) = item? else { return Ok(YamlNode::List(nodes)) };
            nodes.push(node);
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<YamlNode, A::Error> {
        let mut nodes = Vec::new();
        let mut seen = HashSet::new();
        while let Some(Word(key)) = entries.next_key()? {
            self.source.count(key.len())?;
            if !seen.insert(key.clone()) {
                return Err(de::Error::custom(format!("`{key}` is given twice in the entries that begin")));
            }
            let mut path = self.path.to_vec();
            if key != MERGE_KEY && path.len() < LONGEST_PATH {
                path.push(key.to_string());
                self.source.count(path.iter().map(String::len).sum())?;
                if let Some(offset) = self.source.offset_of(&key) {
                    self.source.keys.borrow_mut().push((path.clone(), offset));
                }
            }
            let value = entries.next_value_seed(NodeReader { source: self.source, path: &path, key: &key })?;
            nodes.push((key.into_owned(), value));
        }
        merge(nodes)
    }

    /// A value with a tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<YamlNode, A::Error> {
        let (tag, _): (String, _) = tagged.variant()?;
        Err(needs_quotes(&tag))
    }
}

/// Puts what a merge key names in its place. A map's own keys win, and then those of the first that is named.
fn merge<E: de::Error>(mut entries: Vec<(String, YamlNode)>) -> Result<YamlNode, E> {
    let Some(index) = entries.iter().position(|(key, _)| key == MERGE_KEY) else { return Ok(YamlNode::Map(entries)) };
    let sources = match entries.remove(index).1 {
        YamlNode::List(sources) => sources,
        source => vec![source],
    };
    // An option may be spelt with dashes or underscores. The case counts, as it does between variables.
    let identity = |key: &str| key.trim_start_matches('-').replace('_', "-");
    let mut seen: HashSet<String> = entries.iter().map(|(key, _)| identity(key)).collect();
    let mut merged = Vec::new();
    for source in sources {
        let YamlNode::Map(its) = source else {
            return Err(E::custom("`<<` takes `key: value` lines, or a list of those"));
        };
        merged.extend(its.into_iter().filter(|(key, _)| seen.insert(identity(key))));
    }
    merged.extend(entries);
    Ok(YamlNode::Map(merged))
}
