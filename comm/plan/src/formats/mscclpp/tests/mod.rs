mod interpreter;
mod mutation;
mod samples;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::operations;
use crate::algorithms::candidates;
use crate::formats::Format;
use crate::ir::Program;
use crate::tests::{Dice, assert_lowering_is_right};
use crate::{Algorithm, Collective, Layout, Shape};

fn sample(name: &str) -> samples::Sample {
    samples::all().into_iter().find(|sample| sample.name == name).unwrap()
}

/// Each edit applies to every block that has its text, on all ranks.
fn edited(name: &str, edits: &[(&str, &str)]) -> Value {
    let mut sample = sample(name);
    for (old, new) in edits {
        assert!(sample.blocks.iter().any(|block| block.contains(old)), "{name} has no {old}");
        sample.blocks.iter_mut().for_each(|block| *block = block.replacen(old, new, 1));
    }
    sample.json()
}

fn with(mut plan: Value, pointer: &str, value: Value) -> Value {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    match key.parse::<usize>() {
        Ok(index) => plan.pointer_mut(parent).unwrap()[index] = value,
        Err(_) => plan.pointer_mut(parent).unwrap()[key] = value,
    }
    plan
}

fn verdict(json: &str) -> String {
    let warnings = Program::parse(json).and_then(|program| Ok(program.verify()?.warnings()));
    warnings.map_or_else(|flaw| flaw.to_string(), |warnings| format!("proved [{}]", warnings.join("; ")))
}

