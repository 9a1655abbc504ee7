//! Keeps a communicator's calls in order when they come on different streams, since they share its inboxes.
//!
//! A graph runs at some later time, and may be mixed with ordinary calls. So it has a node before its first call that
//! waits for the ordinary event, and one after its last that records it. That says nothing about two branches of one
//! graph, which a second event orders while they are captured.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use cudarc::driver::sys::{self, CUevent, CUgraph, CUgraphNode, CUstream};

use super::driver::{Gpu, cuda, is_ready};
use crate::{Result, Stream};

pub struct StreamOrder {
    pub last_call: Arc<LastCall>,
    last_captured_call: usize,
    /// The capture that `last_captured_call` belongs to.
    capture: Option<Capture>,
    /// The id of the stream that the last ordinary call was in.
    last_stream: Option<u64>,
}

/// Lets another thread wait for the calls so far. The GPU's context must be current for that.
pub struct LastCall {
    gpu: Gpu,
    /// It is never destroyed: a graph may refer to it for longer than the communicator lives.
    event: usize,
}

/// Those of all communicators, including dropped ones whose calls may still run.
static LAST_CALLS: Mutex<Vec<Arc<LastCall>>> = Mutex::new(Vec::new());

/// Held for reading while a call is put into a stream.
static LAUNCHING: RwLock<()> = RwLock::new(());
/// Whether the process maps its peers' buffers, and so may have to close them.
static MAY_CLOSE: AtomicBool = AtomicBool::new(false);

impl LastCall {
    fn new(gpu: Gpu) -> Result<Arc<LastCall>> {
        let last_call = Arc::new(LastCall { gpu, event: create_event()? });
        LAST_CALLS.lock().unwrap().push(last_call.clone());
        Ok(last_call)
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        is_ready("cuEventQuery", unsafe { sys::cuEventQuery(self.event as CUevent) })
    }
}

/// Whether no communicator of this process has a call that is unfinished.
pub fn all_calls_are_done() -> bool {
    let mut all_done = true;
    LAST_CALLS.lock().unwrap().retain(|call| {
        let is_running = call.gpu.is_alive() && matches!(call.gpu.apart_from_captures(|| call.is_done()), Ok(false));
        all_done &= !is_running;
        is_running || Arc::strong_count(call) > 1
    });
    all_done
}

/// Runs `work` if no call is unfinished, and lets none begin meanwhile. Closing a peer's memory waits for the whole
/// GPU and holds up every launch, so it must not wait for a kernel that needs a later one.
pub fn if_idle<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _no_launches = LAUNCHING.try_write().ok()?;
    all_calls_are_done().then(work)
}

pub fn expect_closing() {
    MAY_CLOSE.store(true, Ordering::Relaxed);
}

/// For sends and receives in another library, which [`if_idle`] must know of. Its collectives need no such care,
/// because all ranks launch them in one order.
///
/// # Safety
/// The streams must be valid.
pub unsafe fn with_foreign_messages(
    streams: impl Iterator<Item = Stream>,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    static IN_USE: Mutex<Vec<(u64, Arc<LastCall>)>> = Mutex::new(Vec::new());
    if !MAY_CLOSE.load(Ordering::Relaxed) {
        return launch();
    }
    let _launching = LAUNCHING.read();
    let outcome = launch();
    // SAFETY: the caller vouches for the stream, and the event is ours.
    let follow = |stream: Stream| unsafe {
        let Some(gpu) = Gpu::current()?.filter(|_| matches!(frontier(stream.0 as CUstream), Ok(None))) else {
            return Ok(());
        };
        let id = stream.id()?;
        let mut in_use = IN_USE.lock().unwrap();
        let is_reusable =
            |(its, last): &(u64, Arc<LastCall>)| last.gpu == gpu && (*its == id || last.is_done().unwrap_or(false));
        let last_call = match gpu.apart_from_captures(|| Ok(in_use.iter().position(is_reusable)))? {
            Some(index) => in_use.swap_remove(index).1,
            None => LastCall::new(gpu)?,
        };
        in_use.push((id, last_call.clone()));
        gpu.record(last_call.event, stream)
    };
    // A stream of another GPU than the current one cannot be followed, and that is no fault of the call's.
    streams.for_each(|stream| _ = follow(stream));
    outcome
}

