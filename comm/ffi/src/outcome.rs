//! Result codes and error texts.

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use rsrun_comm::{ErrorKind, Result};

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

pub fn last_error() -> *const c_char {
    LAST_ERROR.lock().map_or(c"".as_ptr(), |last| last.as_ptr().cast())
}
