//! Picks the lines that say why a rank failed.

use rsrun_proto::job::Frame;

use super::causes;
use super::fault_dump::{self, FATAL_ERROR};

const MAX_LINES: usize = 12;
/// Of an exception's message.
const MAX_MESSAGE_LINES: usize = 4;
const MAX_LINE_CHARS: usize = 400;
const TRACEBACK: &str = "Traceback (most recent call last)";

#[derive(Debug, Default, PartialEq)]
pub struct LastWords {
    pub lines: Vec<String>,
    /// The line that names the uncaught exception.
    pub exception: Option<String>,
    /// The lines hold all of the traceback that matters.
    pub is_whole: bool,
    /// Where it crashed.
    pub stack: Vec<Frame>,
}

/// `tail` is the end of the rank's output. With a Python traceback in it, the lines end with the exception, not
/// with the warnings that were printed on the way out. `is_traceback` says that `tail` is known to be the last one.
pub fn pick(tail: &[u8], is_traceback: bool) -> LastWords {
    let text = String::from_utf8_lossy(tail);
    let mut in_traceback = is_traceback;
    let lines = text.lines().filter_map(|line| match in_traceback {
        true => {
            // The first line that is not indented names the exception.
            let line = plain(line);
            in_traceback = is_traceback || line.starts_with(' ');
            Some(line)
        }
        // Of a progress bar, only the last drawing counts.
        false => {
            in_traceback = line.contains(TRACEBACK);
            line.rsplit('\r').find(|frame| !frame.trim().is_empty()).map(plain)
        }
    });
    let lines: Vec<String> = lines.filter(|line| !line.trim().is_empty() && !is_underlining(line)).collect();
    let from_crash = || text.rfind(FATAL_ERROR).and_then(|start| crash(&text[start..]));
    from_traceback(&lines, is_traceback).or_else(from_crash).unwrap_or_else(|| LastWords {
        is_whole: lines.len() <= MAX_LINES,
        lines: lines[lines.len().saturating_sub(MAX_LINES)..].to_vec(),
        ..LastWords::default()
    })
}

/// What the C++ runtime, the C library or NCCL's watchdog has said before the rank crashed.
pub fn cause_of_crash(tail: &[u8], was_aborted: bool) -> Option<String> {
    let text = String::from_utf8_lossy(tail);
    let before = &text[..text.rfind(FATAL_ERROR).unwrap_or(text.len())];
    causes::of_crash(&before.lines().map(plain).filter(|line| !line.is_empty()).collect::<Vec<_>>(), was_aborted)
}

fn from_traceback(lines: &[String], is_traceback: bool) -> Option<LastWords> {
    let reraised = (0..lines.len()).rev().find_map(|index| causes::reraised(lines, index));
    // A worker's traceback may be quoted in the message, and is then indented or labelled.
    let start = lines.iter().rposition(|line| line.starts_with(TRACEBACK))?;
    let exception = start + 1 + lines[start + 1..].iter().position(|line| !line.starts_with(' '))?;
    let (exception, text) = reraised.unwrap_or_else(|| (exception, lines[exception].clone()));
    // A traceback that is followed by much more was handled, and is not why the rank ended.
    if !is_traceback && lines.len() - exception > MAX_LINES {
        return None;
    }
    let end = lines.len().min(exception + MAX_MESSAGE_LINES);
    let first = start.max(end.saturating_sub(MAX_LINES));
    let shown = lines[first..end].to_vec();
    let is_whole = shown.len() == lines.len() && shown.iter().all(|line| line.chars().count() < MAX_LINE_CHARS);
    Some(LastWords { lines: shown, exception: Some(text), is_whole, stack: Vec::new() })
}

fn crash(dump: &str) -> Option<LastWords> {
    let frames = fault_dump::crashed_stack(dump)?;
    let shown = frames[frames.len().saturating_sub(MAX_LINES - 1)..].iter();
    let lines = shown.map(frame_line).chain(dump.lines().next().map(String::from)).collect();
    Some(LastWords { lines, exception: None, is_whole: frames.len() < MAX_LINES, stack: frames })
}

/// For an exception that the rank has not printed.
pub fn of_exception(text: &str, stack: &[Frame]) -> LastWords {
    let frames = stack.iter().map(frame_line);
    let lines: Vec<String> = [format!("{TRACEBACK}:")].into_iter().chain(frames).chain([text.into()]).collect();
    pick(lines.join("\n").as_bytes(), true)
}

fn frame_line(frame: &Frame) -> String {
    format!("  File \"{}\", line {}, in {}", frame.file, frame.line, frame.function)
}

/// Without colours or carriage returns, and without the "[rank3]: " that torch puts before each line.
fn plain(line: &str) -> String {
    let line = anstream::adapter::strip_str(line).to_string().replace('\r', "\\r");
    let unlabelled = line.strip_prefix("[rank").and_then(|rest| rest.split_once("]: ")).map(|(_, rest)| rest);
    unlabelled.unwrap_or(&line).trim_end().chars().take(MAX_LINE_CHARS).collect()
}

fn is_underlining(line: &str) -> bool {
    line.starts_with(' ') && line.chars().all(|letter| " ^~".contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceback_displaces_what_came_before() {
        let tail = "step 1\n[rank1]: Traceback (most recent call last):\n[rank1]:   File \"a.py\"\n[rank1]:   ^^\n\
                    [rank1]: \x1b[35mOSError\x1b[0m: x\n\n";
        let words = pick(tail.as_bytes(), false);
        assert_eq!(words.lines, ["Traceback (most recent call last):", "  File \"a.py\"", "OSError: x"]);
        assert_eq!(words.exception.unwrap(), "OSError: x");
    }

    #[test]
    fn an_old_traceback_does_not() {
        let tail =
            format!("Traceback (most recent call last):\n  File\nOSError\n{}\r1%\r2%\r\nbye", "step\n".repeat(20));
        let words = pick(tail.as_bytes(), false).lines;
        assert_eq!((words.len(), &words[10..]), (MAX_LINES, &["2%".to_string(), "bye".to_string()][..]));
    }
}
