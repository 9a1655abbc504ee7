//! The lines of JSON that the command of `--on-event` gets.

use rsrun_proto::job::{Cause, Event, Notice, RankSet};
use serde_json::json;

use super::record::JobRecord;
use super::{counted, verdict};
use crate::output::secrets::Secrets;

const VERSION: u32 = 1;
const MAX_RANKS_LISTED: usize = 64;

#[derive(Default)]
pub struct Alerts {
    /// The wait that goes on has had its alert.
    is_stalled: bool,
}

#[derive(Default)]
struct Alert<'a> {
    kind: &'static str,
    text: String,
    host: Option<&'a String>,
    ranks: Option<&'a RankSet>,
}

impl Alerts {
    /// `record` has the event already.
    pub fn after(&mut self, event: &Event, record: &JobRecord, secrets: &Secrets) -> Option<String> {
        Some(line(self.alert(event, record)?, record, secrets))
    }

    fn alert<'a>(&mut self, event: &'a Event, record: &JobRecord) -> Option<Alert<'a>> {
        let words = |notice| verdict::notice(notice).lines().take(1).collect::<String>().replacen("rsrun: ", "", 1);
        match event {
            Event::Started { attempt, .. } => {
                self.is_stalled = false;
                let kind = if *attempt == 0 && record.requeues == 0 { "started" } else { "restarted" };
                let text =
                    format!("{kind} with {} on {}", counted(record.ranks(), "rank"), record.attempts.last()?.hosts);
                Some(Alert { kind, text, ..Alert::default() })
            }
            Event::Notice(Notice::WaitIsOver(_)) => {
                self.is_stalled = false;
                None
            }
            Event::Notice(notice @ Notice::Wait { diagnosis, .. }) => {
                self.stall(words(notice), diagnosis.culprit_host.as_ref())
            }
            Event::Notice(notice @ Notice::Stragglers(ranks, _)) => {
                Some(Alert { kind: "straggler", text: words(notice), host: None, ranks: Some(ranks) })
            }
            Event::AttemptEnded { cause: Some(cause), hosts_at_fault, .. } => {
                let text = verdict::headline(cause);
                let host = hosts_at_fault.first();
                match cause {
                    Cause::Hung { .. } => self.stall(text, host),
                    Cause::RankFailed { failure, .. } => {
                        Some(Alert { kind: "rank_failed", text, host, ranks: Some(&failure.ranks) })
                    }
                    Cause::NodeLost { .. } | Cause::CutOff(_) => {
                        Some(Alert { kind: "node_lost", text, host: verdict::host_named_by(cause), ranks: None })
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }

    fn stall<'a>(&mut self, text: String, host: Option<&'a String>) -> Option<Alert<'a>> {
        (!std::mem::replace(&mut self.is_stalled, true)).then_some(Alert { kind: "stalled", text, host, ranks: None })
    }
}

/// For a record that has its end.
pub fn finished(record: &JobRecord, secrets: &Secrets) -> String {
    let cause = record.end.as_ref().and_then(|end| end.cause.as_ref());
    let text = cause.map_or("finished well".into(), |cause| format!("failed: {cause}"));
    line(Alert { kind: "finished", text, ..Alert::default() }, record, secrets)
}

fn line(Alert { kind, text, host, ranks }: Alert, record: &JobRecord, secrets: &Secrets) -> String {
    let alert = json!({
        "version": VERSION,
        "event": kind,
        "time": record.updated,
        "job": record.name(),
        "attempt": record.attempts.last().map(|attempt| attempt.number),
        "host": host,
        "ranks": ranks.map(|ranks| ranks.iter().take(MAX_RANKS_LISTED).collect::<Vec<_>>()),
        "exit_code": record.end.as_ref().map(|end| end.exit_code),
        "text": format!("job {}: {}", record.name(), secrets.masked(&text)),
    });
    format!("{alert}\n")
}
