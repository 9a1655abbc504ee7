//! How much each rank has lately used, and whether the job's memory grows towards its limit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rsrun_proto::job::{MemoryGrowth, RankUsage};

use crate::os::memory::Room;
use crate::os::usage::Usage;

const RATE_WINDOW: Duration = Duration::from_secs(10);
/// Memory must grow in each of so many steps. A short step finds a fast leak soon, and a long one a slow leak.
const STEPS: usize = 4;
const STEP_LENGTHS: [Duration; 3] = [Duration::from_secs(2), Duration::from_secs(60), Duration::from_secs(1800)];
/// Growth is not continued further into the future than so many times as long as it has been seen.
const MAX_EXTRAPOLATION: f64 = 100.0;

#[derive(Clone, Default)]
pub struct RankTrend(VecDeque<(Instant, Usage, Option<u64>)>);

impl RankTrend {
    pub fn add(&mut self, usage: Usage, collectives: Option<u64>, now: Instant) {
        self.0.retain(|(taken, ..)| now - *taken <= RATE_WINDOW);
        self.0.push_back((now, usage, collectives));
    }

    pub fn usage(&self) -> Option<RankUsage> {
        let (now, usage, collectives) = self.0.back()?;
        let rate = |then: Instant, gain: f64| (then < *now).then(|| gain / (*now - then).as_secs_f64());
        let (then, earlier, _) = self.0.front()?;
        let cpu = rate(*then, usage.cpu_time.saturating_sub(earlier.cpu_time).as_secs_f64());
        let counted =
            self.0.iter().find_map(|(then, _, earlier)| rate(*then, (*collectives)?.checked_sub((*earlier)?)? as f64));
        Some(RankUsage {
            resident_bytes: usage.resident_bytes,
            cpu_percent: cpu.map(|cores| (100.0 * cores).round() as u32),
            collectives_per_minute: counted.map(|rate| (60.0 * rate).round() as u32),
        })
    }
}

#[derive(Clone)]
struct MemorySample {
    taken: Instant,
    used: u64,
    by_rank: Vec<u64>,
}

#[derive(Default)]
pub struct MemoryTrend {
    series: [VecDeque<MemorySample>; STEP_LENGTHS.len()],
    free_bytes: u64,
}

impl MemoryTrend {
    pub fn is_due(&self, now: Instant) -> bool {
        self.series[0].back().is_none_or(|last| now - last.taken >= STEP_LENGTHS[0])
    }

    /// Without a cgroup's limit, the machine's memory may grow by another job's doing, so only the ranks' own counts.
    pub fn add(&mut self, room: Room, by_rank: Vec<u64>, now: Instant) {
        self.free_bytes = room.free_bytes;
        let sample = MemorySample { taken: now, used: room.used_bytes.unwrap_or(by_rank.iter().sum()), by_rank };
        for (series, step) in self.series.iter_mut().zip(STEP_LENGTHS) {
            if series.back().is_none_or(|last| now - last.taken >= step) {
                series.push_back(sample.clone());
                series.drain(..series.len().saturating_sub(STEPS + 1));
            }
        }
    }

    pub fn growth(&self) -> Option<MemoryGrowth> {
        self.series.iter().find_map(|series| self.growth_in(series))
    }

    fn growth_in(&self, series: &VecDeque<MemorySample>) -> Option<MemoryGrowth> {
        let first = series.front()?;
        let last = series.get(STEPS)?;
        let gain = last.used.checked_sub(first.used).filter(|&gain| gain > 0)?;
        let least = gain.div_ceil(4 * STEPS as u64);
        series
            .iter()
            .zip(series.iter().skip(1))
            .all(|(before, after)| after.used >= before.used + least)
            .then_some(())?;
        let seen_for = last.taken - first.taken;
        let windows_left = Some(self.free_bytes as f64 / gain as f64).filter(|&left| left <= MAX_EXTRAPOLATION)?;
        let mut gains = first.by_rank.iter().zip(&last.by_rank).map(|(before, after)| after.saturating_sub(*before));
        Some(MemoryGrowth {
            bytes_per_minute: (60.0 * gain as f64 / seen_for.as_secs_f64()) as u64,
            time_left: seen_for.mul_f64(windows_left),
            rank_index: gains.position(|its| 3 * its > 2 * gain).map(|index| index as u32),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `used` gives the second rank's MiB for each second, of which 64 GiB are free.
    fn growth(seconds: u64, used: impl Fn(u64) -> u64) -> Option<(u64, Option<u32>)> {
        let mut trend = MemoryTrend::default();
        let start = Instant::now();
        for second in (0..=seconds).step_by(2) {
            let room = Room { free_bytes: 64 << 30, used_bytes: None };
            trend.add(room, vec![1 << 30, used(second) << 20], start + Duration::from_secs(second));
        }
        trend.growth().map(|growth| (growth.time_left.as_secs() / 60, growth.rank_index))
    }

    #[test]
    fn steady_growth_is_continued_but_a_step_or_a_cycle_is_not() {
        assert_eq!(growth(10, |second| 100 * second), Some((10, Some(1))));
        assert_eq!(growth(7200, |second| second / 10), Some((10_922, Some(1))));
        assert_eq!(growth(600, |second| second / 10), None);
        assert_eq!(growth(300, |second| 9000 * u64::from(second > 200)), None);
        assert_eq!(growth(7300, |second| 1000 * (second % 6)), None);
    }
}
