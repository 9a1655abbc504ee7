//! Runs algorithm files on the GPU.

use rsrun_kernels::cuda::{self as abi, LANE_BYTES, LANES, MAX_RANKS, SCRATCH_BYTES};
use rsrun_kernels::host::partial_size;

use rsrun_plan::Round;

use super::driver::PrivateStream;
use super::flags::{FIRST_PLAN_LANE, FlagKind};
use super::in_kernel::Shots;
use super::in_stream::await_delivery;
use super::module::{self, Kernel};
use super::packet_plan::PacketPlan;
use super::parameters::{CallContext, arithmetic};
use super::peer_addresses::PeerAddresses;
use super::peer_memory::PeerMemory;
use super::plan_tables::PlanTables;
use crate::algorithm_files::Imported;
use crate::host::HostExecutor;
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
    /// To each rank, and this rank's place among them.
    links: Vec<PeerAddresses>,
    rank: usize,
    /// The same on all ranks.
    most_blocks: usize,
    /// Present if a built-in kernel moves the data just as the file does.
    pub as_built_in: Option<Shots>,
    /// For its small calls.
    pub in_packets: Option<PacketPlan>,
    has_run: bool,
}

/// How many bytes of each chunk a block can have under way. It is the same on all ranks.
fn longest_slice(file: &Imported) -> usize {
    (LANE_BYTES / file.most_messages.max(1)).min(SCRATCH_BYTES / (file.partial_chunks + file.input_chunks))
}

pub fn fits_a_gpu(file: &Imported) -> bool {
    file.arrivals.len() <= MAX_RANKS && longest_slice(file) >= WIDEST_ELEMENT
}

/// Whether this rank exchanges data straight with the ranks that need it, and how many chunks it reduces.
fn all_pairs_form(file: &Imported) -> Option<(Shots, usize)> {
    let rounds: Vec<&Round> =
        file.plan.rounds.iter().filter(|round| !round.sends.is_empty() || round.receives().next().is_some()).collect();
    match (file.collective, &rounds[..]) {
        (Collective::Reduce { .. } | Collective::Broadcast { .. }, _) => None,
        (Collective::AllReduce, [first, second]) if first.reduces && !second.reduces => {
            Some((Shots::Two, first.folds.iter().filter(|fold| fold.sources.len() > 1).count()))
        }
        (_, [_]) => Some((Shots::One, 0)),
        _ => None,
    }
}

/// All ranks call this together, with the GPU's context current.
pub fn load(
    files: Vec<Imported>,
    (peer_memory, links): (&mut PeerMemory, Vec<PeerAddresses>),
    stream: &PrivateStream,
    host: &mut HostExecutor,
) -> Result<Vec<Loaded>> {
    let facts = host.share(&(peer_memory.layout.blocks, peer_memory.layout.waits_in_streams()))?;
    let most_blocks = facts.iter().map(|(blocks, _)| *blocks).fold(LANES, usize::min);
    let waits_in_kernels = links.len() == peer_memory.layout.ranks && facts.iter().all(|(_, in_streams)| !in_streams);
    let mut quicker_ways = Vec::new();
    for file in &files {
        if !waits_in_kernels {
            quicker_ways.push((None, None));
            continue;
        }
        let forms = host.share(&all_pairs_form(file))?;
        let shots = forms[0].filter(|_| forms.iter().all(|form| *form == forms[0])).map(|(shots, _)| shots);
        quicker_ways.push((shots, PacketPlan::of(file, host)?));
    }
    let kernel = module::plan_kernel(peer_memory.gpu)?;
    let scratch = peer_memory.allocate(most_blocks * SCRATCH_BYTES, stream)?;
    let rank = host.rank();
    let load = |(file, (as_built_in, in_packets)): (_, (_, Option<PacketPlan>))| {
        let in_packets = in_packets.map(|plan| plan.upload(peer_memory, scratch, stream)).transpose()?;
        let PlanTables { halves, moves, sources } = PlanTables::of(&file);
        let tables = [
            peer_memory.upload(&halves, stream)?,
            peer_memory.upload(&moves, stream)?,
            peer_memory.upload(&sources, stream)?,
        ];
        let half_count = halves.len();
        let links = links.clone();
        Ok(Loaded {
            file,
            half_count,
            tables,
            scratch,
            kernel,
            links,
            rank,
            most_blocks,
            as_built_in,
            in_packets,
            has_run: false,
        })
    };
    files.into_iter().zip(quicker_ways).map(load).collect()
}

impl Loaded {
    pub fn fits(&self, call: &Call) -> bool {
        self.file.fits(call.collective, call.count, call.data_type.size())
    }

    pub fn note_use(&mut self) {
        if !std::mem::replace(&mut self.has_run, true) {
            let kernel = if self.as_built_in.is_some() { " in a built-in kernel" } else { "" };
            log::info(|| self.file.first_use(self.rank) + kernel);
        }
    }

    /// The call must have been opened and compared.
    ///
    /// # Safety
    /// The call's buffers and stream must be valid on the communicator's GPU.
    pub unsafe fn run(&self, call: &Call, origin: CallContext) -> Result<()> {
        let plan = self.describe(call, origin);
        let blocks = (plan.chunk.div_ceil(plan.slice.into()) as usize).min(self.most_blocks);
        let distant = self.links.iter().filter(|link| link.place.is_none());
        let flags =
            distant.flat_map(|link| (0..blocks).map(|lane| link.awaited(FlagKind::Free, FIRST_PLAN_LANE + lane)));
        // SAFETY: the caller vouches for the buffers, the proof for the plan, and all other addresses are the communicator's.
        unsafe {
            self.kernel.launch((blocks, 1), &plan, call.stream)?;
            await_delivery(flags, call.stream)
        }
    }

    fn describe(&self, call: &Call, origin: CallContext) -> abi::Plan {
        let file = &self.file;
        let size = call.data_type.size();
        let reduces = call.collective.reduces();
        let chunk = call.count / file.plan.cuts;
        let wide_size = if reduces { partial_size(call.data_type) } else { size };
        let even_share = chunk.div_ceil(self.most_blocks).max(SHORTEST_SLICE).min(chunk);
        let longest = longest_slice(file) / wide_size;
        let longest = if longest > SLICE_ALIGNMENT { longest - longest % SLICE_ALIGNMENT } else { longest };
        let scales = reduces && call.reduction.factor.is_some();
        let is_staged = scales || call.collective == Collective::AllToAll && call.input == call.output;
        let channels = |direction| {
            std::array::from_fn(|peer| {
                self.links.get(peer).map(|link| link.channel(direction, FIRST_PLAN_LANE)).unwrap_or_default()
            })
        };
        abi::Plan {
            control: origin.control,
            arithmetic: arithmetic(call),
            signature: origin.signature,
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
            ranks: self.links.len() as u32,
            partial_chunks: file.partial_chunks as u32,
            staged_chunks: if is_staged { file.input_chunks as u32 } else { 0 },
            scales: scales.into(),
            from: channels(Direction::Receive),
            to: channels(Direction::Send),
        }
    }
}
