//! A job's status as a table, a grid and JSON.

use std::time::Duration;

use rsrun_proto::job::{Condition, Snapshot, Stage, Status};
use serde_json::{Value, json};

use super::StatusOptions;
use crate::report::diagnosis::ranks::{self, SeenRank, fold, frame_text, named, numbers_and_hosts};
use crate::report::diagnosis::{diagnose, stacks, stragglers, waits};
use crate::report::{self, counted, size, verdict};

const JSON_VERSION: u32 = 1;
/// A healthy job is full of shorter waits.
const NOTABLE_WAIT: Duration = Duration::from_secs(2);
/// A larger job's ranks are folded by what they do, and the rarest are shown.
const MAX_ROWS: usize = 16;
const GPU_COLUMN: usize = 5;
const MAX_LIBRARIES: usize = 3;
const GRID_COLUMNS: usize = 64;
const MAX_GRID_ROWS: usize = 16;

/// With their letters in the grid. Where ranks share a cell, the earliest of these shows.
const STATES: [(&str, char); 8] = [
    ("silent", '?'),
    ("stopped", 'S'),
    ("uninterruptible", 'D'),
    ("exited", 'x'),
    ("exiting", 'e'),
    ("asleep", 'z'),
    ("busy", '#'),
    ("waiting", '.'),
];

/// An index into [`STATES`].
fn state(rank: &SeenRank) -> usize {
    match rank.seen.map(|seen| &seen.condition) {
        None => 0,
        Some(Condition::Stopped) => 1,
        Some(Condition::Uninterruptible) => 2,
        Some(Condition::Exited(_)) => 3,
        Some(Condition::Exiting) => 4,
        _ if rank.wait.is_some() => 7,
        Some(Condition::Asleep) => 5,
        Some(Condition::Busy) => 6,
    }
}

fn notable_wait(snapshot: &Snapshot, ranks: &[SeenRank]) -> Option<String> {
    let longest =
        ranks.iter().filter_map(|rank| Some(rank.wait.as_ref()?.1)).max().filter(|&wait| wait >= NOTABLE_WAIT)?;
    Some(format!("for {}, {}", verdict::duration(longest), diagnose(snapshot)?.line))
}

pub fn text(title: &str, status: &Status, options: &StatusOptions) -> Vec<String> {
    let snapshot = match status {
        Status::Forming(absence) => return vec![format!("{title} is forming: {absence}")],
        Status::Running(snapshot) => snapshot,
    };
    let ranks = ranks::all(snapshot);
    let count = counted(ranks.len() as u32, "rank");
    let hosts = numbers_and_hosts(&ranks.iter().collect::<Vec<_>>()).1;
    let time = verdict::duration(snapshot.running_for);
    let restarts =
        Some(snapshot.attempt).filter(|&count| count > 0).map(|count| format!(" after {}", counted(count, "restart")));
    let mut lines = vec![format!("{title}: {count} on {hosts}, running for {time}{}", restarts.unwrap_or_default())];
    let wait = notable_wait(snapshot, &ranks);
    let culprits = wait.as_ref().and_then(|_| waits::follow(&ranks)).map(|chain| chain.roots).unwrap_or_default();
    lines.extend(wait);
    lines.extend(stragglers::find(&ranks).map(|stragglers| stragglers.line));
    lines.extend(memory_warning(snapshot));
    lines.extend(libraries(&ranks));
    let sections = [
        options.watch.then(|| grid(&ranks)),
        Some(table(&ranks)),
        options.stacks.then(|| stacks::all(&ranks, &culprits)),
    ];
    lines.extend(sections.into_iter().flatten().flat_map(|section| [String::new()].into_iter().chain(section)));
    lines
}

/// A line for each library that serves NCCL calls.
fn libraries(ranks: &[SeenRank]) -> Vec<String> {
    let library = |rank: &SeenRank| rank.seen?.library.clone();
    let line = |group: &Vec<&SeenRank>| Some(format!("NCCL calls of {} go to {}", named(group), library(group[0])?));
    fold(ranks, library).iter().filter_map(line).take(MAX_LIBRARIES).collect()
}

fn table(ranks: &[SeenRank]) -> Vec<String> {
    let groups = if ranks.len() <= MAX_ROWS {
        ranks.iter().map(|rank| vec![rank]).collect()
    } else {
        fold(ranks, |rank| (state(rank), rank.call().map(|call| &call.name), rank.place()))
    };
    let has_gpus = ranks.iter().any(|rank| rank.seen.is_some_and(|seen| seen.gpu.is_some()));
    let headings = ["RANK", "HOST", "PID", "MEMORY", "CPU", "GPU", "COLLECTIVES", "RATE", "STATE", "WHERE"];
    let mut rows = vec![headings.map(String::from).to_vec()];
    rows.extend(groups.iter().take(MAX_ROWS).map(|group| row(group)));
    if !has_gpus {
        rows.iter_mut().for_each(|row| drop(row.remove(GPU_COLUMN)));
    }
    let cut: usize = groups.iter().skip(MAX_ROWS).map(Vec::len).sum();
    let mut lines = report::table(&rows);
    if cut > 0 {
        lines.push(format!("and {cut} more ranks; --json has all"));
    }
    lines
}

