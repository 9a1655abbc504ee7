//! The program's device memory, in the units in which other processes can map it. An allocation of `cudaMalloc` is one
//! segment. A buffer in memory that the program has mapped itself, such as PyTorch's expandable segments, may span many.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
};
use cudarc::driver::sys::{self, CUmemorytype};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::driver::{Gpu, cuda};
use super::memory::{self, attribute, is_open_to_peers};
use crate::Result;

const BY_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// Each takes a descriptor and a millisecond to export.
const MOST_SEGMENTS: usize = 512;

#[derive(Clone, Copy)]
pub struct Segment {
    pub start: u64,
    pub bytes: usize,
    /// Unlike the address, this is never used again.
    id: u64,
}

pub enum MemoryHandle {
    Ipc(Vec<u8>),
    Descriptor(OwnedFd),
}

/// The GPU's context must be current for all of these.
impl Segment {
    /// `None` for memory that cannot be exported.
    pub fn covering(buffer: usize, bytes: usize) -> Option<Vec<Segment>> {
        let is_on_device =
            attribute(buffer, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
        if !is_on_device || attribute(buffer, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) != 0 {
            return None;
        }
        let mut segments = Vec::new();
        let mut next = buffer as u64;
        while next < (buffer + bytes.max(1)) as u64 {
            let mut segment = Segment { start: 0, bytes: 0, id: id_at(next) };
            // SAFETY: the driver checks the address, and the results have places to go.
            unsafe { cuda!(cuMemGetAddressRange_v2(&mut segment.start, &mut segment.bytes, next)) }.ok()?;
            if segment.id == 0 || segments.len() == MOST_SEGMENTS {
                return None;
            }
            next = segment.end();
            segments.push(segment);
        }
        Some(segments)
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes as u64
    }

    /// Whether the program has not freed it, whatever it has put at its address since.
    pub fn is_live(&self) -> bool {
        id_at(self.start) == self.id
    }

    pub fn export(&self) -> Result<MemoryHandle> {
        if is_open_to_peers(self.start as usize) {
            return Ok(MemoryHandle::Ipc(memory::export(self.start)?.into()));
        }
        let mut handle = 0;
        let mut descriptor = -1;
        // SAFETY: the driver checks the address, the results have places to go, and the descriptor is a new one.
        unsafe {
            cuda!(cuMemRetainAllocationHandle(&mut handle, self.start as _))?;
            let place = (&raw mut descriptor).cast();
            let exported = cuda!(cuMemExportToShareableHandle(place, handle, BY_DESCRIPTOR, 0));
            cuda!(cuMemRelease(handle)).and(exported)?;
            let descriptor = OwnedFd::from_raw_fd(descriptor);
            // A child that inherited it would keep the memory.
            let _ = fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
            Ok(MemoryHandle::Descriptor(descriptor))
        }
    }
}

fn id_at(address: u64) -> u64 {
    attribute(address as usize, CU_POINTER_ATTRIBUTE_BUFFER_ID)
}

/// Addresses at which a peer's segments are mapped side by side. The GPU's context must be current for all of these.
pub struct AddressRange {
    pub start: u64,
    bytes: usize,
    mapped: Vec<(u64, usize)>,
}

impl AddressRange {
    pub fn reserve(bytes: usize) -> Result<AddressRange> {
        let mut start = 0;
        // SAFETY: the result has a place to go.
        unsafe { cuda!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0)) }?;
        Ok(AddressRange { start, bytes, mapped: Vec::new() })
    }

    pub fn map(&mut self, gpu: Gpu, descriptor: &OwnedFd, offset: usize, bytes: usize) -> Result<()> {
        let mut handle = 0;
        let address = self.start + offset as u64;
        let location =
            sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.ordinal };
        let access =
            sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        let raw = descriptor.as_raw_fd() as usize;
        // SAFETY: the driver checks the descriptor, and that the addresses are reserved and free.
        unsafe {
            cuda!(cuMemImportFromShareableHandle(&mut handle, raw as _, BY_DESCRIPTOR))?;
            let mapped = cuda!(cuMemMap(address, bytes, 0, handle, 0)).map(|()| self.mapped.push((address, bytes)));
            cuda!(cuMemRelease(handle)).and(mapped)?;
            cuda!(cuMemSetAccess(address, bytes, &access, 1))
        }
    }

    /// # Safety
    /// No kernel may use the memory any more.
    pub unsafe fn release(self) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            self.mapped.into_iter().try_for_each(|(address, bytes)| cuda!(cuMemUnmap(address, bytes)))?;
            cuda!(cuMemAddressFree(self.start, self.bytes))
        }
    }
}
