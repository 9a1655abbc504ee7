//! `ncclConfig_t` and `ncclCollConfig_t`. Both begin with their size and a magic number, and only ever grow.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Arc;

use rsrun_comm::{ErrorKind, Result};

const MAGIC: u32 = 0xCAFE_BEEF;
const HEADER_BYTES: usize = 16;
/// More than either structure will ever have.
const MOST_BYTES: usize = 4096;

// Offsets in `ncclConfig_t`.
const BLOCKING: usize = 16;
const MAX_CTAS: usize = 28;
const STRINGS: [usize; 2] = [32, 48];
/// In `ncclCollConfig_t`.
const LAUNCH_COMPLETION_EVENT: usize = 64;
/// In `ncclEncryptionConfig_t`.
const ENCRYPTION_MODE: usize = 16;

/// A copy of a communicator's configuration, for its children and in case NVIDIA's library is to make it.
#[derive(Clone, Default)]
pub struct Config {
    pub returns_early: bool,
    pub blocks: Option<usize>,
    /// With `blocking` set. It is empty if the program gave none.
    words: Vec<u64>,
    /// What the words point to.
    _strings: Arc<Vec<CString>>,
}

impl Config {
    /// # Safety
    /// `config` must be null or an `ncclConfig_t`.
    pub unsafe fn read(config: *const c_void) -> Result<Option<Config>> {
        // SAFETY: as the caller promises.
        let Some(original) = (unsafe { contents(config) })? else { return Ok(None) };
        let (mut bytes, mut strings) = (original.to_vec(), Vec::new());
        let mut replace = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
        for offset in STRINGS {
            if let Some(address) = field(original, offset).map(usize::from_ne_bytes).filter(|&address| address != 0) {
                // SAFETY: these fields are C strings.
                let copy = CString::from(unsafe { CStr::from_ptr(address as *const c_char) });
                replace(offset, &(copy.as_ptr() as usize).to_ne_bytes());
                strings.push(copy);
            }
        }
        let number = |offset| field(original, offset).map(c_int::from_ne_bytes);
        let returns_early = number(BLOCKING) == Some(0);
        if returns_early {
            replace(BLOCKING, &c_int::to_ne_bytes(1));
        }
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        Ok(Some(Config {
            returns_early,
            blocks: number(MAX_CTAS).and_then(|blocks| blocks.try_into().ok()),
            words: bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect(),
            _strings: Arc::new(strings),
        }))
    }

    pub fn as_ptr(&self) -> *const c_void {
        if self.words.is_empty() { std::ptr::null() } else { self.words.as_ptr().cast() }
    }
}

/// The event in a call's configuration. The rest of that is hints for NVIDIA's kernels.
///
/// # Safety
/// `config` must be null or an `ncclCollConfig_t`.
pub unsafe fn launch_event(config: *const c_void) -> Result<Option<usize>> {
    // SAFETY: as the caller promises.
    let event = unsafe { contents(config) }?.and_then(|bytes| field(bytes, LAUNCH_COMPLETION_EVENT));
    Ok(event.map(usize::from_ne_bytes).filter(|&event| event != 0))
}

/// # Safety
/// `config` must be null or an `ncclEncryptionConfig_t`.
pub unsafe fn asks_for_encryption(config: *const c_void) -> Result<bool> {
    // SAFETY: as the caller promises.
    let mode = unsafe { contents(config) }?.and_then(|bytes| field(bytes, ENCRYPTION_MODE));
    Ok(mode.is_some_and(|mode| c_int::from_ne_bytes(mode) != 0))
}

unsafe fn contents<'a>(config: *const c_void) -> Result<Option<&'a [u8]>> {
    // SAFETY: every release's structures begin with these two fields.
    let Some(&Header { size, magic }) = (unsafe { config.cast::<Header>().as_ref() }) else { return Ok(None) };
    if magic != MAGIC || !(HEADER_BYTES..MOST_BYTES).contains(&size) {
        return Err(ErrorKind::InvalidArgument.because("the configuration was not set up with NCCL's initializer"));
    }
    // SAFETY: the structure is as long as it says.
    Ok(Some(unsafe { std::slice::from_raw_parts(config.cast(), size) }))
}

#[repr(C)]
struct Header {
    size: usize,
    magic: u32,
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
