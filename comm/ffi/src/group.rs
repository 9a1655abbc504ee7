//! `ncclGroupStart` and `ncclGroupEnd`. Groups belong to a thread and nest; nothing starts before the last end.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::Arc;

use rsrun_comm::forwarded::Passage;
use rsrun_comm::{Call, Collective, Communicator, ErrorKind, Message, Result};

use crate::handles::Handle;
use crate::outcome::{answer, required};
use crate::vendor::{Vendor, recording};

type Blocking = Box<dyn FnOnce() -> Result<()> + Send>;

pub enum Work {
    Collective(Arc<Communicator>, Call),
    Message(Arc<Communicator>, Message),
    /// Making a communicator, which waits for ranks that may be later in the same group.
    Creation(Blocking),
}

#[derive(Default)]
struct Group {
    depth: usize,
    deferred: Vec<Work>,
    /// NVIDIA's library, once it has a group open for the calls that were passed on.
    vendor: Option<&'static Vendor>,
    passages: Vec<(Handle, Passage)>,
    has_work_in_background: bool,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub struct Simulation {
    header: [u64; 2],
    microseconds: f32,
}

// A rough model of one node, for `ncclGroupSimulateEnd`.
const CALL_MICROSECONDS: f32 = 5.0;
const BYTES_PER_MICROSECOND: f32 = 100e3;

/// # Safety
/// The work's buffers must be valid until it has run.
pub unsafe fn submit(work: Vec<Work>) -> Result<()> {
    if is_open() {
        GROUP.with_borrow_mut(|group| group.deferred.extend(work));
        return Ok(());
    }
    // SAFETY: as the caller promises.
    unsafe { run(work) }
}

pub fn is_open() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

pub fn note_passage(comm: Handle, passage: Passage) {
    GROUP.with_borrow_mut(|group| recording::merge(&mut group.passages, comm, passage));
}

/// Makes the next call to NVIDIA's library part of this thread's group, if there is one.
pub fn extend_to(vendor: &'static Vendor) -> Result<()> {
    let opens = GROUP.with_borrow_mut(|group| group.depth > 0 && group.vendor.replace(vendor).is_none());
    // SAFETY: it takes no arguments.
    if opens { unsafe { vendor.call(c"ncclGroupStart", &[]) } } else { Ok(()) }
}

/// What a call returns whose work goes on in the background. In a group, the group's end says so.
pub fn in_progress() -> Result<()> {
    let in_group = GROUP.with_borrow_mut(|group| {
        group.has_work_in_background |= group.depth > 0;
        group.depth > 0
    });
    if in_group { Ok(()) } else { Err(ErrorKind::InProgress.because("in progress")) }
}

/// Returns the group if that was its last end.
fn leave() -> Result<Option<Group>> {
    GROUP.with_borrow_mut(|group| {
        let outer = group.depth.checked_sub(1);
        group.depth = outer.ok_or_else(|| ErrorKind::InvalidUsage.because("ncclGroupEnd without ncclGroupStart"))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> c_int {
    answer(|| {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupEnd() -> c_int {
    // SAFETY: as every submitter has promised.
    answer(|| unsafe {
        let Some(group) = leave()? else { return Ok(()) };
        let end = || group.vendor.map_or(Ok(()), |vendor| vendor.call(c"ncclGroupEnd", &[]));
        let passed_on = recording::between_marks(&group.passages, end);
        run(group.deferred).and(passed_on)?;
        if group.has_work_in_background { in_progress() } else { Ok(()) }
    })
}

/// Ends a group without running its calls, and estimates how long they would take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupSimulateEnd(simulation: Option<&mut Simulation>) -> c_int {
    answer(|| {
        let (Some(group), simulation) = (leave()?, required(simulation, "simInfo")?) else { return Ok(()) };
        simulation.microseconds = 0.0;
        if let Some(vendor) = group.vendor {
            // SAFETY: nccl.h asks the same of the caller.
            unsafe { vendor.call(c"ncclGroupSimulateEnd", &[&raw mut *simulation as usize]) }?;
        }
        let times = group.deferred.iter().map(|work| CALL_MICROSECONDS + work.bytes_moved() / BYTES_PER_MICROSECOND);
        simulation.microseconds += times.sum::<f32>();
        Ok(())
    })
}

crate::profiling_names::twins!(ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd);

impl Work {
    /// Over the busiest rank's link, in one direction.
    fn bytes_moved(&self) -> f32 {
        match self {
            Work::Collective(communicator, call) => {
                let (ranks, block) = (communicator.ranks() as f32, call.count as f32 * call.data_type.size() as f32);
                match call.collective {
                    Collective::AllReduce => 2.0 * block * (ranks - 1.0) / ranks,
                    Collective::Reduce { .. } | Collective::Broadcast { .. } => block,
                    _ => block * (ranks - 1.0),
                }
            }
            Work::Message(_, message) => message.bytes as f32,
            Work::Creation(_) => 0.0,
        }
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

    unsafe fn run(self) -> Result<()> {
        // SAFETY: as the submitters have promised.
        unsafe {
            self.calls.iter().try_for_each(|call| self.communicator.run(call))?;
            if self.messages.is_empty() { Ok(()) } else { self.communicator.exchange(&self.messages) }
        }
    }
}

unsafe fn run(work: Vec<Work>) -> Result<()> {
    let (mut batches, mut blocking) = (Vec::new(), Vec::<Blocking>::new());
    for item in work {
        match item {
            Work::Collective(communicator, call) => Batch::of(&mut batches, communicator).calls.push(call),
            Work::Message(communicator, message) => Batch::of(&mut batches, communicator).messages.push(message),
            Work::Creation(create) => blocking.push(create),
        }
    }
    for batch in batches {
        let only_enqueues = batch.communicator.settings().gpu.is_some();
        // SAFETY: as the submitters have promised.
        let run = move || unsafe { batch.run() };
        if only_enqueues { run()? } else { blocking.push(Box::new(run)) }
    }
    // Whatever blocks gets a thread, because the parts may be waiting for each other.
    let Some(last) = blocking.pop() else { return Ok(()) };
    std::thread::scope(|scope| {
        let others: Vec<_> = blocking.into_iter().map(|part| scope.spawn(part)).collect();
        others.into_iter().fold(last(), |outcome, other| {
            outcome.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}
