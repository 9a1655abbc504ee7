//! Keeps an eye on one attempt's ranks. It only observes: what a wait means is for the coordinator to say.

mod activity;
pub mod errors;
pub mod hardware;
pub mod hooks;
mod kernel_waits;
mod look;
mod native;
mod out_of_memory;
mod pace;
pub mod recorder;
mod shim;
pub mod site_command;
mod sockets;
mod stack_dump;
mod stall;
mod trends;
mod workers;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::Pid;
use rsrun_proto::job::calls::CallBatch;
use rsrun_proto::job::{Exit, Frame, HardwareFault, NumericsReading, SeenCall, Stage};
use rsrun_server::SharedStore;
use rsrun_server::running_time::{now, since};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use crate::mpi::MpiState;
use crate::os::memory::MemoryCgroups;
use crate::os::tree;
use crate::os::usage::Usage;
use activity::Families;
use errors::{Exception, LibraryFailure};
use hardware::Hardware;
use hooks::{Framework, Hook, Hooks, Leaving};
use out_of_memory::KillCounter;
use recorder::Inbox;
use shim::ShimWatch;
use stall::{Running, StallWatch};
use trends::{MemoryTrend, RankTrend};

/// Waits that seem to have begun this close together are the same one.
const SAME_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Solitude {
    /// Each has started processes that form a group.
    OwnWorkers,
    NoGroup,
}

#[derive(Clone)]
pub struct Monitor {
    shared: Arc<Mutex<MonitorState>>,
    news: Arc<UnixDatagram>,
    store: SharedStore,
    store_port: u16,
}

struct MonitorState {
    hooks: Hooks,
    ranks: Vec<WatchedRank>,
    kills: KillCounter,
    shim: ShimWatch,
    stall: StallWatch,
    cgroups: MemoryCgroups,
    memory: MemoryTrend,
    /// From the first sample until the ranks have ended.
    hardware: Option<Hardware>,
    mpi: Arc<Mutex<MpiState>>,
    reported_wait: Option<Instant>,
    reported_stall: Option<Instant>,
}

#[derive(Clone, Default)]
struct WatchedRank {
    pid: Option<Pid>,
    exit: Option<Exit>,
    out_of_memory: bool,
    /// The process that runs the program, by its own id and by ours.
    main: Option<(i32, Pid)>,
    resident_bytes: Option<u64>,
    trend: RankTrend,
}

impl Monitor {
    pub fn new(ranks: usize, store: SharedStore, store_port: u16, recorder: Option<Inbox>) -> Result<Monitor> {
        let hooks = Hooks::open(ranks, recorder)?;
        let news = Arc::new(UnixDatagram::from_std(hooks.socket().try_clone()?)?);
        let ranks = vec![WatchedRank::default(); ranks];
        let kills = KillCounter::open();
        let shared = MonitorState {
            hooks,
            ranks,
            kills,
            shim: ShimWatch::default(),
            stall: StallWatch::default(),
            cgroups: MemoryCgroups::find(),
            memory: MemoryTrend::default(),
            hardware: None,
            mpi: Arc::default(),
            reported_wait: None,
            reported_stall: None,
        };
        Ok(Monitor { shared: Arc::new(Mutex::new(shared)), news, store, store_port })
    }

    pub fn instructions(&self, index: u32, stderr: &File) -> String {
        self.lock().hooks.instructions(index, stderr)
    }

    pub fn mpi_state(&self) -> Arc<Mutex<MpiState>> {
        self.lock().mpi.clone()
    }

    pub fn started(&self, index: usize, pid: Option<Pid>) {
        self.lock().ranks[index].pid = pid;
    }

    pub fn ended(&self, index: usize, exit: Exit) {
        let mut shared = self.lock();
        // A shell gives 128 + the signal for a child that was killed.
        let was_killed = [Exit::Signal(libc::SIGKILL), Exit::Code(128 + libc::SIGKILL)].contains(&exit);
        shared.ranks[index].out_of_memory = was_killed && shared.kills.has_just_risen();
        shared.ranks[index].exit = Some(exit);
    }

