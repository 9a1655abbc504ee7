//! Reads YAML into a tree whose values are text as it was typed.
//!
//! serde_yaml gives a number's text only to a reader that asks for text, and asking fails for a list. So a first
//! reading takes the shape, which is all that it keeps, and the second the text.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// With each alias counted as what it stands for.
const MAX_MEBIBYTES: usize = 16;
const MAX_VALUES: usize = 250_000;
const MERGE_KEY: &str = "<<";

pub enum YamlNode {
    Empty,
    Text(String),
    List(Vec<YamlNode>),
    Map(Vec<(String, YamlNode)>),
}

/// Where the keys of the first two levels are in the text, by their paths.
pub type KeyOffsets = Vec<(Vec<String>, usize)>;

pub fn read(text: &str) -> Result<(YamlNode, KeyOffsets), serde_yaml::Error> {
    let input = || serde_yaml::Deserializer::from_str(text);
    let shape = ShapeReader(&Size::default()).deserialize(input())?;
    let reading = Reading { text, size: Size::default(), keys: RefCell::default() };
    let root = TextReader { shape: &shape, path: Some(Vec::new()), reading: &reading }.deserialize(input())?;
    Ok((root, reading.keys.into_inner()))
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

enum Shape {
    Null,
    Scalar,
    List(Vec<Shape>),
    /// Of the values.
    Map(Vec<Shape>),
}

/// Follows every alias, so that a file which is too large is refused before it takes memory.
#[derive(Clone, Copy)]
struct ShapeReader<'a>(&'a Size);

impl<'de> DeserializeSeed<'de> for ShapeReader<'_> {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Shape, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! visit_as {
    ($shape:expr, $($method:ident($($scalar:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $scalar)?) -> Result<Shape, E> {
            self.0.add(0).map(|()| $shape)
        }
    )*};
}

impl<'de> Visitor<'de> for ShapeReader<'_> {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    visit_as!(Shape::Null, visit_none(), visit_unit());
    visit_as!(Shape::Scalar, visit_bool(bool), visit_f64(f64), visit_i64(i64), visit_u64(u64));
    visit_as!(Shape::Scalar, visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Shape, E> {
        self.0.add(text.len()).map(|()| Shape::Scalar)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some(shape) = items.next_element_seed(self)? {
            // In a list, such as a command, `null` and `~` are words like any other.
            shapes.push(if let Shape::Null = shape { Shape::Scalar } else { shape });
        }
        self.0.add(0).map(|()| Shape::List(shapes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some((_, shape)) = entries.next_entry_seed(self, self)? {
            shapes.push(shape);
        }
        self.0.add(0).map(|()| Shape::Map(shapes))
    }

    /// A value with a tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<Shape, A::Error> {
        let (tag, _): (String, _) = tagged.variant()?;
        Err(de::Error::custom(format!("a value that begins with !{} needs quotes", tag.trim_start_matches('!'))))
    }
}

struct Reading<'a> {
    text: &'a str,
    size: Size,
    keys: RefCell<KeyOffsets>,
}

/// Unless it has escapes, it is a part of the text.
#[derive(Deserialize)]
#[serde(transparent)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct TextReader<'a> {
    shape: &'a Shape,
    /// The keys that lead here, as long as those below are to be noted.
    path: Option<Vec<String>>,
    reading: &'a Reading<'a>,
}

impl<'de> DeserializeSeed<'de> for TextReader<'_> {
    type Value = YamlNode;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<YamlNode, D::Error> {
        match self.shape {
            Shape::Null => IgnoredAny::deserialize(input).map(|_| YamlNode::Empty),
            Shape::List(_) => input.deserialize_seq(self),
            Shape::Map(_) => input.deserialize_map(self),
            Shape::Scalar => {
                let text = String::deserialize(input)?;
                // A number's length shows only now.
                self.reading.size.add(text.len()).map(|()| YamlNode::Text(text))
            }
        }
    }
}

impl<'a> TextReader<'a> {
    fn shapes(&self) -> &'a [Shape] {
        match self.shape {
            Shape::List(shapes) | Shape::Map(shapes) => shapes,
            Shape::Null | Shape::Scalar => &[],
        }
    }

    /// Returns the path for the key's value.
    fn note(&self, key: &str) -> Option<Vec<String>> {
        let path = [self.path.as_deref()?, &[key.into()]].concat();
        let offset = key.as_ptr().addr().checked_sub(self.reading.text.as_ptr().addr());
        if let Some(offset) = offset.filter(|&offset| offset < self.reading.text.len()) {
            self.reading.keys.borrow_mut().push((path.clone(), offset));
        }
        (path.len() < 2).then_some(path)
    }
}

impl<'de> Visitor<'de> for TextReader<'_> {
    type Value = YamlNode;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or `key: value` lines")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<YamlNode, A::Error> {
        let mut nodes = Vec::new();
        for shape in self.shapes() {
            nodes.extend(items.next_element_seed(TextReader { shape, path: None, reading: self.reading })?);
        }
        Ok(YamlNode::List(nodes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<YamlNode, A::Error> {
        let mut nodes = Vec::new();
        let mut seen = HashSet::new();
        for shape in self.shapes() {
            let Some(Key(key)) = entries.next_key()? else { break };
            if !seen.insert(key.clone()) {
                return Err(de::Error::custom(format!("`{key}` is given twice in the entries that begin")));
            }
            let value = entries.next_value_seed(TextReader { shape, path: self.note(&key), reading: self.reading })?;
            nodes.push((key.into_owned(), value));
        }
        merge(nodes)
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
