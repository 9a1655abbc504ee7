//! A group of ranks, and the checks that come before either executor.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rsrun_plan::Source;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::{NewMembership, UniqueId};
use crate::call::LocalCopy;
use crate::cuda::connect::connect;
use crate::cuda::executor::CudaExecutor;
use crate::cuda::flags::FlagTable;
use crate::cuda::registry::Registry;
use crate::cuda::stop::Stopper;
use crate::error::check_rank;
use crate::host::HostExecutor;
use crate::side_channel::SideChannel;
use crate::wait::WaitLimits;
use crate::{Call, Direction, Error, ErrorKind, Gpu, GpuOptions, Message, Result, Stream, agent, algorithm_files};

#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    /// Whose memory the buffers are in. `None` is the host's.
    pub gpu: Option<Gpu>,
    /// How long the host may wait for a peer. `None` is until an abort.
    pub timeout: Option<Duration>,
}

struct Executors {
    host: HostExecutor,
    cuda: Option<CudaExecutor>,
}

pub struct Communicator {
    rank: usize,
    ranks: usize,
    settings: Settings,
    executors: Mutex<Executors>,
    // The rest is reached without that lock, which a blocked call holds.
    limits: WaitLimits,
    flag_table: Option<Arc<FlagTable>>,
    registry: Option<Arc<Registry>>,
    stopper: Option<Stopper>,
    side_channel: Option<Mutex<SideChannel>>,
    device_bytes: usize,
    /// After a failed call the ranks are out of step, so every later one fails too.
    failure: OnceLock<Error>,
}

