//! Where a node's ranks are, and what follows from that. All of them work this out alike.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rsrun_kernels::cuda::{MAX_BLOCKS, MAX_RANKS, SMALL_THREADS};
use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use crate::{ErrorKind, Result, nccl_settings};

/// Each fills a multiprocessor, and moves about 60 GB/s on an H100.
const USUAL_BLOCKS: usize = 32;
/// Four such blocks fit on a multiprocessor.
pub const USUAL_SMALL_THREADS: usize = 256;
/// Of one process under MPS. Each takes under half of the process's share of the GPU.
const MOST_SPINNING_COMMUNICATORS: usize = 2;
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

/// Leave to wait in kernels on a GPU that is shared under MPS. The spinning blocks of more communicators could fill
/// the GPU, and keep their own peers off it.
pub struct SpinPermit(());

static SPIN_PERMITS: AtomicUsize = AtomicUsize::new(MOST_SPINNING_COMMUNICATORS);

impl SpinPermit {
    pub fn take() -> Option<SpinPermit> {
        SPIN_PERMITS
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1))
            .ok()
            .map(|_| SpinPermit(()))
    }
}

impl Drop for SpinPermit {
    fn drop(&mut self) {
        SPIN_PERMITS.fetch_add(1, Ordering::SeqCst);
    }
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
    may_spin: bool,
    /// How many of the job's ranks have the GPU, in this communicator or not.
    job_sharers: usize,
    has_few_queues: bool,
    uses_copy_engines: bool,
    /// How many threads it wants to carry collectives between nodes.
    pub threads: Option<usize>,
}

