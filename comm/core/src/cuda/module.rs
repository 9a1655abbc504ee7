//! The kernels, loaded once for each context.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{LazyLock, Mutex};

use cudarc::driver::sys;
use rsrun_kernels::cuda::{MARKS_PTX, SMALL_THREADS, WORK_THREADS, collectives_cubin, collectives_ptx, plan_ptx};

use super::driver::{self, Gpu, cuda};
use crate::{ErrorKind, Result, Stream, agent};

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
    /// From sm_90 on, this keeps the fences of the program's kernels from waiting for our writes to other GPUs.
    has_remote_domain: bool,
}

impl Kernel {
    pub fn with_threads(self, threads: usize) -> Kernel {
        Kernel { threads, ..self }
    }

    /// # Safety
    /// `parameter` must be of the kernel's type, with valid addresses in it.
    pub unsafe fn launch<P>(self, blocks: (usize, usize), parameter: &P, stream: Stream) -> Result<()> {
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast()];
        // SAFETY: as the caller promises.
        unsafe { self.start(blocks, parameters.as_mut_ptr(), null_mut(), stream) }
    }

    /// # Safety
    /// As for [`Kernel::launch`], and the kernel must read only the first `bytes` of its parameter.
    pub unsafe fn launch_with_prefix<P>(
        self,
        blocks: (usize, usize),
        parameter: &P,
        mut bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        let mut extra = [
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            std::ptr::from_ref(parameter).cast_mut().cast(),
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            (&raw mut bytes).cast(),
            null_mut(),
        ];
        // SAFETY: as the caller promises.
        unsafe { self.start(blocks, null_mut(), extra.as_mut_ptr(), stream) }
    }

    unsafe fn start(
        self,
        blocks: (usize, usize),
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
        stream: Stream,
    ) -> Result<()> {
        let early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let remote_domain = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue {
                memSyncDomain: sys::CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE,
            },
        };
        // Only a GPU that has the domains starts a kernel early.
        let mut attributes = [remote_domain, early_start];
        let config = sys::CUlaunchConfig {
            gridDimX: blocks.0 as u32,
            gridDimY: blocks.1 as u32,
            gridDimZ: 1,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.0 as sys::CUstream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.has_remote_domain) + u32::from(self.starts_early),
        };
        // SAFETY: as the caller promises. The driver copies the parameter before it returns.
        unsafe { cuda!(cuLaunchKernelEx(&config, self.function as sys::CUfunction, parameters, extra)) }
    }
}

#[derive(Clone, Copy)]
pub struct Kernels {
    pub small: Kernel,
    pub fused: Kernel,
    pub packet_plan: Kernel,
    pub large: Kernel,
    pub group: Kernel,
    pub pack: Kernel,
    pub step: Kernel,
    pub exchange: Kernel,
    pub proxy: Kernel,
}

// A communicator loads all that it may need when it is made. Later, that would wait for the GPU, which may be waiting
// for a peer.
impl Kernels {
    pub fn load(gpu: Gpu) -> Result<Kernels> {
        let generation = gpu.generation()?;
        let is_traced = agent::is_traced();
        let module = Module::load(
            gpu,
            collectives_cubin(generation, is_traced).unwrap_or(collectives_ptx(generation, is_traced).as_bytes()),
        )?;
        let early = |kernel| Kernel { starts_early: module.allows_early_start, ..kernel };
        Ok(Kernels {
            small: early(module.find(c"rsrun_small", SMALL_THREADS)?),
            fused: early(module.find(c"rsrun_fused", SMALL_THREADS)?),
            packet_plan: early(module.find(c"rsrun_packet_plan", SMALL_THREADS)?),
            large: early(module.find(c"rsrun_large", WORK_THREADS)?),
            group: early(module.find(c"rsrun_group", WORK_THREADS)?),
            pack: module.find(c"rsrun_pack", WORK_THREADS)?,
            step: module.find(c"rsrun_step", WORK_THREADS)?,
            exchange: module.find(c"rsrun_exchange", WORK_THREADS)?,
            proxy: module.find(c"rsrun_proxy", WORK_THREADS)?,
        })
    }
}

#[derive(Clone, Copy)]
pub struct MarkKernels {
    pub mark: Kernel,
    pub clock: Kernel,
}

impl MarkKernels {
    pub fn load(gpu: Gpu) -> Result<MarkKernels> {
        let module = Module::load(gpu, MARKS_PTX.as_bytes())?;
        Ok(MarkKernels { mark: module.find(c"rsrun_mark", 1)?, clock: module.find(c"rsrun_clock", 1)? })
    }
}

pub fn plan_kernel(gpu: Gpu) -> Result<Kernel> {
    Module::load(gpu, plan_ptx(agent::is_traced()).as_bytes())?.find(c"rsrun_plan", WORK_THREADS)
}

#[derive(Clone, Copy)]
struct Module {
    handle: usize,
    allows_early_start: bool,
    has_domains: bool,
}

impl Module {
    fn load(gpu: Gpu, code: &'static [u8]) -> Result<Module> {
        static LOADED: LazyLock<Mutex<HashMap<(Gpu, usize), Module>>> = LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().unwrap();
        let key = (gpu, code.as_ptr() as usize);
        if let Some(module) = loaded.get(&key) {
            return Ok(*module);
        }
        let version = driver::version()?;
        let mut handle = null_mut();
        if version < OLDEST_DRIVER {
            return Err(ErrorKind::Cuda.because("rsrun's kernels need driver 535 or later"));
        }
        let has_domains = gpu.generation()? >= 9;
        let allows_early_start = version >= EARLY_START_DRIVER && has_domains;
        // SAFETY: PTX ends with a NUL, and a cubin says how long it is.
        unsafe { cuda!(cuModuleLoadData(&mut handle, code.as_ptr().cast())) }?;
        Ok(*loaded.entry(key).or_insert(Module { handle: handle as usize, allows_early_start, has_domains }))
    }

    fn find(self, name: &CStr, threads: usize) -> Result<Kernel> {
        let mut function = null_mut();
        // SAFETY: the module is loaded, and is never unloaded.
        unsafe { cuda!(cuModuleGetFunction(&mut function, self.handle as sys::CUmodule, name.as_ptr())) }?;
        Ok(Kernel { function: function as usize, threads, starts_early: false, has_remote_domain: self.has_domains })
    }
}
