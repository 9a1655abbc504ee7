//! Runs plans on host memory, in the calling thread.
//!
//! Ranks that disagree may follow different plans, and then wait for each other with no frame between them to show
//! it. So every call also sends its label to the next rank at once, and ends only when it has seen that of the rank
//! before. If any two ranks differ, two neighbours do, and the one that notices tells the rest.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use rsrun_kernels::host::{self, Operand};
use rsrun_plan::{Buffer, Fold, Round, Send, Source, Span};
use rsrun_sys::record::Kind;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::label::Label;
use super::plan_cache::{CachedPlan, PlanCache, PlanChoice};
use super::stopwatch::Stopwatch;
use super::subgroup::Subgroup;
use crate::algorithm_files::Imported;
use crate::tracer::Tracer;
use crate::transport::listener::padded;
use crate::transport::{Connections, Fault, Link, LinkSet, Purpose};
use crate::{Call, Collective, Direction, Factor, Operator};

const SHARED_VALUE_BYTES: usize = 1024;
/// A worker's links are never in shared memory, whose rings limit the window.
const WORKER_WINDOW: usize = 1 << 20;

type Faultable<T> = Result<T, Fault>;

/// For blocks of different lengths: where each block of the input and of the output starts, and where the last ends.
pub type Bounds = [Vec<usize>; 2];

pub struct Collectives {
    pub plan_cache: PlanCache,
    engine: Engine,
}

struct Engine {
    link_set: LinkSet,
    stopwatch: Stopwatch,
    timeout: Option<Duration>,
    /// Whether partial results have the call's type. They then lose bits, but take no more of the network than inputs.
    rounds_partials: bool,
    /// Of an average.
    divisor: f64,
    calls: u64,
    /// The last call in which each peer was heard.
    heard: Vec<u64>,
    partials: Vec<u8>,
    scaled_inputs: Vec<u8>,
    // These are kept only for their capacity.
    open_sends: Vec<usize>,
    open_folds: Vec<usize>,
    operands: Vec<Operand>,
}

/// One call, and the slice of its chunks that is being worked on.
struct CallSlice<'a> {
    call: &'a Call,
    label: Label,
    bounds: Option<&'a Bounds>,
    cached: &'a CachedPlan,
    chunk: usize,
    slice: usize,
    offset: usize,
    partials: usize,
    has_wide_partials: bool,
    scaled_inputs: Option<usize>,
}

impl CallSlice<'_> {
    /// The slice of a chunk, and its length. Empty chunks are sent once, so that their labels are compared.
    fn piece(&self, span: Span) -> Option<(Operand, usize)> {
        let (start, length) = self.extent(span);
        let size = self.call.data_type.size();
        let count = length.saturating_sub(self.offset).min(self.slice);
        let address = match (span.buffer, self.scaled_inputs) {
            (Buffer::Partial, _) => self.partials + span.start * self.slice * host::partial_size(self.call.data_type),
            (Buffer::Input, Some(scaled)) => scaled + span.start * self.slice * size,
            (Buffer::Input, None) => self.call.input + (start + self.offset) * size,
            (Buffer::Output, _) => self.call.output + (start + self.offset) * size,
        };
        // An empty buffer may be null, which a slice may not.
        let address = if count == 0 { 1 } else { address };
        let is_partial = span.buffer == Buffer::Partial && self.has_wide_partials;
        (count > 0 || self.offset == 0).then_some((Operand { address, is_partial }, count))
    }

    fn extent(&self, Span { buffer, start: index, .. }: Span) -> (usize, usize) {
        match self.bounds.map(|bounds| &bounds[usize::from(buffer == Buffer::Output)]) {
            Some(bounds) => (bounds[index], bounds[index + 1] - bounds[index]),
            None if self.cached.plan.cuts * self.chunk == self.call.count => (index * self.chunk, self.chunk),
            None => (index * self.chunk, self.call.count.saturating_sub(index * self.chunk).min(self.chunk)),
        }
    }

    /// `buffer` is the input for what goes to the peer, and the output for what comes from it.
    fn label_with(&self, peer: usize, buffer: Buffer) -> Label {
        let mut label = self.label;
        if label.is_uneven() {
            label.count = self.extent(Span { buffer, start: peer, count: 1 }).1 as u64;
        }
        label
    }
}

