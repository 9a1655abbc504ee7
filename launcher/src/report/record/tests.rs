use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rsrun_proto::job::{Account, Cause, Event, OutputPiece};

use super::tails::Tails;
use super::*;

#[test]
fn the_parts_of_the_time_add_up_over_restarts_and_a_requeue() {
    let mut record = JobRecord { started: 100.0, ..JobRecord::default() };
    let attempt =
        |record: &mut JobRecord, attempt, times: [f64; 2], [start_up, hangs, stragglers, stopping]: [u64; 4]| {
            let [start_up, hangs, stragglers, stopping] =
                [start_up, hangs, stragglers, stopping].map(Duration::from_secs);
            let account = Some(Account { start_up, hangs, stragglers, stopping });
            let cause = Some(Cause::NodeLost { host: "a".into() });
            record.apply(&Event::Started { attempt, nodes: vec![("a".into(), 2)] }, times[0], &Secrets::default());
            record.apply(
                &Event::AttemptEnded { cause, hosts_at_fault: vec![], is_fault_of_node: true, account },
                times[1],
                &Secrets::default(),
            );
        };
    attempt(&mut record, 0, [102.0, 200.0], [8, 20, 5, 3]);
    attempt(&mut record, 1, [201.0, 300.0], [4, 0, 5, 10]);
    record.continue_as(&JobRecord { started: 1000.0, requeues: 1, ..JobRecord::default() });
    attempt(&mut record, 0, [1002.0, 1100.0], [6, 0, 0, 7]);
    let parts = account::of(&record).map(|part| part.seconds);
    assert_eq!(parts, [10.0, 62.0 + 80.0 + 85.0, 10.0, 20.0, 3.0 + 1.0 + 4.0 + 10.0 + 2.0 + 6.0, 700.0, 7.0]);
    assert_eq!(record.restarts(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_file_of_entries_gives_the_ends_of_what_was_written(
        pieces in prop::collection::vec((0u32..3, 0u64..2, "[a\u{e9}1 \n]{0,12}"), 0..30),
        cut in 0usize..20,
    ) {
let mut tails = Tails::default();
let mut written = [const { String::new() }; 3];
        let mut file = tails.contents();
        for (rank, skipped, text) in pieces {
            written[rank as usize] += &format!("{}{text}", "-".repeat(skipped as usize));
            file += &tails.add(0, &OutputPiece { rank, skipped, text }, 16);
        }
        prop_assert!(tails.contents().len() <= tails.bytes());
        prop_assert_eq!(&Tails::parse(tails.contents().as_bytes()).unwrap(), &tails);
        for (&(_, rank), tail) in &Tails::parse(file.as_bytes()).unwrap().all {
            prop_assert_eq!(&written[rank as usize][tail.offset as usize..], &tail.text);
            prop_assert!(tail.text.ends_with(&tails.all[&(0, rank)].text));
        }
        let half_written = &file.as_bytes()[..file.len().saturating_sub(cut).max(15)];
        for (&(_, rank), tail) in &Tails::parse(half_written).unwrap().all {
            prop_assert!(written[rank as usize][tail.offset as usize..].starts_with(&tail.text));
        }
    }
}
