//! Channels for programs' own kernels. `kernels/include/rsrun/channels.cuh` is the kernels' side.
//!
//! They have connections of their own, so they work alike whichever library serves the program's communicator.

mod memory;
mod ports;
mod state;
mod trace;
mod watcher;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use self::memory::{ChannelMemory, Copier, RegionHandle};
use self::ports::Ports;
use self::state::{MAX_RANKS, VERSION, version_mismatch};
use self::trace::WaitReader;
use self::watcher::Watcher;
use crate::cuda::driver::cuda;
use crate::cuda::memory::Mapping;
use crate::host::HostExecutor;
use crate::wait::poll_until;
use crate::{Error, ErrorKind, Gpu, NewMembership, Result, Stream, UniqueId, abridged, background};

/// The ranks have just shared the id, so none is far behind.
const JOIN_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a rank that closes waits for its peers to take one more request.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// `rsrunChannelsInfo`.
#[repr(C)]
pub struct ChannelsInfo {
    handle: u64,
    buffer: u64,
    bytes: u64,
    memory_peers: u64,
    rank: u32,
    ranks: u32,
}

/// One rank's channels to all others. Without a GPU they are on host memory.
pub struct Channels {
    ports: Arc<Ports>,
    failure: Arc<OnceLock<Error>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Channels {
    pub fn check_version(version: i32) -> Result<()> {
        if version == VERSION as i32 { Ok(()) } else { Err(version_mismatch("the program", version.into())) }
    }

    /// Gives all ranks rank 0's new id. `broadcast` gets a buffer with room for one, and the stream to work in.
    pub fn pass_id(
        gpu: Option<Gpu>,
        rank: usize,
        broadcast: impl FnOnce(usize, Stream) -> Result<()>,
    ) -> Result<UniqueId> {
        let mut id = if rank == 0 { UniqueId::new()? } else { UniqueId([0; _]) };
        let copier = Copier::new(gpu)?;
        let Some((gpu, stream)) = &copier.0 else {
            return broadcast(id.0.as_mut_ptr() as usize, Stream::default()).map(|()| id);
        };
        let buffer = gpu.apart_from_captures(|| Mapping::allocate(*gpu, id.0.len(), id.0.len(), stream))?;
        // SAFETY: the buffer is as large as the id.
        unsafe {
            copier.write(buffer.address, id.0.as_ptr(), id.0.len())?;
            gpu.with(|| broadcast(buffer.address as usize, stream.0).and_then(|()| stream.synchronize()))?;
            copier.read(id.0.as_mut_ptr(), buffer.address, id.0.len()).map(|()| id)
        }
    }

    /// Returns once all ranks have called it with the same id. All succeed, or all fail.
    pub fn join(NewMembership { id, rank, ranks }: NewMembership, gpu: Option<Gpu>, bytes: usize) -> Result<Channels> {
        if ranks > MAX_RANKS {
            return Err(
                ErrorKind::InvalidUsage.because(format!("channels serve at most {MAX_RANKS} ranks, not {ranks}"))
            );
        }
        let mut host = HostExecutor::join(&id, rank, ranks, Some(JOIN_TIMEOUT))?;
        let member = host.connections().tracer.member;
        let allocated = ChannelMemory::allocate(gpu, member, bytes, ports::staging_bytes(ranks));
        let mut memory = on_all_ranks(&mut host, allocated)?;
        let offer = on_all_ranks(&mut host, memory.offer())?;
        let offers = host.share(&offer)?;
        compare(&offers)?;
        let job_ranks = host.share(&std::env::var("RANK").ok().and_then(|rank| rank.parse::<u32>().ok()))?;
        let connected = memory.connect(&offers).and_then(|()| {
            (0..ranks).filter(|&peer| peer != rank).try_for_each(|peer| host.connections().watch(peer))?;
            Ok([Copier::new(gpu)?, Copier::new(gpu)?])
        });
        let [for_sending, for_receiving] = on_all_ranks(&mut host, connected)?;
        // A trace knows a peer's rank in the job only from a call that the peer has recorded.
        host.barrier()?;

        let ports = Arc::new(Ports::new(host, memory));
        let channels = Channels { ports, failure: Arc::default(), threads: Mutex::default() };
        let failure = channels.failure.clone();
        channels.start("rsrun-port-send", move |ports| ports.send_requests(&for_sending))?;
        channels.start("rsrun-port-recv", move |ports| ports.receive(&for_receiving))?;
        channels.start("rsrun-channels", move |ports| {
            let mut waits = WaitReader::default();
            Watcher::new(ports, &failure, job_ranks).run(&mut waits);
            // This tells the peers, and ends the receiving thread. What they have not received is no longer of interest.
            let _ = ports.host.close();
            waits.read(ports.memory.host_state(), &ports.host.connections().tracer);
            Ok(())
        })?;
        Ok(channels)
    }

    fn start(&self, name: &str, work: impl FnOnce(&Ports) -> Result<()> + Send + 'static) -> Result<()> {
        let ports = self.ports.clone();
        let thread = background::spawn(name, move || _ = work(&ports).map_err(|error| ports.failure.set(error)))?;
        self.threads.lock().unwrap_or_else(PoisonError::into_inner).push(thread);
        Ok(())
    }

    pub fn info(&self) -> ChannelsInfo {
        let memory = &self.ports.memory;
        let head = &memory.head;
        let memory_peers = head.peers.iter().rfold(0, |bits, &address| bits << 1 | u64::from(address != 0));
        let handle = memory.state();
        let buffer = memory.buffer();
        ChannelsInfo { handle, buffer, bytes: head.bytes, memory_peers, rank: head.rank, ranks: head.ranks }
    }

    /// A bad call of a kernel's, or a wait that cannot end. It is quick, and calls no CUDA.
    pub fn failure(&self) -> Option<Error> {
        let memory = &self.ports.memory;
        self.failure.get().cloned().or_else(|| memory.host_state().fault(&memory.head))
    }

    pub fn health(&self) -> Result<()> {
        let is_aborted = self.ports.memory.host_state().has_been_aborted();
        let abort = || is_aborted.then(|| ErrorKind::InvalidUsage.because("the channels were aborted"));
        self.failure().or_else(abort).map_or(Ok(()), Err)
    }

    /// Ends every wait, from any thread. It needs no peer and calls no CUDA.
    pub fn abort(&self) {
        self.ports.memory.host_state().is_aborted.store(1, Relaxed);
    }

    /// Waits until no kernel can use the channels. An error means that CUDA has shut down or is broken.
    pub fn await_kernels(&self) -> Result<()> {
        if self.failure().is_some() {
            self.abort();
        }
        // SAFETY: it takes no arguments.
        self.ports.memory.gpu.map_or(Ok(()), |gpu| gpu.with(|| unsafe { cuda!(cuCtxSynchronize()) }))
    }

    /// Sends what the port channels hold, and aborts. The memory stays.
    pub fn close(&self) {
        let done = || self.ports.memory.host_state().requests_done.load(Relaxed);
        let is_over = || self.ports.is_drained() || self.ports.failure.get().is_some() || self.health().is_err();
        let mut before = None;
        while before.replace(done()) != Some(done()) && !poll_until(DRAIN_TIMEOUT, is_over) {}
        self.abort();
        let threads = std::mem::take(&mut *self.threads.lock().unwrap_or_else(PoisonError::into_inner));
        threads.iter().for_each(|thread| thread.thread().unpark());
        // A thread may be stuck in CUDA behind the program's work. It keeps alive what it uses.
        if poll_until(DRAIN_TIMEOUT, || threads.iter().all(JoinHandle::is_finished)) {
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        self.abort();
    }
}

/// A step that fails on one rank fails on all, with the same words.
fn on_all_ranks<T>(host: &mut HostExecutor, outcome: Result<T>) -> Result<T> {
    let complaints = host.share(&outcome.as_ref().err().map(|error| abridged(&error.message)))?;
    match complaints.into_iter().enumerate().find_map(|(rank, complaint)| Some((rank, complaint?))) {
        Some((rank, complaint)) => Err(ErrorKind::System.because(format!("on rank {rank}, {complaint}"))),
        None => outcome,
    }
}

fn compare(offers: &[RegionHandle]) -> Result<()> {
    let first = &offers[0];
    let difference = offers.iter().enumerate().find_map(|(rank, offer)| {
        if offer.bytes != first.bytes {
            return Some(format!(
                "rank 0 asks for a buffer of {} bytes, but rank {rank} for {}",
                first.bytes, offer.bytes
            ));
        }
        (offer.is_on_gpu != first.is_on_gpu).then(|| format!("of ranks 0 and {rank}, only one has a GPU"))
    });
    difference.map_or(Ok(()), |difference| Err(ErrorKind::InvalidArgument.because(difference)))
}
