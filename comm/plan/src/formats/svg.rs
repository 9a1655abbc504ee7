//! Draws a program as SVG: a column for each block, and each step below all that it waits for.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Write};
use std::ops::RangeInclusive;

use quick_xml::escape::escape;

use crate::ir::{Action, Counter, CounterKind, Flaw, Operand, Program, Step, StepId, collective_name};
use crate::verify::{Edge, Effect, StepEvents};

/// Browsers slow down beyond this, and readers long before.
const MAX_STEPS: usize = 50_000;
const MARGIN: usize = 16;
const TOP: usize = 132;
const GAP: usize = 12;
const ROW: usize = 52;
/// Longer labels are cut, and a step's tooltip has all of it.
const LABEL_LETTERS: RangeInclusive<usize> = 17..=44;
const BOX_HEIGHT: usize = 24;
const LETTER_WIDTH: usize = 7;
const LEGEND: &str = "Blue arrows are messages, and dashed ones dependencies. Green steps reduce. \
                      After the type of a step come its input (i), output (o) or scratch (s) chunks.";
const ONE_SIDED_LEGEND: &str = "Blue arrows are signals and packets, and dashed ones semaphores and barriers. \
    Green operations reduce. Chunks are in the input (i), output (o) or scratch (s), on the rank after any @.";
const STYLE: &str = "text{font:11px monospace;fill:#1f2328}.title{font-size:15px;font-weight:bold}\
    .middle{text-anchor:middle}.flaw{fill:#cf222e}.rank{fill:#f3f5f7}.step{fill:#fff;stroke:#57606a}\
    .reduces{fill:#d3f5dc}.stuck{opacity:.45}.culprit{stroke:#cf222e;stroke-width:3;opacity:1}\
    .message{stroke:#0969da;opacity:.6}.dependency{stroke:#57606a;stroke-dasharray:3 3}\
    line{marker-end:url(#head)}";

struct Drawing<'a> {
    program: &'a Program,
    arrows: Vec<Arrow>,
    have_run: HashSet<StepId>,
    column: usize,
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
        let (mut rows, arrows) = self.with_events(arrange);
        let have_run = rows.keys().copied().collect();
        for (id, _) in self.each_step() {
            let below = id.step.checked_sub(1).map_or(0, |step| rows[&StepId { step, ..id }] + 1);
            rows.entry(id).or_insert(below);
        }
        let longest = self.each_step().map(|(_, step)| label(step).chars().count()).max().unwrap_or(0);
        let column = longest.clamp(*LABEL_LETTERS.start(), *LABEL_LETTERS.end()) * LETTER_WIDTH + GAP;
        let mut edges = vec![MARGIN];
        for rank in &self.ranks {
            edges.push(edges[edges.len() - 1] + rank.blocks.len().max(1) * column + MARGIN);
        }
        let drawing = Drawing { program: self, arrows, have_run, column, flaw: self.verify().err(), rows, edges };
        Ok(fmt::from_fn(|out| drawing.write(out)).to_string())
    }
}

