//! Short collectives of one kind as one call, where a call takes several kernels: between nodes, and where ranks wait
//! in the stream. One kernel copies their inputs into a buffer, and another copies their outputs from a second.

use rsrun_kernels::cuda::{self as abi, MAX_FUSED};

use super::driver::PrivateStream;
use super::node::NodeExecutor;
use super::parameters::kind;
use super::peer_memory::PeerMemory;
use crate::{Call, Result};

const BUFFER_BYTES: usize = 2 << 20;
/// Fewer calls do not make up for the two copies, and for comparing the group with the other nodes.
const FEWEST_CALLS: usize = 3;
/// What a thread loads at once.
const ALIGNMENT: usize = 16;
/// Less than this is not worth another block of threads.
const BYTES_PER_BLOCK: usize = 64 << 10;

pub struct Packer {
    rank: usize,
    ranks: usize,
    input: usize,
    output: usize,
}

impl Packer {
    /// `rank` and `ranks` are those of the whole communicator.
    pub fn new(peer_memory: &mut PeerMemory, (rank, ranks): (usize, usize), stream: &PrivateStream) -> Result<Packer> {
        let input = peer_memory.allocate(2 * BUFFER_BYTES, stream)? as usize;
        Ok(Packer { rank, ranks, input, output: input + BUFFER_BYTES })
    }

    pub fn takes(&self, call: &Call) -> bool {
        call.reduction.factor.is_none() && self.room_for(call) <= BUFFER_BYTES / FEWEST_CALLS
    }

    /// How many of the first calls should run as one. It must take each of them.
    pub fn count_packable(&self, calls: &[Call]) -> usize {
        let alike = calls.iter().take(MAX_FUSED).take_while(|call| kind(call) == kind(&calls[0]));
        let totals = alike.scan(0, |total, call| {
            *total += self.room_for(call);
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= BUFFER_BYTES).count();
        if count < FEWEST_CALLS { 1 } else { count }
    }

    /// In the longer buffer, on the rank that needs most.
    fn room_for(&self, call: &Call) -> usize {
        let [inputs, outputs] = call.collective.blocks(call.collective.root().unwrap_or(0), self.ranks);
        inputs.max(outputs) * call.bytes().next_multiple_of(ALIGNMENT)
    }

    /// Has `run` do the one call that stands for all, in the first one's stream.
    ///
    /// # Safety
    /// The calls' buffers and streams must be valid in the current context, and [`Packer::count_packable`] must count
    /// all of them.
    pub unsafe fn run(
        &self,
        node: &mut NodeExecutor,
        calls: &[Call],
        run: impl FnOnce(&mut NodeExecutor, &Call) -> Result<()>,
    ) -> Result<()> {
        let first = &calls[0];
        let state = node.peer_memory.untraced_control().state;
        let mut pack = abi::Pack {
            state,
            packed: 0,
            block_bytes: 0,
            blocks: 0,
            unpacks: 0,
            calls: [abi::FusedCall::default(); _],
        };
        for (entry, call) in pack.calls.iter_mut().zip(calls) {
            let (input, output) = (call.input as u64, call.output as u64);
            *entry = abi::FusedCall { input, output, bytes: call.bytes() as u32, first_word: pack.block_bytes / 8 };
            pack.block_bytes += call.bytes().next_multiple_of(ALIGNMENT) as u32;
        }
        let count = pack.block_bytes as usize / first.data_type.size();
        let longest = calls.iter().map(Call::bytes).max().unwrap_or(0);
        let kernel = node.kernels.pack;
        let mut copy = |packed: usize, blocks: usize, unpacks: bool| {
            (pack.packed, pack.blocks, pack.unpacks) = (packed as u64, blocks as u32, unpacks.into());
            let grid = ((blocks * longest).div_ceil(BYTES_PER_BLOCK), calls.len());
            // SAFETY: the caller vouches for the calls' buffers, and ours have room for them.
            if blocks == 0 { Ok(()) } else { unsafe { kernel.launch(grid, &pack, first.stream) } }
        };
        let [inputs, outputs] = first.collective.blocks(self.rank, self.ranks);
        copy(self.input, inputs, false)?;
        run(node, &Call { input: self.input, output: self.output, count, ..*first })?;
        copy(self.output, outputs, true)
    }
}
