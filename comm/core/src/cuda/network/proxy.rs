//! The host's side of the network: the slots, the threads and their connections. It calls no CUDA.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rsrun_sys::shared_memory::SharedMemory;

use super::lanes::{self, DistantPeer, DistantPeers};
use super::slicing::Cluster;
use super::slots::{Offset, SharedSlots};
use super::workers::Workers;
use crate::cuda::flags::RemoteWaits;
use crate::cuda::inbox::PeerRegion;
use crate::cuda::{agree, agree_on_success};
use crate::host::HostExecutor;
use crate::tracer::Tracer;
use crate::wait::WaitLimits;
use crate::{Error, Result};

/// For making a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Proxy {
    pub cluster: Arc<Cluster>,
    pub workers: Workers,
    pub waits: Arc<ProxyWaits>,
    /// The communicator's own connections must outlast a failure or a revocation, for it may still be split.
    host: HostExecutor,
    tracer: Tracer,
}

/// What the GPU may wait for.
pub struct ProxyWaits {
    pub slots: Arc<SharedSlots>,
    peers: DistantPeers,
    limits: WaitLimits,
}

impl Proxy {
    /// All ranks succeed, or all fail.
    pub fn start(cluster: Cluster, gpu_path: Option<std::path::PathBuf>, host: &mut HostExecutor) -> Result<Proxy> {
        let limits = WaitLimits { timeout: Some(CONNECT_TIMEOUT), ..WaitLimits::default() };
        let own = host.duplicate(&cluster.node().to_string(), limits.clone());
        let mut own = agree_on_success(host, own)?;
        agree_on_success(host, own.choose_network(|| gpu_path))?;
        let place = cluster.place();
        let neighbours = cluster.neighbours();
        let made = (place == 0).then(|| SharedMemory::create(Offset::end(cluster.slot_bytes()))).transpose();
        let made = agree_on_success(host, made.map_err(Into::into))?;
        let paths = agree(host, Ok(made.as_ref().map(SharedMemory::path)))?;
        let memory = SharedMemory::open(paths[neighbours[0]].as_ref().expect("the first rank has made it"));
        let memory = Arc::new(agree_on_success(host, memory.map_err(Into::into))?);
        let slots = Arc::new(SharedSlots { memory, place, ranks: neighbours.len() });
        let cluster = Arc::new(cluster);
        let tracer = host.connections().tracer.clone();
        let waits = Arc::new(ProxyWaits { slots, peers: DistantPeers::default(), limits });
        let workers = Workers::start(&cluster, &waits.slots, own.connections(), &tracer);
        let workers = agree_on_success(host, workers).inspect_err(|_| waits.abort())?;
        Ok(Proxy { cluster, workers, waits, host: own, tracer })
    }

    /// The peer need not have done the same yet.
    pub fn add_peer(&self, rank: usize, region: PeerRegion) -> Result<Arc<DistantPeer>> {
        let peer = Arc::new(DistantPeer::new(rank, region)?);
        let mut peers = self.waits.peers.lock().unwrap();
        self.waits.limits.check_not_aborted()?;
        if peers.is_empty() {
            lanes::start(self.waits.peers.clone(), self.host.connections().clone(), self.tracer.clone())?;
        }
        peers.push(peer.clone());
        Ok(peer)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.host.abort();
    }
}

impl RemoteWaits for ProxyWaits {
    fn abort(&self) {
        self.limits.aborted.store(true, Ordering::SeqCst);
        self.slots.let_streams_through();
        self.peers.lock().unwrap().iter().for_each(|peer| peer.mark_gone());
    }

    fn note_loss_on_node(&self) {
        self.slots.let_streams_through();
    }

    fn failure(&self) -> Option<Error> {
        self.slots.failure()
    }

    fn broken_link(&self, rank: usize) -> Option<Error> {
        self.peers.lock().unwrap().iter().find(|peer| peer.rank == rank)?.failure.get().cloned()
    }
}
