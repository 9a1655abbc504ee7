//! Runs algorithm files on the GPU.

use rsrun_kernels::cuda::{self as abi, LANE_BYTES, LANES, MAX_RANKS, SCRATCH_BYTES};
use rsrun_kernels::host::partial_size;

use super::driver::{PrivateStream, cuda};
use super::flags::{FIRST_PLAN_LANE, FlagKind};
use super::in_stream::await_delivery;
use super::memory::Mapping;
use super::module::{self, Kernel, MarkKernels};
use super::parameters::{arithmetic, signature};
use super::peer_memory::PeerMemory;
use super::plan_tables::PlanTables;
use crate::algorithm_files::Imported;
use crate::{Call, Collective, Direction, Result, log};

/// Less of each chunk than this is not worth another block of threads.
const SHORTEST_SLICE: usize = 2048;
/// Slices of so many elements keep the alignment of their buffers.
const SLICE_ALIGNMENT: usize = 16;
const WIDEST_ELEMENT: usize = 8;

/// A file whose tables are on the GPU.
pub struct Loaded {
    file: Imported,
    half_count: usize,
    tables: [u64; 3],
    scratch: u64,
    kernel: Kernel,
    /// Present if the job is traced.
    marks: Option<MarkKernels>,
    has_run: bool,
}

/// How many bytes of each chunk a block can have under way. It is the same on all ranks.
fn longest_slice(file: &Imported) -> usize {
    (LANE_BYTES / file.most_messages.max(1)).min(SCRATCH_BYTES / (file.partial_chunks + file.input_chunks))
}

pub fn fits_a_gpu(file: &Imported) -> bool {
    longest_slice(file) >= WIDEST_ELEMENT
}

fn most_blocks(peer_memory: &PeerMemory) -> usize {
    peer_memory.layout.blocks.min(LANES)
}

/// The GPU's context must be current.
pub fn load(
    files: Vec<Imported>,
    peer_memory: &mut PeerMemory,
    is_traced: bool,
    stream: &PrivateStream,
) -> Result<Vec<Loaded>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let kernel = module::plan_kernel(peer_memory.gpu)?;
    let marks = is_traced.then(|| MarkKernels::load(peer_memory.gpu)).transpose()?;
    let scratch = allocate(peer_memory, most_blocks(peer_memory) * SCRATCH_BYTES, stream)?;
    let load = |file| {
        let PlanTables { halves, moves, sources } = PlanTables::of(&file);
        let tables = [
            upload(peer_memory, &halves, stream)?,
            upload(peer_memory, &moves, stream)?,
            upload(peer_memory, &sources, stream)?,
        ];
        Ok(Loaded { file, half_count: halves.len(), tables, scratch, kernel, marks, has_run: false })
    };
    files.into_iter().map(load).collect()
}

fn allocate(peer_memory: &mut PeerMemory, bytes: usize, stream: &PrivateStream) -> Result<u64> {
    peer_memory.device_bytes += bytes;
    Ok(peer_memory.keep(Mapping::allocate(peer_memory.gpu, bytes.max(1), 0, stream)?))
}

fn upload<T>(peer_memory: &mut PeerMemory, table: &[T], stream: &PrivateStream) -> Result<u64> {
    let address = allocate(peer_memory, size_of_val(table), stream)?;
    // SAFETY: the allocation is as long as the table, which outlives the copy.
    unsafe { cuda!(cuMemcpyHtoDAsync_v2(address, table.as_ptr().cast(), size_of_val(table), stream.raw())) }?;
    stream.synchronize().map(|()| address)
}

impl Loaded {
    pub fn fits(&self, call: &Call) -> bool {
        self.file.fits(call.collective, call.count, call.data_type.size())
    }

    /// `compare` has the ranks compare the call as a built-in algorithm does, since one that differs may run such.
    ///
    /// # Safety
    /// The call's buffers and stream must be valid on the communicator's GPU.
    pub unsafe fn run(
        &mut self,
        peer_memory: &PeerMemory,
        call: &Call,
        compare: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.has_run, true) {
            log::info(|| self.file.first_use(peer_memory.rank));
        }
        let plan = self.describe(peer_memory, call);
        let blocks = (plan.chunk.div_ceil(plan.slice.into()) as usize).min(most_blocks(peer_memory));
        let relayed = peer_memory.peers().filter(|(_, link)| link.is_relayed);
        let flags =
            relayed.flat_map(|(_, link)| (0..blocks).map(|lane| link.awaited(FlagKind::Free, FIRST_PLAN_LANE + lane)));
        // SAFETY: the caller vouches for the buffers, the proof for the plan, and all other addresses are the communicator's.
        unsafe {
            // The call begins before the comparison, which waits for the last rank.
            if let Some(marks) = self.marks {
                marks.mark.launch(
                    (1, 1),
                    &abi::Mark { trace: plan.control.trace, calls: 0, weight: 0 },
                    call.stream,
                )?;
            }
            compare()?;
            self.kernel.launch((blocks, 1), &plan, call.stream)?;
            await_delivery(flags, call.stream)
        }
    }

    fn describe(&self, peer_memory: &PeerMemory, call: &Call) -> abi::Plan {
        let file = &self.file;
        let size = call.data_type.size();
        let reduces = call.collective.reduces();
        let chunk = call.count / file.plan.cuts;
        let wide_size = if reduces { partial_size(call.data_type) } else { size };
        let even_share = chunk.div_ceil(most_blocks(peer_memory)).max(SHORTEST_SLICE).min(chunk);
        let longest = longest_slice(file) / wide_size;
        let longest = if longest > SLICE_ALIGNMENT { longest - longest % SLICE_ALIGNMENT } else { longest };
        let scales = reduces && call.reduction.factor.is_some();
        let is_staged = scales || call.collective == Collective::AllToAll && call.input == call.output;
        let channels = |direction| -> [abi::Channel; MAX_RANKS] {
            let mut channels = [abi::Channel::default(); MAX_RANKS];
            peer_memory
                .peers()
                .for_each(|(peer, _)| channels[peer] = peer_memory.channel(peer, direction, FIRST_PLAN_LANE));
            channels
        };
        abi::Plan {
            control: peer_memory.control_for(call),
            arithmetic: arithmetic(call),
            signature: signature(call),
            input: call.input as u64,
            output: call.output as u64,
            scratch: self.scratch,
            halves: self.tables[0],
            moves: self.tables[1],
            sources: self.tables[2],
            chunk: chunk as u64,
            slice: even_share.next_multiple_of(SLICE_ALIGNMENT).min(longest) as u32,
            size: size as u32,
            wide_size: wide_size as u32,
            half_count: self.half_count as u32,
            ranks: peer_memory.layout.ranks as u32,
            partial_chunks: file.partial_chunks as u32,
            staged_chunks: if is_staged { file.input_chunks as u32 } else { 0 },
            scales: scales.into(),
            from: channels(Direction::Receive),
            to: channels(Direction::Send),
        }
    }
}
