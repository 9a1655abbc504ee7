//! Passes the coordinator's addresses through the user's home directory, which a cluster's nodes usually share.
//! It is for launchers that name no host, or whose names do not resolve.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use super::CoordinatorAddress;
use crate::os::vars::Vars;
use crate::schedulers;

pub struct AddressFile {
    directory: PathBuf,
    file: PathBuf,
}

/// Removes the file when it is dropped.
pub struct PostedAddress(PathBuf);

impl AddressFile {
    pub fn of(job: &str, vars: &Vars) -> Option<AddressFile> {
        let cache =
            vars.text("RSRUN_CACHE_DIR").map(PathBuf::from).or(vars.user_directory("XDG_CACHE_HOME", ".cache"))?;
        let directory = cache.join("meetings");
        Some(AddressFile { file: directory.join(format!("{:016x}", schedulers::stable_hash(job))), directory })
    }

    /// A failure is no error, because the agents may well meet without this.
    pub fn post(self, announced_address: &CoordinatorAddress) -> Option<PostedAddress> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory).ok()?;
        fs::write(&self.file, serde_json::to_vec(announced_address).ok()?).ok().map(|()| PostedAddress(self.file))
    }

    pub fn look(&self) -> Option<CoordinatorAddress> {
        // Opening the directory makes NFS forget that the file was missing.
        fs::read_dir(&self.directory).ok()?;
        serde_json::from_slice(&fs::read(&self.file).ok()?).ok()
    }
}

impl Drop for PostedAddress {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
