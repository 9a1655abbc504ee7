//! Cuts agents' messages into lines that survive being merged with those of other agents.

use std::collections::HashMap;

use memchr::memmem;

use super::protocol::ToHead;

const MARK: &[u8] = b"@rsrun:";
/// Slurm keeps a line whole only up to 1024 bytes.
const PART_BYTES: usize = 1000;

/// Each line is the mark, the node's number, `+` or on the last line `=`, and a part of the JSON.
pub fn encode(node: u32, message: &ToHead) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    let mut parts = json.chunks(PART_BYTES).peekable();
    let mut lines = Vec::new();
    while let Some(part) = parts.next() {
        let header = format!("{node}{}", if parts.peek().is_some() { '+' } else { '=' });
        lines.extend([MARK, header.as_bytes(), part, b"\n"].concat());
    }
    lines
}

#[derive(Debug, PartialEq)]
pub enum UplinkLine {
    Message(u32, ToHead),
    Part(u32),
    /// Something else wrote it, such as a site's prolog script.
    Foreign,
}

#[derive(Default)]
pub struct FrameDecoder {
    incomplete: HashMap<u32, Vec<u8>>,
}

impl FrameDecoder {
    /// `line` has no line end.
    pub fn read(&mut self, line: &[u8]) -> UplinkLine {
        self.try_read(line).unwrap_or(UplinkLine::Foreign)
    }

    fn try_read(&mut self, line: &[u8]) -> Option<UplinkLine> {
        // A foreign writer may have left its line unfinished.
        let line = &line[memmem::find(line, MARK)? + MARK.len()..];
        let digits = line.iter().position(|byte| !byte.is_ascii_digit())?;
        let node = str::from_utf8(&line[..digits]).ok()?.parse().ok()?;
        self.incomplete.entry(node).or_default().extend_from_slice(&line[digits + 1..]);
        if line[digits] == b'+' {
            return Some(UplinkLine::Part(node));
        }
        Some(UplinkLine::Message(node, serde_json::from_slice(&self.incomplete.remove(&node)?).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_messages_of_two_nodes_survive_interleaving() {
        let message = |node: u32| ToHead::Message(format!("@rsrun:{node}=\né").repeat(400));
        let [first, second] = [0, 17].map(|node| encode(node, &message(node)));
        let lines = |bytes: &[u8]| bytes.split(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect::<Vec<_>>();
        let mut merged: Vec<_> =
            [first, second].iter().flat_map(|bytes| lines(bytes).into_iter().enumerate()).collect();
        merged.sort_by_key(|(index, _)| *index);
        assert!(merged.iter().all(|(_, line)| line.len() < 1024));
        let mut decoder = FrameDecoder::default();
        let mut read: Vec<UplinkLine> = merged.iter().map(|(_, line)| decoder.read(line)).collect();
        read.retain(|line| matches!(line, UplinkLine::Message(..)));
        assert_eq!(read, [UplinkLine::Message(0, message(0)), UplinkLine::Message(17, message(17))]);
        assert_eq!(decoder.read(b"prolog: hello"), UplinkLine::Foreign);
    }
}
