//! The steps of one rank's proof.

use std::io::Write;

use anyhow::Result;
use rsrun_comm::tuning::{Setup, Software};
use rsrun_comm::{Communicator, GpuLocations, JobStore, Settings, UniqueId};

use super::gpu::TestGpu;
use super::nccl::NcclLibrary;
use super::supervisor::WorkerReport;
use super::{TIMEOUT, TuneOptions, comparison, stress, timing};
use crate::os::vars::Vars;

pub fn run(options: &TuneOptions, vars: &Vars, store: &JobStore, (rank, ranks): (usize, usize)) -> Result<i32> {
    let meet = || {
        if rank == 0 {
            store.set("the workers' id", &UniqueId::new()?.0)?;
        }
        let id = store.get("the workers' id")?.try_into()?;
        Communicator::join(&id, rank, ranks, Settings { gpu: None, timeout: Some(TIMEOUT) })
    };
    // It outlives a failure, and so does this process, because the peers would otherwise fail too and hide the cause.
    let peers = meet()?;
    if let Err(error) = prove(options, vars, &peers) {
        WorkerReport::Failed(format!("{error:#}")).send()?;
        std::thread::sleep(TIMEOUT);
        return Ok(1);
    }
    Ok(0)
}

fn prove(options: &TuneOptions, vars: &Vars, peers: &Communicator) -> Result<()> {
    let say = |line: String| if peers.rank() == 0 { writeln!(std::io::stdout(), "{line}") } else { Ok(()) };
    let gpu = TestGpu::open(vars.number("LOCAL_RANK")?.unwrap_or(0), usize::from(options.max_mib) << 20)?;
    let (our_library, their_library) = NcclLibrary::load_both(vars)?;

    let locations = GpuLocations::gather(peers, gpu.gpu)?;
    let topology = locations.read_links(peers)?;
    let software = Software { nccl: their_library.version()?, kernels: env!("RSRUN_LIBRARY_ID"), blocks: None };
    let mut record = Setup::describe(peers, gpu.gpu, (&locations, &topology), software)?;
    say(format!("Links: {topology}."))?;
    record.failure = topology.objection();
    if record.failure.is_some() {
        return WorkerReport::Record(record.into()).send();
    }
    WorkerReport::Step("to start NVIDIA's library".into()).send()?;
    let theirs = their_library.join(peers)?;

    WorkerReport::Record(record.clone().into()).send()?;
    WorkerReport::Step("to connect the GPUs".into()).send()?;
    let ours = our_library.join(peers)?;
    let cases = comparison::run(&gpu, [&ours, &theirs])?;
    peers.share(&())?;
    say(format!("{cases} calls gave the same bytes as in NVIDIA's library."))?;
    stress::run(&gpu, [&ours, &our_library.join(peers)?], options.calls)?;
    stress::abort_under_load(&gpu, our_library.join(peers)?, &ours, peers)?;
    peers.share(&())?;
    say(format!("{} calls under load were right, and an abort left no kernel running.", options.calls))?;
    record.collectives = timing::run(&gpu, [&ours, &theirs], peers, say)?;
    WorkerReport::Record(record.into()).send()?;
    Ok(peers.share(&()).map(drop)?)
}
