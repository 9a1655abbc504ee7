//! Draws a program as SVG: a column for each block, and each step below all that it waits for.

use std::collections::HashMap;
use std::fmt::{self, Write};

use quick_xml::escape::escape;

use super::order::{self, Event};
use super::program::{ChunkRef, Flaw, Program, Step, StepId, StepKind, collective_name};
use super::rules;

/// Browsers slow down beyond this, and readers long before.
const MAX_STEPS: usize = 50_000;
const MARGIN: usize = 16;
const TOP: usize = 132;
const COLUMN: usize = 132;
const ROW: usize = 52;
const BOX_WIDTH: usize = 120;
const BOX_HEIGHT: usize = 24;
const LETTER_WIDTH: usize = 7;
const LEGEND: &str = "Blue arrows are messages, and dashed ones dependencies. Green steps reduce. \
                      After the type of a step come its input (i), output (o) or scratch (s) chunks.";
const STYLE: &str = "text{font:11px monospace;fill:#1f2328}.title{font-size:15px;font-weight:bold}\
    .middle{text-anchor:middle}.flaw{fill:#cf222e}.rank{fill:#f3f5f7}.step{fill:#fff;stroke:#57606a}\
    .reduces{fill:#d3f5dc}.stuck{opacity:.45}.culprit{stroke:#cf222e;stroke-width:3;opacity:1}\
    .message{stroke:#0969da;opacity:.6}.dependency{stroke:#57606a;stroke-dasharray:3 3}\
    line{marker-end:url(#head)}";

struct Drawing<'a> {
    program: &'a Program,
    events: Vec<Event<'a>>,
    flaw: Option<Flaw>,
    rows: HashMap<StepId, usize>,
    /// Where each rank starts, and the last ends.
    edges: Vec<usize>,
}

impl Program {
    /// One that does not pass [`Program::verify`] is drawn too, with its flaw.
    pub fn to_svg(&self) -> Result<String, Flaw> {
        let blocks: usize = self.ranks.iter().map(|rank| rank.blocks.len()).sum();
        if self.steps().max(blocks) > MAX_STEPS {
            let steps = self.steps();
            return Err(format!("it has {steps} steps in {blocks} blocks, and a drawing holds {MAX_STEPS}").into());
        }
        let events = if rules::check(self).is_ok() { order::run(self).0 } else { Vec::new() };
        let mut rows = HashMap::new();
        for event in &events {
            let row = event.causes().map(|cause| rows[&events[cause].id] + 1).max().unwrap_or(0);
            rows.insert(event.id, row);
        }
        for (id, _) in self.each_step() {
            let below = id.step.checked_sub(1).map_or(0, |step| rows[&StepId { step, ..id }] + 1);
            rows.entry(id).or_insert(below);
        }
        let mut edges = vec![MARGIN];
        for rank in &self.ranks {
            edges.push(edges[edges.len() - 1] + rank.blocks.len().max(1) * COLUMN + MARGIN);
        }
        let drawing = Drawing { program: self, events, flaw: self.verify().err(), rows, edges };
        Ok(fmt::from_fn(|out| drawing.write(out)).to_string())
    }
}

