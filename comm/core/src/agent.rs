//! Messages to the rank's agent. `launcher/src/monitor/hooks.rs` is the other end.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rsrun_sys::descriptors;
use rsrun_sys::ring::{Ring, TRACE_VARIABLE};
use serde_json::{Value, json};

use crate::{Error, ErrorKind, Result, log};

/// The agent empties them five times a second.
const RING_SLOTS: usize = 1 << 16;
const _: () = assert!(RING_SLOTS.is_power_of_two(), "kernels find a slot by a mask");

pub fn tell_who_serves(library: &str) {
    tell(json!({ "ServedBy": library }), None);
}

/// Unless the program may still handle the failure, the agent ends the job, because the rank may be blocked for good.
pub(crate) fn tell_of_failure(failure: &Error, may_be_handled: bool) {
    let cause = if failure.kind == ErrorKind::Remote { "LostPeer" } else { "Mismatch" };
    tell(json!({ "Failed": { "cause": cause, "message": failure.message, "may_be_handled": may_be_handled } }), None);
}

/// One of the program's own kernels cannot go on, so the agent ends the job.
pub(crate) fn tell_of_stuck_kernel(failure: &Error) {
    let cause = if failure.kind == ErrorKind::Remote { "LostPeer" } else { "Program" };
    if !tell(json!({ "Failed": { "cause": cause, "message": failure.message } }), None) {
        log::warn(&failure.message);
    }
}

/// The ranks of the job for which the program's own kernels have waited long, and those that have come since.
pub(crate) fn tell_of_kernel_waits(awaited: &[u32], no_longer: &[u32]) {
    tell(json!({ "KernelWaits": { "awaited": awaited, "no_longer": no_longer } }), None);
}

/// The job goes on, but more slowly. Its coordinator says so once, however many ranks find the same.
pub(crate) fn tell_of_detour(text: &str) {
    if !tell(json!({ "Detour": text }), None) {
        log::warn(text);
    }
}

pub(crate) fn is_traced() -> bool {
    std::env::var_os(TRACE_VARIABLE).is_some()
}

/// A new ring, which the agent holds too. It has slots if the job is traced.
pub(crate) fn share_ring() -> Result<Ring> {
    let ring = Ring::create(if is_traced() { RING_SLOTS } else { 0 })?;
    tell(json!("Ring"), Some(ring.memory.as_fd()));
    Ok(ring)
}

/// Returns whether the agent has got it.
fn tell(news: Value, attachment: Option<BorrowedFd>) -> bool {
    let instructions = std::env::var("RSRUN_AGENT").unwrap_or_default();
    let [address, key, ..] = instructions.split(' ').collect::<Vec<_>>()[..] else { return false };
    let message = json!({ "key": key, "pid": std::process::id(), "news": news }).to_string();
    let send = || -> std::io::Result<usize> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        socket.connect_addr(&SocketAddr::from_abstract_name(address)?)?;
        Ok(descriptors::send(&socket, message.as_bytes(), attachment)?)
    };
    // The rank may be in a container from which its agent cannot be reached.
    send().is_ok()
}
