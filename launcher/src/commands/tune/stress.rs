//! Looks for faults that only show once in many calls: ranks arrive at different times, two communicators run at once,
//! and a matrix product competes for the GPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use rsrun_comm::{Collective, Communicator, DataType, Operator};

use super::gpu::{Expected, FillValues, TestGpu, random};
use super::nccl::{NcclComm, TestCall, TestedOp};
use super::supervisor::WorkerReport;

const CALLS_BETWEEN_CHECKS: u32 = 1000;
const CALLS_FOR_A_PRODUCT: u32 = 32;
/// On each rank, one call in so many is late.
const CALLS_FOR_A_DELAY: usize = 32;
const LONGEST_DELAY_NANOSECONDS: usize = 200_000;
const CALLS_FOR_A_LARGE_ONE: usize = 16;
const SMALL_BYTES: usize = 64 << 10;
const LARGE_BYTES: usize = 32 << 20;
const CALLS_BEFORE_THE_ABORT: u64 = 50;

/// Each communicator gets a stream and an arena of its own.
pub fn run(gpu: &TestGpu, comms: [&NcclComm; 2], calls: u32) -> Result<()> {
    for first in (0..calls).step_by(CALLS_BETWEEN_CHECKS as usize) {
        WorkerReport::Step("under load".into()).send()?;
        let end = calls.min(first + CALLS_BETWEEN_CHECKS);
        for number in first..end {
            if number % CALLS_FOR_A_PRODUCT == 0 {
                gpu.multiply()?;
            }
            let seed = u64::from(number);
            let side = usize::from(random(number.into(), "side").is_multiple_of(4));
            let is_large = random(seed, "is large").is_multiple_of(CALLS_FOR_A_LARGE_ONE);
            checked_call(gpu, comms[side], side, if is_large { LARGE_BYTES } else { SMALL_BYTES }, seed)?;
        }
        ensure!(gpu.is_right()?, "one of calls {first} to {} gave a wrong result", end - 1);
    }
    Ok(())
}

/// The last rank never makes the last call, and the ranks abort one after another.
pub fn abort_under_load(gpu: &TestGpu, doomed: NcclComm, other: &NcclComm, peers: &Communicator) -> Result<()> {
    WorkerReport::Step("to abort under load".into()).send()?;
    let (rank, ranks) = (doomed.rank, doomed.ranks);
    for seed in 0..CALLS_BEFORE_THE_ABORT - u64::from(rank + 1 == ranks) {
        gpu.multiply()?;
        doomed.enqueue(random_call(gpu, &doomed, 1, LARGE_BYTES, seed).0, gpu.streams[1])?;
    }
    peers.share(&())?;
    std::thread::sleep(Duration::from_millis(rank as u64));
    doomed.abort()?;
    ensure!(gpu.is_idle(gpu.streams[1]), "kernels still ran after ncclCommAbort had returned");
    checked_call(gpu, other, 0, LARGE_BYTES, 0)?;
    ensure!(gpu.is_right()?, "another communicator gave a wrong result afterwards");
    Ok(())
}

fn checked_call(gpu: &TestGpu, comm: &NcclComm, side: usize, most_bytes: usize, seed: u64) -> Result<()> {
    let stream = gpu.streams[side];
    let rank = comm.rank;
    let (call, expected) = random_call(gpu, comm, side, most_bytes, seed);
    let inputs = call.count * call.op.blocks(comm.ranks)[0];
    gpu.fill(call.input, inputs, call.data_type, FillValues { least: 0, mask: u32::MAX, seed, rank }, stream)?;
    let chance = random(seed << 8 | rank as u64, "delay");
    if chance.is_multiple_of(CALLS_FOR_A_DELAY) {
        gpu.delay((chance / CALLS_FOR_A_DELAY % LONGEST_DELAY_NANOSECONDS) as u32, stream)?;
    }
    comm.enqueue(call, stream)?;
    gpu.check(call.output, call.count, expected, seed, stream)
}

fn random_call(gpu: &TestGpu, comm: &NcclComm, side: usize, most_bytes: usize, seed: u64) -> (TestCall, Expected) {
    let rank = comm.rank;
    let ranks = comm.ranks;
    let root = random(seed, "root") % comm.ranks;
    let most_words = most_bytes.min(gpu.largest) / size_of::<u32>() / ranks;
    // Half of them are shorter by a power of two up to 2^7.
    let count = 1 + ((random(seed, "count") % most_words) >> (random(seed, "scale") % 16).saturating_sub(8));
    let of = TestedOp::Collective;
    let offset = rank * count;
    let (op, blocks, offset, first, summed) = match random(seed, "subject") % 8 {
        0 => (of(Collective::AllGather), ranks, 0, 0, 1),
        1 => (of(Collective::ReduceScatter), 1, offset, 0, ranks),
        2 => (of(Collective::AllToAll), ranks, offset, 0, 1),
        3 => (of(Collective::Broadcast { root }), 1, 0, root, 1),
        4 => (TestedOp::Shift, 1, 0, (rank + ranks - 1) % ranks, 1),
        _ => (of(Collective::AllReduce), 1, 0, 0, ranks),
    };
    let input = gpu.arenas[side];
    let output = gpu.arenas[side] + gpu.largest as u64;
    let call = TestCall { op, count, data_type: DataType::U32, operator: Operator::Sum, input, output };
    (call, Expected { blocks, offset, first, summed })
}
