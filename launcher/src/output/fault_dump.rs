//! Reads the stacks that Python's `faulthandler` writes.

use rsrun_proto::job::Frame;

pub const FATAL_ERROR: &str = "Fatal Python error: ";

/// Each thread's heading and its frames, with the outermost first. The main thread comes last.
fn threads(text: &str) -> impl Iterator<Item = (&str, Vec<Frame>)> {
    let blocks = text.split("\n\n").filter_map(|block| block.split_once("(most recent call first):"));
    let frames = |lines: &str| lines.lines().rev().filter_map(frame).collect::<Vec<_>>();
    blocks.map(move |(heading, lines)| (heading, frames(lines))).filter(|(_, frames)| !frames.is_empty())
}

pub fn main_stack(text: &str) -> Option<Vec<Frame>> {
    threads(text).last().map(|(_, frames)| frames)
}

/// That of the thread which crashed, or the main thread's if that was not one of Python's.
pub fn crashed_stack(text: &str) -> Option<Vec<Frame>> {
    threads(text).find(|(heading, _)| heading.contains("Current thread")).map(|(_, frames)| frames).or(main_stack(text))
}

fn frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.trim().strip_prefix("File \"")?.rsplit_once("\", line ")?;
    let (line, function) = rest.split_once(" in ")?;
    let is_machinery = file.starts_with("<frozen ") || file.contains("/_rsrun/") || file.ends_with("/preloader.py");
    Some(Frame { file: file.into(), line: line.parse().ok()?, function: function.into() }).filter(|_| !is_machinery)
}
