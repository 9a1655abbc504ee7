//! Lets the peers in other processes work straight on a rank's buffers.
//!
//! A call that meets a new buffer only notes it, and goes through the inboxes. A thread then exports the buffer, each
//! peer's thread maps it and answers with its address, and later calls offer those addresses. None of it is collective.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::poll::{PollTimeout, poll};
use rsrun_kernels::cuda::MAX_RANKS;
use rsrun_sys::random;
use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use super::exports::Exports;
use super::imports::{Imports, SegmentOffer};
use super::segments::{MemoryHandle, Segment};
use super::{agree, agree_on_success, order};
use crate::host::HostExecutor;
use crate::transport::Waker;
use crate::transport::listener::{self, Incoming, Listener};
use crate::transport::socket::{self, SocketAddress};
use crate::wait::{WaitLimits, poll_until};
use crate::{Result, in_background, log};

/// Less passes through the inboxes as quickly.
const LEAST_BYTES: usize = 1 << 20;
const WAIT_FOR_CLOSING: Duration = Duration::from_secs(2);
/// Nothing tells of a buffer that is freed.
const REVIEW_MILLISECONDS: u8 = 20;
/// Between looks for a moment at which no call is running.
const RETRY_MILLISECONDS: u8 = 1;

#[derive(Serialize, Deserialize)]
struct MappingNotice {
    sender: usize,
    export: u64,
    subject: MappingAction,
}

#[derive(Serialize, Deserialize)]
enum MappingAction {
    Map(SegmentOffer),
    Mapped { address: u64 },
    Close,
    Closed,
}

pub struct Registry {
    gpu: Gpu,
    exports: Mutex<Exports>,
    waker: Arc<Waker>,
    /// A call hangs, or a peer does, so that it is of no use to wait again.
    is_stuck: AtomicBool,
}

impl Registry {
    /// The ranks of a node call this together. `rank` is the place on the node.
    pub fn open(gpu: Gpu, rank: usize, host: &mut HostExecutor) -> Result<Arc<Registry>> {
        let listen = || {
            let name = random::word()?;
            let secret = random::secret()?;
            Result::Ok((name, Listener::new(vec![socket::listen_on_node(name)?], secret), Arc::new(Waker::new()?)))
        };
        let (name, listener, waker) = agree_on_success(host, listen())?;
        let contacts = agree(host, Ok((name, listener.secret)))?;
        let exports = Mutex::new(Exports::new(rank, contacts.len()));
        let registry = Arc::new(Registry { gpu, exports, waker: waker.clone(), is_stuck: AtomicBool::new(false) });
        let mapper = Mapper { gpu, rank, name: host.rank(), contacts, listener, waker, imports: Imports::default() };
        let weak = Arc::downgrade(&registry);
        order::expect_closing();
        agree_on_success(host, in_background("rsrun-map", move || mapper.run(&weak))).map(|()| registry)
    }

    /// The buffer as each rank addresses it, once all can. The GPU's context must be current.
    pub fn addresses(&self, buffer: usize, bytes: usize, is_for_graph: bool) -> Option<[u64; MAX_RANKS]> {
        let mut exports = self.exports.lock().unwrap();
        let made = exports.made;
        // A graph keeps the addresses for good.
        let addresses = exports.look_up(buffer, bytes, is_for_graph || bytes < LEAST_BYTES);
        if exports.made != made {
            self.waker.wake();
        }
        addresses
    }

    /// Memory that CUDA cannot export is left as it is.
    pub fn register(&self, buffer: usize, bytes: usize) {
        let _ = self.gpu.with(|| {
            self.exports.lock().unwrap().register(buffer, bytes);
            Ok(())
        });
        self.waker.wake();
    }

    /// The program may free the buffer next, so this waits until the calls so far are done and the peers have closed
    /// their mappings. PyTorch also calls it on its way to an abort, so the wait has a limit.
    pub fn deregister(&self, buffer: usize, is_aborted: impl Fn() -> bool) {
        let Some(number) = self.exports.lock().unwrap().deregister(buffer) else { return };
        self.waker.wake();
        let may_return = || self.is_stuck.load(SeqCst) || is_aborted() || !self.exports.lock().unwrap().has(number);
        self.is_stuck.fetch_or(!poll_until(WAIT_FOR_CLOSING, may_return), SeqCst);
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.waker.wake();
    }
}

/// The thread's own.
struct Mapper {
    gpu: Gpu,
    rank: usize,
    /// In the communicator.
    name: usize,
    /// The name of each rank's listener, and its secret.
    contacts: Vec<(u64, u128)>,
    listener: Listener,
    waker: Arc<Waker>,
    imports: Imports,
}

