//! `trace.json`, in the Trace Event Format that Perfetto opens: a process for each rank, and tracks for each phase.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::io::{self, Write};

use rsrun_sys::record::{Kind, Record, Venue};
use serde_json::json;

use crate::calls::is_matchable;
use crate::files::VERSION;
use crate::{Analysis, Trace};

/// About 300 MB, which a browser still opens.
pub const MOST_RECORDS: usize = 2_000_000;
const PHASES: [(Kind, &str, &str); 4] = [
    (Kind::Send, "send", "send to"),
    (Kind::Receive, "receive", "receive from"),
    (Kind::Reduce, "reduce", "reduce from"),
    (Kind::Wait, "wait", "wait for"),
];

/// Records that begin before this are left out.
pub fn first_time(trace: &Trace) -> u64 {
    let Some(surplus) = trace.record_count().checked_sub(MOST_RECORDS) else { return trace.time.start };
    let mut times: Vec<u64> = trace.ranks.iter().flat_map(|rank| &rank.records).map(|record| record.begin).collect();
    *times.select_nth_unstable(surplus).1
}

pub fn write(Analysis { trace, calls, lateness, .. }: &Analysis, out: &mut dyn Write) -> io::Result<()> {
    let about =
        json!({"version": VERSION, "job": trace.ranks[0].heading.job, "start_ns": trace.time.start.to_string()});
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let mut file = ChromeEvents { out, start: trace.time.start, process: 0, tracks: 0 };
    let first_time = first_time(trace);
    let mut all_calls = calls.all.iter().zip(&lateness.delays).peekable();
    for (index, rank) in trace.ranks.iter().enumerate() {
        file.begin_process(rank.heading.rank, &rank.heading.host)?;
        let mut own: Vec<_> = std::iter::from_fn(|| all_calls.next_if(|(call, _)| call.rank == index)).collect();
        own.retain(|(call, _)| call.record.begin >= first_time);
        own.sort_by_key(|(call, _)| call.record.begin);
        let mut tracks = Tracks::named("calls");
        for (call, &delay) in own {
            let (record @ &Record { communicator, bytes, peer: ranks, .. }, name) =
                (call.record, call.record.operation.name());
            let (end, remark) = if call.is_unfinished { (trace.time.end, " (unfinished)") } else { (record.end, "") };
            file.begin_event(&mut tracks, format_args!("{name}{remark}"), record, end)?;
            write!(file.out, r#""bytes":{bytes},"ranks":{ranks},"communicator":"{communicator:x}""#)?;
            if delay > 0 {
                write!(file.out, r#","late_us":{}"#, Microseconds(delay))?;
            }
            file.end_event(record)?;
        }
        for (kind, track, verb) in PHASES {
            let mut tracks = Tracks::named(track);
            for record in rank.records.iter().filter(|record| record.kind == kind && record.begin >= first_time) {
                let (noun, peer) =
                    calls.peer_of(record).map_or(("member", record.peer), |peer| ("rank", trace.number(peer)));
                file.begin_event(&mut tracks, format_args!("{verb} {noun} {peer}"), record, record.end)?;
                write!(file.out, r#""bytes":{},"busy_us":{}"#, record.bytes, Microseconds(record.busy))?;
                file.end_event(record)?;
            }
        }
    }
    writeln!(file.out, "\n]}}")
}

struct ChromeEvents<'a> {
    out: &'a mut dyn Write,
    start: u64,
    /// The rank plus one, because viewers take process 0 for the kernel.
    process: u32,
    tracks: usize,
}

/// Events on one track must nest, so those that overlap are spread over several.
struct Tracks {
    name: &'static str,
    free: BinaryHeap<Reverse<usize>>,
    taken_until: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Tracks {
    fn named(name: &'static str) -> Tracks {
        Tracks { name, free: BinaryHeap::new(), taken_until: BinaryHeap::new() }
    }

    fn free_at(&mut self, time: u64) -> Option<usize> {
        while let Some(&Reverse((end, track))) = self.taken_until.peek()
            && end <= time
        {
            self.taken_until.pop();
            self.free.push(Reverse(track));
        }
        self.free.pop().map(|Reverse(track)| track)
    }
}

impl ChromeEvents<'_> {
    fn begin_process(&mut self, rank: u32, host: &str) -> io::Result<()> {
        let comma = if self.process == 0 { "" } else { "," };
        let name = format!("rank {rank} ({host})");
        self.process = rank + 1;
        let event = json!({"ph": "M", "name": "process_name", "pid": self.process, "args": {"name": name}});
        write!(self.out, "{comma}\n{event}")
    }

    fn new_track(&mut self, name: &str) -> io::Result<usize> {
        // Above every process's number: a thread that shares one is taken for that process's main thread.
        let track = (1 << 21) + self.tracks;
        self.tracks += 1;
        let event =
            json!({"ph": "M", "name": "thread_name", "pid": self.process, "tid": track, "args": {"name": name}});
        write!(self.out, ",\n{event}").map(|()| track)
    }

    /// Leaves its arguments open.
    fn begin_event(&mut self, tracks: &mut Tracks, name: fmt::Arguments, record: &Record, end: u64) -> io::Result<()> {
        let track = tracks.free_at(record.begin).map_or_else(|| self.new_track(tracks.name), Ok)?;
        tracks.taken_until.push(Reverse((end, track)));
        let venue = match record.venue {
            Venue::Host => "host",
            Venue::Gpu => "gpu",
            Venue::Relay => "relay",
            Venue::Forwarded => "nccl",
            Venue::Gloo => "gloo",
        };
        let process = self.process;
        let time = Microseconds(record.begin - self.start);
        write!(
            self.out,
            ",\n{{\"name\":\"{name}\",\"cat\":\"{venue}\",\"pid\":{process},\"tid\":{track},\"ts\":{time},"
        )?;
        match end - record.begin {
            0 => write!(self.out, r#""ph":"i","args":{{"#),
            length => write!(self.out, r#""ph":"X","dur":{},"args":{{"#, Microseconds(length)),
        }
    }

    fn end_event(&mut self, record: &Record) -> io::Result<()> {
        if is_matchable(record) && record.venue != Venue::Relay {
            write!(self.out, r#","call":{}"#, record.call)?;
        }
        self.out.write_all(b"}}")
    }
}

struct Microseconds(u64);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
