//! Groups of calls. They belong to a thread and nest; nothing starts before the last end.

use std::cell::RefCell;
use std::sync::Arc;

use rsrun_comm::forwarded::ForwardedCall;
use rsrun_comm::{Call, Communicator, Error, ErrorKind, Message, Result, Stream};

use crate::handle::CommHandle;
use crate::vendor::{self, Vendor, call, recording};

/// It is told how NVIDIA's part of the group has ended.
type Blocking = Box<dyn FnOnce(Result<()>) -> Result<()> + Send>;
type Forward = Box<dyn FnOnce() -> Result<()>>;

pub enum GroupItem {
    Collective(Arc<Communicator>, Call),
    Message(Arc<Communicator>, Message),
    /// It may wait for ranks that are later in the same group, as the making of a communicator does.
    Blocking(Blocking),
}

/// The collectives of a communicator that has both libraries. Only single calls have been timed, and NVIDIA's library
/// fuses several, so ours gets one only if it stays alone in its group.
enum Routing {
    One(GroupItem, Forward),
    Forwarded,
}

#[derive(Default)]
pub struct CallGroup {
    depth: usize,
    pub work: Vec<GroupItem>,
    undecided: Vec<(CommHandle, Routing)>,
    /// NVIDIA's library, once it has a group open too.
    pub vendor: Option<&'static Vendor>,
    forwarded: Vec<(CommHandle, ForwardedCall)>,
    has_work_in_background: bool,
    /// As in NCCL, one bad call fails the whole group.
    error: Option<Error>,
}

thread_local! {
    static GROUP: RefCell<CallGroup> = RefCell::default();
}

/// Calls the function of that name in NVIDIA's library, as part of the thread's group if it is in one.
macro_rules! forward {
    ($($call:tt)*) => {
        $crate::group::vendor().and_then(|vendor| $crate::vendor::call!(vendor, $($call)*))
    };
}
pub(crate) use forward;

/// NVIDIA's library, which has then joined the thread's group if there is one.
pub fn vendor() -> Result<&'static Vendor> {
    let vendor = vendor::required_by("a unique id that rsrun's library did not make")?;
    if GROUP.with_borrow_mut(|group| group.depth > 0 && group.vendor.replace(vendor).is_none()) {
        // SAFETY: it takes no arguments.
        unsafe { call!(vendor, ncclGroupStart()) }?;
    }
    Ok(vendor)
}

pub fn enter() -> Result<()> {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    // At once, because the program may also call NVIDIA's library directly.
    vendor::if_loaded().map_or(Ok(()), |_| vendor().map(drop))
}

/// Returns the group if that was its last end.
pub fn leave() -> Result<Option<CallGroup>> {
    GROUP.with_borrow_mut(|group| {
        let outer = group.depth.checked_sub(1);
        group.depth = outer.ok_or_else(|| ErrorKind::InvalidUsage.because("ncclGroupEnd without ncclGroupStart"))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })
}

pub fn is_open() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

/// For the outcome of a call that moves data.
pub fn note(outcome: Result<()>) -> Result<()> {
    outcome.inspect_err(|error| {
        if is_open() && error.kind != ErrorKind::InProgress {
            GROUP.with_borrow_mut(|group| _ = group.error.get_or_insert_with(|| error.clone()));
        }
    })
}

/// # Safety
/// The work's buffers must be valid until it has run.
pub unsafe fn submit(work: GroupItem) -> Result<()> {
    match work {
        _ if is_open() => work.check().map(|()| GROUP.with_borrow_mut(|group| group.work.push(work))),
        // SAFETY: as the caller promises.
        GroupItem::Collective(communicator, call) => unsafe { communicator.run(&call) },
        // SAFETY: as the caller promises.
        GroupItem::Message(communicator, message) => unsafe { communicator.exchange(&[message]) },
        GroupItem::Blocking(work) => work(Ok(())),
    }
}

/// Runs `work` now, or at the end of the thread's group.
pub fn defer(work: impl FnOnce(Result<()>) -> Result<()> + Send + 'static) -> Result<()> {
    // SAFETY: it has no buffers.
    unsafe { submit(GroupItem::Blocking(Box::new(work))) }
}

/// Submits a collective that is faster in our library, unless its group has others. `forward` then passes it on.
///
/// # Safety
/// As for [`submit`].
pub unsafe fn submit_if_alone(
    comm: CommHandle,
    work: GroupItem,
    forward: impl FnOnce() -> Result<()> + 'static,
) -> Result<()> {
    if !is_open() {
        // SAFETY: as the caller promises.
        return unsafe { submit(work) };
    }
    if GROUP.with_borrow(|group| group.undecided.iter().any(|(other, _)| *other == comm)) {
        return forward_all(comm).and_then(|()| forward());
    }
    work.check()?;
    GROUP.with_borrow_mut(|group| group.undecided.push((comm, Routing::One(work, Box::new(forward)))));
    Ok(())
}

/// From now on, all of the communicator's collectives in this group go to NVIDIA's library.
pub fn forward_all(comm: CommHandle) -> Result<()> {
    let held = GROUP.with_borrow_mut(|group| {
        let index = group.undecided.iter().position(|(other, _)| *other == comm);
        let held = index.map(|index| group.undecided.remove(index).1);
        if group.depth > 0 {
            group.undecided.push((comm, Routing::Forwarded));
        }
        held
    });
    if let Some(Routing::One(_, forward)) = held { forward() } else { Ok(()) }
}

