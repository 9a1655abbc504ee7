//! Allocation and registration. Our kernels take any memory; windows are for NVIDIA's.

use std::ffi::c_int;

use rsrun_comm::{ErrorKind, Gpu, Result};

use crate::communicators::Implementation;
use crate::group::forward;
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, required};
use crate::policy::served_by;
use crate::vendor::{self, Vendor, call};

fn current_gpu() -> Result<Gpu> {
    Gpu::current()?.ok_or_else(|| ErrorKind::Cuda.because("this machine has no CUDA device"))
}

/// Where NVIDIA's library may come to serve, the memory must be its own, or it could not be a window.
fn allocator() -> Option<&'static Vendor> {
    vendor::library().ok().filter(|vendor| vendor.function(c"ncclMemAlloc").is_ok())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemAlloc(pointer: Option<&mut u64>, bytes: usize) -> c_int {
    answer(|| {
        let pointer = required(pointer, "ptr")?;
        match allocator() {
            // SAFETY: the address has a place to go.
            Some(vendor) => unsafe { call!(vendor, ncclMemAlloc(&raw mut *pointer, bytes)) },
            None => current_gpu()?.allocate(bytes.max(1)).map(|address| *pointer = address),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemFree(pointer: usize) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match allocator() {
            _ if pointer == 0 => Ok(()),
            Some(vendor) => call!(vendor, ncclMemFree(pointer)),
            None => current_gpu()?.free(pointer as u64),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRegister(
    comm: CommHandle,
    buffer: usize,
    bytes: usize,
    registration: *mut usize,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match comm.implementation()? {
            Implementation::Vendor(theirs) => forward!(ncclCommRegister(theirs, buffer, bytes, registration)),
            Implementation::Ours(own) => {
                *required(registration.as_mut(), "handle")? = buffer;
                own.communicator.register(buffer, bytes);
                Ok(())
            }
        }
    })
}

/// PyTorch calls this on its way to an abort, and it must succeed whatever state a communicator of ours is in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDeregister(comm: CommHandle, registration: usize) -> c_int {
    answer(|| match comm.implementation() {
        // SAFETY: nccl.h asks the same of the caller.
        Ok(Implementation::Vendor(theirs)) => unsafe { forward!(ncclCommDeregister(theirs, registration)) },
        Ok(Implementation::Ours(own)) => {
            own.communicator.deregister(registration);
            Ok(())
        }
        Err(_) => Ok(()),
    })
}

/// Where our library serves alone the window is null, which is how NCCL says that there is no symmetric memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommWindowRegister(
    comm: CommHandle,
    buffer: usize,
    bytes: usize,
    window: *mut usize,
    flags: c_int,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let Implementation::Vendor(theirs) = comm.implementation()? else {
            return required(window.as_mut(), "win").map(|window| *window = 0);
        };
        if let Some(own) = theirs.attached() {
            own.note_window();
            served_by::record_vendor(vendor::library()?, "a communicator has windows");
        }
        forward!(ncclCommWindowRegister(theirs, buffer, bytes, window, flags))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommWindowDeregister(comm: CommHandle, window: usize) -> c_int {
    let theirs = comm.implementation().ok().and_then(|implementation| implementation.theirs());
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| theirs.map_or(Ok(()), |theirs| unsafe { forward!(ncclCommWindowDeregister(theirs, window)) }))
}

aliases!(
    ncclMemAlloc ncclMemFree ncclCommRegister ncclCommDeregister ncclCommWindowRegister ncclCommWindowDeregister
);
