//! Writes MSCCL's XML, with the attributes that either dialect requires.

use std::fmt::{self, Write};

use quick_xml::escape::escape;

use crate::ir::{Area, Block, BufferMode, ChunkRef, Program, TwoSidedStep, collective_name};

impl Program {
    /// It must be two-sided.
    pub(crate) fn to_xml(&self) -> String {
        fmt::from_fn(|out| self.write(out)).to_string()
    }

    fn write(&self, out: &mut impl Write) -> fmt::Result {
        let name = escape(&self.name);
        let collective = collective_name(self.collective);
        let ranks = self.ranks();
        let blocks = self.ranks.iter().flat_map(|rank| &rank.blocks);
        let channels = blocks.map(|block| block.channel + 1).max().unwrap_or(1);
        let [in_place, out_of_place] =
            [BufferMode::InPlace, BufferMode::OutOfPlace].map(|each| u8::from(self.buffer_modes.contains(&each)));
        let fewest = self.bytes.start();
        let most = if *self.bytes.end() == u64::MAX { 0 } else { *self.bytes.end() };
        write!(out, r#"<algo name="{name}" proto="Simple" nchannels="{channels}" nchunksperloop="{}""#, self.chunks)?;
        write!(out, r#" ngpus="{ranks}" coll="{collective}""#)?;
        self.collective.root().map_or(Ok(()), |root| write!(out, r#" root="{root}""#))?;
        writeln!(out, r#" inplace="{in_place}" outofplace="{out_of_place}" minBytes="{fewest}" maxBytes="{most}">"#)?;
        for (id, rank) in self.ranks.iter().enumerate() {
            let [inputs, outputs, scratch] = Area::NAMES.map(|(_, area)| self.chunks_in(id, area));
            writeln!(out, r#"  <gpu id="{id}" i_chunks="{inputs}" o_chunks="{outputs}" s_chunks="{scratch}">"#)?;
            rank.blocks.iter().enumerate().try_for_each(|(id, block)| write_block(out, id, block))?;
            writeln!(out, "  </gpu>")?;
        }
        writeln!(out, "</algo>")
    }
}

fn write_block(out: &mut impl Write, id: usize, block: &Block) -> fmt::Result {
    let send = or_minus_one(block.sends_to);
    let receive = or_minus_one(block.receives_from);
    writeln!(out, r#"    <tb id="{id}" send="{send}" recv="{receive}" chan="{}">"#, block.channel)?;
    for (index, step) in block.steps.iter().enumerate() {
        let TwoSidedStep { kind, source, destination, count, awaits, is_awaited } = step.two_sided();
        write!(out, r#"      <step s="{index}" type="{}""#, kind.name())?;
        for (side, place) in [("src", source.or(destination)), ("dst", destination.or(source))] {
            let buffer = place.map_or(Area::Input, |ChunkRef { area, .. }| area).letter();
            write!(out, r#" {side}buf="{buffer}" {side}off="{}""#, or_minus_one(place.map(|place| place.chunk)))?;
        }
        let [block, step] = <[_; 2]>::from(awaits.unzip()).map(or_minus_one);
        writeln!(out, r#" cnt="{count}" depid="{block}" deps="{step}" hasdep="{}"/>"#, u8::from(is_awaited))?;
    }
    writeln!(out, "    </tb>")
}

fn or_minus_one(number: Option<usize>) -> i64 {
    number.map_or(-1, |number| number as i64)
}
