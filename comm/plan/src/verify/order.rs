//! Runs a program without its data, which pairs up messages, signals and packets, and finds deadlocks.
//!
//! A block that waits stops altogether here, but its events get only the edges that its threads really have. So the run
//! finds every deadlock, and hides no race.
//!
//! A send never waits here. That is no assumption about the executor: lowering puts both ends of each message in one
//! round, so whatever ends here also ends there, with the smallest of buffers.

use std::collections::VecDeque;
use std::mem::take;

use foldhash::{HashMap, HashMapExt};

use super::events::{Edge, Effect, StepEvent, StepEvents};
use super::unroll::{RoundAction, Unrolled};
use crate::ir::{Action, Counter, CounterKind, CounterUse, Encoding, Flaw, Operand, Program, StepId, Transfer};

/// A rank, and a block of it.
type BlockId = (usize, usize);

/// A rank, one of its scratch chunks, and a piece of that.
type PacketId = (usize, usize, usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Dependency {
    Step(StepId),
    Counter(Counter),
    Packet(PacketId),
    Barrier { rank: usize, id: usize },
}

/// How far a block is in a call.
#[derive(Clone, Default)]
struct Cursor {
    task: usize,
    joins: usize,
    /// The last event that all its threads have waited for, and the events since.
    joined: Option<usize>,
    unjoined: Vec<usize>,
    /// The last event of each thread that has acted alone.
    threads: Vec<Option<usize>>,
    /// The event of each step, in a two-sided program.
    steps: Vec<usize>,
    /// The event in which the last block arrived at the barrier where this one waits.
    opened_barrier: Option<usize>,
}

#[derive(Default)]
struct Count {
    /// The signals that nothing has waited for yet. A semaphore starts with some that have no event.
    unused: VecDeque<Option<(usize, bool)>>,
    initial: usize,
    last_wait: Option<usize>,
    /// What a port has yet to finish.
    queued: Vec<usize>,
}

struct Run<'a> {
    program: &'a Program,
    unrolled: &'a Unrolled<'a>,
    events: StepEvents<'a>,
    call: usize,
    cursors: Vec<Vec<Cursor>>,
    counts: HashMap<Counter, Count>,
    /// The events that have written them in this call.
    packets: HashMap<PacketId, usize>,
    /// The blocks that have arrived at a barrier.
    arrivals: HashMap<Dependency, Vec<usize>>,
    waiting: HashMap<Dependency, Vec<BlockId>>,
    runnable: VecDeque<BlockId>,
}

/// Returns what could run, and whether that was all.
pub fn run<'a>(program: &'a Program, unrolled: &'a Unrolled<'a>) -> (StepEvents<'a>, Result<(), Flaw>) {
    let (events, cursors, counts, packets, arrivals, waiting, runnable) = Default::default();
    let mut run = Run { program, unrolled, events, call: 0, cursors, counts, packets, arrivals, waiting, runnable };
    run.events.list.reserve(unrolled.calls * unrolled.tasks.iter().flatten().map(Vec::len).sum::<usize>());
    let ending = (0..unrolled.calls).try_for_each(|call| {
        run.start_call(call);
        run.finish_call()
    });
    (run.events, ending)
}

fn blocks(program: &Program) -> impl Iterator<Item = BlockId> {
    program.ranks.iter().enumerate().flat_map(|(id, rank)| (0..rank.blocks.len()).map(move |block| (id, block)))
}

fn in_sequence(events: impl IntoIterator<Item = usize>) -> impl Iterator<Item = (usize, Edge)> {
    events.into_iter().map(|event| (event, Edge::Sequence))
}

impl<'a> Run<'a> {
    /// All ranks start together here, but no edge says so.
    fn start_call(&mut self, call: usize) {
        self.call = call;
        self.cursors.resize(self.program.ranks(), Vec::new());
        for (rank, cursors) in self.cursors.iter_mut().enumerate() {
            let last = take(cursors).into_iter().flat_map(|cursor| cursor.unjoined.into_iter().chain(cursor.joined));
            let id = StepId { rank, block: 0, step: 0 };
            let caller = StepEvent { id, call, is_first_round: false, joins: Some(0), effect: Effect::Caller };
            let joined = self.program.one_sided.is_some().then(|| self.events.push(caller, in_sequence(last)));
            cursors.resize(self.program.ranks[rank].blocks.len(), Cursor { joined, ..Cursor::default() });
        }
        self.packets.clear();
        self.runnable = blocks(self.program).collect();
    }

