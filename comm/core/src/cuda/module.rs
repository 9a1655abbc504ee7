//! The kernels, loaded once for each context.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use cudarc::driver::sys;
use rsrun_kernels::cuda::{EXCHANGE_THREADS, PTX, SMALL_THREADS, WORK_THREADS};

use super::driver::{Gpu, cuda};
use crate::{ErrorKind, Result, Stream};

/// The driver that the PTX was made for.
const OLDEST_DRIVER: i32 = 12020;
/// The first that can capture a kernel which starts early.
const EARLY_START_DRIVER: i32 = 12030;

#[derive(Clone, Copy)]
pub struct Kernel {
    function: usize,
    threads: usize,
    /// See `await_earlier_kernels` in kernels/cuda.
    starts_early: bool,
}

impl Kernel {
    /// # Safety
    /// `parameter` must be of the kernel's type, with valid addresses in it.
    pub unsafe fn launch<P>(self, blocks: (usize, usize), parameter: &P, stream: Stream) -> Result<()> {
        let mut early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks.0 as u32,
            gridDimY: blocks.1 as u32,
            gridDimZ: 1,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.0 as sys::CUstream,
            attrs: &mut early_start,
            numAttrs: self.starts_early.into(),
        };
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast()];
        // SAFETY: as the caller promises. The driver copies the parameter before it returns.
        unsafe {
            cuda!(cuLaunchKernelEx(&config, self.function as sys::CUfunction, parameters.as_mut_ptr(), null_mut()))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Kernels {
    pub small: Kernel,
    pub large: Kernel,
    pub step: Kernel,
    pub exchange: Kernel,
}

impl Kernels {
    /// All are loaded now: loading one later would wait for the GPU, which may be waiting for a peer.
    pub fn load(gpu: Gpu) -> Result<Kernels> {
        static LOADED: LazyLock<Mutex<HashMap<Gpu, Kernels>>> = LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().unwrap();
        if let Some(kernels) = loaded.get(&gpu) {
            return Ok(*kernels);
        }
        let (mut version, mut module) = (0, null_mut());
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuDriverGetVersion(&mut version)) }?;
        if version < OLDEST_DRIVER {
            return Err(ErrorKind::Cuda.because("rsrun's kernels need driver 535 or later"));
        }
        let early_start = version >= EARLY_START_DRIVER && gpu.generation()? >= 9;
        let ptx = if early_start {
            PTX.replace(".target sm_70", ".target sm_90").replace("// sm_90: ", "")
        } else {
            PTX.into()
        };
        // SAFETY: the PTX ends with a NUL.
        unsafe { cuda!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        let find = |name: &CStr, threads, starts_early| {
            let mut function = null_mut();
            // SAFETY: the module is loaded, and is never unloaded.
            unsafe { cuda!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }.map(|()| Kernel {
                function: function as usize,
                threads,
                starts_early,
            })
        };
        let kernels = Kernels {
            small: find(c"rsrun_small", SMALL_THREADS, early_start)?,
            large: find(c"rsrun_large", WORK_THREADS, early_start)?,
            step: find(c"rsrun_step", WORK_THREADS, false)?,
            exchange: find(c"rsrun_exchange", EXCHANGE_THREADS, false)?,
        };
        loaded.insert(gpu, kernels);
        Ok(kernels)
    }
}
