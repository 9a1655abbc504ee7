//! The CUDA driver. The contexts and streams are the caller's, so this wraps cudarc's raw bindings.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use super::nvml;
use crate::{ErrorKind, Result, Stream};

/// Older ones can only be forwarded to.
const CONTEXT_ID_DRIVER: i32 = 12000;

/// Calls the driver, and names the call in any error.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use cuda;

pub(crate) fn check(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        Ok(())
    } else {
        Err(ErrorKind::Cuda.because(format!("{function} failed: {result:?}")))
    }
}

/// A CUDA context, and the number of its device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gpu {
    pub(crate) context: usize,
    pub ordinal: i32,
    /// `cudaDeviceReset` keeps the context's address, and changes this.
    id: u64,
}

impl Gpu {
    /// The calling thread's device, which as in CUDA's runtime is device 0 unless it chose another. `None` if the
    /// machine has no GPU.
    pub fn current() -> Result<Option<Gpu>> {
        if !initialize()? {
            return Ok(None);
        }
        let mut context = null_mut();
        let mut ordinal = 0;
        // SAFETY: the driver is loaded, and the results have places to go.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut context))?;
            if context.is_null() {
                return Gpu::numbered(0).map(Some);
            }
            cuda!(cuCtxGetDevice(&mut ordinal))?;
        }
        Gpu::identify(context, ordinal).map(Some)
    }

    /// The device's primary context, which CUDA's runtime uses too.
    pub fn numbered(ordinal: i32) -> Result<Gpu> {
        if !initialize()? {
            return Err(ErrorKind::Cuda.because("this machine has no CUDA device"));
        }
        let mut context = null_mut();
        // SAFETY: the driver is loaded, and it checks the number.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, ordinal)) }?;
        Gpu::identify(context, ordinal)
    }

    fn identify(context: sys::CUcontext, ordinal: i32) -> Result<Gpu> {
        let mut id = 0;
        if version()? >= CONTEXT_ID_DRIVER {
            // SAFETY: the driver gave out the context, and reports one that has been destroyed.
            unsafe { cuda!(cuCtxGetId(context, &mut id)) }?;
        }
        Ok(Gpu { context: context as usize, ordinal, id })
    }

    /// Whether what was made in this context is still there.
    pub(crate) fn is_alive(self) -> bool {
        Gpu::identify(self.context as sys::CUcontext, self.ordinal).is_ok_and(|now| now == self)
    }

    pub fn allocate(self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the result has a place to go.
        self.with(|| unsafe { cuda!(cuMemAlloc_v2(&mut address, bytes)) }).map(|()| address)
    }

    /// # Safety
    /// `address` must come from [`Gpu::allocate`], and not be used again.
    pub unsafe fn free(self, address: u64) -> Result<()> {
        // SAFETY: as the caller promises.
        self.with(|| unsafe { cuda!(cuMemFree_v2(address)) })
    }

    pub(crate) fn free_bytes(self) -> Result<usize> {
        let mut free = 0;
        // SAFETY: the results have places to go.
        self.with(|| unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut 0)) }).map(|()| free)
    }

    /// The product's name, such as "NVIDIA H100 80GB HBM3".
    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 128];
        // SAFETY: the driver writes no more than it is told there is room for.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.ordinal)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    /// Unlike the device's number, this is the same in every process.
    pub fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuDeviceGetUuid_v2(&mut uuid, self.ordinal)) }?;
        Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Its directory in sysfs.
    pub(crate) fn pci_path(self) -> Option<PathBuf> {
        let mut id = [0u8; 32];
        // SAFETY: the driver writes no more than it is told there is room for.
        unsafe { cuda!(cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as i32 - 1, self.ordinal)) }.ok()?;
        let id = CStr::from_bytes_until_nul(&id).ok()?.to_string_lossy().to_lowercase();
        Path::new("/sys/bus/pci/devices").join(id).canonicalize().ok()
    }

    pub(crate) fn multiprocessors(self) -> Result<usize> {
        self.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// Whether processes on this GPU run at the same time.
    pub(crate) fn is_under_mps(self) -> bool {
        // `CU_DEVICE_ATTRIBUTE_MPS_ENABLED` is newer than the bindings. An older driver refuses it.
        const MPS_ENABLED: i32 = 133;
        let mut value = 0;
        // SAFETY: the driver is loaded, and that is the function's type.
        let ask = unsafe { sys::culib().get::<extern "C" fn(&mut i32, i32, i32) -> i32>("cuDeviceGetAttribute") };
        ask.is_ok_and(|ask| ask(&mut value, MPS_ENABLED, self.ordinal) == 0) && value != 0
    }

    /// Its number in `nvidia-smi`.
    pub fn nvml_index(self) -> Option<u32> {
        nvml::NvmlDevice::with_uuid("GPU", self.uuid().ok()?)?.index()
    }

    /// The major compute capability.
    pub(crate) fn generation(self) -> Result<usize> {
        self.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    }

    fn attribute(self, attribute: sys::CUdevice_attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, self.ordinal)) }.map(|()| value as usize)
    }

    /// # Safety
    /// The event and the stream must be of this GPU.
    pub unsafe fn record(self, event: usize, stream: Stream) -> Result<()> {
        // SAFETY: as the caller promises.
        self.with(|| unsafe { cuda!(cuEventRecord(event as sys::CUevent, stream.0 as sys::CUstream)) })
    }

    /// Runs `work` in this context, and leaves the thread's own as it was.
    pub fn with<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = null_mut();
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuCtxGetCurrent(&mut current)) }?;
        if current as usize == self.context {
            return work();
        }
        // SAFETY: the driver gave out the context, and reports one that has been destroyed.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.context as sys::CUcontext)) }?;
        let outcome = work();
        // SAFETY: this pops what was pushed above.
        unsafe { cuda!(cuCtxPopCurrent_v2(&mut null_mut())) }.and(outcome)
    }

    /// Like [`Gpu::with`], for work that may allocate or wait while the program captures a graph.
    pub(crate) fn apart_from_captures<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is the thread's own, and the second call puts the earlier one back.
        let mut swap = || unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        swap()?;
        let outcome = self.with(work);
        swap().and(outcome)
    }
}

