//! `rsrun tune`: times rsrun's library and NVIDIA's on the job's GPUs, and saves a table that `--comm auto` follows.

mod contender;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use cudarc::driver::{result as cuda, sys};
use rsrun_comm::tuning::{Setup, Table, Timing};
use rsrun_comm::{Gpu, Group, Operator, node_identity};

use self::contender::{Buffers, Contender, Subject};
use crate::builtin;
use crate::vars::Vars;

const TIMEOUT: Duration = Duration::from_secs(600);
const SMALLEST_BYTES: usize = 1024;
/// For each size and library.
const SAMPLE_MICROSECONDS: f64 = 20e3;
const FEWEST_CALLS: u32 = 3;
const MOST_CALLS: u32 = 500;

/// Times rsrun's library and NVIDIA's, and saves a table that `--comm auto` follows in jobs of the same shape.
#[derive(Debug, Parser)]
#[command(
    name = "rsrun tune",
    bin_name = "rsrun tune",
    after_help = "The flags of a launch, such as --nproc-per-node and --hosts, say where the ranks run.\n\
                  The table is ~/.config/rsrun/tuning.json, or what RSRUN_TUNING names."
)]
pub struct TuneOptions {
    /// The largest buffer to time, in MiB
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    max_mib: u16,
}

pub fn launch(arguments: &[OsString], vars: Vars) -> Result<i32> {
    builtin::launch("tune", arguments, vars, |_: &TuneOptions| Ok(()))
}

pub fn run_rank(options: &TuneOptions) -> Result<i32> {
    let vars = Vars::capture();
    // SAFETY: there is no other thread yet. Without this, our library might hand the calls to NVIDIA's.
    unsafe { std::env::set_var("RSRUN_COMM", "bundled") };
    let path = Table::path().context("there is no home directory for the table\nhint: set RSRUN_TUNING to a file")?;
    Table::read(&path).with_context(|| format!("cannot add to {}", path.display()))?;
    let mut group = Group::join_job(Some(TIMEOUT))?;
    ensure!(
        group.ranks() > 1,
        "one rank has nothing to tune\nhint: give the flags of the job, such as --nproc-per-node"
    );
    let gpu = Gpu::numbered(vars.text("LOCAL_RANK").and_then(|rank| rank.parse().ok()).unwrap_or(0))?;
    let largest = usize::from(options.max_mib) << 20;
    // SAFETY: the context is alive, and the memory has that size. It is freed when the process ends.
    let buffers = unsafe {
        cuda::ctx::set_current(cuda::primary_ctx::retain(gpu.ordinal)?)?;
        let input = gpu.allocate(2 * largest)?;
        sys::cuMemsetD32_v2(input, 1f32.to_bits(), 2 * largest / size_of::<f32>()).result()?;
        Buffers { input, output: input + largest as u64 }
    };
    let contenders = Contender::join_both(&mut group, &vars)?;
    let (nodes, ranks) = (count_nodes(&mut group)?, group.ranks());
    let setup = Setup { gpu: gpu.name()?, nodes, ranks, collectives: race(&mut group, &contenders, buffers, largest)? };
    group.barrier()?;
    contenders.into_iter().try_for_each(Contender::destroy)?;
    if group.rank() == 0 {
        let shape = format!("{ranks} ranks on {nodes} node{} with {}", if nodes > 1 { "s" } else { "" }, setup.gpu);
        add_to_table(setup, &path).with_context(|| format!("cannot write {}", path.display()))?;
        writeln!(std::io::stdout(), "Saved to {}. --comm auto follows it for {shape}.", path.display())?;
    }
    Ok(0)
}

/// As the library counts them.
fn count_nodes(group: &mut Group) -> Result<usize> {
    let mut nodes = vec![0; group.ranks()];
    group.all_gather(&[BuildHasherDefault::<DefaultHasher>::new().hash_one(node_identity()?)], &mut nodes)?;
    Ok(HashSet::<u64>::from_iter(nodes).len())
}

fn race(
    group: &mut Group,
    [ours, theirs]: &[Contender; 2],
    buffers: Buffers,
    largest: usize,
) -> Result<BTreeMap<String, Vec<Timing>>> {
    let (mut collectives, prints) = (BTreeMap::<String, Vec<Timing>>::new(), group.rank() == 0);
    let print = |line: String| if prints { writeln!(std::io::stdout(), "{line}") } else { Ok(()) };
    print(format!("{:<15}{:>11}{:>12}{:>12}  auto uses", "collective", "bytes", "rsrun us", "NCCL us"))?;
    for subject in Subject::ALL.into_iter().filter(|&subject| theirs.has(subject)) {
        let most = largest / subject.blocks(group.ranks());
        for bytes in
            std::iter::successors(Some(SMALLEST_BYTES), |bytes| Some(4 * bytes)).take_while(|&bytes| bytes <= most)
        {
            let mut time = |contender: &Contender| microseconds(group, || contender.call(subject, buffers, bytes));
            let timing = Timing { bytes: bytes as u64, rsrun_us: time(ours)?, nccl_us: time(theirs)? };
            let (name, winner) = (subject.name(), if timing.favours_nccl() { "NCCL" } else { "rsrun" });
            print(format!("{name:<15}{bytes:>11}{:>12.1}{:>12.1}  {winner}", timing.rsrun_us, timing.nccl_us))?;
            collectives.entry(name.into()).or_default().push(timing);
        }
    }
    Ok(collectives)
}

/// For a call on the slowest rank, so all ranks get the same number.
fn microseconds(group: &mut Group, call: impl Fn() -> Result<()>) -> Result<f64> {
    let mut sample = |calls: u32| -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        cuda::ctx::synchronize()?;
        let mut time = [start.elapsed().as_secs_f64() * 1e6 / f64::from(calls)];
        group.all_reduce(&mut time, Operator::Max)?;
        Ok(time[0])
    };
    // NCCL connects on its first call of a kind.
    sample(1)?;
    let estimate = sample(FEWEST_CALLS)?;
    Ok(estimate.min(sample(((SAMPLE_MICROSECONDS / estimate) as u32).clamp(FEWEST_CALLS, MOST_CALLS))?))
}

/// Reads the table only now, because a job of another shape may have added to it during the race. Renames, because
/// running jobs may be reading it.
fn add_to_table(setup: Setup, path: &Path) -> Result<()> {
    let mut table = Table::read(path)?;
    table.insert(setup);
    let path = std::path::absolute(path)?;
    let directory = path.parent().context("it is not a file")?;
    std::fs::create_dir_all(directory)?;
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
    let draft = tempfile::Builder::new().permissions(readable).tempfile_in(directory)?;
    std::fs::write(&draft, serde_json::to_vec_pretty(&table)?)?;
    Ok(draft.persist(path).map(drop)?)
}