fn create_event() -> Result<usize> {
    let mut event = null_mut();
    // SAFETY: the result has a place to go.
    unsafe { cuda!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }
        .map(|()| event as usize)
}

struct Capture {
    id: u64,
    /// The node that records `last_call`, and those that it follows.
    record: usize,
    follows: Vec<usize>,
}

/// Where a capturing stream stands.
struct Frontier {
    id: u64,
    graph: CUgraph,
    nodes: Vec<usize>,
}

impl StreamOrder {
    pub fn new(gpu: Gpu) -> Result<StreamOrder> {
        Ok(StreamOrder {
            last_call: LastCall::new(gpu)?,
            last_captured_call: create_event()?,
            capture: None,
            last_stream: None,
        })
    }

    /// Puts what `enqueue` adds to the stream after all earlier calls. It is told whether the stream is being captured.
    ///
    /// # Safety
    /// The stream must belong to the current context.
    pub unsafe fn in_turn(&mut self, stream: Stream, enqueue: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let _launching = LAUNCHING.read();
        let stream = stream.0 as CUstream;
        let last_call = self.last_call.event as CUevent;
        let last_captured_call = self.last_captured_call as CUevent;
        // SAFETY: the events are ours, the caller vouches for the stream, and nodes live as long as their capture.
        unsafe {
            let Some(Frontier { id, graph, .. }) = frontier(stream)? else {
                let id = Some(Stream(stream as usize).id()?);
                // A graph may have been launched in any stream.
                if std::mem::replace(&mut self.last_stream, id) != id || self.capture.is_some() {
                    cuda!(cuStreamWaitEvent(stream, last_call, 0))?;
                }
                enqueue(false)?;
                return cuda!(cuEventRecord(last_call, stream));
            };
            let capture = match &mut self.capture {
                Some(capture) if capture.id == id => {
                    cuda!(cuStreamWaitEvent(stream, last_captured_call, 0))?;
                    capture
                }
                other => {
                    let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
                    cuda!(cuStreamWaitEvent(stream, last_call, external))?;
                    let mut record = null_mut();
                    cuda!(cuGraphAddEventRecordNode(&mut record, graph, null(), 0, last_call))?;
                    other.insert(Capture { id, record: record as usize, follows: Vec::new() })
                }
            };
            enqueue(true)?;
            // The one node moves along, because a node between every two calls would take longer than a small call.
            let record = capture.record as CUgraphNode;
            let ends = frontier(stream)?.map(|frontier| frontier.nodes).unwrap_or_default();
            // CUDA removes no edge from a graph that allocates. There the earlier ones stay, which is only slower.
            let remove = |node: usize| cuda!(cuGraphRemoveDependencies(graph, &(node as CUgraphNode), &record, 1));
            capture.follows.retain(|node| ends.contains(node) || remove(*node).is_err());
            for node in ends {
                if !capture.follows.contains(&node) {
                    cuda!(cuGraphAddDependencies(graph, &(node as CUgraphNode), &record, 1))?;
                    capture.follows.push(node);
                }
            }
            cuda!(cuEventRecord(last_captured_call, stream))
        }
    }
}

unsafe fn frontier(stream: CUstream) -> Result<Option<Frontier>> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut id = 0;
    let mut graph = null_mut();
    let mut nodes = null();
    let mut count = 0;
    // SAFETY: the caller vouches for the stream, and the list is copied before the stream is used again.
    unsafe {
        cuda!(cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count))?;
        let is_active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then(|| Frontier { id, graph, nodes: (0..count).map(|at| *nodes.add(at) as usize).collect() }))
    }
}
