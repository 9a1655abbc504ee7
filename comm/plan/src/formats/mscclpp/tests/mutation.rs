use std::collections::HashMap;

use serde_json::{Value, json};

use super::{interpreter, samples};
use crate::formats::mscclpp::operations;
use crate::ir::Program;
use crate::tests::{Dice, assert_lowering_is_right};

/// For each sample.
const ROUNDS: usize = 8;
const REASONS: [&str; 4] = ["wrong result", "race", "deadlock", "unbalanced"];

/// The pointers to all numbers, strings and truth values.
fn leaves(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(n, item)| leaves(item, format!("{pointer}/{n}"), found))
        }
        Value::Object(keys) => keys.iter().for_each(|(key, item)| leaves(item, format!("{pointer}/{key}"), found)),
        _ => found.push(pointer),
    }
}

fn change_leaf(within: &mut Value, dice: &mut Dice) {
    let mut pointers = Vec::new();
    leaves(within, String::new(), &mut pointers);
    // The interpreter takes ids to be positions.
    pointers.retain(|pointer| !pointer.ends_with("/id"));
    let leaf = within.pointer_mut(&pointers[dice.below(pointers.len())]).unwrap();
    let names: Vec<&str> = operations::names().collect();
    *leaf = match (&*leaf, leaf.as_str()) {
        (Value::Number(_), _) => dice.below(4).into(),
        (_, Some("i" | "o" | "s")) => ["i", "o", "s"][dice.below(3)].into(),
        (_, Some("memory" | "port")) => ["memory", "port"][dice.below(2)].into(),
        _ => names[dice.below(names.len())].into(),
    };
}

fn change_gpu(gpu: &mut Value, dice: &mut Dice) {
    let blocks = gpu["threadblocks"].as_array_mut().unwrap();
    let [block, other] = [(); 2].map(|()| dice.below(blocks.len()));
    let mut ops = &mut blocks[block]["ops"];
    if let Some(pipeline) = ops.as_array().unwrap().iter().position(|operation| operation["ops"].is_array())
        && dice.below(3) > 0
    {
        ops = &mut ops[pipeline]["ops"];
    }
    let ops = ops.as_array_mut().unwrap();
    if ops.is_empty() {
        return;
    }
    let [here, there] = [(); 2].map(|()| dice.below(ops.len()));
    match dice.below(14) {
        0..3 => change_leaf(&mut ops[here], dice),
        3 | 4 => drop(ops.remove(here)),
        // Such as a signal with its wait.
        5 | 6 => drop(ops.drain(here..ops.len().min(here + 2))),
        7 => ops.swap(here, there),
        8 => ops.swap(here, here.saturating_sub(1)),
        9 => ops.insert(there, ops[here].clone()),
        10 => {
            let size = 2 + dice.below(2);
            let slice = |id| json!({"tb_id": id, "tbg_size": size});
            ops[here]["tbg_info"] = slice(0);
            for id in 1..size {
                ops.insert(here, ops[here].clone());
                ops[here]["tbg_info"] = slice(id);
            }
        }
        11 => {
            let body: Vec<Value> = ops.drain(here.min(there)..=here.max(there)).collect();
            let context = json!({"unit_size": 1 + dice.below(3), "num_chunks": 1 + dice.below(2)});
            ops.insert(here.min(there), json!({"name": "pipeline", "iter_context": context, "ops": body}));
        }
        12 => {
            let moved = ops.remove(here);
            let ops = blocks[other]["ops"].as_array_mut().unwrap();
            ops.insert(dice.below(ops.len() + 1), moved);
        }
        _ => change_leaf(gpu, dice),
    }
}

fn mutate(plan: &mut Value, dice: &mut Dice) {
    let flag = ["inplace", "use_double_scratch_buffer"][dice.below(2)];
    let one_rank = dice.below(samples::RANKS);
    match dice.below(16) {
        0 => plan[flag] = (plan[flag] == false).into(),
        1..6 => change_gpu(&mut plan["gpus"][one_rank], dice),
        // The same on all ranks, so that signals and waits stay balanced.
        _ => {
            let seed = dice.below(usize::MAX);
            plan["gpus"].as_array_mut().unwrap().iter_mut().for_each(|gpu| change_gpu(gpu, &mut Dice::seeded(seed)));
        }
    }
}

fn run_some(plan: &Value, ports_finish: bool, dice: &mut Dice) -> Result<(), &'static str> {
    [1, 2 + dice.below(6)].into_iter().try_for_each(|bytes| interpreter::run(plan, bytes, ports_finish, dice))
}

#[test]
fn no_mutant_is_proved_and_then_wrong() {
    let mut dice = Dice::new();
    let mut counts = HashMap::<&str, usize>::new();
    let mut count = |outcome| *counts.entry(outcome).or_default() += 1;
    let seeds: Vec<Value> = samples::all().iter().map(samples::Sample::json).collect();
    for seed in seeds.iter().cycle().take(ROUNDS * seeds.len()) {
        // Survivors breed, and so drift away from the seed.
        let mut parent = seed.clone();
        for _ in 0..12 {
            let mut mutant = parent.clone();
            mutate(&mut mutant, &mut dice);
            let Ok(program) = Program::parse(&mutant.to_string()) else { continue };
            match program.verify() {
                Ok(_) if mutant == parent => {}
                Ok(proof) => {
                    let ports_finish = proof.warnings().iter().any(|warning| warning.contains("no flush"));
                    assert_eq!(run_some(&mutant, ports_finish, &mut dice), Ok(()), "{mutant}");
                    assert_lowering_is_right(&proof);
                    count("proved");
                    parent = mutant;
                }
                Err(flaw) => {
                    let reason = REASONS.into_iter().find(|reason| flaw.text.contains(reason)).unwrap_or("other");
                    count(reason);
                    // This shows that the interpreter would notice.
                    if reason == "race" && run_some(&mutant, false, &mut dice).is_err() {
                        count("race that did harm");
                    }
                }
            }
        }
    }
    for outcome in REASONS.into_iter().chain(["proved", "race that did harm"]) {
        assert!(counts[outcome] > 5 * ROUNDS, "{counts:?}");
    }
}
