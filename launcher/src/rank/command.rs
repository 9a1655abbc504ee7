//! A rank's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use memchr::memmem;

use crate::config::Options;
use crate::os::python::interpreter;
use crate::os::vars::Vars;

const LOCAL_RANK_MACRO: &[u8] = b"${local_rank}";
const RUN_PATH: &str = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

pub fn argv(options: &Options, vars: &Vars, local_rank: u32) -> Vec<OsString> {
    let mut line: Vec<OsString> = Vec::new();
    if options.run_path {
        line.extend([interpreter(vars), "-u".into(), "-c".into(), RUN_PATH.into()]);
    } else if !options.no_python {
        line.extend([interpreter(vars), "-u".into()]);
        if options.module {
            line.push("-m".into());
        }
    }
    line.extend(options.command.iter().map(|argument| with_local_rank(argument, local_rank)));
    line
}

/// The one change to an argument, which torchrun documents.
fn with_local_rank(argument: &OsStr, local_rank: u32) -> OsString {
    let mut rest = argument.as_encoded_bytes();
    let mut result = Vec::new();
    while let Some(at) = memmem::find(rest, LOCAL_RANK_MACRO) {
        result.extend([&rest[..at], local_rank.to_string().as_bytes()].concat());
        rest = &rest[at + LOCAL_RANK_MACRO.len()..];
    }
    OsString::from_vec([&result, rest].concat())
}
