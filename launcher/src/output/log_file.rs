//! One stream's file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::os::limits;

/// Unasked, a long job must not fill the temporary directory, which may be memory. Two files of this size are kept.
const ROTATION_BYTES: usize = 16 << 20;

pub struct LogFile {
    path: PathBuf,
    file: Option<File>,
    /// How much may still be written before the file is set aside, if its size is limited.
    room: Option<usize>,
}

impl LogFile {
    /// One that the user asked for is there from the start, as under torchrun.
    pub fn requested(path: PathBuf) -> Result<LogFile> {
        Ok(LogFile { file: Some(append_to(&path)?), path, room: None })
    }

    pub fn on_first_write(path: PathBuf, is_limited: bool) -> LogFile {
        LogFile { path, file: None, room: is_limited.then(rotation_bytes) }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.file.is_some() && self.room.is_some_and(|room| room < bytes.len()) {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
            self.file = None;
            self.room = Some(rotation_bytes());
        }
        self.room = self.room.map(|room| room.saturating_sub(bytes.len()));
        let file = self.file.take().map_or_else(|| append_to(&self.path), Ok)?;
        let outcome: io::Result<()> = self.file.insert(file).write_all(bytes);
        outcome.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn rotation_bytes() -> usize {
    ROTATION_BYTES.min(limits::file_size())
}

pub fn append_to(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).with_context(|| format!("cannot create {}", path.display()))
}
