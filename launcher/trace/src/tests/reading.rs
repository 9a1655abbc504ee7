use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use super::*;
use crate::files::RECORD_BYTES;

fn with_late_rank() -> Job {
    Job::new(3, 1).train(50, |_, rank| only(rank == 1, 20 * MS))
}

fn complaint(directory: &Path) -> String {
    format!("{:#}", Trace::read(directory).err().expect("it was read"))
}

#[test]
fn the_newest_attempt_with_records_is_read_unless_one_is_named() {
    let trace = TempDir::new().unwrap();
    assert_says(&complaint(trace.path()), &["is not a trace"]);
    Job::new(5, 1).write(&attempt_directory(trace.path(), 100, 1), u64::MAX);
    assert_says(&complaint(trace.path()), &["holds no records", "--comm vendor"]);
    for (ranks, run, attempt) in [(2, 9, 11), (3, 10, 9), (4, 10, 10)] {
        Job::new(ranks, 1).train(1, |_, _| 0).write(&attempt_directory(trace.path(), run, attempt), u64::MAX);
    }
    assert_says(&summary(trace.path()), &["4 ranks on", "this is run-10-attempt-10, the newest of 4"]);
    let named = summary(&attempt_directory(trace.path(), 9, 11));
    assert!(named.starts_with("2 ranks on") && !named.contains("note:"), "{named}");
}

#[test]
fn a_full_file_keeps_enough_to_judge() {
    let directory = TempDir::new().unwrap();
    with_late_rank().write(directory.path(), 91 * RECORD_BYTES as u64);
    let summary = summary(directory.path());
    assert_says(&summary, &["rank 1 (node2) arrives late", "327 records overwritten", "--trace-size"]);
    assert!(!summary.contains("finished"), "{summary}");
}

#[test]
fn only_the_newest_records_of_a_huge_trace_are_held() {
    let job = with_late_rank();
    let trace = Trace::read_at_most(job.files().path(), 3 * 60).unwrap();
    assert_eq!((trace.record_count(), trace.time.end), (180, job.now.into_iter().max().unwrap()));
    let words = Analysis::of(&trace).words(NAMING).to_string();
    assert_says(&words, &["15 collectives", "rank 1 (node2) arrives late", "420 records left unread"]);
}

#[test]
fn a_killed_job_shows_who_was_where() {
    let mut job = with_late_rank();
    job.records[1].retain(|record| record.call < 50);
    job.records.iter_mut().for_each(|its| its.retain(|record| record.call < 50 || record.kind == Kind::Began));
    // An end that was dropped is no sign of a hang.
    job.records[0].retain(|record| (record.call, record.kind) != (20, Kind::Ended));
    let files = job.files();
    let path = files.path().join("rank-2.records");
    fs::write(&path, [fs::read(&path).unwrap(), vec![9; 30]].concat()).unwrap();
    let summary = summary(files.path());
    let note = "ranks 0,2 (node1,node3) have not finished all_reduce (call 50), and rank 1 (node2) has not begun it";
    assert_says(&summary, &[note, "rank 1 (node2) arrives late"]);
    assert_eq!(summary.matches("note:").count(), 1, "{summary}");
}

#[test]
fn a_receive_that_later_messages_overtook_is_unfinished() {
    let mut job = Job::new(2, 1);
    (0..3).for_each(|_| job.call(WORLD, &[0, 1], Operation::Messages, |_, _| true));
    job.records[1].retain(|record| record.call != 2 || record.kind == Kind::Began);
    assert_says(&job.summary(), &["rank 1 (node2) has not finished send_recv\n"]);
}

#[test]
fn ranks_without_files_or_records_are_mentioned() {
    let mut job = Job::new(5, 1).train(50, |_, rank| only(rank == 3, 20 * MS));
    job.records[2].clear();
    let files = job.files();
    fs::remove_file(files.path().join("rank-0.json")).unwrap();
    let notes = ["no files for rank 0", "rank 2 (node3) has no records", "rank 3 (node4) arrives late"];
    assert_says(&summary(files.path()), &notes);
}

#[test]
fn damage_is_an_error_that_names_the_file() {
    let heading =
        |rank, world_size| serde_json::to_vec(&Heading { version: 1, rank, world_size, ..Heading::default() }).unwrap();
    for (name, contents, cause) in [
        ("rank-1.json", b"{\"version\": 2, \"other\": []}".to_vec(), "has version 2, and this rsrun reads version 1"),
        ("rank-1.json", b"{\"version\": 1".to_vec(), "damaged"),
        ("rank-1.json", b"[]".to_vec(), "no version"),
        ("rank-1.json", heading(2, 3), "speaks of rank 2 of 3"),
        ("rank-1.json", heading(1, 4), "but that of rank 0 has 3"),
        ("rank-1.json", heading(1, u32::MAX), "the limit is"),
        ("rank-1.records", vec![0; 500], "damaged at byte 0"),
        ("rank-1.records", vec![255; 500], "damaged at byte 0"),
    ] {
        let files = with_late_rank().files();
        fs::write(files.path().join(name), contents).unwrap();
        assert_says(&complaint(files.path()), &[name, cause]);
    }
}

#[test]
fn a_report_is_private_and_replaces_a_link_that_is_in_its_place() {
    let files = with_late_rank().files();
    let [report, other] = ["report", "other"].map(|name| files.path().join(name));
    fs::write(&other, "kept").and_then(|()| symlink(&other, &report)).unwrap();
    Analysis::of(&Trace::read(files.path()).unwrap()).write_chrome_trace(&report).unwrap();
    assert!(fs::read(other).unwrap() == b"kept");
    assert_eq!(fs::metadata(report).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn absurd_numbers_break_nothing() {
    const NUMBERS: [u64; 6] = [1, 2, 1 << 31, START, (1 << 62) - 1, u64::MAX];
    for seed in 0..150 {
        let mut job =
            Job::new(1 + random(seed, 3) as usize, 1 + seed % 2).train(seed % 25 + 1, |_, rank| rank as u64 * MS);
        job.clock_error = [0, u64::MAX][usize::from(seed % 7 == 0)];
        for (index, record) in job.records.iter_mut().flatten().enumerate() {
            let number = |count| NUMBERS[random((seed, index, "number"), count) as usize];
            match random((seed, index), 10 + seed as u64) {
                0 => record.begin = number(5),
                1 => record.end = number(5),
                2 => record.busy = number(6).wrapping_add(1),
                3 => record.bytes = number(6).wrapping_add(1),
                4 => record.peer = (number(6) as u32).wrapping_sub(1),
                5 => record.call = number(6) as u32,
                6 => record.kind = Kind::ALL[index % Kind::ALL.len()],
                7 if seed % 3 == 0 => record.member = number(6) as u32,
                8 if seed % 3 == 0 => record.communicator = number(6) - 1,
                _ => {}
            }
        }
        assert!(job.summary().lines().count() <= 20);
    }
}
