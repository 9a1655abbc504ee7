use std::collections::{HashMap, VecDeque};

use crate::algorithms::candidates;
use crate::ir::*;
use crate::tests::{Dice, assert_lowering_is_right, assert_plans_are_right, expected};
use crate::{Buffer, Collective, Fold, Layout, Plan, Round, Send, Source, Span};

const RING: &str = include_str!("../../../../../examples/algorithms/allreduce-ring.xml");
const SMALL: &str = include_str!("../../../../../examples/algorithms/allreduce-small.xml");
const PAIRS: &str = include_str!("../../../../../examples/algorithms/reducescatter-pairs.xml");
const TWO_RINGS: &str = include_str!("../../../../../examples/algorithms/allgather-two-rings.xml");
const RELAYED: &str = include_str!("../../../../../examples/algorithms/alltoall-relayed.xml");
const SAMPLES: [&str; 5] = [RING, SMALL, PAIRS, TWO_RINGS, RELAYED];

fn complaint(xml: &str) -> String {
    Program::parse(xml)
        .and_then(|program| program.verify().map(drop))
        .map_or_else(|flaw| flaw.to_string(), |()| "proved".into())
}

#[test]
fn the_samples_are_proved_lowered_and_written_back() {
    for xml in SAMPLES {
        let program = Program::parse(xml).unwrap();
        let proof = program.verify().unwrap();
        assert_lowering_is_right(&proof);
        assert_eq!(proof.ranks_round_differently(), xml == SMALL);
        assert_eq!(Program::parse(&program.to_xml()).unwrap(), program);
    }
}

#[test]
fn the_way_a_file_is_saved_does_not_matter() {
    let mut lines: Vec<&str> = PAIRS.lines().collect();
    lines.swap(4, 5);
    let variants = [
        format!("\u{feff}<?xml version=\"1.0\"?>\r\n\r\n{}\r\n", PAIRS.replace('\n', "\r\n")),
        PAIRS.replace('\n', "").replace("\"/>", "\"></step>"),
        PAIRS.replace("=\"", " = \" ").replace('"', "'").replace("Azure's", ""),
        PAIRS.to_uppercase().replace("\"PAIRS", "\"pairs"),
        PAIRS.replace("reducescatter", "reduce_scatter").replace(" minBytes=\"0\" maxBytes=\"0\"", " nthreads=\"64\""),
        lines.join("\n"),
    ];
    for variant in variants {
        assert_eq!(Program::parse(&variant).unwrap(), Program::parse(PAIRS).unwrap());
    }
}

