//! Where a communicator's ranks are, and what follows from that. Every rank works this out alike.

use std::os::unix::fs::MetadataExt;

use rsrun_kernels::cuda::{MAX_BLOCKS, MAX_RANKS};
use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use crate::{ErrorKind, Result, nccl_settings};

/// Each fills a multiprocessor, and moves about 60 GB/s on an H100.
const USUAL_BLOCKS: usize = 32;
/// CUDA's default.
const USUAL_HARDWARE_QUEUES: usize = 8;

/// `NCCL_HOSTID` splits a machine into several.
pub fn machine_identity() -> Result<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let claimed: String = nccl_settings::get("NCCL_HOSTID").unwrap_or_default().chars().take(64).collect();
    Ok(format!("{} {claimed}", boot.trim()))
}

/// The ranks of one node see each other in `/proc`, and so can open each other's memory.
pub fn node_identity() -> Result<String> {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino());
    Ok(format!("{} {namespace}", machine_identity()?))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Waiting {
    /// Kernels spin, which is the quickest while all ranks run at once.
    InKernel,
    /// Streams wait for flags in host memory, and kernels start when they can finish.
    InStream,
}

/// What the maker of a communicator asks for.
#[derive(Debug, Clone, Copy, Default)]
pub struct GpuOptions {
    /// How many thread blocks a call may use.
    pub blocks: Option<usize>,
    /// It would rather fail than send through host memory within a node.
    pub needs_peer_access: bool,
}

/// What a rank tells the others about itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankDevice {
    pub node: String,
    pub process: u32,
    context: usize,
    device: [u8; 16],
    multiprocessors: usize,
    blocks: Option<usize>,
    waiting: Option<Waiting>,
    peer_access: bool,
    direct: bool,
    is_under_mps: bool,
    has_few_queues: bool,
}

impl RankDevice {
    pub fn here(gpu: Gpu, blocks: Option<usize>) -> Result<RankDevice> {
        let waiting = |word: &str| match word {
            "kernel" => Some(Waiting::InKernel),
            "stream" => Some(Waiting::InStream),
            _ => None,
        };
        let switch = |word: &str| word.parse::<u8>().ok().map(|number| number != 0);
        let is_local_only = nccl_settings::get("NCCL_P2P_LEVEL").is_some_and(|level| ["LOC", "0"].contains(&&*level));
        let queues = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|count| count.parse::<usize>().ok());
        Ok(RankDevice {
            node: node_identity()?,
            process: std::process::id(),
            context: gpu.context,
            device: gpu.uuid()?,
            multiprocessors: gpu.multiprocessors()?,
            blocks: setting("NCCL_MAX_CTAS", "a number", |word| word.parse().ok())?.or(blocks),
            waiting: setting("RSRUN_GPU_WAIT", "kernel or stream", waiting)?,
            peer_access: !setting("NCCL_P2P_DISABLE", "0 or 1", switch)?.unwrap_or(false) && !is_local_only,
            direct: setting("RSRUN_GPU_DIRECT", "0 or 1", switch)?.unwrap_or(true),
            is_under_mps: gpu.is_under_mps(),
            has_few_queues: queues.is_some_and(|count| count < USUAL_HARDWARE_QUEUES),
        })
    }

    fn shares_context_with(&self, other: &RankDevice) -> bool {
        (&self.node, self.process, self.context) == (&other.node, other.process, other.context)
    }
}

fn setting<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let value = nccl_settings::get(name);
    let complaint = |value| ErrorKind::InvalidArgument.because(format!("{name} is {value:?}, not {expected}"));
    value.map(|value| parse(&value).ok_or_else(|| complaint(value))).transpose()
}

/// Which of its peers' buffers a rank may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    None,
    Registered,
    /// Those that peer access opens.
    Allocations,
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuLayout {
    pub ranks: usize,
    pub spans_nodes: bool,
    /// Whether inboxes are in device memory. They are in the host's otherwise.
    pub peer_access: bool,
    pub waiting: Waiting,
    has_queues_to_spare: bool,
    pub reach: Reach,
    /// For a large call.
    pub blocks: usize,
    /// For a group of sends and receives, unless it has more channels.
    pub message_blocks: usize,
    /// For a small call, beside the one that checks the headers.
    pub small_blocks: usize,
}