impl Drawing<'_> {
    /// The middle of a step's upper edge.
    fn position(&self, id: StepId) -> (usize, usize) {
        (self.edges[id.rank] + id.block * COLUMN + COLUMN / 2, TOP + self.rows.get(&id).unwrap_or(&0) * ROW)
    }

    fn write(&self, out: &mut impl Write) -> fmt::Result {
        let Program { name, collective, chunks, .. } = self.program;
        let collective = collective_name(*collective);
        let ranks = self.program.ranks();
        let title = format!("{name}: {collective} on {ranks} ranks, nchunksperloop {chunks}");
        let (class, verdict) = self.flaw.as_ref().map_or(("", "Proved.".into()), |flaw| ("flaw", flaw.to_string()));
        let letters = (title.chars().count() * 3 / 2).max(verdict.len()).max(LEGEND.len());
        let width = self.edges[ranks].max(letters * LETTER_WIDTH + 2 * MARGIN);
        let height = TOP + self.rows.values().max().map_or(0, |row| row + 1) * ROW;
        write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}""#)?;
        writeln!(out, r#" viewBox="0 0 {width} {height}"><style>{STYLE}</style>"#)?;
        write!(out, r#"<marker id="head" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">"#)?;
        writeln!(out, r##"<path d="M0 0L7 3L0 6z" fill="#57606a"/></marker>"##)?;
        writeln!(out, r##"<rect width="{width}" height="{height}" fill="#fff"/>"##)?;
        text(out, "title", (MARGIN, 26), &title)?;
        text(out, class, (MARGIN, 46), &verdict)?;
        text(out, "", (MARGIN, 62), LEGEND)?;
        (0..ranks).try_for_each(|rank| self.write_rank(out, rank, height))?;
        for event in &self.events {
            for (class, cause) in [("message", event.sender), ("dependency", event.awaited)] {
                let Some(cause) = cause else { continue };
                let (x1, top) = self.position(self.events[cause].id);
                let (x2, y2) = self.position(event.id);
                writeln!(out, r#"<line class="{class}" x1="{x1}" y1="{}" x2="{x2}" y2="{y2}"/>"#, top + BOX_HEIGHT)?;
            }
        }
        let last_run: HashMap<_, _> =
            self.events.iter().map(|Event { id, .. }| ((id.rank, id.block), id.step)).collect();
        for (id, step) in self.program.each_step() {
            self.write_step(out, id, step, last_run.get(&(id.rank, id.block)) >= Some(&id.step))?;
        }
        writeln!(out, "</svg>")
    }

    fn write_rank(&self, out: &mut impl Write, rank: usize, bottom: usize) -> fmt::Result {
        let left = self.edges[rank];
        let top = TOP - 58;
        let width = self.edges[rank + 1] - left - MARGIN;
        let height = bottom - top - MARGIN / 2;
        writeln!(out, r#"<rect class="rank" x="{left}" y="{top}" width="{width}" height="{height}" rx="6"/>"#)?;
        text(out, "title middle", (left + width / 2, top + 20), &format!("rank {rank}"))?;
        for (id, block) in self.program.ranks[rank].blocks.iter().enumerate() {
            let middle = left + id * COLUMN + COLUMN / 2;
            let peers = [
                block.receives_from.map(|peer| format!("from {peer}")),
                block.sends_to.map(|peer| format!("to {peer}")),
            ];
            text(out, "middle", (middle, top + 36), &format!("block {id}, chan {}", block.channel))?;
            text(out, "middle", (middle, top + 49), &peers.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
        }
        Ok(())
    }

    fn write_step(&self, out: &mut impl Write, id: StepId, step: &Step, has_run: bool) -> fmt::Result {
        let is_culprit = self.flaw.as_ref().is_some_and(|flaw| flaw.step == Some(id));
        let reduces = step.kind == StepKind::Reduce || step.kind.receives() && step.kind.reads();
        let classes = [("step", true), (" reduces", reduces), (" stuck", !has_run), (" culprit", is_culprit)];
        let classes: String = classes.into_iter().filter_map(|(class, applies)| applies.then_some(class)).collect();
        let (middle, top) = self.position(id);
        write!(out, r#"<g><title>{id}</title><rect class="{classes}" x="{}" y="{top}""#, middle - BOX_WIDTH / 2)?;
        write!(out, r#" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="4"/>"#)?;
        let name = |place: ChunkRef| format!("{}{}", place.area.letter(), place.chunk);
        let places: Vec<String> = step.source.into_iter().chain(step.destination).map(name).collect();
        let times = if step.count > 1 { format!(" ×{}", step.count) } else { String::new() };
        text(out, "middle", (middle, top + 16), &format!("{} {}{times}", step.kind.name(), places.join("→")))?;
        writeln!(out, "</g>")
    }
}

fn text(out: &mut impl Write, class: &str, (x, y): (usize, usize), text: &str) -> fmt::Result {
    writeln!(out, r#"<text class="{class}" x="{x}" y="{y}">{}</text>"#, escape(text))
}
