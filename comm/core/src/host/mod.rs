//! Collectives and messages on host memory.

mod collectives;
mod label;
mod network_choice;
mod p2p;
mod p2p_trace;
mod plan_cache;
mod stopwatch;
mod subgroup;
#[cfg(test)]
mod tests;

use std::mem::{ManuallyDrop, take};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rsrun_kernels::{DataType, Operator};
use rsrun_plan::Collective;
use rsrun_sys::fork::OwningProcess;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::collectives::{Bounds, Collectives};
pub(crate) use self::label::Label;
pub use self::p2p::Completion;
use self::p2p::P2pEngine;
pub(crate) use self::p2p_trace::UNTRACED_TAG;
use self::plan_cache::PlanCache;
use self::subgroup::Subgroup;
use crate::algorithm_files::{self, FileSet, Imported};
use crate::bootstrap;
use crate::call::LocalCopy;
use crate::error::check_rank;
use crate::transport::{CloseNotice, Connections, Mesh, Purpose};
use crate::wait::WaitLimits;
use crate::{Call, Direction, ErrorKind, Message, NewMembership, P2pOp, Reduction, Result, UniqueId};

/// How long a rank that ends waits to hear that its messages were received. A peer that ends later checks it itself.
const RECEIPT_WAIT: Duration = Duration::from_millis(50);

/// One rank's end of a communicator, on raw addresses. [`crate::Group`] is the safe way to use it.
///
/// One thread may run collectives while another delivers operations and a third posts them.
pub struct HostExecutor {
    origin: OwningProcess,
    /// A forked child must leave it alone: it shares memory with the parent's peers, and lacks its threads.
    parts: ManuallyDrop<Parts>,
}

struct Parts {
    collectives: Mutex<Collectives>,
    p2p: Mutex<P2pEngine>,
    /// `None` once the communicator is closed.
    posted: Mutex<Option<Vec<P2pOp>>>,
    mesh: Mesh,
}

