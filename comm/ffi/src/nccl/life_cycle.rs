//! Ending communicators, and asking whether they have failed.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rsrun_comm::{Communicator, ErrorKind, Result};

use crate::channel_table;
use crate::communicators::{Implementation, Own};
use crate::group::{self, forward};
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, required};
use crate::vendor::{self, call, recording};

/// Does `ours` to our library's part of a communicator and `theirs` to NVIDIA's, as far as it has them.
fn on_both(
    implementation: &Implementation,
    ours: impl FnOnce(Arc<Own>) -> Result<()>,
    theirs: impl FnOnce(CommHandle) -> Result<()>,
) -> Result<()> {
    let first = implementation.ours().map_or(Ok(()), ours);
    first.and(implementation.theirs().map_or(Ok(()), theirs))
}

/// PyTorch ends communicators that are null, and a forked child those of its parent.
fn unless_absent(comm: CommHandle, end: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| if comm == CommHandle::NULL || comm.is_inherited() { Ok(()) } else { end() })
}

/// Returns our part.
fn forget(comm: CommHandle, implementation: &Implementation) -> Option<Arc<Own>> {
    let own = implementation.ours();
    comm.forget();
    channel_table::forget(comm);
    if let Some(theirs) = implementation.theirs() {
        theirs.detach();
        recording::forget(theirs);
    }
    own
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommFinalize(comm: CommHandle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: CommHandle| unsafe { forward!(ncclCommFinalize(theirs)) };
    unless_absent(comm, || on_both(&comm.implementation()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDestroy(comm: CommHandle) -> c_int {
    unless_absent(comm, || {
        let implementation = comm.implementation().inspect_err(|_| comm.forget())?;
        // Until it is forgotten, another thread can still abort this wait.
        let flushed = implementation.ours().map(|own| {
            let flushed = own.communicator.flush();
            own.communicator.abort();
            own.communicator.await_stop();
            // A failure of CUDA means that it has shut down or is broken, and then there is nothing to wait for.
            flushed.or_else(|error| if error.kind == ErrorKind::Cuda { Ok(()) } else { Err(error) })
        });
        let theirs = implementation.theirs();
        forget(comm, &implementation);
        drop(implementation);
        // SAFETY: nccl.h asks the same of the caller.
        let destroyed = theirs.map_or(Ok(()), |theirs| unsafe { forward!(ncclCommDestroy(theirs)) });
        if flushed.is_some() {
            Communicator::release_dropped();
        }
        flushed.unwrap_or(Ok(())).and(destroyed)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommAbort(comm: CommHandle) -> c_int {
    unless_absent(comm, || {
        channel_table::abort_with(comm);
        let Some(Ok(implementation)) = comm.abort_creation()? else {
            comm.forget();
            return Ok(());
        };
        let own = forget(comm, &implementation).inspect(|own| own.communicator.abort());
        // SAFETY: nccl.h asks the same of the caller.
        let aborted = implementation.theirs().map_or(Ok(()), |theirs| unsafe { forward!(ncclCommAbort(theirs)) });
        aborted.and(own.map_or(Ok(()), await_stop))
    })
}

/// In a group this waits for the end, because our kernels may be queued behind another communicator's.
fn await_stop(own: Arc<Own>) -> Result<()> {
    group::defer(move |_| {
        own.communicator.await_stop();
        Ok(())
    })
}

pub fn revoke(own: Arc<Own>) -> Result<()> {
    own.revoke();
    await_stop(own)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRevoke(comm: CommHandle, flags: c_int) -> c_int {
    unless_absent(comm, || {
        let implementation = comm.implementation()?;
        channel_table::abort_with(comm);
        let own = implementation.ours().inspect(|own| own.revoke());
        // SAFETY: nccl.h asks the same of the caller.
        let revoked =
            implementation.theirs().map_or(Ok(()), |theirs| unsafe { forward!(ncclCommRevoke(theirs, flags)) });
        revoked.and(own.map_or(Ok(()), await_stop))
    })
}

/// It never waits, not even for a communicator that is being made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(comm: CommHandle, state: Option<&mut c_int>) -> c_int {
    let ours = |own: Arc<Own>| if own.revoked.load(Ordering::SeqCst) { Ok(()) } else { own.communicator.health() };
    let theirs = |theirs: CommHandle| {
        let (vendor, mut state): (_, c_int) = (vendor::library()?, 0);
        // SAFETY: the state has a place to go.
        unsafe { call!(vendor, ncclCommGetAsyncError(theirs, &raw mut state)) }?;
        vendor.outcome(state)
    };
    answer(|| {
        let implementation =
            comm.implementation_if_made()?.unwrap_or_else(|| Err(ErrorKind::InProgress.because("in progress")));
        *required(state, "asyncError")? =
            answer(|| on_both(&implementation?, ours, theirs).and_then(|()| channel_table::health_of(comm)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSuspend(comm: CommHandle, flags: c_int) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: CommHandle| unsafe { forward!(ncclCommSuspend(theirs, flags)) };
    answer(|| on_both(&comm.implementation()?, |own| own.communicator.flush(), theirs))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommResume(comm: CommHandle) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    let theirs = |theirs: CommHandle| unsafe { forward!(ncclCommResume(theirs)) };
    answer(|| on_both(&comm.implementation()?, |own| own.communicator.health(), theirs))
}

aliases!(
    ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommRevoke ncclCommGetAsyncError ncclCommSuspend ncclCommResume
);
