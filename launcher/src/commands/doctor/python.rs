//! Runs the checks that need the job's own Python.

use std::env::{join_paths, split_paths};
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bundle::SHIM_DIRECTORY;
use crate::os::python::interpreter;
use crate::os::vars::Vars;
use crate::output::last_words;

/// Importing torch from a cold shared file system can take minutes.
const TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Serialize, Deserialize)]
pub struct Python {
    pub version: String,
    pub torch: Option<String>,
    /// Why torch cannot use a GPU.
    pub cuda_trouble: Option<String>,
    /// The version and the file of the NCCL that torch loads without rsrun.
    pub nccl: Option<(String, String)>,
}

pub fn inspect(vars: &Vars) -> Result<Python> {
    let mut python = Command::new(interpreter(vars));
    if let Some(path) = vars.raw("LD_LIBRARY_PATH") {
        let others = split_paths(path).filter(|directory| !directory.ends_with(SHIM_DIRECTORY));
        python.env("LD_LIBRARY_PATH", join_paths(others)?);
    }
    run_check("describe", python.env("RSRUN_COMM", "vendor"))
}

/// Returns the library that served it.
pub fn all_reduce_on_gpu(vars: &Vars) -> Result<String> {
    run_check("all_reduce_on_gpu", &mut Command::new(interpreter(vars)))
}

/// Calls a function of `_rsrun.checkup`, which prints its answer last.
fn run_check<T: DeserializeOwned>(function: &str, python: &mut Command) -> Result<T> {
    // `-c` puts the working directory on the path, as an empty entry. It may be anyone's.
    let script = format!(
        "import sys; sys.path[:] = filter(None, sys.path); from _rsrun.checkup import {function}; {function}()"
    );
    let mut streams = [tempfile::tempfile()?, tempfile::tempfile()?];
    python.args(["-c", &script]).stdin(Stdio::null()).stdout(streams[0].try_clone()?).stderr(streams[1].try_clone()?);
    let mut child = python.spawn().with_context(|| format!("cannot run {}", python.get_program().display()))?;
    let start = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed() < TIMEOUT => std::thread::sleep(Duration::from_millis(20)),
            None => bail!(child.kill().map(|()| format!("Python has not finished in {TIMEOUT:?}"))?),
        }
    };
    let [stdout, stderr] = streams.each_mut().map(|stream| {
        let mut bytes = Vec::new();
        stream.rewind().and_then(|()| stream.read_to_end(&mut bytes)).map(|_| bytes)
    });
    if !status.success() {
        let mut words = last_words::pick(&stderr?, false);
        bail!(words.exception.or(words.lines.pop()).unwrap_or(format!("Python ended with {status}")));
    }
    let stdout = String::from_utf8_lossy(&stdout?).into_owned();
    stdout.lines().rev().find_map(|line| serde_json::from_str(line).ok()).context("Python gave no answer")
}
