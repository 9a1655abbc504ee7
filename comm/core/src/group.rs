//! The safe interface for Rust programs.

use std::time::Duration;

use crate::call::LocalCopy;
use crate::host::HostExecutor;
use crate::wait::Patience;
use crate::{
    Call, Collective, Direction, Element, ErrorKind, Message, Operator, Reduction, Result, Stream, UniqueId, bootstrap,
};

/// Ranks that run collectives on slices in host memory.
///
/// All ranks must make the same collective calls in the same order. A call returns when this rank's part is done.
/// A call that is refused for its arguments changes nothing; after any other error, every later call fails too.
pub struct Group {
    executor: HostExecutor,
    ranks: usize,
}

impl Group {
    /// Returns once all `ranks` have called it with the same id. `timeout` limits this wait and every later one.
    ///
    /// Ranks on several machines must have `RSRUN_ADDRESS` set to an address that the others can reach, as rsrun does.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, timeout: Option<Duration>) -> Result<Group> {
        check_rank(rank, ranks)?;
        let mesh = bootstrap::connect(id, rank, ranks, Patience { timeout, ..Patience::default() })?;
        Ok(Group { executor: HostExecutor::new(mesh), ranks })
    }

    pub fn rank(&self) -> usize {
        self.executor.rank()
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Replaces `data` with the reduction of all ranks' data.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], operator: Operator) -> Result<()> {
        self.in_place(Collective::AllReduce, data, operator)
    }

    /// The same on `root` alone. The other ranks' data stays as it is.
    pub fn reduce<T: Element>(&mut self, data: &mut [T], operator: Operator, root: usize) -> Result<()> {
        self.in_place(Collective::Reduce { root }, data, operator)
    }

    /// Replaces `data` with that of `root`.
    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.in_place(Collective::Broadcast { root }, data, Operator::Sum)
    }

    /// Fills `all` with every rank's `own`, in the order of the ranks.
    pub fn all_gather<T: Element>(&mut self, own: &[T], all: &mut [T]) -> Result<()> {
        self.check_blocks(all.len(), own.len())?;
        self.between(Collective::AllGather, own, all, own.len(), Operator::Sum)
    }

    /// The same on `root` alone. The other ranks' `all` is not used, and may be empty.
    pub fn gather<T: Element>(&mut self, own: &[T], all: &mut [T], root: usize) -> Result<()> {
        if self.rank() == root {
            self.check_blocks(all.len(), own.len())?;
        }
        self.between(Collective::Gather { root }, own, all, own.len(), Operator::Sum)
    }

    /// Gives each rank its block of the root's `all`. The other ranks' `all` is not used, and may be empty.
    pub fn scatter<T: Element>(&mut self, all: &[T], own: &mut [T], root: usize) -> Result<()> {
        if self.rank() == root {
            self.check_blocks(all.len(), own.len())?;
        }
        self.between(Collective::Scatter { root }, all, own, own.len(), Operator::Sum)
    }

    /// Gives each rank its block of the reduction of all ranks' `all`.
    pub fn reduce_scatter<T: Element>(&mut self, all: &[T], own: &mut [T], operator: Operator) -> Result<()> {
        self.check_blocks(all.len(), own.len())?;
        self.between(Collective::ReduceScatter, all, own, own.len(), operator)
    }

    /// Sends each rank its block of `input`, and puts what that rank sends in its block of `output`.
    pub fn all_to_all<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        let count = input.len() / self.ranks();
        self.check_blocks(input.len(), count).and(self.check_blocks(output.len(), count))?;
        self.between(Collective::AllToAll, input, output, count, Operator::Sum)
    }

    /// Returns when all ranks have called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.all_reduce(&mut [0u8], Operator::Sum)
    }

    /// It may wait until the peer receives.
    pub fn send<T: Element>(&mut self, data: &[T], to: usize) -> Result<()> {
        self.transfer(&[message(Direction::Send, to, data)])
    }

    /// `data` must be as long as what the peer sends.
    pub fn receive<T: Element>(&mut self, data: &mut [T], from: usize) -> Result<()> {
        self.transfer(&[message(Direction::Receive, from, &raw mut *data)])
    }

    /// Does both at once, so that ranks in a ring do not wait for each other.
    pub fn send_receive<T: Element>(&mut self, sent: &[T], to: usize, received: &mut [T], from: usize) -> Result<()> {
        let pair = [message(Direction::Send, to, sent), message(Direction::Receive, from, &raw mut *received)];
        if [to, from] == [self.rank(); 2] && sent.len() == received.len() {
            let copy = LocalCopy { from: pair[0].buffer, into: pair[1].buffer, bytes: pair[0].bytes };
            // SAFETY: the slices are equally long, and one is borrowed exclusively.
            return unsafe { self.executor.exchange(&[], &[copy]) };
        }
        self.transfer(&pair)
    }

    /// Runs a call whose type is known only at run time, or whose sum has a factor.
    ///
    /// # Safety
    /// The buffers must be host memory, aligned for the type and as large as the collective needs. They may overlap
    /// only as NCCL's in-place calls do.
    pub unsafe fn run(&mut self, call: &Call) -> Result<()> {
        call.collective.root().map_or(Ok(()), |root| check_rank(root, self.ranks()))?;
        // SAFETY: as the caller promises.
        unsafe { self.executor.run(call) }
    }

    fn in_place<T: Element>(&mut self, collective: Collective, data: &mut [T], operator: Operator) -> Result<()> {
        let buffer = data.as_mut_ptr();
        // SAFETY: these collectives take `count` elements in each buffer, and allow the two to be one.
        unsafe { self.run(&call(collective, buffer, buffer, data.len(), operator)) }
    }

    fn between<T: Element>(
        &mut self,
        collective: Collective,
        input: &[T],
        output: &mut [T],
        count: usize,
        operator: Operator,
    ) -> Result<()> {
        // SAFETY: the callers have checked the lengths, and `output` is borrowed exclusively.
        unsafe { self.run(&call(collective, input.as_ptr(), output.as_mut_ptr(), count, operator)) }
    }

    fn transfer(&mut self, messages: &[Message]) -> Result<()> {
        for message in messages {
            check_rank(message.peer, self.ranks())?;
            if message.peer == self.rank() {
                let complaint = "a send to oneself needs a receive of the same size in the same call";
                return Err(ErrorKind::InvalidArgument.because(complaint));
            }
        }
        // SAFETY: the callers made the messages from slices that they still borrow.
        unsafe { self.executor.exchange(messages, &[]) }
    }

    fn check_blocks(&self, whole: usize, block: usize) -> Result<()> {
        if block.checked_mul(self.ranks()) == Some(whole) {
            return Ok(());
        }
        Err(ErrorKind::InvalidArgument.because(format!("{whole} elements are not {} blocks of {block}", self.ranks())))
    }
}

fn call<T: Element>(collective: Collective, input: *const T, output: *mut T, count: usize, operator: Operator) -> Call {
    Call {
        collective,
        input: input as usize,
        output: output as usize,
        count,
        data_type: T::TYPE,
        reduction: Reduction { operator, factor: None },
        stream: Stream::default(),
    }
}

fn message<T>(direction: Direction, peer: usize, data: *const [T]) -> Message {
    let (buffer, bytes) = (data.cast::<T>() as usize, data.len() * size_of::<T>());
    Message { direction, peer, buffer, bytes, stream: Stream::default() }
}

fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks {
        return Ok(());
    }
    Err(ErrorKind::InvalidArgument.because(format!("rank {rank} is not one of {ranks} ranks")))
}
