//! Tells a process that only idles from one that is at work, also if that pauses. What cannot be seen counts as work.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use super::tree::Process;

/// It is equal for two readings between which the process has not run.
#[derive(Debug, PartialEq)]
pub struct Idle {
    /// It reads, and so may have something to do once the writer has gone.
    pub is_reader: bool,
    switches: Vec<String>,
}

enum Wait {
    Read,
    Endless,
    /// Counted from the call, whose time is not known.
    For(Duration),
    Left(Duration),
}

/// `Some` if no timer will wake any of its threads within `horizon`, and no answer can come over a connection.
pub fn examine(process: &Process, horizon: Duration) -> Option<Idle> {
    let age = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?).saturating_sub(process.started);
    let mut idle = Idle { is_reader: false, switches: Vec::new() };
    for thread in fs::read_dir(format!("/proc/{}/task", process.pid)).ok()? {
        let read =
            |name| Some(String::from_utf8_lossy(&fs::read(thread.as_ref().ok()?.path().join(name)).ok()?).into_owned());
        let status = read("status").filter(|status| status.contains("\nState:\tS"))?;
        idle.switches.extend(status.lines().filter(|line| line.contains("ctxt_switches")).map(String::from));
        match wait_in(process.pid, &read("syscall")?)? {
            Wait::Read => idle.is_reader = true,
            Wait::Endless => {}
            Wait::For(limit) if limit.saturating_sub(age) > horizon => {}
            Wait::Left(left) if left > horizon => {}
            Wait::For(_) | Wait::Left(_) => return None,
        }
    }
    (!has_connection(process.pid, &["tcp", "tcp6", "unix"])).then_some(idle)
}

/// `call` is the number of a system call and its arguments.
fn wait_in(pid: Pid, call: &str) -> Option<Wait> {
    let mut words = call.split_whitespace();
    let number: libc::c_long = words.next()?.parse().ok()?;
    let arguments: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let argument = |index: usize| arguments.get(index).copied();
    let timespec = |index| {
        let mut bytes = [0; 8];
        File::open(format!("/proc/{pid}/mem")).ok()?.read_exact_at(&mut bytes, argument(index)?).ok()?;
        Some(Duration::from_secs(u64::from_ne_bytes(bytes)))
    };
    let optional = |index| if argument(index)? == 0 { Some(Wait::Endless) } else { timespec(index).map(Wait::For) };
    let milliseconds = |index| {
        Some(
            u64::try_from(argument(index)? as i32)
                .map_or(Wait::Endless, |limit| Wait::For(Duration::from_millis(limit))),
        )
    };
    match number {
        libc::SYS_read | libc::SYS_readv | libc::SYS_splice => Some(Wait::Read),
        libc::SYS_wait4 | libc::SYS_waitid | libc::SYS_accept | libc::SYS_accept4 | libc::SYS_rt_sigsuspend => {
            Some(Wait::Endless)
        }
        libc::SYS_nanosleep => optional(0),
        libc::SYS_clock_nanosleep if argument(1)? as i32 & libc::TIMER_ABSTIME != 0 => {
            let time = clock_gettime(ClockId::from_raw(argument(0)? as libc::clockid_t)).ok()?;
            Some(Wait::Left(timespec(2)?.saturating_sub(time.into())))
        }
        libc::SYS_clock_nanosleep | libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => optional(2),
        libc::SYS_pselect6 => optional(4),
        libc::SYS_epoll_pwait => milliseconds(3),
        libc::SYS_futex if argument(3)? == 0 => Some(Wait::Endless),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => Some(Wait::Endless),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => milliseconds(2),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => optional(4),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => milliseconds(3),
        _ => None,
    }
}

/// `tables` are files of `/proc/net`. The standard streams do not count.
pub fn has_connection(pid: Pid, tables: &[&str]) -> bool {
    let inode = |file: fs::DirEntry| {
        file.file_name().to_str()?.parse::<u32>().ok().filter(|&number| number > 2)?;
        Some(fs::read_link(file.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_string())
    };
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let sockets: HashSet<String> = files.filter_map(inode).collect();
    let has_one = |table: &&str| {
        let rows = fs::read(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        String::from_utf8_lossy(&rows).lines().any(|row| {
            match (*table, &row.split_whitespace().collect::<Vec<_>>()[..]) {
                ("unix", [_, _, _, _, _, state, inode, ..]) => *state == "03" && sockets.contains(*inode),
                // Those two listen, or have been closed by the other side.
                (_, [_, _, _, state, _, _, _, _, _, inode, ..]) => {
                    !["0A", "08"].contains(state) && sockets.contains(*inode)
                }
                _ => false,
            }
        })
    };
    !sockets.is_empty() && tables.iter().any(has_one)
}

/// By itself and the children that it has reaped.
pub fn bytes_written(pid: Pid) -> Option<u64> {
    fs::read_to_string(format!("/proc/{pid}/io"))
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
}