impl Collectives {
    pub fn new(connections: Arc<Connections>, purpose: Purpose, files: Vec<Imported>) -> Collectives {
        let plan_cache = PlanCache::new(Subgroup::of_all(&connections), files);
        let engine = Engine {
            rounds_partials: false,
            divisor: connections.layout.ranks() as f64,
            heard: vec![0; connections.layout.ranks()],
            timeout: connections.limits.timeout,
            stopwatch: Stopwatch::new(connections.tracer.clone()),
            link_set: LinkSet::new(connections, purpose),
            calls: 0,
            partials: Vec::new(),
            scaled_inputs: Vec::new(),
            open_sends: Vec::new(),
            open_folds: Vec::new(),
            operands: Vec::new(),
        };
        Collectives { plan_cache, engine }
    }

    /// For a thread that does a part of the GPUs' calls, together with its like on other nodes.
    pub fn for_worker(connections: Arc<Connections>, thread: u8, members: Vec<usize>, tracer: Tracer) -> Collectives {
        let plan_cache =
            PlanCache::new(Subgroup { window: WORKER_WINDOW, ..Subgroup::new(members, &connections) }, Vec::new());
        let Collectives { engine, .. } = Collectives::new(connections, Purpose::Worker(thread), Vec::new());
        let stopwatch = Stopwatch::of_arrivals(tracer);
        Collectives { plan_cache, engine: Engine { stopwatch, timeout: None, rounds_partials: true, ..engine } }
    }

    pub fn set_divisor(&mut self, divisor: f64) {
        self.engine.divisor = divisor;
    }

    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.engine.timeout = timeout;
    }

    pub fn calls(&self) -> u64 {
        self.engine.calls
    }

    /// Gives every rank each rank's value, which must be small.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> crate::Result<Vec<T>> {
        let own: [u8; SHARED_VALUE_BYTES] = padded(value);
        let mut all = vec![0u8; own.len() * self.plan_cache.group.members.len()];
        let call = Call::on_bytes(Collective::AllGather, own.as_ptr() as usize, all.as_mut_ptr() as usize, own.len());
        // SAFETY: both buffers have the sizes that an all-gather needs.
        unsafe { self.run_untraced(&call, Label::of_call(&call), None) }?;
        all.chunks(own.len()).map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
    }

    /// Leaves the library's own calls out of the numbers that the program sees. All ranks must do so together.
    pub fn set_calls(&mut self, calls: u64) {
        self.engine.calls = calls;
        self.engine.heard.fill(0);
    }

    /// With `bounds`, the call's count is that of the longest block.
    ///
    /// # Safety
    /// The buffers must be valid host memory. They may overlap only as in NCCL's in-place calls.
    pub unsafe fn run(&mut self, call: &Call, label: Label, bounds: Option<&Bounds>) -> crate::Result<()> {
        self.engine.stopwatch.begin(label.operation(), call.count * call.data_type.size());
        // SAFETY: as the caller promises.
        let outcome = unsafe { self.run_untraced(call, label, bounds) };
        self.engine.stopwatch.end(outcome.is_ok());
        outcome
    }

    /// # Safety
    /// As for [`Collectives::run`].
    pub unsafe fn run_untraced(&mut self, call: &Call, mut label: Label, bounds: Option<&Bounds>) -> crate::Result<()> {
        let engine = &mut self.engine;
        engine.link_set.check()?;
        engine.calls += 1;
        label.sequence |= engine.calls;
        let question = (call.collective, call.count, call.data_type, bounds.is_none());
        let PlanChoice { cached, chunk, slice } = self.plan_cache.choose(question);
        let (chunk, slice) = (*chunk, *slice.min(chunk));
        let has_wide_partials = call.collective.reduces() && !engine.rounds_partials;
        let mut task = CallSlice {
            call,
            label,
            bounds,
            cached,
            chunk,
            slice,
            offset: 0,
            partials: 0,
            has_wide_partials,
            scaled_inputs: None,
        };
        if cached.partial_chunks > 0 {
            let bytes = cached.partial_chunks * slice * host::partial_size(call.data_type);
            task.partials = room(&mut engine.partials, bytes);
        }
        if call.collective.reduces() {
            let chunks = cached.input_chunks;
            task.scaled_inputs =
                call.reduction.factor.map(|_| room(&mut engine.scaled_inputs, chunks * slice * call.data_type.size()));
        }
        engine.perform(&mut task).map_err(|fault| engine.link_set.fail(fault, &label))
    }
}

