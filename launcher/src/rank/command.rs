//! A rank's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;

use memchr::memmem;

use crate::cli::Options;
use crate::vars::Vars;

const LOCAL_RANK_MACRO: &[u8] = b"${local_rank}";
const RUN_PATH: &str = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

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

pub fn build(options: &Options, vars: &Vars, local_rank: u32) -> Command {
    let mut line: Vec<OsString> = Vec::new();
    if options.run_path {
        line.extend([interpreter(vars), "-u".into(), "-c".into(), RUN_PATH.into()]);
    } else if !options.no_python {
        line.extend([interpreter(vars), "-u".into()]);
        line.extend(options.module.then(|| "-m".into()));
    }
    line.extend(options.command.iter().map(|argument| with_local_rank(argument, local_rank)));
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]);
    command
}

/// The one change to an argument, which torchrun documents.
fn with_local_rank(argument: &OsStr, local_rank: u32) -> OsString {
    let (mut rest, mut result) = (argument.as_encoded_bytes(), Vec::new());
    while let Some(at) = memmem::find(rest, LOCAL_RANK_MACRO) {
        result.extend([&rest[..at], local_rank.to_string().as_bytes()].concat());
        rest = &rest[at + LOCAL_RANK_MACRO.len()..];
    }
    OsString::from_vec([&result, rest].concat())
}