/// Of several ranks it has the highest use, and the fewest collectives.
fn row(group: &[&SeenRank]) -> Vec<String> {
    let (numbers, hosts) = numbers_and_hosts(group);
    let first = group[0];
    let usages = || group.iter().filter_map(|rank| rank.seen?.usage);
    let gpus = || group.iter().filter_map(|rank| rank.seen?.gpu);
    let gpu_bytes = gpus().filter_map(|gpu| gpu.bytes).max().map(|bytes| format!(", {}", size(bytes)));
    let cells = [
        first.seen.and_then(|seen| seen.pid).filter(|_| group.len() == 1).map(|pid| pid.to_string()),
        usages().map(|usage| usage.resident_bytes).max().map(size),
        usages().filter_map(|usage| usage.cpu_percent).max().map(|percent| format!("{percent}%")),
        gpus().filter_map(|gpu| gpu.busy_percent).max().map(|busy| format!("{busy}%{}", gpu_bytes.unwrap_or_default())),
        group.iter().filter_map(|rank| rank.collectives()).min().map(|count| count.to_string()),
        usages().filter_map(|usage| usage.collectives_per_minute).min().map(|rate| format!("{rate}/min")),
        first.doing().split_once(' ').map(|(_, doing)| doing.to_string()),
        first.place().map(frame_text),
    ];
    [numbers, hosts].into_iter().chain(cells.map(|cell| cell.unwrap_or("-".into()))).collect()
}

/// About the node whose memory will run out first.
fn memory_warning(snapshot: &Snapshot) -> Option<String> {
    let growths = snapshot.agents.iter().filter_map(|(info, node)| Some((info, node.as_ref()?.memory_growth?)));
    let (info, growth) = growths.min_by_key(|(_, growth)| growth.time_left)?;
    let rank = growth.rank_index.map(|index| format!(", mostly in rank {}", info.first_rank + index));
    Some(format!(
        "memory on {} grows by {} a minute{}, and will reach its limit in about {}",
        info.host,
        size(growth.bytes_per_minute),
        rank.unwrap_or_default(),
        verdict::duration(growth.time_left)
    ))
}

fn grid(ranks: &[SeenRank]) -> Vec<String> {
    let per_cell = ranks.len().div_ceil(GRID_COLUMNS * MAX_GRID_ROWS);
    let cell = |ranks: &[SeenRank]| ranks.iter().map(state).min().map(|state| STATES[state].1);
    let row = |ranks: &[SeenRank]| {
        format!("{:>6} {}", ranks[0].number, ranks.chunks(per_cell).filter_map(cell).collect::<String>())
    };
    let count = |wanted: usize| ranks.iter().filter(|rank| state(rank) == wanted).count();
    let present = STATES.iter().enumerate().filter(|(state, _)| count(*state) > 0);
    let legend: Vec<String> =
        present.map(|(state, (name, letter))| format!("{letter} {name} ({})", count(state))).collect();
    ranks.chunks(GRID_COLUMNS * per_cell).map(row).chain([format!("{:>6} {}", "", legend.join("   "))]).collect()
}

pub fn json(title: &str, status: &Status, with_stacks: bool) -> Value {
    let snapshot = match status {
        Status::Forming(absence) => {
            return json!({ "version": JSON_VERSION, "job": title, "state": "forming", "wait": absence, "ranks": [] });
        }
        Status::Running(snapshot) => snapshot,
    };
    let ranks = ranks::all(snapshot);
    let describe = |rank: &SeenRank| {
        let usage = rank.seen.and_then(|seen| seen.usage);
        let gpu = rank.seen.and_then(|seen| seen.gpu);
        let mut description = json!({
            "rank": rank.number,
            "host": rank.agent_info.host,
            "pid": rank.seen.and_then(|seen| seen.pid),
            "state": STATES[state(rank)].0,
            "stage": Some(rank.stage()).filter(|&stage| stage != Stage::Unknown).map(|stage| format!("{stage:?}").to_lowercase()),
            "call": rank.call().map(|call| &call.name),
            "waiting_seconds": rank.wait.as_ref().map(|(_, waited)| waited.as_secs_f64()),
            "collectives": rank.collectives(),
            "collectives_per_minute": usage.and_then(|usage| usage.collectives_per_minute),
            "memory_bytes": usage.map(|usage| usage.resident_bytes),
            "cpu_percent": usage.and_then(|usage| usage.cpu_percent),
            "gpu": gpu,
            "nccl": rank.seen.and_then(|seen| seen.library.as_ref()),
        });
        if with_stacks {
            description["stack"] = json!(rank.stack);
            let native = rank.native_stack().iter().map(|its| json!({ "file": its.file, "function": its.function }));
            description["native_stack"] = native.collect();
        }
        description
    };
    json!({
        "version": JSON_VERSION,
        "job": title,
        "state": "running",
        "attempt": snapshot.attempt + 1,
        "running_seconds": snapshot.running_for.as_secs_f64(),
        "wait": notable_wait(snapshot, &ranks),
        "memory_warning": memory_warning(snapshot),
        "stragglers": stragglers::find(&ranks).map(|stragglers| stragglers.ranks).unwrap_or_default(),
        "ranks": ranks.iter().map(describe).collect::<Vec<_>>(),
    })
}