impl Mapper {
    /// An error means that CUDA has shut down.
    fn run(mut self, registry: &Weak<Registry>) {
        let gpu = self.gpu;
        let mut timeout = PollTimeout::NONE;
        loop {
            let _ =
                poll(&mut self.listener.descriptors().chain([self.waker.descriptor()]).collect::<Vec<_>>(), timeout);
            self.waker.reset();
            let Some(registry) = registry.upgrade() else { break };
            match gpu.apart_from_captures(|| self.work(&registry.exports)) {
                Ok(next) => timeout = next,
                Err(_) => return,
            }
        }
        self.imports.retire_all();
        let Mapper { mut imports, .. } = self;
        while imports.has_retired() && gpu.is_alive() {
            let _ = gpu.apart_from_captures(|| Ok(imports.close_retired()));
            std::thread::sleep(Duration::from_millis(REVIEW_MILLISECONDS.into()));
        }
    }

    /// Returns when to come back.
    fn work(&mut self, exports: &Mutex<Exports>) -> Result<PollTimeout> {
        while let Some(Incoming { payload, attachment, .. }) = self.listener.admit(MAX_RANKS)? {
            self.follow(payload, attachment, exports);
        }
        let free_bytes = self.gpu.free_bytes()?;
        let next = exports.lock().unwrap().review(free_bytes);
        if let Some((export, segments)) = &next {
            self.announce(*export, segments, exports);
        }
        if exports.lock().unwrap().has_withdrawn() {
            for export in order::if_idle(|| exports.lock().unwrap().close_withdrawn()).unwrap_or_default() {
                for _gone in self.peers().filter(|&peer| !self.tell(peer, export, MappingAction::Close, None)) {
                    exports.lock().unwrap().note_closing(export);
                }
            }
        }
        for (owner, export) in self.imports.close_retired() {
            self.tell(owner, export, MappingAction::Closed, None);
        }
        let exports = exports.lock().unwrap();
        Ok(match next {
            Some(_) => PollTimeout::ZERO,
            None if exports.has_withdrawn() || self.imports.has_retired() => RETRY_MILLISECONDS.into(),
            None if exports.is_empty() => PollTimeout::NONE,
            None => REVIEW_MILLISECONDS.into(),
        })
    }

    fn follow(
        &mut self,
        MappingNotice { sender, export, subject }: MappingNotice,
        attachment: Option<OwnedFd>,
        exports: &Mutex<Exports>,
    ) {
        match subject {
            MappingAction::Map(offer) => {
                if let Some(address) = self.imports.map(self.gpu, (sender, export), &offer, attachment) {
                    self.tell(sender, export, MappingAction::Mapped { address }, None);
                }
            }
            MappingAction::Mapped { address } => {
                if let Some(start) = exports.lock().unwrap().note_answer(export, sender, address) {
                    log::info(|| format!("rank {}: all peers have mapped the memory at {start:#x}", self.name));
                }
            }
            MappingAction::Close => self.imports.retire((sender, export)),
            MappingAction::Closed => exports.lock().unwrap().note_closing(export),
        }
    }

    fn announce(&self, export: u64, segments: &[Segment], exports: &Mutex<Exports>) {
        let handles: Result<Vec<MemoryHandle>> = segments.iter().map(Segment::export).collect();
        let export_bytes = segments.iter().map(|segment| segment.bytes).sum();
        for peer in self.peers() {
            let offer = |(segment, handle): (&Segment, &MemoryHandle)| {
                let (handle, attachment) = match handle {
                    MemoryHandle::Ipc(handle) => (Some(handle.clone()), None),
                    MemoryHandle::Descriptor(descriptor) => (None, descriptor.try_clone().ok()),
                };
                let offset = (segment.start - segments[0].start) as usize;
                self.tell(
                    peer,
                    export,
                    MappingAction::Map(SegmentOffer { export_bytes, offset, bytes: segment.bytes, handle }),
                    attachment,
                )
            };
            if !handles.as_ref().is_ok_and(|handles| segments.iter().zip(handles).all(offer)) {
                exports.lock().unwrap().note_answer(export, peer, 0);
            }
        }
    }

    /// Returns whether the peer is there.
    fn tell(&self, peer: usize, export: u64, subject: MappingAction, attachment: Option<OwnedFd>) -> bool {
        let ((name, secret), notice) = (self.contacts[peer], MappingNotice { sender: self.rank, export, subject });
        let sent =
            listener::connect(SocketAddress::Node(name), secret, &notice, attachment, &WaitLimits::default(), "a peer");
        matches!(sent, Ok(Some(_)))
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.contacts.len()).filter(|&peer| peer != self.rank)
    }
}
