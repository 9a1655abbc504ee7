//! Tells the rank's agent whom its kernels wait for, and finds the waits that can never end. It calls no CUDA, so it
//! works while the program is blocked there.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::ports::Ports;
use super::trace::WaitReader;
use crate::{Error, ErrorKind, agent};

const TICK: Duration = Duration::from_millis(50);
/// It bounds the error of the times in a trace.
const TRACED_TICK: Duration = Duration::from_millis(1);
/// Shorter than the kernels' `LONG_WAIT`, so that one wait is not taken for the one before.
const SILENCE: Duration = Duration::from_millis(300);
/// The agent forgets a wait of which it hears no more.
const REMINDER: Duration = Duration::from_millis(500);
/// A first sign of waiting may be older than the peer's last write.
const SIGNS_OF_LOSS: u32 = 3;
/// For the program to abort, as with a communicator.
const TIME_TO_HANDLE: Duration = Duration::from_millis(1300);

#[derive(Default)]
struct WatchedPeer {
    job_rank: Option<u32>,
    last_sign: Option<Instant>,
    /// Of the wait that goes on, since the peer was lost.
    hopeless_signs: u32,
}

pub struct Watcher<'a> {
    ports: &'a Ports,
    failure: &'a OnceLock<Error>,
    peers: Vec<WatchedPeer>,
    /// The ranks of the job that the agent takes for awaited.
    told: Vec<u32>,
    told_at: Instant,
    failed_at: Option<Instant>,
    has_told_of_failure: bool,
}

impl<'a> Watcher<'a> {
    pub fn new(ports: &'a Ports, failure: &'a OnceLock<Error>, job_ranks: Vec<Option<u32>>) -> Watcher<'a> {
        let peers = job_ranks.into_iter().map(|job_rank| WatchedPeer { job_rank, ..WatchedPeer::default() }).collect();
        let told_at = Instant::now();
        Watcher { ports, failure, peers, told: Vec::new(), told_at, failed_at: None, has_told_of_failure: false }
    }

    /// Returns after an abort. Unparking the thread makes it look at once.
    pub fn run(mut self, waits: &mut WaitReader) {
        let state = self.ports.memory.host_state();
        let tracer = &self.ports.host.connections().tracer;
        let mut looked = Instant::now();
        while !state.has_been_aborted() {
            std::thread::park_timeout(if tracer.is_on() { TRACED_TICK } else { TICK });
            waits.read(state, tracer);
            if looked.elapsed() >= TICK {
                looked = Instant::now();
                (0..self.peers.len()).for_each(|peer| self.look_at(peer));
                self.tell_of_waits();
                self.tell_of_failure();
            }
        }
        self.peers.clear();
        self.tell_of_waits();
    }

    fn look_at(&mut self, number: usize) {
        let Ports { host, memory, .. } = self.ports;
        let peer = &mut self.peers[number];
        let [on_memory, on_port] =
            memory.host_state().is_awaited.each_ref().map(|all| all[number].swap(0, Relaxed) != 0);
        if !on_memory && !on_port {
            if peer.last_sign.take_if(|sign| sign.elapsed() > SILENCE).is_some() {
                peer.hopeless_signs = 0;
            }
            return;
        }
        peer.last_sign = Some(Instant::now());
        let (kind, obstacle) = match self.ports.failure.get() {
            _ if host.connections().is_long_gone(number) => {
                (ErrorKind::Remote, "which has exited, or has aborted or destroyed its channels".into())
            }
            Some(error) if on_port => (error.kind, format!("but the port channels have failed: {error}")),
            _ => return,
        };
        peer.hopeless_signs += 1;
        if peer.hopeless_signs == SIGNS_OF_LOSS {
            let rank = host.rank();
            let _ =
                self.failure.set(kind.because(format!("a kernel of rank {rank} waits for rank {number}, {obstacle}")));
        }
    }

    fn tell_of_waits(&mut self) {
        let awaited: Vec<u32> = self.peers.iter().filter_map(|peer| peer.last_sign.and(peer.job_rank)).collect();
        if awaited != self.told || !awaited.is_empty() && self.told_at.elapsed() > REMINDER {
            self.told.retain(|rank| !awaited.contains(rank));
            agent::tell_of_kernel_waits(&awaited, &self.told);
            (self.told, self.told_at) = (awaited, Instant::now());
        }
    }

    fn tell_of_failure(&mut self) {
        let memory = &self.ports.memory;
        let Some(failure) = self.failure.get().cloned().or_else(|| memory.host_state().fault(&memory.head)) else {
            return;
        };
        let is_due = self.failed_at.get_or_insert_with(Instant::now).elapsed() > TIME_TO_HANDLE;
        if is_due && !std::mem::replace(&mut self.has_told_of_failure, true) {
            agent::tell_of_stuck_kernel(&failure);
        }
    }
}