#[test]
fn each_flaw_is_named_with_its_place() {
    #[rustfmt::skip]
    let cases = [
        (RING, r#""rrcs""#, r#""rcs""#, "rank 0, block 0, step 2: wrong result: the output chunk 1 that it writes lacks the input of rank 0"),
        (RING, r#"type="r" "#, r#"type="rrc" "#, "rank 0, block 0, step 4: wrong result: the output chunk 2 that it writes counts the input of rank 0 twice"),
        (RING, r#""rrs" srcbuf="i" srcoff="2""#, r#""rrs" srcbuf="i" srcoff="1""#, "holds input chunk 1 of rank 0, not chunk 2 of all ranks"),
        (PAIRS, r#""cpy""#, r#""re""#, "counts the input of rank 0 twice (when run in place)"),
        (RELAYED, r#""rcs""#, r#""rrs""#, "holds what rank 0, block 0, step 2 reads from memory that was never written"),
        (RELAYED, r#""cpy""#, r#""nop""#, "rank 0: wrong result: no step writes output chunk 0"),
        (TWO_RINGS, r#"inplace="1""#, r#"inplace="0""#, "never written"),
        (RING, r#"inplace="1""#, r#"inplace="0""#, "rank 0, block 0, step 2: it writes input chunk 1, but a call that is out of place"),
        (RING, r#"dstoff="1""#, r#"dstoff="3""#, "rank 0, block 0, step 2: out of bounds: it writes input chunk 3, but that buffer has 3"),
        (PAIRS, r#"s_chunks="4""#, r#"s_chunks="3""#, "rank 0, block 1, step 1: out of bounds: it writes scratch chunk 3"),
        (PAIRS, r#"depid="0" deps="1""#, r#"depid="-1" deps="-1""#, "rank 0, block 2, step 2: race: it reads scratch chunk 0, which block 0, step 1 writes"),
        (SMALL, r#"depid="1" deps="0""#, r#"depid="-1" deps="-1""#, "rank 0, block 0, step 1: race: it writes input chunk 0, which block 1, step 0 reads"),
        (PAIRS, r#""re" srcbuf="s" srcoff="2" dstbuf="o" dstoff="0""#, r#""re" srcbuf="s" srcoff="2" dstbuf="s" dstoff="1""#, "step 3: race: what it writes from scratch chunk 1 on overlaps"),
        (PAIRS, r#"send="2""#, r#"send="1""#, "rank 0, block 1: race: it sends to rank 1 on channel 0, and so does block 0"),
        (PAIRS, r#"hasdep="1""#, r#"hasdep="0""#, "rank 0, block 2, step 1: deadlock: it waits for block 0, step 1, which has hasdep"),
        (PAIRS, r#"depid="0" deps="1""#, r#"depid="0" deps="2""#, "step 2, which does not exist"),
        (SMALL, r#"depid="-1" deps="-1" hasdep="1""#, r#"depid="1" deps="1" hasdep="1""#, "in a cycle of"),
        (TWO_RINGS, r#"chan="1""#, r#"chan="2""#, "rank 0, block 1, step 1: deadlock: it waits for a message from rank 1 on channel 2, which is never sent"),
        (RING, r#"type="r" "#, r#"type="rcs" "#, "rank 0, block 0, step 4: rank 1 never receives"),
        (PAIRS, r#"cnt="2""#, r#"cnt="1""#, "rank 1, block 1, step 1: it receives 2 chunks, but rank 0, block 0, step 0 sends 1"),
        (RING, r#"cnt="1""#, r#"cnt="0""#, "rank 0, block 0, step 0: it has cnt"),
        (RING, r#"send="1""#, r#"send="-1""#, "rank 0, block 0, step 0: it sends, but"),
        (RING, r#"recv="2""#, r#"recv="3""#, "rank 0, block 0: it receives from rank 3, but there are 3 ranks"),
        (RING, r#"recv="2""#, r#"recv="0""#, "its own rank"),
        (RING, r#"s_chunks="0""#, r#"s_chunks="4000000000""#, "too large"),
        (RING, r#"ngpus="3""#, r#"ngpus="1000000""#, "line 2: ngpus is 1000000, but must be from 1 to 1024"),
        (RING, r#"ngpus="3""#, r#"ngpus="4""#, "ngpus is 4, but there are 3 <gpu> elements"),
        (RING, r#"i_chunks="3""#, r#"i_chunks="2""#, "line 3: i_chunks of rank 0 is 2"),
        (PAIRS, r#"nchunksperloop="6""#, r#"nchunksperloop="7""#, "a positive multiple of 3"),
        (SMALL, r#"inplace="1""#, r#"inplace="0""#, "neither inplace nor outofplace"),
        (SMALL, r#"minBytes="0""#, r#"minBytes="2000""#, "more than the 1024 of maxBytes"),
        (RING, r#""allreduce""#, r#""custom""#, "the collective \"custom\" is not one of allreduce, "),
        (RING, r#""rrs""#, r#""ra""#, "line 6: type=\"ra\" adds a residual"),
        (RING, r#"cnt="1""#, r#"cnt="1.5""#, "line 5: cnt=\"1.5\" is not a whole number"),
        (RING, r#"cnt="1""#, r#"cnt="1" cnt="2""#, "line 5: <step> has cnt twice"),
        (RING, r#"cnt="1""#, "", "line 5: <step> lacks the attribute cnt"),
        (RING, r#"step s="1""#, r#"step s="0""#, "in rank 0, block 0, step 0 is there twice"),
        (RING, r#"<tb id="0""#, r#"<tb id="1""#, "in rank 0, block 0 is missing"),
        (RING, "</algo>", "", "the file ends in <algo>"),
        (RING, "</tb>", "", "not XML"),
        (RING, "<algo", "<system", "line 2: <system> is where <algo> should be"),
    ];
    let outcomes = cases.map(|(xml, old, new, wanted)| (wanted, complaint(&xml.replacen(old, new, 1))));
    let misses: Vec<_> = outcomes.iter().filter(|(wanted, found)| !found.contains(wanted)).collect();
    assert!(misses.is_empty(), "{misses:#?}");
}

/// Rank 0 sends its chunk in one block, and overwrites it with the reply in another.
#[test]
fn a_reply_orders_two_blocks() {
    let step = |kind| {
        format!(
            r#"<step s="0" type="{kind}" srcbuf="i" srcoff="0" dstbuf="i" dstoff="0" cnt="1" depid="-1" hasdep="0"/>"#
        )
    };
    let send = step("s");
    let receive = step("r");
    let reply = step("rrcs");
    let xml = format!(
        r#"<algo name="" nchunksperloop="1" ngpus="2" coll="allreduce" inplace="1">
        <gpu id="0" i_chunks="1" o_chunks="0" s_chunks="0">
        <tb id="0" send="1" recv="-1" chan="0">{send}</tb><tb id="1" send="-1" recv="1" chan="0">{receive}</tb></gpu>
        <gpu id="1" i_chunks="1" o_chunks="0" s_chunks="0"><tb id="0" send="0" recv="0" chan="0">{reply}</tb></gpu></algo>"#
    );
    assert_lowering_is_right(&Program::parse(&xml).unwrap().verify().unwrap());
    let unprompted = xml.replace(&reply, &(send + &step("rrc").replace("s=\"0\"", "s=\"1\"")));
    assert!(complaint(&unprompted).starts_with("rank 0, block 1, step 0: race"));
}

fn check_built_in_algorithms(layout: &Layout) {
    for (_, collective) in collectives(layout.ranks() * 2 / 3) {
        for algorithm in candidates(collective, layout) {
            let plans: Vec<_> =
                (0..layout.ranks()).map(|rank| Plan::new(collective, algorithm, rank, layout)).collect();
            assert_plans_are_right(collective, &plans, layout);
            let program = Program::from_plans(String::new(), collective, &plans);
            let proof =
                program.verify().unwrap_or_else(|flaw| panic!("{collective:?}, {algorithm}, {layout:?}: {flaw}"));
            assert!(!proof.ranks_round_differently());
            if layout.ranks() < 10 {
                assert_lowering_is_right(&proof);
                assert_eq!(Program::parse(&program.to_xml()).unwrap(), program);
            }
        }
    }
}

#[test]
fn every_built_in_algorithm_is_proved_on_one_node() {
    (1..=64).for_each(|ranks| check_built_in_algorithms(&Layout::new(vec![0; ranks])));
}

fn check_on_several_nodes(ranks: usize) {
    check_built_in_algorithms(&Layout::new((0..ranks).map(|rank| rank % (3 + ranks % 11))));
}

#[test]
fn every_built_in_algorithm_is_proved_on_several_nodes() {
    (2..=32).chain((36..=64).step_by(4)).for_each(check_on_several_nodes);
}

#[test]
fn every_built_in_algorithm_is_proved_for_every_number_of_ranks() {
    (33..=64).for_each(check_on_several_nodes);
}

/// Partial sums wander between ranks and meet at random, and so does the total, until all have it who should.
fn random_reduction(dice: &mut Dice) -> Program {
    let ranks = 1 + dice.below(5);
    let cuts = 1 + dice.below(2);
    let collective = [Collective::AllReduce, Collective::ReduceScatter, Collective::Reduce { root: 0 }][dice.below(3)];
    let mut plans = vec![Plan { rounds: Vec::new(), cuts }; ranks];
    let mut partials = 0;
    let span = |buffer, start| Span { buffer, start, count: 1 };
    let mut combine = |rank: usize, output: Option<usize>, parts: &[(usize, Span)]| {
        partials += 1;
        let into = output.map_or(span(Buffer::Partial, partials), |index| span(Buffer::Output, index));
        let mut sources = Vec::new();
        for &(owner, from) in parts {
            let sends = (owner != rank).then_some(Send { from, peer: rank }).into_iter().collect();
            plans[owner].rounds.push(Round { sends, ..Round::default() });
            sources.push(if owner == rank { Source::Local(from) } else { Source::Peer(owner) });
        }
        plans[rank].rounds.push(Round { folds: vec![Fold { into, sources }], ..Round::default() });
        (rank, into)
    };
    for chunk in 0..cuts * collective.blocks(0, ranks)[0] {
        let takers = match collective {
            Collective::AllReduce => 0..ranks,
            _ => chunk / cuts..chunk / cuts + 1,
        };
        let mut totals = Vec::new();
        for _ in 0..1 + dice.below(3) {
            let mut held: Vec<_> = (0..ranks).map(|rank| (rank, span(Buffer::Input, chunk))).collect();
            while held.len() > 1 {
                let parts: Vec<_> = (0..1 + dice.below(2)).map(|_| held.swap_remove(dice.below(held.len()))).collect();
                held.push(combine(dice.below(ranks), None, &parts));
            }
            totals.extend(held);
        }
        for rank in takers {
            let relay = combine(dice.below(ranks), None, &[totals[dice.below(totals.len())]]);
            totals.push(relay);
            let result = combine(rank, Some(chunk % cuts), &[totals[dice.below(totals.len())]]);
            totals.push(result);
        }
    }
    Program::from_plans(String::new(), collective, &plans)
}

#[test]
fn any_route_to_a_sum_is_lowered_correctly() {
    let mut dice = Dice::new();
    for _ in 0..1500 {
        assert_lowering_is_right(&random_reduction(&mut dice).verify().unwrap());
    }
}

/// An interpreter that shares nothing with the verifier. It moves one chunk at a time, of a block chosen at random.
fn assert_an_interleaving_is_right(program: &Program, buffer_mode: BufferMode, dice: &mut Dice) {
    let (ranks, cuts) = (program.ranks(), program.cuts());
    let address = |rank: usize, ChunkRef { area, chunk }: ChunkRef| match (buffer_mode, area, program.collective) {
        (BufferMode::InPlace, Area::Input, Collective::AllGather) => (rank, Area::Output, rank * cuts + chunk),
        (BufferMode::InPlace, Area::Output, Collective::ReduceScatter) => (rank, Area::Input, rank * cuts + chunk),
        (BufferMode::InPlace, Area::Output, Collective::AllReduce | Collective::AllToAll) => (rank, Area::Input, chunk),
        _ => (rank, area, chunk),
    };
    let mut memory = HashMap::new();
    for (rank, chunk) in (0..ranks).flat_map(|rank| (0..program.chunks_in(rank, Area::Input)).map(move |n| (rank, n))) {
        memory.insert(address(rank, Area::Input.at(chunk)), vec![(rank, chunk)]);
    }
    let mut channels = HashMap::<_, VecDeque<Vec<(usize, usize)>>>::new();
    // Each block's step, and its chunk in that.
    let mut cursors: Vec<_> = program.ranks.iter().map(|rank| vec![(0, 0); rank.blocks.len()]).collect();
    let mut last = None;
    loop {
        let open = program.each_step().filter(|(id, _)| cursors[id.rank][id.block].0 == id.step);
        let open = open.map(|(id, step)| (id, step.two_sided()));
        let (ready, waiting): (Vec<_>, Vec<_>) = open.partition(|&(id, step)| {
            let inbound = (program.block(id).receives_from, Some(id.rank), program.block(id).channel);
            step.awaits.is_none_or(|(block, step)| cursors[id.rank][block].0 > step)
                && (!step.kind.receives() || channels.get(&inbound).is_some_and(|queue| !queue.is_empty()))
        });
        if ready.is_empty() {
            assert!(waiting.is_empty() && channels.values().all(VecDeque::is_empty), "{}", program.to_xml());
            break;
        }
        // Blocks run in bursts, so that one can get far ahead.
        let burst = ready.iter().find(|(id, _)| Some((id.rank, id.block)) == last).filter(|_| dice.below(4) > 0);
        let &(id, step) = burst.unwrap_or_else(|| &ready[dice.below(ready.len())]);
        let block = program.block(id);
        let offset = cursors[id.rank][id.block].1;
        let at = |place: ChunkRef| address(id.rank, place.area.at(place.chunk + offset));
        let operands = step.source.into_iter().chain(step.destination.filter(|_| step.kind == StepKind::Reduce));
        let mut value: Vec<_> =
            operands.flat_map(|place| memory.get(&at(place)).cloned().unwrap_or(vec![(ranks, 0)])).collect();
        if step.kind.receives() {
            value.extend(
                channels.get_mut(&(block.receives_from, Some(id.rank), block.channel)).unwrap().pop_front().unwrap(),
            );
        }
        value.sort();
        memory.extend(step.destination.map(|place| (at(place), value.clone())));
        if step.kind.sends() {
            channels.entry((Some(id.rank), block.sends_to, block.channel)).or_default().push_back(value);
        }
        cursors[id.rank][id.block] = if offset + 1 < step.count { (id.step, offset + 1) } else { (id.step + 1, 0) };
        last = Some((id.rank, id.block));
    }
    for rank in 0..ranks {
        for (chunk, wanted) in expected(program.collective, cuts, ranks, rank).iter().enumerate() {
            assert_eq!(memory.get(&address(rank, Area::Output.at(chunk))), Some(wanted), "{}", program.to_xml());
        }
    }
}

fn mutate(program: &mut Program, dice: &mut Dice) {
    let ranks = program.ranks();
    let RankProgram { blocks, scratch_chunks, .. } = &mut program.ranks[dice.below(ranks)];
    let index = dice.below(blocks.len());
    let other = dice.below(blocks.len());
    let awaited = (other, dice.below(blocks[other].steps.len()));
    let block = &mut blocks[index];
    let [here, there] = [(); 2].map(|()| dice.below(block.steps.len()));
    let mut step = block.steps[here].two_sided();
    let place = Area::NAMES[dice.below(3)].1.at(dice.below(4));
    match dice.below(12) {
        0 => step.kind = StepKind::NAMES[dice.below(9)].1,
        1 => step.source = Some(place),
        2 => step.destination = Some(place),
        3 => step.count = 1 + dice.below(3),
        4 | 5 => step.awaits = None,
        6 => step.is_awaited ^= true,
        7 => return block.steps.swap(here, there),
        8 => return block.steps.insert(there, step.into()),
        9 => block.channel ^= 1,
        10 => *scratch_chunks += 2,
        _ => {
            step.awaits = Some(awaited);
            step.is_awaited |= awaited == (index, here);
            blocks[other].steps[awaited.1].is_awaited = true;
        }
    }
    blocks[index].steps[here] = step.into();
}

#[test]
fn no_mutant_is_proved_and_then_wrong() {
    let mut dice = Dice::new();
    let mut survivors = 0;
    let mut reasons = HashMap::new();
    let layout = Layout::new([0, 0, 1]);
    let built_in = candidates(Collective::AllReduce, &layout).into_iter();
    let mut seeds: Vec<_> = built_in.map(|each| Program::built_in(Collective::AllReduce, each, &layout)).collect();
    seeds.extend(SAMPLES.map(|xml| Program::parse(xml).unwrap()));
    for seed in seeds.iter().cycle().take(100 * seeds.len()) {
        // Survivors breed, and so drift away from the seed.
        let mut parent = seed.clone();
        for _ in 0..25 {
            let mut mutant = parent.clone();
            mutate(&mut mutant, &mut dice);
            // Reading it back drops the operands that a step's new kind has no use for.
            let Ok(mutant) = Program::parse(&mutant.to_xml()) else { continue };
            match mutant.verify() {
                Err(flaw) => *reasons.entry(flaw.text.split(':').next().unwrap().to_string()).or_insert(0) += 1,
                Ok(_) if mutant == parent => {}
                Ok(proof) => {
                    for &buffer_mode in mutant.buffer_modes.iter().cycle().take(6) {
                        assert_an_interleaving_is_right(&mutant, buffer_mode, &mut dice);
                    }
                    assert_lowering_is_right(&proof);
                    survivors += 1;
                    parent = mutant.clone();
                }
            }
        }
    }
    assert!(survivors > 1000, "{survivors}");
    for reason in ["wrong result", "race", "deadlock", "out of bounds"] {
        assert!(reasons[reason] > 100, "{reasons:?}");
    }
}
