//! Waiting in a way that can be aborted, that knows whom it waits for, and that leaves the CPU to those who need it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, poll};

use crate::{ErrorKind, Result};

/// How often a wait looks at the abort flag.
pub const TICK_MILLISECONDS: u16 = 20;
const SPIN: Duration = Duration::from_micros(4);
/// Several times what it costs to wake a sleeping CPU.
const YIELD: Duration = Duration::from_micros(300);
/// A yield that takes this long has let another thread run, and one that takes the second has lost a time slice.
const SHARED_YIELD: Duration = Duration::from_micros(3);
const LOST_SLICE: Duration = Duration::from_micros(700);
const WAITS_WITHOUT_YIELD: u32 = 32;

#[derive(Clone, Default)]
pub struct WaitLimits {
    pub aborted: Arc<AtomicBool>,
    pub timeout: Option<Duration>,
}

impl WaitLimits {
    pub fn check_not_aborted(&self) -> Result<()> {
        if self.aborted.load(Ordering::Relaxed) {
            Err(ErrorKind::InvalidUsage.because("the communicator was aborted"))
        } else {
            Ok(())
        }
    }

    /// Returns when one of the descriptors is ready.
    pub fn wait(&self, descriptors: &mut [PollFd], awaited: impl FnOnce() -> String) -> Result<()> {
        let start = Instant::now();
        while !matches!(poll(descriptors, TICK_MILLISECONDS), Ok(1..)) {
            self.check_not_aborted()?;
            if let Some(timeout) = self.timeout.filter(|&timeout| start.elapsed() > timeout) {
                return Err(ErrorKind::Remote.because(format!("timed out after {timeout:?} waiting for {}", awaited())));
            }
        }
        Ok(())
    }
}

/// For a change that nothing announces. Returns whether it came in time.
pub fn poll_until(limit: Duration, mut has_come: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !has_come() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}

/// Decides how a rank spends the time between two looks at its peers: it spins, then yields, and then sleeps.
#[derive(Default)]
pub struct Backoff {
    since: Option<Instant>,
    /// The peer may need this very CPU, so spinning would only delay it.
    shares_cpu: bool,
    /// Beside a thread that computes, a yield costs a time slice, whereas a sleeper is woken at once.
    waits_without_yield: u32,
}

impl Backoff {
    pub fn reset(&mut self) {
        if self.since.take().is_some() {
            self.waits_without_yield = self.waits_without_yield.saturating_sub(1);
        }
    }

    pub fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Lets a moment pass, or returns false if it is time to sleep.
    pub fn stay_awake(&mut self) -> bool {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < SPIN && !self.shares_cpu {
            std::hint::spin_loop();
            return true;
        }
        if waited > YIELD || self.waits_without_yield > 0 {
            return false;
        }
        std::thread::yield_now();
        let away = now.elapsed();
        self.shares_cpu = (SHARED_YIELD..LOST_SLICE).contains(&away);
        self.waits_without_yield = if away > LOST_SLICE { WAITS_WITHOUT_YIELD } else { 0 };
        true
    }
}

/// `rank 3`, or `ranks 1, 2, 3, 4 and 7 more`.
pub fn name_ranks(ranks: impl Iterator<Item = usize>) -> String {
    let mut ranks: Vec<usize> = ranks.collect();
    ranks.sort();
    ranks.dedup();
    let named: Vec<String> = ranks.iter().take(4).map(usize::to_string).collect();
    let more =
        if ranks.len() > named.len() { format!(" and {} more", ranks.len() - named.len()) } else { String::new() };
    format!("rank{} {}{more}", if ranks.len() == 1 { "" } else { "s" }, named.join(", "))
}
