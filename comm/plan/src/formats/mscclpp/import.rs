//! Reads a plan. Where MSCCL++'s own executor departs from what a plan says, this keeps to the plan.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Number;
use serde_json::value::RawValue;

use super::document::{COLLECTIVES, DEFAULT_ALIGNMENT, JsonGpu, JsonOperation, JsonPlan, ThreadBlock};
use super::operations;
use super::scope::{BlockScope, RankScope};
use crate::formats::fields::{Parsed, in_order, one_of};
use crate::ir::{Action, Area, Block, BufferMode, Flaw, MAX_RANKS, OneSided, Program, RankProgram, printable_name};

/// Its operations take up to thirty times as much memory as their text.
const MAX_MEBIBYTES: usize = 64;
const MAX_OPERATIONS: usize = 1 << 20;
/// For all ranks together. A switch channel counts once for each member.
const MAX_OPERANDS: usize = 1 << 22;
/// For the semaphores of one rank together.
const MAX_INITIAL_COUNT: usize = 4096;
/// What MSCCL++ gives a plan that has `reuse_resources`.
const SHARED_SCRATCH_BYTES: u64 = 64 << 20;

pub fn ranks_in(json: &str) -> Option<usize> {
    #[derive(Deserialize)]
    struct PlanOutline {
        gpus: Vec<IgnoredAny>,
    }
    let head: PlanOutline = serde_json::from_str(&lowercase(json).ok()?).ok()?;
    Some(head.gpus.len()).filter(|ranks| (1..=MAX_RANKS).contains(ranks))
}

pub fn parse(json: &str) -> Result<Program, Flaw> {
    let lowered = lowercase(json)?;
    // The plan has a name, and so has each operation. Counting them takes no memory.
    if lowered.matches("\"name\"").count() > 1 + MAX_OPERATIONS {
        return Err(format!("too large: it has more than the limit of {MAX_OPERATIONS} operations").into());
    }
    let mut document: JsonPlan<&RawValue> = serde_json::from_str(&lowered).map_err(not_a_plan)?;
    // Only the name keeps its case. Both texts have it at the same offset.
    let name = document.name.get();
    let name = &json[name.as_ptr().addr() - lowered.as_ptr().addr()..][..name.len()];
    let name: String = serde_json::from_str(name).map_err(|_| "its name is not a string".to_string())?;

    let mut program = header(&document, &name)?;
    let mut warnings = Vec::from_iter(operator_warning(&document)?);
    warnings.extend(document.exceeded_limit());
    let mut operands = 0;
    let mut gpus = document.gpus.drain(..).map(|gpu| (gpu.id as usize, gpu)).collect();
    for (id, gpu) in in_order(&mut gpus, "rank")?.into_iter().enumerate() {
        program.ranks[id] = rank(gpu, &program, &mut operands)?;
    }
    warnings.extend(reuse_warning(&program).filter(|_| document.reuse_resources));
    program.one_sided.as_mut().expect("the header has set it").warnings = warnings;
    Ok(program)
}

fn not_a_plan(error: serde_json::Error) -> String {
    format!("not MSCCL++'s JSON: {error}").replace("recursion limit exceeded", "it is nested more than 128 levels deep")
}

fn lowercase(json: &str) -> Parsed<String> {
    if json.len() >= MAX_MEBIBYTES << 20 {
        return Err(format!("too large: a JSON plan must have less than {MAX_MEBIBYTES} MiB"));
    }
    Ok(json.to_ascii_lowercase())
}

/// A program whose ranks are still empty.
fn header<Name>(document: &JsonPlan<Name>, name: &str) -> Parsed<Program> {
    let ranks = document.gpus.len();
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(format!("it has {ranks} gpus, but must have from 1 to {MAX_RANKS}"));
    }
    // Each operation says for itself whether it has packets.
    one_of("protocol", &document.protocol, &[("Simple", ()), ("LL", ())])?;
    let alignment = document.buffer_alignment.unwrap_or(DEFAULT_ALIGNMENT);
    if alignment == 0 {
        return Err("buffer_alignment must be at least 1".into());
    }
    let fewest = bytes("min_message_size", &document.min_message_size)?.unwrap_or(0);
    let most = bytes("max_message_size", &document.max_message_size)?.unwrap_or(u64::MAX);
    if fewest > most {
        return Err(format!("min_message_size is {fewest}, which is more than the {most} of max_message_size"));
    }
    let has_double_scratch = document.use_double_scratch_buffer;
    let scratch_bytes = document.reuse_resources.then_some(SHARED_SCRATCH_BYTES >> u8::from(has_double_scratch));
    let JsonGpu { input_chunks, output_chunks, .. } = document.gpus[0];
    let program = Program {
        name: printable_name(name.trim()),
        collective: one_of("collective", &document.collective.replace(['_', '-'], ""), &COLLECTIVES)?,
        chunks: input_chunks.max(output_chunks) as usize,
        buffer_modes: vec![if document.inplace { BufferMode::InPlace } else { BufferMode::OutOfPlace }],
        bytes: fewest..=most,
        one_sided: Some(OneSided {
            alignment: alignment.into(),
            has_double_scratch,
            scratch_bytes,
            warnings: Vec::new(),
        }),
        ranks: vec![RankProgram::default(); ranks],
    };
    let chunks = program.chunks;
    let blocks = program.blocks_per_buffer();
    if chunks == 0 || !chunks.is_multiple_of(blocks) {
        return Err(format!("its larger buffer has {chunks} chunks, but must have a positive multiple of {blocks}"));
    }
    Ok(program)
}

