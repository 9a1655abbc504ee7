//! One end of a link through a plug-in: a connection in each direction, with a request for each slot.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::Thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::abi::{ListenerHandle, Plugin, PluginHandle};
use crate::transport::rdma::endpoint::{Endpoint, RING_BYTES, Rings, SLOT_BYTES, SLOTS, own_host_name};
use crate::transport::waker::Waker;
use crate::{Error, Result};

/// Longer than anyone sleeps without arming again.
const ARMED_FOR: Duration = Duration::from_millis(50);

/// What one end tells the other.
#[derive(Serialize, Deserialize)]
pub struct PluginDescription {
    /// Such as `rdmap0 on node1`.
    name: String,
    invitation: ListenerHandle,
}

/// One direction. Slots are counted from the first that was ever used.
#[derive(Default)]
struct SlotQueue {
    connection: Option<PluginHandle>,
    registration: Option<PluginHandle>,
    /// The oldest comes first.
    requests: VecDeque<PluginHandle>,
    finished: u64,
    /// The bytes of slots that wait for the plug-in to take them, or for the reader to.
    waiting: VecDeque<usize>,
}

impl SlotQueue {
    fn handles(&self) -> Option<[PluginHandle; 2]> {
        Some([self.connection?, self.registration?])
    }

    fn slots_in_use(&self) -> usize {
        self.requests.len() + self.waiting.len()
    }

    /// The slot that the next request is for.
    fn next_slot(&self) -> u64 {
        self.finished + self.requests.len() as u64
    }
}

/// Both the link's user and the network's thread drive it.
pub struct Transfers {
    plugin: Plugin,
    device: c_int,
    listener: Option<PluginHandle>,
    name: String,
    peer: Option<PluginDescription>,
    outgoing: SlotQueue,
    incoming: SlotQueue,
    failure: Option<Error>,
    armed_until: Option<Instant>,
    waker: Arc<Waker>,
    rings: Rings,
}

impl Transfers {
    pub fn progress(&mut self) {
        let state = |of: &Transfers| (of.outgoing.finished, of.incoming.finished, of.is_ready(), of.failure.is_some());
        let before = state(self);
        if self.failure.is_none() {
            // SAFETY: the handles are open until we are dropped, and a slot is left alone while it has a request.
            let outcome = unsafe { self.set_up().and_then(|()| self.receive()).and_then(|()| self.send()) };
            self.failure = outcome.err().map(|error| error.kind.because(format!("{error}, {}", self.describe())));
        }
        if state(self) != before && self.armed_until.take().is_some() {
            self.waker.wake();
        }
    }

    /// Whether somebody waits for news of it.
    pub fn is_awaited(&self) -> bool {
        self.failure.is_none() && (!self.is_ready() || self.armed_until.is_some_and(|end| Instant::now() < end))
    }

    fn is_ready(&self) -> bool {
        self.outgoing.handles().is_some() && self.incoming.handles().is_some()
    }

    fn describe(&self) -> String {
        format!("from {} to {}", self.name, self.peer.as_ref().map_or("its peer", |peer| &peer.name))
    }

    unsafe fn set_up(&mut self) -> Result<()> {
        let plugin = self.plugin;
        if let (None, Some(peer)) = (self.outgoing.connection, &mut self.peer) {
            self.outgoing.connection = plugin.connect(self.device, &mut peer.invitation)?;
        }
        // SAFETY: as the caller promises.
        unsafe {
            if let Some(listener) = self.listener {
                self.incoming.connection = plugin.accept(listener)?;
                plugin.close(None, None, self.listener.take_if(|_| self.incoming.connection.is_some()));
            }
            for (flow, ring) in
                [(&mut self.outgoing, self.rings.outgoing(0)), (&mut self.incoming, self.rings.incoming(0))]
            {
                if let (Some(connection), None) = (flow.connection, flow.registration) {
                    flow.registration = Some(plugin.register(connection, ring, RING_BYTES)?);
                }
            }
        }
        Ok(())
    }

    unsafe fn send(&mut self) -> Result<()> {
        let plugin = self.plugin;
        let flow = &mut self.outgoing;
        let Some(handles) = flow.handles() else { return Ok(()) };
        // SAFETY: as the caller promises.
        unsafe {
            while let Some(&bytes) = flow.waiting.front()
                && let Some(request) = plugin.send(handles, self.rings.outgoing(flow.next_slot()), bytes)?
            {
                flow.waiting.pop_front();
                flow.requests.push_back(request);
            }
            while let Some(&request) = flow.requests.front()
                && plugin.test(request)?.is_some()
            {
                flow.requests.pop_front();
                flow.finished += 1;
            }
        }
        Ok(())
    }

