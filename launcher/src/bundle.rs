//! Puts the embedded library, headers and Python files where ranks can load them.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

use crate::os::vars::Vars;

static LIBRARY: &[u8] = include_bytes!(env!("RSRUN_LIBRARY"));
/// Holds the library under NCCL's name. That is a copy, so that the CPU backend's is never taken for NCCL. The name is
/// only a link, because programs such as DeepEP refuse to run if `/proc/self/maps` shows a second `libnccl`.
pub const SHIM_DIRECTORY: &str = "_rsrun/nccl";

static LIBRARIES: [(&str, &[u8]); 2] = [("_rsrun/librsrun.so", LIBRARY), ("_rsrun/nccl/librsrun.so", LIBRARY)];
/// All of `comm/python` and `kernels/include/rsrun`, as the build script lists them.
static SOURCES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));
/// Each with its target. A C program is linked against the second.
const LINKS: [(&str, &str); 2] =
    [("_rsrun/nccl/libnccl.so.2", "librsrun.so"), ("include/librsrun.so", "../_rsrun/nccl/librsrun.so")];

/// Returns the directory to put on `PYTHONPATH`. It is named by its contents, so no stale copy is ever loaded.
pub fn extract(vars: &Vars) -> Result<PathBuf> {
    let mut refusals = String::new();
    for cache in caches(vars) {
        match extract_into(&cache) {
            Ok(directory) => return Ok(directory),
            Err(error) => refusals += &format!("\n  {}: {error:#}", cache.display()),
        }
    }
    bail!("cannot unpack rsrun's library:{refusals}\nhint: set RSRUN_CACHE_DIR to a writable directory of your own")
}

/// Returns the directory to give to a compiler.
pub fn extract_headers(vars: &Vars) -> Result<PathBuf> {
    extract(vars).map(|directory| directory.join("include"))
}

/// What [`extract`] will return if its first choice works.
pub fn likely_directory(vars: &Vars) -> PathBuf {
    caches(vars)[0].join(env!("RSRUN_BUNDLE_ID"))
}

/// Puts back what a cleaner or the user has deleted from a directory that [`extract`] has returned.
pub fn restore(directory: &Path) -> Result<()> {
    let cache = directory.parent().context("the library has not been unpacked")?;
    extract_into(cache).map(drop).with_context(|| format!("cannot unpack rsrun's library again in {}", cache.display()))
}

fn caches(vars: &Vars) -> Vec<PathBuf> {
    if let Some(chosen) = vars.text("RSRUN_CACHE_DIR") {
        return vec![chosen.into()];
    }
    let temporary =
        [vars.temporary_directory(), "/dev/shm".into()].map(|shared| shared.join(format!("rsrun-{}", geteuid())));
    vars.user_directory("XDG_CACHE_HOME", ".cache").into_iter().chain(temporary).collect()
}

fn extract_into(cache: &Path) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    let cache = cache.canonicalize()?;
    // Ranks run what is in here, so nobody else may be able to change it.
    let metadata = fs::metadata(&cache)?;
    ensure!(metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0, "another user can write to it");
    ensure!(!statvfs(&cache)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    ensure!(!cache.as_os_str().as_encoded_bytes().contains(&b':'), "PYTHONPATH cannot hold a path with a colon");

    let directory = cache.join(env!("RSRUN_BUNDLE_ID"));
    for (name, contents) in LIBRARIES.iter().chain(SOURCES) {
        let path = directory.join(name);
        let is_whole = || fs::metadata(&path).is_ok_and(|file| file.len() == contents.len() as u64);
        if is_whole() {
            continue;
        }
        // File by file and by renaming: many agents may do this at once, and cleaners remove single files.
        let parent = path.parent().expect("a file has a directory");
        DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        let draft = tempfile::NamedTempFile::new_in(parent)?;
        fs::write(&draft, contents).with_context(|| format!("cannot write {name}"))?;
        // Keep a good copy that appeared meanwhile: on NFS, replacing it would break a rank that has it mapped.
        if let Err(refused) = draft.persist_noclobber(&path)
            && !is_whole()
        {
            refused.file.persist(&path)?;
        }
    }
    for (name, target) in LINKS {
        let link = directory.join(name);
        std::os::unix::fs::symlink(target, &link).or_else(|error| if link.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(directory)
}
