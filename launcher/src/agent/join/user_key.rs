//! A key in the user's home directory, by which nodes that share the directory know each other.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use nix::unistd::geteuid;
use rsrun_sys::random;

use crate::os::vars::Vars;

pub struct UserKey {
    /// Random digits, and the name of the host that made them.
    pub bytes: Vec<u8>,
    is_from_elsewhere: bool,
    /// A host that finds another's key leaves this file, which tells the maker that the directory is shared.
    marker: PathBuf,
}

impl UserKey {
    /// `None` if there is no home directory to keep it in, or if another user could know it.
    pub fn open(vars: &Vars, host: &str) -> Option<UserKey> {
        let directory = vars.user_directory("XDG_CACHE_HOME", ".cache")?;
        let path = directory.join("key");
        let marker = directory.join("key-is-shared");
        let maker = format!(" {host}");
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory).ok()?;
            let mut draft = tempfile::NamedTempFile::new_in(&directory).ok()?;
            draft.write_all((random::id().ok()? + &maker).as_bytes()).ok()?;
            // Another node may have come first.
            let _ = draft.persist_noclobber(&path);
        }
        fs::metadata(&path).ok().filter(|file| file.uid() == geteuid().as_raw() && file.mode() & 0o077 == 0)?;
        let bytes = fs::read(path).ok().filter(|key| !key.is_empty())?;
        let is_from_elsewhere = !bytes.ends_with(maker.as_bytes());
        if is_from_elsewhere && !marker.exists() {
            let _ = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&marker);
        }
        Some(UserKey { bytes, is_from_elsewhere, marker })
    }

    /// Whether more than one host has used it.
    pub fn is_known_to_be_shared(&self) -> bool {
        // Opening the directory makes NFS forget that the file was missing.
        self.is_from_elsewhere || self.marker.parent().map(fs::read_dir).is_some() && self.marker.exists()
    }
}
