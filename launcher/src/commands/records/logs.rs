//! `rsrun logs`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::history::files::state_of;
use crate::os::vars::Vars;
use crate::output::logs::by_rank;
use crate::report::counted;
use crate::report::record::JobRecord;
use crate::report::record::tails::{Tail, Tails};

const REFRESH: Duration = Duration::from_millis(500);
const LOG_FILES: [&str; 3] = ["output.log", "stdout.log", "stderr.log"];

/// Prints the end of each rank's output, or all of one rank's if the job had a --log-dir.
#[derive(Debug, Parser)]
#[command(name = "rsrun logs", bin_name = "rsrun logs")]
pub struct LogsOptions {
    /// Slurm's job id, the --rdzv-id, or the process id of rsrun [default: your last job]
    job: Option<String>,
    /// Only this global rank, without a label on each line
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Counted from 0 [default: the latest]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Go on printing until the job, or that attempt, ends
    #[arg(long, short)]
    follow: bool,
}

pub fn run(options: &LogsOptions, vars: &Vars) -> Result<i32> {
    match show(options, vars) {
        Err(error)
            if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(0)
        }
        outcome => outcome.map(|()| 0),
    }
}

fn show(options: &LogsOptions, vars: &Vars) -> Result<()> {
    let (files, mut record) = super::choose(options.job.as_deref(), vars)?;
    let first = options.attempt.unwrap_or(record.restarts());
    check(&record, first, options)?;
    let mut printer = Printer { only_rank: options.rank, ..Printer::default() };
    loop {
        let tails = files.read_output()?;
        for attempt in first..=options.attempt.unwrap_or(record.restarts()) {
            printer.print_news(&record, &tails, attempt)?;
        }
        let is_over =
            options.attempt.is_some_and(|attempt| attempt < record.restarts()) || state_of(&record) != "running";
        if is_over || !options.follow {
            let was_dropped = tails.all.keys().next().is_some_and(|(oldest, _)| *oldest > first);
            if printer.shown.is_empty() && printer.read.is_empty() {
                let reason = if was_dropped { ", since later attempts may have taken its room" } else { "" };
                eprintln!("rsrun: the record has no such output from attempt {first}{reason}");
            }
            return printer.end_line();
        }
        std::thread::sleep(REFRESH);
        record = files.read()?;
    }
}

fn check(record: &JobRecord, attempt: u32, options: &LogsOptions) -> Result<()> {
    let name = record.name();
    let latest = record.restarts();
    ensure!(attempt <= latest, "job {name} has no attempt {attempt}: they count from 0, and its latest is {latest}");
    if let Some((rank, found)) = options.rank.zip(record.attempts.iter().find(|its| its.number == attempt)) {
        ensure!(
            rank < found.ranks,
            "job {name} has no rank {rank}: attempt {attempt} had {}",
            counted(found.ranks, "rank")
        );
    }
    Ok(())
}

#[derive(Default)]
struct Printer {
    only_rank: Option<u32>,
    /// How far each attempt and rank has been printed, and each file.
    shown: HashMap<(u32, u32), u64>,
    read: HashMap<PathBuf, u64>,
    /// Whose line is unfinished.
    open_line: Option<(u32, u32)>,
}

impl Printer {
    fn print_news(&mut self, record: &JobRecord, tails: &Tails, attempt: u32) -> Result<()> {
        if let Some(directory) = self.only_rank.and_then(|rank| log_directory(record, rank, attempt)) {
            return LOG_FILES.iter().try_for_each(|name| self.print_file(directory.join(name)));
        }
        let ranks = self.only_rank.map_or((0, u32::MAX), |rank| (rank, rank));
        tails.all.range((attempt, ranks.0)..=(attempt, ranks.1)).try_for_each(|(&key, tail)| self.print_tail(key, tail))
    }

    fn print_file(&mut self, path: PathBuf) -> Result<()> {
        let Ok(mut file) = File::open(&path) else { return Ok(()) };
        let read = self.read.entry(path).or_default();
        file.seek(SeekFrom::Start(*read))?;
        *read += io::copy(&mut file, &mut io::stdout())?;
        Ok(io::stdout().flush()?)
    }

    fn print_tail(&mut self, key: (u32, u32), tail: &Tail) -> Result<()> {
        let shown = self.shown.insert(key, tail.end()).unwrap_or(0);
        let mut news = tail.text.get(shown.saturating_sub(tail.offset) as usize..).unwrap_or_default();
        if news.is_empty() {
            return Ok(());
        }
        let label = if self.only_rank.is_some() { String::new() } else { format!("[rank {}] ", key.1) };
        if self.open_line != Some(key) || shown < tail.offset {
            self.end_line()?;
        }
        let mut text = String::new();
        if shown < tail.offset {
            // The first line has lost its start.
            news = news.split_once('\n').map(|(_, rest)| rest).filter(|rest| !rest.is_empty()).unwrap_or(news);
            text += &format!("{label}[{} bytes are not in the record]\n", tail.end() - news.len() as u64 - shown);
        }
        for line in news.split_inclusive('\n') {
            text.extend([if self.open_line.take().is_some() { "" } else { &label }, line]);
        }
        self.open_line = (!news.ends_with('\n')).then_some(key);
        Ok(io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())?)
    }

    fn end_line(&mut self) -> Result<()> {
        Ok(self.open_line.take().map_or(Ok(()), |_| writeln!(io::stdout()))?)
    }
}

/// After a requeue, the log directories count attempts from 0 again, so only the latest run's can be told apart.
fn log_directory(record: &JobRecord, rank: u32, attempt: u32) -> Option<PathBuf> {
    let attempt = attempt.checked_sub(record.writer.earlier_attempts)?;
    record.log_directories.iter().map(|run| by_rank(Path::new(run), rank, attempt)).find(|directory| directory.is_dir())
}
