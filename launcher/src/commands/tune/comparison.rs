//! Makes each call in both libraries, on the same data, and compares all bytes in and around the buffers.

use anyhow::{Result, ensure};
use rsrun_comm::tuning::TIMED_TYPES;
use rsrun_comm::{Collective, DataType, Operator};

use super::gpu::{FillValues, TestGpu, random};
use super::nccl::{NcclComm, TestCall, TestedOp};
use super::supervisor::WorkerReport;

const GUARD_BYTES: usize = 256;
/// A sum of more of the values below could be rounded in bf16.
const MOST_TERMS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Plain,
    InPlace,
    Misaligned,
    InGraph,
}

impl Variant {
    const ALL: [Variant; 4] = [Variant::Plain, Variant::InPlace, Variant::Misaligned, Variant::InGraph];

    fn words(self) -> &'static str {
        ["", ", in place,", ", misaligned,", ", in a graph,"][self as usize]
    }
}

/// Returns how many calls it has compared. Each threshold of either library is a power of two, so the sizes are at
/// those and one element to either side.
pub fn run(gpu: &TestGpu, comms @ [_, theirs]: [&NcclComm; 2]) -> Result<u64> {
    let mut seed = 0;
    for (index, op) in TestedOp::all(0).enumerate().filter(|&(_, op)| theirs.has(op)) {
        for power in 3..=op.most_bytes(theirs.ranks, gpu.largest).ilog2() {
            WorkerReport::Step(format!("to compare {} of 2^{power} bytes", op.name())).send()?;
            for (variant, excess) in
                Variant::ALL.into_iter().flat_map(|variant| [-1, 0, 1].map(|excess| (variant, excess)))
            {
                seed += 1;
                let op = TestedOp::all(random(seed, "root") % theirs.ranks).nth(index).expect("it has any root");
                let (data_type, operator) = arithmetic(op, theirs.ranks, seed);
                let count = ((1usize << power) / data_type.size()).saturating_add_signed(excess).max(1);
                let call = TestCall { op, count, data_type, operator, input: 0, output: 0 };
                compare(gpu, comms, call, variant, seed)?;
            }
        }
    }
    Ok(seed)
}

/// Half of the reductions are of the kinds that a record can give to our kernels.
fn arithmetic(op: TestedOp, ranks: usize, seed: u64) -> (DataType, Operator) {
    if !op.reduces() {
        return (DataType::U8, Operator::Sum);
    }
    // NCCL has fp8 only on some GPUs.
    let any_type = &DataType::ALL[..=DataType::Bf16 as usize];
    let (types, operators) = match random(seed, "kind") % 2 {
        0 => (&TIMED_TYPES[..], &[Operator::Sum, Operator::Average][..]),
        _ => (any_type, &Operator::ALL[..]),
    };
    let operator = operators[random(seed, "operator") % operators.len()];
    // NCCL multiplies by a rounded 1/n before it sums.
    let is_inexact = operator == Operator::Average && !ranks.is_power_of_two();
    (types[random(seed, "type") % types.len()], if is_inexact { Operator::Sum } else { operator })
}

/// They are small enough for a result to be exact in any order of the ranks.
fn values(call: TestCall, (rank, ranks): (usize, usize), seed: u64) -> FillValues {
    let has_term = (rank + random(seed, "terms") % ranks).is_multiple_of(ranks.div_ceil(MOST_TERMS));
    let (least, mask) = match (call.operator, call.data_type.size()) {
        _ if !call.op.reduces() => (0, u32::MAX),
        (Operator::Product, _) => (1, has_term.into()),
        (Operator::Sum | Operator::Average, _) if !has_term => (0, 0),
        (_, 1) => (0, 3),
        (_, 2) => (0, 7),
        _ => (0, 0xFFFF),
    };
    FillValues { least, mask, seed, rank }
}

/// The offsets of the input and the output in an arena, and how much of that is used.
fn layout(call: TestCall, variant: Variant, (rank, ranks): (usize, usize)) -> [usize; 3] {
    let size = call.data_type.size();
    let [inputs, outputs] = call.op.blocks(ranks);
    let block = call.count * size;
    // NCCL has neither all-to-all nor messages in place.
    let works_in_place = matches!(call.op, TestedOp::Collective(collective) if collective != Collective::AllToAll);
    if variant == Variant::InPlace && works_in_place {
        let start = |blocks, others| GUARD_BYTES + if blocks < others { rank * block } else { 0 };
        return [start(inputs, outputs), start(outputs, inputs), 2 * GUARD_BYTES + inputs.max(outputs) * block];
    }
    let shift = |elements: usize| if variant == Variant::Misaligned { elements * size } else { 0 };
    let input = GUARD_BYTES + shift(1 + rank % 3);
    let output = (input + inputs * block + GUARD_BYTES).next_multiple_of(GUARD_BYTES) + shift(1 + rank % 2);
    [input, output, output + outputs * block + GUARD_BYTES]
}

fn compare(gpu: &TestGpu, [ours, theirs]: [&NcclComm; 2], call: TestCall, variant: Variant, seed: u64) -> Result<()> {
    let stream = gpu.streams[0];
    let rank = ours.rank;
    let [input, output, used] = layout(call, variant, (rank, ours.ranks));
    let calls = gpu.arenas.map(|arena| TestCall { input: arena + input as u64, output: arena + output as u64, ..call });
    let graph =
        (variant == Variant::InGraph).then(|| gpu.capture(stream, || ours.enqueue(calls[0], stream))).transpose()?;
    // A graph runs twice, because a replay must not depend on what was so when it was captured.
    for replay in 0..=u64::from(graph.is_some()) {
        let seed = 2 * seed + replay;
        for (arena, call) in gpu.arenas.into_iter().zip(calls) {
            let background = FillValues { least: 0, mask: u32::MAX, seed: !seed, rank };
            gpu.fill(arena, used.div_ceil(size_of::<u64>()) * 2, DataType::U32, background, stream)?;
            let count = call.count * call.op.blocks(ours.ranks)[0];
            gpu.fill(call.input, count, call.data_type, values(call, (rank, ours.ranks), seed), stream)?;
        }
        graph.as_ref().map_or_else(|| ours.enqueue(calls[0], stream), |graph| graph.launch(stream))?;
        theirs.enqueue(calls[1], stream)?;
        gpu.compare_arenas(used, stream)?;
    }
    ensure!(gpu.is_right()?, "{call}{} gave other bytes than in NVIDIA's library", variant.words());
    Ok(())
}