impl Communicator {
    /// Returns once all ranks have called it with the same id.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, settings: Settings) -> Result<Communicator> {
        let mut communicator = Communicator::meet(NewMembership { id: *id, rank, ranks }, settings, Arc::default())?;
        communicator.connect_gpus(GpuOptions::default()).map(|()| communicator)
    }

    /// The first half of [`Communicator::join`], after which ranks can [`Communicator::share`] what they know. Setting
    /// `aborted` ends this wait too.
    pub fn meet(
        NewMembership { id, rank, ranks }: NewMembership,
        settings: Settings,
        aborted: Arc<AtomicBool>,
    ) -> Result<Communicator> {
        check_rank("rank", rank, ranks)?;
        let limits = WaitLimits { timeout: settings.timeout, aborted };
        let files = algorithm_files::load(rank, ranks);
        let mut host = HostExecutor::connect(&id, rank, ranks, files, limits.clone())?;
        let on_gpu = host.share(&settings.gpu.is_some())?;
        if let Some(other) = on_gpu.iter().position(|&theirs| theirs != on_gpu[rank]) {
            return Err(ErrorKind::InvalidUsage.because(format!("of ranks {rank} and {other}, only one has a GPU")));
        }
        Ok(Communicator {
            rank,
            ranks,
            settings,
            executors: Mutex::new(Executors { host, cuda: None }),
            limits,
            flag_table: None,
            registry: None,
            stopper: None,
            side_channel: None,
            device_bytes: 0,
            failure: OnceLock::new(),
        })
    }

    /// The second half for ranks without GPUs.
    pub fn choose_network(&self) -> Result<()> {
        self.lock().host.choose_network(|| None)
    }

    /// The second half. If it fails it does so on all ranks, which can still share.
    pub fn connect_gpus(&mut self, options: GpuOptions) -> Result<()> {
        let Some(gpu) = self.settings.gpu else { return self.choose_network() };
        let cuda = connect(gpu, options, &mut self.lock().host, &self.limits)?;
        let peer_memory = &cuda.node.peer_memory;
        self.flag_table = Some(peer_memory.flag_table.clone());
        self.device_bytes = peer_memory.device_bytes;
        self.registry = peer_memory.registry.clone();
        self.stopper = Some(cuda.stopper());
        self.lock().cuda = Some(cuda);
        Ok(())
    }

    /// Makes [`Communicator::pass_id`] possible. All ranks call it together.
    pub fn open_side_channel(&mut self) -> Result<()> {
        let side_channel = SideChannel::open(&mut self.lock().host)?;
        self.side_channel = Some(Mutex::new(side_channel));
        Ok(())
    }

    /// Gives every rank each rank's value, which must be small.
    pub fn share<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.on_host(|host| host.share(value))
    }

    /// The first of `members` makes an id, and the others get it. Other ranks take no part, and the communicator may
    /// have failed. `purpose` completes "waiting for rank 0 to".
    pub fn pass_id(
        &self,
        members: &[usize],
        purpose: &str,
        (aborted, timeout): (Arc<AtomicBool>, Option<Duration>),
        make: impl FnOnce() -> Result<UniqueId>,
    ) -> Result<UniqueId> {
        let refusal = || ErrorKind::InvalidUsage.because(format!("this communicator cannot {purpose}"));
        let mut side_channel = self.side_channel.as_ref().ok_or_else(refusal)?.lock().unwrap();
        let limits = WaitLimits { aborted, timeout };
        if members[0] != self.rank {
            let (id, _) = side_channel.receive(members[0], purpose, &limits)?;
            return id.ok_or_else(|| ErrorKind::Remote.because(format!("rank {} has sent no unique id", members[0])));
        }
        let id = make()?;
        members[1..].iter().try_for_each(|&member| side_channel.send(member, purpose, Some(id), &limits).map(drop))?;
        Ok(id)
    }

    /// Ranks of one colour get ranks in one new communicator, ordered by key. All ranks must call it, even those with no colour.
    pub fn split(&self, colour: Option<i32>, key: i32) -> Result<Option<NewMembership>> {
        self.on_host(|host| host.split(colour.map(i64::from), key.into()))
    }

    /// New ranks for all ranks but the excluded ones, which do not call it and may be dead.
    pub fn shrink(&self, excluded: &[usize], aborted: Arc<AtomicBool>) -> Result<NewMembership> {
        excluded.iter().try_for_each(|&rank| check_rank("excluded rank", rank, self.ranks))?;
        let members: Vec<usize> = (0..self.ranks).filter(|rank| !excluded.contains(rank)).collect();
        let rank = members.iter().position(|&member| member == self.rank).ok_or_else(|| {
            ErrorKind::InvalidArgument.because(format!("rank {} is excluded, so it must not shrink", self.rank))
        })?;
        let id = self.pass_id(&members, "shrink", (aborted, self.settings.timeout), UniqueId::new)?;
        Ok(NewMembership { id, rank, ranks: members.len() })
    }

    /// The same ranks in a larger communicator. One rank brings the id that the new ranks have.
    pub fn grow(&self, id: Option<UniqueId>, ranks: usize) -> Result<NewMembership> {
        if ranks <= self.ranks {
            return Err(ErrorKind::InvalidArgument.because(format!("{} ranks cannot grow to {ranks}", self.ranks)));
        }
        let id = self.share(&id)?.into_iter().flatten().next();
        let id =
            id.ok_or_else(|| ErrorKind::InvalidArgument.because("no rank has brought a unique id to grow with"))?;
        Ok(NewMembership { id, rank: self.rank, ranks })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    pub fn device_bytes(&self) -> usize {
        self.device_bytes
    }

    /// Lets peers in other processes work straight on the buffer even in graphs, and however little memory is free.
    pub fn register(&self, buffer: usize, bytes: usize) {
        self.registry.iter().for_each(|registry| registry.register(buffer, bytes));
    }

    pub fn deregister(&self, buffer: usize) {
        self.registry.iter().for_each(|registry| registry.deregister(buffer, || self.health().is_err()));
    }

    /// On the host this returns when the call is done, and on a GPU when it is in the stream.
    ///
    /// # Safety
    /// The buffers must be as large as the collective needs, be in the communicator's kind of memory, and stay
    /// valid until the call is done. They may overlap only as NCCL's in-place calls do.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        self.check_call(call)?;
        // SAFETY: as the caller promises.
        unsafe { self.run_some(&[call.in_bytes_unless_reducing()]) }.map(drop)
    }

    /// Orders a group's calls so that many go together.
    pub fn sort(&self, calls: &mut [Call]) {
        self.lock().cuda.iter().for_each(|cuda| cuda.sort(calls));
    }

    /// Runs the first calls of a group, as many as go together, and returns how many that were.
    ///
    /// # Safety
    /// As for [`Communicator::run`]. The calls must have been checked, and be [`Call::in_bytes_unless_reducing`].
    pub unsafe fn run_some(&self, calls: &[Call]) -> Result<usize> {
        // SAFETY: as the caller promises.
        self.execute(|executors| unsafe {
            match &mut executors.cuda {
                Some(cuda) => cuda.run(calls),
                None => executors.host.run(&calls[0]).map(|()| 1),
            }
        })
    }

    /// Runs sends and receives together. Only those with the same peer and direction are ordered. On a GPU they run in
    /// the first one's stream; see [`Communicator::join_streams`].
    ///
    /// # Safety
    /// As for [`Communicator::run`], and a buffer that is received into may overlap no other.
    pub unsafe fn exchange(&self, messages: &[Message]) -> Result<()> {
        messages.iter().try_for_each(|message| self.check_message(message))?;
        let Some(&Message { stream, .. }) = messages.first() else { return Ok(()) };
        let is_remote = |message: &Message| message.bytes > 0 && message.peer != self.rank;
        let copies =
            pair_up(messages.iter().copied().filter(|message| message.bytes > 0 && !is_remote(message)).collect())?;
        let remote = match messages.iter().all(is_remote) {
            true => Cow::Borrowed(messages),
            false => messages.iter().copied().filter(is_remote).collect(),
        };
        // SAFETY: as the caller promises.
        self.execute(|executors| unsafe {
            match &mut executors.cuda {
                Some(cuda) => cuda.exchange(&remote, &copies, stream),
                None => executors.host.exchange(&remote, &copies),
            }
        })
    }

    /// Before and after calls that are in several streams, this makes each stream wait for all, as NCCL's groups do.
    ///
    /// # Safety
    /// The streams must be valid on the communicator's GPU.
    pub unsafe fn join_streams(&self, streams: &[Stream]) -> Result<()> {
        // SAFETY: as the caller promises.
        self.execute(|executors| executors.cuda.as_mut().map_or(Ok(()), |cuda| unsafe { cuda.join(streams) }))
    }

    /// Whether anything has gone wrong, on the host or in a kernel. It is quick, and calls no CUDA.
    pub fn health(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        self.limits.check_not_aborted()?;
        self.flag_table.as_ref().map_or(Ok(()), |flag_table| flag_table.health())
    }

    /// Ends every wait, from any thread. It needs no peer and calls no CUDA, so it is safe while the program exits.
    pub fn abort(&self) {
        self.limits.aborted.store(true, Ordering::Relaxed);
        self.flag_table.iter().for_each(|flag_table| flag_table.abort());
    }

    /// Ends every call and refuses more, like an abort, but ranks with GPUs can still split.
    pub fn revoke(&self) {
        let _ = self.failure.set(ErrorKind::InvalidUsage.because("the communicator was revoked"));
        match &self.flag_table {
            Some(flag_table) => flag_table.abort(),
            None => self.abort(),
        }
    }

    /// After an abort or a revocation, waits until no kernel can touch the program's buffers any more.
    pub fn await_stop(&self) {
        self.stopper.iter().for_each(|stopper| _ = stopper.stop());
    }

    /// Waits until the GPU has done all that was asked of it, or until it is clear that it never will.
    pub fn flush(&self) -> Result<()> {
        self.lock().cuda.as_ref().map_or(Ok(()), |cuda| cuda.finish(|| self.limits.check_not_aborted()))
    }

    /// Frees the GPU memory of the communicators that have been dropped. Dropping one cannot do that itself:
    /// freeing waits for the whole GPU, which may be stuck in another communicator that is about to be aborted.
    pub fn release_dropped() {
        crate::cuda::memory::release_retired_with_peers();
    }

    fn lock(&self) -> MutexGuard<'_, Executors> {
        self.executors.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// It does not need the GPUs to be healthy.
    fn on_host<T>(&self, work: impl FnOnce(&mut HostExecutor) -> Result<T>) -> Result<T> {
        match self.settings.gpu {
            Some(_) => work(&mut self.lock().host),
            None => self.execute(|executors| work(&mut executors.host)),
        }
    }

    fn execute<T>(&self, work: impl FnOnce(&mut Executors) -> Result<T>) -> Result<T> {
        let mut executors = self.lock();
        self.health()?;
        work(&mut executors).inspect_err(|error| {
            let _ = self.failure.set(error.clone());
            // Otherwise the verdict would blame this rank for the exit that follows.
            if error.kind == ErrorKind::Remote {
                agent::tell_of_failure(error, true);
            }
        })
    }

    pub fn check_message(&self, message: &Message) -> Result<()> {
        if message.buffer == 0 && message.bytes > 0 {
            return Err(ErrorKind::InvalidArgument.because("the buffer is null"));
        }
        check_rank("peer", message.peer, self.ranks)
    }

    pub fn check_call(&self, call: &Call) -> Result<()> {
        call.collective.root().map_or(Ok(()), |root| check_rank("root", root, self.ranks))?;
        if call.count > isize::MAX as usize / call.data_type.size() / self.ranks {
            return Err(
                ErrorKind::InvalidArgument.because(format!("a count of {} is more than memory can hold", call.count))
            );
        }
        let call = call.in_bytes_unless_reducing();
        let size = call.data_type.size();
        if call.count == 0 || [call.input, call.output].iter().all(|&buffer| buffer != 0 && buffer.is_multiple_of(size))
        {
            return Ok(());
        }
        // A buffer that this rank does not touch may be anything.
        for round in call.schedule(self.rank, self.ranks) {
            let sources = round.folds.iter().flat_map(|fold| &fold.sources);
            let read = sources.filter_map(|source| if let Source::Local(span) = source { Some(*span) } else { None });
            for span in
                read.chain(round.sends.iter().map(|send| send.from)).chain(round.folds.iter().map(|fold| fold.into))
            {
                let buffer = call.address(rsrun_plan::Span { start: 0, ..span });
                if buffer == 0 || !buffer.is_multiple_of(size) {
                    let complaint = format!(
                        "the {:?} buffer {buffer:#x} is null or not aligned for {}",
                        span.buffer,
                        call.data_type.name()
                    );
                    return Err(ErrorKind::InvalidArgument.because(complaint));
                }
            }
        }
        Ok(())
    }
}

fn pair_up(to_self: Vec<Message>) -> Result<Vec<LocalCopy>> {
    let (sends, receives): (Vec<Message>, Vec<Message>) =
        to_self.into_iter().partition(|message| message.direction == Direction::Send);
    if !sends.iter().map(|send| send.bytes).eq(receives.iter().map(|receive| receive.bytes)) {
        return Err(
            ErrorKind::InvalidUsage.because("a send to oneself needs a receive of the same size in the same group")
        );
    }
    Ok(sends
        .iter()
        .zip(receives)
        .map(|(send, receive)| LocalCopy { from: send.buffer, into: receive.buffer, bytes: send.bytes })
        .collect())
}
