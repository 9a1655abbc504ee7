//! Which calls go to our kernels, of a communicator that NVIDIA's library has too.

use rsrun_comm::tuning::{Setup, TIMED_TYPES, Timing, name_of};
use rsrun_comm::{Call, Collective, Operator};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Routes {
    None,
    /// For each collective, a bit for each [`size_class`] that ours has won.
    ///
    /// Sends and receives are not among them. A group that had some in each library could deadlock, since one library's
    /// kernel waits for the other's, and the peers may have grouped theirs differently.
    Won([u128; 8]),
    /// The ranks share a GPU.
    All,
}

impl Routes {
    pub fn of(record: &Setup) -> Routes {
        let won = Collective::all(0).map(|each| record.collectives.get(name_of(each)).map_or(0, |all| sizes_won(all)));
        if won == [0; 8] { Routes::None } else { Routes::Won(won) }
    }

    /// It depends only on what all ranks must agree on.
    pub fn takes(&self, call: &Call) -> bool {
        let Routes::Won(won) = self else { return *self == Routes::All };
        let is_timed = !call.collective.reduces()
            || TIMED_TYPES.contains(&call.data_type)
                && matches!(call.reduction.operator, Operator::Sum | Operator::Average);
        let class = size_class((call.count as u64).saturating_mul(call.data_type.size() as u64));
        is_timed && class.is_some_and(|class| won[call.collective.number()] >> class & 1 == 1)
    }
}

/// Each power of two is one, and so are the sizes between it and the next.
fn size_class(bytes: u64) -> Option<u32> {
    Some(2 * bytes.checked_ilog2()? + u32::from(!bytes.is_power_of_two()))
}

/// A size counts if it was won, or if the timed sizes on both sides were.
fn sizes_won(timings: &[Timing]) -> u128 {
    let mut timings = timings.to_vec();
    timings.sort_by_key(|timing| timing.bytes);
    let spans = timings.chunk_by(|a, b| a.is_won() == b.is_won()).filter(|run| run[0].is_won());
    let classes = spans.filter_map(|run| Some(size_class(run[0].bytes)?..=size_class(run[run.len() - 1].bytes)?));
    classes.flatten().fold(0, |won, class| won | 1 << class)
}

#[cfg(test)]
mod tests {
    use rsrun_comm::{DataType, Reduction, Stream};
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_was_timed_and_won_goes_to_our_kernels() {
        let timing = |bytes: u64, alone: f64, beside: f64| {
            let beside_compute = json!({"rsrun_us": beside, "nccl_us": 10});
            json!({"bytes": bytes, "rsrun_us": alone, "nccl_us": 10, "beside_compute": beside_compute})
        };
        let timings = [(1024, 5.0, 5.0), (4096, 5.0, 10.0), (16384, 9.9, 5.0), (65536, 5.0, 5.0), (262_144, 5.0, 12.0)];
        let timings = timings.map(|(bytes, alone, beside)| timing(bytes, alone, beside));
        let record = json!({"gpu": "", "nodes": 1, "ranks": 2, "collectives": {"all_reduce": timings}});
        let routes = Routes::of(&serde_json::from_value(record).unwrap());
        let collective = Collective::AllReduce;
        let data_type = DataType::F32;
        let reduction = Reduction::SUM;
        let call = Call { collective, input: 0, output: 0, count: 256, data_type, reduction, stream: Stream(0) };

        let sizes = [0, 1020, 1024, 3000, 4096, 4100, 16384, 65532, 65536, 65540, 262_144, 1 << 30];
        let taken = sizes.into_iter().filter(|bytes| routes.takes(&Call { count: bytes / 4, ..call }));
        assert_eq!(taken.collect::<Vec<_>>(), [1024, 3000, 4096, 65536]);
        assert!(!routes.takes(&Call { data_type: DataType::I32, ..call }));
        assert!(!routes.takes(&Call { collective: Collective::ReduceScatter, ..call }));
        assert!(!routes.takes(&Call { reduction: Reduction { operator: Operator::Max, factor: None }, ..call }));
    }
}
