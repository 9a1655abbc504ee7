//! Runs an algorithm file on a small call, in one kernel whose messages are packets.

use rsrun_kernels::cuda::{self as abi, SCRATCH_BYTES, TABLE_BYTES};
use rsrun_kernels::host::partial_size;

use super::driver::PrivateStream;
use super::in_kernel;
use super::inbox::small_limit;
use super::layout::USUAL_SMALL_THREADS;
use super::node::NodeExecutor;
use super::parameters::CallContext;
use super::peer_memory::PeerMemory;
use super::plan_tables::PlanTables;
use crate::algorithm_files::Imported;
use crate::host::HostExecutor;
use crate::{Call, Collective, Result};

/// Fewer words of each chunk than this are not worth another block.
const WORDS_PER_BLOCK: usize = 32;

/// One rank's tables, and what all ranks know of each other's.
pub struct PacketPlan {
    tables: PlanTables,
    bytes: Vec<u8>,
    /// Of the tables, and of the scratch memory.
    addresses: [u64; 2],
    cuts: usize,
    partial_chunks: usize,
    /// Between any two ranks, in one direction.
    most_messages: usize,
    has_wide_messages: bool,
}

impl PacketPlan {
    /// All ranks call this together.
    pub fn of(file: &Imported, host: &mut HostExecutor) -> Result<Option<PacketPlan>> {
        let mut tables = PlanTables::of(file);
        let most_messages = tables.number_through();
        let bytes = tables.to_bytes();
        let all = host.share(&(most_messages, tables.has_wide_messages(), bytes.len()))?;
        // An all-to-all in place needs a copy of its input, and only some ranks may call in place.
        let suits = file.collective != Collective::AllToAll && all.iter().all(|(.., bytes)| *bytes <= TABLE_BYTES);
        Ok(suits.then(|| PacketPlan {
            tables,
            bytes,
            addresses: [0; 2],
            cuts: file.plan.cuts,
            partial_chunks: file.partial_chunks,
            most_messages: all.iter().map(|(messages, ..)| *messages).max().unwrap_or(0),
            has_wide_messages: all.iter().any(|(_, has_wide, _)| *has_wide),
        }))
    }

    pub fn upload(self, peer_memory: &mut PeerMemory, scratch: u64, stream: &PrivateStream) -> Result<PacketPlan> {
        Ok(PacketPlan { addresses: [peer_memory.upload(&self.bytes, stream)?, scratch], ..self })
    }

    /// The same on all ranks.
    pub fn fits(&self, call: &Call, ranks: usize) -> bool {
        let (chunk_bytes, [partial, message]) = ((call.bytes() / self.cuts).next_multiple_of(8), self.widenings(call));
        chunk_bytes.saturating_mul(self.most_messages.max(1) * message) <= small_limit(ranks)
            && self.partial_chunks * partial * chunk_bytes <= SCRATCH_BYTES
    }

    /// # Safety
    /// The call must fit, and its buffers and stream be valid on the communicator's GPU.
    pub unsafe fn run(&self, node: &NodeExecutor, call: &Call, origin: CallContext) -> Result<()> {
        let layout = &node.peer_memory.layout;
        let (chunk_bytes, [widening, message_widening]) = (call.bytes() / self.cuts, self.widenings(call));
        let words = chunk_bytes.div_ceil(8);
        let words_per_block = words.div_ceil(layout.small_blocks).next_multiple_of(WORDS_PER_BLOCK);
        let widest = self.tables.halves.iter().map(|half| half.move_count as usize).max().unwrap_or(1);
        let threads = (widest * words_per_block).clamp(USUAL_SMALL_THREADS, layout.small_threads);
        let plan = abi::PacketPlan {
            collective: abi::Collective {
                bytes: chunk_bytes as u64,
                ..in_kernel::describe(&node.peer_memory, call, origin)
            },
            tables: self.addresses[0],
            scratch: self.addresses[1],
            half_count: self.tables.halves.len() as u32,
            move_count: self.tables.moves.len() as u32,
            table_words: (self.bytes.len() / 8) as u32,
            widening: widening as u32,
            message_widening: message_widening as u32,
            words_per_block: words_per_block as u32,
        };
        // SAFETY: the caller vouches for the buffers, the proof for the plan, and all other addresses are the communicator's.
        unsafe {
            node.kernels.packet_plan.with_threads(threads).launch(
                (1 + words.div_ceil(words_per_block), 1),
                &plan,
                call.stream,
            )
        }
    }

    /// Of partial results, and of messages.
    fn widenings(&self, call: &Call) -> [usize; 2] {
        let partial = if call.collective.reduces() { partial_size(call.data_type) / call.data_type.size() } else { 1 };
        [partial, if self.has_wide_messages { partial } else { 1 }]
    }
}
