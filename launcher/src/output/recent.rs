//! What a rank has lately written to either stream, until it is taken for the job's record.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::secrets::Secrets;

/// More than a record keeps, so that a secret which the cut would split is still masked.
const MAX_BYTES: usize = 20 << 10;

#[derive(Clone, Default)]
pub struct RecentOutput(Arc<Mutex<Untaken>>);

#[derive(Default)]
struct Untaken {
    bytes: VecDeque<u8>,
    skipped: u64,
    has_grown: bool,
}

impl RecentOutput {
    pub fn push(&self, bytes: &[u8]) {
        let untaken = &mut *self.0.lock().unwrap();
        let (left_out, kept) = bytes.split_at(bytes.len().saturating_sub(MAX_BYTES));
        untaken.bytes.extend(kept);
        let pushed_out = untaken.bytes.drain(..untaken.bytes.len().saturating_sub(MAX_BYTES)).len();
        untaken.skipped += (left_out.len() + pushed_out) as u64;
        untaken.has_grown = true;
    }

    /// Returns how many bytes are left out, and at most `most` that follow them. A line that is still being written
    /// waits, unless this `is_last`.
    pub fn take(&self, most: usize, is_last: bool, secrets: &Secrets) -> Option<(u64, String)> {
        let (skipped, bytes) = {
            let untaken = &mut *self.0.lock().unwrap();
            let whole_lines = untaken.bytes.iter().rposition(|byte| b"\r\n".contains(byte)).map_or(0, |end| end + 1);
            let may_wait =
                std::mem::take(&mut untaken.has_grown) && !is_last && untaken.bytes.len() - whole_lines < most;
            let length = Some(if may_wait { whole_lines } else { untaken.bytes.len() }).filter(|&length| length > 0)?;
            (std::mem::take(&mut untaken.skipped), untaken.bytes.drain(..length).collect::<Vec<u8>>())
        };
        let mut text = secrets.masked(&String::from_utf8_lossy(&bytes));
        let cut = text.ceil_char_boundary(text.len().saturating_sub(most));
        Some((skipped + cut as u64, text.split_off(cut)))
    }
}
