//! The directory of records. A job has two files there, whose names sort by its start and say what it is called.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde::Deserialize;

use crate::os::clock;
use crate::os::vars::Vars;
use crate::report::record::tails::Tails;
use crate::report::record::{self, JobRecord};
use rsrun_sys::random;

/// A running job writes its record this often, and counts as lost after some times as long.
pub const HEARTBEAT_SECONDS: f64 = 30.0;
const MISSED_BEATS: f64 = 3.5;
const MAX_NAME_CHARS: usize = 48;

pub fn directory(vars: &Vars) -> Result<PathBuf> {
    let state = vars.user_directory("XDG_STATE_HOME", ".local/state");
    Ok(state.context("there are no records, because neither HOME nor XDG_STATE_HOME is set")?.join("jobs"))
}

/// The path of a job's files, without their extensions.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobFiles(PathBuf);

impl JobFiles {
    pub fn new(directory: &Path, record: &JobRecord, array_job: Option<&str>) -> JobFiles {
        let pid = record.writer.pid.to_string();
        let mut names = vec![Some(&*pid), record.slurm_job.as_deref(), array_job, Some(&record.run_id)];
        names.dedup();
        let names: Vec<String> = names.into_iter().flatten().map(as_part_of_name).collect();
        JobFiles(directory.join(format!("{:013}+{}", (record.started * 1e3) as u64, names.join("+"))))
    }

    /// The newest first.
    pub fn all(directory: &Path) -> Result<Vec<JobFiles>> {
        let entries = match fs::read_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", directory.display()))?,
        };
        let stem = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_string());
        let mut stems: Vec<String> = entries.flatten().filter_map(stem).collect();
        stems.sort_unstable();
        Ok(stems.into_iter().rev().map(|stem| JobFiles(directory.join(stem))).collect())
    }

    /// By Slurm's id, the `--rdzv-id` or rsrun's process id, and the last only if no job has that as another name.
    pub fn called(directory: &Path, name: &str) -> Result<Vec<JobFiles>> {
        let name = as_part_of_name(name);
        let fits = |its: &str| random::is_name_of(&name, its);
        let (named, others): (Vec<_>, Vec<_>) =
            JobFiles::all(directory)?.into_iter().partition(|job| job.parts().skip(2).any(fits));
        Ok(if named.is_empty() {
            others.into_iter().filter(|job| job.parts().nth(1) == Some(&name)).collect()
        } else {
            named
        })
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default().split('+')
    }

    /// The process id of the rsrun that began it.
    pub fn first_pid(&self) -> &str {
        self.parts().nth(1).unwrap_or_default()
    }

    pub fn record_path(&self) -> PathBuf {
        self.0.with_extension("json")
    }

    fn output_path(&self) -> PathBuf {
        self.0.with_extension("output")
    }

    pub fn read(&self) -> Result<JobRecord> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = self.record_path();
        let read = || {
            let contents = fs::read(&path)?;
            let record = serde_json::from_slice::<JobRecord>(&contents);
            let version = match &record {
                Ok(record) => record.version,
                Err(_) => serde_json::from_slice::<Versioned>(&contents)?.version,
            };
            ensure!(version <= record::VERSION, "it has version {version}, so a newer rsrun has written it");
            Ok(record?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn read_output(&self) -> Result<Tails> {
        let path = self.output_path();
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Tails::default()),
            contents => contents.map_err(Into::into).and_then(|contents| Tails::parse(&contents)),
        }
        .with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write(&self, record: &JobRecord) -> Result<()> {
        self.replace(&self.record_path(), &serde_json::to_vec(record)?)
    }

    pub fn write_output(&self, contents: &str) -> Result<()> {
        self.replace(&self.output_path(), contents.as_bytes())
    }

    pub fn append_output(&self, entries: &str) -> Result<()> {
        Ok(File::options().append(true).open(self.output_path())?.write_all(entries.as_bytes())?)
    }

    /// A reader, and a full disk, leave the old contents or the new. A draft that a kill leaves is pruned with the job.
    fn replace(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let draft = self.0.with_extension(format!("draft{}", std::process::id()));
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(self.0.parent().unwrap_or(&self.0))?;
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?.write_all(contents)?;
            fs::rename(&draft, path)
        };
        write()
            .inspect_err(|_| drop(fs::remove_file(&draft)))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// `running`, `lost`, or how it has ended.
pub fn state_of(record: &JobRecord) -> &str {
    let has_died_here = || {
        hostname::get().is_ok_and(|host| host == *record.writer.host)
            && kill(Pid::from_raw(record.writer.pid as i32), None) == Err(nix::Error::ESRCH)
    };
    match &record.end {
        Some(end) => &end.outcome,
        None if clock::now() - record.updated > MISSED_BEATS * HEARTBEAT_SECONDS || has_died_here() => "lost",
        None => "running",
    }
}

fn as_part_of_name(name: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || letter == '-' { letter } else { '_' };
    name.trim().chars().take(MAX_NAME_CHARS).map(plain).collect()
}
