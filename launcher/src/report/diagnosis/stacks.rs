//! The ranks' stacks, with equal ones folded and the odd ones first.

use std::collections::HashSet;

use super::ranks::{Rank, agreeing, fold, frame_text, is_in_library, named};

/// How many frames each group gets in a report, and so how many groups it has.
const FRAMES_IN_REPORT: [usize; 3] = [6, 4, 3];

fn groups<'a, 'b>(ranks: &'a [Rank<'b>], culprits: &[&Rank]) -> Vec<Vec<&'a Rank<'b>>> {
    let culprits: HashSet<u32> = culprits.iter().map(|rank| rank.number).collect();
    let mut groups = fold(ranks, |rank| (culprits.contains(&rank.number), rank.doing(), rank.stack));
    groups.sort_by_key(|group| !culprits.contains(&group[0].number));
    groups
}

pub fn all(ranks: &[Rank], culprits: &[&Rank]) -> Vec<String> {
    groups(ranks, culprits).iter().flat_map(|group| lines(group, usize::MAX)).collect()
}

/// The oddest groups, and the most common one to compare them with.
pub fn in_brief(ranks: &[Rank], culprits: &[&Rank]) -> Vec<String> {
    let mut groups = groups(ranks, culprits);
    let last = FRAMES_IN_REPORT.len() - 1;
    let cut: usize =
        if groups.len() > last { groups.drain(last..groups.len() - 1).map(|group| group.len()).sum() } else { 0 };
    let shown = groups.iter().zip(FRAMES_IN_REPORT).flat_map(|(group, frames)| lines(group, frames));
    shown.chain((cut > 0).then(|| format!("{cut} more ranks are elsewhere; rsrun status --stacks shows all"))).collect()
}

/// The innermost frames, which always include one of the user's own.
fn lines(group: &[&Rank], frames: usize) -> Vec<String> {
    let stack = group[0].stack;
    let mut shown: Vec<_> = stack[stack.len().saturating_sub(frames)..].iter().collect();
    if let Some(place) = group[0].place().filter(|place| !is_in_library(place) && !shown.contains(place)) {
        shown[0] = place;
    }
    let heading = format!("{} {}", named(group), agreeing(&group[0].doing(), group.len()));
    [heading].into_iter().chain(shown.into_iter().map(|frame| format!("    {}", frame_text(frame)))).collect()
}
