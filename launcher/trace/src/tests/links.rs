use super::*;

fn summary(nodes: usize, ranks_per_node: usize, transfer: fn(usize, usize) -> u64) -> String {
    Job { transfer, ..Job::new(nodes, ranks_per_node) }.train(30, |_, _| 0).summary()
}

fn slow_if(condition: bool) -> u64 {
    MS + only(condition, 19 * MS)
}

#[test]
fn what_slow_links_share_is_named_and_nobody_is_late_for_it() {
    for (summary, finding) in [
        (summary(3, 1, |from, to| slow_if(from == 1 || to == 1)), "node2 sends and receives slowly\n  4 of 6 links"),
        (summary(3, 2, |from, to| slow_if(from / 2 == 1 && to / 2 != 1)), "node2 sends slowly"),
        (summary(4, 2, |from, to| slow_if(from / 2 != 3 && to / 2 == 3)), "node4 receives slowly"),
        (summary(3, 2, |from, to| slow_if(from == 3 && to / 2 != 1)), "rank 3 (node2) sends slowly"),
        (summary(3, 2, |from, to| slow_if(from / 2 == 0 && to / 2 == 2)), "the way from node1 to node3 is slow"),
        (summary(3, 3, |from, to| slow_if(from / 3 == 2 && to / 3 == 2)), "links within node3 are slow"),
        (summary(4, 1, |from, to| slow_if(from + to == 1)), "the link between rank 0 (node1) and rank 1 (node2) is"),
        (summary(4, 1, |from, to| slow_if(from + 2 == to)), "2 of 12 links are slow"),
        (summary(2, 1, |from, _| slow_if(from == 1)), "the link from rank 1 (node2) to rank 0 (node1) is slow"),
    ] {
        let speeds = "50 MB/s, where similar links reach 1 GB/s";
        assert_says(&summary, &[&format!("links: {finding}"), speeds, "arrivals: nothing stands out"]);
    }
}

#[test]
fn a_late_rank_and_a_slow_node_are_told_apart() {
    let job = Job { transfer: |from, _| slow_if(from == 0), ..Job::new(3, 1) };
    let summary = job.train(30, |_, rank| only(rank == 2, 30 * MS)).summary();
    assert_says(&summary, &["arrivals: rank 2 (node3) arrives late", "links: node1 sends slowly"]);
}

#[test]
fn what_a_late_rank_finds_in_its_buffers_is_no_measure_for_other_links() {
    let job = Job { transfer: |_, to| slow_if(to != 2), ..Job::new(3, 1) };
    let summary = job.train(30, |_, rank| only(rank == 2, 50 * MS)).summary();
    assert_says(&summary, &["arrivals: rank 2 (node3) arrives late", "links: nothing stands out"]);
}

#[test]
fn the_network_is_not_compared_with_memory() {
    assert_says(&summary(2, 4, |from, to| slow_if(from / 4 != to / 4)), &["links: nothing stands out"]);
}

#[test]
fn a_slow_link_that_costs_little_is_not_named() {
    assert_says(&summary(3, 1, |from, _| if from == 1 { MS / 10 } else { MS / 100 }), &["links: nothing stands out"]);
}

#[test]
fn small_transfers_measure_nothing() {
    let mut job = Job { transfer: |from, _| slow_if(from == 0), ..Job::new(3, 1) }.train(30, |_, _| 0);
    job.records.iter_mut().flatten().for_each(|record| record.bytes = 4096);
    assert_says(&job.summary(), &["links: cannot be told", "transfers of 128 KiB or more"]);
}

#[test]
fn members_are_translated_to_ranks() {
    let mut job = Job { transfer: |from, to| slow_if((from, to) == (3, 1)), ..Job::new(4, 1) };
    (0..30).for_each(|_| job.call(9, &[3, 0, 1], Operation::AllGather, |_, _| true));
    assert_says(&job.summary(), &["the link from rank 3 (node4) to rank 1 (node2) is slow"]);
}
