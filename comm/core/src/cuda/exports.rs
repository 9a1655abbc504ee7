//! The buffers that a rank has asked its peers to map.
//!
//! Memory that the program frees returns to the GPU only when the peers have closed it, which is a moment later. So
//! the library by itself exports no more than the GPU has free, and an allocation seldom needs what is still mapped.

use std::sync::atomic::{AtomicUsize, Ordering};

use rsrun_kernels::cuda::MAX_RANKS;

use super::segments::Segment;

/// Further buffers go through the inboxes.
const MOST_EXPORTS: usize = 256;

/// By all communicators of the process.
static EXPORTED_BYTES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum ExportStage {
    Wanted,
    /// So many peers have yet to answer.
    Announced(usize),
    Closing(usize),
}

struct Export {
    number: u64,
    segments: Vec<Segment>,
    stage: ExportStage,
    /// Where each rank has the first segment. It is 0 unless that rank has mapped it.
    addresses: [u64; MAX_RANKS],
    /// The buffers in it that the program has registered.
    registrations: Vec<usize>,
    is_withdrawn: bool,
}

impl Export {
    fn start(&self) -> u64 {
        self.segments[0].start
    }

    fn bytes(&self) -> usize {
        (self.segments[self.segments.len() - 1].end() - self.start()) as usize
    }

    fn covers(&self, buffer: usize, bytes: usize) -> bool {
        !self.is_withdrawn && self.start() <= buffer as u64 && buffer + bytes <= self.start() as usize + self.bytes()
    }

    fn is_live(&self) -> bool {
        self.segments.iter().all(Segment::is_live)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.stage != ExportStage::Wanted {
            EXPORTED_BYTES.fetch_sub(self.bytes(), Ordering::Relaxed);
        }
    }
}

/// The GPU's context must be current for all of these.
pub struct Exports {
    rank: usize,
    ranks: usize,
    list: Vec<Export>,
    pub made: u64,
}

impl Exports {
    pub fn new(rank: usize, ranks: usize) -> Exports {
        Exports { rank, ranks, list: Vec::new(), made: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// The buffer as each rank addresses it. One that is not known is added, unless it must be registered.
    pub fn look_up(&mut self, buffer: usize, bytes: usize, must_be_registered: bool) -> Option<[u64; MAX_RANKS]> {
        let ranks = self.ranks;
        let Some(export) = self.find(buffer, bytes, must_be_registered) else {
            if !must_be_registered {
                self.add(buffer, bytes);
            }
            return None;
        };
        let offset = buffer as u64 - export.start();
        (!export.addresses[..ranks].contains(&0)).then(|| export.addresses.map(|address| address + offset))
    }

    pub fn register(&mut self, buffer: usize, bytes: usize) {
        match self.find(buffer, bytes, false) {
            Some(export) => export.registrations.push(buffer),
            None => self.add(buffer, bytes).into_iter().for_each(|export| export.registrations.push(buffer)),
        }
    }

    /// Returns the number of the export that this withdraws.
    pub fn deregister(&mut self, buffer: usize) -> Option<u64> {
        let export = self.list.iter_mut().find(|export| export.registrations.contains(&buffer))?;
        let index = export.registrations.iter().position(|&known| known == buffer)?;
        export.registrations.swap_remove(index);
        export.is_withdrawn |= export.registrations.is_empty();
        export.is_withdrawn.then_some(export.number)
    }

    pub fn has(&self, number: u64) -> bool {
        self.list.iter().any(|export| export.number == number)
    }

    /// Withdraws what has been freed, and what the GPU has too little room for. Returns the next export to announce.
    pub fn review(&mut self, free_bytes: usize) -> Option<(u64, Vec<Segment>)> {
        let exported = EXPORTED_BYTES.load(Ordering::Relaxed);
        for export in &mut self.list {
            let is_too_much =
                exported > free_bytes && export.stage != ExportStage::Wanted && export.registrations.is_empty();
            export.is_withdrawn |= is_too_much || !export.is_live();
        }
        self.list.retain(|export| !export.is_withdrawn || export.stage != ExportStage::Wanted);
        // The margin keeps an export from coming and going with each small allocation.
        let fits = |export: &Export| !export.registrations.is_empty() || exported + export.bytes() <= free_bytes / 2;
        let next = self.list.iter_mut().find(|export| export.stage == ExportStage::Wanted && fits(export))?;
        next.stage = ExportStage::Announced(self.ranks - 1);
        EXPORTED_BYTES.fetch_add(next.bytes(), Ordering::Relaxed);
        Some((next.number, next.segments.clone()))
    }

    /// `address` is 0 if the peer cannot map it. Returns where the export starts, if all have now mapped it.
    pub fn note_answer(&mut self, number: u64, peer: usize, address: u64) -> Option<u64> {
        let export = self.list.iter_mut().find(|export| export.number == number)?;
        *export.addresses.get_mut(peer)? = address;
        if let ExportStage::Announced(unanswered) = &mut export.stage {
            *unanswered = unanswered.saturating_sub(1);
        }
        (!export.addresses[..self.ranks].contains(&0)).then(|| export.start())
    }

    pub fn note_closing(&mut self, number: u64) {
        self.list.retain_mut(|export| match &mut export.stage {
            ExportStage::Closing(unanswered) if export.number == number => {
                *unanswered -= 1;
                *unanswered > 0
            }
            _ => true,
        });
    }

    pub fn has_withdrawn(&self) -> bool {
        self.list.iter().any(|export| export.is_withdrawn && matches!(export.stage, ExportStage::Announced(_)))
    }

    /// Returns the numbers of those that the peers are now to close. No call may be running.
    pub fn close_withdrawn(&mut self) -> Vec<u64> {
        let withdrawn =
            self.list.iter_mut().filter(|export| export.is_withdrawn && export.stage == ExportStage::Announced(0));
        let close = |export: &mut Export| {
            export.stage = ExportStage::Closing(self.ranks - 1);
            export.number
        };
        withdrawn.map(close).collect()
    }

    fn find(&mut self, buffer: usize, bytes: usize, must_be_registered: bool) -> Option<&mut Export> {
        let suits =
            |export: &Export| export.covers(buffer, bytes) && !(must_be_registered && export.registrations.is_empty());
        self.list.iter_mut().filter(|export| suits(export)).find_map(|export| {
            export.is_withdrawn = !export.is_live();
            (!export.is_withdrawn).then_some(export)
        })
    }

    fn add(&mut self, buffer: usize, bytes: usize) -> Option<&mut Export> {
        let segments = (self.list.len() < MOST_EXPORTS).then(|| Segment::covering(buffer, bytes))??;
        let mut addresses = [0; MAX_RANKS];
        addresses[self.rank] = segments[0].start;
        self.made += 1;
        let number = self.made;
        let stage = ExportStage::Wanted;
        self.list.push(Export { number, segments, stage, addresses, registrations: Vec::new(), is_withdrawn: false });
        self.list.last_mut()
    }
}
