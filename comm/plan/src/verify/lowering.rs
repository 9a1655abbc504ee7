//! Turns a proved program into plans.
//!
//! The plans keep who sends what to whom, and the order of every sum. They drop what was only there for the file's
//! own executor: blocks, channels, signals, packets, local copies, and steps that no output depends on. A read or write
//! of a peer's memory becomes a message. Each value is made in the first round that has its operands, and the messages
//! for it are sent in that same round, in the order in which they are read. So the ranks in the earliest unfinished
//! round can always go on.
//!
//! Even rounds reduce and odd ones copy. Nothing is overwritten but the input of an in-place call, and what is still
//! needed of that is saved first. One plan therefore serves both placements.

use std::collections::{BTreeMap, HashMap};

use super::dataflow::{Dataflow, Provenance};
use super::proof::Proof;
use crate::{Buffer, Collective, Fold, Plan, Round, Send, Source, Span};

/// What the rest of the program wants from a node.
#[derive(Clone, Copy, Default)]
struct Demand {
    uses: usize,
    output: Option<usize>,
    /// It reaches a rank that only passes it on, and so has no room for it in its output.
    is_relayed: bool,
    /// It is part of the fold of its only user.
    is_merged: bool,
}

/// A fold to be: its node, and the nodes that it reads, each on its own rank or straight from a peer.
struct PendingFold {
    node: usize,
    operands: Vec<usize>,
}

/// The round that makes a node, and where it is from then on.
#[derive(Clone, Copy)]
struct Home {
    round: usize,
    span: Span,
}

struct Schedule {
    rounds: Vec<BTreeMap<usize, Round>>,
    partials: Vec<usize>,
}

impl Proof<'_> {
    /// One for each rank.
    pub fn plans(&self) -> Vec<Plan> {
        let collective = self.program.collective;
        let cuts = self.program.cuts();
        let ranks = self.program.ranks();
        let nodes = &self.dataflow.nodes;
        let (demands, tasks) = find_tasks(&self.dataflow);
        let mut schedule = Schedule { rounds: vec![BTreeMap::new(); ranks], partials: vec![0; ranks] };
        let round_after = |round: usize, reduces: bool| round + 1 + usize::from(round.is_multiple_of(2) == reduces);

        let input = |origin| if let Provenance::Input { chunk, .. } = origin { chunk } else { 0 };
        let mut homes: Vec<Home> =
            nodes.iter().map(|node| Home { round: 0, span: chunk(Buffer::Input, input(node.origin)) }).collect();
        for &PendingFold { node, ref operands } in &tasks {
            let is_finished = matches!(operands[..], [only] if homes[only].span.buffer == Buffer::Output);
            let ready = operands.iter().map(|&operand| homes[operand].round).max().unwrap_or(0);
            let span = match demands[node].output {
                Some(index) if !(collective.reduces() && demands[node].is_relayed) => chunk(Buffer::Output, index),
                _ => schedule.new_partial(nodes[node].rank),
            };
            homes[node] = Home { round: round_after(ready, collective.reduces() && !is_finished), span };
        }
        // When each chunk of the output is written, and which node is then made, if any is.
        let written = |node: usize| match homes[node] {
            Home { round, span } if span.buffer == Buffer::Output => (round, Some(node)),
            Home { round, .. } => (round_after(round, collective.reduces()), None),
        };

        let mut saved = HashMap::new();
        for &PendingFold { node, ref operands } in &tasks {
            let Home { round, span: into } = homes[node];
            let rank = nodes[node].rank;
            let mut sources = Vec::with_capacity(operands.len());
            for &operand in operands {
                let owner = nodes[operand].rank;
                let mut from = homes[operand].span;
                // Collectives that only copy overwrite their input with itself.
                if from.buffer == Buffer::Input && collective.reduces() {
                    let shift = if collective == Collective::ReduceScatter { owner * cuts } else { 0 };
                    let result = from.start.checked_sub(shift).and_then(|at| self.dataflow.outputs[owner].get(at));
                    let is_lost = result
                        .map(|&result| written(result))
                        .is_some_and(|(when, maker)| when < round || when == round && maker != Some(node));
                    if is_lost {
                        from = *saved.entry(operand).or_insert_with(|| schedule.save(owner, from));
                    }
                }
                if owner != rank {
                    schedule.round(owner, round).sends.push(Send { from, peer: rank });
                }
                sources.push(if owner == rank { Source::Local(from) } else { Source::Peer(owner) });
            }
            schedule.round(rank, round).folds.push(Fold { into, sources });
        }
        for (rank, outputs) in self.dataflow.outputs.iter().enumerate() {
            for (index, &node) in outputs.iter().enumerate() {
                if let (round, None) = written(node) {
                    let into = chunk(Buffer::Output, index);
                    let sources = vec![Source::Local(homes[node].span)];
                    schedule.round(rank, round).folds.push(Fold { into, sources });
                }
            }
        }
        schedule.rounds.into_iter().map(|rounds| Plan { rounds: rounds.into_values().collect(), cuts }).collect()
    }
}

