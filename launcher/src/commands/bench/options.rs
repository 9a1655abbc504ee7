//! The flags of `rsrun bench`, which are those of nccl-tests.

use std::iter::successors;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use rsrun_comm::DataType;

const MAX_SIZES: usize = 1_000_000;
/// In the order of [`DataType::ALL`].
const TYPE_NAMES: [&str; 12] =
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"];

/// Times a collective of rsrun's library on host memory, and checks its results.
#[derive(Debug, Parser)]
#[command(
    name = "rsrun bench",
    bin_name = "rsrun bench",
    args_override_self = true,
    after_help = "The flags of a launch, such as --nproc-per-node and --hosts, say where the ranks run."
)]
pub struct BenchOptions {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, alltoall, gather, scatter or sendrecv
    #[arg(value_name = "COLLECTIVE", value_parser = subject)]
    pub subject: BenchedCall,
    /// The smallest size, as in 8, 64k, 3m or 1g
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = size)]
    pub minbytes: u64,
    /// The largest size [default: 64m, or the smallest if that is larger]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    pub maxbytes: Option<u64>,
    /// The factor between sizes
    #[arg(short = 'f', long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(2..))]
    stepfactor: u64,
    /// A fixed step between sizes instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size, conflicts_with = "stepfactor")]
    stepbytes: Option<u64>,
    /// Timed calls for each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub iters: u32,
    /// Calls before those
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 5)]
    pub warmup_iters: u32,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = data_types)]
    pub datatype: ::std::vec::Vec<DataType>,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long, value_name = "OPERATOR", default_value = "sum", value_parser = operations)]
    pub op: ::std::vec::Vec<ReduceOp>,
    /// The root, where the collective has one
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    pub root: usize,
    /// Calls whose results are checked, for each size
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: u32,
    /// Repeat the timed calls this often, as replays of a graph would. The host has no graph to capture
    #[arg(short = 'G', long, value_name = "N", default_value_t = 0)]
    pub cudagraph: u32,
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum BenchedCall {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Alltoall,
    Gather,
    Scatter,
    Sendrecv,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    Mulsum,
}

impl BenchOptions {
    pub fn sizes(&self) -> Result<Vec<u64>> {
        let smallest = self.minbytes;
        let largest = self.maxbytes.unwrap_or(self.minbytes.max(64 << 20));
        ensure!(smallest <= largest, "-b is {smallest} bytes, which is more than the {largest} of -e");
        let next = |&size: &u64| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor).map(|size| size.max(1)),
        };
        let sizes = successors(Some(smallest), next).take_while(|&size| size <= largest);
        ensure!(sizes.clone().nth(MAX_SIZES).is_none(), "-i is so small that there are more than {MAX_SIZES} sizes");
        Ok(sizes.collect())
    }
}

pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().into()
}

pub fn type_name(data_type: DataType) -> &'static str {
    TYPE_NAMES[data_type as usize]
}

/// Takes `all_reduce`, `all-reduce`, `allreduce` and `all_reduce_perf` alike.
fn subject(text: &str) -> Result<BenchedCall> {
    let plain = |text: &str| text.trim_end_matches("_perf").replace(['_', '-'], "").to_lowercase();
    let known = BenchedCall::value_variants().iter().copied();
    let choices = || format!("the choices are {}", known.clone().map(name).collect::<Vec<_>>().join(", "));
    known.clone().find(|&subject| plain(&name(subject)) == plain(text)).with_context(choices)
}

fn size(text: &str) -> Result<u64> {
    let lower = text.to_lowercase();
    let unit = ['k', 'm', 'g'].iter().position(|&unit| lower.ends_with(unit));
    let number = lower[..lower.len() - usize::from(unit.is_some())].parse::<f64>().ok();
    let bytes = number.map(|number| number * unit.map_or(1.0, |unit| 1024f64.powi(unit as i32 + 1)));
    let bytes = bytes.filter(|bytes| (0.0..1e15).contains(bytes));
    Ok(bytes.context("it is not a size such as 8, 64k, 3m or 1g")? as u64)
}

fn data_types(text: &str) -> Result<Vec<DataType>> {
    chosen(text, DataType::ALL.map(|data_type| (type_name(data_type).into(), data_type)).into())
}

fn operations(text: &str) -> Result<Vec<ReduceOp>> {
    chosen(text, ReduceOp::value_variants().iter().map(|&operation| (name(operation), operation)).collect())
}

fn chosen<T: Copy>(text: &str, known: Vec<(String, T)>) -> Result<Vec<T>> {
    let chosen: Vec<T> = known.iter().filter(|(name, _)| text == name || text == "all").map(|pair| pair.1).collect();
    let names: Vec<String> = known.into_iter().map(|pair| pair.0).collect();
    ensure!(!chosen.is_empty(), "the choices are {} and all", names.join(", "));
    Ok(chosen)
}
