//! Memory that processes of one user on one machine share. It has no name, so a kill leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

pub use memmap2::{Advice, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};

const NO_DESCRIPTOR: &str = "memory that was opened by its path is not passed on";

/// By which other processes open it.
pub fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), descriptor.as_raw_fd()).into()
}

pub struct SharedMemory {
    /// Only for memory that is to be passed on.
    file: Option<File>,
    map: MmapRaw,
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}

impl SharedMemory {
    /// Zero-filled.
    pub fn create(bytes: usize) -> io::Result<SharedMemory> {
        let file = File::from(memfd_create("rsrun", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(bytes as u64)?;
        SharedMemory::map(file)
    }

    /// Maps what another process has created, and keeps no descriptor. `path` is its [`SharedMemory::path`].
    pub fn open(path: &Path) -> io::Result<SharedMemory> {
        Ok(SharedMemory { map: MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)?, file: None })
    }

    /// Maps what another process has passed over a socket.
    pub fn adopt(descriptor: OwnedFd) -> io::Result<SharedMemory> {
        SharedMemory::map(descriptor.into())
    }

    /// The mapping outlives the descriptor.
    pub fn into_parts(self) -> (MmapRaw, OwnedFd) {
        (self.map, self.file.expect(NO_DESCRIPTOR).into())
    }

    fn map(file: File) -> io::Result<SharedMemory> {
        Ok(SharedMemory { map: MmapRaw::map_raw(&file)?, file: Some(file) })
    }

    fn file(&self) -> &File {
        self.file.as_ref().expect(NO_DESCRIPTOR)
    }

    /// Valid while this value lives.
    pub fn path(&self) -> PathBuf {
        path_of(self.file())
    }

    /// Spares later accesses their page faults, where the kernel can.
    pub fn populate(&self) {
        let _ = self.map.advise(Advice::PopulateWrite);
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub fn size(&self) -> usize {
        self.map.len()
    }
}
