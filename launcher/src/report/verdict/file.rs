//! The verdict as JSON, for the log directory and for torchrun's error file.

use rsrun_proto::job::{Cause, Exit, Failure};
use serde_json::{Value, json};

use super::{Ending, headline, host_named_by, outcome};
use crate::os::signals;

const VERSION: u32 = 1;

pub fn contents(cause: Option<&Cause>, ending: &Ending) -> String {
    let (failures, wait, host) = match cause {
        Some(Cause::RankFailed { failure, others, wait, .. }) => {
            ([&**failure].into_iter().chain(others).map(describe).collect(), wait.as_ref(), None)
        }
        Some(Cause::Hung { diagnosis, .. }) => (vec![], Some(diagnosis), None),
        _ => (vec![], None, cause.and_then(host_named_by)),
    };
    let verdict = json!({
        "version": VERSION,
        "outcome": outcome(cause),
        "exit_code": ending.code,
        "headline": cause.map(headline),
        "host": host,
        "failures": failures,
        "wait": wait.map(|wait| json!({ "summary": wait.line, "details": wait.details })),
    });
    format!("{verdict:#}\n")
}

fn describe(failure: &Failure) -> Value {
    json!({
        "rank": failure.rank,
        "host": failure.host,
        "ranks": failure.ranks.iter().collect::<Vec<_>>(),
        "after_seconds": failure.ran_for.as_secs_f64(),
        "exit_code": failure.exit.shell_code(),
        "signal": if let Exit::Signal(signal) = failure.exit { Some(signals::name(signal)) } else { None },
        "out_of_memory": failure.out_of_memory,
        "exception": failure.exception,
        "library_message": failure.library_message,
        "last_words": failure.last_words,
        "logs": failure.log_directory,
    })
}

/// The rank's own error file with the exit code added, or the same shape made from its last words.
pub fn error_record(failure: &Failure, headline: String) -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string();
    let written = failure.error_file.as_ref().and_then(|text| serde_json::from_str(text).ok());
    let mut record: Value = written.unwrap_or_else(|| {
        let extra = json!({ "py_callstack": failure.last_words.join("\n"), "timestamp": now });
        json!({ "message": { "message": headline, "extraInfo": extra } })
    });
    if let Some(message) = record.get_mut("message").and_then(|message| message.as_object_mut()) {
        let code = match failure.exit {
            Exit::Code(code) => code,
            Exit::Signal(signal) => -signal,
        };
        message.insert("errorCode".into(), code.into());
    }
    record.to_string()
}