/// Tools that keep numbers as floats round the usual maximum of 2⁶⁴ − 1 upwards.
fn bytes(key: &str, number: &Option<Number>) -> Parsed<Option<u64>> {
    let whole = |number: &Number| {
        let rounded = number.as_f64().filter(|float| *float >= 0.0 && float.fract() == 0.0).map(|float| float as u64);
        number.as_u64().or(rounded).ok_or_else(|| format!("{key} is {number}, which is not a whole number of bytes"))
    };
    number.as_ref().map(whole).transpose()
}

/// A plan only says which values meet. The call says how they are combined, so one operator must stand for any.
fn operator_warning<Name>(document: &JsonPlan<Name>) -> Parsed<Option<String>> {
    let mut first = None;
    for (rank, block) in document.gpus.iter().flat_map(|gpu| gpu.threadblocks.iter().map(|block| (gpu.id, block))) {
        for name in block.operations().filter_map(|operation| operation.reduce_op.as_deref()) {
            let in_block = |text| format!("rank {rank}, block {}: {text}", block.id);
            let operator =
                one_of("reduce_op", name, &["sum", "min", "max"].map(|name| (name, name))).map_err(in_block)?;
            let first = *first.get_or_insert(operator);
            if operator != first {
                return Err(in_block(format!("wrong result: it reduces by {operator}, and the plan also by {first}")));
            }
        }
    }
    let warning =
        |operator| format!("its reduce_op is {operator}, but MSCCL++ sums, and rsrun uses the call's operator");
    Ok(first.filter(|&operator| operator != "sum").map(warning))
}

fn reuse_warning(program: &Program) -> Option<String> {
    program.each_step().find_map(|(id, step)| {
        let mut shared = step.transfers().flat_map(|transfer| {
            transfer.operands().filter(|operand| operand.peer.is_some() || transfer.port.is_some())
        });
        let operand = shared.find(|operand| operand.place.area != Area::Scratch)?;
        let text =
            format!("it shares {operand}, but with reuse_resources MSCCL++ keeps using the first call's buffers");
        Some(program.flaw(id, text).to_string())
    })
}

fn rank(mut gpu: JsonGpu, program: &Program, operands: &mut usize) -> Parsed<RankProgram> {
    let id = gpu.id as usize;
    let in_rank = |text| format!("rank {id}: {text}");
    for (area, declared) in [(Area::Input, gpu.input_chunks), (Area::Output, gpu.output_chunks)] {
        let needed = program.chunks_in(id, area);
        if declared as usize != needed {
            return Err(in_rank(format!("{}_chunks is {declared}, but the collective needs {needed}", area.name())));
        }
    }
    let semaphores: Vec<usize> = gpu.semaphores.iter().map(|semaphore| semaphore.init_value as usize).collect();
    if semaphores.iter().sum::<usize>() > MAX_INITIAL_COUNT {
        return Err(in_rank(format!(
            "too large: its init_values add up to more than the limit of {MAX_INITIAL_COUNT}"
        )));
    }
    let scope = RankScope::new(&gpu, program.ranks()).map_err(in_rank)?;
    let mut blocks = gpu.threadblocks.drain(..).map(|block| (block.id as usize, block)).collect();
    let blocks = in_order(&mut blocks, "block").map_err(in_rank)?;
    let blocks = blocks.iter().map(|each| block(each, &scope, operands)).collect::<Parsed<_>>()?;
    Ok(RankProgram { scratch_chunks: gpu.scratch_chunks as usize, semaphores, blocks })
}

fn block(block: &ThreadBlock, rank: &RankScope, operands: &mut usize) -> Parsed<Block> {
    let place = format!("rank {}, block {}", rank.rank, block.id);
    let scope = BlockScope::new(rank, block).map_err(|text| format!("{place}: {text}"))?;
    let mut read = |operation: &JsonOperation, may_repeat: bool| {
        let step = operations::step(operation, &scope)?;
        *operands += step.transfers().map(|transfer| transfer.operands().count()).sum::<usize>();
        match step.actions[..] {
            _ if *operands > MAX_OPERANDS => Err(format!("too large: the plan has over {MAX_OPERANDS} operands")),
            [Action::Pipeline(_)] if may_repeat => Ok(step),
            [Action::Pipeline(_)] => Err("pipelines do not nest".into()),
            _ if operation.ops.is_empty() => Ok(step),
            _ => Err("only a pipeline may have ops".to_string()),
        }
    };
    let mut steps = Vec::new();
    let mut positions = Vec::new();
    for (number, outer) in block.ops.iter().enumerate() {
        steps.push(read(outer, true).map_err(|text| format!("{place}, operation {number}: {text}"))?);
        positions.push((number, None));
        for (within, inner) in outer.ops.iter().enumerate() {
            steps.push(read(inner, false).map_err(|text| format!("{place}, operation {number}.{within}: {text}"))?);
            positions.push((number, Some(within)));
        }
    }
    Ok(Block { steps, positions, ..Block::default() })
}