impl RankDevice {
    pub fn here(gpu: Gpu, blocks: Option<usize>, may_spin: bool) -> Result<RankDevice> {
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
            may_spin,
            job_sharers: std::env::var("RSRUN_SHARE_GPUS").ok().and_then(|count| count.parse().ok()).unwrap_or(1),
            uses_copy_engines: nccl_settings::asks_for_copy_engines(),
            threads: setting("NCCL_SOCKET_NTHREADS", "a number", |word| word.parse().ok())?,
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
    /// Those that it has mapped.
    Exported,
    /// Those that peer access opens.
    Allocations,
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuLayout {
    pub ranks: usize,
    /// Whether inboxes are in device memory. They are in the host's otherwise.
    pub peer_access: bool,
    pub waiting: Waiting,
    /// Processes share the GPU without MPS, or wait as if they did.
    pub takes_turns: bool,
    pub needs_spin_permit: bool,
    /// For the large calls that only move bytes.
    pub uses_copy_engines: bool,
    has_queues_to_spare: bool,
    pub reach: Reach,
    /// For a large call.
    pub blocks: usize,
    /// For a group of sends and receives, unless it has more channels.
    pub message_blocks: usize,
    /// For a small call, beside the one that checks the headers.
    pub small_blocks: usize,
    /// The most in each of those.
    pub small_threads: usize,
}

impl GpuLayout {
    /// `places` are those of one node. Ranks elsewhere count only if they have the same GPUs, as on pretended nodes.
    pub fn of(places: &[&RankDevice], everyone: &[RankDevice]) -> Result<GpuLayout> {
        if places.len() > MAX_RANKS {
            let complaint =
                format!("rsrun's GPU collectives serve at most {MAX_RANKS} ranks on a node, not {}", places.len());
            return Err(ErrorKind::InvalidUsage.because(complaint));
        }
        let first = places[0];
        let all = |fact: &dyn Fn(&RankDevice) -> bool| places.iter().all(|place| fact(place));
        let on_gpu_of = |one: &RankDevice| {
            let device = one.device;
            everyone.iter().filter(move |other| other.device == device)
        };
        let peer_access = all(&|place| place.peer_access);
        // Without MPS a GPU runs one context at a time, and a kernel that spins keeps its turn for milliseconds.
        let is_shared = !all(&|one| on_gpu_of(one).all(|other| one.shares_context_with(other)));
        let is_under_mps = all(&|place| place.is_under_mps);
        let asked = places.iter().find_map(|place| place.waiting);
        let needs_spin_permit =
            is_shared && is_under_mps && peer_access && asked.is_none() && all(&|place| place.may_spin);
        let waiting = match asked {
            _ if !peer_access => Waiting::InStream,
            Some(asked) => asked,
            None if is_shared && !needs_spin_permit => Waiting::InStream,
            None => Waiting::InKernel,
        };
        let reach = if waiting == Waiting::InStream || !all(&|place| place.direct) {
            Reach::None
        } else if !all(&|place| place.process == first.process) {
            Reach::Exported
        } else if all(&|place| place.shares_context_with(first)) {
            Reach::All
        } else {
            Reach::Allocations
        };
        let spins_under_mps = is_shared && is_under_mps && waiting == Waiting::InKernel;
        let sharers = |one: &RankDevice| match spins_under_mps {
            true => on_gpu_of(one).count().max(one.job_sharers),
            false => on_gpu_of(one).filter(|other| one.shares_context_with(other)).count(),
        };
        let least = |part: &dyn Fn(usize) -> usize| {
            places.iter().map(|one| part(one.multiprocessors) / sharers(one)).min().unwrap_or(1).clamp(1, MAX_BLOCKS)
        };
        // Most of the GPU is left to the computation that overlaps. Blocks that spin must all fit on it at once.
        let under_half = least(&|all| all.saturating_sub(1) / MOST_SPINNING_COMMUNICATORS);
        let most = if needs_spin_permit { under_half } else { least(&|all| all) };
        let takes_turns = is_shared && waiting == Waiting::InStream && peer_access;
        // A rank that has its turn copies alone, so no peer's blocks help to fill the memory system.
        let usual = under_half.min(if takes_turns { MAX_BLOCKS } else { USUAL_BLOCKS });
        let chosen = places.iter().filter_map(|place| place.blocks).min();
        let [blocks, message_blocks] = [usual, USUAL_BLOCKS].map(|usual| chosen.unwrap_or(usual).clamp(1, most));
        // Under MPS each small block may land on another multiprocessor, and leave none empty for a large block of
        // another process. So there are fewer, and they may fill it.
        let (small_blocks, small_threads) = match spins_under_mps {
            true => ((blocks - 1).max(1), SMALL_THREADS),
            false => (USUAL_BLOCKS.min(2 * least(&|all| all)), USUAL_SMALL_THREADS),
        };
        Ok(GpuLayout {
            ranks: places.len(),
            peer_access,
            waiting,
            takes_turns,
            needs_spin_permit,
            uses_copy_engines: all(&|place| place.uses_copy_engines),
            has_queues_to_spare: all(&|place| !place.has_few_queues),
            reach,
            blocks,
            message_blocks: if spins_under_mps { blocks } else { message_blocks },
            small_blocks,
            small_threads,
        })
    }

    /// Whether any collective does.
    pub fn waits_in_streams(&self) -> bool {
        self.waiting == Waiting::InStream || self.uses_copy_engines
    }

    /// Whether those pass data on through other ranks. Ranks that take turns on a GPU have no link to spare.
    pub fn relays_in_streams(&self) -> bool {
        self.waits_in_streams() && !self.takes_turns && self.ranks > 2
    }

    /// A stream's wait holds up its hardware queue. Where streams share one, an early receive could so keep back the
    /// send that it depends on.
    pub fn messages_wait_in_stream(&self) -> bool {
        self.waiting == Waiting::InStream && self.has_queues_to_spare
    }

    pub fn without_peer_access(self) -> GpuLayout {
        GpuLayout { peer_access: false, takes_turns: false, waiting: Waiting::InStream, reach: Reach::None, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is a node, a process and a device.
    fn layout(ranks: &[(&str, u32, u8)], change: impl Fn(&mut RankDevice)) -> (Waiting, Reach, usize) {
        let place = |&(node, process, device): &(&str, u32, u8)| RankDevice {
            node: node.into(),
            process,
            context: device.into(),
            device: [device; 16],
            multiprocessors: 132,
            blocks: None,
            waiting: None,
            peer_access: true,
            direct: true,
            is_under_mps: false,
            may_spin: true,
            job_sharers: 1,
            has_few_queues: false,
            uses_copy_engines: false,
            threads: None,
        };
        let mut everyone: Vec<_> = ranks.iter().map(place).collect();
        everyone.iter_mut().for_each(change);
        let on_node: Vec<_> = everyone.iter().filter(|place| place.node == "a").collect();
        let layout = GpuLayout::of(&on_node, &everyone).unwrap();
        (layout.waiting, layout.reach, layout.blocks)
    }

    #[test]
    fn ranks_spin_only_where_they_run_at_once_and_reach_each_other() {
        let layout = |ranks| layout(ranks, |_| {});
        assert_eq!(layout(&[("a", 1, 0), ("a", 2, 1)]), (Waiting::InKernel, Reach::Exported, 32));
        assert_eq!(layout(&[("a", 1, 0), ("a", 1, 1)]), (Waiting::InKernel, Reach::Allocations, 32));
        assert_eq!(layout(&[("a", 1, 0); 4]), (Waiting::InKernel, Reach::All, 16));
        assert_eq!(layout(&[("a", 1, 0); 8]), (Waiting::InKernel, Reach::All, 8));
        assert_eq!(layout(&[("a", 1, 0), ("a", 2, 1), ("a", 3, 1)]), (Waiting::InStream, Reach::None, 64));
    }

    #[test]
    fn a_distant_rank_changes_nothing_within_a_node() {
        let node = [("a", 1, 0), ("a", 2, 1)];
        assert_eq!(layout(&[node[0], node[1], ("b", 1, 2)], |_| {}), layout(&node, |_| {}));
    }

    #[test]
    fn under_mps_the_spinning_blocks_of_the_whole_job_fit_on_the_gpu() {
        let under_mps = |change: fn(&mut RankDevice)| {
            layout(&[("a", 1, 0), ("a", 2, 0), ("b", 3, 0), ("b", 4, 0)], |place| {
                place.is_under_mps = true;
                change(place);
            })
        };
        assert_eq!(under_mps(|_| {}), (Waiting::InKernel, Reach::Exported, 16));
        assert_eq!(under_mps(|place| place.job_sharers = 8), (Waiting::InKernel, Reach::Exported, 8));
        assert_eq!(under_mps(|place| place.blocks = Some(32)), (Waiting::InKernel, Reach::Exported, 16));
        assert_eq!(under_mps(|place| place.may_spin = place.process != 2), (Waiting::InStream, Reach::None, 64));
    }
}