/// The driver must be loaded.
pub(crate) fn version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the result has a place to go.
    unsafe { cuda!(cuDriverGetVersion(&mut version)) }.map(|()| version)
}

/// Whether the toolkit's stub `libcuda.so` comes before a real driver in the loader's path. Programs ask for
/// `libcuda.so.1` and so get past it, but cudarc does not.
pub fn is_driver_hidden() -> bool {
    // SAFETY: loading the driver is sound, and this call needs no `cuInit`.
    Path::new("/dev/nvidiactl").exists()
        && unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut 0) == CUresult::CUDA_ERROR_STUB_LIBRARY }
}

/// It does not initialise CUDA, after which the program could not fork.
pub fn may_have_gpu() -> bool {
    let hides_all = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| ["", "-1", "NoDevFiles"].contains(&&*list));
    // SAFETY: loading the driver is sound.
    !hides_all && unsafe { sys::is_culib_present() } && version().is_ok() && !nvml::is_sure_of_no_gpu()
}

/// The answer of a query, for which unfinished work is no error.
pub(crate) fn is_ready(function: &str, result: CUresult) -> Result<bool> {
    if result == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(function, result).map(|()| true) }
}

impl Stream {
    /// Unlike its handle, this names no other stream.
    ///
    /// # Safety
    /// It must be a stream of the current context.
    pub(crate) unsafe fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: as the caller promises.
        unsafe { cuda!(cuStreamGetId(self.0 as sys::CUstream, &mut id)) }.map(|()| id)
    }

    /// Fails if its work has failed.
    ///
    /// # Safety
    /// It must be a stream of the current context.
    pub(crate) unsafe fn is_idle(self) -> Result<bool> {
        // SAFETY: as the caller promises.
        is_ready("cuStreamQuery", unsafe { sys::cuStreamQuery(self.0 as sys::CUstream) })
    }
}

/// A stream of the current context that does not wait for the program's work.
pub(crate) struct PrivateStream(pub Stream);

impl PrivateStream {
    pub fn new() -> Result<PrivateStream> {
        let mut stream = null_mut();
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(PrivateStream(Stream(stream as usize)))
    }

    pub fn raw(&self) -> sys::CUstream {
        self.0.0 as sys::CUstream
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { cuda!(cuStreamSynchronize(self.raw())) }
    }
}

impl Drop for PrivateStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        let _ = unsafe { cuda!(cuStreamDestroy_v2(self.raw())) };
    }
}

/// Returns whether there is a GPU. cudarc panics on a missing library, so that is ruled out first.
fn initialize() -> Result<bool> {
    static OUTCOME: OnceLock<Result<bool>> = OnceLock::new();
    // SAFETY: loading the driver is sound, and no call is made unless it is there.
    let initialize = || unsafe {
        if !sys::is_culib_present() {
            return Ok(false);
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_STUB_LIBRARY if is_driver_hidden() => {
                Err(ErrorKind::Cuda.because("a stub libcuda.so hides the driver; take it out of LD_LIBRARY_PATH"))
            }
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => Ok(false),
            result => check("cuInit", result).map(|()| true),
        }
    };
    OUTCOME.get_or_init(initialize).clone()
}