/// Passes a call on, and records it. In a group nothing starts yet, so the record waits for the end.
///
/// # Safety
/// As for [`recording::between_marks`].
pub unsafe fn record(comm: CommHandle, call: ForwardedCall, forward: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_open() {
        return forward().map(|()| GROUP.with_borrow_mut(|group| recording::merge(&mut group.forwarded, comm, call)));
    }
    // SAFETY: as the caller promises.
    unsafe { recording::between_marks(&[(comm, call)], forward) }
}

/// What a call returns whose work goes on in the background. In a group, the group's end says so.
pub fn in_progress() -> Result<()> {
    let in_group = GROUP.with_borrow_mut(|group| {
        group.has_work_in_background |= group.depth > 0;
        group.depth > 0
    });
    if in_group { Ok(()) } else { Err(ErrorKind::InProgress.because("in progress")) }
}

impl GroupItem {
    fn check(&self) -> Result<()> {
        match self {
            GroupItem::Collective(communicator, call) => communicator.check_call(call),
            GroupItem::Message(communicator, message) => communicator.check_message(message),
            GroupItem::Blocking(_) => Ok(()),
        }
    }
}

impl CallGroup {
    /// # Safety
    /// The buffers of all its calls must be valid.
    pub unsafe fn launch(self) -> Result<()> {
        let alone = self.undecided.into_iter().filter_map(|(_, collectives)| match collectives {
            Routing::One(work, _) => Some(work),
            Routing::Forwarded => None,
        });
        let mut batches = Vec::new();
        let mut blocking = Vec::new();
        for work in self.work.into_iter().chain(alone) {
            match work {
                GroupItem::Blocking(work) => blocking.push(work),
                _ if self.error.is_some() => {}
                GroupItem::Collective(communicator, call) => {
                    Batch::of(&mut batches, communicator).calls.push(call.in_bytes_unless_reducing())
                }
                GroupItem::Message(communicator, message) => {
                    Batch::of(&mut batches, communicator).messages.push(message)
                }
            }
        }
        for batch in batches.extract_if(.., |batch| batch.communicator.settings().gpu.is_none()) {
            // SAFETY: as the caller promises.
            blocking.push(Box::new(move |_| unsafe { run(&[batch]) }));
        }
        for batch in batches.iter_mut().filter(|batch| batch.calls.len() > 2) {
            batch.communicator.sort(&mut batch.calls);
        }
        // SAFETY: as the caller promises.
        unsafe {
            // Ours first, because NCCL too starts a group's collectives before its sends and receives.
            let enqueued = run(&batches);
            let end = || self.vendor.map_or(Ok(()), |vendor| call!(vendor, ncclGroupEnd()));
            let forwarded = recording::between_marks(&self.forwarded, end);
            let finished = in_threads(blocking, &forwarded);
            self.error.map_or(enqueued, Err).and(finished).and(forwarded)?;
        }
        if self.has_work_in_background { in_progress() } else { Ok(()) }
    }
}

/// One communicator's part of a group.
struct Batch {
    communicator: Arc<Communicator>,
    calls: Vec<Call>,
    messages: Vec<Message>,
}

impl Batch {
    fn of(batches: &mut Vec<Batch>, communicator: Arc<Communicator>) -> &mut Batch {
        let index =
            batches.iter().position(|batch| Arc::ptr_eq(&batch.communicator, &communicator)).unwrap_or_else(|| {
                batches.push(Batch { communicator, calls: Vec::new(), messages: Vec::new() });
                batches.len() - 1
            });
        &mut batches[index]
    }

    unsafe fn join_streams(&self) -> Result<()> {
        let of_calls = self.calls.iter().map(|call| call.stream);
        let mut streams: Vec<Stream> = of_calls.chain(self.messages.iter().map(|message| message.stream)).collect();
        streams.sort_by_key(|stream| stream.0);
        streams.dedup();
        // SAFETY: as the submitters have promised.
        if streams.len() > 1 { unsafe { self.communicator.join_streams(&streams) } } else { Ok(()) }
    }
}

/// The batches take turns. One thread may drive several ranks, and a launch blocks while the GPU's queue is full of
/// calls that wait for another of them.
unsafe fn run(batches: &[Batch]) -> Result<()> {
    // SAFETY: as the submitters have promised.
    unsafe {
        batches.iter().try_for_each(|batch| batch.join_streams())?;
        let mut unfinished: Vec<_> = batches.iter().map(|batch| (&batch.communicator, &batch.calls[..])).collect();
        while unfinished.iter().any(|(_, calls)| !calls.is_empty()) {
            for (communicator, calls) in unfinished.iter_mut().filter(|(_, calls)| !calls.is_empty()) {
                *calls = &calls[communicator.run_some(calls)?..];
            }
        }
        batches.iter().try_for_each(|batch| batch.communicator.exchange(&batch.messages))?;
        batches.iter().try_for_each(|batch| batch.join_streams())
    }
}

/// The parts may be waiting for each other.
fn in_threads(mut parts: Vec<Blocking>, forwarded: &Result<()>) -> Result<()> {
    let Some(last) = parts.pop() else { return Ok(()) };
    std::thread::scope(|scope| {
        let others: Vec<_> = parts.into_iter().map(|part| scope.spawn(|| part(forwarded.clone()))).collect();
        others.into_iter().fold(last(forwarded.clone()), |outcome, other| {
            outcome.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}
