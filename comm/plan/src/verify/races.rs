//! Finds two events that use a cell, at least one to write it, and that may happen in either order.
//!
//! A read need only follow the last write, and a write the reads since then, or else that write. Most such pairs are in
//! one block or have a dependency between their blocks. For the rest, paths are searched through all ranks, because a
//! reply to a message also orders steps.
//!
//! The signals on one counter must have a fixed order too, and so must its waits. Otherwise another interleaving would
//! pair them differently, and have other edges.

use std::ops::Range;

use foldhash::HashMap;

use super::events::{Edge, Effect, StepEvent, StepEvents};
use super::unroll::Pieces;
use crate::ir::{Area, Counter, Encoding, Flaw, MemoryLayout, Operand, Program, Transfer};

/// In edges followed. It takes a few seconds.
const MAX_SEARCH: usize = 1 << 30;

type Marks = u128;

/// Two events, of which the earlier must be the earlier in every interleaving.
#[derive(Clone, Copy)]
struct Conflict {
    earlier: usize,
    later: usize,
    subject: Accessed,
}

#[derive(Clone, Copy)]
enum Accessed {
    /// The chunk as the later names it, and whether the earlier and the later write it.
    Chunk(Operand, [bool; 2]),
    Counter(Counter),
}

impl Conflict {
    /// After a write, it is not enough to come later. The write must also have become visible.
    fn follows_write(&self) -> bool {
        matches!(self.subject, Accessed::Chunk(_, [true, _]))
    }
}

/// Returns warnings about two kinds of race that working plans have, and that rsrun's way of running them removes.
pub fn check(
    program: &Program,
    events: &StepEvents,
    memory: &MemoryLayout,
    pieces: &Pieces,
) -> Result<Vec<Flaw>, Flaw> {
    let conflicts = Finder::new(program, events, memory, pieces).conflicts()?;
    let unordered = without_path(events, conflicts, &[])?;
    let mut races = without_path(events, unordered.clone(), &[Edge::RelaxedSignal])?;
    races.sort_by_key(|race| events.list[race.later].call);
    let outlasts_call = |race: &&Conflict| {
        let is_port = events.list[race.earlier].joins.is_none();
        is_port && !race.follows_write() && matches!(events.list[race.later].effect, Effect::Caller)
    };
    if let Some(race) = races.iter().find(|race| !outlasts_call(race)) {
        return Err(describe(program, events, race, "race: ", "and neither waits for the other"));
    }
    let is_relaxed = |conflict: &&Conflict| !outlasts_call(conflict);
    let relaxed = unordered.iter().find(is_relaxed).map(|conflict| {
        describe(program, events, conflict, "", "and only relaxed signals, which make no write visible, order the two")
    });
    let unflushed = races.first().map(|race| describe(program, events, race, "", "and no flush waits for the port"));
    Ok(relaxed.into_iter().chain(unflushed).collect())
}

fn describe(program: &Program, events: &StepEvents, conflict: &Conflict, kind: &str, ending: &str) -> Flaw {
    let [earlier, later] = [conflict.earlier, conflict.later].map(|number| &events.list[number]);
    let place = if earlier.id.rank == later.id.rank { Program::place_in_rank } else { Program::place };
    let other = || place(program, earlier.id);
    let when = ["", " in the call before", " two calls before"][later.call - earlier.call];
    let verb = |writes| if writes { "writes" } else { "reads" };
    let (id, text) = match (conflict.subject, &earlier.effect, &later.effect) {
        (Accessed::Counter(counter), ..) => (later.id, format!("it uses {counter}, as {} does{when}", other())),
        (Accessed::Chunk(chunk, [writes, _]), _, Effect::Caller) => {
            let chunk = Operand { peer: Some(later.id.rank).filter(|&rank| rank != earlier.id.rank), ..chunk };
            (earlier.id, format!("it {} {chunk}, which the caller uses after the call", verb(writes)))
        }
        (Accessed::Chunk(chunk, [_, writes]), Effect::Caller, _) => {
            (later.id, format!("it {} {chunk}, which the caller uses before the call", verb(writes)))
        }
        (Accessed::Chunk(chunk, writes), ..) => {
            let [theirs, ours] = writes.map(verb);
            (later.id, format!("it {ours} {chunk}, which {} {theirs}{when}", other()))
        }
    };
    program.flaw(id, format!("{kind}{text}, {ending}"))
}

