//! What the charts share: shapes that escape their text, scales, and rows of ranks.

use std::ops::Range;

use crate::Trace;

pub const MOST_ROWS: usize = 64;
/// The style sheet has `shade0` to `shade7`.
pub const SHADES: usize = 8;

pub fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub struct Svg(String);

impl Svg {
    pub fn new(width: f64, height: f64, description: &str) -> Svg {
        Svg(format!(r#"<svg viewBox="0 0 {width:.0} {height:.0}" role="img" aria-label="{}">"#, escaped(description)))
    }

    /// `tip` shows when the pointer rests on it.
    pub fn rectangle(&mut self, class: &str, [x, y]: [f64; 2], [width, height]: [f64; 2], tip: &str) {
        self.0 += &format!(r#"<rect class="{class}" x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}""#);
        self.close("rect", tip);
    }

    pub fn dot(&mut self, class: &str, [x, y]: [f64; 2], tip: &str) {
        self.0 += &format!(r#"<circle class="dot {class}" cx="{x:.1}" cy="{y:.1}" r="3.5""#);
        self.close("circle", tip);
    }

    pub fn line(&mut self, class: &str, points: &[[f64; 2]]) {
        let points: Vec<String> = points.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
        self.0 += &format!(r#"<polyline class="{class}" points="{}"/>"#, points.join(" "));
    }

    pub fn path(&mut self, class: &str, steps: &str) {
        self.0 += &format!(r#"<path class="{class}" d="{steps}"/>"#);
    }

    /// `y` is the middle of the line.
    pub fn text(&mut self, class: &str, [x, y]: [f64; 2], text: &str) {
        self.0 += &format!(r#"<text class="{class}" x="{x:.1}" y="{:.1}">{}</text>"#, y + 4.0, escaped(text));
    }

    pub fn finish(self) -> String {
        self.0 + "</svg>"
    }

    fn close(&mut self, element: &str, tip: &str) {
        self.0 += &if tip.is_empty() { "/>".into() } else { format!("><title>{}</title></{element}>", escaped(tip)) };
    }
}

/// The shade for a share between 0 and 1.
pub fn shade(share: f64) -> usize {
    ((share * SHADES as f64) as usize).min(SHADES - 1)
}

/// Round numbers from 0 up to `most`, and no more than `count` steps apart.
pub fn ticks(most: f64, count: f64) -> impl Iterator<Item = f64> {
    let least_step = (most / count).max(1.0);
    let power = 10f64.powf(least_step.log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|&step| step >= least_step);
    (0..).map(move |index| f64::from(index) * step.unwrap_or(10.0 * power)).take_while(move |&tick| tick <= most)
}

pub fn extremes(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    values.map(|value| [value; 2]).reduce(|[low, high], [value, _]| [low.min(value), high.max(value)])
}

/// The ranks, one in a row while they fit, and else a power of two of them, which tends to keep nodes together.
pub struct RankRows<'a> {
    trace: &'a Trace,
    pub ranks_in_each: usize,
    pub count: usize,
}

impl RankRows<'_> {
    pub fn new(trace: &Trace) -> RankRows<'_> {
        let ranks_in_each = trace.ranks.len().div_ceil(MOST_ROWS).next_power_of_two();
        RankRows { trace, ranks_in_each, count: trace.ranks.len().div_ceil(ranks_in_each) }
    }

    pub fn of(&self, rank: usize) -> usize {
        rank / self.ranks_in_each
    }

    pub fn ranks(&self, row: usize) -> Range<usize> {
        row * self.ranks_in_each..self.trace.ranks.len().min((row + 1) * self.ranks_in_each)
    }

    /// As in `rank 3` or `ranks 8-15`.
    pub fn name(&self, row: usize) -> String {
        let Range { start, end } = self.ranks(row);
        let first = self.trace.number(start);
        let last = self.trace.number(end - 1);
        if first == last { format!("rank {first}") } else { format!("ranks {first}-{last}") }
    }

    /// The rows that get a label when there is room for `most`, with their first ranks' numbers.
    pub fn labels(&self, most: usize) -> impl Iterator<Item = (usize, String)> {
        let rows = (0..self.count).step_by(self.count.div_ceil(most).next_power_of_two());
        rows.map(|row| (row, self.trace.number(self.ranks(row).start).to_string()))
    }

    /// The runs of rows that begin on one node, with its name.
    pub fn nodes(&self) -> Vec<(Range<usize>, &str)> {
        let (rows, host): (Vec<usize>, _) = ((0..self.count).collect(), |row| self.trace.host(self.ranks(row).start));
        rows.chunk_by(|&a, &b| host(a) == host(b)).map(|run| (run[0]..run[0] + run.len(), host(run[0]))).collect()
    }

    /// Writes the nodes' names along an axis that starts at `[x, y]`, if they fit.
    pub fn name_nodes(&self, svg: &mut Svg, [x, y]: [f64; 2], row_width: f64) {
        const LETTER_WIDTH: f64 = 7.0;
        let nodes = self.nodes();
        if nodes.iter().all(|(rows, host)| host.chars().count() as f64 * LETTER_WIDTH <= rows.len() as f64 * row_width)
        {
            for (rows, host) in nodes {
                svg.text("middle", [x + (rows.start + rows.end) as f64 / 2.0 * row_width, y], host);
            }
        }
    }
}
