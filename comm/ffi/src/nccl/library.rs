//! The calls that concern no communicator.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::config::asks_for_encryption;
use crate::group::forward;
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{self, answer, required};
use crate::{policy, vendor};

/// The NCCL release whose ABI we have, 2.32.3. Where calls may be passed on, NVIDIA's library gives the version,
/// because programs turn features on by it.
const VERSION: c_int = 23203;

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Option<&mut c_int>) -> c_int {
    answer(|| {
        *required(version, "version")? = vendor::library().map_or(VERSION, |vendor| vendor.version);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    if let Some(text) = vendor::if_loaded().and_then(|vendor| vendor.error_string(result)) {
        return text;
    }
    let text: &CStr = match result {
        0 => c"no error",
        1 => c"a CUDA call failed",
        2 => c"a system call failed",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"a peer failed or did not answer",
        7 => c"in progress",
        8 => c"timed out",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: CommHandle) -> *const c_char {
    outcome::last_error()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclSetEncryption(config: *const c_void) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        if asks_for_encryption(config)? || policy::is_encrypted() {
            vendor::required_by("encryption")?;
            forward!(ncclSetEncryption(config))?;
            policy::note_encryption();
        }
        Ok(())
    })
}

aliases!(ncclGetVersion ncclGetErrorString ncclGetLastError ncclSetEncryption);
