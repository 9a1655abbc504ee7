//! Asks NVML in a process of its own, because a call may hang or crash when a GPU has failed.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, ChildStdout};

use anyhow::Result;
use rsrun_comm::{GpuHealth, HealthReader};

use crate::os::vars::Vars;
use crate::os::{gpus, helper};

/// The name under which this binary runs [`serve`].
pub const NAME: &str = "gpu-reader";

pub struct GpuReader {
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl GpuReader {
    /// `None` if the job has no GPU of NVIDIA's here.
    pub fn start(vars: &Vars) -> Option<GpuReader> {
        if !gpus::listed(vars).map_or_else(gpus::has_nvidia_driver, |listed| !listed.is_empty()) {
            return None;
        }
        let child = helper::start(NAME, &[], vars).ok()?;
        Some(GpuReader { questions: child.stdin?, answers: BufReader::new(child.stdout?) })
    }

    pub fn read(&mut self) -> Option<Vec<GpuHealth>> {
        let mut line = String::new();
        self.questions.write_all(b"\n").and_then(|()| self.answers.read_line(&mut line)).ok()?;
        serde_json::from_str(&line).ok()
    }
}

/// Prints a reading for each byte on stdin.
pub fn serve(vars: &Vars) -> Result<i32> {
    let Some(reader) = HealthReader::open(gpus::listed(vars).as_deref()) else { return Ok(0) };
    while io::stdin().read(&mut [0])? == 1 {
        writeln!(io::stdout(), "{}", serde_json::to_string(&reader.read())?)?;
    }
    Ok(0)
}
