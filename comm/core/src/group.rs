//! The safe interface for Rust programs.

use std::time::Duration;

use crate::P2pOp;
use crate::host::HostExecutor;
use crate::{Call, Collective, Direction, Element, ErrorKind, Factor, Operator, Reduction, Result, Stream, UniqueId};

/// Ranks that run collectives on slices in host memory.
///
/// All ranks must make the same collective calls in the same order. A call returns when this rank's part is done.
/// A call that is refused for its arguments changes nothing; after any other error, every later call fails too.
///
/// ```
/// use rsrun_comm::{Group, Operator, UniqueId};
///
/// let id = UniqueId::new()?;
/// let ranks = [0, 1].map(|rank| {
///     std::thread::spawn(move || {
///         let (mut group, mut data) = (Group::join(&id, rank, 2, None)?, [rank as f32, 1.0]);
///         group.all_reduce(&mut data, Operator::Sum)?;
///         group.close().map(|()| data)
///     })
/// });
/// for rank in ranks {
///     assert_eq!(rank.join().unwrap()?, [1.0, 2.0]);
/// }
/// # Ok::<(), rsrun_comm::Error>(())
/// ```
pub struct Group {
    pub(crate) executor: HostExecutor,
}

impl Group {
    /// Returns once all `ranks` have called it with the same id. `timeout` limits this wait and every later one.
    ///
    /// Ranks on several machines must have `RSRUN_ADDRESS` set to an address that the others can reach, as rsrun does.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, timeout: Option<Duration>) -> Result<Group> {
        HostExecutor::join(id, rank, ranks, timeout).map(|executor| Group { executor })
    }

    /// Ranks of one colour form a new group, ordered by key. All ranks must call it, even those with no colour.
    pub fn split(&mut self, colour: Option<u32>, key: i64) -> Result<Option<Group>> {
        let rank_info = self.executor.split(colour.map(i64::from), key)?;
        let timeout = self.executor.connections().limits.timeout;
        rank_info.map(|rank_info| Group::join(&rank_info.id, rank_info.rank, rank_info.ranks, timeout)).transpose()
    }

    /// Leaves the group, as dropping it does. It is an error if a rank that has left before made another number of
    /// calls, or if a message between the two was never received.
    pub fn close(self) -> Result<()> {
        self.executor.close()
    }

    pub fn rank(&self) -> usize {
        self.executor.rank()
    }

    pub fn ranks(&self) -> usize {
        self.executor.ranks()
    }

    /// The name of the algorithm that the last collective ran: a built-in one's, or that in an algorithm file.
    pub fn last_algorithm(&self) -> Option<String> {
        self.executor.last_algorithm()
    }

    /// Replaces `data` with the reduction of all ranks' data.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], operator: Operator) -> Result<()> {
        self.in_place(Collective::AllReduce, data, operator)
    }

    /// Replaces `data` with the sum of each rank's data times that rank's `factor`.
    pub fn premultiplied_sum<T: Element>(&mut self, data: &mut [T], factor: T) -> Result<()> {
        let buffer = data.as_mut_ptr();
        let mut call = call(Collective::AllReduce, buffer, buffer, data.len(), Operator::Sum);
        call.reduction.factor = Some(Factor::At(&raw const factor as usize));
        // SAFETY: an all-reduce may be in place, and the factor outlives the call.
        unsafe { self.run(&call) }
    }

    /// Reduces on `root` alone. The other ranks' data stays as it is.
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

    /// The same with blocks of any lengths. `sent` and `received` have those of the input and of the output.
    pub fn all_to_all_uneven<T: Element>(
        &mut self,
        (input, sent): (&[T], &[usize]),
        (output, received): (&mut [T], &[usize]),
    ) -> Result<()> {
        for (length, counts) in [(input.len(), sent), (output.len(), received)] {
            if counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)) != Some(length) {
                return Err(
                    ErrorKind::InvalidArgument.because(format!("the counts do not add up to {length} elements"))
                );
            }
        }
        let buffers = [input.as_ptr() as usize, output.as_mut_ptr() as usize];
        // SAFETY: the counts add up to the slices.
        unsafe { self.executor.all_to_all(buffers, [sent, received], T::TYPE) }
    }

    /// Returns when all ranks have called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.executor.barrier()
    }

    /// It may wait until the peer receives.
    pub fn send<T: Element>(&mut self, data: &[T], to: usize) -> Result<()> {
        self.exchange(&[(data, to)], &mut [])
    }

    /// `data` must be as long as what the peer sends.
    pub fn receive<T: Element>(&mut self, data: &mut [T], from: usize) -> Result<()> {
        self.exchange(&[], &mut [(data, from)])
    }

    /// Does both at once, so that ranks in a ring do not wait for each other.
    pub fn send_receive<T: Element>(&mut self, sent: &[T], to: usize, received: &mut [T], from: usize) -> Result<()> {
        self.exchange(&[(sent, to)], &mut [(received, from)])
    }

    /// Runs any number of sends and receives at once, each with its peer. Those with one peer are matched in order.
    pub fn exchange<T: Element>(&mut self, sends: &[(&[T], usize)], receives: &mut [(&mut [T], usize)]) -> Result<()> {
        let sends = sends.iter().map(|&(data, peer)| op(Direction::Send, peer, data));
        let receives = receives.iter_mut().map(|(data, peer)| op(Direction::Receive, *peer, &raw mut **data));
        // SAFETY: the slices stay borrowed, and those that are written exclusively.
        unsafe { self.executor.transfer(sends.chain(receives).collect()) }
    }

    /// Runs a call whose type is known only at run time, or whose sum has a factor.
    ///
    /// # Safety
    /// The buffers must be host memory, aligned for the type and as large as the collective needs.
    pub unsafe fn run(&mut self, call: &Call) -> Result<()> {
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

fn op<T: Element>(direction: Direction, peer: usize, data: *const [T]) -> P2pOp {
    let buffer = data.cast::<T>() as usize;
    let bytes = data.len() * size_of::<T>();
    P2pOp { op_id: 0, direction, peer: Some(peer), tag: 0, buffer, bytes, data_type: Some(T::TYPE) }
}
