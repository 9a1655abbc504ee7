//! This process's descendants. It is a subreaper, so none can leave the tree, not even a daemon.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use procfs::process::{FDTarget, StatFlags, Status};
use rsrun_proto::job::Exit;

use rsrun_sys::proc_files;

/// How long SIGKILL may take. A process in uninterruptible I/O dies only when that ends.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Locked for good by [`abandon`]. Whoever starts or reaps a rank takes it first, so that from then on no rank
/// starts, and none is blamed for being killed.
pub static ABANDONED: Mutex<()> = Mutex::new(());
/// The living children that [`super::helper`] has started.
pub(super) static HELPERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

#[derive(Debug, Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// The group that holds the process's terminal, if it has one.
    pub foreground_group: Option<Pid>,
    /// The letter that `ps` shows.
    pub state: char,
    pub cpu_time: Duration,
    /// Since the machine did.
    pub started: Duration,
    /// The kernel is taking it down, or dumping its core.
    pub is_dying: bool,
    caught_signals: u64,
}

impl Process {
    pub fn inspect(pid: Pid) -> Option<Process> {
        Process::read(&procfs::process::Process::new(pid.as_raw()).ok()?)
    }

    fn read(process: &procfs::process::Process) -> Option<Process> {
        let stat = process.stat().ok()?;
        let flags = StatFlags::from_bits_retain(stat.flags);
        // A main thread may exit and leave other threads running.
        let is_exiting = flags.contains(StatFlags::PF_EXITING) && stat.num_threads == 1;
        Some(Process {
            pid: Pid::from_raw(stat.pid),
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp),
            foreground_group: (stat.tpgid > 0).then(|| Pid::from_raw(stat.tpgid)),
            state: stat.state,
            cpu_time: from_ticks(stat.utime + stat.stime),
            started: from_ticks(stat.starttime),
            is_dying: is_exiting || flags.intersects(StatFlags::PF_DUMPCORE | StatFlags::PF_SIGNALED),
            caught_signals: stat.sigcatch,
        })
    }

    pub fn has_handler_for(&self, signal: Signal) -> bool {
        is_in_mask(signal, self.caught_signals)
    }

    /// Its program, and the first argument unless that is an option, as in `python upload.py`.
    pub fn name(&self) -> Option<String> {
        let line = proc_files::command_line(self.pid)?;
        let words = line.iter().take(2).filter(|word| !word.starts_with('-'));
        let name = words.filter_map(|word| word.rsplit('/').next()).collect::<Vec<_>>().join(" ");
        Some(name.chars().take_while(|letter| !letter.is_control()).take(60).collect::<String>())
            .filter(|name| !name.is_empty())
    }
}

/// Which of these processes or threads calls itself `id`. A container may number them in its own way.
pub fn known_to_itself_as(id: i32, among: impl IntoIterator<Item = Pid>) -> Option<Pid> {
    let own_id = |pid: Pid| proc_files::parse::<Status>(pid, "status")?.nspid?.pop();
    among.into_iter().find(|&pid| own_id(pid).unwrap_or(pid.as_raw()) == id)
}

pub fn threads_of(pid: Pid) -> Vec<Pid> {
    let threads = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.tasks());
    threads.into_iter().flatten().flatten().map(|thread| Pid::from_raw(thread.tid)).collect()
}

pub fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

pub fn is_in_mask(signal: Signal, mask: u64) -> bool {
    mask >> (signal as u32 - 1) & 1 == 1
}

/// The inodes of a process's sockets, other than its standard streams.
pub fn sockets_of(pid: Pid) -> Vec<u64> {
    let descriptors = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.fd());
    let others = descriptors.into_iter().flatten().flatten().filter(|descriptor| descriptor.fd > 2);
    others.filter_map(|its| if let FDTarget::Socket(inode) = its.target { Some(inode) } else { None }).collect()
}

fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(nix::Error::ECHILD)
}

/// All descendants but the helpers, those in `spared`, and theirs.
pub fn descendants(spared: &[Pid]) -> Vec<Process> {
    if !has_children() {
        return Vec::new();
    }
    let helpers = HELPERS.lock().unwrap();
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    for process in all.filter_map(|process| Process::read(&process)) {
        if !spared.contains(&process.pid) && !helpers.contains(&process.pid) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&Pid::this()).unwrap_or_default();
    let mut visited = 0;
    while let Some(process) = found.get(visited) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Each leader, followed by all that descend from it. Parents come before their children.
pub fn families(leaders: &[Option<Pid>]) -> Vec<Vec<Process>> {
    let mut family_of: HashMap<Pid, usize> =
        leaders.iter().enumerate().filter_map(|(index, pid)| Some(((*pid)?, index))).collect();
    let mut families = vec![Vec::new(); leaders.len()];
    for process in descendants(&[]) {
        if let Some(&index) = family_of.get(&process.pid).or(family_of.get(&process.parent)) {
            family_of.insert(process.pid, index);
            families[index].push(process);
        }
    }
    families
}

/// Collects the children that have ended.
pub fn reap() -> impl Iterator<Item = (Pid, Exit)> {
    let changes = std::iter::from_fn(|| {
        let mut status = 0;
        let mut helpers = HELPERS.lock().unwrap();
        // SAFETY: `status` is a valid place for the result. nix's wrapper would lose a death by a real-time signal.
        let pid = Pid::from_raw(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) });
        helpers.retain(|&helper| helper != pid);
        (pid.as_raw() > 0).then(|| (pid, ExitStatus::from_raw(status)))
    });
    // A thread whose stack is being read reports a stop.
    let ends = changes.filter(|(_, status)| status.stopped_signal().is_none());
    ends.map(|(pid, status)| (pid, status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal)))
}

/// Kills the descendants that have not ended by themselves after `limit`.
pub fn clear(spared: &[Pid], limit: Duration) {
    let start = Instant::now();
    while start.elapsed() < limit + KILL_TIMEOUT {
        reap().for_each(drop);
        let remaining = descendants(spared);
        if remaining.is_empty() {
            return;
        }
        if start.elapsed() >= limit {
            for process in remaining.iter() {
                let _ = kill(process.pid, Signal::SIGKILL);
            }
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Kills all descendants and exits, because whoever this process works for has gone.
pub fn abandon() -> ! {
    let _for_good = ABANDONED.lock();
    HELPERS.lock().unwrap().clear();
    clear(&[], Duration::ZERO);
    std::process::exit(1)
}
