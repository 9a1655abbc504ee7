//! Memory that a GPU addresses: its own, its peers', and the host's.

use std::ffi::c_char;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
use cudarc::driver::sys::{self, CUresult};
use rsrun_sys::shared_memory::SharedMemory;

use super::driver::{Gpu, PrivateStream, check, cuda};
use super::importers::{Importer, Importers};
use super::order::all_calls_are_done;
use crate::wait::poll_until;
use crate::{ErrorKind, Result};

pub const IPC_HANDLE_BYTES: usize = 64;
/// Ranks destroy a communicator at about the same time.
const WAIT_FOR_IMPORTERS: Duration = Duration::from_millis(500);

enum Resource {
    Allocated(u64),
    Imported { address: u64, _entry: Option<Importer> },
    Registered(Arc<SharedMemory>),
}

impl Resource {
    unsafe fn release(self) -> Result<()> {
        // SAFETY: the caller vouches that no kernel uses it any more.
        unsafe {
            match &self {
                Resource::Allocated(address) => cuda!(cuMemFree_v2(*address)),
                Resource::Imported { address, .. } => cuda!(cuIpcCloseMemHandle(*address)),
                Resource::Registered(memory) => cuda!(cuMemHostUnregister(memory.as_ptr().cast())),
            }
        }
    }
}

/// Dropping this only retires the memory, because kernels may still use it and CUDA may have shut down.
pub struct Mapping {
    pub address: u64,
    gpu: Gpu,
    resource: Option<Resource>,
    /// Once it has been exported.
    importers: OnceLock<Importers>,
}

struct Retired {
    gpu: Gpu,
    resource: Resource,
    importers: Option<Importers>,
    since: Instant,
}

static RETIRED: Mutex<Vec<Retired>> = Mutex::new(Vec::new());
/// What other ranks of this process may borrow. It must outlive their kernels too.
static ALLOCATED: Mutex<Vec<Weak<Mapping>>> = Mutex::new(Vec::new());

impl Drop for Mapping {
    fn drop(&mut self) {
        let Some(resource) = self.resource.take() else { return };
        let retired = Retired { gpu: self.gpu, resource, importers: self.importers.take(), since: Instant::now() };
        RETIRED.lock().unwrap().push(retired);
    }
}

impl Retired {
    fn is_unused(&self) -> bool {
        self.importers.as_ref().is_none_or(Importers::are_gone)
    }
}

/// Frees what is retired and that no peer maps. Freeing waits for the whole GPU, so while any communicator has an
/// unfinished call, all is left for the next time.
pub fn release_retired() {
    let mut retired = std::mem::take(&mut *RETIRED.lock().unwrap());
    // After a reset of the device, the same addresses may be the program's.
    retired.retain(|each| each.gpu.is_alive());
    if all_calls_are_done() {
        for Retired { gpu, resource, .. } in retired.extract_if(.., |each| each.is_unused()) {
            // SAFETY: each is released once, after the GPUs have finished with it. An error means that CUDA has shut down.
            let _ = gpu.with(|| unsafe { resource.release() });
        }
    }
    RETIRED.lock().unwrap().append(&mut retired);
}

/// Like [`release_retired`], but gives the peers a moment to close what has just been retired.
pub fn release_retired_with_peers() {
    release_retired();
    let is_settled = |each: &Retired| each.since.elapsed() > WAIT_FOR_IMPORTERS || each.is_unused();
    poll_until(WAIT_FOR_IMPORTERS, || RETIRED.lock().unwrap().iter().all(is_settled));
    release_retired();
}

/// The GPU's context must be current for all of these.
impl Mapping {
    fn new(gpu: Gpu, address: u64, resource: Resource) -> Mapping {
        Mapping { address, gpu, resource: Some(resource), importers: OnceLock::new() }
    }

