//! A bar for each rank's lateness.

use super::svg::{RankRows, Svg, ticks};
use super::{caption, empty};
use crate::Analysis;
use crate::numbers::{counted, duration, grouped};

const LEFT: f64 = 44.0;
const WIDTH: f64 = 470.0;
const BOTTOM: f64 = 160.0;
const HEIGHT: f64 = 142.0;
/// In percent of the run, so that small bars look small.
const LEAST_SCALE: f64 = 20.0;

pub fn html(Analysis { trace, lateness, .. }: &Analysis) -> String {
    if lateness.span == 0.0 {
        return empty("No collective after start-up can be compared between ranks.");
    }
    let rows = RankRows::new(trace);
    let percents: Vec<f64> = lateness.ranks.iter().map(|tally| 100.0 * tally.total() / lateness.span).collect();
    let scale = percents.iter().copied().fold(LEAST_SCALE, f64::max);
    let mut description = "The share of the run that others waited for it.".to_string();
    if rows.ranks_in_each > 1 {
        description += &format!(" Bars show the worst of {}.", rows.ranks_in_each);
    }

    let mut svg = Svg::new(520.0, BOTTOM + 36.0, &description);
    let step = WIDTH / rows.count as f64;
    for tick in ticks(scale, 5.0) {
        let y = BOTTOM - tick / scale * HEIGHT;
        svg.line("rule", &[[LEFT, y], [LEFT + WIDTH, y]]);
        svg.text("end", [LEFT - 6.0, y], &format!("{tick}%"));
    }
    for row in 0..rows.count {
        let rank = rows.ranks(row).max_by(|&a, &b| percents[a].total_cmp(&percents[b])).expect("no row is empty");
        let tally = &lateness.ranks[rank];
        let height = (percents[rank] / scale * HEIGHT).max(1.0);
        let middle = LEFT + (row as f64 + 0.5) * step;
        let width = (0.75 * step).min(48.0);
        let total = duration(tally.total());
        let late = grouped(tally.delays.len());
        let calls = counted(tally.calls, "call");
        let tip = format!("rank {} ({}): {total}, in {late} of {calls}", trace.number(rank), trace.host(rank));
        let class = if lateness.stragglers.contains(&rank) { "alarm" } else { "calm" };
        svg.rectangle(class, [middle - width / 2.0, BOTTOM - height], [width, height], &tip);
        if step >= 45.0 && !tally.delays.is_empty() {
            svg.text("middle on-light", [middle, BOTTOM - height - 9.0], &total);
        }
    }
    for (row, label) in rows.labels(if rows.ranks_in_each > 8 { 8 } else { 16 }) {
        svg.text("middle on-light", [LEFT + (row as f64 + 0.5) * step, BOTTOM + 12.0], &label);
    }
    rows.name_nodes(&mut svg, [LEFT, BOTTOM + 27.0], step);
    caption(&description) + &svg.finish()
}
