//! Says where the ranks are when none makes progress, and none waits for another.

use rsrun_proto::job::{Condition, Diagnosis, NodeSnapshot, Snapshot};

use super::ranks::{SeenRank, agreeing, fold, frame_text, named};
use super::stacks;

pub fn diagnose(snapshot: &Snapshot, ranks: &[SeenRank]) -> Option<Diagnosis> {
    let is_running = |rank: &&SeenRank| !rank.seen.is_some_and(|seen| matches!(seen.condition, Condition::Exited(_)));
    let running: Vec<&SeenRank> = ranks.iter().filter(is_running).collect();
    let mut nodes = snapshot.agents.iter().map(|(_, node)| node.as_ref());
    let has_ended = |node: &NodeSnapshot| node.ranks.iter().all(|rank| matches!(rank.condition, Condition::Exited(_)));
    if !nodes.all(|node| node.is_some_and(|node| node.is_stalled || has_ended(node))) {
        return None;
    }

    let state = |rank: &SeenRank| format!("{}{}", rank.doing(), rank.whereabouts());
    let groups = fold(running.iter().copied(), state);
    let odd_ones = groups.first()?;
    let first = odd_ones[0];
    let mut line = format!("no rank makes progress: {} {}", named(odd_ones), agreeing(&state(first), odd_ones.len()));
    // The library's function often says what the wait is for.
    let innermost =
        first.stack.last().filter(|&frame| Some(frame) != first.place() && first.awaited_worker().is_none());
    line.extend(innermost.map(|frame| format!(", inside {}", frame_text(frame))));
    if groups.len() > 1 {
        line += &format!(", and {} more elsewhere", running.len() - odd_ones.len());
    }
    Some(Diagnosis {
        reason: format!("stall {}", state(first)),
        line,
        blame: None,
        details: stacks::in_brief(ranks, odd_ones),
        culprit_host: None,
        is_suspicious: false,
    })
}
