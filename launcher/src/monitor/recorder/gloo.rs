//! Stock gloo's calls, as the start-up hook reads them from PyTorch's flight recorder.

use rsrun_comm::tracer::fingerprint;
use rsrun_sys::record::{Kind, Operation, Record, Venue};
use serde::Deserialize;

use super::RecordSource;

/// What `comm/python/_rsrun/hook/gloo_calls.py` sends for one group.
#[derive(Deserialize)]
pub struct GlooCalls {
    group: String,
    rank: u32,
    ranks: u32,
    lost: u64,
    /// Each has its number, its name, its bytes, and its begin and end, of which the last may be unknown.
    calls: Vec<(u32, String, u64, u64, Option<u64>)>,
}

impl From<GlooCalls> for RecordSource {
    fn from(GlooCalls { group, rank: member, ranks: peer, lost, calls }: GlooCalls) -> RecordSource {
        let communicator = fingerprint(group);
        let venue = Venue::Gloo;
        let mut records = Vec::new();
        for (call, name, bytes, begin, end) in calls {
            let kind = Kind::Began;
            let operation = operation(&name);
            let began =
                Record { communicator, call, member, kind, operation, venue, peer, bytes, begin, end: begin, busy: 0 };
            records.push(began);
            records.extend(end.map(|end| Record { kind: Kind::Ended, end, busy: end.saturating_sub(begin), ..began }));
        }
        RecordSource::Records(records, lost)
    }
}

/// gloo's names have variants, such as `_all_gather_base`.
fn operation(name: &str) -> Operation {
    let named = Operation::ALL.into_iter().filter(|operation| name.contains(operation.name()));
    named.max_by_key(|operation| operation.name().len()).unwrap_or(Operation::Messages)
}
