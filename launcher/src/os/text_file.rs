//! Reads a file that a user wrote.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_MEBIBYTES: u64 = 16;

pub fn read(path: &Path) -> Result<String> {
    let read = || {
        let mut file = File::open(path)?.take(MAX_MEBIBYTES << 20);
        let text = io::read_to_string(&mut file);
        ensure!(file.limit() > 0, "it is {MAX_MEBIBYTES} MiB or more");
        Ok(text?.trim_start_matches('\u{feff}').to_string())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// For another program's file, which may be missing, and whose comments may be in any encoding.
pub fn read_leniently(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}
