#[path = "../../../../plan/src/formats/mscclpp/tests/samples.rs"]
mod plans;

use proptest::test_runner::{RngAlgorithm, TestRng};
use rsrun_plan::Layout;
use rsrun_plan::algorithms::candidates;
use rsrun_plan::ir::Program;

use super::*;

const RANKS: usize = 3;
const SMALL: &str = include_str!("../../../../../examples/algorithms/allreduce-small.xml");
const RING: &str = include_str!("../../../../../examples/algorithms/allreduce-ring.xml");
const RELAYED: &str = include_str!("../../../../../examples/algorithms/alltoall-relayed.xml");
const SAMPLES: [&str; 5] = [
    SMALL,
    RING,
    RELAYED,
    include_str!("../../../../../examples/algorithms/reducescatter-pairs.xml"),
    include_str!("../../../../../examples/algorithms/allgather-two-rings.xml"),
];

fn with_programs<T: Send>(places: &Places, programs: &[Program], work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    on_ranks_with_files(places, |rank| programs.iter().map(|each| Imported::new(each, rank).unwrap()).collect(), work)
}

fn samples() -> Vec<Program> {
    SAMPLES.map(|xml| Program::parse(xml).unwrap()).into()
}

/// Each rank has a placing of its own. Returns the algorithm's name.
fn run(case: &Case, group: &mut Group) -> String {
    Case { placing: (case.placing + group.rank()) % 3, ..*case }.run(group).unwrap();
    group.last_algorithm().unwrap()
}

/// With a count that every sample's chunks divide.
fn fitting(case: Case) -> Case {
    Case { bytes: (case.bytes + 1).next_multiple_of(48), ..case }
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn the_first_file_that_fits_runs_and_is_right(nodes in prop::collection::vec(0..2u64, RANKS), lends in any::<bool>(), cases in prop::collection::vec(cases(), 20)) {
        with_programs(&(nodes, lends), &samples(), |mut group| {
            for case in cases.iter().flat_map(|&case| [case, fitting(case)]) {
                let Call { collective, count, data_type, .. } = case.call(0, RANKS);
                let file = match collective {
                    _ if count == 0 => None,
                    Collective::AllReduce if count * data_type.size() <= 1024 => Some("small"),
                    Collective::AllReduce if count % 3 == 0 => Some("ring"),
                    Collective::ReduceScatter if count % 2 == 0 => Some("pairs"),
                    Collective::AllGather if count % 2 == 0 => Some("two-rings"),
                    Collective::AllToAll => Some("relayed"),
                    _ => None,
                };
                let built_in = rsrun_plan::choose(collective, count * data_type.size(), &group.executor.connections().layout);
                assert_eq!(run(&case, &mut group), file.map_or(built_in.to_string(), String::from));
            }
        });
    }

    #[test]
    fn an_exported_algorithm_runs_and_is_right(places in places(1), case in cases()) {
        let ranks = places.0.len();
let layout = Layout::new((0..ranks).map(|rank| rank % 3));
let case = Case { bytes: (case.bytes / 8 + 1).next_multiple_of(8 * ranks), ..case };
        let collective = case.call(0, ranks).collective;
        for algorithm in candidates(collective, &layout) {
            let mut program = Program::built_in(collective, algorithm, &layout);
            program.name = "exported".into();
            with_programs(&places, &[program], |mut group| assert_eq!(run(&case, &mut group), "exported"));
        }
    }
}

fn usual_case(collective: Collective) -> Case {
    let usual =
        Case { kind: 0, root: 0, bytes: 960, data_type: DataType::F16, operator: 0, placing: 0, misalignment: 0 };
    (0..8).map(|kind| Case { kind, ..usual }).find(|case| case.call(0, RANKS).collective == collective).unwrap()
}

#[test]
fn plans_with_every_operation_run_with_every_operator() {
    for (sample, nodes) in plans::all().iter().zip([[0, 0, 0], [0, 0, 1]].iter().cycle()) {
        let program = Program::parse(&sample.json().to_string()).unwrap();
        let usual = usual_case(program.collective);
        with_programs(&(nodes.into(), true), &[program], |mut group| {
            for (operator, bytes) in [12, 960, 60_000, 12, 960, 300_000].into_iter().enumerate() {
                assert_eq!(run(&Case { bytes, operator, placing: operator, ..usual }, &mut group), sample.name);
            }
        });
    }
}

#[test]
fn a_sum_is_taken_in_the_order_of_the_file() {
    // Only the chunk that starts on rank 0 adds the two large values first.
    let results = with_programs(&(vec![0; RANKS], true), &[Program::parse(RING).unwrap()], |mut group| {
        let mut data = [[1e30f32, -1e30, 1.0][group.rank()]; 3];
        group.all_reduce(&mut data, Operator::Sum).map(|()| data).unwrap()
    });
    assert_eq!(results, [[1.0, 0.0, 0.0]; RANKS]);
}

#[test]
fn an_all_to_all_with_counts_uses_a_file_only_if_all_are_equal() {
    with_programs(&(vec![0, 0, 1], true), &samples(), |mut group| {
        for (odd_bytes, algorithm) in [(6, "relayed"), (9, "one-shot")] {
            let block = |from, to| pattern(from, to, if (from, to) == (1, 2) { odd_bytes } else { 6 });
            let (sent, wanted): (Vec<_>, Vec<_>) =
                (0..RANKS).map(|peer| (block(group.rank(), peer), block(peer, group.rank()))).unzip();
            let counts = [&sent, &wanted].map(|blocks| blocks.iter().map(Vec::len).collect::<Vec<_>>());
            let mut output = vec![0; wanted.concat().len()];
            group.all_to_all_uneven((&sent.concat(), &counts[0]), (&mut output, &counts[1])).unwrap();
            assert_eq!((output, group.last_algorithm().unwrap()), (wanted.concat(), algorithm.into()));
        }
    });
}

#[test]
fn ranks_that_disagree_see_it_although_only_some_use_a_file() {
    let errors = with_programs(&(vec![0; RANKS], true), &samples(), |mut group| {
        let mut data = vec![0u8; if group.rank() == 1 { 3001 } else { 3000 }];
        group.all_reduce(&mut data, Operator::Sum).and_then(|()| group.barrier()).unwrap_err().message
    });
    assert!(errors.iter().all(|error| error.contains("of 3001") && error.contains("of 3000")), "{errors:?}");
}

#[test]
fn mutants_that_are_proved_run_correctly() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let mut survivors = 0;
    let mut below = |limit: usize| rng.next_u32() as usize % limit;
    for xml in SAMPLES.iter().cycle().take(30) {
        // Every second part is the value of an attribute, and gets that of another of its name.
        let mut parts = xml.split('"').collect::<Vec<_>>();
        let original = Program::parse(xml).unwrap();
        let mut program = original.clone();
        for _ in 0..400 {
            let mut mutant = parts.clone();
            let target = below(parts.len() / 2) * 2;
            let donors: Vec<&[&str]> = parts.chunks_exact(2).filter(|pair| pair[0] == parts[target]).collect();
            mutant[target + 1] = donors[below(donors.len())][1];
            if let Some(proved) = Program::parse(&mutant.join("\"")).ok().filter(|each| each.verify().is_ok()) {
                parts = mutant;
                program = proved;
            }
        }
        survivors += usize::from(program != original);
        let usual = usual_case(program.collective);
        with_programs(&(vec![0; RANKS], true), &[program], |mut group| {
            for operator in 0..6 {
                assert_eq!(run(&Case { operator, placing: operator, ..usual }, &mut group), original.name);
            }
        });
    }
    assert!(survivors >= 20, "{survivors}");
}