/// Its class, its start and its end.
type Arrow = (&'static str, StepId, StepId);

/// The row of each step that has run, and the arrows. Only the first call is drawn, with one round of each pipeline.
fn arrange(events: &StepEvents) -> (HashMap<StepId, usize>, Vec<Arrow>) {
    let is_drawn = |number: usize| {
        let event = &events.list[number];
        event.call == 0 && event.is_first_round && !matches!(event.effect, Effect::Caller)
    };
    let mut rows = HashMap::new();
    let mut arrows = Vec::new();
    let mut seen = HashSet::new();
    for number in (0..events.list.len()).filter(|&number| is_drawn(number)) {
        let id = events.list[number].id;
        let above = id.step.checked_sub(1).and_then(|step| rows.get(&StepId { step, ..id }));
        let mut row = above.map_or(0, |row| row + 1).max(rows.get(&id).copied().unwrap_or(0));
        for (cause, edge) in events.causes(number).filter(|&(cause, _)| is_drawn(cause)) {
            let from = events.list[cause].id;
            let class = match edge {
                _ if from == id => continue,
                Edge::Sequence | Edge::Flush => continue,
                Edge::Dependency => "dependency",
                Edge::Message | Edge::Signal | Edge::RelaxedSignal | Edge::Packet => "message",
            };
            row = row.max(rows[&from] + 1);
            // The blocks at a barrier wait for each other, and one arrow is enough for that.
            if !seen.contains(&(class, id, from)) && seen.insert((class, from, id)) {
                arrows.push((class, from, id));
            }
        }
        rows.insert(id, row);
    }
    (rows, arrows)
}

fn label(step: &Step) -> String {
    let list = |names: Vec<String>| names.join(",");
    let chunk = |Operand { peer, place, .. }: &Operand| {
        format!("{}{}{}", place.area.letter(), place.chunk, peer.map(|peer| format!("@{peer}")).unwrap_or_default())
    };
    let details = if let Some(first) = step.transfers().next() {
        let sources = step.transfers().flat_map(|transfer| &transfer.sources).map(chunk).collect();
        let destinations = step.transfers().flat_map(|transfer| &transfer.destinations).map(chunk).collect();
        let sides: Vec<String> =
            [list(sources), list(destinations)].into_iter().filter(|side| !side.is_empty()).collect();
        let times = if first.count > 1 { format!(" ×{}", first.count) } else { String::new() };
        let slice =
            if first.slice.of > 1 { format!(" {}/{}", first.slice.index, first.slice.of) } else { String::new() };
        format!("{}{times}{slice}", sides.join("→"))
    } else {
        let other_end = |counter: Counter, rank: usize| match counter.kind {
            CounterKind::Semaphore => counter.number.to_string(),
            _ => format!("@{rank}"),
        };
        let name = |action: &Action| match action {
            Action::Signal(its) | Action::Flush(its) => Some(other_end(its.counter, its.counter.to)),
            Action::Wait(its) => Some(other_end(its.counter, its.counter.from)),
            Action::Arrive(barrier) => Some(barrier.id.to_string()),
            Action::Pipeline(pipeline) => Some(format!("of the next {}", pipeline.steps)),
            Action::Transfer(_) | Action::Join | Action::Leave(_) => None,
        };
        list(step.actions.iter().filter_map(name).collect())
    };
    format!("{} {details}", step.name)
}

impl Drawing<'_> {
    /// The middle of a step's upper edge.
    fn position(&self, id: StepId) -> (usize, usize) {
        (self.edges[id.rank] + id.block * self.column + self.column / 2, TOP + self.rows.get(&id).unwrap_or(&0) * ROW)
    }

    fn write(&self, out: &mut impl Write) -> fmt::Result {
        let Program { name, collective, .. } = self.program;
        let collective = collective_name(*collective);
        let ranks = self.program.ranks();
        let title = format!("{name}: {collective} on {ranks} ranks, {}", self.program.chunks_in_words());
        let legend = if self.program.one_sided.is_some() { ONE_SIDED_LEGEND } else { LEGEND };
        let (class, verdict) = self.flaw.as_ref().map_or(("", "Proved.".into()), |flaw| ("flaw", flaw.to_string()));
        let letters = (title.chars().count() * 3 / 2).max(verdict.len()).max(legend.len());
        let width = self.edges[ranks].max(letters * LETTER_WIDTH + 2 * MARGIN);
        let height = TOP + self.rows.values().max().map_or(0, |row| row + 1) * ROW;
        write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}""#)?;
        writeln!(out, r#" viewBox="0 0 {width} {height}"><style>{STYLE}</style>"#)?;
        write!(out, r#"<marker id="head" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">"#)?;
        writeln!(out, r##"<path d="M0 0L7 3L0 6z" fill="#57606a"/></marker>"##)?;
        writeln!(out, r##"<rect width="{width}" height="{height}" fill="#fff"/>"##)?;
        text(out, "title", (MARGIN, 26), &title)?;
        text(out, class, (MARGIN, 46), &verdict)?;
        text(out, "", (MARGIN, 62), legend)?;
        (0..ranks).try_for_each(|rank| self.write_rank(out, rank, height))?;
        for &(class, from, to) in &self.arrows {
            let ((x1, top), (x2, y2)) = (self.position(from), self.position(to));
            writeln!(out, r#"<line class="{class}" x1="{x1}" y1="{}" x2="{x2}" y2="{y2}"/>"#, top + BOX_HEIGHT)?;
        }
        self.program.each_step().try_for_each(|(id, step)| self.write_step(out, id, step))?;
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
            let middle = left + id * self.column + self.column / 2;
            let peers = [
                block.receives_from.map(|peer| format!("from {peer}")),
                block.sends_to.map(|peer| format!("to {peer}")),
            ];
            let channel =
                if self.program.one_sided.is_none() { format!(", chan {}", block.channel) } else { String::new() };
            text(out, "middle", (middle, top + 36), &format!("block {id}{channel}"))?;
            text(out, "middle", (middle, top + 49), &peers.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
        }
        Ok(())
    }

    fn write_step(&self, out: &mut impl Write, id: StepId, step: &Step) -> fmt::Result {
        let has_run = self.have_run.contains(&id);
        let is_culprit = self.flaw.iter().flat_map(|flaw| &flaw.step).any(|(culprit, _)| *culprit == id);
        let reduces = step.transfers().any(|transfer| transfer.reduces());
        let classes = [("step", true), (" reduces", reduces), (" stuck", !has_run), (" culprit", is_culprit)];
        let classes: String = classes.into_iter().filter_map(|(class, applies)| applies.then_some(class)).collect();
        let (middle, top) = self.position(id);
        let mut label = label(step);
        let mut tooltip = self.program.place(id);
        if let Some((end, _)) = label.char_indices().nth(*LABEL_LETTERS.end() - 1) {
            tooltip = format!("{tooltip}: {label}");
            label.replace_range(end.., "…");
        }
        let width = self.column - GAP;
        write!(out, r#"<g><title>{tooltip}</title><rect class="{classes}" x="{}" y="{top}""#, middle - width / 2)?;
        write!(out, r#" width="{width}" height="{BOX_HEIGHT}" rx="4"/>"#)?;
        text(out, "middle", (middle, top + 16), &label)?;
        writeln!(out, "</g>")
    }
}

fn text(out: &mut impl Write, class: &str, (x, y): (usize, usize), text: &str) -> fmt::Result {
    writeln!(out, r#"<text class="{class}" x="{x}" y="{y}">{}</text>"#, escape(text))
}
