//! The JSON, key for key. Other keys are skipped.

use serde::{Deserialize, Serialize};
use serde_json::Number;

use crate::Collective;

pub const COLLECTIVES: [(&str, Collective); 4] = [
    ("allreduce", Collective::AllReduce),
    ("allgather", Collective::AllGather),
    ("reducescatter", Collective::ReduceScatter),
    ("alltoall", Collective::AllToAll),
];
pub const DEFAULT_ALIGNMENT: u32 = 16;

// What MSCCL++'s executor has room for. rsrun's has no such limits.
const MAX_OPERATIONS_IN_BLOCK: usize = 64;
const MAX_IDS_IN_BLOCK: usize = 16;
pub const MAX_CHANNELS_IN_OPERATION: usize = 8;
pub const MAX_OPERANDS: usize = 10;
const MAX_BARRIERS: usize = 16;

#[derive(Deserialize, Serialize)]
#[serde(expecting = "an MSCCL++ plan, which is an object")]
pub struct JsonPlan<Name> {
    pub name: Name,
    pub collective: String,
    pub protocol: String,
    pub inplace: bool,
    #[serde(default)]
    pub reuse_resources: bool,
    #[serde(default)]
    pub use_double_scratch_buffer: bool,
    pub buffer_alignment: Option<u32>,
    pub min_message_size: Option<Number>,
    pub max_message_size: Option<Number>,
    pub gpus: Vec<JsonGpu>,
}

#[derive(Deserialize, Serialize)]
pub struct JsonGpu {
    pub id: u32,
    pub input_chunks: u32,
    pub output_chunks: u32,
    pub scratch_chunks: u32,
    #[serde(default)]
    pub channels: Vec<JsonChannels>,
    #[serde(default)]
    pub remote_buffers: Vec<RemoteBuffer>,
    #[serde(default)]
    pub semaphores: Vec<Semaphore>,
    pub threadblocks: Vec<ThreadBlock>,
}

#[derive(Deserialize, Serialize)]
pub struct JsonChannels {
    pub channel_type: String,
    #[serde(default)]
    pub connected_to: Vec<u32>,
    #[serde(skip_serializing)]
    pub buffer_type: Option<String>,
    #[serde(default, skip_serializing)]
    pub rank_groups: Vec<RankGroup>,
}

#[derive(Deserialize)]
pub struct RankGroup {
    pub size: u32,
    pub ranks: Vec<u32>,
}

#[derive(Deserialize, Serialize)]
pub struct RemoteBuffer {
    pub rank: u32,
    pub r#type: String,
    pub access_channel_types: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Semaphore {
    pub init_value: u32,
}

#[derive(Deserialize, Serialize)]
pub struct ThreadBlock {
    pub id: u32,
    #[serde(default)]
    pub channels: Vec<ChannelIds>,
    #[serde(default)]
    pub remote_buffer_refs: Vec<RemoteBufferIds>,
    pub ops: Vec<JsonOperation>,
}

#[derive(Deserialize, Serialize)]
pub struct ChannelIds {
    pub channel_type: String,
    pub channel_ids: Vec<u32>,
}

#[derive(Deserialize, Serialize)]
pub struct RemoteBufferIds {
    pub access_channel_type: String,
    pub remote_buffer_ids: Vec<u32>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct JsonOperation {
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub src_buff: Vec<JsonBuffer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dst_buff: Vec<JsonBuffer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub channel_type: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub channel_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reduce_op: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub barrier_id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_threadblocks: Option<u32>,
    #[serde(default, skip_serializing)]
    pub semaphore_ids: Vec<u32>,
    #[serde(skip_serializing)]
    pub tbg_info: Option<BlockGroup>,
    #[serde(skip_serializing)]
    pub iter_context: Option<Iterations>,
    #[serde(default, skip_serializing)]
    pub ops: Vec<JsonOperation>,
    // Only `glre` has these two.
    #[serde(skip_serializing)]
    pub buffer_offset: Option<u32>,
    #[serde(skip_serializing)]
    pub dst_chunk: Option<Box<JsonBuffer>>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct JsonBuffer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub buffer_id: Option<u32>,
    #[serde(skip_serializing)]
    pub switch_channel_id: Option<u32>,
    pub index: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Deserialize)]
pub struct BlockGroup {
    pub tb_id: u32,
    pub tbg_size: u32,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Iterations {
    pub unit_size: u32,
    pub num_chunks: u32,
}

impl ThreadBlock {
    /// With those in its pipelines.
    pub fn operations(&self) -> impl Iterator<Item = &JsonOperation> {
        self.ops.iter().flat_map(|outer| std::iter::once(outer).chain(&outer.ops))
    }

    fn exceeded_limit(&self) -> Option<String> {
        let most = |count: fn(&JsonOperation) -> usize| self.operations().map(count).max().unwrap_or(0);
        let channels = self.channels.iter().map(|list| list.channel_ids.len()).max();
        let buffers = self.remote_buffer_refs.iter().map(|list| list.remote_buffer_ids.len()).max();
        let counts = [
            ("operations", self.operations().count(), MAX_OPERATIONS_IN_BLOCK),
            ("channels of one type", channels.unwrap_or(0), MAX_IDS_IN_BLOCK),
            ("remote buffers of one type", buffers.unwrap_or(0), MAX_IDS_IN_BLOCK),
            ("channels in one operation", most(|its| its.channel_ids.len()), MAX_CHANNELS_IN_OPERATION),
            ("operands on one side", most(|its| its.src_buff.len().max(its.dst_buff.len())), MAX_OPERANDS),
            ("barrier ids", most(|its| its.barrier_id.map_or(0, |id| id as usize + 1)), MAX_BARRIERS),
        ];
        let (what, count, limit) = counts.into_iter().find(|(_, count, limit)| count > limit)?;
        Some(format!("it needs {count} {what}, and MSCCL++ has room for {limit}"))
    }
}

impl<Name> JsonPlan<Name> {
    /// The first reason why MSCCL++ could not hold it.
    pub fn exceeded_limit(&self) -> Option<String> {
        let mut blocks = self.gpus.iter().flat_map(|gpu| gpu.threadblocks.iter().map(|block| (gpu.id, block)));
        blocks.find_map(|(rank, block)| Some(format!("rank {rank}, block {}: {}", block.id, block.exceeded_limit()?)))
    }
}
