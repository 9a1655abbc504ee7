//! Keeps a communicator's calls in order when they come on different streams, since they share its inboxes.
//!
//! A graph runs at some later time, and may be mixed with ordinary calls. So it has a node before its first call that
//! waits for the ordinary event, and one after its last that records it. That says nothing about two branches of one
//! graph, which a second event orders while they are captured.

use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUevent, CUgraph, CUgraphNode, CUresult, CUstream};

use super::driver::{check, cuda};
use crate::{Result, Stream};

pub struct StreamOrder {
    last_call: usize,
    last_captured_call: usize,
    /// The capture that `last_captured_call` belongs to.
    capture: Option<Capture>,
}

/// Lets another thread wait for the calls so far.
#[derive(Clone, Copy)]
pub struct LastCall(usize);

impl LastCall {
    pub fn wait(self) -> Result<()> {
        // SAFETY: the event is never destroyed.
        unsafe { cuda!(cuEventSynchronize(self.0 as CUevent)) }
    }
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
    pub fn new() -> Result<StreamOrder> {
        let create = || {
            let mut event = null_mut();
            // SAFETY: the result has a place to go.
            unsafe { cuda!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }
                .map(|()| event as usize)
        };
        // They are never destroyed: a graph may refer to one for longer than the communicator lives.
        Ok(StreamOrder { last_call: create()?, last_captured_call: create()?, capture: None })
    }

    /// Puts what `enqueue` adds to the stream after all earlier calls.
    ///
    /// # Safety
    /// The stream must belong to the current context.
    pub unsafe fn in_turn(&mut self, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let (stream, last_call, last_captured_call) =
            (stream.0 as CUstream, self.last_call as CUevent, self.last_captured_call as CUevent);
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
            for node in capture.follows.drain(..) {
                cuda!(cuGraphRemoveDependencies(graph, &(node as CUgraphNode), &record, 1))?;
            }
            for node in frontier(stream)?.into_iter().flat_map(|frontier| frontier.nodes) {
                cuda!(cuGraphAddDependencies(graph, &(node as CUgraphNode), &record, 1))?;
                capture.follows.push(node);
            }
            cuda!(cuEventRecord(last_captured_call, stream))
        }
    }

    pub fn last_call(&self) -> LastCall {
        LastCall(self.last_call)
    }

    /// Whether the GPU has finished every call.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        match unsafe { sys::cuEventQuery(self.last_call as CUevent) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }
}

unsafe fn frontier(stream: CUstream) -> Result<Option<Frontier>> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut id, mut graph, mut nodes, mut count) = (0, null_mut(), null(), 0);
    // SAFETY: the caller vouches for the stream, and the list is copied before the stream is used again.
    unsafe {
        cuda!(cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count))?;
        let is_active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then(|| Frontier { id, graph, nodes: (0..count).map(|at| *nodes.add(at) as usize).collect() }))
    }
}
