//! `rsrun tune`: proves rsrun's kernels against NVIDIA's on the job's GPUs, times both, and saves a record that
//! `--comm auto` follows.
//!
//! Each rank only supervises a worker process, so that a crash or a hang on the GPU is recorded like any other failure.

mod comparison;
mod gpu;
mod nccl;
mod stress;
mod supervisor;
mod timing;
mod worker;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use rsrun_comm::JobStore;
use rsrun_comm::membership::MOST_RANKS;
use rsrun_comm::tuning::{Setup, TuningTable};

use super::builtin;
use crate::config::builtin::Builtin;
use crate::os::vars::Vars;

const TIMEOUT: Duration = Duration::from_secs(600);

/// Proves rsrun's kernels against NVIDIA's library and times both. `--comm auto` then gives them the calls that they
/// won, on machines like this one.
#[derive(Debug, Parser)]
#[command(
    name = "rsrun tune",
    bin_name = "rsrun tune",
    after_help = "The flags of a launch, such as --nproc-per-node and --hosts, say where the ranks run.\n\
                  The records go to ~/.config/rsrun/tuning.json, or what RSRUN_TUNING names."
)]
pub struct TuneOptions {
    /// The largest buffer to check and time, in MiB
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    max_mib: u16,

    /// How many calls to make under load
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    calls: u32,

    #[arg(long, hide = true)]
    worker: bool,
}

pub fn launch(arguments: &[OsString], vars: Vars) -> Result<i32> {
    builtin::launch(Builtin::Tune, arguments, vars, |_: &TuneOptions| Ok(()))
}

pub fn run_rank(options: &TuneOptions) -> Result<i32> {
    let vars = Vars::capture();
    let number = |name| vars.number::<usize>(name)?.with_context(|| format!("{name} is not set"));
    let rank = number("RANK")?;
    let ranks = number("WORLD_SIZE")?;
    let store = JobStore::connect(Some(TIMEOUT))?;
    if options.worker {
        return worker::run(options, &vars, &store, (rank, ranks));
    }
    let path =
        TuningTable::path().context("there is no home directory for the table\nhint: set RSRUN_TUNING to a file")?;
    TuningTable::read(&path).with_context(|| format!("cannot add to {}", path.display()))?;
    ensure!(ranks > 1, "one rank has nothing to tune\nhint: give the flags of the job, such as --nproc-per-node");
    ensure!(
        ranks <= MOST_RANKS,
        "a record covers at most {MOST_RANKS} ranks\nhint: tune the job's smaller process groups"
    );

    let (record, failure) = supervisor::run(&store, rank, ranks)?;
    if rank > 0 {
        return Ok(0);
    }
    // Without a record, the workers never got as far as our kernels.
    let Some(mut record) = record else { bail!(failure.unwrap_or("the worker gave no record".into())) };
    record.failure = failure.clone().or(record.failure);
    add_to_table(record.clone(), &path).with_context(|| format!("cannot write {}", path.display()))?;
    let shape = record.shape();
    let path = path.display();
    let outcome = match record.failure {
        Some(reason) => format!("--comm auto leaves all calls of {shape} to NVIDIA's library, because {reason}"),
        None => format!("--comm auto follows it for {shape}"),
    };
    ensure!(failure.is_none(), "{outcome}\nThat is saved in {path}.");
    writeln!(std::io::stdout(), "Saved to {path}. {outcome}.")?;
    Ok(0)
}

/// Reads the table only now, because a job of another shape may have added to it meanwhile. Renames, because running
/// jobs may be reading it.
fn add_to_table(record: Setup, path: &Path) -> Result<()> {
    let mut table = TuningTable::read(path)?;
    table.insert(record);
    let path = std::path::absolute(path)?;
    let directory = path.parent().context("it is not a file")?;
    std::fs::create_dir_all(directory)?;
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
    let draft = tempfile::Builder::new().permissions(readable).tempfile_in(directory)?;
    std::fs::write(&draft, serde_json::to_vec_pretty(&table)?)?;
    Ok(draft.persist(path).map(drop)?)
}