    unsafe fn receive(&mut self) -> Result<()> {
        let plugin = self.plugin;
        let flow = &mut self.incoming;
        let Some(handles) = flow.handles() else { return Ok(()) };
        // SAFETY: as the caller promises.
        unsafe {
            while flow.slots_in_use() < SLOTS
                && let Some(request) = plugin.receive(handles, self.rings.incoming(flow.next_slot()), SLOT_BYTES)?
            {
                flow.requests.push_back(request);
            }
            while let Some(&request) = flow.requests.front()
                && let Some(bytes) = plugin.test(request)?
            {
                flow.requests.pop_front();
                flow.finished += 1;
                flow.waiting.push_back(bytes.min(SLOT_BYTES));
            }
        }
        Ok(())
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // SAFETY: each handle is closed once, and before the rings are unmapped.
        unsafe {
            [&self.outgoing, &self.incoming]
                .into_iter()
                .filter_map(SlotQueue::handles)
                .for_each(|its| self.plugin.deregister(its));
            self.plugin.close(self.outgoing.connection, self.incoming.connection, self.listener);
        }
    }
}

pub struct PluginConnection {
    pub transfers: Arc<Mutex<Transfers>>,
    waker: Arc<Waker>,
    poller: Thread,
}

impl PluginConnection {
    /// `poller` is the thread that is to drive it while its user does not.
    pub fn listen(
        plugin: Plugin,
        (device, name): (c_int, &str),
        poller: Thread,
    ) -> Result<(PluginConnection, PluginDescription)> {
        let rings = Rings::new(0)?;
        let waker = Arc::new(Waker::new()?);
        let (listener, invitation) = plugin.listen(device)?;
        let name = format!("{name} on {}", own_host_name());
        let transfers = Transfers {
            plugin,
            device,
            listener: Some(listener),
            name: name.clone(),
            peer: None,
            outgoing: SlotQueue::default(),
            incoming: SlotQueue::default(),
            failure: None,
            armed_until: None,
            waker: waker.clone(),
            rings,
        };
        Ok((
            PluginConnection { transfers: Arc::new(Mutex::new(transfers)), waker, poller },
            PluginDescription { name, invitation },
        ))
    }

    fn lock(&self) -> MutexGuard<'_, Transfers> {
        self.transfers.lock().unwrap()
    }
}

impl Endpoint for PluginConnection {
    fn connect(&mut self, answer: Value) -> Result<()> {
        self.lock().peer = Some(serde_json::from_value(answer)?);
        self.poller.unpark();
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.lock().is_ready()
    }

    fn describe(&self) -> String {
        self.lock().describe()
    }

    fn progress(&mut self) -> Result<()> {
        let mut transfers = self.lock();
        transfers.progress();
        transfers.failure.clone().map_or(Ok(()), Err)
    }

    fn free_slot(&mut self) -> Option<&mut [u8]> {
        let Transfers { outgoing, rings, .. } = &*self.lock();
        let slot = rings.outgoing(outgoing.finished + outgoing.slots_in_use() as u64);
        // SAFETY: it has no request until it is posted, and the rings live as long as we do.
        (outgoing.slots_in_use() < SLOTS).then(|| unsafe { slice::from_raw_parts_mut(slot, SLOT_BYTES) })
    }

    fn post(&mut self, bytes: usize) {
        let mut transfers = self.lock();
        transfers.outgoing.waiting.push_back(bytes);
        transfers.progress();
    }

    fn filled_slot(&mut self) -> Option<&[u8]> {
        let Transfers { incoming, rings, .. } = &*self.lock();
        let slot = rings.incoming(incoming.finished - incoming.waiting.len() as u64);
        // SAFETY: it has no request until it is released, and the rings live as long as we do.
        incoming.waiting.front().map(|&bytes| unsafe { slice::from_raw_parts(slot, bytes) })
    }

    fn release(&mut self) {
        self.lock().incoming.waiting.pop_front();
    }

    fn is_delivered(&self) -> bool {
        self.lock().outgoing.slots_in_use() == 0
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.as_fd()]
    }

    fn arm(&mut self) {
        self.lock().armed_until = Some(Instant::now() + ARMED_FOR);
        self.poller.unpark();
    }

    fn disarm(&mut self) {
        self.lock().armed_until = None;
        self.waker.reset();
    }
}
