//! Which calls the tuning table sends to NVIDIA's library.

use std::sync::LazyLock;

use rsrun_comm::tuning::{Setup, Table, Timing};
use rsrun_comm::{Call, Collective, log};
use serde::{Deserialize, Serialize};

const TUNED: [&str; 5] = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"];

/// A table that cannot be used is reported, and is no reason to fail.
pub static TABLE: LazyLock<Option<Table>> = LazyLock::new(|| {
    let path = Table::path()?;
    let complain = |error: &_| log::warn(&format!("ignoring the tuning table {}: {error}", path.display()));
    Table::read(&path).inspect_err(complain).ok()
});

/// For each tuned collective, a bit for each power of two from which calls go to NVIDIA's library.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes([u64; TUNED.len()]);

impl Routes {
    pub fn of(setup: &Setup) -> Routes {
        Routes(TUNED.map(|name| setup.collectives.get(name).map_or(0, |timings| sizes_lost(timings))))
    }

    pub fn prefers_vendor(&self, call: &Call) -> bool {
        let index = match call.collective {
            // Each library has its own operators with factors.
            _ if call.reduction.factor.is_some() => return false,
            Collective::AllReduce => 0,
            Collective::AllGather => 1,
            Collective::ReduceScatter => 2,
            Collective::AllToAll => 3,
            Collective::Broadcast { .. } => 4,
            _ => return false,
        };
        let size = call.count.saturating_mul(call.data_type.size()).checked_ilog2();
        size.is_some_and(|size| self.0[index] >> size & 1 == 1)
    }
}

/// Each size follows the nearest one that was timed.
fn sizes_lost(timings: &[Timing]) -> u64 {
    let nearest = |size: u32| timings.iter().min_by_key(|timing| timing.bytes.max(1).ilog2().abs_diff(size));
    let lost = (0..u64::BITS).filter(|&size| nearest(size).is_some_and(Timing::favours_nccl));
    lost.fold(0, |sizes, size| sizes | 1 << size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(text: &str) -> std::io::Result<Table> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Table::read(file.path())
    }

    #[test]
    fn sizes_follow_the_nearest_timing_of_their_own_setup() {
        let text = r#"{"version": 1, "setups": [{"gpu": "H100", "nodes": 1, "ranks": 8, "collectives": {"all_gather": [
            {"bytes": 1024, "rsrun_us": 10.1, "nccl_us": 10}, {"bytes": 8192, "rsrun_us": 20, "nccl_us": 10}]}}]}"#;
        let routes = |ranks| table(text).unwrap().find("H100", 1, ranks).map(Routes::of);
        assert_eq!(routes(8), Some(Routes([0, u64::MAX << 12, 0, 0, 0])));
        assert_eq!(routes(4), None);
        assert!(table(r#"{"version": 2}"#).is_err_and(|error| error.to_string().contains("version 2")));
    }
}
