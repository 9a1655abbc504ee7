//! Ending communicators, and asking whether they have failed.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rsrun_comm::{Communicator, ErrorKind, Result};

use crate::communicators::{Own, Server};
use crate::group::{self, forward};
use crate::handle::Handle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, required};
use crate::vendor::{self, call, recording};

/// Does `ours` to our library's part of a communicator and `theirs` to NVIDIA's, as far as it has them.
fn on_both(
    server: &Server,
    ours: impl FnOnce(Arc<Own>) -> Result<()>,
    theirs: impl FnOnce(Handle) -> Result<()>,
) -> Result<()> {
    let first = server.ours().map_or(Ok(()), ours);
    first.and(server.theirs().map_or(Ok(()), theirs))
}

/// PyTorch ends communicators that are null, and a forked child those of its parent.
fn unless_absent(comm: Handle, end: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| if comm == Handle::NULL || comm.is_inherited() { Ok(()) } else { end() })
}

/// Returns our part.
fn forget(comm: Handle, server: &Server) -> Option<Arc<Own>> {
    let own = server.ours();
    comm.forget();
    if let Some(theirs) = server.theirs() {
        theirs.detach();
        recording::forget(theirs);
    }
    own
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommFinalize(comm: Handle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommFinalize(theirs)) };
    unless_absent(comm, || on_both(&comm.server()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDestroy(comm: Handle) -> c_int {
    unless_absent(comm, || {
        let server = comm.server().inspect_err(|_| comm.forget())?;
        // Until it is forgotten, another thread can still abort this wait.
        let flushed = server.ours().map(|own| {
            let flushed = own.communicator.flush();
            own.communicator.abort();
            own.communicator.await_stop();
            // A failure of CUDA means that it has shut down or is broken, and then there is nothing to wait for.
            flushed.or_else(|error| if error.kind == ErrorKind::Cuda { Ok(()) } else { Err(error) })
        });
        let theirs = server.theirs();
        forget(comm, &server);
        drop(server);
        // SAFETY: nccl.h asks the same of the caller.
        let destroyed = theirs.map_or(Ok(()), |theirs| unsafe { forward!(ncclCommDestroy(theirs)) });
        if flushed.is_some() {
            Communicator::release_dropped();
        }
        flushed.unwrap_or(Ok(())).and(destroyed)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommAbort(comm: Handle) -> c_int {
    unless_absent(comm, || {
        let Some(Ok(server)) = comm.abort_creation()? else { return Ok(comm.forget()) };
        let own = forget(comm, &server).inspect(|own| own.communicator.abort());
        // SAFETY: nccl.h asks the same of the caller.
        let aborted = server.theirs().map_or(Ok(()), |theirs| unsafe { forward!(ncclCommAbort(theirs)) });
        aborted.and(own.map_or(Ok(()), await_stop))
    })
}

/// In a group this waits for the end, because our kernels may be queued behind another communicator's.
fn await_stop(own: Arc<Own>) -> Result<()> {
    group::defer(move |_| Ok(own.communicator.await_stop()))
}

pub fn revoke(own: Arc<Own>) -> Result<()> {
    own.revoke();
    await_stop(own)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> c_int {
    unless_absent(comm, || {
        let server = comm.server()?;
        let own = server.ours().inspect(|own| own.revoke());
        // SAFETY: nccl.h asks the same of the caller.
        let revoked = server.theirs().map_or(Ok(()), |theirs| unsafe { forward!(ncclCommRevoke(theirs, flags)) });
        revoked.and(own.map_or(Ok(()), await_stop))
    })
}

/// It never waits, not even for a communicator that is being made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(comm: Handle, state: Option<&mut c_int>) -> c_int {
    let ours = |own: Arc<Own>| if own.revoked.load(Ordering::SeqCst) { Ok(()) } else { own.communicator.health() };
    let theirs = |theirs: Handle| {
        let (vendor, mut state): (_, c_int) = (vendor::library()?, 0);
        // SAFETY: the state has a place to go.
        unsafe { call!(vendor, ncclCommGetAsyncError(theirs, &raw mut state)) }?;
        vendor.outcome(state)
    };
    answer(|| {
        let server = comm.server_if_made()?.unwrap_or_else(|| Err(ErrorKind::InProgress.because("in progress")));
        *required(state, "asyncError")? = answer(|| on_both(&server?, ours, theirs));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSuspend(comm: Handle, flags: c_int) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommSuspend(theirs, flags)) };
    answer(|| on_both(&comm.server()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommResume(comm: Handle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: Handle| unsafe { forward!(ncclCommResume(theirs)) };
    answer(|| on_both(&comm.server()?, |own| own.communicator.health(), theirs))
}

aliases!(
    ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommRevoke ncclCommGetAsyncError ncclCommSuspend ncclCommResume
);
