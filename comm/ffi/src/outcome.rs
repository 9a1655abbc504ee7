//! Result codes and error texts.

use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use rsrun_comm::{ErrorKind, Result};

use crate::handles::Handle;
use crate::vendor;

/// The NCCL release whose ABI we have, 2.32.3. Where calls may be passed on, NVIDIA's library gives the version,
/// because programs turn features on by it.
const VERSION: c_int = 23203;
const LAST_ERROR_BYTES: usize = 1024;

/// One text for the process, as in NCCL. Its last byte stays zero, so a reader that races a writer stays inside.
static LAST_ERROR: Mutex<[u8; LAST_ERROR_BYTES]> = Mutex::new([0; LAST_ERROR_BYTES]);

/// No panic gets past this.
pub fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(ErrorKind::Internal.because("the library panicked")))
}

/// Runs the body of an exported function.
pub fn answer(body: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = guarded(body) else { return 0 };
    if error.kind == ErrorKind::InProgress {
        return error.kind as c_int;
    }
    let text = CString::new(format!("rsrun: {error}")).unwrap_or_default();
    if let Ok(mut last) = LAST_ERROR.lock() {
        let length = text.count_bytes().min(LAST_ERROR_BYTES - 1);
        last[length] = 0;
        last[..length].copy_from_slice(&text.as_bytes()[..length]);
    }
    error.kind as c_int
}

/// Checks a pointer argument.
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| ErrorKind::InvalidArgument.because(format!("{name} is null")))
}

/// Checks a count or a rank.
pub fn natural(number: c_int, name: &str) -> Result<usize> {
    number.try_into().map_err(|_| ErrorKind::InvalidArgument.because(format!("{name} is {number}")))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Option<&mut c_int>) -> c_int {
    answer(|| {
        required(version, "version")
            .map(|version| *version = vendor::library().map_or(VERSION, |vendor| vendor.version))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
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
pub extern "C" fn ncclGetLastError(_comm: Handle) -> *const c_char {
    LAST_ERROR.lock().map_or(c"".as_ptr(), |last| last.as_ptr().cast())
}

crate::profiling_names::twins!(ncclGetVersion ncclGetErrorString ncclGetLastError);
