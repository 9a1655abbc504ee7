//! Merges many streams into one without mixing their lines, and still shows prompts and progress bars.
//!
//! An unfinished line is shown once its writer pauses. It is then *open*, and other lines wait for its end. If
//! that takes too long the line is broken off, and written again from its start when it goes on, or if it is long,
//! when it ends. So every line appears whole.
//! A progress bar, known by its carriage return, draws itself again and so is not waited for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(40);
/// A writer that never pauses has its unfinished line shown after this long.
const LONGEST_HIDDEN: Duration = Duration::from_millis(500);
/// The longest line that is sure to stay whole, and the most that waits behind an open one.
const MAX_BYTES: usize = 16 << 20;
/// To repeat more than this at each break would make the output grow with the square of a line's length.
const MAX_REPEATED_BYTES: usize = 256;

#[derive(Default)]
struct UnfinishedLine {
    /// From the start of the line, or from the last carriage return that has been shown.
    text: Vec<u8>,
    /// When to show the part that has not been shown, and the latest that this may be put off to.
    due: Option<(Instant, Instant)>,
    is_bar: bool,
    /// How much of the text has been written, on any line of the output.
    written: usize,
    /// Its start was left out when it was last opened.
    lacks_start: bool,
}

pub struct Lines<S> {
    limit: Duration,
    unfinished: BTreeMap<S, UnfinishedLine>,
    /// Whose line is open, and how much of its text has been written.
    open: Option<(S, usize)>,
    /// The output ends in the middle of a line, which may be that of a source that has closed.
    mid_line: bool,
    waiting: Vec<u8>,
    waiting_until: Option<Instant>,
    ready: Vec<u8>,
}

impl<S: Copy + Ord> Lines<S> {
    /// `limit` is how long whole lines wait for an open one.
    pub fn new(limit: Duration) -> Self {
        let (unfinished, waiting, ready) = Default::default();
        Lines { limit, unfinished, open: None, mid_line: false, waiting, waiting_until: None, ready }
    }