    fn finish_call(&mut self) -> Result<(), Flaw> {
        while let Some(block) = self.runnable.pop_front() {
            while let Some((id, task)) = self.next_task(block) {
                if let Some(wait) = self.obstacle(id, task) {
                    self.waiting.entry(wait).or_default().push(block);
                    break;
                }
                self.perform(id, task)?;
            }
        }
        match blocks(self.program).find_map(|block| self.next_task(block)) {
            Some(stuck) => Err(self.explain_deadlock(stuck)),
            None => self.check_balance(),
        }
    }

    fn remaining_tasks(&self, (rank, block): BlockId) -> &'a [RoundAction<'a>] {
        &self.unrolled.tasks[rank][block][self.cursors[rank][block].task..]
    }

    fn next_task(&self, (rank, block): BlockId) -> Option<(StepId, &'a RoundAction<'a>)> {
        self.remaining_tasks((rank, block)).first().map(|task| (StepId { rank, block, step: task.step }, task))
    }

    fn cursor(&mut self, id: StepId) -> &mut Cursor {
        &mut self.cursors[id.rank][id.block]
    }

    fn initial_count(&self, counter: Counter) -> usize {
        let is_semaphore = counter.kind == CounterKind::Semaphore;
        if is_semaphore { self.program.ranks[counter.to].semaphores[counter.number] } else { 0 }
    }

    fn count(&mut self, counter: Counter) -> &mut Count {
        let initial = self.initial_count(counter);
        let new = || Count { unused: vec![None; initial].into(), initial, ..Count::default() };
        self.counts.entry(counter).or_insert_with(new)
    }

    fn inbound(&self, id: StepId, transfer: &Transfer) -> Option<Counter> {
        let block = self.program.block(id);
        let from = block.receives_from.filter(|_| transfer.receives)?;
        Some(Counter { kind: CounterKind::Messages, from, to: id.rank, number: block.channel })
    }

    fn outbound(&self, id: StepId, transfer: &Transfer) -> Option<Counter> {
        let block = self.program.block(id);
        let to = block.sends_to.filter(|_| transfer.sends)?;
        Some(Counter { kind: CounterKind::Messages, from: id.rank, to, number: block.channel })
    }

    /// A task with packets has one piece at most.
    fn packets_in(
        &self,
        rank: usize,
        task: &RoundAction,
        operands: &'a [Operand],
        encoding: Encoding,
    ) -> impl Iterator<Item = (Operand, PacketId)> + use<'a> {
        let pieces = &self.unrolled.pieces;
        let first = task.pieces.clone().next();
        operands.iter().filter(move |operand| operand.encoding == encoding).filter_map(move |&operand| {
            let (chunk, piece) = pieces.locate(operand, first?);
            Some((chunk, (chunk.peer.unwrap_or(rank), chunk.place.chunk, piece)))
        })
    }

    fn obstacle(&self, id: StepId, task: &RoundAction<'a>) -> Option<Dependency> {
        if let Some((block, step)) = self.program.block(id).steps[id.step].awaits
            && self.cursors[id.rank][block].steps.len() <= step
        {
            return Some(Dependency::Step(StepId { block, step, ..id }));
        }
        let if_zero = |counter: Counter| {
            let count = self.counts.get(&counter).map_or_else(|| self.initial_count(counter), |its| its.unused.len());
            (count == 0).then_some(Dependency::Counter(counter))
        };
        match task.action? {
            Action::Transfer(transfer) => self.inbound(id, transfer).and_then(if_zero).or_else(|| {
                let mut polled = self.packets_in(id.rank, task, &transfer.sources, Encoding::Packets);
                polled
                    .find(|(_, packet)| !self.packets.contains_key(packet))
                    .map(|(_, packet)| Dependency::Packet(packet))
            }),
            Action::Wait(CounterUse { counter, .. }) => if_zero(*counter),
            Action::Leave(barrier) if self.cursors[id.rank][id.block].opened_barrier.is_none() => {
                Some(Dependency::Barrier { rank: id.rank, id: barrier.id })
            }
            _ => None,
        }
    }

    fn perform(&mut self, id: StepId, task: &RoundAction<'a>) -> Result<(), Flaw> {
        let step = &self.program.block(id).steps[id.step];
        let awaited = step.awaits.map(|(block, step)| (self.cursors[id.rank][block].steps[step], Edge::Dependency));
        match task.action {
            Some(Action::Transfer(transfer)) => self.transfer(id, task, transfer, awaited)?,
            Some(&Action::Signal(CounterUse { counter, thread, is_relaxed })) => {
                let mut signal = self.in_block(id, task, Some(thread), Effect::Signal(counter), None);
                if counter.kind == CounterKind::PortChannel {
                    signal = self.drain_port(id, task, counter, signal);
                }
                self.raise(counter, signal, is_relaxed);
            }
            Some(&Action::Wait(CounterUse { counter, thread, is_relaxed })) => {
                let signal = self.count(counter).unused.pop_front().flatten();
                let cause = signal.map(|(signal, was_relaxed)| match counter.kind {
                    CounterKind::Semaphore => (signal, Edge::Dependency),
                    _ if is_relaxed || was_relaxed => (signal, Edge::RelaxedSignal),
                    _ => (signal, Edge::Signal),
                });
                let wait = self.in_block(id, task, Some(thread), Effect::Wait(counter), cause);
                self.count(counter).last_wait = Some(wait);
            }
            Some(&Action::Flush(CounterUse { counter, thread, .. })) => {
                let request = self.in_block(id, task, Some(thread), Effect::Flush(counter), None);
                let drained = self.drain_port(id, task, counter, request);
                self.in_block(id, task, Some(thread), Effect::None, Some((drained, Edge::Flush)));
            }
            Some(Action::Join) => {
                let unjoined = take(&mut self.cursor(id).unjoined);
                self.in_block(id, task, None, Effect::None, in_sequence(unjoined));
                self.join_at_last_event(id);
            }
            Some(Action::Arrive(barrier)) => self.arrive(id, task, barrier.id, barrier.blocks),
            Some(Action::Leave(_)) => {
                let opened = self.cursor(id).opened_barrier.take();
                self.in_block(id, task, None, Effect::None, opened.map(|event| (event, Edge::Dependency)));
                self.join_at_last_event(id);
            }
            Some(Action::Pipeline(_)) | None => drop(self.in_block(id, task, None, Effect::None, awaited)),
        }
        self.cursor(id).task += 1;
        if self.program.one_sided.is_none() {
            let event = self.join_at_last_event(id);
            self.cursor(id).steps.push(event);
            if step.is_awaited {
                self.wake(Dependency::Step(id));
            }
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        id: StepId,
        task: &RoundAction<'a>,
        transfer: &'a Transfer,
        awaited: Option<(usize, Edge)>,
    ) -> Result<(), Flaw> {
        let message = self.inbound(id, transfer).and_then(|counter| self.count(counter).unused.pop_front()?);
        let polled = self.packets_in(id.rank, task, &transfer.sources, Encoding::Packets);
        let polled: Vec<_> = polled.map(|(_, packet)| (self.packets[&packet], Edge::Packet)).collect();
        let causes = awaited.into_iter().chain(message.map(|(sender, _)| (sender, Edge::Message))).chain(polled);
        let effect = Effect::Transfer(transfer, task.pieces.clone());
        let event = match transfer.port {
            None => self.in_block(id, task, None, effect, causes),
            Some(CounterUse { counter, thread, .. }) => {
                let request = self.in_block(id, task, Some(thread), Effect::Request(counter), None);
                let copy = self.in_port(id, task, effect, causes.chain(in_sequence([request])));
                self.count(counter).queued.push(copy);
                copy
            }
        };

        let program = self.program;
        if let Some(sender) = message.map(|(sender, _)| &self.events.list[sender])
            && let Effect::Transfer(Transfer { count: sent, .. }, _) = sender.effect
            && *sent != transfer.count
        {
            let expected = transfer.count;
            let sender = program.place(sender.id);
            return Err(program.flaw(id, format!("it receives {expected} chunks, but {sender} sends {sent}")));
        }
        let mut unpolled = self.packets_in(id.rank, task, &transfer.sources, Encoding::UnpolledPackets);
        if let Some((chunk, _)) = unpolled.find(|(_, packet)| !self.packets.contains_key(packet)) {
            return Err(program.flaw(id, format!("race: it may send {chunk} before this call has put packets there")));
        }
        for (chunk, packet) in self.packets_in(id.rank, task, &transfer.destinations, Encoding::Packets) {
            if let Some(other) = self.packets.insert(packet, event) {
                let other = program.place(self.events.list[other].id);
                let text = format!("race: it writes packets to {chunk}, and so does {other} in the same call");
                return Err(program.flaw(id, text));
            }
            self.wake(Dependency::Packet(packet));
        }
        self.outbound(id, transfer).into_iter().for_each(|counter| self.raise(counter, event, false));
        Ok(())
    }

    fn arrive(&mut self, id: StepId, task: &RoundAction, barrier: usize, blocks: usize) {
        let wait = Dependency::Barrier { rank: id.rank, id: barrier };
        let arrivals = self.arrivals.entry(wait).or_default();
        arrivals.push(id.block);
        if arrivals.len() == blocks {
            let arrivals = take(arrivals);
            let joined = arrivals.iter().filter_map(|&block| self.cursors[id.rank][block].joined);
            let causes: Vec<_> = joined.map(|event| (event, Edge::Dependency)).collect();
            let opening = self.in_block(id, task, None, Effect::None, causes);
            arrivals.into_iter().for_each(|block| self.cursors[id.rank][block].opened_barrier = Some(opening));
            self.wake(wait);
        }
    }

    /// An event of one thread, or of all threads without their waiting for each other.
    fn in_block(
        &mut self,
        id: StepId,
        task: &RoundAction,
        thread: Option<usize>,
        effect: Effect<'a>,
        causes: impl IntoIterator<Item = (usize, Edge)>,
    ) -> usize {
        let number = self.events.list.len();
        let cursor = &mut self.cursors[id.rank][id.block];
        let previous = thread.and_then(|thread| {
            cursor.threads.resize(cursor.threads.len().max(thread + 1), None);
            cursor.threads[thread].replace(number)
        });
        cursor.unjoined.push(number);
        let event =
            StepEvent { id, call: self.call, is_first_round: task.is_first_round, joins: Some(cursor.joins), effect };
        self.events.push(event, in_sequence(cursor.joined.into_iter().chain(previous)).chain(causes))
    }

    /// Neither the block nor the end of the call waits for such an event.
    fn in_port(
        &mut self,
        id: StepId,
        task: &RoundAction,
        effect: Effect<'a>,
        causes: impl IntoIterator<Item = (usize, Edge)>,
    ) -> usize {
        let event = StepEvent { id, call: self.call, is_first_round: task.is_first_round, joins: None, effect };
        self.events.push(event, causes)
    }

    /// Returns the event in which the port has done all that came before the request.
    fn drain_port(&mut self, id: StepId, task: &RoundAction, port: Counter, request: usize) -> usize {
        let queued = take(&mut self.count(port).queued);
        let drained = self.in_port(id, task, Effect::None, in_sequence(queued.into_iter().chain([request])));
        self.count(port).queued.push(drained);
        drained
    }

    fn join_at_last_event(&mut self, id: StepId) -> usize {
        let last = self.events.list.len() - 1;
        let cursor = self.cursor(id);
        cursor.joined = Some(last);
        cursor.joins += 1;
        cursor.unjoined.clear();
        cursor.threads.clear();
        last
    }

    fn raise(&mut self, counter: Counter, event: usize, is_relaxed: bool) {
        self.count(counter).unused.push_back(Some((event, is_relaxed)));
        self.wake(Dependency::Counter(counter));
    }

    fn wake(&mut self, wait: Dependency) {
        self.runnable.extend(self.waiting.remove(&wait).into_iter().flatten());
    }

    /// A count that drifts would pair the waits of a later call with other signals.
    fn check_balance(&self) -> Result<(), Flaw> {
        let culprit = |(&counter, count): (&Counter, &Count)| match count.unused.get(count.initial) {
            Some(signal) => Some((signal.as_ref()?.0, counter, true)),
            None => Some((count.last_wait.filter(|_| count.unused.len() < count.initial)?, counter, false)),
        };
        let first = self.counts.iter().filter_map(culprit).min_by_key(|(event, ..)| *event);
        let Some((event, counter, is_surplus)) = first else { return Ok(()) };
        let text = match counter.kind {
            CounterKind::Messages => format!("rank {} never receives what it sends on {counter}", counter.to),
            _ if is_surplus => format!("unbalanced: a call has more signals than waits on {counter}"),
            _ => format!("unbalanced: a call has more waits than signals on {counter}"),
        };
        Err(self.program.flaw(self.events.list[event].id, text))
    }

    /// For each wait that could end, a block that has yet to end it.
    fn providers(&self) -> HashMap<Dependency, BlockId> {
        let mut providers = HashMap::new();
        for (rank, block) in blocks(self.program) {
            let next = self.next_task((rank, block)).and_then(|(_, task)| task.action);
            let mut provide = |wait| providers.extend([(wait, (rank, block))]);
            for task in self.remaining_tasks((rank, block)) {
                match task.action {
                    Some(Action::Transfer(transfer)) => {
                        let counter = self.outbound(StepId { rank, block, step: task.step }, transfer);
                        counter.map(Dependency::Counter).into_iter().for_each(&mut provide);
                        let packets = self.packets_in(rank, task, &transfer.destinations, Encoding::Packets);
                        packets.for_each(|(_, packet)| provide(Dependency::Packet(packet)));
                    }
                    Some(Action::Signal(signal)) => provide(Dependency::Counter(signal.counter)),
                    Some(Action::Arrive(barrier)) if next != Some(&Action::Leave(*barrier)) => {
                        provide(Dependency::Barrier { rank, id: barrier.id });
                    }
                    _ => {}
                }
            }
        }
        providers
    }

    /// Follows the waits to one that can never end, or around a cycle.
    fn explain_deadlock(&self, (mut id, mut task): (StepId, &'a RoundAction<'a>)) -> Flaw {
        let providers = self.providers();
        let mut seen = HashMap::new();
        loop {
            let wait = self.obstacle(id, task).expect("it would have run");
            let provider = match wait {
                Dependency::Step(awaited) => Some((awaited.rank, awaited.block)),
                _ => providers.get(&wait).copied(),
            };
            let (what, never) = match wait {
                Dependency::Step(awaited) => (self.program.place_in_rank(awaited), "never runs"),
                Dependency::Counter(counter) if counter.kind == CounterKind::Messages => {
                    (format!("a message from rank {} on {counter}", counter.from), "is never sent")
                }
                Dependency::Counter(counter) => (format!("a signal on {counter}"), "is never sent"),
                Dependency::Packet((_, chunk, _)) => (format!("packets in scratch chunk {chunk}"), "are never written"),
                Dependency::Barrier { id, .. } => (format!("barrier {id}"), "another block passes less often"),
            };
            let Some(next) = provider.and_then(|block| self.next_task(block)) else {
                return self.program.flaw(id, format!("deadlock: it waits for {what}, which {never}"));
            };
            let visited = seen.len();
            if let Some(first) = seen.insert(id, visited) {
                let blocker = self.program.place(next.0);
                let waits = visited - first;
                let text =
                    format!("deadlock: it waits for {what}, but {blocker} is stuck too, in a cycle of {waits} waits");
                return self.program.flaw(id, text);
            }
            (id, task) = next;
        }
    }
}
