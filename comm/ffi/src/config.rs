//! NCCL's structures, such as `ncclConfig_t`. All begin with their size and a magic number, and only ever grow.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Arc;

use rsrun_comm::{ErrorKind, Result};

use crate::outcome::required;

const MAGIC: u32 = 0xCAFE_BEEF;
const HEADER_BYTES: usize = 16;
/// More than any structure will ever have.
const MOST_BYTES: usize = 4096;

// Offsets in `ncclConfig_t`.
const BLOCKING: usize = 16;
const MAX_CTAS: usize = 28;
const NET_NAME: usize = 32;
const STRINGS: [usize; 2] = [NET_NAME, 48];
/// Those that our library does not follow, and that could change what a call does. `nvlinkCentricSched` only
/// says where the blocks of NVIDIA's kernels go.
const OTHER_NUMBERS: [(usize, &str); 14] = [
    (20, "cgaClusterSize"),
    (24, "minCTAs"),
    (56, "collnetEnable"),
    (60, "CTAPolicy"),
    (68, "nvlsCTAs"),
    (72, "nChannelsPerNetPeer"),
    (80, "graphUsageMode"),
    (84, "numRmaCtx"),
    (88, "maxP2pPeers"),
    (92, "graphStreamOrdering"),
    (96, "launchOrderImplicit"),
    (100, "numRmaSig"),
    (108, "hostCftMode"),
    (112, "nvlsHostMode"),
];
const KNOWN_BYTES: usize = 120;
const UNSET: c_int = c_int::MIN;
// Offsets in `ncclCollConfig_t`.
const HINTING_POINTERS: [usize; 2] = [16, 40];
const HINTING_NUMBERS: [usize; 5] = [24, 28, 32, 36, 52];
const LAUNCH_COMPLETION_EVENT: usize = 64;
/// In `ncclEncryptionConfig_t`.
const ENCRYPTION_MODE: usize = 16;

/// A copy of a communicator's configuration, for its children and in case NVIDIA's library is to make it.
#[derive(Clone, Default)]
pub struct Config {
    pub returns_early: bool,
    pub blocks: Option<usize>,
    /// A field that is set, and that only NVIDIA's library follows.
    pub not_honoured: Option<&'static str>,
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
        let mut bytes = original.to_vec();
        let mut strings = Vec::new();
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
        let is_set = |offset| number(offset).is_some_and(|value| value != UNSET);
        let not_honoured = (OTHER_NUMBERS.into_iter().find_map(|(offset, name)| is_set(offset).then_some(name)))
            .or(has_pointer(original, NET_NAME).then_some("netName"))
            .or((KNOWN_BYTES..original.len()).step_by(4).any(is_set).then_some("newest field"));
        Ok(Some(Config {
            not_honoured,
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

/// Whether a call's configuration says how NVIDIA's kernels are to run it.
///
/// # Safety
/// `config` must be null or an `ncclCollConfig_t`.
pub unsafe fn has_hints(config: *const c_void) -> bool {
    // SAFETY: as the caller promises.
    unsafe { contents(config) }.map_or(true, |contents| {
        let bytes = contents.unwrap_or_default();
        let is_set = |offset| field(bytes, offset).is_some_and(|value| c_int::from_ne_bytes(value) != UNSET);
        HINTING_NUMBERS.into_iter().any(is_set) || HINTING_POINTERS.into_iter().any(|offset| has_pointer(bytes, offset))
    })
}

/// The event in a call's configuration.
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

/// Fills in the four numbers that `ncclCommProperties_t` begins with. Zeros in the rest say that no feature is there.
///
/// # Safety
/// `properties` must be null or an `ncclCommProperties_t`.
pub unsafe fn write_properties(properties: *mut c_void, numbers: [c_int; 4]) -> Result<()> {
    // SAFETY: as the caller promises.
    let size = required(unsafe { contents(properties) }?, "props")?.len();
    // SAFETY: the structure is as long as it says.
    let fields = &mut unsafe { std::slice::from_raw_parts_mut(properties.cast::<u8>(), size) }[HEADER_BYTES..];
    fields.fill(0);
    fields.iter_mut().zip(numbers.into_iter().flat_map(c_int::to_ne_bytes)).for_each(|(place, byte)| *place = byte);
    Ok(())
}

unsafe fn contents<'a>(config: *const c_void) -> Result<Option<&'a [u8]>> {
    // SAFETY: every release's structures begin with these two fields.
    let Some(&StructHeader { size, magic }) = (unsafe { config.cast::<StructHeader>().as_ref() }) else {
        return Ok(None);
    };
    if magic != MAGIC || !(HEADER_BYTES..MOST_BYTES).contains(&size) {
        return Err(ErrorKind::InvalidArgument.because("the configuration was not set up with NCCL's initializer"));
    }
    // SAFETY: the structure is as long as it says.
    Ok(Some(unsafe { std::slice::from_raw_parts(config.cast(), size) }))
}

#[repr(C)]
struct StructHeader {
    size: usize,
    magic: u32,
}

fn has_pointer(bytes: &[u8], offset: usize) -> bool {
    field(bytes, offset).is_some_and(|address| usize::from_ne_bytes(address) != 0)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
