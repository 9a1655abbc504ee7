//! How a user's rsruns on one machine tell each other what they use: each holds a lock on a file that says so.
//!
//! The kernel drops the lock with the process, so nothing stays claimed after a kill.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::os::clock;
use crate::os::vars::Vars;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Devices or nodes, each with how much of it is taken.
pub type Holdings = Vec<(String, u32)>;

#[derive(Serialize, Deserialize)]
pub struct ClaimEntry {
    /// Only claims of one scope name the same things.
    scope: String,
    /// Of the rsrun that the user has started.
    pub pid: u32,
    /// Equal for the agents of one job, and for the roles of one job file.
    pub job: String,
    since: f64,
    /// `None` while it waits.
    pub held: Option<Holdings>,
}

/// It holds until it is dropped.
pub struct GpuClaim {
    file: NamedTempFile,
    entry: ClaimEntry,
}

/// The other claims of a scope.
pub struct Others {
    pub entries: Vec<ClaimEntry>,
    /// How many of them have been waiting for longer.
    pub ahead: usize,
}

impl Others {
    pub fn holders_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a ClaimEntry> {
        self.entries.iter().filter(move |entry| entry.held.iter().flatten().any(|(its, _)| its == name))
    }
}

impl GpuClaim {
    /// Asks `choose` until it returns what to take. No other rsrun chooses meanwhile.
    pub async fn take(
        (scope, job, pid): (String, String, u32),
        vars: &Vars,
        mut choose: impl FnMut(&Others) -> Result<Option<Holdings>>,
    ) -> Result<GpuClaim> {
        let directory = directory(vars)?;
        let entry = ClaimEntry { scope, pid, job, since: clock::now(), held: None };
        let mut turn = lock(&directory).await?;
        let mut claim = GpuClaim { file: NamedTempFile::new_in(&directory)?, entry };
        claim.file.as_file().lock()?;
        loop {
            claim.entry.held = choose(&claim.others(&directory)?)?;
            fs::write(claim.file.path(), serde_json::to_vec(&claim.entry)?)?;
            drop(turn);
            if claim.entry.held.is_some() {
                return Ok(claim);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            turn = lock(&directory).await?;
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.entry.held.iter().flatten().map(|(name, _)| name.clone()).collect()
    }

    fn others(&self, directory: &Path) -> Result<Others> {
        let mut entries: Vec<ClaimEntry> = Vec::new();
        for path in directory.read_dir()?.flatten().map(|file| file.path()).filter(|path| path != self.file.path()) {
            if File::open(&path).is_ok_and(|file| file.try_lock_shared().is_ok()) {
                let _ = fs::remove_file(&path);
            } else {
                entries.extend(fs::read(&path).ok().and_then(|text| serde_json::from_slice(&text).ok()));
            }
        }
        entries.retain(|entry| entry.scope == self.entry.scope);
        let ahead = entries.iter().filter(|entry| entry.held.is_none() && entry.since < self.entry.since).count();
        Ok(Others { entries, ahead })
    }
}

/// Not under `TMPDIR`, which may differ between a user's shells.
fn directory(vars: &Vars) -> Result<PathBuf> {
    let base = Path::new(vars.text("RSRUN_CLAIMS_DIR").unwrap_or("/tmp"));
    let directory = base.join(format!("rsrun-claims-{}-{}", geteuid(), hostname::get()?.display()));
    let make = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let metadata = fs::symlink_metadata(&directory)?;
        ensure!(metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0, "another user can write to it");
        Ok(())
    };
    make().with_context(|| format!("cannot use {} to share out GPUs, or set RSRUN_CLAIMS_DIR", directory.display()))?;
    Ok(directory)
}

/// It gives up after a while, since an rsrun may have been suspended in its turn.
async fn lock(directory: &Path) -> Result<File> {
    let file = File::open(directory)?;
    for _ in 0..5000 {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    anyhow::bail!("another rsrun keeps {} locked", directory.display())
}
