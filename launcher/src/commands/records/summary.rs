//! What `rsrun status` shows of a job that no longer answers.

use serde_json::{Value, json};

use crate::history::files::state_of;
use crate::os::clock;
use crate::report::record::account::{self, in_words};
use crate::report::record::{AttemptRecord, JobRecord};
use crate::report::{counted, one_line, table};

const JSON_VERSION: u32 = 1;
const MAX_ATTEMPTS_SHOWN: usize = 10;
const CAUSE_CHARS: usize = 160;

/// That of its end, or else of its last restart.
pub fn cause_of(record: &JobRecord) -> Option<&str> {
    let of_end = record.end.as_ref().and_then(|end| end.cause.as_deref());
    of_end.or(record.attempts.iter().rev().find_map(|attempt| attempt.cause.as_deref()))
}

pub fn text(record: &JobRecord) -> Vec<String> {
    let how = match (state_of(record), &record.end) {
        ("success", _) => "has succeeded".into(),
        (_, Some(end)) => format!("has ended with exit code {}", end.exit_code),
        ("running", _) => "was last heard of".into(),
        _ => "has ended without a verdict, because its rsrun was killed or its node lost,".to_string(),
    };
    let total = record.updated - record.started;
    let hosts = record.attempts.last().map(|last| format!("{} on {}", counted(last.ranks, "rank"), last.hosts));
    let mut lines = vec![
        format!("job {} {how} after {}", record.name(), in_words(total)),
        format!("{}, started {}: {}", hosts.unwrap_or("no ranks".into()), clock::local(record.started), record.command),
        String::new(),
    ];
    lines.extend(attempts(record));

    let mut rows = vec![vec!["TIME".to_string(), "SPENT".into(), "SHARE".into()]];
    for part in account::of(record).iter().filter(|part| part.seconds >= 0.05 || part.key == "training") {
        rows.push(vec![
            part.name.into(),
            in_words(part.seconds),
            format!("{:.0}%", 100.0 * part.seconds / total.max(1e-3)),
        ]);
    }
    lines.extend(table(&rows));
    let verdict = record.end.as_ref().and_then(|end| end.verdict.as_ref());
    lines.extend(verdict.map(|verdict| format!("\n{verdict}")));
    lines
}

fn attempts(record: &JobRecord) -> Vec<String> {
    let Some(shown) = record.attempts.rchunks(MAX_ATTEMPTS_SHOWN).next() else { return Vec::new() };
    let row = |attempt: &AttemptRecord| {
        let end = attempt.cause.as_deref().or(attempt.outcome.as_deref()).unwrap_or("-");
        let times = [attempt.started - record.started, attempt.seconds(record.updated)].map(in_words);
        [[attempt.number.to_string()].as_slice(), &times, &[attempt.ranks.to_string(), one_line(end, CAUSE_CHARS)]]
            .concat()
    };
    let headings = ["ATTEMPT", "AFTER", "LASTED", "RANKS", "END"].map(String::from).to_vec();
    let mut lines = table(&[headings].into_iter().chain(shown.iter().map(row)).collect::<Vec<_>>());
    if shown.len() < record.attempts.len() {
        lines.push("--json has the earlier attempts".into());
    }
    lines.push(String::new());
    lines
}

pub fn brief_json(record: &JobRecord) -> Value {
    json!({
        "job": record.name(),
        "run_id": record.run_id,
        "state": state_of(record),
        "exit_code": record.end.as_ref().map(|end| end.exit_code),
        "cause": cause_of(record),
        "command": record.command,
        "directory": record.directory,
        "started": record.started,
        "running_seconds": record.updated - record.started,
        "world_size": record.ranks(),
        "node_count": record.nodes.len(),
        "restarts": record.restarts(),
    })
}

pub fn json(record: &JobRecord) -> Value {
    let mut summary = brief_json(record);
    summary["version"] = JSON_VERSION.into();
    summary["nodes"] = record.nodes.iter().map(|(host, ranks)| json!({ "host": host, "ranks": ranks })).collect();
    summary["attempts"] = json!(record.attempts);
    summary["events"] = json!(record.events);
    summary["seconds"] = account::of(record).iter().map(|part| (part.key, part.seconds)).collect();
    summary["verdict"] = json!(record.end.as_ref().and_then(|end| end.verdict.as_ref()));
    summary
}
