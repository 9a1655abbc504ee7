//! Describes the ranks that have failed, once their output has ended.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Instant;

use rsrun_proto::job::{Exit, Failure, FailureKind, Failures, Report};
use rsrun_server::running_time::{now, since};
use tempfile::TempPath;
use tokio::sync::oneshot;

use super::circumstances::Circumstances;
use super::member::Member;
use super::ranks::Ranks;
use crate::monitor::errors::LibraryFailure;
use crate::monitor::{Monitor, errors};
use crate::output::last_words::{self, LastWords};
use crate::output::pump::StreamTail;
use crate::output::recent::RecentOutput;
use crate::report::diagnosis::ranks::place_in;

pub const ERROR_FILE: &str = "error.json";
const MAX_ERROR_FILE_BYTES: u64 = 512 << 10;

/// What is kept of a rank to explain its failure.
pub struct RankOutput {
    pub rank: u32,
    pub directory: Option<PathBuf>,
    /// The ends of its streams, with stderr last.
    pub streams: Vec<oneshot::Receiver<StreamTail>>,
    pub recent: RecentOutput,
    pub start_error: Option<String>,
    /// Removed with this.
    pub _container_script: Option<TempPath>,
}

/// The kind of a rank's failure, as far as that is known before its output has been read.
pub fn early_failure_kind(monitor: &Monitor, index: usize) -> FailureKind {
    let from_library = monitor.library_failure(index, Some(now())).map(|(failure, _)| failure.kind());
    from_library.or(monitor.raised(index).map(|raised| raised.kind())).unwrap_or(FailureKind::Own)
}

/// Returns once all output has been passed on. The likeliest cause comes first.
pub async fn failures(
    outputs: Vec<RankOutput>,
    ranks: &Ranks,
    monitor: &Monitor,
    started: Instant,
    member: &Member,
) -> Vec<Failure> {
    let mut failures = Failures::default();
    let mut shown = HashSet::new();
    let mut bystanders_place = None;
    let circumstances = Circumstances::new(&member.agent.vars, member.setup.node.slots.len());
    for (index, mut output) in outputs.into_iter().enumerate() {
        let mut stream_tail = StreamTail::default();
        for stream in output.streams.drain(..) {
            stream_tail = stream.await.ok().filter(|later| !later.tail.is_empty()).unwrap_or(stream_tail);
        }
        let traceback = String::from_utf8_lossy(&stream_tail.traceback).into_owned();
        let withheld = Some(traceback).filter(|text| stream_tail.is_withheld && !text.is_empty());
        if withheld.is_some() {
            member.setup.logs.keep();
        }
        let failed_rank = ranks.failed_ranks.iter().find(|failed_rank| failed_rank.index == index);
        let examination = examine(index, output.start_error.take(), &stream_tail, ranks, monitor);
        let Examination { kind, words, began, of_library } = examination;
        let is_bystander = ranks.stopped_for_failure() && ranks.exit_of(index) != Some(&Exit::Code(0));
        if is_bystander && (began.is_none() || kind == FailureKind::LostPeer) && bystanders_place.is_none() {
            bystanders_place = place_in(&monitor.stack(index)).map(|place| (output.rank, place.clone()));
        }
        if began.is_none() && (stream_tail.traceback.is_empty() || !is_bystander) {
            // No verdict will show it. After Ctrl-C, it says where the rank was.
            let is_victim = kind == FailureKind::LostPeer && ranks.is_stopping();
            if let Some(text) = withheld.filter(|_| !is_victim && shown.insert(words.lines)) {
                member.agent.sink.say(text.trim_end());
            }
            continue;
        }
        // After the library's failure, a signal comes from us or from a watchdog, and says nothing.
        let exit = failed_rank.map(|failed_rank| failed_rank.exit.clone());
        let exit = exit.filter(|exit| of_library.is_none() || matches!(exit, Exit::Code(_)));
        let exit = exit.or(of_library.as_ref().and_then(|failure| failure.exit_code).map(Exit::Code));
        let directory =
            output.directory.filter(|path| fs::read_dir(path).is_ok_and(|mut files| files.next().is_some()));
        let error_file = directory.as_ref().and_then(|directory| fs::File::open(directory.join(ERROR_FILE)).ok());
        let raised = monitor.raised(index);
        let mut failure = Failure {
            rank: output.rank,
            host: member.host.clone(),
            ranks: [output.rank].into_iter().collect(),
            exit: exit.unwrap_or(Exit::Code(1)),
            ran_for: began.unwrap_or_else(now) - started,
            ago: began.map(since).unwrap_or_default(),
            kind,
            library_message: of_library.map(|failure| failure.message),
            was_stopped: began.is_none(),
            out_of_memory: monitor.ran_out_of_memory(index),
            withheld: withheld.filter(|_| !words.is_whole),
            exception: words.exception,
            last_words: words.lines,
            place: place_in(raised.as_ref().map_or(&words.stack, |raised| &raised.stack)).cloned(),
            peer_place: None,
            circumstances: Vec::new(),
            error_file: error_file.and_then(|file| io::read_to_string(file.take(MAX_ERROR_FILE_BYTES)).ok()),
            log_directory: directory.map(|path| path.display().to_string()),
        };
        let python = raised.and_then(|raised| raised.python);
        failure.circumstances = circumstances.of(&failure, python.as_deref(), monitor.resident_bytes(index));
        failures.add(failure, now());
    }
    if let Some((rank, place)) = bystanders_place {
        member.report(Report::StoppedAt(rank, place));
    }
    failures.folded(now())
}

