//! Runs a program without its data, which pairs up the messages and finds deadlocks.
//!
//! A send never waits here. That is no assumption about the executor: lowering puts both ends of each message in one
//! round, so whatever ends here also ends there, with the smallest of buffers.

use std::collections::{HashMap, VecDeque};

use super::program::{Flaw, Program, Step, StepId};

/// A step that has run. The numbers are those of earlier events.
pub struct Event<'a> {
    pub id: StepId,
    pub step: &'a Step,
    pub previous: Option<usize>,
    pub awaited: Option<usize>,
    pub sender: Option<usize>,
}

impl Event<'_> {
    pub fn causes(&self) -> impl Iterator<Item = usize> {
        [self.previous, self.awaited, self.sender].into_iter().flatten()
    }
}

/// The sender, the receiver and the channel.
type Route = (usize, usize, usize);

struct Run<'a> {
    program: &'a Program,
    events: Vec<Event<'a>>,
    /// The events of each rank's blocks.
    done: Vec<Vec<Vec<usize>>>,
    in_flight: HashMap<Route, VecDeque<usize>>,
    waiting: HashMap<Wait, Vec<(usize, usize)>>,
    runnable: VecDeque<(usize, usize)>,
}

#[derive(PartialEq, Eq, Hash)]
enum Wait {
    Step(StepId),
    Message(Route),
}

/// Returns the steps that could run, and whether that was all. The program must keep [`super::rules`].
pub fn run(program: &Program) -> (Vec<Event<'_>>, Result<(), Flaw>) {
    let mut run = Run {
        program,
        events: Vec::with_capacity(program.steps()),
        done: program.ranks.iter().map(|rank| vec![Vec::new(); rank.blocks.len()]).collect(),
        in_flight: HashMap::new(),
        waiting: HashMap::new(),
        runnable: blocks(program).collect(),
    };
    while let Some(block) = run.runnable.pop_front() {
        while let Some((id, step)) = run.next_step(block) {
            if let Some(wait) = run.obstacle(id, step) {
                run.waiting.entry(wait).or_default().push(block);
                break;
            }
            run.perform(id, step);
        }
    }
    let ending = run.check_lengths().and_then(|()| run.check_finished());
    (run.events, ending)
}

fn blocks(program: &Program) -> impl Iterator<Item = (usize, usize)> {
    program.ranks.iter().enumerate().flat_map(|(id, rank)| (0..rank.blocks.len()).map(move |block| (id, block)))
}

impl<'a> Run<'a> {
    fn next_step(&self, (rank, block): (usize, usize)) -> Option<(StepId, &'a Step)> {
        let id = StepId { rank, block, step: self.done[rank][block].len() };
        self.program.block(id).steps.get(id.step).map(|step| (id, step))
    }

    fn inbound(&self, id: StepId, step: &Step) -> Option<Route> {
        let block = self.program.block(id);
        block.receives_from.filter(|_| step.kind.receives()).map(|peer| (peer, id.rank, block.channel))
    }

    fn obstacle(&self, id: StepId, step: &Step) -> Option<Wait> {
        match step.awaits {
            Some((block, step)) if self.done[id.rank][block].len() <= step => {
                Some(Wait::Step(StepId { block, step, ..id }))
            }
            _ => {
                let is_empty = |route: &Route| self.in_flight.get(route).is_none_or(VecDeque::is_empty);
                self.inbound(id, step).filter(is_empty).map(Wait::Message)
            }
        }
    }

    fn perform(&mut self, id: StepId, step: &'a Step) {
        let number = self.events.len();
        let block = self.program.block(id);
        let sender = self.inbound(id, step).and_then(|route| self.in_flight.get_mut(&route)?.pop_front());
        let done = &mut self.done[id.rank];
        let awaited = step.awaits.map(|(block, step)| done[block][step]);
        self.events.push(Event { id, step, previous: done[id.block].last().copied(), awaited, sender });
        done[id.block].push(number);
        if let Some(peer) = block.sends_to.filter(|_| step.kind.sends()) {
            let route = (id.rank, peer, block.channel);
            self.in_flight.entry(route).or_default().push_back(number);
            self.wake(Wait::Message(route));
        }
        if step.is_awaited {
            self.wake(Wait::Step(id));
        }
    }

    fn wake(&mut self, wait: Wait) {
        self.runnable.extend(self.waiting.remove(&wait).into_iter().flatten());
    }

    fn check_lengths(&self) -> Result<(), Flaw> {
        for Event { id, step, sender, .. } in &self.events {
            if let Some(sender) = sender.map(|sender| &self.events[sender])
                && sender.step.count != step.count
            {
                let (expected, sent) = (step.count, sender.step.count);
                return Err(id.flaw(format!("it receives {expected} chunks, but {} sends {sent}", sender.id)));
            }
        }
        Ok(())
    }

    fn check_finished(&self) -> Result<(), Flaw> {
        if let Some(stuck) = blocks(self.program).find_map(|block| self.next_step(block)) {
            return Err(self.explain_deadlock(stuck));
        }
        let Some((&unread, route)) = self.in_flight.iter().filter_map(|(key, sent)| Some((sent.front()?, key))).min()
        else {
            return Ok(());
        };
        let (_, peer, channel) = route;
        Err(self.events[unread].id.flaw(format!("rank {peer} never receives what it sends on channel {channel}")))
    }

    /// Follows the waits to one that can never end, or around a cycle.
    fn explain_deadlock(&self, (mut id, mut step): (StepId, &'a Step)) -> Flaw {
        let sender = |(rank, block): (usize, usize)| {
            let own = &self.program.ranks[rank].blocks[block];
            let sends_more = own.steps[self.done[rank][block].len()..].iter().any(|step| step.kind.sends());
            own.sends_to.filter(|_| sends_more).map(|peer| ((rank, peer, own.channel), block))
        };
        let senders: HashMap<Route, usize> = blocks(self.program).filter_map(sender).collect();
        let mut seen = HashMap::new();
        loop {
            let (what, blocker) = match self.obstacle(id, step).expect("it would have run") {
                Wait::Step(awaited) => {
                    (format!("block {}, step {}", awaited.block, awaited.step), { Some((awaited.rank, awaited.block)) })
                }
                Wait::Message(route @ (peer, _, channel)) => (
                    format!("a message from rank {peer} on channel {channel}"),
                    senders.get(&route).map(|&block| (peer, block)),
                ),
            };
            let Some(next) = blocker.and_then(|block| self.next_step(block)) else {
                return id.flaw(format!("deadlock: it waits for {what}, which is never sent"));
            };
            let visited = seen.len();
            if let Some(first) = seen.insert(id, visited) {
                let blocker = next.0;
                let blocks = visited - first;
                return id.flaw(format!(
                    "deadlock: it waits for {what}, but {blocker} is stuck too, in a cycle of {blocks} waits"
                ));
            }
            (id, step) = next;
        }
    }
}
