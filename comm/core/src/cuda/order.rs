//! Keeps a communicator's calls in order when they come on different streams, since they share its inboxes.
//!
//! A graph runs at some later time, and may be mixed with ordinary calls. So it has a node before its first call that
//! waits for the ordinary event, and one after its last that records it. That says nothing about two branches of one
//! graph, which a second event orders while they are captured.

use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUevent, CUgraph, CUgraphNode, CUstream};

use super::driver::{Gpu, cuda, is_ready};
use crate::{Result, Stream};

pub struct StreamOrder {
    pub last_call: Arc<LastCall>,
    last_captured_call: usize,
    /// The capture that `last_captured_call` belongs to.
    capture: Option<Capture>,
}

/// Lets another thread wait for the calls so far. The GPU's context must be current for that.
pub struct LastCall {
    gpu: Gpu,
    /// It is never destroyed: a graph may refer to it for longer than the communicator lives.
    event: usize,
}

/// Those of all communicators, including dropped ones whose calls may still run.
static LAST_CALLS: Mutex<Vec<Arc<LastCall>>> = Mutex::new(Vec::new());

impl LastCall {
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { cuda!(cuEventSynchronize(self.event as CUevent)) }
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
        let create = || {
            let mut event = null_mut();
            // SAFETY: the result has a place to go.
            unsafe { cuda!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }
                .map(|()| event as usize)
        };
        let last_call = Arc::new(LastCall { gpu, event: create()? });
        LAST_CALLS.lock().unwrap().push(last_call.clone());
        Ok(StreamOrder { last_call, last_captured_call: create()?, capture: None })
    }

    /// Puts what `enqueue` adds to the stream after all earlier calls.
    ///
    /// # Safety
    /// The stream must belong to the current context.
    pub unsafe fn in_turn(&mut self, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let stream = stream.0 as CUstream;
        let last_call = self.last_call.event as CUevent;
        let last_captured_call = self.last_captured_call as CUevent;
        // SAFETY: the events are ours, the caller vouches for the stream, and nodes live as long as their capture.
        unsafe {
            let Some(Frontier { id, graph, .. }) = frontier(stream)? else {
                cuda!(cuStreamWaitEvent(stream, last_call, 0))?;
                enqueue()?;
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
            enqueue()?;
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
