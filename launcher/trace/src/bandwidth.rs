//! How fast each collective ran at each size, once all its ranks were there.

use std::collections::BTreeMap;

use rsrun_sys::record::Operation;

use crate::calls::TracedCalls;
use crate::numbers::median;

pub struct Curve {
    pub operation: Operation,
    pub ranks: u32,
    /// One for each power of two, in order.
    pub points: Vec<Point>,
}

/// Medians. The size counts all ranks' blocks, as in `rsrun bench`.
pub struct Point {
    pub bytes: f64,
    pub speed: f64,
    pub calls: usize,
}

/// The one that moved most comes first.
pub fn curves(calls: &TracedCalls) -> Vec<Curve> {
    let mut groups = BTreeMap::<(Operation, u32), BTreeMap<i32, (Vec<f64>, Vec<f64>)>>::new();
    for collective in &calls.collectives {
        let parts = collective.iter().map(|&index| &calls.all[index]);
        let last = collective[collective.len() - 1];
        let last = calls.all[last].record;
        let time = parts.clone().map(|call| call.record.end.saturating_sub(last.begin)).max().unwrap_or(0);
        if parts.clone().all(|call| call.has_end()) && last.bytes > 0 && time > 0 {
            use Operation::*;
            let has_blocks = matches!(last.operation, AllGather | ReduceScatter | AllToAll | Gather | Scatter);
            let bytes = last.bytes as f64 * if has_blocks { f64::from(last.peer.max(1)) } else { 1.0 };
            let group = groups.entry((last.operation, last.peer)).or_default();
            let (sizes, speeds) = group.entry(bytes.log2() as i32).or_default();
            sizes.push(bytes);
            speeds.push(bytes / time as f64 * 1e9);
        }
    }
    let point = |(mut sizes, mut speeds): (Vec<f64>, Vec<f64>)| Point {
        bytes: median(&mut sizes),
        speed: median(&mut speeds),
        calls: sizes.len(),
    };
    let mut curves: Vec<Curve> = groups
        .into_iter()
        .map(|((operation, ranks), sizes)| Curve { operation, ranks, points: sizes.into_values().map(point).collect() })
        .collect();
    let moved = |curve: &Curve| curve.points.iter().map(|point| point.bytes * point.calls as f64).sum::<f64>();
    curves.sort_by(|a, b| moved(b).total_cmp(&moved(a)));
    curves
}