/// How many chunks of [`Buffer::Partial`] a plan needs.
pub fn partial_chunks(plan: &Plan) -> usize {
    let written = plan.rounds.iter().flat_map(|round| &round.folds).map(|fold| fold.into);
    written.filter(|span| span.buffer == Buffer::Partial).map(|span| span.start + 1).max().unwrap_or(0)
}

/// Works back from the outputs. A chain of sums becomes one fold, which reads its messages where they arrive.
fn find_tasks(Dataflow { nodes, outputs }: &Dataflow) -> (Vec<Demand>, Vec<PendingFold>) {
    let mut demands = vec![Demand::default(); nodes.len()];
    for (index, &node) in outputs.iter().flat_map(|chunks| chunks.iter().enumerate()) {
        demands[node] = Demand { uses: 1, output: Some(index), ..Demand::default() };
    }
    for node in (0..nodes.len()).rev() {
        match (nodes[node].origin, demands[node]) {
            (_, Demand { uses: 0, .. }) => {}
            (Provenance::Received(sent), Demand { output, is_relayed, .. }) => {
                demands[sent].uses += 1;
                demands[sent].is_relayed |= is_relayed || output.is_none();
            }
            (Provenance::Sum(a, b), _) => [a, b].into_iter().for_each(|operand| demands[operand].uses += 1),
            (Provenance::Input { .. } | Provenance::Garbage(_), _) => {}
        }
    }
    // A fold takes at most one message from each peer.
    let mut tasks = Vec::new();
    let mut last_task_of = vec![None; outputs.len()];
    for node in (0..nodes.len()).rev() {
        let mut pair = match nodes[node].origin {
            _ if demands[node].uses == 0 || demands[node].is_merged => continue,
            Provenance::Input { .. } | Provenance::Garbage(_) => continue,
            Provenance::Received(sent) => {
                tasks.push(PendingFold { node, operands: vec![sent] });
                continue;
            }
            Provenance::Sum(a, b) => [a, b],
        };
        let mut operands = Vec::new();
        let inner_sum = |demands: &[Demand], operand: usize| match nodes[operand].origin {
            Provenance::Sum(a, b) if demands[operand].uses == 1 => Some([a, b]),
            _ => None,
        };
        while let Some((side, inner)) = (0..2).find_map(|side| Some((side, inner_sum(&demands, pair[side])?))) {
            demands[pair[side]].is_merged = true;
            operands.push(pair[1 - side]);
            pair = inner;
        }
        operands.extend([pair[1], pair[0]]);
        operands.reverse();
        for operand in &mut operands {
            if let Provenance::Received(sent) = nodes[*operand].origin
                && demands[*operand].uses == 1
                && last_task_of[nodes[sent].rank].replace(node) != Some(node)
            {
                demands[*operand].is_merged = true;
                *operand = sent;
            }
        }
        tasks.push(PendingFold { node, operands });
    }
    tasks.reverse();
    (demands, tasks)
}

impl Schedule {
    fn round(&mut self, rank: usize, number: usize) -> &mut Round {
        self.rounds[rank].entry(number).or_insert(Round { reduces: number.is_multiple_of(2), ..Round::default() })
    }

    fn new_partial(&mut self, rank: usize) -> Span {
        self.partials[rank] += 1;
        chunk(Buffer::Partial, self.partials[rank] - 1)
    }

    fn save(&mut self, rank: usize, input: Span) -> Span {
        let into = self.new_partial(rank);
        self.round(rank, 0).folds.push(Fold { into, sources: vec![Source::Local(input)] });
        into
    }
}

fn chunk(buffer: Buffer, index: usize) -> Span {
    Span { buffer, start: index, count: 1 }
}
