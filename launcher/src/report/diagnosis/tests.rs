use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rsrun_proto::job::*;

use super::{diagnose, ranks, stragglers};
use crate::report::verdict;

fn waiting_in(call: SeenCall) -> RankSnapshot {
    let wait = Some((call, Duration::from_secs(10)));
    RankSnapshot { stage: Stage::Joined, wait, collectives: Some(7), stack: Some(0), ..RankSnapshot::default() }
}

fn call(name: &str) -> SeenCall {
    SeenCall { name: name.into(), ..SeenCall::default() }
}

fn among(members: &[u32], group: &str) -> SeenCall {
    SeenCall { members: Some(members.iter().copied().collect()), group: Some(group.into()), ..call("all_reduce") }
}

fn absent(condition: Condition, stack: usize) -> RankSnapshot {
    RankSnapshot { stage: Stage::Joined, condition, collectives: Some(6), stack: Some(stack), ..Default::default() }
}

/// Eight ranks on each node. Stack `n` ends at line `n`.
fn snapshot(ranks: Vec<RankSnapshot>) -> Snapshot {
    let frame = |line| Frame { file: "/home/train.py".into(), line, function: "step".into() };
    let stacks: Vec<Vec<Frame>> = (0..8).map(|last| (100..130).chain([last]).map(frame).collect()).collect();
    let agent = |(node, ranks): (u32, &[RankSnapshot])| {
        let agent_info = AgentInfo {
            host: format!("gpu{node}"),
            first_rank: 8 * node,
            ranks: ranks.len() as u32,
            ..AgentInfo::default()
        };
        (agent_info, Some(NodeSnapshot { ranks: ranks.to_vec(), stacks: stacks.clone(), ..NodeSnapshot::default() }))
    };
    Snapshot { agents: (0..).zip(ranks.chunks(8)).map(agent).collect(), ..Snapshot::default() }
}

fn report(snapshot: &Snapshot) -> String {
    verdict::notice(&Notice::Wait {
        waited: Duration::from_secs(10),
        diagnosis: diagnose(snapshot).unwrap(),
        in_full: true,
    })
}

