//! Runs a program on symbols, and compares each chunk of the output with what the collective asks for.

use std::collections::HashMap;

use super::order::Event;
use super::program::{Area, ChunkRef, Flaw, Memory, Program, StepId, StepKind};
use crate::Collective;

/// What a rank holds at some time. Local copies make no new one. The numbers are those of earlier nodes.
pub struct Node {
    pub rank: usize,
    pub origin: Provenance,
    /// The first node that has the same bits.
    twin: usize,
}

#[derive(Clone, Copy)]
pub enum Provenance {
    Input(usize),
    Received(usize),
    Sum(usize, usize),
    /// That event read memory that nothing had written.
    Garbage(usize),
}

pub struct Dataflow {
    pub nodes: Vec<Node>,
    /// By rank and chunk.
    pub outputs: Vec<Vec<usize>>,
}

/// A chunk of the input of one rank, or with `None` its reduction over all.
type Wanted = (Option<usize>, usize);

impl Dataflow {
    pub fn trace(program: &Program, events: &[Event], memory: &Memory) -> Result<Dataflow, Flaw> {
        let mut flow = Dataflow { nodes: Vec::new(), outputs: Vec::new() };
        // Each cell's node, and the event that wrote it.
        let mut cells = vec![(None, None); memory.cells];
        for rank in 0..program.ranks() {
            for chunk in 0..program.chunks_in(rank, Area::Input) {
                cells[memory.cell(rank, Area::Input.at(chunk))].0 =
                    Some(flow.add(rank, Provenance::Input(chunk), None));
            }
        }
        let mut sums = HashMap::new();
        let mut sent = Vec::new();
        let mut first_sent = Vec::with_capacity(events.len());
        for (number, &Event { id: StepId { rank, .. }, step, sender, .. }) in events.iter().enumerate() {
            first_sent.push(sent.len());
            for offset in 0..step.count {
                let cell = |place: ChunkRef| memory.cell(rank, place) + offset;
                let received = sender.map(|sender| sent[first_sent[sender] + offset]);
                let received =
                    received.map(|node| flow.add(rank, Provenance::Received(node), Some(flow.nodes[node].twin)));
                let mut read =
                    |place| cells[cell(place)].0.unwrap_or_else(|| flow.add(rank, Provenance::Garbage(number), None));
                let other = if step.kind == StepKind::Reduce { step.destination.map(&mut read) } else { received };
                let result = match (other, step.source.map(read)) {
                    (Some(a), Some(b)) => {
                        let [x, y] = [a, b].map(|node| flow.nodes[node].twin);
                        let twin = *sums.entry((x.min(y), x.max(y))).or_insert(flow.nodes.len());
                        flow.add(rank, Provenance::Sum(a, b), Some(twin))
                    }
                    (a, b) => a.or(b).expect("only a wait has no operand"),
                };
                step.destination.into_iter().for_each(|place| cells[cell(place)] = (Some(result), Some(number)));
                if step.kind.sends() {
                    sent.push(result);
                }
            }
        }

        let mut results = Vec::new();
        for rank in 0..program.ranks() {
            let places = (0..program.chunks_in(rank, Area::Output)).map(|chunk| Area::Output.at(chunk));
            results.extend(places.clone().map(|place| (rank, place, cells[memory.cell(rank, place)])));
            flow.outputs.push(places.filter_map(|place| cells[memory.cell(rank, place)].0).collect());
        }
        // The first wrong result to be written is the nearest to the cause.
        results.sort_by_key(|(.., (_, writer))| writer.unwrap_or(usize::MAX));
        let mut proved = HashMap::new();
        for (rank, place, (node, writer)) in results {
            let wanted = wanted(program, rank, place.chunk);
            let outcome = match node.map(|node| flow.nodes[node].twin) {
                Some(twin) if proved.insert(twin, wanted) == Some(wanted) => Ok(()),
                Some(twin) => flow.compare(twin, wanted, program.ranks(), events),
                None => Err(String::new()),
            };
            outcome.map_err(|defect| match writer {
                Some(writer) => events[writer].id.flaw(format!("wrong result: the {place} that it writes {defect}")),
                None => format!("rank {rank}: wrong result: no step writes {place}").into(),
            })?;
        }
        Ok(flow)
    }

    pub fn has_equal_outputs(&self) -> bool {
        let twins = |rank: usize| self.outputs[rank].iter().map(|&node| self.nodes[node].twin);
        (1..self.outputs.len()).all(|rank| twins(rank).eq(twins(0)))
    }

    fn add(&mut self, rank: usize, origin: Provenance, twin: Option<usize>) -> usize {
        self.nodes.push(Node { rank, origin, twin: twin.unwrap_or(self.nodes.len()) });
        self.nodes.len() - 1
    }

    fn compare(&self, node: usize, (owner, chunk): Wanted, ranks: usize, events: &[Event]) -> Result<(), String> {
        let mut has = vec![false; ranks];
        let mut open = vec![node];
        while let Some(node) = open.pop() {
            let Node { rank, origin, .. } = self.nodes[self.nodes[node].twin];
            match origin {
                Provenance::Sum(a, b) => open.extend([a, b]),
                Provenance::Received(_) => unreachable!("its twin is on the sender"),
                Provenance::Garbage(reader) => {
                    return Err(format!("holds what {} reads from memory that was never written", events[reader].id));
                }
                Provenance::Input(found) if found != chunk || owner.is_some_and(|owner| owner != rank) => {
                    let owner = owner.map_or("all ranks".into(), |owner| format!("rank {owner}"));
                    return Err(format!("holds input chunk {found} of rank {rank}, not chunk {chunk} of {owner}"));
                }
                Provenance::Input(_) if has[rank] => return Err(format!("counts the input of rank {rank} twice")),
                Provenance::Input(_) => has[rank] = true,
            }
        }
        match has.iter().position(|has| owner.is_none() && !has) {
            Some(missing) => Err(format!("lacks the input of rank {missing}")),
            None => Ok(()),
        }
    }
}

fn wanted(program: &Program, rank: usize, chunk: usize) -> Wanted {
    let cuts = program.cuts();
    let block = chunk / cuts;
    let within = chunk % cuts;
    match program.collective {
        Collective::AllReduce | Collective::Reduce { .. } => (None, chunk),
        Collective::ReduceScatter => (None, rank * cuts + chunk),
        Collective::Broadcast { root } => (Some(root), chunk),
        Collective::Scatter { root } => (Some(root), rank * cuts + chunk),
        Collective::AllGather | Collective::Gather { .. } => (Some(block), within),
        Collective::AllToAll => (Some(block), rank * cuts + within),
    }
}