    /// Returns when a hook has said something.
    pub async fn listen(&self) {
        let _ = self.news.readable().await;
        // The next lock reads all that there is.
        let _ = self.news.try_io(Interest::READABLE, || Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
    }

    /// Reads what the hooks have said.
    pub fn catch_up(&self) {
        drop(self.lock());
    }

    /// Asks the hooks out of turn.
    pub fn poll(&self) {
        self.lock().hooks.ask_all();
    }

    pub fn awaits_answers(&self) -> bool {
        let shared = self.lock();
        let mut hooks = (0..shared.ranks.len()).filter_map(|index| shared.hooks.of(index));
        hooks.any(|hook| hook.owes_answer() && !hook.is_silent())
    }

    /// As of the last sample before it ended.
    pub fn resident_bytes(&self, index: usize) -> Option<u64> {
        self.lock().ranks[index].resident_bytes
    }

    /// For each rank.
    pub fn leaving(&self) -> Vec<Option<Leaving>> {
        self.lock().hooks.leaving.clone()
    }

    /// Whether a rank has raised an uncaught exception since the last call.
    pub fn take_has_raised(&self) -> bool {
        std::mem::take(&mut self.lock().hooks.has_raised)
    }

    /// Whether a rank has missed one of rsrun's files since the last call.
    pub fn take_misses_bundle(&self) -> bool {
        std::mem::take(&mut self.lock().hooks.misses_bundle)
    }

    /// What the ranks have found since the last call, by their indices.
    pub fn take_numerics(&self) -> Vec<(usize, NumericsReading)> {
        std::mem::take(&mut self.lock().hooks.numerics)
    }

    /// Likewise.
    pub fn take_calls(&self) -> Vec<(usize, CallBatch)> {
        std::mem::take(&mut self.lock().hooks.calls)
    }

    /// Those since the last call. The first call starts the reading, so that a very short job is spared it.
    pub fn take_hardware_faults(&self, start: impl FnOnce() -> Hardware) -> Vec<HardwareFault> {
        self.lock().hardware.get_or_insert_with(start).take_faults()
    }

    /// Lets go of the devices. If `reads_again`, returns what has happened to them since the last reading.
    pub async fn finish_with_hardware(&self, reads_again: bool) -> Vec<HardwareFault> {
        let Some(hardware) = self.lock().hardware.take().filter(|_| reads_again) else { return Vec::new() };
        hardware.refresh().await;
        hardware.take_faults()
    }

    /// The rank's uncaught exception.
    pub fn raised(&self, index: usize) -> Option<Exception> {
        self.lock().hooks.of(index)?.raised.clone()
    }

    /// As of its last answer, or of its uncaught exception.
    pub fn stack(&self, index: usize) -> Vec<Frame> {
        self.lock().hooks.of(index).map(|hook| hook.state.stack.clone()).unwrap_or_default()
    }

    /// The exception that the rank was last seen handling, and whether its interpreter has begun to end since.
    pub fn handling(&self, index: usize) -> Option<(Exception, bool)> {
        self.lock().hooks.of(index).and_then(|hook| Some((hook.handling.clone()?, hook.is_exiting)))
    }

    /// One that the program may have handled counts only if the rank `died` soon after.
    pub fn library_failure(&self, index: usize, died: Option<Instant>) -> Option<(LibraryFailure, Instant)> {
        const SOON: Duration = Duration::from_secs(10);
        let failure = self.lock().hooks.library_failures[index].clone();
        failure.filter(|(failure, came)| !failure.may_be_handled || died.is_some_and(|died| died < *came + SOON))
    }

    pub fn first_library_failure(&self) -> Option<(LibraryFailure, Instant)> {
        let state = self.lock();
        let unhandled = state.hooks.library_failures.iter().flatten().filter(|(failure, _)| !failure.may_be_handled);
        unhandled.min_by_key(|(_, came)| *came).cloned()
    }

    pub fn ran_out_of_memory(&self, index: usize) -> bool {
        self.lock().ranks[index].out_of_memory
    }

    /// Asks the hooks again. If the longest wait of at least `shortest` is another than before, returns its length.
    pub fn sample(&self, shortest: Duration) -> Option<Option<Duration>> {
        let mut shared = self.lock();
        shared.kills.sample();
        for index in 0..shared.ranks.len() {
            let state = shared.hooks.of(index).map(|hook| &hook.state).filter(|state| state.stage == Stage::Joined);
            let glimpse = state.map(|state| (state.is_waiting, state.moved));
            shared.hooks.pacers[index].sample(glimpse);
        }
        let in_hooks = (0..shared.ranks.len()).filter_map(|index| shared.waiting_hook(index));
        let in_own_worlds = (0..shared.ranks.len()).flat_map(|index| shared.hooks.members(index));
        let in_own_worlds = in_own_worlds.filter(|(hook, world)| world.state.call.is_some() && hook.is_responsive());
        let in_hooks = in_hooks.chain(in_own_worlds.map(|(hook, _)| hook));
        let waits = in_hooks.map(|hook| since(hook.still_since)).chain(self.store.longest_wait());
        let waits = waits.chain((0..shared.ranks.len()).filter_map(|index| shared.wait_in_mpi_init(index)));
        let waits = waits.chain((0..shared.ranks.len()).filter_map(|index| Some(shared.wait_in_kernel(index)?.1)));
        let longest = waits.max().filter(|&longest| longest >= shortest);
        shared.hooks.ask_all();
        let began = longest.map(|longest| now() - longest);
        let is_news = match (shared.reported_wait, began) {
            (Some(before), Some(began)) => (began - before).max(before - began) > SAME_WAIT,
            (before, began) => before != began,
        };
        is_news.then(|| {
            shared.reported_wait = began;
            longest
        })
    }

    /// Returns for how long the ranks have made no progress, if that is news and at least `shortest`.
    pub fn sample_progress(&self, shortest: Duration) -> Option<Option<Duration>> {
        let mut shared = self.lock();
        shared.find_main_processes();
        let MonitorState { hooks, ranks, stall, reported_stall, .. } = &mut *shared;
        let running = ranks.iter().enumerate().filter(|(_, rank)| rank.exit.is_none()).filter_map(|(index, rank)| {
            let main = rank.main.map(|(_, pid)| pid).zip(hooks.of(index).filter(|hook| !hook.is_gone));
            Some(Running { leader: rank.pid?, main })
        });
        stall.sample(&running.collect::<Vec<_>>());
        for (index, rank) in ranks.iter_mut().enumerate() {
            let pid = rank.main.map(|(_, pid)| pid).or(rank.pid).filter(|_| rank.exit.is_none());
            match pid.and_then(|pid| stall.usage_of(pid).copied().or_else(|| Usage::of(pid))) {
                Some(usage) => rank.trend.add(usage, hooks.of(index).and_then(|hook| hook.state.collectives), now()),
                None => rank.trend = RankTrend::default(),
            }
            let usage = rank.main.and_then(|(_, pid)| stall.usage_of(pid)).filter(|usage| usage.resident_bytes > 0);
            rank.resident_bytes = usage.map(|usage| usage.resident_bytes).or(rank.resident_bytes);
        }
        let began = stall.stalled_since().filter(|&began| since(began) >= shortest);
        (std::mem::replace(reported_stall, began) != began).then(|| began.map(since))
    }

    pub fn sample_memory(&self) {
        let MonitorState { hooks, ranks, cgroups, memory, .. } = &mut *self.lock();
        if (0..ranks.len()).any(|index| hooks.of(index).is_some_and(|hook| hook.state.stage == Stage::Importing)) {
            *memory = MemoryTrend::default();
        } else if let Some(room) = memory.is_due(now()).then(|| cgroups.room()).flatten() {
            let used = |rank: &WatchedRank| rank.trend.usage().map_or(0, |usage| usage.resident_bytes);
            memory.add(room, ranks.iter().map(used).collect(), now());
        }
    }

    /// Whether each rank is in a process group, or has been.
    pub fn is_training(&self) -> bool {
        let shared = self.lock();
        let has_joined = |index| {
            shared.hooks.of(index).is_some_and(|hook| hook.state.stage >= Stage::Joined)
                || shared.hooks.members(index).any(|(_, world)| world.state.stage >= Stage::Joined)
        };
        (0..shared.ranks.len()).all(has_joined)
    }

    /// What the ranks have done instead of joining the job's process group, if all of them have done the same.
    pub fn solitude(&self) -> Option<Solitude> {
        let shared = self.lock();
        let is_unjoined = |hook: Option<&Hook>| hook.is_some_and(|hook| hook.state.stage == Stage::Imported);
        let of_rank = |index| match shared.hooks.has_made_own_world[index] {
            // One of its workers may well have the rank's own number and world size, and so pass for the rank.
            true => is_unjoined(shared.hooks.first_with_torch(index)).then_some(Solitude::OwnWorkers),
            false => is_unjoined(shared.hooks.of(index)).then_some(Solitude::NoGroup),
        };
        let first = of_rank(0).filter(|_| !shared.mpi.lock().unwrap().is_used)?;
        (1..shared.ranks.len()).all(|index| of_rank(index) == Some(first)).then_some(first)
    }

    /// The frameworks that the ranks have begun to use since the last call, of those whose launchers have settings.
    pub fn take_frameworks(&self) -> Vec<Framework> {
        std::mem::take(&mut self.lock().hooks.frameworks)
    }

    /// What the collective library has said of its network since the last call.
    pub fn take_detours(&self) -> Vec<String> {
        std::mem::take(&mut self.lock().hooks.detours)
    }

    /// The ranks that have come to a breakpoint since the last call, by their indices.
    pub fn take_breakpoints(&self) -> Vec<(usize, Frame)> {
        std::mem::take(&mut self.lock().hooks.breakpoints)
    }

    pub fn can_debug(&self, index: usize) -> bool {
        self.lock().hooks.debuggable(index).is_some()
    }

    /// Has the rank open pdb on the connection.
    pub fn debug(&self, index: usize, connection: OwnedFd) {
        self.lock().hooks.debug(index, connection);
    }

    /// Returns, once, why the first rank's NCCL calls pass our library by. It is to be called on each sample.
    pub fn check_shim(&self) -> Option<String> {
        let mut shared = self.lock();
        let rank = shared.ranks.first()?.pid.filter(|_| shared.hooks.libraries[0].is_none())?;
        shared.shim.sample(rank)
    }

    /// Whoever looks must know all that the hooks have said by now.
    fn lock(&self) -> MutexGuard<'_, MonitorState> {
        let mut shared = self.shared.lock().unwrap();
        shared.hooks.receive();
        let mpi_failure = shared.mpi.lock().unwrap().failure.take();
        if let Some((index, error)) = mpi_failure {
            shared.hooks.library_failures[index] = Some((LibraryFailure::of_mpi(&error), now()));
        }
        shared
    }
}