struct Examination {
    kind: FailureKind,
    words: LastWords,
    /// When it began to fail, unless it did not, or only after it was told to stop.
    began: Option<Instant>,
    of_library: Option<LibraryFailure>,
}

fn examine(
    index: usize,
    start_error: Option<String>,
    stream_tail: &StreamTail,
    ranks: &Ranks,
    monitor: &Monitor,
) -> Examination {
    let died =
        ranks.failed_ranks.iter().find(|failed_rank| failed_rank.index == index).map(|failed_rank| failed_rank.began);
    if let Some(message) = start_error {
        let words = LastWords { lines: message.lines().map(String::from).collect(), ..LastWords::default() };
        return Examination { kind: FailureKind::CannotStart, words, began: died, of_library: None };
    }
    let own = examine_program(index, died, stream_tail, ranks, monitor);
    match monitor.library_failure(index, died) {
        // What the program does about the library's error is a consequence, but what it raised before is not.
        Some((failure, came)) if own.kind.blames_peer() || own.began.is_none_or(|began| began >= came) => {
            Examination { kind: failure.kind(), began: Some(came), of_library: Some(failure), ..own }
        }
        _ => own,
    }
}

fn examine_program(
    index: usize,
    died: Option<Instant>,
    stream_tail: &StreamTail,
    ranks: &Ranks,
    monitor: &Monitor,
) -> Examination {
    let has_traceback = !stream_tail.traceback.is_empty();
    let printed =
        last_words::pick(if has_traceback { &stream_tail.traceback } else { &stream_tail.tail }, has_traceback);
    let left = ranks.left_before_stop(index);
    let examination = |kind, words, began| Examination { kind, words, began, of_library: None };
    // A wrapper script may have survived its Python's exception, and failed later.
    if let Some(raised) = monitor.raised(index).filter(|_| printed.exception.is_some() || left.is_some()) {
        let words = match &raised.earlier {
            Some(earlier) if raised.kind() == FailureKind::Unfinished => earlier.last_words(),
            _ if printed.exception.is_none() => raised.last_words(),
            _ => printed,
        };
        return examination(raised.kind(), words, died.or(left));
    }
    match monitor.handling(index) {
        Some((handled, _)) if left.is_some() && handled.kind() == FailureKind::Own => {
            examination(FailureKind::Unfinished, handled.last_words(), left)
        }
        Some((handled, false)) if died.is_some() && printed.exception.is_none() && handled.may_have_lasted() => {
            let words = handled.last_words();
            let words = if has_traceback { LastWords { exception: words.exception, ..printed } } else { words };
            examination(handled.kind(), words, died)
        }
        _ => {
            let output = String::from_utf8_lossy(&stream_tail.tail);
            // A crash's own message, such as that of NCCL's watchdog, comes before Python's dump.
            let error = match &printed.exception {
                Some(exception) if has_traceback => exception.clone(),
                None if has_traceback => output.to_string(),
                _ => printed.lines.join("\n"),
            };
            let died_of = |signal| {
                [Exit::Signal(signal), Exit::Code(128 + signal)].iter().any(|exit| ranks.exit_of(index) == Some(exit))
            };
            let was_aborted = died_of(libc::SIGABRT);
            let has_crashed = was_aborted || died_of(libc::SIGSEGV);
            let cause = has_crashed.then(|| last_words::cause_of_crash(&stream_tail.tail, was_aborted)).flatten();
            let error = format!("{error}\n{}", cause.as_deref().unwrap_or_default());
            let words = LastWords { exception: printed.exception.or(cause), ..printed };
            examination(errors::kind_from_output(&error, &output), words, died)
        }
    }
}
