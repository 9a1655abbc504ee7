use super::*;

const HEALTHY: &str = "arrivals: nothing stands out";

#[test]
fn a_late_rank_is_named_with_its_cost_whatever_did_the_work() {
    for (venue, links) in [
        (Venue::Host, "links: nothing stands out"),
        (Venue::Gpu, "not its speed"),
        (Venue::Forwarded, "NVIDIA's library shows only whole calls"),
        (Venue::Gloo, "--comm bundled shows links"),
    ] {
        let job = Job { venue, ..Job::new(3, 2) }.train(105, |step, rank| only(rank == 4 && step % 2 == 0, 20 * MS));
        let cost = "It was late for 50 of 100 calls, by 20 ms on average.\n  The others waited 1 s, which is 48% of";
        assert_says(&job.summary(), &["arrivals: rank 4 (node3) arrives late", cost, links]);
    }
}

#[test]
fn ranks_that_are_late_together_cost_once() {
    let job = Job::new(2, 2).train(55, |_, rank| only(rank >= 2, 20 * MS));
    assert_says(&job.summary(), &["ranks 2,3 (node2) arrive late", "waited 1 s"]);
}

#[test]
fn noise_start_up_checkpoints_and_trifles_name_no_one() {
    let delays: [fn(usize, usize) -> u64; 4] = [
        |step, rank| random((step, rank), 3000 * MS),
        |step, rank| only(rank == 1 && step < 5, 900 * MS),
        |step, rank| only(rank == 0, if step % 40 == 39 { 900 * MS } else { only(step % 10 == 0, MS) }),
        |step, rank| 900 * MS + only(rank == 1 && step % 2 == 0, 40 * MS),
    ];
    for delay in delays {
        assert_says(&Job::new(3, 2).train(100, delay).summary(), &[HEALTHY]);
    }
}

#[test]
fn a_small_delay_takes_a_longer_run_to_be_named() {
    let summary = |steps| Job::new(3, 1).train(steps, |_, rank| only(rank == 1, 3 * MS)).summary();
    assert_says(&summary(100), &[HEALTHY]);
    assert_says(&summary(400), &["rank 1 (node2) arrives late"]);
}

#[test]
fn a_delay_within_the_clocks_error_names_no_one() {
    let summary =
        |clock_error| Job { clock_error, ..Job::new(3, 1) }.train(50, |_, rank| only(rank == 1, 9 * MS)).summary();
    assert_says(&summary(MS), &["rank 1 (node2) arrives late"]);
    assert_says(&summary(5 * MS), &[HEALTHY]);
}

#[test]
fn a_rank_that_waited_in_another_communicator_is_not_blamed() {
    let mut job = Job::new(3, 2);
    for _ in 0..50 {
        job.compute(|rank| 10 * MS + only(rank == 5, 20 * MS));
        for node in 0..3 {
            job.call(1 + node as u64, &[2 * node + 1, 2 * node], Operation::AllReduce, |_, _| true);
        }
        job.call(4, &[0, 2, 4], Operation::AllReduce, |_, _| true);
        job.call(5, &[1, 3, 5], Operation::AllReduce, |_, _| true);
    }
    assert_says(&job.summary(), &["arrivals: rank 5 (node3) arrives late"]);
}

#[test]
fn a_delay_counts_once_wherever_it_is_waited_for() {
    for venue in [Venue::Host, Venue::Gloo] {
        for late in [0, 2] {
            let mut job = Job { venue, ..Job::new(3, 1) };
            for step in 0..60 {
                job.compute(|rank| 10 * MS + only(rank == late && step >= 10, 20 * MS));
                job.call(WORLD, &job.everyone(), Operation::Broadcast, |_, peer| peer == 0);
                job.all_reduce();
            }
            assert_says(&job.summary(), &[&format!("arrivals: rank {late} ("), "waited 1 s"]);
        }
    }
}

#[test]
fn a_rank_that_nobody_waits_for_is_not_late() {
    let mut job = Job::new(3, 1);
    for _ in 0..50 {
        job.compute(|rank| 10 * MS + only(rank == 2, 20 * MS));
        job.transfer = |_, _| MS / 10;
        job.call(WORLD, &job.everyone(), Operation::Broadcast, |_, peer| peer == 0);
    }
    assert_says(&job.summary(), &[HEALTHY]);
}

#[test]
fn a_rank_with_several_members_answers_for_the_latest() {
    let mut job = Job::new(4, 1).train(55, |_, member| only(member == 3, 20 * MS));
    job.records = job.records.chunks(2).map(<[_]>::concat).collect();
    assert_says(&job.summary(), &["arrivals: rank 1 (node2) arrives late", "50 of 50 calls", "waited 1 s"]);
}

#[test]
fn messages_and_unknown_communicators_are_not_matched() {
    for (communicator, operation) in [(0, Operation::AllReduce), (WORLD, Operation::Messages)] {
        let mut job = Job::new(3, 1);
        for _ in 0..50 {
            job.compute(|rank| only(rank == 2, 20 * MS));
            job.call(communicator, &job.everyone(), operation, |_, _| true);
        }
        let links = if communicator == 0 { "links: cannot be told" } else { "links: nothing stands out" };
        assert_says(&job.summary(), &["0 collectives", "arrivals: cannot be told", links]);
    }
}
