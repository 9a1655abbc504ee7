//! Reads MSCCL's XML, in the original dialect and in Azure's. Attributes that only tune its kernel are skipped.

use std::borrow::Cow;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use crate::formats::fields::{Parsed, in_order, one_of};
use crate::ir::{
    Area, Block, BufferMode, Flaw, MAX_RANKS, Program, RankProgram, Step, StepKind, TwoSidedStep, collective_named,
    printable_name,
};

const NESTING: [&str; 4] = ["algo", "gpu", "tb", "step"];
const MAX_ATTRIBUTES: usize = 64;

pub fn parse(xml: &str) -> Result<Program, Flaw> {
    let mut builder = Builder::default();
    read(xml, &mut builder, |_| false)?;
    builder.program.ok_or_else(|| "it has no <algo> element".to_string().into())
}

/// Reads no further than the first tag.
pub fn ranks_in(xml: &str) -> Option<usize> {
    let mut builder = Builder::default();
    read(xml, &mut builder, |builder| builder.program.is_some()).ok()?;
    builder.program.map(|program| program.ranks())
}

fn read(xml: &str, builder: &mut Builder, is_enough: fn(&Builder) -> bool) -> Result<(), Flaw> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    while !is_enough(builder) {
        let start = reader.buffer_position() as usize;
        let outcome = match reader.read_event() {
            Ok(Event::Start(tag)) => builder.open(&tag),
            Ok(Event::End(_)) => builder.close(),
            Ok(Event::Text(text)) if !text.trim().is_empty() => Err("not MSCCL's XML: text outside a tag".into()),
            Ok(Event::Eof) if builder.depth > 0 => Err(format!("the file ends in <{}>", NESTING[builder.depth - 1])),
            Ok(Event::Eof) => break,
            Ok(_) => Ok(()),
            Err(error) => Err(format!("not XML: {error}")),
        };
        outcome.map_err(|complaint| {
            let before = &xml.as_bytes()[..xml.len() - xml.as_bytes()[start..].trim_ascii_start().len()];
            format!("line {}: {complaint}", 1 + before.iter().filter(|&&byte| byte == b'\n').count())
        })?;
    }
    Ok(())
}

/// Elements may come in any order, so each list holds them with their ids until its parent is closed.
#[derive(Default)]
struct Builder {
    depth: usize,
    program: Option<Program>,
    ranks: Vec<(usize, RankProgram)>,
    blocks: Vec<(usize, Block)>,
    steps: Vec<(usize, Step)>,
}

impl Builder {
    fn open(&mut self, tag: &BytesStart) -> Parsed<()> {
        let name = tag.name().0;
        let Some(expected) = NESTING.get(self.depth) else { return Err(format!("<{name}> is inside a <step>")) };
        if !name.eq_ignore_ascii_case(expected) {
            return Err(format!("<{name}> is where <{expected}> should be"));
        }
        let element = XmlElement::new(expected, tag)?;
        match (self.depth, &self.program) {
            (_, None) => self.program = Some(element.program()?),
            (0, _) => return Err("a file may hold only one <algo>".into()),
            (1, Some(program)) => self.ranks.push(element.rank(program)?),
            (2, _) => self.blocks.push((element.number("id")?, element.block()?)),
            _ => self.steps.push((element.number("s")?, element.step()?)),
        }
        self.depth += 1;
        Ok(())
    }

    fn close(&mut self) -> Parsed<()> {
        self.depth -= 1;
        match (self.depth, &mut self.program, self.ranks.last_mut(), self.blocks.last_mut()) {
            (0, Some(program), ..) => {
                let ranks = in_order(&mut self.ranks, "rank")?;
                if ranks.len() != program.ranks() {
                    return Err(format!("ngpus is {}, but there are {} <gpu> elements", program.ranks(), ranks.len()));
                }
                program.ranks = ranks;
            }
            (1, _, Some((id, rank)), _) => {
                rank.blocks = in_order(&mut self.blocks, "block").map_err(|why| format!("in rank {id}, {why}"))?;
            }
            (2, _, Some((rank, _)), Some((id, block))) => {
                block.steps =
                    in_order(&mut self.steps, "step").map_err(|why| format!("in rank {rank}, block {id}, {why}"))?;
            }
            _ => {}
        }
        Ok(())
    }
}

struct XmlElement<'a> {
    name: &'static str,
    attributes: Vec<(&'a str, Cow<'a, str>)>,
}

