//! The page of `rsrun report`.

use rsrun_trace::page::svg::{Svg, escaped, ticks};
use rsrun_trace::page::{caption, document};

use super::account::{self, in_words};
use super::{AttemptRecord, JobRecord};
use crate::report::counted;

const WIDTH: f64 = 1100.0;
const LABEL_WIDTH: f64 = 70.0;
const MAX_ROWS: usize = 100;

/// `state` is the word for how the job stands, and `start` the time of its start.
pub fn html(record: &JobRecord, state: &str, start: &str) -> String {
    let title = format!("rsrun job {}", record.name());
    let length = in_words(record.updated - record.started);
    let hosts = record.attempts.last().map_or("no node", |attempt| &attempt.hosts);
    let ranks = counted(record.ranks(), "rank");
    let restarts = counted(record.restarts(), "restart");
    let extent = escaped(&format!("{ranks} on {hosts}, from {start} for {length}, with {restarts}"));
    let body = format!(
        r#"<header class="wide"><h1>{} <code>{}</code></h1><p>{extent}</p></header>
{}
<section><h2>Where the time went</h2>{}</section>
<section class="wide"><h2>Timeline</h2>{}</section>
<section class="wide"><h2>Attempts</h2>{}</section>
<section class="wide"><h2>Events</h2>{}</section>"#,
        escaped(&title),
        escaped(&record.command),
        verdict(record, state),
        time_account(record),
        timeline(record),
        attempts(record),
        events(record),
    );
    document(&title, &body)
}

fn verdict(record: &JobRecord, state: &str) -> String {
    let end = record.end.as_ref();
    let (tone, headline) = match end {
        Some(end) if end.exit_code == 0 => ("Healthy", "The job has succeeded".to_string()),
        Some(end) => ("Found", end.cause.clone().unwrap_or(state.into())),
        None if state == "running" => ("", "The job is still running".into()),
        None => ("Found", "rsrun was killed, or its node was lost, before it could give a verdict".into()),
    };
    let code = end.map(|end| format!("<p>Exit code {}</p>", end.exit_code)).unwrap_or_default();
    let text = end.and_then(|end| end.verdict.as_ref()).map(|text| format!("<pre>{}</pre>", escaped(text)));
    let headline = escaped(&headline);
    let text = text.unwrap_or_default();
    format!(r#"<section class="answer {tone}"><h2>Verdict</h2><strong>{headline}</strong>{code}{text}</section>"#)
}

fn time_account(record: &JobRecord) -> String {
    const ROW: f64 = 26.0;
    let parts = account::of(record);
    let total = parts.iter().map(|part| part.seconds).sum::<f64>().max(1e-3);
    let mut svg = Svg::new(540.0, ROW * parts.len() as f64, "Where the time went");
    for (row, part) in parts.iter().enumerate() {
        let y = ROW * row as f64;
        let width = 280.0 * part.seconds / total;
        svg.text("end", [130.0, y + ROW / 2.0], part.name);
        svg.rectangle(part.key, [140.0, y + 4.0], [width, ROW - 8.0], "");
        let figure = format!("{}, {:.0}%", in_words(part.seconds), 100.0 * part.seconds / total);
        svg.text("", [146.0 + width, y + ROW / 2.0], &figure);
    }
    svg.finish()
}

fn timeline(record: &JobRecord) -> String {
    let length = (record.updated - record.started).max(1.0);
    let x =
        |time: f64| LABEL_WIDTH + (time - record.started).clamp(0.0, length) / length * (WIDTH - LABEL_WIDTH - 30.0);
    let mut svg = Svg::new(WIDTH, 104.0, "The attempts and the events over time");
    let (unit, name) =
        [(3600.0, "h"), (60.0, "min")].into_iter().find(|(unit, _)| length > 4.0 * unit).unwrap_or((1.0, "s"));
    for tick in ticks(length / unit, 10.0) {
        let x = x(record.started + tick * unit);
        svg.line("rule", &[[x, 0.0], [x, 84.0]]);
        svg.text("middle", [x, 94.0], &format!("{tick} {name}"));
    }
    svg.text("", [0.0, 26.0], "Attempts");
    svg.text("", [0.0, 66.0], "Events");
    let mut bar = |class: &str, [from, to]: [f64; 2], tip: &str| {
        svg.rectangle(class, [x(from), 10.0], [(x(to) - x(from)).max(0.0), 32.0], tip);
    };
    for (index, attempt) in record.attempts.iter().enumerate() {
        let end = attempt.ended.unwrap_or(record.updated);
        let tip = format!("attempt {}: {}", attempt.number, how_it_ended(attempt));
        let start = if index == 0 { record.started } else { attempt.started };
        let is_last = index + 1 == record.attempts.len();
        bar("training", [start, end], &tip);
        bar(
            if index == 0 { "start_up" } else { "restarts" },
            [start, attempt.started + attempt.start_up_seconds],
            &tip,
        );
        bar(if is_last { "shutdown" } else { "restarts" }, [end - attempt.stopping_seconds, end], &tip);
    }
    for event in &record.events {
        event
            .waited_seconds
            .into_iter()
            .for_each(|waited| bar("hangs", [event.time - waited, event.time], &event.text));
    }
    for event in &record.events {
        svg.dot("curve0", [x(event.time), 66.0], &event.text);
    }
    for attempt in record.attempts.iter().filter(|attempt| attempt.cause.is_some()) {
        let time = attempt.ended.unwrap_or(record.updated) - attempt.stopping_seconds;
        svg.dot("failure", [x(time), 66.0], how_it_ended(attempt));
    }
    caption(
        "The colours are those above, and a red dot is the end of an attempt. Rest the pointer on a mark for its text.",
    ) + &svg.finish()
}

fn how_it_ended(attempt: &AttemptRecord) -> &str {
    attempt.cause.as_deref().or(attempt.outcome.as_deref()).unwrap_or("not ended")
}

fn attempts(record: &JobRecord) -> String {
    let row = |attempt: &AttemptRecord| {
        let cause = escaped(how_it_ended(attempt));
        let whole = |verdict| format!("<details><summary>{cause}</summary><pre>{}</pre></details>", escaped(verdict));
        vec![
            attempt.number.to_string(),
            in_words(attempt.started - record.started),
            in_words(attempt.seconds(record.updated)),
            escaped(&format!("{} on {}", attempt.ranks, attempt.hosts)),
            attempt.verdict.as_deref().map_or(cause.clone(), whole),
        ]
    };
    table(&["Attempt", "After", "Lasted", "Ranks", "End"], record.attempts.iter().map(row).collect())
}

fn events(record: &JobRecord) -> String {
    let rows = record.events.iter().map(|event| vec![in_words(event.time - record.started), escaped(&event.text)]);
    table(&["After", "Event"], rows.collect())
}

/// The cells are HTML.
fn table(headings: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return caption("There are none.");
    }
    let cut = rows.len().saturating_sub(MAX_ROWS);
    let note = if cut > 0 { caption(&format!("These are the last {MAX_ROWS}.")) } else { String::new() };
    let body: String = rows[cut..].iter().map(|row| format!("<tr><td>{}</td></tr>", row.join("</td><td>"))).collect();
    format!("{note}<table><tr><th>{}</th></tr>{body}</table>", headings.join("</th><th>"))
}