impl HostExecutor {
    /// See [`crate::Group::join`].
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, timeout: Option<Duration>) -> Result<HostExecutor> {
        check_rank("rank", rank, ranks)?;
        let files = algorithm_files::load(rank, ranks);
        let mut executor =
            HostExecutor::connect(id, rank, ranks, files, WaitLimits { timeout, ..WaitLimits::default() })?;
        executor.choose_network(|| None).map(|()| executor)
    }

    /// Moves the links between nodes to RDMA, if that is better. All ranks call it together, and before any message.
    pub(crate) fn choose_network(&mut self, gpu_path: impl FnOnce() -> Option<PathBuf>) -> Result<()> {
        network_choice::choose(&mut *self.lock(&self.parts.collectives)?, &self.parts.mesh.connections, gpu_path)
    }

    /// A rank that could not load its files still meets the others, so that they do not wait for it.
    pub(crate) fn connect(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        files: Result<Vec<Imported>>,
        limits: WaitLimits,
    ) -> Result<HostExecutor> {
        let mesh = bootstrap::connect(id, rank, ranks, FileSet::of(&files), limits);
        files.and_then(|files| Ok(HostExecutor::new(mesh?, files)))
    }

    fn new(mesh: Mesh, files: Vec<Imported>) -> HostExecutor {
        let collectives = Mutex::new(Collectives::new(mesh.connections.clone(), Purpose::Collectives, files));
        let p2p = Mutex::new(P2pEngine::new(mesh.connections.clone()));
        let parts = Parts { collectives, p2p, posted: Mutex::new(Some(Vec::new())), mesh };
        HostExecutor { origin: OwningProcess::here(), parts: ManuallyDrop::new(parts) }
    }

    pub fn rank(&self) -> usize {
        self.connections().rank
    }

    pub fn ranks(&self) -> usize {
        self.connections().layout.ranks()
    }

    pub(crate) fn connections(&self) -> &Arc<Connections> {
        &self.parts.mesh.connections
    }

    /// Gives every rank each rank's value, which must be small.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.lock(&self.parts.collectives)?.share(value)
    }

    /// The ranks whose values [`HostExecutor::share`] gives.
    pub(crate) fn members(&mut self) -> &[usize] {
        &self.collectives().plan_cache.group.members
    }

    /// Runs `work` with collectives that are among the members alone. Every rank must do so, in one of the subgroups.
    pub(crate) fn among<T>(&mut self, members: Vec<usize>, work: impl FnOnce(&mut HostExecutor) -> T) -> T {
        let of_subgroup = PlanCache::new(Subgroup::new(members, self.connections()), Vec::new());
        let of_all = std::mem::replace(&mut self.collectives().plan_cache, of_subgroup);
        let calls = self.collectives().calls();
        let outcome = work(self);
        self.collectives().plan_cache = of_all;
        self.collectives().set_calls(calls);
        outcome
    }

    /// The same ranks, with links and failures of their own. Ranks share a node there only if their `node` is the same.
    pub(crate) fn duplicate(&mut self, node: &str, limits: WaitLimits) -> Result<HostExecutor> {
        let NewMembership { id, rank, ranks } = self.split(Some(0), 0)?.expect("it has a colour");
        let site = bootstrap::Site::current()?.within(node);
        Ok(HostExecutor::new(bootstrap::connect_from(site, &id, rank, ranks, FileSet::Nothing, limits)?, Vec::new()))
    }

    fn collectives(&mut self) -> &mut Collectives {
        self.parts.collectives.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ranks of one colour get ranks in one new communicator, ordered by key.
    pub(crate) fn split(&mut self, colour: Option<i64>, key: i64) -> Result<Option<NewMembership>> {
        let choices = self.share(&(colour, key))?;
        let mut members: Vec<usize> =
            (0..self.ranks()).filter(|&rank| colour.is_some() && choices[rank].0 == colour).collect();
        members.sort_by_key(|&rank| choices[rank].1);
        let rank = members.iter().position(|&member| member == self.rank());
        let ids = self.share(&(rank == Some(0)).then(UniqueId::new).transpose()?)?;
        Ok(rank.and_then(|rank| Some(NewMembership { id: ids[members[0]]?, rank, ranks: members.len() })))
    }

    /// [`HostExecutor::perform`] for a caller that needs no lock.
    pub(crate) unsafe fn run(&mut self, call: &Call) -> Result<()> {
        self.check_process()?;
        let (rank, ranks) = (self.rank(), self.ranks());
        // SAFETY: as the caller promises.
        unsafe { run_even(self.collectives(), call, rank, ranks) }
    }

    /// # Safety
    /// The buffers must be host memory, as large as the collective needs. If they overlap otherwise than in NCCL's
    /// in-place calls, that costs a copy.
    pub unsafe fn perform(&self, call: &Call) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { run_even(&mut *self.lock(&self.parts.collectives)?, call, self.rank(), self.ranks()) }
    }

    /// For an executor that takes over the program's calls. All ranks must do so together.
    pub(crate) fn take_files(&mut self) -> Vec<Imported> {
        self.collectives().plan_cache.take_files()
    }

    /// For the collectives from now on.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.lock(&self.parts.collectives).map(|mut collectives| collectives.set_timeout(timeout))
    }

    /// See [`crate::Group::last_algorithm`].
    pub(crate) fn last_algorithm(&self) -> Option<String> {
        self.lock(&self.parts.collectives).ok()?.plan_cache.last_name().map(String::from)
    }

    pub fn barrier(&self) -> Result<()> {
        let call = Call::on_bytes(Collective::AllReduce, 0, 0, 0);
        // SAFETY: it has no data.
        unsafe { self.lock(&self.parts.collectives)?.run(&call, Label::of_barrier(), None) }
    }

    /// An all-to-all whose blocks follow each other in the input and the output, and have these counts.
    ///
    /// # Safety
    /// Each buffer must be host memory for the sum of its counts.
    pub unsafe fn all_to_all(&self, buffers: [usize; 2], counts: [&[usize]; 2], data_type: DataType) -> Result<()> {
        let (rank, ranks) = (self.rank(), self.ranks());
        if let Some(list) = counts.iter().find(|list| list.len() != ranks) {
            return Err(ErrorKind::InvalidArgument
                .because(format!("{} counts are not one for each of {ranks} ranks", list.len())));
        }
        let [sent, received] = counts.map(|list| list[rank]);
        if sent != received {
            return Err(ErrorKind::InvalidArgument
                .because(format!("rank {rank} sends itself {sent} elements, but expects {received}")));
        }
        let bounds: Bounds = counts.map(|list| {
            let ends = list.iter().scan(0, |end, count| {
                *end += count;
                Some(*end)
            });
            [0].into_iter().chain(ends).collect()
        });
        let longest = counts.into_iter().flatten().copied().max().unwrap_or(0);
        let mut call = Call { data_type, ..Call::on_bytes(Collective::AllToAll, buffers[0], buffers[1], longest) };
        let collectives = &mut *self.lock(&self.parts.collectives)?;
        // SAFETY: as the caller promises, and the buffers are apart.
        unsafe {
            if collectives.plan_cache.has_file_for(call.collective) && are_even(collectives, counts, rank)? {
                return run_even(collectives, &call, rank, ranks);
            }
            let _copy = set_apart(&mut call, [bounds[0][ranks], bounds[1][ranks]]);
            collectives.run(&call, Label::of_uneven(data_type), Some(&bounds))
        }
    }

    /// Starts a send or a receive. It makes progress while a thread is in [`HostExecutor::deliver`].
    ///
    /// # Safety
    /// The buffer must be valid until its delivery, an error or the closing, and if it is received into may overlap no other.
    pub unsafe fn post(&self, op: P2pOp) -> Result<()> {
        self.check_op(&op)?;
        let closed = || ErrorKind::InvalidUsage.because("the communicator is closed");
        self.lock(&self.parts.posted)?.as_mut().ok_or_else(closed)?.push(op);
        self.connections().waker(Purpose::Messages).wake();
        Ok(())
    }

    /// Waits without a limit until a posted operation is done. After an error, or the `None` that follows
    /// [`HostExecutor::close`], none ever will be.
    pub fn deliver(&self) -> Result<Option<Completion>> {
        let posted = || self.parts.posted.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(take);
        // SAFETY: as was promised to `post`.
        unsafe { self.lock(&self.parts.p2p)?.deliver(posted, None) }
    }

    /// Completes all of these, within the timeout.
    ///
    /// # Safety
    /// As for [`HostExecutor::post`], and nothing that was posted may be unfinished.
    pub(crate) unsafe fn transfer(&self, ops: Vec<P2pOp>) -> Result<()> {
        ops.iter().try_for_each(|op| self.check_op(op))?;
        let to_self =
            |direction| ops.iter().filter(move |each| (each.direction, each.peer) == (direction, Some(self.rank())));
        if to_self(Direction::Send).count() != to_self(Direction::Receive).count() {
            return Err(
                ErrorKind::InvalidArgument.because("a send to oneself and its receive must be in the same call")
            );
        }
        // SAFETY: as the caller promises.
        unsafe { self.lock(&self.parts.p2p)?.deliver_all(ops) }
    }

    /// # Safety
    /// The buffers must be valid host memory, and none that is written may overlap another.
    pub(crate) unsafe fn exchange(&mut self, messages: &[Message], copies: &[LocalCopy]) -> Result<()> {
        let ops = messages.iter().map(|&Message { direction, peer, buffer, bytes, .. }| P2pOp {
            op_id: 0,
            direction,
            peer: Some(peer),
            tag: 0,
            buffer,
            bytes,
            data_type: None,
        });
        // SAFETY: as the caller promises.
        unsafe {
            copies.iter().for_each(|copy| (copy.from as *const u8).copy_to(copy.into as *mut u8, copy.bytes));
            self.transfer(ops.collect())
        }
    }

    /// Ends every wait, from any thread.
    pub fn abort(&self) {
        self.connections().limits.aborted.store(true, Ordering::Relaxed);
    }

    /// Gives up the operations that are not yet delivered, tells the peers how many calls and messages there were, and
    /// compares that with what those who have ended said. It does not wait for the others.
    pub fn close(&self) -> Result<()> {
        let connections = self.connections();
        let close_notices = self.announce_close()?;
        // The counts of ranks that have failed differ for a reason that has been given.
        if connections.failure().is_some() {
            return Ok(());
        }
        let rank = self.rank();
        let deadline = Instant::now() + RECEIPT_WAIT;
        for (peer, ours) in close_notices.into_iter().enumerate().filter(|&(peer, _)| peer != rank) {
            let limit = if ours.sent > 0 { deadline - Instant::now() } else { Duration::ZERO };
            let Some(theirs) = connections.close_notice(peer, limit) else { continue };
            compare_ends((rank, ours), (peer, theirs)).and(compare_ends((peer, theirs), (rank, ours)))?;
        }
        Ok(())
    }

    /// Returns what each peer was told, or nothing if that had been done.
    fn announce_close(&self) -> Result<Vec<CloseNotice>> {
        if self.lock(&self.parts.posted)?.take().is_none() {
            return Ok(Vec::new());
        }
        self.connections().waker(Purpose::Messages).wake();
        let calls = self.lock(&self.parts.collectives)?.calls();
        let tallies = self.lock(&self.parts.p2p)?.give_up();
        let close_notices: Vec<_> =
            tallies.into_iter().map(|[sent, received]| CloseNotice { calls, sent, received }).collect();
        self.connections().announce_close(close_notices.clone());
        Ok(close_notices)
    }

    fn check_op(&self, op: &P2pOp) -> Result<()> {
        match op.peer {
            None if op.direction == Direction::Send => Err(ErrorKind::InvalidArgument.because("a send needs a peer")),
            peer => check_rank("peer", peer.unwrap_or(0), self.ranks()),
        }
    }

    fn check_process(&self) -> Result<()> {
        if self.origin.is_here() {
            return Ok(());
        }
        Err(ErrorKind::InvalidUsage.because("the communicator belongs to the process that this one was forked from"))
    }

    fn lock<'a, T>(&self, part: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        self.check_process().map(|()| part.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for HostExecutor {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let _ = self.announce_close();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) }
        }
    }
}

