//! The peers' buffers that a rank has mapped.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use super::memory::Mapping;
use super::order;
use super::segments::AddressRange;
use crate::{ErrorKind, Result};

/// One segment of an export. Unless it has a handle, a descriptor comes with it.
#[derive(Serialize, Deserialize)]
pub struct SegmentOffer {
    pub export_bytes: usize,
    pub offset: usize,
    pub bytes: usize,
    pub handle: Option<Vec<u8>>,
}

enum Import {
    Allocation(Arc<Mapping>),
    Segments(AddressRange),
}

#[derive(Default)]
struct PartialImport {
    import: Option<Import>,
    bytes: usize,
    has_failed: bool,
}

/// The GPU's context must be current for all of these.
#[derive(Default)]
pub struct Imports {
    /// By the owner, and its number for the export.
    open: HashMap<(usize, u64), PartialImport>,
    unused: Vec<((usize, u64), Option<Import>)>,
}

impl Imports {
    /// After the export's last segment, returns where it is mapped, or 0 if that has failed.
    pub fn map(
        &mut self,
        gpu: Gpu,
        key: (usize, u64),
        offer: &SegmentOffer,
        descriptor: Option<OwnedFd>,
    ) -> Option<u64> {
        let progress = self.open.entry(key).or_default();
        progress.has_failed |= map_segment(gpu, &mut progress.import, offer, descriptor).is_err();
        progress.bytes += offer.bytes;
        (progress.bytes == offer.export_bytes).then(|| match &progress.import {
            Some(Import::Allocation(mapping)) if !progress.has_failed => mapping.address,
            Some(Import::Segments(range)) if !progress.has_failed => range.start,
            _ => 0,
        })
    }

    pub fn retire(&mut self, key: (usize, u64)) {
        self.unused.push((key, self.open.remove(&key).and_then(|progress| progress.import)));
    }

    pub fn retire_all(&mut self) {
        self.unused.extend(self.open.drain().map(|(key, progress)| (key, progress.import)));
    }

    pub fn has_retired(&self) -> bool {
        !self.unused.is_empty()
    }

    /// Returns what it has closed, which is nothing while a call is running.
    pub fn close_retired(&mut self) -> Vec<(usize, u64)> {
        let close = |(key, import): (_, Option<Import>)| {
            // An error means that CUDA has shut down.
            let _ = import.map(Import::close);
            key
        };
        self.has_retired()
            .then(|| order::if_idle(|| self.unused.drain(..).map(close).collect()))
            .flatten()
            .unwrap_or_default()
    }
}

impl Import {
    fn close(self) -> Result<()> {
        // SAFETY: no call is running, and none will be offered this memory again.
        unsafe {
            match self {
                Import::Allocation(mapping) => Arc::into_inner(mapping).map_or(Ok(()), |mapping| mapping.release()),
                Import::Segments(range) => range.release(),
            }
        }
    }
}

fn map_segment(gpu: Gpu, import: &mut Option<Import>, offer: &SegmentOffer, descriptor: Option<OwnedFd>) -> Result<()> {
    match (&offer.handle, descriptor, &mut *import) {
        (Some(handle), _, None) if offer.bytes == offer.export_bytes => {
            Mapping::import(gpu, handle, None).map(|mapping| *import = Some(Import::Allocation(mapping)))
        }
        (None, Some(descriptor), Some(Import::Segments(range))) => {
            range.map(gpu, &descriptor, offer.offset, offer.bytes)
        }
        (None, descriptor @ Some(_), None) => {
            *import = Some(Import::Segments(AddressRange::reserve(offer.export_bytes)?));
            map_segment(gpu, import, offer, descriptor)
        }
        _ => Err(ErrorKind::System.because("the segments do not go together")),
    }
}