/// The conflicts whose events no path joins. A path from a write must keep to edges that make writes visible, or to
/// `trusted` ones, until it has passed the end of a call.
fn without_path(events: &StepEvents, mut conflicts: Vec<Conflict>, trusted: &[Edge]) -> Result<Vec<Conflict>, Flaw> {
    conflicts.sort_by_key(|conflict| conflict.earlier);
    let by_earlier: Vec<&[Conflict]> = conflicts.chunk_by(|a, b| a.earlier == b.earlier).collect();
    // One sweep follows as many events as there are bits, and marks all that come after each.
    let sweeps = || {
        by_earlier.chunks(Marks::BITS as usize).map(|batch| {
            let end = batch.iter().copied().flatten().map(|conflict| conflict.later + 1).max().unwrap_or(0);
            (batch, batch[0][0].earlier..end)
        })
    };
    if sweeps().map(|(_, numbers)| events.edges(numbers)).sum::<usize>() > MAX_SEARCH {
        let pairs = conflicts.len();
        return Err(format!("too large: the search for races in {pairs} pairs needs over {MAX_SEARCH} visits").into());
    }
    let mut unordered = Vec::new();
    let mut marks = Vec::<Predecessors>::new();
    for (batch, Range { start, end }) in sweeps() {
        marks.clear();
        marks.resize(end - start, Predecessors::default());
        for (bit, group) in batch.iter().enumerate() {
            marks[group[0].earlier - start] = Predecessors { follows: 1 << bit, sees: 1 << bit, settled: 0 };
        }
        for number in start..end {
            let mut reach = marks[number - start];
            for (cause, edge) in events.causes(number).filter(|&(cause, _)| cause >= start) {
                let before = marks[cause - start];
                let is_weak = matches!(edge, Edge::RelaxedSignal | Edge::Packet | Edge::Flush);
                reach.follows |= before.follows;
                reach.settled |= before.settled;
                reach.sees |= if is_weak && !trusted.contains(&edge) { before.settled } else { before.sees };
            }
            if matches!(events.list[number].effect, Effect::Caller) {
                reach.settled = reach.sees;
            }
            marks[number - start] = reach;
        }
        for (bit, group) in batch.iter().enumerate() {
            unordered.extend(group.iter().filter(|conflict| {
                let Predecessors { follows, sees, .. } = marks[conflict.later - start];
                (if conflict.follows_write() { sees } else { follows }) & 1 << bit == 0
            }));
        }
    }
    Ok(unordered)
}

/// Which of a sweep's events an event follows, whose writes it sees, and whose writes a call's end has shown to all.
#[derive(Clone, Copy, Default)]
struct Predecessors {
    follows: Marks,
    sees: Marks,
    settled: Marks,
}

/// An event, and which piece of its operands it was at.
type Access = (u32, u32);

/// The last write, and the reads since.
#[derive(Clone, Default)]
struct Uses {
    write: Option<Access>,
    reads: Vec<Access>,
}

struct Finder<'a> {
    program: &'a Program,
    events: &'a StepEvents<'a>,
    memory: &'a MemoryLayout,
    pieces: &'a Pieces,
    cells: Vec<Uses>,
    /// By counter, and by whether they are its waits. A port's copies count as reads, since their order is free.
    counters: HashMap<(Counter, bool), Uses>,
    /// The last step of another block that a block has waited for.
    known: HashMap<(usize, usize, usize), usize>,
    conflicts: Vec<Conflict>,
}