unsafe fn run_even(collectives: &mut Collectives, call: &Call, rank: usize, ranks: usize) -> Result<()> {
    call.collective.root().map_or(Ok(()), |root| check_rank("root", root, ranks))?;
    let [inputs, outputs] = call.collective.blocks(rank, ranks);
    let mut call = *call;
    let own_block = |buffer, blocks| buffer + if blocks > 1 { rank * call.count * call.data_type.size() } else { 0 };
    let is_in_place =
        call.collective != Collective::AllToAll && own_block(call.input, inputs) == own_block(call.output, outputs);
    let elements = [inputs * call.count, outputs * call.count];
    // SAFETY: as the caller promises, and the buffers are in place or apart.
    unsafe {
        let _copy = (!is_in_place).then(|| set_apart(&mut call, elements));
        collectives.run(&call, Label::of_call(&call), None)
    }
}

/// Whether all blocks of an all-to-all have the same count, which no rank can tell alone.
fn are_even(collectives: &mut Collectives, counts: [&[usize]; 2], rank: usize) -> Result<bool> {
    let each = || counts.into_iter().flatten().map(|&count| count as i64);
    let mut extremes = [each().max(), each().map(|count| -count).max()].map(Option::unwrap_or_default);
    let buffer = extremes.as_mut_ptr() as usize;
    let reduction = Reduction { operator: Operator::Max, factor: None };
    let call = Call { data_type: DataType::I64, reduction, ..Call::on_bytes(Collective::AllReduce, buffer, buffer, 2) };
    // SAFETY: it is in place, on two elements.
    unsafe { run_even(collectives, &call, rank, counts[0].len()) }?;
    Ok(extremes[0] == -extremes[1])
}

/// If the input and the output overlap, points the call at a copy of the input, which it returns.
unsafe fn set_apart(call: &mut Call, [inputs, outputs]: [usize; 2]) -> Vec<u8> {
    let range = |start: usize, elements: usize| start..start + elements * call.data_type.size();
    let (input, output): (Range<usize>, Range<usize>) = (range(call.input, inputs), range(call.output, outputs));
    if input.start.max(output.start) >= input.end.min(output.end) {
        return Vec::new();
    }
    // SAFETY: the caller vouches for the input.
    let copy = unsafe { std::slice::from_raw_parts(input.start as *const u8, input.len()) }.to_vec();
    call.input = copy.as_ptr() as usize;
    copy
}

fn compare_ends((a, of_a): (usize, CloseNotice), (b, of_b): (usize, CloseNotice)) -> Result<()> {
    let difference = if of_a.calls != of_b.calls {
        format!("rank {a} ended after {} calls, but rank {b} after {}", of_a.calls, of_b.calls)
    } else if of_a.sent != of_b.received {
        format!("rank {a} sent {} messages to rank {b}, which received {}", of_a.sent, of_b.received)
    } else {
        return Ok(());
    };
    Err(ErrorKind::InvalidUsage.because(difference))
}
