//! NVIDIA's management library. Unlike CUDA, it knows the GPUs that `CUDA_VISIBLE_DEVICES` hides, and it is safe to
//! use before a fork.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::LazyLock;

use libloading::Library;

const SUCCESS: c_int = 0;
const DRIVER_NOT_LOADED: c_int = 9;
/// More than any GPU has.
const MOST_NVLINKS: c_uint = 64;
/// Of `nvmlIntNvLinkDeviceType_t`.
const SWITCH: c_uint = 2;
/// Of `nvmlGpuTopologyLevel_t`.
const ACROSS_SOCKETS: c_uint = 50;

/// `nvmlGpuP2PCapsIndex_t`.
#[derive(Clone, Copy)]
pub enum Capability {
    Read = 0,
    Write = 1,
    NvLink = 2,
    Atomics = 3,
}

#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct NvmlDevice(usize);

/// With the result of its initialisation.
static LIBRARY: LazyLock<Option<(Library, c_int)>> = LazyLock::new(|| {
    // SAFETY: the library's initialisers are sound to run, and the function has that type.
    unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        let result = library.get::<extern "C" fn() -> c_int>("nvmlInit_v2").ok()?();
        Some((library, result))
    }
});

/// Calls a function whose last parameter is the place for its answer.
macro_rules! ask {
    ($name:ident($($argument:expr => $type:ty),*) -> $answer:ty) => {{
        let mut answer = <$answer>::default();
        // SAFETY: each use gives the types that nvml.h declares.
        let function = unsafe { find::<extern "C" fn($($type,)* &mut $answer) -> c_int>(stringify!($name)) };
        function.filter(|function| function($($argument,)* &mut answer) == SUCCESS).map(|_| answer)
    }};
}

// After the macro, which it uses.
pub mod health;

unsafe fn find<F: Copy>(name: &str) -> Option<F> {
    let (library, _) = LIBRARY.as_ref().filter(|(_, result)| *result == SUCCESS)?;
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get::<F>(name) }.ok().map(|function| *function)
}

/// False also where NVML cannot tell.
pub fn is_sure_of_no_gpu() -> bool {
    matches!(*LIBRARY, Some((_, DRIVER_NOT_LOADED))) || ask!(nvmlDeviceGetCount_v2() -> c_uint) == Some(0)
}

pub fn driver_version() -> Option<String> {
    // SAFETY: that is the function's type.
    let function = unsafe { find::<extern "C" fn(*mut u8, c_uint) -> c_int>("nvmlSystemGetDriverVersion") }?;
    text_from(|text, room| function(text, room))
}

fn text_from(write: impl FnOnce(*mut u8, c_uint) -> c_int) -> Option<String> {
    let mut text = [0u8; 96];
    if write(text.as_mut_ptr(), text.len() as c_uint) != SUCCESS {
        return None;
    }
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into())
}

impl NvmlDevice {
    /// `kind` is `GPU` or `MIG`.
    pub fn with_uuid(kind: &str, uuid: [u8; 16]) -> Option<NvmlDevice> {
        let digits = format!("{:032x}", u128::from_be_bytes(uuid));
        let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]);
        let name = CString::new(format!("{kind}-{}", parts.join("-"))).ok()?;
        ask!(nvmlDeviceGetHandleByUUID(name.as_ptr() => *const c_char) -> NvmlDevice)
    }

    /// Its number in `nvidia-smi`.
    pub fn index(self) -> Option<c_uint> {
        ask!(nvmlDeviceGetIndex(self => NvmlDevice) -> c_uint)
    }

    pub fn can(self, capability: Capability, peer: NvmlDevice) -> bool {
        ask!(nvmlDeviceGetP2PStatus(self => NvmlDevice, peer => NvmlDevice, capability as c_uint => c_uint) -> c_uint)
            == Some(0)
    }

    pub fn is_across_sockets_from(self, peer: NvmlDevice) -> bool {
        ask!(nvmlDeviceGetTopologyCommonAncestor(self => NvmlDevice, peer => NvmlDevice) -> c_uint)
            == Some(ACROSS_SOCKETS)
    }

    /// How many are up, and whether they lead to a switch.
    pub fn nvlinks(self) -> (usize, bool) {
        let is_up =
            |&link: &c_uint| ask!(nvmlDeviceGetNvLinkState(self => NvmlDevice, link => c_uint) -> c_uint) == Some(1);
        let far_end = |link| ask!(nvmlDeviceGetNvLinkRemoteDeviceType(self => NvmlDevice, link => c_uint) -> c_uint);
        let links: Vec<c_uint> = (0..MOST_NVLINKS).filter(is_up).collect();
        (links.len(), links.into_iter().any(|link| far_end(link) == Some(SWITCH)))
    }
}
