//! The last check: all ranks add up known numbers, in host memory and on their GPUs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rsrun_comm::{Group, Operator};
use serde::{Deserialize, Serialize};

use super::facts::Facts;
use super::findings::{Finding, check};
use super::links::LinkResults;
use super::python;
use crate::os::hostlist;
use crate::os::vars::Vars;
use crate::report::counted;

const TIMEOUT: Duration = Duration::from_secs(60);
const MEBIBYTES: usize = 4;

#[derive(Serialize, Deserialize)]
pub struct AllReducePlan {
    /// Over a broken network it would only wait for its timeout.
    on_host: bool,
    on_gpus: bool,
}

/// One rank's words for how it went, for each place that the plan has.
pub type Sums = Vec<Result<String, String>>;

impl AllReducePlan {
    pub fn new(nodes: &[Facts], links: &[LinkResults]) -> AllReducePlan {
        let on_host = links.iter().all(|its| its.unreachable.is_empty() && its.rates.values().all(|&rate| rate > 0.0));
        let has_cuda = |node: &Facts| {
            node.has_gpus() && node.python.as_ref().is_ok_and(|its| its.torch.is_some() && its.cuda_trouble.is_none())
        };
        AllReducePlan { on_host, on_gpus: on_host && nodes.iter().all(has_cuda) }
    }
}

pub fn run(plan: &AllReducePlan, vars: &Vars) -> Sums {
    let on_gpus =
        || python::all_reduce_on_gpu(vars).map(|library| format!("on their GPUs, through torch and {library}"));
    let sums = [plan.on_host.then(on_host), plan.on_gpus.then(on_gpus)];
    sums.into_iter().flatten().map(|sum| sum.map_err(|error| format!("{error:#}"))).collect()
}

fn on_host() -> Result<String> {
    let mut group = Group::join_job(Some(TIMEOUT))?;
    let rank = group.rank() as i64;
    let ranks = group.ranks() as i64;
    let mut numbers: Vec<i64> =
        (0..).map(|index| index * (rank + 1)).take((MEBIBYTES << 20) / size_of::<i64>()).collect();
    group.barrier()?;
    let start = Instant::now();
    group.all_reduce(&mut numbers, Operator::Sum)?;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    ensure!((0..).zip(numbers).all(|(index, sum)| sum == index * (ranks * (ranks + 1) / 2)), "the sum is wrong");
    group.barrier()?;
    Ok(format!("in host memory: {MEBIBYTES} MiB in {milliseconds:.1} ms"))
}

pub fn judge(plan: &AllReducePlan, by_rank: &[Sums]) -> Vec<Finding> {
    if !plan.on_host {
        return check("all-reduce", vec![Finding::warning("not tried, because of the network", "")], "");
    }
    let judge_one = |(place, first): (usize, &Result<String, String>)| {
        let mut failed = BTreeMap::<&String, Vec<u32>>::new();
        for (rank, sums) in (0..).zip(by_rank) {
            if let Some(error) = sums[place].as_ref().err() {
                failed.entry(error).or_default().push(rank);
            }
        }
        let complaint = |(error, ranks): (_, Vec<u32>)| {
            Finding::fault(format!("rank {}: {error}", hostlist::summarize_numbers(&ranks)), "")
        };
        let how = first.as_deref().unwrap_or_default();
        check(
            "all-reduce",
            failed.into_iter().map(complaint).collect(),
            format!("right on {}, {how}", counted(by_rank.len() as u32, "rank")),
        )
    };
    by_rank[0].iter().enumerate().flat_map(judge_one).collect()
}
