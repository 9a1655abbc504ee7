//! The node's clock, and its distance from another that can only be asked.

use nix::time::{ClockId, clock_gettime};

/// Two quartz clocks part by at most about one part in this many.
const DRIFT: u64 = 20_000;

/// The node's monotonic clock, in nanoseconds.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock");
    time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64
}

#[derive(Debug, Clone, Copy)]
pub struct Alignment {
    /// The other clock's time less ours. It wraps.
    pub offset: u64,
    /// By how much that may have been wrong when it was measured.
    pub error: u64,
    measured: u64,
}

impl Alignment {
    /// The other clock has shown `theirs` at some time between `asked` and `answered`.
    pub fn new(asked: u64, theirs: u64, answered: u64) -> Alignment {
        let error = answered.saturating_sub(asked) / 2;
        Alignment { offset: theirs.wrapping_sub(asked + error), error, measured: answered }
    }

    /// An answer that has waited in a queue is worth less than an old one, until the clocks may have drifted as far.
    pub fn or_earlier(self, earlier: Option<Alignment>) -> Alignment {
        let is_better = |earlier: &Alignment| earlier.error + (self.measured - earlier.measured) / DRIFT < self.error;
        earlier.filter(is_better).unwrap_or(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_counts_only_once_a_quick_one_is_old() {
        let quick = Some(Alignment::new(1000, 500, 1200));
        let slow_at = |time: u64| Alignment::new(time, time + 2_000_000, time + 2_000_000).or_earlier(quick).offset;
        assert_eq!((slow_at(1_000_000_000) as i64, slow_at(30_000_000_000)), (-600, 1_000_000));
    }
}
