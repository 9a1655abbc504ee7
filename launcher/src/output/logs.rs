//! The log directory, laid out as torchrun does: `<dir>/<run id>_<random>/attempt_<n>/<local rank>/`.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Default)]
pub struct Logs {
    /// `None` under `--log-dir /dev/null`.
    run: Option<PathBuf>,
    /// The directory above that, if rsrun made it up.
    temporary: Option<PathBuf>,
    /// Even a made-up directory is to stay.
    is_kept: Cell<bool>,
}

impl Logs {
    pub fn create(chosen: Option<PathBuf>, temporary_directory: &Path, run_id: &str) -> Result<Logs> {
        let (base, temporary) = match chosen.filter(|chosen| !chosen.as_os_str().is_empty()) {
            Some(chosen) if chosen == Path::new("/dev/null") => return Ok(Logs::default()),
            Some(chosen) => (std::path::absolute(chosen)?, None),
            None => {
                let base = private_directory(temporary_directory, "torchelastic")?;
                (base.clone(), Some(base))
            }
        };
        let name: String = run_id.replace('/', "_").chars().take(60).collect();
        Ok(Logs { run: Some(private_directory(&base, &name)?), temporary, is_kept: false.into() })
    }

    pub fn is_temporary(&self) -> bool {
        self.temporary.is_some()
    }

    pub fn keep(&self) {
        self.is_kept.set(true);
    }

    /// Where the verdict goes, unless nobody will be able to read it.
    pub fn verdict_file(&self) -> Option<PathBuf> {
        self.run.as_ref().filter(|_| self.is_kept.get() || !self.is_temporary()).map(|run| run.join("verdict.json"))
    }

    /// This agent's directory, if the user has chosen where it is.
    pub fn chosen(&self) -> Option<&Path> {
        self.run.as_deref().filter(|_| !self.is_temporary())
    }

    /// Lets [`by_rank`] lead to the rank's directory. A file system without links has no index.
    pub fn index(&self, attempt: u32, local_rank: u32, rank: u32) {
        if let Some(link) = self.chosen().map(|run| by_rank(run, rank, attempt))
            && link.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok())
        {
            let _ = symlink(format!("../../attempt_{attempt}/{local_rank}"), link);
        }
    }

    pub fn rank(&self, attempt: u32, local_rank: u32) -> Option<PathBuf> {
        self.run.as_ref().map(|run| run.join(format!("attempt_{attempt}/{local_rank}")))
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        if let Some(temporary) = self.temporary.as_ref().filter(|_| !self.is_kept.get()) {
            let _ = fs::remove_dir_all(temporary);
        }
    }
}

/// The logs of a global rank, below one agent's directory.
pub fn by_rank(run: &Path, rank: u32, attempt: u32) -> PathBuf {
    run.join(format!("by_rank/{rank}/attempt_{attempt}"))
}

fn private_directory(parent: &Path, name: &str) -> Result<PathBuf> {
    let create = || {
        fs::create_dir_all(parent)?;
        tempfile::Builder::new()
            .prefix(&format!("{name}_"))
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent)
    };
    Ok(create()
        .with_context(|| {
            format!("cannot create a log directory in {} (--log-dir names another place)", parent.display())
        })?
        .keep())
}
