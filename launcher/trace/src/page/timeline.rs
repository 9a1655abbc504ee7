//! When each rank was in calls, and when others waited for it: over the whole run, and close up.

use std::collections::BTreeMap;
use std::ops::Range;

use super::caption;
use super::svg::{RankRows, Svg, shade, ticks};
use crate::Analysis;
use crate::numbers::duration;

const LEFT: f64 = 44.0;
const WIDTH: f64 = 1020.0;
const OVERVIEW_COLUMNS: usize = 204;
const CLOSE_UP_COLUMNS: usize = 1020;
const CLOSE_UP_CALLS: usize = 16;

pub fn html(analysis: &Analysis) -> String {
    let legend = "Blue is time in calls, darker for more of it. Orange is time in which others waited for the rank.";
    let mut html = caption(legend) + &strip(analysis, analysis.trace.time.clone(), OVERVIEW_COLUMNS);
    if let Some((time, subject)) = close_up(analysis) {
        let start = duration((time.start - analysis.trace.time.start) as f64);
        html += &caption(&format!("Close up from {start}, {subject}. Open trace.json in Perfetto to see every phase."));
        html += &strip(analysis, time, CLOSE_UP_COLUMNS);
    }
    html
}

/// A few calls of one rank: around a usual delay of the worst straggler, or else in the middle of the run.
fn close_up(Analysis { calls, lateness, .. }: &Analysis) -> Option<(Range<u64>, &'static str)> {
    let (centre, subject) = match lateness.stragglers.first() {
        Some(&rank) => {
            let delay = lateness.ranks[rank].delays[lateness.ranks[rank].delays.len() / 4];
            let mut late = calls.all.iter().zip(&lateness.delays);
            (late.position(|(call, &own)| call.rank == rank && own == delay)?, "around a late arrival")
        }
        None => (calls.all.iter().take_while(|call| call.shares_thread_with(&calls.all[0])).count() / 2, "in mid-run"),
    };
    let near = calls.all.iter().skip(centre.saturating_sub(CLOSE_UP_CALLS / 2)).take(CLOSE_UP_CALLS);
    let near: Vec<_> = near.filter(|call| call.shares_thread_with(&calls.all[centre])).collect();
    Some((near.first()?.record.begin..near.last()?.record.end, subject))
}

fn strip(Analysis { trace, calls, lateness, .. }: &Analysis, time: Range<u64>, columns: usize) -> String {
    let rows = RankRows::new(trace);
    let length = (time.end - time.start).max(1) as f64;
    let column_of = |at: u64| (at.clamp(time.start, time.end) - time.start) as f64 / length * columns as f64;
    let mut inside = vec![Coverage::new(columns); rows.count];
    let mut late = inside.clone();
    let mut emphasis = vec![1.0; trace.ranks.len()];
    // A straggler must show even where its delays are a small part of each column.
    for &rank in &lateness.stragglers {
        emphasis[rank] = 5.0;
    }
    for (call, &delay) in calls.all.iter().zip(&lateness.delays) {
        let begin = call.record.begin;
        let end = if call.is_unfinished { trace.time.end } else { call.record.end };
        let row = rows.of(call.rank);
        if begin <= time.end && end >= time.start {
            // Gloo's calls have no length, and are drawn as marks.
            let end = if begin == end { column_of(begin) + 1.0 } else { column_of(end) };
            inside[row].add(column_of(begin)..end, 1.0 / rows.ranks(row).len() as f64);
        }
        late[row].add(column_of(begin.saturating_sub(delay))..column_of(begin), emphasis[call.rank]);
    }

    let row_height = (256 / rows.count).clamp(4, 16);
    let bottom = (rows.count * row_height) as f64;
    let column_width = WIDTH as usize / columns;
    let mut paths = BTreeMap::<Shading, String>::new();
    for (row, (inside, late)) in inside.into_iter().zip(late).enumerate() {
        let paints: Vec<Shading> = inside.shares().zip(late.shares()).map(Shading::of).collect();
        let mut x = LEFT as usize;
        for run in paints.chunk_by(|a, b| a == b) {
            let y = row * row_height;
            let width = run.len() * column_width;
            let height = row_height - row_height / 8;
            *paths.entry(run[0]).or_default() += &format!("M{x} {y}h{width}v{height}h-{width}z");
            x += width;
        }
    }

    let mut svg = Svg::new(LEFT + WIDTH + 26.0, bottom + 30.0, "Each rank's calls over time");
    for (paint, steps) in paths {
        svg.path(&format!("crisp {}", paint.class()), &steps);
    }
    for (row, label) in rows.labels(16) {
        svg.text("end on-light", [LEFT - 8.0, ((row as f64 + 0.5) * row_height as f64).max(5.0)], &label);
    }
    for tick in ticks(length, 10.0) {
        let x = LEFT + tick / length * WIDTH;
        svg.line("rule", &[[x, bottom], [x, bottom + 5.0]]);
        svg.text("middle", [x, bottom + 13.0], &if tick == 0.0 { "0".into() } else { duration(tick) });
    }
    svg.finish()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shading {
    Outside,
    Inside(usize),
    Late,
}

impl Shading {
    fn of((inside, late): (f64, f64)) -> Shading {
        match (inside, late) {
            (_, 0.25..) => Shading::Late,
            (0.01.., _) => Shading::Inside(shade(0.55 * inside.min(1.0))),
            _ => Shading::Outside,
        }
    }

    fn class(self) -> String {
        match self {
            Shading::Outside => "blank".into(),
            Shading::Inside(shade) => format!("shade{shade}"),
            Shading::Late => "late".into(),
        }
    }
}

/// How much of each column is covered, kept as the change from the column before so that a long call costs no more.
#[derive(Clone)]
struct Coverage(Vec<f64>);

impl Coverage {
    fn new(columns: usize) -> Coverage {
        Coverage(vec![0.0; columns])
    }

    fn add(&mut self, columns: Range<f64>, weight: f64) {
        for (edge, weight) in [(columns.start, weight), (columns.end, -weight)] {
            let parts = [1.0 - edge.fract(), edge.fract()];
            self.0.iter_mut().skip(edge as usize).zip(parts).for_each(|(change, part)| *change += weight * part);
        }
    }

    fn shares(self) -> impl Iterator<Item = f64> {
        self.0.into_iter().scan(0.0, |share, change| {
            *share += change;
            Some(*share)
        })
    }
}