impl MonitorState {
    /// It reads all of /proc only when a rank has a new main process.
    fn find_main_processes(&mut self) {
        for (index, rank) in self.ranks.iter_mut().enumerate().filter(|(_, rank)| rank.exit.is_none()) {
            let Some((leader, hook)) = rank.pid.zip(self.hooks.of(index)) else { continue };
            if rank.main.is_none_or(|(own_id, _)| own_id != hook.pid) {
                let in_family = || tree::known_to_itself_as(hook.pid, Families::sample(&[Some(leader)]).of(0));
                let pid = if hook.pid == leader.as_raw() { leader } else { in_family().unwrap_or(leader) };
                rank.main = Some((hook.pid, pid));
            }
        }
    }

    fn wait_in_mpi_init(&self, index: usize) -> Option<Duration> {
        let mpi = self.mpi.lock().unwrap();
        let (_, came) = mpi.waiting.iter().find(|(waiter, _)| *waiter == index && self.ranks[index].exit.is_none())?;
        Some(since(*came))
    }

    /// It counts before any call of the program's, which may only be queued behind the kernel.
    fn wait_in_kernel(&self, index: usize) -> Option<(SeenCall, Duration)> {
        self.hooks.kernel_waits[index].wait().filter(|_| self.ranks[index].exit.is_none())
    }

    /// A rank whose call has failed for want of a peer still counts, so that the peer can be named.
    fn waiting_hook(&self, index: usize) -> Option<&Hook> {
        let hook = self.hooks.of(index).filter(|hook| hook.state.call.is_some() && !hook.is_silent())?;
        let exit = &self.ranks[index].exit;
        let counts = match &hook.raised {
            Some(raised) if exit.is_some() => raised.kind().blames_peer() && *exit != Some(Exit::Code(0)),
            Some(raised) => raised.kind().blames_peer() && !hook.is_gone,
            None => exit.is_none() && !hook.is_gone && !hook.is_exiting,
        };
        counts.then_some(hook)
    }
}
