//! Runs a program on symbols, and compares each piece of the output with what the collective asks for.

use foldhash::{HashMap, HashMapExt};

use super::events::{Effect, StepEvent, StepEvents};
use super::unroll::Pieces;
use crate::Collective;
use crate::ir::{Area, Flaw, MemoryLayout, Operand, Program};

/// What a rank holds at some time. Local copies make no new one. The numbers are those of earlier nodes.
pub struct ValueNode {
    pub rank: usize,
    pub origin: Provenance,
    /// The first node that has the same bits.
    twin: usize,
}

#[derive(Clone, Copy)]
pub enum Provenance {
    Input {
        chunk: usize,
        piece: usize,
    },
    Received(usize),
    Sum(usize, usize),
    /// That event read memory that nothing had written.
    Garbage(usize),
}

pub struct Dataflow {
    pub nodes: Vec<ValueNode>,
    /// By rank and chunk, the node of the first piece. Any piece's way is right for the whole chunk.
    pub outputs: Vec<Vec<usize>>,
}

/// A piece of the input of one rank, or with no owner its reduction over all.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Wanted {
    owner: Option<usize>,
    chunk: usize,
    piece: usize,
}

/// A cell's node, and the event that wrote it.
type Content = (Option<usize>, Option<usize>);

impl Dataflow {
    /// Later calls do what the first does, because what they find in scratch memory is as useless as unwritten memory.
    pub fn trace(
        program: &Program,
        events: &StepEvents,
        memory: &MemoryLayout,
        pieces: &Pieces,
    ) -> Result<Dataflow, Flaw> {
        let mut flow = Dataflow { nodes: Vec::new(), outputs: Vec::new() };
        let each_cell = |rank: usize, area: Area| {
            (0..program.chunks_in(rank, area) * pieces.in_chunk()).map(move |n| {
                let cell = pieces.cell(memory, rank, 0, Operand::local(area.at(0)), n);
                (cell, n / pieces.in_chunk(), n % pieces.in_chunk())
            })
        };
        let mut cells: Vec<Content> = vec![(None, None); memory.chunks * pieces.in_chunk()];
        for rank in 0..program.ranks() {
            for (cell, chunk, piece) in each_cell(rank, Area::Input) {
                cells[cell].0 = Some(flow.add(rank, Provenance::Input { chunk, piece }, None));
            }
        }
        flow.run(events, memory, pieces, &mut cells);

        let mut results = Vec::new();
        for rank in 0..program.ranks() {
            results.extend(each_cell(rank, Area::Output).map(|(cell, chunk, piece)| (rank, chunk, piece, cells[cell])));
            let firsts = each_cell(rank, Area::Output).filter(|&(.., piece)| piece == 0);
            flow.outputs.push(firsts.filter_map(|(cell, ..)| cells[cell].0).collect());
        }
        // The first wrong result to be written is the nearest to the cause.
        results.sort_by_key(|(.., (_, writer))| writer.unwrap_or(usize::MAX));
        let mut proved = HashMap::new();
        for (rank, chunk, piece, (node, writer)) in results {
            let wanted = wanted(program, rank, chunk, piece);
            let outcome = match node.map(|node| flow.nodes[node].twin) {
                Some(twin) if proved.insert(twin, wanted) == Some(wanted) => Ok(()),
                Some(twin) => flow.compare(twin, wanted, program, events),
                None => Err(String::new()),
            };
            let place = Area::Output.at(chunk);
            outcome.map_err(|defect| match writer.map(|writer| events.list[writer].id) {
                Some(id) => {
                    let written = Operand { peer: (id.rank != rank).then_some(rank), ..Operand::local(place) };
                    program.flaw(id, format!("wrong result: the {written} that it writes {defect}"))
                }
                None => {
                    let part = if pieces.in_chunk() > 1 { "a part of " } else { "" };
                    format!("rank {rank}: wrong result: no {} writes {part}{place}", program.step_noun()).into()
                }
            })?;
        }
        Ok(flow)
    }

