//! `rsrun bench`: times and checks a collective of the library, in the manner of nccl-tests.

mod options;
mod report;
mod trial;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use rsrun_comm::Group;

pub use self::options::BenchOptions;
use self::options::{ReduceOp, name, type_name};
use self::report::{BenchReport, ResultRow};
use self::trial::Trial;
use self::values::Values;
use super::builtin;
use crate::config::builtin::Builtin;
use crate::os::vars::Vars;

const TIMEOUT: Duration = Duration::from_secs(600);
const PAGE_BYTES: usize = 4096;

pub fn launch(arguments: &[OsString], vars: Vars) -> Result<i32> {
    builtin::launch(Builtin::Bench, arguments, vars, |options: &BenchOptions| options.sizes().map(drop))
}

pub fn run_rank(options: &BenchOptions) -> Result<i32> {
    let subject = options.subject;
    let sizes = options.sizes()?;
    let mut group = Group::join_job(Some(TIMEOUT))?;
    let (rank, ranks) = (group.rank(), group.ranks());
    ensure!(options.root < ranks, "-r is {}, but the job has {ranks} ranks", options.root);
    let bytes = 2 * (sizes[sizes.len() - 1] as usize + 1).next_multiple_of(PAGE_BYTES);
    let mut memory = MmapMut::map_anon(bytes).with_context(|| format!("cannot allocate {bytes} bytes"))?;

    let mut report = BenchReport::new(name(subject), ranks);
    let print = |as_json: bool, text: String| {
        if rank == 0 && as_json == options.json { writeln!(std::io::stdout(), "{text}") } else { Ok(()) }
    };
    print(false, report.heading())?;
    let [inputs, outputs] = subject.blocks(ranks);
    let operations = if subject.reduces() { &options.op[..] } else { &[ReduceOp::Sum] };
    for &data_type in &options.datatype {
        for (&operation, &size) in operations.iter().flat_map(|each| sizes.iter().map(move |size| (each, size))) {
            let count = size as usize / data_type.size() / inputs.max(outputs);
            let values = Values { data_type, operation, ranks };
            let mut trial = Trial { options, group: &mut group, memory: &mut memory, values, count };
            let row = ResultRow {
                size: trial.bytes(),
                count,
                data_type: type_name(data_type),
                redop: subject.reduces().then(|| name(operation)),
                root: subject.has_root().then_some(options.root),
                out_of_place: trial.measure(false)?,
                in_place: trial.measure(true)?,
            };
            report.change_of_algorithm(&row).map_or(Ok(()), |line| print(false, line))?;
            print(false, row.text())?;
            report.rows.push(row);
        }
    }
    print(false, report.footing())?;
    print(true, serde_json::to_string(&report)?)?;
    ensure!(rank != 0 || report.wrong() == 0, "{} values were wrong", report.wrong());
    Ok(0)
}
