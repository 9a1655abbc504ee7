//! Times both libraries, alone and beside a matrix product.
//!
//! A job's buffers are not always mapped by the peers, and the choice of a library cannot depend on that. So ours is
//! timed on its slower path, through the inboxes.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use rsrun_comm::tuning::{TIMED_TYPES, Times, Timing};
use rsrun_comm::{Communicator, Operator};

use super::gpu::TestGpu;
use super::nccl::{NcclComm, TestCall, TestedOp};
use super::supervisor::WorkerReport;

const SAMPLES: usize = 3;
const SAMPLE_MICROSECONDS: f64 = 3e3;
const FEWEST_CALLS: u32 = 2;
const MOST_CALLS: u32 = 200;

struct Timer<'a> {
    gpu: &'a TestGpu,
    comms: [&'a NcclComm; 2],
    peers: &'a Communicator,
    arena: u64,
}

pub fn run(
    gpu: &TestGpu,
    comms @ [_, theirs]: [&NcclComm; 2],
    peers: &Communicator,
    say: impl Fn(String) -> std::io::Result<()>,
) -> Result<BTreeMap<String, Vec<Timing>>> {
    let timer = Timer { gpu, comms, peers, arena: gpu.unmappable_arena()? };
    let mut all = BTreeMap::<String, Vec<Timing>>::new();
    // No kernel may wait for a rank that is still allocating.
    peers.share(&())?;
    let product_microseconds = timer.sample(10, 10, || Ok(()))?;
    say(format!("{:26}{:>20}{:>20}", "", "alone, us", "beside compute, us"))?;
    say(format!("{:<15}{:>11}{:>10}{:>10}{2:>10}{3:>10}  auto uses", "call", "bytes", "rsrun", "NCCL"))?;
    for op in TestedOp::all(0).filter(|&op| theirs.has(op) && op != TestedOp::AllPairs) {
        let sizes = [4].into_iter().chain(std::iter::successors(Some(1024), |bytes| Some(4 * bytes)));
        for bytes in sizes.take_while(|&bytes| bytes <= op.most_bytes(theirs.ranks, gpu.largest)) {
            WorkerReport::Step(format!("to time {} of {bytes} bytes", op.name())).send()?;
            let (alone, beside) = timer.worst_of_the_types(op, bytes, product_microseconds)?;
            let timing = Timing { bytes: bytes as u64, alone, beside_compute: Some(beside) };
            let winner = if timing.is_won() && op != TestedOp::Shift { "rsrun" } else { "NCCL" };
            let cells = [alone, beside].map(|times| format!("{:>10.1}{:>10.1}", times.rsrun_us, times.nccl_us));
            say(format!("{:<15}{bytes:>11}{}  {winner}", op.name(), cells.concat()))?;
            all.entry(op.name().into()).or_default().push(timing);
        }
    }
    Ok(all)
}

impl Timer<'_> {
    /// Alone and beside compute, each for the type with which ours does worst.
    fn worst_of_the_types(&self, op: TestedOp, bytes: usize, product_microseconds: f64) -> Result<(Times, Times)> {
        let types = if op.reduces() { &TIMED_TYPES[..] } else { &TIMED_TYPES[..1] };
        let input = self.arena;
        let output = self.arena + self.gpu.largest as u64;
        let mut alone = Vec::new();
        let mut beside = Vec::new();
        for &data_type in types {
            let call =
                TestCall { op, count: bytes / data_type.size(), data_type, operator: Operator::Sum, input, output };
            // NCCL connects on its first call of a kind.
            self.race(call, 1, 0, 1)?;
            let estimate = self.race(call, FEWEST_CALLS, 0, 1)?.nccl_us;
            let calls = ((SAMPLE_MICROSECONDS / estimate) as u32).clamp(FEWEST_CALLS, MOST_CALLS);
            let times = self.race(call, calls, 0, SAMPLES)?;
            // As much compute as NVIDIA's library could hide.
            let products = (f64::from(calls) * times.nccl_us / product_microseconds).ceil() as u32;
            alone.push(times);
            beside.push(self.race(call, calls, products, SAMPLES)?);
        }
        let worst = |all: Vec<Times>| all.into_iter().min_by(|a, b| a.speed_up().total_cmp(&b.speed_up()));
        Ok(worst(alone).zip(worst(beside)).expect("there is a type"))
    }

    /// The libraries alternate, and each gets its median.
    fn race(&self, call: TestCall, calls: u32, products: u32, samples: usize) -> Result<Times> {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..samples {
            for (comm, times) in self.comms.iter().zip(&mut times) {
                times.push(self.sample(calls, products, || comm.enqueue(call, self.gpu.streams[0]))?);
            }
        }
        let [rsrun_us, nccl_us] = times.map(|mut times| *times.select_nth_unstable_by(samples / 2, f64::total_cmp).1);
        Ok(Times { rsrun_us, nccl_us })
    }

    /// The microseconds for a call on the slowest rank, so all ranks get the same number.
    fn sample(&self, calls: u32, products: u32, enqueue: impl Fn() -> Result<()>) -> Result<f64> {
        let start = Instant::now();
        for call in 0..calls {
            enqueue()?;
            (call * products / calls..(call + 1) * products / calls).try_for_each(|_| self.gpu.multiply())?;
        }
        self.gpu.wait()?;
        let times = self.peers.share(&start.elapsed().as_nanos())?;
        Ok(times.into_iter().max().unwrap_or(0) as f64 / 1e3 / f64::from(calls))
    }
}