/// Fresh zeros cost nothing until they are touched, and a rank touches only the chunks that it relays.
fn room(buffer: &mut Vec<u8>, bytes: usize) -> usize {
    if buffer.len() < bytes {
        *buffer = vec![0; bytes];
    }
    buffer.as_mut_ptr() as usize
}

// The methods below rely on the promise made to `Collectives::run`, and on a plan staying within its buffers.
impl Engine {
    fn perform(&mut self, task: &mut CallSlice) -> Faultable<()> {
        let cached = task.cached;
        // A peer may be waiting for us to dial, whatever it thinks the call is.
        cached.peers.iter().try_for_each(|&peer| self.link_set.open(peer, Direction::Send))?;
        if let Some(next) = cached.greeted {
            let greeting = task.label.encode(true);
            let mut is_sent = false;
            self.repeat(task, |engine| {
                let send = |link: &mut dyn Link| Ok(link.send(greeting, &[], false)?.then_some(()));
                is_sent = is_sent || engine.link_set.attempt(next, Direction::Send, send)?.is_some();
                Ok(is_sent)
            })?;
        }
        loop {
            scale_inputs(task);
            task.scaled_inputs.inspect(|_| self.stopwatch.skip_lap());
            cached.plan.rounds.iter().try_for_each(|round| self.run_round(task, round))?;
            task.offset += task.slice;
            if task.offset >= task.chunk {
                break;
            }
        }
        if let Some(previous) = cached.previous.filter(|&previous| self.heard[previous] != self.calls) {
            self.repeat(task, |engine| engine.hear(task, previous))?;
        }
        Ok(())
    }

    /// Makes passes until one returns true and all is flushed.
    fn repeat(&mut self, task: &CallSlice, mut pass: impl FnMut(&mut Engine) -> Faultable<bool>) -> Faultable<()> {
        self.link_set.note_progress();
        loop {
            self.link_set.begin_pass();
            if pass(self)? & self.link_set.flush()? {
                return Ok(());
            }
            let is_stalled = self.link_set.pause(self.timeout);
            self.stopwatch.note(Kind::Wait, self.link_set.awaited_peers(), 0);
            if is_stalled? {
                // The cause of a stall may be a peer whose turn has not come: it may be dead, or in another call.
                self.link_set.begin_pass();
                for &peer in &task.cached.sources {
                    self.link_set.refresh(peer);
                    self.hear(task, peer)?;
                }
            }
        }
    }

    fn run_round(&mut self, task: &CallSlice, round: &Round) -> Faultable<()> {
        self.open_sends.extend(0..round.sends.len());
        self.open_folds.extend(0..round.folds.len());
        self.repeat(task, |engine| {
            if !engine.open_sends.is_empty() {
                engine.work_off(
                    |engine| &mut engine.open_sends,
                    |engine, index| engine.send(task, round, round.sends[index]),
                )?;
                engine.link_set.flush()?;
            }
            engine.work_off(
                |engine| &mut engine.open_folds,
                |engine, index| match &round.folds[index] {
                    fold if round.reduces => engine.reduce(task, fold),
                    fold => engine.copy(task, fold),
                },
            )?;
            Ok(engine.open_sends.is_empty() && engine.open_folds.is_empty())
        })
    }