fn assert_verdicts(cases: impl IntoIterator<Item = (Value, &'static str)>) {
    let verdicts = cases.into_iter().map(|(plan, wanted)| (wanted, verdict(&plan.to_string())));
    let misses: Vec<_> = verdicts.filter(|(wanted, found)| !found.contains(wanted)).collect();
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn the_samples_have_every_operation_and_are_right() {
    let mut unused: BTreeSet<&str> = operations::names().collect();
    let mut dice = Dice::new();
    for sample in samples::all() {
        let plan = sample.json();
        assert_eq!(verdict(&plan.to_string()), "proved []", "{}", sample.name);
        let program = Program::parse(&plan.to_string()).unwrap();
        assert_lowering_is_right(&program.verify().unwrap());
        (1..6)
            .for_each(|bytes| assert_eq!(interpreter::run(&plan, bytes, false, &mut dice), Ok(()), "{}", sample.name));
        unused.retain(|name| program.each_step().all(|(_, step)| step.name != *name));
        assert_eq!(program.to_svg().unwrap().matches("<g>").count(), program.steps());
    }
    assert!(unused.is_empty(), "{unused:?}");
}

#[test]
fn each_flaw_is_named_with_its_place() {
    let meeting = "rlxsignal #N #P; rlxwait #N #P; nop; ";
    let single = |name| with(sample(name).json(), "/use_double_scratch_buffer", false.into());
    let credit = |plan, count: usize| {
        (0..3).fold(plan, |plan, rank| with(plan, &format!("/gpus/{rank}/semaphores/0/init_value"), count.into()))
    };
    // Block 0 takes a credit in each round, and block 1 gives them back only after block 0's last.
    let starved = [
        ("| sem_release 0", "| sem_acquire 0; barrier 2"),
        ("pipeline 2; | sem_acquire 0", "barrier 2; pipeline 2; | sem_release 0"),
    ];
    #[rustfmt::skip]
    assert_verdicts([
        (edited("two-shot", &[("iR iR@N iR@P >", "iR iR@N >")]), "block 0, operation 3 (rres): wrong result: the output chunk"),
        (edited("two-shot", &[("> iR iR@N iR@P", "> iR iR@N")]), "rank 0: wrong result: no operation writes output chunk 1"),
        (edited("two-shot", &[("rres iR iR@N", "rres iR i3@N")]), "rank 0, block 0, operation 3 (rres): out of bounds: it reads input chunk 3 of rank 1, but that buffer has 3"),
        (edited("two-shot", &[(meeting, "")]), "rank 1, block 0, operation 0 (rres): race: it reads input chunk 1 of rank 0, which the caller uses before the call"),
        (edited("two-shot", &[("rlxwait #N #P; nop", "rlxwait #N #P")]), "which the caller uses before the call"),
        (edited("two-shot", &[("nop; signal", "signal")]), "which the caller uses after the call, and neither waits"),
        (edited("two-shot", &[("; wait #N #P", "; wait #N")]), "(signal): unbalanced: a call has more signals than waits on memory channel 0 from rank"),
        (edited("two-shot", &[("signal #N #P; wait #N #P", "wait #N #P; signal #N #P")]), "(wait): deadlock: it waits for a signal on memory channel 0 from rank 1 to rank 0, but rank 1, block 0, operation 5 (wait) is stuck too, in a cycle of 3"),
        (edited("two-shot", &[("nop; signal #N #P", "nop; signal #N' #P")]), "which is never sent"),
        (edited("read-then-store", &[("s1; nop", "s1")]), "(res): race: it reads scratch chunk 0, which block 0, operation 3 (rre) writes"),
        (edited("read-then-store", &[("> oR oR@N", "> oR iR@N")]), "it writes input chunk 0 of rank 1, but a call that is out of place"),
        (edited("groups", &[("@N slice=1/2", "@N slice=1/3")]), "wrong result: no operation writes"),
        (edited("groups", &[("@N slice=1/2", "@N slice=2/4; put i0+2 > oRR+2@N slice=3/4")]), "no operation writes output chunk"),
        (edited("groups", &[("nop; barrier 2", "nop; barrier 3")]), "rank 0, block 0, operation 3 (barrier): deadlock: it waits for 3 blocks at barrier 0, which 2 use"),
        (edited("groups", &[("; barrier 2; nop", "; nop")]), "deadlock: it waits for barrier 0, which another block passes less often"),
        (edited("groups", &[("> oRR+2; barrier", "> oRR+2; copy o0+2 > o1+2; barrier")]), "overlaps another of its operands"),
        (edited("ports", &[("put iP > s1@P #P port; signal #P port", "put iP > s1@P #P port; signal #N' #P port; wait #P' port")]), "race: it uses port channel 0 from rank"),
        (edited("ports", &[("signal #P port; flush #P port; wait #N #P port", "flush #P port; nop; signal #P; wait #N; wait #P port")]), "(re): race: it reads scratch chunk 1, which rank"),
        (edited("ports", &[("s0@N #N", "s0@N #P")]), "it copies to a buffer of rank 1 through a port to rank 2"),
        (edited("pipeline", &[("rlxsignal #N' #P'; rlxwait #N' #P'; nop; ", "")]), "reads in the call before, and neither waits for the other"),
        (edited("pipeline", &[("| sem_acquire 0; ", ""), ("; | sem_release 0", "")]), "block 1, operation 0.3 (copy): race: it writes output chunk 0, which block 0, operation 3.0 (put) reads"),
        (edited("pipeline", &[("| sem_release 0", "sem_release 0")]), "(sem_acquire): deadlock: it waits for a signal on semaphore 0, which is never sent (in a call of 12 bytes)"),
        (edited("pipeline", &[("| sem_release 0", "| sem_release 0; | signal #N'; | wait #P'"), ("| sem_acquire 0", "| sem_acquire 0; signal #N'; wait #P'; pipeline 2")]), "race: it uses memory channel 1 from rank 2 to rank 0, as block 0, operation 3.4 (signal) does"),
        (edited("pipeline", &[("copy s0", "repkt s0")]), "(in a call of 12 bytes)"),
        (credit(edited("pipeline", &starved), 0), "deadlock: it waits for a signal on semaphore 0"),
        (credit(edited("pipeline", &starved), 5), "cycle of 2 waits (in a call of 45 bytes)"),
        (credit(edited("pipeline", &[("; | sem_release 0", "")]), 1), "unbalanced: a call has more waits than signals on semaphore 0"),
        (edited("two-shot", &[("nop; signal #N #P", "nop; signal #N #P; signal #P #N; wait #P #N")]), "race: it uses memory channel 0"),
        (single("packet-shares"), "reads in the call before"),
        (edited("packet-shares", &[("s0 s1 >", "s0 s0 >"), ("iN iP > s0@N s1@P", "iN > s0@N")]), "(repkt) reads two calls before"),
        (edited("packet-shares", &[("s0 s1 >", "s0 s1 s1 >")]), "rank 2, block 0, operation 1 (repkt): wrong result: the output chunk 0 that it writes counts the input of rank 0 twice"),
        (edited("packet-shares", &[("s1@P", "s0@P")]), "race: it writes packets to scratch chunk 0 of rank"),
        (edited("packet-shares", &[("iN iP > s0@N s1@P", "iN > s0@N")]), "(repkt): deadlock: it waits for packets in scratch chunk 1, which are never written"),
        (edited("packet-shares", &[("s0@N", "o0@N")]), "it has packets in output chunk 0 of rank 1, but they must be in scratch memory"),
        (edited("packet-shares", &[("; repkt", "; copy i0 > s1; repkt")]), "its plain data from scratch chunk 1 on overlaps packets"),
        (edited("packet-ring", &[("sR@N; nop", "sR@N")]), "(ppkt): race: it reads scratch chunk 6, which block 0, operation 4 (recspkt) writes"),
        (edited("packet-ring", &[("ppkt s6 >", "ppkt sR >")]), "before this call has put packets there"),
    ]);
}

#[test]
fn a_packet_orders_no_other_data() {
    // The put is finished when the packet arrives, but need not be visible.
    let plan = "ppkt i0 > s0@P; upkt s0 > oN; nop; put i0 > oR@N; nop; ppkt i0 > s1@N; upkt s1 > s4; nop";
    let mut sample = sample("packet-ring");
    sample.blocks = vec![plan.into()];
    let plan = (0..3).fold(sample.json(), |plan, rank| with(plan, &format!("/gpus/{rank}/input_chunks"), 1.into()));
    let plan = with(plan, "/collective", "allgather".into());
    assert_eq!(interpreter::run(&plan, 3, false, &mut Dice::new()), Ok(()));
    assert_verdicts([(plan, "(put): race: it writes output chunk")]);
}

#[test]
fn what_only_harms_other_executors_is_a_warning() {
    let reuses = |name| with(sample(name).json(), "/reuse_resources", true.into());
    let operator = |plan, rank: usize, name: &str| {
        with(plan, &format!("/gpus/{rank}/threadblocks/0/ops/3/reduce_op"), name.into())
    };
    let large_windows = edited("pipeline", &[("pipeline 2", "pipeline 8388608")]);
    #[rustfmt::skip]
    assert_verdicts([
        (edited("switch", &[("signal #N #P; wait", "rlxsignal #N #P; rlxwait")]), "only relaxed signals, which make no write visible, order the two]"),
        (edited("ports", &[("flush #P port; ", "")]), "and no flush waits for the port]"),
        (reuses("two-shot"), "proved [rank 0, block 0, operation 3 (rres): it shares input chunk 0 of rank 1, but with reuse_resources"),
        (reuses("packets"), "proved []"),
        (with(large_windows.clone(), "/reuse_resources", true.into()), "proved [above 100663296 bytes, its pipelines wrap around in scratch memory: "),
        (with(with(large_windows, "/reuse_resources", true.into()), "/max_message_size", 100_663_296.into()), "proved []"),
        (edited("two-shot", &[("nop", &["nop"; 60].join("; "))]), "proved [rank 0, block 0: it needs 66 operations, and MSCCL++ has room for 64]"),
        (operator(sample("two-shot").json(), 0, "max"), "proved [its reduce_op is max, "),
        (operator(operator(sample("two-shot").json(), 0, "max"), 1, "sum"), "rank 1, block 0: wrong result: it reduces by sum, and the plan also by max"),
    ]);
}

#[test]
fn a_plan_need_only_be_right_at_its_own_sizes() {
    let one_round = edited("pipeline", &[("| sem_release 0", "sem_release 0")]);
    assert_verdicts([(with(one_round, "/max_message_size", 6.into()), "proved []")]);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    const OPERATION: &str = "/gpus/1/threadblocks/0/ops/3";
    let set = |pointer: &str, value: Value| with(sample("two-shot").json(), pointer, value);
    let operation = |key: &str, value: Value| set(&format!("{OPERATION}/{key}"), value);
    let pipeline =
        |ops: Value| json!({"name": "pipeline", "iter_context": {"unit_size": 1, "num_chunks": 1}, "ops": ops});
    #[rustfmt::skip]
    assert_verdicts([
        (json!(5), "it starts with '5', so it is neither MSCCL's XML nor MSCCL++'s JSON"),
        (json!([]), "not MSCCL++'s JSON: invalid length 0, expected an MSCCL++ plan"),
        (json!({"name": "x"}), "not MSCCL++'s JSON: missing field `collective` at line 1"),
        (set("/name", 5.into()), "its name is not a string"),
        (set("/collective", "custom".into()), "collective=\"custom\" is not one of allreduce, "),
        (set("/protocol", "LL128".into()), "is not one of Simple, LL"),
        (set("/gpus", json!([])), "it has 0 gpus, but must have from 1 to 1024"),
        (set("/buffer_alignment", 0.into()), "buffer_alignment must be at least 1"),
        (set("/max_message_size", (-1).into()), "max_message_size is -1, which is not a whole number"),
        (with(set("/max_message_size", 8.into()), "/min_message_size", 9.into()), "more than the 8 of max_message_size"),
        (set("/collective", "allgather".into()), "rank 0: input_chunks is 3, but the collective needs 1"),
        (set("/gpus/1/id", 0.into()), "rank 0 is there twice"),
        (set("/gpus/1/threadblocks/0/id", 1.into()), "rank 1: block 0 is missing"),
        (set("/gpus/1/channels/0/connected_to/0", 3.into()), "rank 1: connected_to names rank 3, but there are 3 ranks"),
        (set("/gpus/1/channels/2/rank_groups/0/ranks/1", 0.into()), "rank 1: a switch group of size 3 must list as many ranks"),
        (set("/gpus/1/threadblocks/0/channels/0/channel_ids/1", 9.into()), "operation 0: it uses memory channel 1, which is number 9 of its rank, but that lists 6"),
        (set("/gpus/1/remote_buffers/0/access_channel_types", json!(["port"])), "lack memory"),
        (operation("name", "fma".into()), "rank 1, block 0, operation 3: name=\"fma\" is not one of copy, put, "),
        (operation("name", "rre".into()), "its dst_buff has 3 entries, but needs 1"),
        (operation("name", "res".into()), "an entry of its src_buff must name its buffer by type alone"),
        (operation("name", "pws".into()), "it needs port channels, not memory channels"),
        (operation("name", "barrier".into()), "it lacks barrier_id"),
        (operation("reduce_op", "prod".into()), "is not one of sum, min, max"),
        (operation("src_buff/1/buffer_id", 2.into()), "it uses memory buffer 2, but its block lists 2"),
        (operation("src_buff/1/size", 2.into()), "its operands have the sizes 1 and 2"),
        (operation("src_buff/1/index", (-1).into()), "invalid value: integer `-1`"),
        (operation("tbg_info", json!({"tb_id": 2, "tbg_size": 2})), "its tb_id is 2, but must be below its tbg_size of 2"),
        (set(OPERATION, json!({"name": "sem_acquire", "semaphore_ids": [1]})), "it uses semaphore 1, but its rank has 1"),
        (set(OPERATION, pipeline(json!([pipeline(json!([]))]))), "operation 3.0: pipelines do not nest"),
        (edited("read-then-store", &[("iR@P > s1", "iR@P > s1 port")]), "a port can only copy to a peer"),
    ]);
}

#[test]
fn absurd_sizes_are_refused_before_they_cost_anything() {
    let most = || Value::from(u32::MAX);
    let set = |name, pointer: &str, value| with(sample(name).json(), pointer, value);
    let context = "/gpus/0/threadblocks/1/ops/0/iter_context";
    #[rustfmt::skip]
    assert_verdicts([
        (set("two-shot", "/gpus/0/scratch_chunks", most()), "too large: the ranks' buffers have 4294967313 chunks, and the limit is 8388608"),
        (set("pipeline", &format!("{context}/num_chunks"), most()), "more than the limit of 1048576 operations"),
        (set("pipeline", &format!("{context}/unit_size"), most()), "more than the limit of 1048576 operations"),
        (set("pipeline", "/min_message_size", u64::MAX.into()), "more than the limit of 1048576 operations"),
        (set("pipeline", "/gpus/0/semaphores/0/init_value", most()), "more than the limit of 4096"),
        (with(set("pipeline", "/min_message_size", 3000.into()), "/gpus/0/scratch_chunks", 1_000_000.into()), "more than the limit of 8388608 chunks or pieces"),
        (set("two-shot", "/buffer_alignment", most()), "proved []"),
        (set("groups", "/gpus/0/threadblocks/0/ops/4/tbg_info/tbg_size", most()), "wrong result"),
    ]);
    let nested = r#"{"name": "pipeline", "ops": ["#.repeat(100_000);
    let deep = verdict(&format!(r#"{{"gpus": [{{"threadblocks": [{{"ops": [{nested}"#));
    assert!(deep.contains("nested more than 128 levels deep"), "{deep}");
    let long = verdict(&format!("[{}", r#"{"name": "nop"},"#.repeat(1_100_000)));
    assert!(long.contains("it has more than the limit of 1048576 operations"), "{long}");
    assert!(verdict(&format!("{{{}", " ".repeat(64 << 20))).contains("less than 64 MiB"));
}

#[test]
fn the_way_a_file_is_saved_does_not_matter() {
    let plan = with(sample("packets").json(), "/max_message_size", u64::MAX.into());
    let clean = serde_json::to_string_pretty(&with(plan, "/name", "Größe 2".into())).unwrap();
    let variants = [
        format!("\u{feff}\r\n{}\r\n\r\n", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r").replace("  ", "\t").replace("\":", "\" :"),
        clean.to_ascii_uppercase().replace("GRößE", "Größe"),
        clean.replace("\": \"", "\": \" ").replace("allreduce", "all_reduce ").replace('ö', "\\u00F6"),
        clean.replace(&u64::MAX.to_string(), "18446744073709552000").replace("\"id\"", "\"note\": [{}], \"id\""),
    ];
    for variant in variants {
        assert_eq!(Program::parse(&variant).unwrap(), Program::parse(&clean).unwrap());
        assert_eq!(Program::ranks_in(&variant), Some(3));
    }
    assert_eq!(Program::parse(&clean).unwrap().name, "Größe 2");
}

#[test]
fn exported_plans_are_proved_without_a_warning() {
    let mut dice = Dice::new();
    for nodes in [vec![0], vec![0; 3], vec![0, 1, 2], vec![0, 0, 1, 2, 2], [vec![0; 11], vec![1]].concat()] {
        let layout = Layout::new(&nodes);
        for (_, collective) in super::document::COLLECTIVES {
            for algorithm in candidates(collective, &layout) {
                let json = Format::Json.export(collective, algorithm, &layout).unwrap();
                let program = Program::parse(&json).unwrap();
                let proof = program.verify().unwrap_or_else(|flaw| panic!("{collective:?}, {algorithm}: {flaw}"));
                assert!(proof.warnings().is_empty() && !proof.ranks_round_differently());
                assert_lowering_is_right(&proof);
                if nodes.len() == 3 {
                    let plan = with(serde_json::from_str(&json).unwrap(), "/buffer_alignment", 1.into());
                    assert_eq!(interpreter::run(&plan, 2, false, &mut dice), Ok(()));
                }
            }
        }
    }
}

#[test]
fn an_export_takes_more_blocks_to_fit_and_fails_if_none_help() {
    let cluster = Layout::new((0..64).map(|rank| rank / 8));
    let json = Format::Json.export(Collective::AllReduce, Algorithm::TreePerRank(Shape::Radix(8)), &cluster).unwrap();
    assert_eq!(verdict(&json), "proved []");
    let layout = Layout::new(0..32);
    let chain = Algorithm::TreePerRank(Shape::Chain);
    let refusal = Format::Json.export(Collective::AllReduce, chain, &layout).unwrap_err();
    assert!(refusal.starts_with("chain-per-rank does not fit") && refusal.ends_with("room for 64"), "{refusal}");
}
