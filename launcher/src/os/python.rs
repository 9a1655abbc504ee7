//! Finds the Python that runs the ranks.

use std::ffi::OsString;
use std::path::PathBuf;

use super::vars::Vars;

pub fn interpreter(vars: &Vars) -> OsString {
    let chosen = vars.raw("PYTHON_EXEC").filter(|path| !path.is_empty()).map(OsString::from);
    chosen.or_else(|| interpreter_beside_binary().map(Into::into)).unwrap_or("python3".into())
}

/// Only in an environment of the user's. In `/usr/local/bin` or `~/.local/bin` the neighbour is an accident, and the
/// environment that uv or pipx makes for a tool holds nothing but rsrun.
pub fn interpreter_beside_binary() -> Option<PathBuf> {
    let binary = std::env::current_exe().ok()?;
    let prefix = binary.parent()?.parent()?;
    let has_any = |marks: [&str; 2]| marks.iter().any(|mark| prefix.join(mark).exists());
    let is_users = has_any(["pyvenv.cfg", "conda-meta"]) && !has_any(["uv-receipt.toml", "pipx_metadata.json"]);
    Some(binary.with_file_name("python3")).filter(|path| is_users && path.is_file())
}
