//! Picks the sizes of call at which a program is proved.
//!
//! The size only decides where slices begin and how often pipelines repeat, so most programs need just one.

use crate::ir::{Action, OneSided, Program};

/// It keeps every offset within 64 bits.
const MAX_CHUNK_BYTES: u64 = 1 << 36;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub chunk_bytes: u64,
    /// A scratch chunk has only this many bytes, and later ones wrap around.
    pub scratch_chunk_bytes: Option<u64>,
}

impl Size {
    pub fn smallest(program: &Program) -> Size {
        Size { chunk_bytes: program.one_sided.as_ref().map_or(1, |its| its.alignment), scratch_chunk_bytes: None }
    }

    pub fn call_bytes(self, program: &Program) -> u64 {
        self.chunk_bytes * program.chunks as u64
    }
}

/// In ascending order, and within the sizes that the program is meant for.
pub fn samples(program: &Program) -> Vec<Size> {
    let Some(OneSided { alignment, .. }) = program.one_sided else { return vec![Size::smallest(program)] };
    let mut even = 1;
    let mut largest_group_in_pipeline = 1;
    for (_, steps, pipeline) in program.ranks.iter().flat_map(|rank| &rank.blocks).flat_map(|block| block.runs()) {
        for group in steps.iter().flat_map(|step| step.transfers()).map(|transfer| u64::from(transfer.slice.of)) {
            even = (even / greatest_common_divisor(even, group) * group).min(u32::MAX.into());
            largest_group_in_pipeline = largest_group_in_pipeline.max(pipeline.map_or(1, |_| group));
        }
    }
    // In units of the alignment. Slices are empty, equal, and unequal.
    let mut units = if even > 1 { vec![1, 2, even, even + 1, 2 * even - 1] } else { vec![1] };
    if let Some(window) = largest_window(program).map(|bytes| bytes.div_ceil(alignment)) {
        // A semaphore that starts above zero hides a deadlock for as many rounds.
        let credit = program.ranks.iter().flat_map(|rank| &rank.semaphores).max().map_or(0, |&most| most as u64);
        let rounds = (credit + 2).saturating_mul(largest_group_in_pipeline);
        units.extend([window, 2 * window, window.saturating_mul(rounds).saturating_add(1)]);
    }
    let unit_bytes = alignment * program.chunks as u64;
    let most = (program.bytes.end() / unit_bytes).clamp(1, MAX_CHUNK_BYTES / alignment);
    let fewest = program.bytes.start().div_ceil(unit_bytes).clamp(1, most);
    let size = |units: u64| Size { chunk_bytes: units.clamp(fewest, most) * alignment, scratch_chunk_bytes: None };
    let mut sizes: Vec<Size> = units.into_iter().map(size).collect();
    sizes.sort();
    sizes.dedup();
    sizes
}

/// A size at which pipelines wrap around in scratch memory, if the program is meant for one.
pub fn wrapping(program: &Program) -> Option<Size> {
    let settings = program.one_sided.as_ref()?;
    let window = largest_window(program).filter(|bytes| bytes.is_multiple_of(settings.alignment))?;
    let chunks = program.ranks.iter().map(|rank| rank.scratch_chunks as u64).max()?;
    let windows = settings.scratch_bytes?.checked_div(chunks)? / window;
    let size = Size { chunk_bytes: (windows + 1) * window, scratch_chunk_bytes: Some(windows * window) };
    (windows > 0 && size.call_bytes(program) <= *program.bytes.end()).then_some(size)
}

fn largest_window(program: &Program) -> Option<u64> {
    let window = |action: &Action| if let Action::Pipeline(its) = action { Some(its.window_bytes) } else { None };
    program.each_step().flat_map(|(_, step)| &step.actions).filter_map(window).max()
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