impl<'a> XmlElement<'a> {
    fn new(name: &'static str, tag: &'a BytesStart) -> Parsed<XmlElement<'a>> {
        let mut element = XmlElement { name, attributes: Vec::with_capacity(16) };
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| format!("not XML: {error}"))?;
            let key = attribute.key.0;
            if element.optional(key).is_some() {
                return Err(format!("<{name}> has {key} twice"));
            } else if element.attributes.len() == MAX_ATTRIBUTES {
                return Err(format!("<{name}> has more than {MAX_ATTRIBUTES} attributes"));
            }
            let value = attribute.normalized_value(XmlVersion::Implicit1_0);
            element.attributes.push((key, value.map_err(|error| format!("not XML: {key}: {error}"))?));
        }
        Ok(element)
    }

    fn optional(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
    }

    fn text(&self, key: &str) -> Parsed<&str> {
        self.optional(key).ok_or_else(|| format!("<{}> lacks the attribute {key}", self.name))
    }

    fn number(&self, key: &str) -> Parsed<usize> {
        let text = self.text(key)?;
        let number = text.parse::<u32>().map(|number| number as usize);
        number.map_err(|_| format!("{key}={text:?} is not a whole number from 0 to {}", u32::MAX))
    }

    fn number_or_none(&self, key: &str) -> Parsed<Option<usize>> {
        if self.text(key)? == "-1" { Ok(None) } else { self.number(key).map(Some) }
    }

    fn bytes(&self, key: &str) -> Parsed<u64> {
        let text = self.optional(key).unwrap_or("0");
        text.parse().map_err(|_| format!("{key}={text:?} is not a whole number of bytes"))
    }

    fn one_of<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Parsed<T> {
        one_of(key, self.text(key)?, choices)
    }

    fn flag(&self, key: &str) -> Parsed<bool> {
        self.one_of(key, &[("0", false), ("1", true)])
    }

    fn program(&self) -> Parsed<Program> {
        let ranks = self.number("ngpus")?;
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(format!("ngpus is {ranks}, but must be from 1 to {MAX_RANKS}"));
        }
        let root = self.optional("root").map_or(Ok(0), |_| self.number("root"))?;
        if root >= ranks {
            return Err(format!("root {root} is not one of {ranks} ranks"));
        }
        let in_place = self.flag("inplace")?;
        let out_of_place = self.optional("outofplace").map_or(Ok(!in_place), |_| self.flag("outofplace"))?;
        let buffer_modes = [in_place.then_some(BufferMode::InPlace), out_of_place.then_some(BufferMode::OutOfPlace)];
        let fewest = self.bytes("minBytes")?;
        let most = self.bytes("maxBytes")?;
        if most != 0 && fewest > most {
            return Err(format!("minBytes is {fewest}, which is more than the {most} of maxBytes"));
        }
        let program = Program {
            name: printable_name(self.text("name")?),
            collective: collective_named(self.text("coll")?, root)?,
            chunks: self.number("nchunksperloop")?,
            buffer_modes: buffer_modes.into_iter().flatten().collect(),
            bytes: fewest..=if most == 0 { u64::MAX } else { most },
            one_sided: None,
            ranks: vec![RankProgram::default(); ranks],
        };
        let chunks = program.chunks;
        let blocks = program.blocks_per_buffer();
        if chunks == 0 || !chunks.is_multiple_of(blocks) {
            return Err(format!("nchunksperloop is {chunks}, but must be a positive multiple of {blocks}"));
        }
        Ok(program)
    }

    fn rank(&self, program: &Program) -> Parsed<(usize, RankProgram)> {
        let id = self.number("id")?;
        if id >= program.ranks() {
            return Err(format!("rank {id} is not one of {} ranks", program.ranks()));
        }
        for (key, area) in [("i_chunks", Area::Input), ("o_chunks", Area::Output)] {
            // Generators write 0 for a buffer that is used only under the other's name.
            let declared = self.number(key)?;
            let real = program.chunks_in(id, area);
            if declared != 0 && declared != real {
                return Err(format!("{key} of rank {id} is {declared}, but nchunksperloop makes it {real}"));
            }
        }
        Ok((id, RankProgram { scratch_chunks: self.number("s_chunks")?, ..RankProgram::default() }))
    }

    fn block(&self) -> Parsed<Block> {
        Ok(Block {
            sends_to: self.number_or_none("send")?,
            receives_from: self.number_or_none("recv")?,
            channel: self.number("chan")?,
            ..Block::default()
        })
    }

    fn step(&self) -> Parsed<Step> {
        if self.text("type")?.eq_ignore_ascii_case("ra") {
            return Err("type=\"ra\" adds a residual from the caller, which no collective has".into());
        }
        let kind = self.one_of("type", &StepKind::NAMES)?;
        let place = |buffer, offset| Parsed::Ok(self.one_of(buffer, &Area::NAMES)?.at(self.number(offset)?));
        let awaited_block = self.number_or_none("depid")?;
        Ok(Step::from(TwoSidedStep {
            kind,
            source: kind.reads().then(|| place("srcbuf", "srcoff")).transpose()?,
            destination: kind.writes().then(|| place("dstbuf", "dstoff")).transpose()?,
            count: if kind == StepKind::Wait { 0 } else { self.number("cnt")? },
            awaits: awaited_block.map(|block| self.number("deps").map(|step| (block, step))).transpose()?,
            is_awaited: self.flag("hasdep")?,
        }))
    }
}
