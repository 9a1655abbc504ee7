//! Describes the ranks that have failed, once their output has ended.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Instant;

use rsrun_proto::job::{Exit, Failure, Failures};
use tokio::sync::oneshot;

use super::Member;
use super::last_words::{self, LastWords};
use super::ranks::Ranks;
use crate::lookout::Lookout;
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
            let words = match record.start_error.take() {
                Some(message) => LastWords { lines: vec![message], ..LastWords::default() },
                None if traceback.is_empty() => last_words::pick(&remains.tail, false),
                None => last_words::pick(&remains.traceback, true),
            };
            // A crash's own message, such as that of NCCL's watchdog, comes before Python's dump.
            let says_why = words.exception.clone().unwrap_or_else(|| String::from_utf8_lossy(&remains.tail).into());
            let blames_peer = match lookout.raised(index).filter(|_| words.exception.is_some()) {
                Some(raised) => last_words::blames_a_peer(&raised),
                None if traceback.is_empty() => last_words::blames_a_peer(&words.lines.join("\n")),
                None => last_words::blames_a_peer(&says_why),
            };
            let withheld = Some(traceback.clone()).filter(|text| remains.is_withheld && !text.is_empty());
            let casualty = ranks.casualties.iter().find(|casualty| casualty.index == index);
            let is_bystander = ranks.stopped_for_failure() && ranks.exit_of(index) != Some(&Exit::Code(0));
            if withheld.is_some() {
                self.equipment.logs.keep();
            }
            if casualty.is_none() && (traceback.is_empty() || !is_bystander) {
                // No verdict will show it. After Ctrl-C, it says where the rank was.
                if let Some(text) =
                    withheld.filter(|_| !(blames_peer && ranks.is_stopping()) && shown.insert(words.lines))
                {
                    self.agent.audience.say(text.trim_end());
                }
                continue;
            }
            let began = casualty.map_or_else(Instant::now, |casualty| casualty.began);
            let directory =
                record.directory.filter(|path| fs::read_dir(path).is_ok_and(|mut files| files.next().is_some()));
            let error_file = directory.as_ref().and_then(|directory| fs::File::open(directory.join(ERROR_FILE)).ok());
            let failure = Failure {
                rank: record.rank,
                host: self.host.clone(),
                ranks: [record.rank].into_iter().collect(),
                exit: casualty.map_or(Exit::Code(1), |casualty| casualty.exit.clone()),
                ran_for: began - started,
                ago: began.elapsed(),
                blames_peer,
                was_stopped: casualty.is_none(),
                out_of_memory: lookout.ran_out_of_memory(index),
                withheld: withheld.filter(|_| !words.is_whole),
                exception: words.exception,
                last_words: words.lines,
                error_file: error_file.and_then(|file| io::read_to_string(file.take(MAX_ERROR_FILE_BYTES)).ok()),
                log_directory: directory.map(|path| path.display().to_string()),
            };
            failures.add(failure, Instant::now());
        }
        failures.folded(Instant::now())
    }
}
