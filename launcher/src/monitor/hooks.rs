//! Talks with the start-up hook in the ranks' Python processes.
//!
//! An interpreter that has loaded torch takes a good part of a second to end, and closes its connections on the
//! way. Its peers then fail too, and may be gone first. The time of its exit notice tells the cause from the victims.

use std::fs::{File, Metadata};
use std::io::{ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
use rsrun_proto::job::calls::CallBatch;
use rsrun_proto::job::{Frame, NumericsReading, SeenCall, Stage};
use rsrun_server::running_time::{now, since};
use rsrun_sys::descriptors::{self, Received};
use rsrun_sys::random;
use rsrun_sys::ring::Ring;
use rsrun_sys::shared_memory::SharedMemory;
use serde::Deserialize;

use super::errors::{Exception, LibraryFailure};
use super::kernel_waits::{self, KernelWaits};
use super::pace::Pacer;
use super::recorder::{Inbox, RecordSource, gloo};
use super::stack_dump::StackDump;
use super::workers::{ForkedWorkers, is_closed};

pub const VARIABLE: &str = "RSRUN_AGENT";
/// More than the kernel lets a datagram hold by default.
const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// A hook that has not answered for this long cannot get the GIL, or does not run.
const SILENCE: Duration = Duration::from_millis(1500);
/// How much older than the answer that shows it an exception is taken to be, at most.
const LONGEST_GUESS: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RankState {
    pub stage: Stage,
    pub stack: Vec<Frame>,
    /// Since the last answer, it has begun or finished a collective, or entered another call.
    pub moved: bool,
    /// It is in a collective or has one to finish, however briefly.
    pub is_waiting: bool,
    pub call: Option<SeenCall>,
    pub collectives: Option<u64>,
    pub groups: Option<u32>,
    /// The main thread is in a `finally`, `__exit__` or `except` because of this.
    pub handling: Option<Exception>,
    pub own_world: Option<Box<OwnWorld>>,
}

/// A process's place in a `torch.distributed` world other than the job's, as after `mp.spawn`.
#[derive(Deserialize)]
pub struct OwnWorld {
    pub rank: u32,
    pub size: u32,
    pub state: RankState,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Framework {
    Accelerate,
    DeepSpeed,
}

/// One other than the main thread.
#[derive(Deserialize)]
pub struct Thread {
    pub name: String,
    pub stack: Vec<Frame>,
    pub call: Option<SeenCall>,
}

#[derive(Deserialize)]
enum HookMessage {
    Hello(StackDump),
    Answer(Option<RankState>),
    /// It comes before the answer to a full question.
    Threads(Vec<Thread>),
    /// From a forked worker, which first sends an empty one.
    WorkerStack(Vec<Frame>),
    /// From the collective library, in any program.
    ServedBy(String),
    /// Likewise. It comes with the memory.
    Ring,
    /// Likewise.
    Failed(LibraryFailure),
    /// Likewise. Some traffic takes a slower way than it should.
    Detour(String),
    /// Likewise.
    KernelWaits(kernel_waits::News),
    GlooCalls(gloo::GlooCalls),
    Numerics(NumericsReading),
    Calls(CallBatch),
    Uses(Framework),
    MakesOwnWorld,
    /// The process waits there for a debugger.
    Breakpoint(Frame),
    /// The hook waits for a file of rsrun's that has been deleted.
    BundleIsMissing,
    Exiting {
        raised: Option<Exception>,
        /// What ends it is what the last answer showed it handling.
        was_seen: bool,
        state: RankState,
    },
}

#[derive(Deserialize)]
struct Envelope {
    key: String,
    pid: i32,
    news: serde_json::Value,
}

/// Signs that a rank is on its way out.
#[derive(Clone, Copy)]
pub struct Leaving {
    pub since: Instant,
    pub last_seen: Instant,
}

/// One Python process.
pub struct Hook {
    pub pid: i32,
    address: SocketAddr,
    pub dump: Option<StackDump>,
    pub state: RankState,
    /// As of the last full question.
    pub threads: Vec<Thread>,
    wants_threads: bool,
    pub still_since: Instant,
    /// Since when its answers have had the same stack and no new collective.
    pub in_place_since: Instant,
    asked: Option<Instant>,
    answered: Instant,
    pub is_exiting: bool,
    pub raised: Option<Exception>,
    /// As of the last answer.
    pub handling: Option<Exception>,
    /// When it began to exit, or raised what it is handling.
    leaving_since: Option<Instant>,
    pub is_gone: bool,
    is_at_breakpoint: bool,
}

impl Hook {
    pub fn owes_answer(&self) -> bool {
        self.asked.is_some() && !self.is_gone && !self.is_exiting
    }

    pub fn is_silent(&self) -> bool {
        self.owes_answer() && self.asked.is_some_and(|asked| since(asked) >= SILENCE)
    }

    pub fn is_responsive(&self) -> bool {
        !self.is_silent() && !self.is_gone && !self.is_exiting
    }

    fn ask(&mut self, socket: &UnixDatagram) {
        // Questions that a stopped process does not read would fill our socket's buffer.
        if self.asked.is_some() {
            self.is_gone = is_closed(&self.address);
            return;
        }
        let question = if std::mem::take(&mut self.wants_threads) { b"!" } else { b"?" };
        let outcome = socket.send_to_addr(question, &self.address).map(|_| self.asked = Some(now()));
        self.is_gone = outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    }

    fn take(&mut self, state: RankState) {
        if state.own_world.as_ref().map_or(state.moved, |world| world.state.moved) {
            self.still_since = now();
        }
        if state.stack != self.state.stack || state.collectives != self.state.collectives {
            self.in_place_since = now();
        }
        self.state = state;
    }

    fn take_answer(&mut self, state: Option<RankState>) {
        // A rank that waits answers at once, so this one has not been running.
        if let Some(asked) = self.asked.take().filter(|&asked| since(asked) >= SILENCE) {
            self.still_since = now().min(self.still_since + since(asked));
        }
        // After an exception, the place where that was raised says more.
        if self.raised.is_some() {
            return;
        }
        // The last answer must not stand for a lost one: its wait may be over, and would grow into a hang.
        let Some(mut state) = state else {
            return self.take(RankState { stage: self.state.stage, moved: true, ..RankState::default() });
        };
        let unseen = since(std::mem::replace(&mut self.answered, now()));
        if !self.is_exiting {
            self.handling = state.handling.take();
            // It was raised between the last answer and this one.
            let guess = now() - LONGEST_GUESS.min(unseen / 2);
            let own = self.handling.as_ref().filter(|error| !error.kind().blames_peer());
            self.leaving_since = own.map(|error| self.leaving_since.filter(|_| error.was_seen).unwrap_or(guess));
        }
        self.take(state);
    }
}

pub struct Hooks {
    socket: UnixDatagram,
    name: String,
    /// Anyone on the machine can see the socket's name, but only the ranks know this.
    secret: String,
    by_rank: Vec<Vec<Hook>>,
    pub workers: Vec<ForkedWorkers>,
    /// Which library serves each rank's NCCL calls, once it has made a communicator.
    pub libraries: Vec<Option<String>>,
    pub pacers: Vec<Pacer>,
    pub kernel_waits: Vec<KernelWaits>,
    pub leaving: Vec<Option<Leaving>>,
    /// The first of each rank, and when it came.
    pub library_failures: Vec<Option<(LibraryFailure, Instant)>>,
    /// Set when a rank has an uncaught exception.
    pub has_raised: bool,
    pub misses_bundle: bool,
    pub numerics: Vec<(usize, NumericsReading)>,
    pub calls: Vec<(usize, CallBatch)>,
    /// Each rank's last process that has sent calls, and how many others did so before it.
    callers: Vec<Option<(i32, u64)>>,
    pub frameworks: Vec<Framework>,
    pub detours: Vec<String>,
    pub has_made_own_world: Vec<bool>,
    pub breakpoints: Vec<(usize, Frame)>,
    /// Present if the job is traced.
    recorder: Option<Inbox>,
    buffer: Vec<u8>,
}

impl Hooks {
    pub fn open(ranks: usize, recorder: Option<Inbox>) -> Result<Hooks> {
        let name = format!("rsrun-{}", random::id()?);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        let by_rank = (0..ranks).map(|_| Vec::new()).collect();
        Ok(Hooks {
            socket,
            name,
            secret: random::id()?,
            by_rank,
            workers: (0..ranks).map(|_| ForkedWorkers::default()).collect(),
            libraries: vec![None; ranks],
            pacers: vec![Pacer::default(); ranks],
            kernel_waits: vec![KernelWaits::default(); ranks],
            leaving: vec![None; ranks],
            library_failures: vec![None; ranks],
            has_raised: false,
            misses_bundle: false,
            numerics: Vec::new(),
            calls: Vec::new(),
            callers: vec![None; ranks],
            frameworks: Vec::new(),
            detours: Vec::new(),
            has_made_own_world: vec![false; ranks],
            breakpoints: Vec::new(),
            recorder,
            buffer: vec![0; MAX_MESSAGE_BYTES],
        })
    }

    pub fn socket(&self) -> &UnixDatagram {
        &self.socket
    }

    /// The value of [`VARIABLE`]. The hook marks its tracebacks only if its stderr is still `stderr`.
    pub fn instructions(&self, index: u32, stderr: &File) -> String {
        format!("{} {}:{index} {}", self.name, self.secret, stderr.metadata().map_or("unknown".into(), identity))
    }

    /// Of the rank's processes, the one that takes part in the job or has come closest. A wrapper may be Python too.
    pub fn of(&self, index: usize) -> Option<&Hook> {
        let takes_part = |hook: &Hook| hook.state.stage >= Stage::Joined || hook.state.call.is_some();
        self.by_rank[index].iter().rev().max_by_key(|hook| (takes_part(hook), !hook.is_gone, hook.state.stage))
    }

    /// The first of the rank's processes to have imported torch.
    pub fn first_with_torch(&self, index: usize) -> Option<&Hook> {
        self.by_rank[index].iter().find(|hook| hook.state.stage >= Stage::Imported)
    }

    /// The rank's other Python processes that have imported torch since it did, as spawned workers do.
    pub fn later_ones(&self, index: usize) -> impl Iterator<Item = &Hook> {
        let main = self.of(index).map(|hook| hook.pid);
        let hooks = self.by_rank[index].iter().skip_while(move |hook| Some(hook.pid) != main);
        hooks.skip(1).filter(|hook| !hook.is_gone && !hook.is_silent())
    }

    /// The rank's living processes that are in a world of their own.
    pub fn members(&self, index: usize) -> impl Iterator<Item = (&Hook, &OwnWorld)> {
        let living = self.by_rank[index].iter().filter(|hook| !hook.is_gone);
        living.filter_map(|hook| Some((hook, hook.state.own_world.as_deref()?)))
    }

    /// The rank's process that waits at a breakpoint, or else its main one.
    pub fn debuggable(&self, index: usize) -> Option<&Hook> {
        let waiting = self.by_rank.get(index)?.iter().find(|hook| hook.is_at_breakpoint && !hook.is_gone);
        waiting.or(self.of(index)).filter(|hook| !hook.is_gone && !hook.is_exiting)
    }

    pub fn debug(&mut self, index: usize, connection: OwnedFd) -> Option<()> {
        let hook = self.debuggable(index)?;
        let pid = hook.pid;
        let address = UnixAddr::new_abstract(hook.address.as_abstract_name()?).ok()?;
        let rights = [ControlMessage::ScmRights(&[connection.as_raw_fd()])];
        sendmsg(self.socket.as_raw_fd(), &[IoSlice::new(b"d")], &rights, MsgFlags::empty(), Some(&address)).ok()?;
        self.by_rank[index].iter_mut().find(|hook| hook.pid == pid)?.is_at_breakpoint = false;
        Some(())
    }

    pub fn ask_all(&mut self) {
        for hook in self.by_rank.iter_mut().flatten().filter(|hook| !hook.is_gone) {
            hook.ask(&self.socket);
        }
    }

    /// Also about the ranks' other threads and their workers.
    pub fn ask_in_full(&mut self) {
        for hook in self.by_rank.iter_mut().flatten() {
            hook.threads.clear();
            hook.wants_threads = true;
        }
        self.ask_all();
        for workers in &mut self.workers {
            workers.ask(&self.socket);
        }
    }

    /// Reads what has arrived.
    pub fn receive(&mut self) {
        while let Ok(Received { bytes, sender, attachment }) = descriptors::receive(&self.socket, &mut self.buffer) {
            if let Ok(message) = serde_json::from_slice(&self.buffer[..bytes]) {
                self.note(message, sender, attachment);
            }
        }
    }

    fn note(&mut self, message: Envelope, sender: Option<UnixAddr>, attachment: Option<OwnedFd>) -> Option<()> {
        let index: usize = message.key.strip_prefix(&self.secret)?.strip_prefix(':')?.parse().ok()?;
        // A hook is not asked again until it has answered, so even an answer that cannot be read must count.
        let source = match serde_json::from_value(message.news).unwrap_or(HookMessage::Answer(None)) {
            _ if index >= self.by_rank.len() => return None,
            HookMessage::ServedBy(library) => {
                self.libraries[index] = Some(library);
                return None;
            }
            HookMessage::Failed(failure) => {
                let known = &mut self.library_failures[index];
                if known.as_ref().is_none_or(|(known, _)| known.may_be_handled) {
                    *known = Some((failure, now()));
                }
                return None;
            }
            HookMessage::KernelWaits(news) => {
                self.kernel_waits[index].note(news);
                return None;
            }
            HookMessage::BundleIsMissing => {
                self.misses_bundle = true;
                return None;
            }
            HookMessage::Numerics(reading) => {
                self.numerics.push((index, reading));
                return None;
            }
            HookMessage::Calls(mut batch) => {
                // A script may run several programs, whose groups have the same names.
                let (pid, earlier_programs) = self.callers[index].get_or_insert((message.pid, 0));
                *earlier_programs += u64::from(std::mem::replace(pid, message.pid) != message.pid);
                for kind in &mut batch.kinds {
                    kind.group ^= *earlier_programs;
                }
                self.calls.push((index, batch));
                return None;
            }
            HookMessage::Uses(framework) => {
                self.frameworks.push(framework);
                return None;
            }
            HookMessage::Detour(text) => {
                self.detours.push(text);
                return None;
            }
            HookMessage::MakesOwnWorld => {
                self.has_made_own_world[index] = true;
                return None;
            }
            HookMessage::Ring => {
                let ring = SharedMemory::adopt(attachment?).and_then(Ring::of).ok()?;
                self.pacers[index].add(ring.clone());
                RecordSource::Ring(ring)
            }
            HookMessage::GlooCalls(calls) => calls.into(),
            news => {
                let address = SocketAddr::from_abstract_name(sender?.as_abstract()?).ok()?;
                return self.note_from_hook(index, message.pid, address, news);
            }
        };
        self.recorder.as_ref()?.send(Some((index, source))).ok()
    }

    fn note_from_hook(&mut self, index: usize, pid: i32, address: SocketAddr, news: HookMessage) -> Option<()> {
        if let HookMessage::WorkerStack(stack) = news {
            self.workers[index].note(pid, address, stack);
            return None;
        }
        let hooks = &mut self.by_rank[index];
        let is_sender = |hook: &Hook| hook.pid == pid && hook.address.as_abstract_name() == address.as_abstract_name();
        if !hooks.iter().any(is_sender) {
            // A process that has replaced itself keeps its pid.
            hooks.retain(|hook| !hook.is_gone && hook.pid != pid);
            hooks.push(Hook {
                pid,
                address: address.clone(),
                dump: None,
                state: RankState { stage: Stage::Started, ..RankState::default() },
                threads: Vec::new(),
                wants_threads: false,
                still_since: now(),
                in_place_since: now(),
                asked: None,
                answered: now(),
                is_exiting: false,
                raised: None,
                handling: None,
                leaving_since: None,
                is_gone: false,
                is_at_breakpoint: false,
            });
        }
        let hook = hooks.iter_mut().find(|hook| is_sender(hook))?;
        match news {
            HookMessage::Hello(dump) => hook.dump = Some(dump),
            HookMessage::Breakpoint(place) => {
                hook.is_at_breakpoint = true;
                self.breakpoints.push((index, place));
            }
            HookMessage::Threads(threads) => hook.threads = threads,
            HookMessage::Answer(state) => {
                hook.take_answer(state);
                if hook.wants_threads {
                    hook.ask(&self.socket);
                }
            }
            HookMessage::Exiting { raised, was_seen, state } if !hook.is_exiting => {
                hook.take(state);
                hook.leaving_since = hook.leaving_since.filter(|_| was_seen).or(Some(now()));
                self.has_raised |= raised.is_some();
                hook.is_exiting = true;
                hook.raised = raised;
            }
            _ => {}
        }
        let speaker = self.of(index).filter(|speaker| speaker.pid == pid)?;
        self.leaving[index] = speaker.leaving_since.map(|since| Leaving { since, last_seen: now() });
        Some(())
    }
}

/// How the hook names an open file.
pub fn identity(file: Metadata) -> String {
    format!("{}:{}", file.dev(), file.ino())
}
