//! Senders against receivers, in up to three views.

use std::collections::{BTreeMap, BTreeSet};

use super::svg::{RankRows, SHADES, Svg, extremes, shade};
use super::{caption, empty};
use crate::Analysis;
use crate::links::Traffic;
use crate::numbers::{duration, size, speed};

const LEFT: f64 = 56.0;
const TOP: f64 = 50.0;
const SIDE: f64 = 440.0;
/// The shades span at least this factor, so that noise does not look like a pattern.
const LEAST_RANGE: f64 = 10.0;

struct HeatMapView {
    name: &'static str,
    caption: &'static str,
    value: fn(&Traffic) -> Option<f64>,
    /// For a cell that stands for several pairs.
    combine: fn(f64, f64) -> f64,
    unit: fn(f64) -> String,
    marks_slow_links: bool,
}

const VIEWS: [HeatMapView; 3] = [
    HeatMapView {
        name: "Speed",
        caption: "The median speed of large transfers. Slow links are red.",
        value: |traffic| traffic.speed,
        combine: f64::min,
        unit: speed,
        marks_slow_links: true,
    },
    HeatMapView {
        name: "Bytes",
        caption: "All that was sent.",
        value: |traffic| Some(traffic.bytes()),
        combine: |a, b| a + b,
        unit: size,
        marks_slow_links: false,
    },
    HeatMapView {
        name: "Waiting",
        caption: "How long the receiver waited for the sender.",
        value: |traffic| Some(traffic.waited),
        combine: f64::max,
        unit: duration,
        marks_slow_links: false,
    },
];

pub fn html(analysis: &Analysis) -> String {
    let mut tabs = String::new();
    let mut views = String::new();
    for (index, (view, map)) in VIEWS.iter().filter_map(|view| Some((view, map(analysis, view)?))).enumerate() {
        let checked = if index == 0 { " checked" } else { "" };
        let name = view.name;
        tabs += &format!(
            r#"<input type="radio" name="view" id="view{index}"{checked}><label for="view{index}">{name}</label>"#
        );
        views += &format!(r#"<div class="view view{index}">{}{map}</div>"#, caption(view.caption));
    }
    if views.is_empty() { empty("This trace does not show what passed between ranks.") } else { tabs + &views }
}

fn map(Analysis { trace, links, .. }: &Analysis, view: &HeatMapView) -> Option<String> {
    let rows = RankRows::new(trace);
    let mut cells = BTreeMap::new();
    for (link, traffic) in &links.traffic {
        if let Some(value) = (view.value)(traffic).filter(|&value| value > 0.0) {
            let cell = cells.entry([link.from, link.to].map(|rank| rows.of(rank)));
            cell.and_modify(|cell| *cell = (view.combine)(*cell, value)).or_insert(value);
        }
    }
    let [low, high] = extremes(cells.values().copied())?;
    let low = low.min(high / LEAST_RANGE);
    let slow = links.slow.iter().filter(|_| view.marks_slow_links);
    let slow: BTreeSet<_> = slow.map(|slow| [slow.link.from, slow.link.to].map(|rank| rows.of(rank))).collect();

    let mut svg = Svg::new(520.0, TOP + SIDE + 36.0, view.caption);
    let cell = SIDE / rows.count as f64;
    svg.rectangle("blank", [LEFT, TOP], [SIDE, SIDE], "");
    for (&[from, to], &value) in &cells {
        let x = LEFT + to as f64 * cell;
        let y = TOP + from as f64 * cell;
        let text = (view.unit)(value);
        let shade = shade((value / low).ln() / (high / low).ln());
        let is_slow = slow.contains(&[from, to]);
        let class = if is_slow { "tile alarm".into() } else { format!("tile shade{shade}") };
        svg.rectangle(&class, [x, y], [cell, cell], &format!("{} to {}: {text}", rows.name(from), rows.name(to)));
        if cell >= 55.0 {
            let class = if is_slow || shade > SHADES / 2 { "middle on-dark" } else { "middle on-light" };
            svg.text(class, [x + cell / 2.0, y + cell / 2.0], &text);
        }
    }
    draw_axes(&mut svg, &rows, cell);

    let x = LEFT + SIDE / 2.0 - 80.0;
    let y = TOP + SIDE + 22.0;
    (0..SHADES).for_each(|shade| {
        svg.rectangle(&format!("shade{shade}"), [x + 20.0 * shade as f64, y - 5.0], [20.0, 10.0], "")
    });
    svg.text("end", [x - 8.0, y], &(view.unit)(low));
    svg.text("", [x + 168.0, y], &(view.unit)(high));
    Some(svg.finish())
}

fn draw_axes(svg: &mut Svg, rows: &RankRows, cell: f64) {
    let nodes = rows.nodes();
    for (node, _) in nodes.iter().skip(1).filter(|_| nodes.len() <= 16) {
        let offset = node.start as f64 * cell;
        svg.line("border", &[[LEFT + offset, TOP], [LEFT + offset, TOP + SIDE]]);
        svg.line("border", &[[LEFT, TOP + offset], [LEFT + SIDE, TOP + offset]]);
    }
    for (row, label) in rows.labels(if rows.ranks_in_each > 8 { 8 } else { 16 }) {
        let offset = (row as f64 + 0.5) * cell;
        svg.text("middle on-light", [LEFT + offset, TOP - 10.0], &label);
        svg.text("end on-light", [LEFT - 8.0, TOP + offset], &label);
    }
    rows.name_nodes(svg, [LEFT, TOP - 25.0], cell);
    svg.text("middle", [LEFT + SIDE / 2.0, 8.0], "to rank");
    svg.text("", [0.0, TOP - 25.0], "from");
    svg.text("", [0.0, TOP - 12.0], "rank");
}