    fn run(&mut self, events: &StepEvents, memory: &MemoryLayout, pieces: &Pieces, cells: &mut [Content]) {
        let mut sums = HashMap::new();
        let mut sent = Vec::new();
        let mut first_sent = Vec::with_capacity(events.list.len());
        for (number, StepEvent { id, effect, .. }) in events.list.iter().take_while(|event| event.call == 0).enumerate()
        {
            first_sent.push(sent.len());
            let Effect::Transfer(transfer, range) = effect else { continue };
            let sender = events.sender(number);
            for n in range.clone() {
                let cell = |operand| pieces.cell(memory, id.rank, 0, operand, n);
                let mut total = sender.map(|sender| self.moved_to(id.rank, sent[first_sent[sender] + n]));
                for &source in &transfer.sources {
                    let node = match cells[cell(source)].0 {
                        Some(node) => self.moved_to(id.rank, node),
                        None => self.add(id.rank, Provenance::Garbage(number), None),
                    };
                    total = Some(total.map_or(node, |total| {
                        let [x, y] = [total, node].map(|node| self.nodes[node].twin);
                        let twin = *sums.entry((x.min(y), x.max(y))).or_insert(self.nodes.len());
                        self.add(id.rank, Provenance::Sum(total, node), Some(twin))
                    }));
                }
                let result = total.expect("a transfer has a source");
                for &destination in &transfer.destinations {
                    let stored = self.moved_to(destination.peer.unwrap_or(id.rank), result);
                    cells[cell(destination)] = (Some(stored), Some(number));
                }
                sent.extend(transfer.sends.then_some(result));
            }
        }
    }

    fn moved_to(&mut self, rank: usize, node: usize) -> usize {
        let ValueNode { rank: holder, twin, .. } = self.nodes[node];
        if holder == rank { node } else { self.add(rank, Provenance::Received(node), Some(twin)) }
    }

    pub fn has_equal_outputs(&self) -> bool {
        let twins = |rank: usize| self.outputs[rank].iter().map(|&node| self.nodes[node].twin);
        (1..self.outputs.len()).all(|rank| twins(rank).eq(twins(0)))
    }

    fn add(&mut self, rank: usize, origin: Provenance, twin: Option<usize>) -> usize {
        self.nodes.push(ValueNode { rank, origin, twin: twin.unwrap_or(self.nodes.len()) });
        self.nodes.len() - 1
    }

    fn compare(&self, node: usize, wanted: Wanted, program: &Program, events: &StepEvents) -> Result<(), String> {
        let Wanted { owner, chunk, piece } = wanted;
        let mut has = vec![false; program.ranks()];
        let mut open = vec![node];
        while let Some(node) = open.pop() {
            let ValueNode { rank, origin, .. } = self.nodes[self.nodes[node].twin];
            match origin {
                Provenance::Sum(a, b) => open.extend([a, b]),
                Provenance::Received(_) => unreachable!("its twin is on the sender"),
                Provenance::Garbage(reader) => {
                    let reader = program.place(events.list[reader].id);
                    return Err(format!("holds what {reader} reads from memory that was never written"));
                }
                Provenance::Input { chunk: found, .. }
                    if found != chunk || owner.is_some_and(|owner| owner != rank) =>
                {
                    let owner = owner.map_or("all ranks".into(), |owner| format!("rank {owner}"));
                    return Err(format!("holds input chunk {found} of rank {rank}, not chunk {chunk} of {owner}"));
                }
                Provenance::Input { piece: found, .. } if found != piece => {
                    return Err(format!("holds other bytes of input chunk {chunk} of rank {rank}"));
                }
                Provenance::Input { .. } if has[rank] => return Err(format!("counts the input of rank {rank} twice")),
                Provenance::Input { .. } => has[rank] = true,
            }
        }
        match has.iter().position(|has| owner.is_none() && !has) {
            Some(missing) => Err(format!("lacks the input of rank {missing}")),
            None => Ok(()),
        }
    }
}

fn wanted(program: &Program, rank: usize, chunk: usize, piece: usize) -> Wanted {
    let cuts = program.cuts();
    let block = chunk / cuts;
    let within = chunk % cuts;
    let (owner, chunk) = match program.collective {
        Collective::AllReduce | Collective::Reduce { .. } => (None, chunk),
        Collective::ReduceScatter => (None, rank * cuts + chunk),
        Collective::Broadcast { root } => (Some(root), chunk),
        Collective::Scatter { root } => (Some(root), rank * cuts + chunk),
        Collective::AllGather | Collective::Gather { .. } => (Some(block), within),
        Collective::AllToAll => (Some(block), rank * cuts + within),
    };
    Wanted { owner, chunk, piece }
}