impl GpuLayout {
    pub fn of(places: &[RankDevice]) -> Result<GpuLayout> {
        if places.len() > MAX_RANKS {
            let complaint = format!("rsrun's GPU collectives serve at most {MAX_RANKS} ranks, not {}", places.len());
            return Err(ErrorKind::InvalidUsage.because(complaint));
        }
        let first = &places[0];
        let all = |fact: &dyn Fn(&RankDevice) -> bool| places.iter().all(fact);
        let spans_nodes = !all(&|place| place.node == first.node);
        let peer_access = all(&|place| place.peer_access);
        // A GPU runs one context at a time, and a kernel that spins keeps its turn for milliseconds. Under MPS they run
        // together, but the spinning kernels of a few communicators could fill the GPU and keep their own peers off it.
        let take_turns = !all(&|one| all(&|other| one.device != other.device || one.shares_context_with(other)));
        let waiting = match places.iter().find_map(|place| place.waiting) {
            _ if spans_nodes || !peer_access => Waiting::InStream,
            Some(chosen) => chosen,
            None if take_turns => Waiting::InStream,
            None => Waiting::InKernel,
        };
        let reach = if waiting == Waiting::InStream || !all(&|place| place.direct) {
            Reach::None
        } else if !all(&|place| place.process == first.process) {
            Reach::Registered
        } else if all(&|place| place.shares_context_with(first)) {
            Reach::All
        } else {
            Reach::Allocations
        };
        let spins_under_mps = take_turns && waiting == Waiting::InKernel && all(&|place| place.is_under_mps);
        let runs_beside = |one: &RankDevice, other: &RankDevice| {
            one.shares_context_with(other) || spins_under_mps && one.device == other.device
        };
        let sharers = |one: &RankDevice| places.iter().filter(|other| runs_beside(one, other)).count();
        let share = |one: &RankDevice| one.multiprocessors / sharers(one);
        let multiprocessors = places.iter().map(share).min().unwrap_or(1).max(1);
        // Most of the GPU is left to the computation that overlaps. Blocks that spin must all fit on it at once.
        let under_half = places.iter().map(|one| one.multiprocessors.saturating_sub(1) / 2 / sharers(one));
        // A rank that has its turn copies alone, so no peer's blocks help to fill the memory system.
        let copies_alone = take_turns && waiting == Waiting::InStream && peer_access && !spans_nodes;
        let usual = under_half.fold(if copies_alone { MAX_BLOCKS } else { USUAL_BLOCKS }, usize::min);
        let chosen = places.iter().filter_map(|place| place.blocks).min();
        let [blocks, message_blocks] =
            [usual, USUAL_BLOCKS].map(|usual| chosen.unwrap_or(usual).clamp(1, multiprocessors.min(MAX_BLOCKS)));
        // Four small blocks fit on a multiprocessor. But each may land on another, and leave none empty for a large
        // block of another process.
        let small_blocks = if spins_under_mps { (blocks - 1).max(1) } else { USUAL_BLOCKS.min(2 * multiprocessors) };
        let message_blocks = if spins_under_mps { blocks } else { message_blocks };
        Ok(GpuLayout {
            ranks: places.len(),
            spans_nodes,
            peer_access,
            waiting,
            has_queues_to_spare: all(&|place| !place.has_few_queues),
            reach,
            blocks,
            message_blocks,
            small_blocks,
        })
    }

    /// A stream's wait holds up its hardware queue. Where streams share one, an early receive could so keep back the
    /// send that it depends on.
    pub fn messages_wait_in_stream(&self) -> bool {
        self.waiting == Waiting::InStream && self.has_queues_to_spare
    }

    pub fn without_peer_access(self) -> GpuLayout {
        GpuLayout { peer_access: false, waiting: Waiting::InStream, reach: Reach::None, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is a node, a process and a device.
    fn layout(ranks: &[(&str, u32, u8)]) -> (Waiting, Reach, usize) {
        layout_with(ranks, false)
    }

    fn layout_with(ranks: &[(&str, u32, u8)], spins_under_mps: bool) -> (Waiting, Reach, usize) {
        let place = |&(node, process, device): &(&str, u32, u8)| RankDevice {
            node: node.into(),
            process,
            context: device.into(),
            device: [device; 16],
            multiprocessors: 132,
            blocks: None,
            waiting: spins_under_mps.then_some(Waiting::InKernel),
            peer_access: true,
            direct: true,
            is_under_mps: spins_under_mps,
            has_few_queues: false,
        };
        let layout = GpuLayout::of(&ranks.iter().map(place).collect::<Vec<_>>()).unwrap();
        (layout.waiting, layout.reach, layout.blocks)
    }

    #[test]
    fn ranks_spin_only_where_they_run_at_once_and_reach_each_other() {
        assert_eq!(layout(&[("a", 1, 0), ("a", 2, 1)]), (Waiting::InKernel, Reach::Registered, 32));
        assert_eq!(layout(&[("a", 1, 0), ("a", 1, 1)]), (Waiting::InKernel, Reach::Allocations, 32));
        assert_eq!(layout(&[("a", 1, 0); 4]), (Waiting::InKernel, Reach::All, 16));
        assert_eq!(layout(&[("a", 1, 0); 8]), (Waiting::InKernel, Reach::All, 8));
        assert_eq!(layout(&[("a", 1, 0), ("a", 2, 1), ("a", 3, 1)]), (Waiting::InStream, Reach::None, 64));
        assert_eq!(layout(&[("a", 1, 0), ("b", 1, 1)]), (Waiting::InStream, Reach::None, 32));
        let sharing = [("a", 1, 0), ("a", 2, 0), ("a", 3, 0), ("a", 4, 0)];
        assert_eq!(layout_with(&sharing, true), (Waiting::InKernel, Reach::Registered, 16));
        assert_eq!(layout_with(&sharing, false), (Waiting::InStream, Reach::None, 64));
    }
}
