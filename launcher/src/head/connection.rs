//! The standard streams of one or more agents on other nodes.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

const KEPT_COMPLAINTS: usize = 4;

pub struct AgentConnection {
    pub input: Box<dyn Write + Send>,
    pub output: Box<dyn BufRead + Send>,
    /// To be called once `output` has ended. It says how the connection did.
    pub finish: Box<dyn FnOnce() -> String + Send>,
}

impl AgentConnection {
    /// `complaint` gets each line of the command's stderr, and returns those to keep for `finish`.
    pub fn to_command(
        mut command: Command,
        complaint: impl Fn(String) -> Option<String> + Send + 'static,
    ) -> Result<AgentConnection> {
        let program = command.get_program().display().to_string();
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().with_context(|| format!("cannot run {program}"))?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        let complaints = std::thread::spawn(move || last_lines(errors, complaint));
        let finish = move || {
            let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
            Some(complaints.join().unwrap_or_default())
                .filter(|said| !said.is_empty())
                .unwrap_or(format!("{program}: {status}"))
        };
        Ok(AgentConnection {
            input: Box::new(input),
            output: Box::new(BufReader::new(output)),
            finish: Box::new(finish),
        })
    }
}

pub fn last_lines(stream: impl Read, keep: impl Fn(String) -> Option<String>) -> String {
    let mut kept = VecDeque::new();
    let lines = BufReader::new(stream).split(b'\n').map_while(Result::ok);
    for line in lines.filter_map(|line| keep(String::from_utf8_lossy(line.trim_ascii()).into())) {
        kept.push_back(line);
        kept.drain(..kept.len().saturating_sub(KEPT_COMPLAINTS));
    }
    Vec::from(kept).join("\n  ")
}
