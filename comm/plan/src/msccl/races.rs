//! Finds two steps that use a chunk, at least one to write it, and that may run in either order.
//!
//! Each use need only follow the last write, and a write the reads since then. Most such pairs are in one block or
//! have a dependency between their blocks. For the rest, paths are searched through all ranks, because a reply to a
//! message also orders steps.

use std::collections::HashMap;

use super::order::Event;
use super::program::{ChunkRef, Flaw, Memory};

/// In events visited. It takes a few seconds.
const MAX_SEARCH: usize = 1 << 29;

type Accesses = u128;

/// Two events, of which the earlier must be the earlier in every interleaving.
struct Conflict {
    earlier: usize,
    later: usize,
    /// As the later names it.
    place: ChunkRef,
    verbs: &'static [&'static str; 2],
}

pub fn check(events: &[Event], memory: &Memory) -> Result<(), Flaw> {
    let mut conflicts = open_conflicts(events, memory)?;
    conflicts.sort_by_key(|conflict| conflict.earlier);
    let by_earlier: Vec<&[Conflict]> = conflicts.chunk_by(|a, b| a.earlier == b.earlier).collect();
    let mut marks = Vec::<Accesses>::new();
    let mut visited = 0;
    // One sweep follows as many events as there are bits, and marks all that come after each.
    for batch in by_earlier.chunks(Accesses::BITS as usize) {
        let start = batch[0][0].earlier;
        let end = batch.iter().copied().flatten().fold(start, |end, conflict| end.max(conflict.later));
        visited += end - start;
        if visited > MAX_SEARCH {
            return Err(format!("too large: {} pairs of steps have no direct dependency", conflicts.len()).into());
        }
        marks.clear();
        marks.resize(end - start + 1, 0);
        batch.iter().enumerate().for_each(|(bit, group)| marks[group[0].earlier - start] = 1 << bit);
        for (index, event) in events[start..=end].iter().enumerate() {
            for cause in event.causes().filter(|&cause| cause >= start) {
                marks[index] |= marks[cause - start];
            }
        }
        for (bit, group) in batch.iter().enumerate() {
            if let Some(race) = group.iter().find(|conflict| marks[conflict.later - start] & 1 << bit == 0) {
                let other = events[race.earlier].id;
                let place = race.place;
                let [ours, theirs] = race.verbs;
                return Err(events[race.later].id.flaw(format!(
                    "race: it {ours} {place}, which block {}, step {} {theirs}, and neither waits for the other",
                    other.block, other.step
                )));
            }
        }
    }
    Ok(())
}

fn open_conflicts(events: &[Event], memory: &Memory) -> Result<Vec<Conflict>, Flaw> {
    let mut writers = vec![None; memory.cells];
    let mut readers = vec![Vec::new(); memory.cells];
    // The last step of another block that a block has waited for.
    let mut known = HashMap::<(usize, usize, usize), usize>::new();
    let mut conflicts = Vec::<Conflict>::new();
    for (later, &Event { id, step, .. }) in events.iter().enumerate() {
        if let Some((block, index)) = step.awaits {
            known.entry((id.rank, id.block, block)).and_modify(|last| *last = index.max(*last)).or_insert(index);
        }
        let mut require = |earlier: usize, place, verbs| {
            let other = events[earlier].id;
            let is_ordered = other.block == id.block
                || known.get(&(id.rank, id.block, other.block)).is_some_and(|&last| last >= other.step);
            if !is_ordered && conflicts.last().is_none_or(|last| (last.earlier, last.later) != (earlier, later)) {
                conflicts.push(Conflict { earlier, later, place, verbs });
            }
        };
        let cells = |first: Option<ChunkRef>| {
            let places =
                first.into_iter().flat_map(|first| (0..step.count).map(move |n| first.area.at(first.chunk + n)));
            places.map(|place| (place, memory.cell(id.rank, place)))
        };
        if let Some(((_, from), (place, into))) = cells(step.source).zip(cells(step.destination)).next()
            && (1..step.count).contains(&from.abs_diff(into))
        {
            return Err(id.flaw(format!("race: what it writes from {place} on overlaps what it reads")));
        }
        for (place, cell) in cells(step.source) {
            writers[cell].into_iter().for_each(|writer| require(writer, place, &["reads", "writes"]));
            readers[cell].push(later);
        }
        for (place, cell) in cells(step.destination) {
            writers[cell].replace(later).into_iter().for_each(|writer| require(writer, place, &["writes", "writes"]));
            readers[cell].drain(..).for_each(|reader| require(reader, place, &["writes", "reads"]));
        }
    }
    Ok(conflicts)
}