#[test]
fn the_report_for_16384_ranks_is_as_long_as_that_for_16() {
    let [small, large] = [16, 16384].map(|size| {
        let mut ranks = vec![waiting_in(call("all_reduce")); size];
        ranks[13] = absent(Condition::Uninterruptible, 1);
        report(&snapshot(ranks))
    });
    assert!(large.starts_with(
        "rsrun: after 10 s, 16383 of 16384 ranks wait in all_reduce (collective 7) for rank 13 (gpu1), which is in \
         uninterruptible I/O at train.py:1 in step\n  rank 13 (gpu1) is in"
    ));
    assert_eq!(small.lines().count(), large.lines().count());
    assert!(large.len() < small.len() + 20);
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end() {
    let mut ranks =
        vec![waiting_in(among(&[0, 1], "1")), waiting_in(among(&[1, 2], "2")), absent(Condition::Stopped, 1)];
    ranks[0].wait.as_mut().unwrap().1 *= 2;
    let line = diagnose(&snapshot(ranks)).unwrap().line;
    assert_eq!(
        line,
        "1 of 3 ranks waits in all_reduce of group 1, through others, for rank 2 (gpu0), which is stopped at \
         train.py:1 in step"
    );
}

#[test]
fn ranks_that_wait_for_each_other_are_named_with_their_calls() {
    let ranks = [call("barrier"), call("barrier"), among(&[1, 2], "1")].map(waiting_in);
    let diagnosis = diagnose(&snapshot(ranks.into())).unwrap();
    assert!(diagnosis.is_suspicious && diagnosis.line.contains("all_reduce of group 1"), "{diagnosis:?}");
    assert!(diagnosis.line.contains("barrier"), "{diagnosis:?}");
}

#[test]
fn a_rank_that_cannot_run_comes_before_ranks_that_work() {
    let mut ranks = vec![absent(Condition::Busy, 1), absent(Condition::Stopped, 2), absent(Condition::Stopped, 2)];
    ranks.push(waiting_in(call("barrier")));
    let diagnosis = diagnose(&snapshot(ranks)).unwrap();
    assert!(diagnosis.line.ends_with("for ranks 1-2 (gpu0), which are stopped at train.py:2 in step, and for 1 more"));
}

#[test]
fn a_silent_node_is_named() {
    let mut snapshot = snapshot(vec![waiting_in(call("barrier")); 16]);
    snapshot.agents[1].1 = None;
    assert!(report(&snapshot).contains("for ranks 8-15 (gpu1), which are on a node whose rsrun does not answer"));
}

fn any_rank() -> impl Strategy<Value = RankSnapshot> {
    let conditions = [Condition::Asleep, Condition::Busy, Condition::Stopped, Condition::Exited(Exit::Code(0))];
    let members = prop::collection::vec(0..300u32, 0..4);
    prop_oneof![
        (prop::sample::select(conditions.to_vec()), 0..9usize).prop_map(|(condition, stack)| absent(condition, stack)),
        prop::sample::select(vec!["barrier", "broadcast", SeenCall::INIT]).prop_map(|name| waiting_in(call(name))),
        members.prop_map(|members| waiting_in(among(&members, "1"))),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_wait_gets_a_report_that_fits_a_screen(mut ranks in prop::collection::vec(any_rank(), 0..200)) {
        ranks.push(waiting_in(call("barrier")));
        let report = report(&snapshot(ranks));
        prop_assert!(report.lines().count() <= 25 && report.lines().all(|line| line.len() < 400), "{report}");
    }
}

#[test]
fn ranks_that_all_wait_at_another_store_are_not_called_slow() {
    let init = SeenCall { store: Some("elsewhere:1".into()), ..call(SeenCall::INIT) };
    let line = diagnose(&snapshot(vec![waiting_in(init); 2])).unwrap().line;
    assert_eq!(line, "2 of 2 ranks wait in init_process_group, at a store of their own at elsewhere:1");
}

/// Each rank has waited for so many of each half's 4,000 ms.
fn stragglers_among(waited: &[[u32; 2]], waits: u32, glimpses: Option<u32>) -> Vec<u32> {
    let rank = |halves: &[u32; 2]| {
        let halves = halves.map(|waited| WaitSummary { milliseconds: 4000, waited, waits });
        RankSnapshot { paces: vec![Pace { halves, glimpses }], ..RankSnapshot::default() }
    };
    stragglers::find(&ranks::all(&snapshot(waited.iter().map(rank).collect()))).map_or(Vec::new(), |found| found.ranks)
}

#[test]
fn a_straggler_keeps_the_others_waiting_much_often_and_throughout() {
    let one_late = [[2000, 2100], [100, 50], [1900, 2000]];
    assert_eq!(stragglers_among(&one_late, 20, None), [1]);
    assert_eq!(stragglers_among(&[[0, 0], [2000, 2000], [0, 0], [2000, 2000]], 20, None), [0, 2]);
    let nobody: [u32; 0] = [];
    assert_eq!(stragglers_among(&[[3000, 3100], [2700, 2900], [3200, 2800]], 20, None), nobody, "a slow network");
    assert_eq!(stragglers_among(&[[0, 0], [4000, 100], [4000, 100]], 20, None), nobody, "a slow start");
    assert_eq!(stragglers_among(&one_late, 1, None), nobody, "one checkpoint");
    assert_eq!(stragglers_among(&one_late, 4, Some(8)), nobody, "too few glimpses");
    assert_eq!(stragglers_among(&one_late, 30, Some(60)), [1]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn sends_that_all_wait_are_shown_as_a_cycle_that_exists(peers in (2..40u32).prop_flat_map(|size| prop::collection::vec(0..size, size as usize))) {
        let send = |&peer: &u32| SeenCall { members: Some([peer].into_iter().collect()), is_pairwise: true, ..call("send") };
        let line = diagnose(&snapshot(peers.iter().map(send).map(waiting_in).collect())).unwrap().line;
        let steps = line.split_once("in the cycle ").expect(&line).1.split(" -> ");
        let shown: Vec<u32> = steps.map_while(|step| step.parse().ok()).collect();
        prop_assert!(shown.len() > 1 && shown.windows(2).all(|pair| peers[pair[0] as usize] == pair[1]), "{line}");
    }
}

#[test]
fn a_stall_needs_every_node_that_still_has_ranks() {
    let mut ranks = vec![absent(Condition::Asleep, 1); 16];
    ranks.extend(vec![absent(Condition::Exited(Exit::Code(0)), 1); 8]);
    let mut snapshot = snapshot(ranks);
    snapshot.agents[0].1.as_mut().unwrap().is_stalled = true;
    assert_eq!(diagnose(&snapshot), None);
    snapshot.agents[1].1.as_mut().unwrap().is_stalled = true;
    let line = diagnose(&snapshot).unwrap().line;
    assert_eq!(line, "no rank makes progress: ranks 0-15 (gpu[0-1]) are asleep at train.py:1 in step");
}
