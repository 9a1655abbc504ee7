//! This process's descendants. It is a subreaper, so none can leave the tree, not even a daemon.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rsrun_proto::job::Exit;

/// How long SIGKILL may take. A process in uninterruptible I/O dies only when that ends.
pub const KILL_PATIENCE: Duration = Duration::from_secs(10);

const PF_EXITING: u64 = 0x4;
const PF_DUMPCORE: u64 = 0x200;
const PF_SIGNALED: u64 = 0x400;

/// Locked for good by [`abandon`]. Whoever starts or reaps a rank takes it first, so that from then on no rank
/// starts, and none is blamed for being killed.
pub static ABANDONED: Mutex<()> = Mutex::new(());

#[derive(Debug, Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// The group that holds the process's terminal, if it has one.
    pub foreground_group: Option<Pid>,
    /// The letter that `ps` shows.
    pub state: char,
    pub cpu_ticks: u64,
    /// Since the machine did.
    pub started: Duration,
    /// The kernel is taking it down, or dumping its core.
    pub is_dying: bool,
}

impl Process {
    pub fn inspect(pid: Pid) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before these fields may hold any byte.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |index: usize| fields.split_whitespace().nth(index)?.parse().ok().map(Pid::from_raw);
        let ticks = |index: usize| fields.split_whitespace().nth(index)?.parse::<u64>().ok();
        Some(Process {
            state: fields.trim_start().chars().next()?,
            cpu_ticks: ticks(11)? + ticks(12)?,
            started: Duration::from_millis(10 * ticks(19)?),
            // A main thread may exit and leave other threads running.
            is_dying: ticks(6)? & (PF_DUMPCORE | PF_SIGNALED) != 0 || ticks(6)? & PF_EXITING != 0 && ticks(17)? == 1,
            pid,
            parent: field(1)?,
            group: field(2)?,
            foreground_group: field(5).filter(|pid| pid.as_raw() > 0),
        })
    }

    /// Its program, and the first argument unless that is an option, as in `python upload.py`.
    pub fn name(&self) -> Option<String> {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).ok()?;
        let line = String::from_utf8_lossy(&line);
        let words = line.split('\0').take(2).filter(|word| !word.is_empty() && !word.starts_with('-'));
        let name = words.filter_map(|word| word.rsplit('/').next()).collect::<Vec<_>>().join(" ");
        Some(name.chars().take_while(|letter| !letter.is_control()).take(60).collect::<String>())
            .filter(|name| !name.is_empty())
    }
}

fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(nix::Error::ECHILD)
}

/// All descendants but those in `spared` and theirs.
pub fn descendants(spared: &[Pid]) -> Vec<Process> {
    if !has_children() {
        return Vec::new();
    }
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    let pids =
        fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for process in pids.filter_map(|pid| Process::inspect(Pid::from_raw(pid))) {
        if !spared.contains(&process.pid) {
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
    std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: `status` is a valid place for the result. nix's wrapper would lose a death by a real-time signal.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        let status = ExitStatus::from_raw(status);
        (pid > 0)
            .then(|| (Pid::from_raw(pid), status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal)))
    })
}

/// Kills the descendants that have not ended by themselves after `patience`.
pub fn clear(spared: &[Pid], patience: Duration) {
    let start = Instant::now();
    while start.elapsed() < patience + KILL_PATIENCE {
        reap().for_each(drop);
        let remaining = descendants(spared);
        if remaining.is_empty() {
            return;
        }
        if start.elapsed() >= patience {
            remaining.iter().for_each(|process| _ = kill(process.pid, Signal::SIGKILL));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Kills all descendants and exits, because whoever this process works for has gone.
pub fn abandon() -> ! {
    let _for_good = ABANDONED.lock();
    clear(&[], Duration::ZERO);
    std::process::exit(1)
}
