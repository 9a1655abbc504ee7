//! The ranks' stacks, with equal ones folded and the odd ones first.

use std::collections::{HashMap, HashSet};

use rsrun_proto::job::Frame;

use super::ranks::{RankWorker, SeenRank, agreeing, fold, frame_text, is_in_library, named, place_in};

/// How many frames each group gets in a report, and so how many groups it has.
const FRAMES_IN_REPORT: [usize; 3] = [6, 4, 3];
/// The first group also gets so many of its other stacks, each with so many frames.
const OTHER_STACKS_IN_REPORT: usize = 2;
const FRAMES_OF_ANOTHER_STACK: usize = 2;

fn groups<'a, 'b>(ranks: &'a [SeenRank<'b>], culprits: &[&SeenRank]) -> Vec<Vec<&'a SeenRank<'b>>> {
    let culprits: HashSet<u32> = culprits.iter().map(|rank| rank.number).collect();
    let mut groups =
        fold(ranks, |rank| (culprits.contains(&rank.number), rank.doing(), rank.stack, rank.native_stack()));
    groups.sort_by_key(|group| !culprits.contains(&group[0].number));
    groups
}

/// The main threads, and then the other threads and processes.
pub fn all(ranks: &[SeenRank], culprits: &[&SeenRank]) -> Vec<String> {
    let mut lines: Vec<String> =
        groups(ranks, culprits).iter().flat_map(|group| main_thread(group, usize::MAX)).collect();
    let mut others: Vec<(RankWorker, Vec<&SeenRank>)> = Vec::new();
    let mut positions = HashMap::new();
    for rank in ranks {
        for worker in rank.workers() {
            let position = *positions.entry(worker.stack).or_insert(others.len());
            if position == others.len() {
                others.push((worker, Vec::new()));
            }
            others[position].1.push(rank);
        }
    }
    others.sort_by_key(|(worker, ranks)| (!worker.has_work(), ranks.len()));
    for (worker, ranks) in others {
        lines.push(format!("{} of {}", worker.name(ranks.len() == 1), named(&ranks)));
        lines.extend(innermost(worker.stack, usize::MAX));
    }
    lines
}

/// The oddest groups, and the most common one to compare them with.
pub fn in_brief(ranks: &[SeenRank], culprits: &[&SeenRank]) -> Vec<String> {
    let mut groups = groups(ranks, culprits);
    let last = FRAMES_IN_REPORT.len() - 1;
    let cut: usize =
        if groups.len() > last { groups.drain(last..groups.len() - 1).map(|group| group.len()).sum() } else { 0 };
    let mut lines = Vec::new();
    for (index, (group, frames)) in groups.iter().zip(FRAMES_IN_REPORT).enumerate() {
        lines.extend(main_thread(group, frames));
        if index == 0 {
            lines.extend(other_stacks(group));
        }
    }
    if cut > 0 {
        lines.push(format!("{cut} more ranks are elsewhere; rsrun status --stacks shows all"));
    }
    lines
}

fn main_thread(group: &[&SeenRank], frames: usize) -> Vec<String> {
    let heading = format!("{} {}", named(group), agreeing(&group[0].doing(), group.len()));
    let is_denied = group[0].stack.is_empty() && group[0].seen.is_some_and(|seen| seen.is_unreadable);
    let excuse = is_denied.then(|| "    (no stack, and the kernel does not let rsrun read the process)".into());
    let native = group[0].native_stack();
    let native = &native[native.len().saturating_sub(frames / 2)..];
    let python = innermost(group[0].stack, frames - native.len());
    let native = native.iter().map(|frame| format!("    {} in {}", frame.file, frame.function));
    [heading].into_iter().chain(python).chain(native).chain(excuse).collect()
}

/// What else the group's first rank is about.
fn other_stacks(group: &[&SeenRank]) -> Vec<String> {
    let rank = group[0];
    let whose = if group.len() == 1 { "its".into() } else { format!("rank {}'s", rank.number) };
    let handled = rank.handling().map(|(text, stack)| (format!("{whose} main thread is handling {text}"), stack));
    let awaited = rank.awaited_worker();
    let others =
        rank.workers().into_iter().filter(|its| its.has_work() && awaited.is_none_or(|one| one.stack != its.stack));
    let workers = awaited.into_iter().chain(others).map(|its| (format!("{whose} {}", its.name(true)), its.stack));
    let shown = handled.into_iter().chain(workers).take(OTHER_STACKS_IN_REPORT);
    shown.flat_map(|(heading, stack)| [heading].into_iter().chain(innermost(stack, FRAMES_OF_ANOTHER_STACK))).collect()
}

/// So many frames, which always include one of the user's own.
fn innermost(stack: &[Frame], frames: usize) -> Vec<String> {
    let mut shown: Vec<_> = stack[stack.len().saturating_sub(frames)..].iter().collect();
    if let Some(place) = place_in(stack).filter(|place| !is_in_library(place) && !shown.contains(place)) {
        shown[0] = place;
    }
    shown.into_iter().map(|frame| format!("    {}", frame_text(frame))).collect()
}