    /// The first `zeroed` bytes are cleared.
    pub fn allocate(gpu: Gpu, bytes: usize, zeroed: usize, stream: &PrivateStream) -> Result<Arc<Mapping>> {
        let address = gpu.allocate(bytes)?;
        let mapping = Arc::new(Mapping::new(gpu, address, Resource::Allocated(address)));
        // SAFETY: the bytes are within the allocation.
        unsafe { cuda!(cuMemsetD8Async(address, 0, zeroed.min(bytes), stream.raw())) }?;
        stream.synchronize()?;
        let mut allocated = ALLOCATED.lock().unwrap();
        allocated.retain(|other| other.strong_count() > 0);
        allocated.push(Arc::downgrade(&mapping));
        Ok(mapping)
    }

    pub fn of_host(gpu: Gpu, memory: Arc<SharedMemory>) -> Result<Arc<Mapping>> {
        let pointer = memory.as_ptr().cast();
        // SAFETY: the memory is kept until it has been unregistered.
        unsafe { cuda!(cuMemHostRegister_v2(pointer, memory.size(), sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }?;
        let mut mapping = Mapping::new(gpu, 0, Resource::Registered(memory));
        // SAFETY: the memory is registered.
        unsafe { cuda!(cuMemHostGetDevicePointer_v2(&mut mapping.address, pointer, 0)) }?;
        Ok(Arc::new(mapping))
    }

    /// What another rank of this process has allocated.
    pub fn borrow(gpu: Gpu, address: u64) -> Result<Arc<Mapping>> {
        let found = ALLOCATED.lock().unwrap().iter().filter_map(Weak::upgrade).find(|other| other.address == address);
        let mapping = found.ok_or_else(|| ErrorKind::Remote.because("a peer's inbox is gone"))?;
        if mapping.gpu != gpu {
            // SAFETY: the context is one of this process, and alive while its rank connects.
            match unsafe { sys::cuCtxEnablePeerAccess(mapping.gpu.context as sys::CUcontext, 0) } {
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
                result => check("cuCtxEnablePeerAccess", result)?,
            }
        }
        Ok(mapping)
    }

    /// What another process has exported.
    pub fn import(gpu: Gpu, handle: &[u8], entry: Option<Importer>) -> Result<Arc<Mapping>> {
        let bytes = <[u8; IPC_HANDLE_BYTES]>::try_from(handle).map_err(|_| ErrorKind::Cuda.because("no IPC handle"))?;
        let handle = sys::CUipcMemHandle { reserved: bytes.map(|byte| c_char::from_ne_bytes([byte])) };
        let mut address = 0;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle.
        unsafe { cuda!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(Arc::new(Mapping::new(gpu, address, Resource::Imported { address, _entry: entry })))
    }

    /// The handle, and the path at which importers enter themselves.
    pub fn export(&self) -> Result<(Vec<u8>, PathBuf)> {
        let importers = Importers::new()?;
        Ok((export(self.address)?.into(), self.importers.get_or_init(|| importers).path()))
    }

    /// # Safety
    /// No kernel may use the memory any more.
    pub unsafe fn release(mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        self.resource.take().map_or(Ok(()), |resource| unsafe { resource.release() })
    }
}

/// Whether peer access opens this buffer to other GPUs. It does for `cudaMalloc`'s memory, but not for pools or for
/// mappings such as PyTorch's expandable segments.
pub fn is_open_to_peers(buffer: usize) -> bool {
    attribute(buffer, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) != 0
}

pub fn export(address: u64) -> Result<[u8; IPC_HANDLE_BYTES]> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
    // SAFETY: the driver checks the address.
    unsafe { cuda!(cuIpcGetMemHandle(&mut handle, address)) }?;
    Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
}

/// Zero for an address that CUDA does not know.
pub fn attribute(address: usize, mut attribute: sys::CUpointer_attribute) -> u64 {
    let mut answer = 0u64;
    let mut place = (&raw mut answer).cast();
    // SAFETY: the answer has a place to go.
    unsafe { cuda!(cuPointerGetAttributes(1, &mut attribute, &mut place, address as u64)) }.map_or(0, |()| answer)
}