impl<'a> Finder<'a> {
    fn new(
        program: &'a Program,
        events: &'a StepEvents<'a>,
        memory: &'a MemoryLayout,
        pieces: &'a Pieces,
    ) -> Finder<'a> {
        let cells = vec![Uses::default(); memory.chunks * pieces.in_chunk()];
        let (counters, known, conflicts) = Default::default();
        Finder { program, events, memory, pieces, cells, counters, known, conflicts }
    }

    /// Leaves out those that are plainly in order.
    fn conflicts(mut self) -> Result<Vec<Conflict>, Flaw> {
        for (number, &StepEvent { id, ref effect, .. }) in self.events.list.iter().enumerate() {
            if self.program.one_sided.is_none()
                && let Some((block, index)) = self.program.block(id).steps[id.step].awaits
            {
                let last = self.known.entry((id.rank, id.block, block)).or_insert(index);
                *last = index.max(*last);
            }
            match *effect {
                Effect::None => {}
                Effect::Transfer(transfer, ref pieces) => self.transfer(number, transfer, pieces.clone())?,
                Effect::Signal(counter) | Effect::Flush(counter) => self.take_turn(number, counter, false, true),
                Effect::Request(counter) => self.take_turn(number, counter, false, false),
                Effect::Wait(counter) => self.take_turn(number, counter, true, true),
                Effect::Caller => {
                    for (area, writes) in [(Area::Output, false), (Area::Input, true), (Area::Output, true)] {
                        for n in 0..self.program.chunks_in(id.rank, area) * self.pieces.in_chunk() {
                            self.access(number, Operand::local(area.at(0)), n, writes);
                        }
                    }
                }
            }
        }
        Ok(self.conflicts)
    }

    fn transfer(&mut self, number: usize, transfer: &Transfer, pieces: Range<usize>) -> Result<(), Flaw> {
        for n in pieces {
            let reads = transfer.sources.iter().map(|&operand| (operand, false));
            for (operand, writes) in reads.chain(transfer.destinations.iter().map(|&operand| (operand, true))) {
                if self.access(number, operand, n, writes) {
                    let first = if writes { operand } else { transfer.destinations[0] };
                    let text = format!("race: what it writes from {first} on overlaps another of its operands");
                    return Err(self.program.flaw(self.events.list[number].id, text));
                }
            }
        }
        Ok(())
    }

    /// Returns whether it conflicts with another piece of the same event.
    fn access(&mut self, later: usize, operand: Operand, n: usize, writes: bool) -> bool {
        let &StepEvent { id, call, .. } = &self.events.list[later];
        let cell = self.pieces.cell(self.memory, id.rank, call, operand, n);
        let (chunk, _) = self.pieces.locate(operand, n);
        let is_poll = !writes && operand.encoding == Encoding::Packets;
        let mut uses = std::mem::take(&mut self.cells[cell]);
        let mut overlaps = false;
        uses.add((later as u32, n as u32), writes, |(earlier, piece), wrote| {
            overlaps |= earlier as usize == later && piece as usize != n;
            if !is_poll {
                self.require(Conflict {
                    earlier: earlier as usize,
                    later,
                    subject: Accessed::Chunk(chunk, [wrote, writes]),
                });
            }
        });
        self.cells[cell] = uses;
        overlaps
    }

    fn take_turn(&mut self, later: usize, counter: Counter, is_wait: bool, is_exclusive: bool) {
        let mut uses = self.counters.remove(&(counter, is_wait)).unwrap_or_default();
        uses.add((later as u32, 0), is_exclusive, |(earlier, _), _| {
            self.require(Conflict { earlier: earlier as usize, later, subject: Accessed::Counter(counter) });
        });
        self.counters.insert((counter, is_wait), uses);
    }

    fn require(&mut self, conflict: Conflict) {
        let [a, b] = [conflict.earlier, conflict.later].map(|number| &self.events.list[number]);
        let is_ordered = a.id.rank == b.id.rank
            && a.joins.is_some()
            && (a.call < b.call
                || matches!(a.effect, Effect::Caller)
                || a.id.block == b.id.block && a.joins < b.joins
                || self.known.get(&(b.id.rank, b.id.block, a.id.block)).is_some_and(|&last| last >= a.id.step));
        let key = |conflict: &Conflict| (conflict.earlier, conflict.later, conflict.follows_write());
        if !is_ordered && conflict.earlier != conflict.later && self.conflicts.last().map(key) != Some(key(&conflict)) {
            self.conflicts.push(conflict);
        }
    }
}

impl Uses {
    /// Calls `follow` with each earlier access that this one must follow, and with whether that one wrote.
    fn add(&mut self, access: Access, writes: bool, mut follow: impl FnMut(Access, bool)) {
        if !writes || self.reads.is_empty() {
            self.write.into_iter().for_each(|write| follow(write, true));
        }
        if writes {
            self.reads.drain(..).for_each(|read| follow(read, false));
            self.write = Some(access);
        } else {
            self.reads.push(access);
        }
    }
}
