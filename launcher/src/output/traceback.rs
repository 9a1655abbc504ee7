//! Keeps a rank's dying traceback from the console, so that the verdict can show it once for all ranks.

use std::time::{Duration, Instant};

use memchr::memmem::find;
use rsrun_server::running_time::now;

use super::fault_dump::FATAL_ERROR;

/// The start-up hook writes these around an uncaught exception. They are no part of the output.
const BEGINS: &[u8] = b"\x1b]rsrun;traceback\x07";
const ENDS: &[u8] = b"\x1b]rsrun;end\x07";
const MARKS: [&[u8]; 3] = [BEGINS, ENDS, FATAL_ERROR.as_bytes()];
/// On a busy node torch takes seconds to end. A rank that is still there after this long may well go on, as a script
/// does whose Python has failed.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Traceback {
    pub text: Vec<u8>,
    began: Option<Instant>,
    is_open: bool,
}

#[derive(Debug, PartialEq)]
pub enum LineKind<'a> {
    Ordinary(&'a [u8]),
    Withheld(&'a [u8]),
}

impl Traceback {
    /// Whether a read may have cut a mark in two.
    pub fn may_continue(bytes: &[u8]) -> bool {
        MARKS.iter().any(|mark| (1..mark.len()).any(|length| bytes.ends_with(&mark[..length])))
    }

    pub fn sift<'a>(&mut self, mut bytes: &'a [u8]) -> Vec<LineKind<'a>> {
        let mut parts = Vec::new();
        while let Some((at, mark)) = MARKS.iter().filter_map(|&mark| Some((find(bytes, mark)?, mark))).min() {
            parts.extend(self.take(&bytes[..at]));
            self.is_open = mark != ENDS;
            if mark == FATAL_ERROR.as_bytes() {
                parts.extend(self.take(&bytes[at..at + mark.len()]));
            }
            bytes = &bytes[at + mark.len()..];
        }
        parts.extend(self.take(bytes));
        parts
    }

    fn take<'a>(&mut self, bytes: &'a [u8]) -> Option<LineKind<'a>> {
        if self.is_open && !bytes.is_empty() {
            self.began.get_or_insert_with(now);
            self.text.extend_from_slice(bytes);
        }
        (!bytes.is_empty()).then_some(if self.is_open { LineKind::Withheld(bytes) } else { LineKind::Ordinary(bytes) })
    }

    /// When to show it after all.
    pub fn due(&self) -> Option<Instant> {
        self.began.map(|began| if self.text.len() > MAX_BYTES { began } else { began + LONGEST_HOLD })
    }

    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(self).text
    }
}

#[cfg(test)]
mod tests {
    use super::LineKind::*;
    use super::*;

    #[test]
    fn marks_vanish_and_a_crash_keeps_its_first_words() {
        let mut traceback = Traceback::default();
        let stream = [b"a", BEGINS, b"b", ENDS, b"c"].concat();
        assert_eq!(traceback.sift(&stream), [Ordinary(b"a"), Withheld(b"b"), Ordinary(b"c")]);
        assert_eq!(traceback.sift(b"dFatal Python error: x")[0], Ordinary(b"d"));
        assert_eq!(traceback.release(), b"bFatal Python error: x");
        assert_eq!(traceback.sift(b"e"), [Ordinary(b"e")]);
        assert!(Traceback::may_continue(&stream[..5]) && !Traceback::may_continue(&stream));
    }
}
