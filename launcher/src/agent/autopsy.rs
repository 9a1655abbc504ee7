//! Describes the ranks that have failed, once their output has ended.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Instant;

use rsrun_proto::job::{Exit, Failure, FailureKind, Failures};
use rsrun_server::running_time::{now, since};
use tokio::sync::oneshot;

use super::Member;
use super::last_words::{self, LastWords};
use super::ranks::Ranks;
use crate::lookout::{Lookout, errors};
use crate::output::pump::Remains;

pub const ERROR_FILE: &str = "error.json";
const MAX_ERROR_FILE_BYTES: u64 = 512 << 10;

/// What is kept of a rank to explain its failure.
pub struct Record {
    pub rank: u32,
    pub directory: Option<PathBuf>,
    /// The ends of its streams, with stderr last.
    pub streams: Vec<oneshot::Receiver<Remains>>,
    pub start_error: Option<String>,
}

/// The kind of a rank's failure, as far as that is known before its output has been read.
pub fn first_impression(lookout: &Lookout, index: usize) -> FailureKind {
    let from_library = lookout.library_failure(index, Some(now())).map(|(failure, _)| failure.kind());
    from_library.or(lookout.raised(index).map(|raised| raised.kind())).unwrap_or(FailureKind::Own)
}

impl Member {
    /// Returns once all output has been passed on. The likeliest cause comes first.
    pub(super) async fn autopsy(
        &self,
        records: Vec<Record>,
        ranks: &Ranks,
        lookout: &Lookout,
        started: Instant,
    ) -> Vec<Failure> {
        let (mut failures, mut shown) = (Failures::default(), HashSet::new());
        for (index, mut record) in records.into_iter().enumerate() {
            let mut remains = Remains::default();
            for stream in record.streams.drain(..) {
                remains = stream.await.ok().filter(|later| !later.tail.is_empty()).unwrap_or(remains);
            }
            let traceback = String::from_utf8_lossy(&remains.traceback).into_owned();
            let withheld = Some(traceback).filter(|text| remains.is_withheld && !text.is_empty());
            if withheld.is_some() {
                self.equipment.logs.keep();
            }
            let casualty = ranks.casualties.iter().find(|casualty| casualty.index == index);
            let finding = examine(index, record.start_error.take(), &remains, ranks, lookout);
            let Finding { kind, words, began, library_message } = finding;
            let is_bystander = ranks.stopped_for_failure() && ranks.exit_of(index) != Some(&Exit::Code(0));
            if began.is_none() && (remains.traceback.is_empty() || !is_bystander) {
                // No verdict will show it. After Ctrl-C, it says where the rank was.
                let is_victim = kind == FailureKind::LostPeer && ranks.is_stopping();
                if let Some(text) = withheld.filter(|_| !is_victim && shown.insert(words.lines)) {
                    self.agent.audience.say(text.trim_end());
                }
                continue;
            }
            // After the library's failure, a signal comes from us or from a watchdog, and says nothing.
            let exit = casualty.map(|casualty| casualty.exit.clone());
            let exit = exit.filter(|exit| library_message.is_none() || matches!(exit, Exit::Code(_)));
            let directory =
                record.directory.filter(|path| fs::read_dir(path).is_ok_and(|mut files| files.next().is_some()));
            let error_file = directory.as_ref().and_then(|directory| fs::File::open(directory.join(ERROR_FILE)).ok());
            let failure = Failure {
                rank: record.rank,
                host: self.host.clone(),
                ranks: [record.rank].into_iter().collect(),
                exit: exit.unwrap_or(Exit::Code(1)),
                ran_for: began.unwrap_or_else(now) - started,
                ago: began.map(since).unwrap_or_default(),
                kind,
                library_message,
                was_stopped: began.is_none(),
                out_of_memory: lookout.ran_out_of_memory(index),
                withheld: withheld.filter(|_| !words.is_whole),
                exception: words.exception,
                last_words: words.lines,
                error_file: error_file.and_then(|file| io::read_to_string(file.take(MAX_ERROR_FILE_BYTES)).ok()),
                log_directory: directory.map(|path| path.display().to_string()),
            };
            failures.add(failure, now());
        }
        failures.folded(now())
    }
}

struct Finding {
    kind: FailureKind,
    words: LastWords,
    /// When it began to fail, unless it did not, or only after it was told to stop.
    began: Option<Instant>,
    library_message: Option<String>,
}

fn examine(index: usize, start_error: Option<String>, remains: &Remains, ranks: &Ranks, lookout: &Lookout) -> Finding {
    let died = ranks.casualties.iter().find(|casualty| casualty.index == index).map(|casualty| casualty.began);
    if let Some(message) = start_error {
        let words = LastWords { lines: message.lines().map(String::from).collect(), ..LastWords::default() };
        return Finding { kind: FailureKind::CannotStart, words, began: died, library_message: None };
    }
    let own = examine_program(index, died, remains, ranks, lookout);
    match lookout.library_failure(index, died) {
        // What the program does about the library's error is a consequence, but what it raised before is not.
        Some((failure, came)) if own.kind.blames_peer() || own.began.is_none_or(|began| began >= came) => {
            Finding { kind: failure.kind(), began: Some(came), library_message: Some(failure.message), ..own }
        }
        _ => own,
    }
}

fn examine_program(
    index: usize,
    died: Option<Instant>,
    remains: &Remains,
    ranks: &Ranks,
    lookout: &Lookout,
) -> Finding {
    let has_traceback = !remains.traceback.is_empty();
    let printed = last_words::pick(if has_traceback { &remains.traceback } else { &remains.tail }, has_traceback);
    let left = ranks.left_before_stop(index);
    let finding = |kind, words, began| Finding { kind, words, began, library_message: None };
    // A wrapper script may have survived its Python's exception, and failed later.
    if let Some(raised) = lookout.raised(index).filter(|_| printed.exception.is_some() || left.is_some()) {
        let words = match &raised.earlier {
            Some(earlier) if raised.kind() == FailureKind::Unfinished => last_words::of_exception(earlier),
            _ if printed.exception.is_none() => last_words::of_exception(&raised),
            _ => printed,
        };
        return finding(raised.kind(), words, died.or(left));
    }
    match lookout.handling(index) {
        Some((handled, _)) if left.is_some() && handled.kind() == FailureKind::Own => {
            finding(FailureKind::Unfinished, last_words::of_exception(&handled), left)
        }
        Some((handled, false)) if died.is_some() && printed.exception.is_none() => {
            let words = last_words::of_exception(&handled);
            let words = if has_traceback { LastWords { exception: words.exception, ..printed } } else { words };
            finding(handled.kind(), words, died)
        }
        _ => {
            let output = String::from_utf8_lossy(&remains.tail);
            // A crash's own message, such as that of NCCL's watchdog, comes before Python's dump.
            let error = match &printed.exception {
                Some(exception) if has_traceback => exception.clone(),
                None if has_traceback => output.to_string(),
                _ => printed.lines.join("\n"),
            };
            finding(errors::kind_from_output(&error, &output), printed, died)
        }
    }
}
