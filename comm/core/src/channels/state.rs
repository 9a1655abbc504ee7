//! What kernels share with the library. `kernels/include/rsrun/state.cuh` has the same structures, and explains them.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use crate::{Error, ErrorKind};

/// `RSRUN_CHANNELS_VERSION`.
pub const VERSION: u32 = 1;
pub const MAX_RANKS: usize = 64;
pub const MAX_CHANNELS: usize = 256;
pub const BUFFER_OFFSET: usize = 320 << 10;
pub const QUEUE_SLOTS: usize = 1024;
pub const TRACE_SLOTS: usize = 4096;

pub const PUT: u32 = 0;
pub const SIGNAL: u32 = 1;

#[repr(C)]
pub struct PortRequest {
    pub number: AtomicU64,
    pub action: AtomicU32,
    pub peer: AtomicU32,
    pub to: AtomicU64,
    pub from: AtomicU64,
    pub bytes: AtomicU64,
}

#[repr(C)]
pub struct TracedWait {
    pub number: AtomicU64,
    pub peer: AtomicU64,
    pub begin: AtomicU64,
    pub end: AtomicU64,
}

#[repr(C)]
pub struct HostState {
    pub is_aborted: AtomicU32,
    other_version: AtomicU32,
    fault: AtomicU32,
    fault_details: [AtomicI64; 2],
    /// On a memory channel, and on a port channel.
    pub is_awaited: [[AtomicU32; MAX_RANKS]; 2],
    pub requests_done: AtomicU64,
    pub requests: [PortRequest; QUEUE_SLOTS],
    pub waits: [TracedWait; TRACE_SLOTS],
    pub port_signals: [[AtomicU32; MAX_CHANNELS]; MAX_RANKS],
}

/// The part of the kernels' `State` that the library writes.
#[repr(C)]
pub struct StateHead {
    pub version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub is_traced: u32,
    pub host: u64,
    pub bytes: u64,
    pub peers: [u64; MAX_RANKS],
}

pub fn version_mismatch(what: &str, version: i64) -> Error {
    ErrorKind::InvalidUsage.because(format!(
        "{what} was compiled with version {version} of rsrun's channel headers, but the library has version \
         {VERSION}; compile it again with the headers in `rsrun --print-include-dir`"
    ))
}

impl HostState {
    pub fn has_been_aborted(&self) -> bool {
        self.is_aborted.load(Relaxed) != 0
    }

    /// The first bad call that a kernel has made.
    pub fn fault(&self, head: &StateHead) -> Option<Error> {
        let StateHead { rank, ranks, bytes, .. } = head;
        if let version @ 1.. = self.other_version.load(Relaxed) {
            return Some(version_mismatch(&format!("a kernel of rank {rank}"), version.into()));
        }
        let fault = self.fault.load(Acquire);
        let [first, second] = self.fault_details.each_ref().map(|detail| detail.load(Relaxed));
        let deed = match fault {
            0 => return None,
            1 => format!("asked for a channel to peer {first}, which is not one of {ranks} ranks"),
            2 => format!("asked for channel {first}, but the indices go from 0 to {}", MAX_CHANNELS - 1),
            3 => format!(
                "asked for a memory channel to rank {first}, which is on another node or on a GPU without peer \
                 access; a port channel reaches it"
            ),
            4 => "asked for a port channel to its own rank".into(),
            _ => format!("gave a channel {second} bytes at offset {first}, but the buffer has {bytes} bytes"),
        };
        Some(ErrorKind::InvalidArgument.because(format!("a kernel of rank {rank} {deed}")))
    }
}