    /// Keeps the items of a list that `attempt` does not finish.
    fn work_off(
        &mut self,
        list: impl Fn(&mut Engine) -> &mut Vec<usize>,
        attempt: impl Fn(&mut Engine, usize) -> Faultable<bool>,
    ) -> Faultable<()> {
        let mut kept = 0;
        for position in 0..list(self).len() {
            let item = list(self)[position];
            if !attempt(self, item)? {
                list(self)[kept] = item;
                kept += 1;
            }
        }
        list(self).truncate(kept);
        Ok(())
    }

    fn send(&mut self, task: &CallSlice, round: &Round, Send { from, peer }: Send) -> Faultable<bool> {
        let Some((Operand { address, is_partial }, count)) = task.piece(from) else { return Ok(true) };
        let size = if is_partial { host::partial_size(task.call.data_type) } else { task.call.data_type.size() };
        // SAFETY: the piece is within its buffer, and no fold writes to it before it is sent.
        let payload = unsafe { slice::from_raw_parts(address as *const u8, count * size) };
        let label = task.label_with(peer, Buffer::Input).encode(false);
        // Two copies beat a loan if they overlap on two CPUs, or if the data is in the cache, as a reduction's is.
        let is_busy = round.sends.len() > 1 || round.receives().next().is_some();
        let may_lend = is_busy && !task.call.collective.reduces();
        let send = |link: &mut dyn Link| Ok(link.send(label, payload, may_lend)?.then_some(()));
        let is_sent = self.link_set.attempt(peer, Direction::Send, send)?.is_some();
        self.stopwatch.note(Kind::Send, [peer], if is_sent { payload.len() } else { 0 });
        Ok(is_sent)
    }

    fn copy(&mut self, task: &CallSlice, fold: &Fold) -> Faultable<bool> {
        let Some((Operand { address: into, .. }, count)) = task.piece(fold.into) else { return Ok(true) };
        let bytes = count * task.call.data_type.size();
        let peer = match fold.sources[0] {
            Source::Peer(peer) => peer,
            Source::Local(span) => {
                if let Some((from, _)) = task.piece(span).filter(|(from, _)| from.address != into) {
                    // SAFETY: both pieces are within their buffers.
                    unsafe { (from.address as *const u8).copy_to(into as *mut u8, bytes) };
                    self.stopwatch.skip_lap();
                }
                return Ok(true);
            }
        };
        if self.payload_bytes(task, peer, [bytes; 2])?.is_none() {
            return Ok(false);
        }
        // SAFETY: the piece is within its buffer, and nothing else in this round uses it.
        let into = unsafe { slice::from_raw_parts_mut(into as *mut u8, bytes) };
        let received = self.link_set.attempt(peer, Direction::Receive, |link| Ok(link.receive(into)?.then_some(())))?;
        Ok(received.inspect(|()| self.stopwatch.payload_is_copied(peer, bytes)).is_some())
    }

