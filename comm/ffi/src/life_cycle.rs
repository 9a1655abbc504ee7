//! Asking about communicators, and ending them.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use rsrun_comm::{Communicator, ErrorKind, Result};

use crate::handles::{Handle, Own, Server};
use crate::outcome::{answer, required};
use crate::vendor::{self, forward, recording};

// `ncclCommMemStat_t`. None of our memory can be suspended.
const PERSISTENT_BYTES: c_int = 2;
const TOTAL_BYTES: c_int = 3;

/// Does `ours` to a communicator of ours, and `theirs` to one of NVIDIA's or to the twin.
fn on_both(
    server: &Server,
    ours: impl FnOnce(&Own) -> Result<()>,
    theirs: impl FnOnce(Handle) -> Result<()>,
) -> Result<()> {
    match server {
        Server::Ours(own) => ours(own).and(own.existing_twin().map_or(Ok(()), theirs)),
        Server::Vendor(handle) => theirs(*handle),
    }
}

/// PyTorch ends communicators that are null, and a forked child those of its parent.
fn unless_absent(comm: Handle, end: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| if comm == Handle::NULL || comm.is_inherited() { Ok(()) } else { end() })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommFinalize(comm: Handle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommFinalize(theirs.0)) };
    unless_absent(comm, || on_both(&comm.server()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDestroy(comm: Handle) -> c_int {
    // A failure of CUDA means that it has shut down or is broken, and then there is nothing to wait for.
    let ours = |own: &Own| {
        let flushed = own.communicator.flush();
        own.communicator.abort();
        flushed.or_else(|error| if error.kind == ErrorKind::Cuda { Ok(()) } else { Err(error) })
    };
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe {
        recording::forget(theirs);
        forward!(ncclCommDestroy(theirs.0))
    };
    unless_absent(comm, || {
        let outcome = comm.server().and_then(|server| on_both(&server, ours, theirs));
        comm.forget();
        Communicator::release_dropped();
        outcome
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommAbort(comm: Handle) -> c_int {
    let ours = |own: &Own| {
        own.communicator.abort();
        Ok(())
    };
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe {
        recording::forget(theirs);
        forward!(ncclCommAbort(theirs.0))
    };
    unless_absent(comm, || {
        if comm.is_vendors() {
            return theirs(comm);
        }
        // The flag alone ends the making of a communicator.
        let entry = comm.entry()?;
        entry.aborted.store(true, Ordering::SeqCst);
        comm.forget();
        entry.made.get().and_then(|made| made.as_ref().ok()).map_or(Ok(()), |server| on_both(server, ours, theirs))
    })
}

pub fn revoke(own: &Own) -> Result<()> {
    own.revoked.store(true, Ordering::SeqCst);
    own.communicator.revoke();
    // SAFETY: the twin is alive until the communicator is destroyed.
    own.existing_twin().map_or(Ok(()), |twin| unsafe { forward!(ncclCommRevoke(twin.0, 0)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> c_int {
    unless_absent(comm, || match comm.server()? {
        // SAFETY: nccl.h asks the same of the caller.
        Server::Vendor(theirs) => unsafe { forward!(ncclCommRevoke(theirs.0, flags)) },
        Server::Ours(own) => revoke(&own),
    })
}

/// It never waits, not even for a communicator that is being made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(comm: Handle, state: Option<&mut c_int>) -> c_int {
    let ours = |own: &Own| if own.revoked.load(Ordering::SeqCst) { Ok(()) } else { own.communicator.health() };
    let theirs = |theirs: Handle| {
        let (vendor, mut state) = (vendor::library()?, 0);
        // SAFETY: the state has a place to go.
        unsafe { vendor.call(c"ncclCommGetAsyncError", &[theirs.0, &raw mut state as usize]) }?;
        vendor.outcome(state)
    };
    answer(|| {
        let made = if comm.is_vendors() { Some(comm.server()) } else { comm.entry()?.made.get().cloned() };
        let server = made.unwrap_or_else(|| Err(ErrorKind::InProgress.because("in progress")));
        *required(state, "asyncError")? = answer(|| on_both(&server?, ours, theirs));
        Ok(())
    })
}

/// Defines calls that store a number which `$fact` takes from the communicator.
macro_rules! facts {
    ($($name:ident => $fact:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(comm: Handle, place: *mut c_int) -> c_int {
            let fact: fn(&Communicator) -> c_int = $fact;
            // SAFETY: nccl.h asks the same of the caller.
            answer(|| unsafe {
                match comm.server()? {
                    Server::Vendor(theirs) => forward!($name(theirs.0, place)),
                    Server::Ours(own) => {
                        *required(place.as_mut(), "the place for the result")? = fact(&own.communicator);
                        Ok(())
                    }
                }
            })
        }
    )*};
}

facts! {
    ncclCommCount => |communicator| communicator.ranks() as c_int;
    ncclCommUserRank => |communicator| communicator.rank() as c_int;
    ncclCommCuDevice => |communicator| communicator.settings().gpu.map_or(-1, |gpu| gpu.ordinal);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommMemStats(comm: Handle, statistic: c_int, value: *mut u64) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let bytes = match (comm.server()?, statistic) {
            (Server::Vendor(theirs), _) => return forward!(ncclCommMemStats(theirs.0, statistic, value)),
            (Server::Ours(own), PERSISTENT_BYTES | TOTAL_BYTES) => own.communicator.device_bytes(),
            (_, 0..PERSISTENT_BYTES) => 0,
            _ => return Err(ErrorKind::InvalidArgument.because(format!("there is no memory statistic {statistic}"))),
        };
        required(value.as_mut(), "value").map(|value| *value = bytes as u64)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSuspend(comm: Handle, flags: c_int) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommSuspend(theirs.0, flags)) };
    answer(|| on_both(&comm.server()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommResume(comm: Handle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommResume(theirs.0)) };
    answer(|| on_both(&comm.server()?, |own| own.communicator.health(), theirs))
}

crate::profiling_names::twins!(
    ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommRevoke ncclCommGetAsyncError ncclCommCount ncclCommUserRank
    ncclCommCuDevice ncclCommMemStats ncclCommSuspend ncclCommResume
);