    /// What to write now.
    pub fn take_ready(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.ready)
    }

    /// When to call [`Lines::advance`].
    pub fn deadline(&self) -> Option<Instant> {
        let showable = self.unfinished.iter().filter(|(source, _)| self.may_show(**source));
        showable.filter_map(|(_, line)| Some(line.due?.0)).chain(self.waiting_until).min()
    }

    pub fn push(&mut self, source: S, bytes: &[u8], now: Instant) {
        let (whole, rest) = bytes.split_at(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        if !whole.is_empty() {
            self.finish(source, whole, now);
        }
        if rest.is_empty() {
            return;
        }
        let line = self.unfinished.entry(source).or_default();
        line.text.extend_from_slice(rest);
        line.is_bar |= rest.contains(&b'\r');
        let latest = line.due.map_or(now + if line.is_bar { PAUSE } else { LONGEST_HIDDEN }, |(_, latest)| latest);
        line.due = Some((latest.min(now + PAUSE), latest));
        if line.text.len() > MAX_BYTES {
            self.close(source);
            self.open = Some((source, 0));
            self.unfinished.insert(source, UnfinishedLine::default());
        } else if self.shown(source).is_some() {
            self.show(source);
        }
    }

    pub fn advance(&mut self, now: Instant) {
        if self.waiting_until.is_some_and(|until| until <= now) {
            self.break_off();
        }
        let due = self.unfinished.iter().filter(|(_, line)| line.due.is_some_and(|(due, _)| due <= now));
        for source in due.map(|(source, _)| *source).collect::<Vec<_>>() {
            if self.may_show(source) {
                self.show(source);
            }
        }
    }

    /// The source has ended. What it left unfinished is written as it is.
    pub fn close(&mut self, source: S) {
        let is_open = self.shown(source).is_some();
        if let Some(line) =
            self.unfinished.get_mut(&source).filter(|line| line.lacks_start || !is_open && line.due.is_some())
        {
            line.written = 0;
            self.break_off();
            self.show(source);
        } else if self.shown(source).is_some() {
            self.show(source);
        }
        self.unfinished.remove(&source);
        if self.open.take_if(|(owner, _)| *owner == source).is_some() && !self.waiting.is_empty() {
            self.break_off();
        }
    }

    pub fn close_all(&mut self) {
        while let Some((&source, _)) = self.unfinished.first_key_value() {
            self.close(source);
        }
    }

    /// Writes whole lines at once, whatever is open.
    pub fn interject(&mut self, text: &[u8]) {
        self.waiting.extend_from_slice(text);
        self.break_off();
    }

    fn shown(&self, source: S) -> Option<usize> {
        self.open.filter(|(owner, _)| *owner == source).map(|(_, shown)| shown)
    }

    fn may_show(&self, source: S) -> bool {
        self.open.is_none_or(|(owner, _)| self.unfinished[&owner].is_bar || owner == source)
    }

    fn finish(&mut self, source: S, ending: &[u8], now: Instant) {
        let UnfinishedLine { text: start, lacks_start, .. } = self.unfinished.remove(&source).unwrap_or_default();
        if lacks_start && self.shown(source).is_some() {
            self.break_off();
        }
        if let Some(shown) = self.shown(source) {
            self.ready.extend([&start[shown..], ending].concat());
            self.mid_line = false;
            return self.break_off();
        }
        self.waiting.extend_from_slice(&start);
        self.waiting.extend_from_slice(ending);
        if self.may_show(source) || self.waiting.len() > MAX_BYTES {
            self.break_off();
        } else {
            self.waiting_until.get_or_insert(now + self.limit);
        }
    }

    /// Ends the open line, if there is one, and lets the waiting ones through.
    fn break_off(&mut self) {
        if std::mem::take(&mut self.mid_line) {
            self.ready.push(b'\n');
        }
        self.ready.append(&mut self.waiting);
        self.open = None;
        self.waiting_until = None;
    }

    fn show(&mut self, source: S) {
        let shown = self.shown(source);
        // Bars of different ranks share a line, as they would on a terminal of their own.
        let draws_over_bar = self.open.is_some() && self.unfinished[&source].text.starts_with(b"\r");
        if shown.is_none() && !draws_over_bar {
            self.break_off();
        }
        let line = self.unfinished.get_mut(&source).expect("only unfinished lines are shown");
        let from = shown.unwrap_or(if line.written > MAX_REPEATED_BYTES { line.written } else { 0 });
        if shown.is_none() {
            line.lacks_start = from > 0;
        }
        let fresh = &line.text[from..];
        self.ready.extend_from_slice(fresh);
        if let Some(frame) = fresh.iter().rposition(|&byte| byte == b'\r') {
            line.text.drain(..from + frame);
            line.lacks_start = false;
        }
        line.due = None;
        line.written = line.text.len();
        self.open = Some((source, line.text.len()));
        self.mid_line = true;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Plays (source, text, milliseconds that then pass), closes the sources and returns the output.
    fn play(script: &[(u8, &str, u64)]) -> String {
        let mut lines = Lines::new(Duration::from_secs(1));
        let mut now = Instant::now();
        for &(source, text, pause) in script {
            lines.push(source, text.as_bytes(), now);
            now += Duration::from_millis(pause);
            while let Some(deadline) = lines.deadline().filter(|deadline| *deadline <= now) {
                lines.advance(deadline);
            }
        }
        lines.close_all();
        String::from_utf8(lines.take_ready()).unwrap()
    }

    #[test]
    fn lines_wait_for_an_open_one() {
        assert_eq!(play(&[(0, "load", 100), (1, "x\n", 500), (0, "ed\n", 0)]), "loaded\nx\n");
    }

    #[test]
    fn a_line_that_stays_open_is_written_again_whole() {
        assert_eq!(play(&[(0, "load", 100), (1, "x\n", 5000), (0, "ed\n", 0)]), "load\nx\nloaded\n");
    }

    #[test]
    fn a_long_line_that_is_broken_off_often_is_repeated_only_at_its_end() {
        let part = "0.123 ".repeat(16);
        for ending in ["\n", ""] {
            let mut script = [(0, part.as_str(), 100), (1, "x\n", 2000)].repeat(500);
            script.push((0, ending, 0));
            let output = play(&script);
            assert!(output.lines().any(|line| line == part.repeat(500)));
            assert!(output.len() < 3 * 500 * part.len(), "{} bytes", output.len());
        }
    }

    #[test]
    fn bars_share_a_line_and_make_way() {
        assert_eq!(
            play(&[(0, "\r1%", 100), (1, "\r2%", 100), (2, "x\n", 0), (0, "\r3%", 100)]),
            "\r1%\r2%\nx\n\r1%\r3%"
        );
    }

    #[test]
    fn last_words_without_a_line_end_stay_apart() {
        assert_eq!(play(&[(0, "a", 100), (1, "b", 100)]), "a\nb");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

        #[test]
        fn one_source_passes_unchanged(pieces in prop::collection::vec(("[a\r\n]{0,4}", 0..100u64), 0..20)) {
            let script: Vec<_> = pieces.iter().map(|(text, pause)| (0, text.as_str(), *pause)).collect();
            prop_assert_eq!(play(&script), pieces.iter().map(|(text, _)| text.as_str()).collect::<String>());
        }

        #[test]
        fn every_line_arrives_whole_and_unmixed(
            pieces in prop::collection::vec((0..4u8, any::<bool>(), prop_oneof![0..60u64, 0..3000u64]), 0..40),
        ) {
            // Source n writes the digit n, and ends its lines with a full stop.
            let texts: Vec<String> = pieces.iter().map(|(source, ends, _)| format!("{source}{}", if *ends { ".\n" } else { "" })).collect();
            let script: Vec<_> = pieces.iter().zip(&texts).map(|((source, _, pause), text)| (*source, text.as_str(), *pause)).collect();
            let output = play(&script);
            for digit in ['0', '1', '2', '3'] {
                let written: String = texts.iter().filter(|text| text.starts_with(digit)).cloned().collect();
                let whole = |text: &str| text.lines().filter(|line| line.contains(digit) && line.ends_with('.')).map(String::from).collect::<Vec<_>>();
                prop_assert_eq!(whole(&output), whole(&written));
                prop_assert!(written.lines().last().is_none_or(|last| output.lines().any(|line| line == last)));
            }
        }
    }
}
