//! `report.html`. It has no script and loads nothing, and no chart grows beyond [`svg::MOST_ROWS`] rows.

mod bandwidth;
mod heat_map;
mod lateness;
pub mod svg;
mod timeline;

use self::svg::escaped;
use crate::words::Answer;
use crate::{Analysis, Summary};

pub(crate) fn html(analysis: &Analysis, words: &Summary) -> String {
    let job = escaped(&analysis.trace.ranks[0].heading.job);
    let extent = escaped(&words.extent);
    let arrivals = answer("Arrivals", &words.arrivals);
    let links = answer("Links", &words.links);
    let mut notes: String = words.notes.iter().map(|note| format!("<li>{}</li>", escaped(note))).collect();
    if !notes.is_empty() {
        notes = format!(r#"<section class="wide"><ul>{notes}</ul></section>"#);
    }
    let [heat_map, lateness, bandwidth, timeline] =
        [heat_map::html, lateness::html, bandwidth::html, timeline::html].map(|chart| chart(analysis));
    let body = format!(
        r#"<header class="wide"><h1>rsrun trace <code>{job}</code></h1><p>{extent}</p></header>
{arrivals}
{links}
{notes}
<div class="stack">
<section><h2>Lateness per rank</h2>{lateness}</section>
<section><h2>Bandwidth by size</h2>{bandwidth}</section>
</div>
<section><h2>Rank pairs</h2>{heat_map}</section>
<section class="wide"><h2>Timeline</h2>{timeline}</section>"#
    );
    document(&format!("rsrun trace: {}", analysis.trace.ranks[0].heading.job), &body)
}

/// A whole page in rsrun's style. `body` is HTML.
pub fn document(title: &str, body: &str) -> String {
    let title = escaped(title);
    let style = include_str!("style.css");
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
"#
    )
}

fn answer(topic: &str, Answer { outcome, headline, details }: &Answer) -> String {
    let details: String = details.iter().map(|detail| format!("<p>{}</p>", escaped(detail))).collect();
    let headline = escaped(headline);
    format!(r#"<section class="answer {outcome:?}"><h2>{topic}</h2><strong>{headline}</strong>{details}</section>"#)
}

pub fn caption(text: &str) -> String {
    format!(r#"<p class="caption">{}</p>"#, escaped(text))
}

fn empty(reason: &str) -> String {
    format!(r#"<p class="empty">{}</p>"#, escaped(reason))
}