    /// Reads the peers' pieces where their links have them.
    fn reduce(&mut self, task: &CallSlice, fold: &Fold) -> Faultable<bool> {
        let Some((into, count)) = task.piece(fold.into) else { return Ok(true) };
        let data_type = task.call.data_type;
        let sizes = [count * data_type.size(), count * host::partial_size(data_type)];
        self.operands.clear();
        for source in &fold.sources {
            match *source {
                Source::Local(span) => self.operands.extend(task.piece(span).map(|(operand, _)| operand)),
                Source::Peer(peer) => {
                    let Some(bytes) = self.payload_bytes(task, peer, sizes)? else { continue };
                    let address = self.link_set.attempt(peer, Direction::Receive, |link| link.view())?;
                    address.inspect(|_| self.stopwatch.payload_is_whole(peer, bytes));
                    self.operands.extend(address.map(|address| Operand { address, is_partial: bytes > sizes[0] }));
                }
            }
        }
        let peers =
            fold.sources.iter().filter_map(|source| if let Source::Peer(peer) = source { Some(*peer) } else { None });
        if self.operands.len() < fold.sources.len() || task.cached.overwrites && !self.open_sends.is_empty() {
            peers.for_each(|peer| self.link_set.hold(peer, Direction::Receive));
            return Ok(false);
        }
        let operator = match task.call.reduction.operator {
            Operator::Average if fold.into.buffer == Buffer::Partial => Operator::Sum,
            operator => operator,
        };
        let divisor = self.divisor;
        // SAFETY: the local pieces are within their buffers, and the lengths of the peers' have been checked.
        unsafe { host::fold(data_type, &host::Fold { operator, sources: &self.operands, into, count, divisor }) };
        self.stopwatch.payloads_are_reduced(peers.clone(), sizes[0]);
        peers.for_each(|peer| self.link_set.release(peer));
        Ok(true)
    }

    /// The length of the peer's next payload, which must be one of `expected`.
    fn payload_bytes(&mut self, task: &CallSlice, peer: usize, expected: [usize; 2]) -> Faultable<Option<usize>> {
        loop {
            match self.check_next_frame(task, peer)? {
                FrameKind::Absent => return Ok(None),
                FrameKind::Greeting => {}
                FrameKind::Payload(bytes) if expected.contains(&bytes) => {
                    self.stopwatch.payload_has_begun(peer);
                    return Ok(Some(bytes));
                }
                FrameKind::Payload(_) => return Err(Fault::Link(peer, nix::errno::Errno::EPROTO)),
            }
        }
    }

    /// Whether the peer is known to be in the same call.
    fn hear(&mut self, task: &CallSlice, peer: usize) -> Faultable<bool> {
        Ok(self.heard[peer] == self.calls || self.check_next_frame(task, peer)? != FrameKind::Absent)
    }

    fn check_next_frame(&mut self, task: &CallSlice, peer: usize) -> Faultable<FrameKind> {
        let Some(header) = self.link_set.attempt(peer, Direction::Receive, |link| link.header())? else {
            return Ok(FrameKind::Absent);
        };
        let ours = task.label_with(peer, Buffer::Output);
        let (theirs, is_greeting) = Label::decode(header.label);
        if theirs != ours {
            return Err(ours.difference(self.link_set.connections.rank, peer, theirs).into());
        }
        self.heard[peer] = self.calls;
        if is_greeting {
            self.link_set.release(peer);
        }
        Ok(if is_greeting { FrameKind::Greeting } else { FrameKind::Payload(header.bytes) })
    }
}

#[derive(PartialEq)]
enum FrameKind {
    Absent,
    Greeting,
    Payload(usize),
}

/// Multiplies this slice of every chunk of the input, if the sum has a factor.
fn scale_inputs(task: &CallSlice) {
    let (Some(factor), Some(_)) = (&task.call.reduction.factor, task.scaled_inputs) else { return };
    let factor = match factor {
        Factor::Value(bytes) => bytes.as_ptr(),
        Factor::At(address) => *address as *const u8,
    };
    let unscaled = CallSlice { scaled_inputs: None, ..*task };
    for span in (0..task.cached.input_chunks).map(|start| Span { buffer: Buffer::Input, start, count: 1 }) {
        if let Some(((from, count), (into, _))) = unscaled.piece(span).zip(task.piece(span)) {
            // SAFETY: the piece is within the input, and there is room for a slice of every chunk.
            unsafe { host::scale(task.call.data_type, factor, from.address as _, into.address as _, count) };
        }
    }
}
