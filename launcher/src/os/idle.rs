//! Tells a process that only idles from one that is at work, also if that pauses. What cannot be seen counts as work.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use procfs::net::{UnixNetEntries, UnixNetEntry, UnixState};
use procfs::process::{Status, Syscall};
use rsrun_sys::tcp_table::{self, CLOSED_BY_PEER, LISTENING, TcpSocket};

use super::tree::{self, Process};
use rsrun_sys::proc_files;

/// It is equal for two readings between which the process has not run.
#[derive(Debug, PartialEq)]
pub struct Idle {
    /// It reads, and so may have something to do once the writer has gone.
    pub is_reader: bool,
    switches: Vec<Option<u64>>,
}

enum BlockingCall {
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
    for thread in procfs::process::Process::new(process.pid.as_raw()).ok()?.tasks().ok()? {
        let thread = thread.ok()?;
        let status = proc_files::parse::<Status>(Pid::from_raw(thread.tid), "status")?;
        if !status.state.starts_with('S') {
            return None;
        }
        idle.switches.extend([status.voluntary_ctxt_switches, status.nonvoluntary_ctxt_switches]);
        match wait_in(process.pid, thread.syscall().ok()?)? {
            BlockingCall::Read => idle.is_reader = true,
            BlockingCall::Endless => {}
            BlockingCall::For(limit) if limit.saturating_sub(age) > horizon => {}
            BlockingCall::Left(left) if left > horizon => {}
            BlockingCall::For(_) | BlockingCall::Left(_) => return None,
        }
    }
    (!has_tcp_connection(process.pid) && !has_unix_connection(process.pid)).then_some(idle)
}

/// How long the call that the process is blocked in may still take.
pub fn timeout_of(pid: Pid, call: Syscall) -> Option<Duration> {
    match wait_in(pid, call)? {
        BlockingCall::For(time) | BlockingCall::Left(time) => Some(time),
        BlockingCall::Read | BlockingCall::Endless => None,
    }
}

fn wait_in(pid: Pid, call: Syscall) -> Option<BlockingCall> {
    let Syscall::Blocked { syscall_number: number, argument_registers: arguments, .. } = call else { return None };
    let argument = |index: usize| arguments.get(index).copied();
    let timespec = |index| {
        let mut bytes = [0; 8];
        File::open(format!("/proc/{pid}/mem")).ok()?.read_exact_at(&mut bytes, argument(index)?).ok()?;
        Some(Duration::from_secs(u64::from_ne_bytes(bytes)))
    };
    let optional = |index| {
        if argument(index)? == 0 { Some(BlockingCall::Endless) } else { timespec(index).map(BlockingCall::For) }
    };
    let milliseconds = |index| {
        Some(
            u64::try_from(argument(index)? as i32)
                .map_or(BlockingCall::Endless, |limit| BlockingCall::For(Duration::from_millis(limit))),
        )
    };
    match number {
        libc::SYS_read | libc::SYS_readv | libc::SYS_splice => Some(BlockingCall::Read),
        libc::SYS_wait4 | libc::SYS_waitid | libc::SYS_accept | libc::SYS_accept4 | libc::SYS_rt_sigsuspend => {
            Some(BlockingCall::Endless)
        }
        libc::SYS_nanosleep => optional(0),
        libc::SYS_clock_nanosleep if argument(1)? as i32 & libc::TIMER_ABSTIME != 0 => {
            let time = clock_gettime(ClockId::from_raw(argument(0)? as libc::clockid_t)).ok()?;
            Some(BlockingCall::Left(timespec(2)?.saturating_sub(time.into())))
        }
        libc::SYS_clock_nanosleep | libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => optional(2),
        libc::SYS_pselect6 => optional(4),
        libc::SYS_epoll_pwait => milliseconds(3),
        libc::SYS_futex if argument(3)? == 0 => Some(BlockingCall::Endless),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => Some(BlockingCall::Endless),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => milliseconds(2),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => optional(4),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => milliseconds(3),
        _ => None,
    }
}

/// The standard streams do not count.
pub fn has_tcp_connection(pid: Pid) -> bool {
    let sockets = tree::sockets_of(pid);
    let is_open = |socket: &TcpSocket| ![LISTENING, CLOSED_BY_PEER].contains(&socket.state);
    !sockets.is_empty() && tcp_table::read(pid).iter().flatten().any(|its| is_open(its) && sockets.contains(&its.inode))
}

fn has_unix_connection(pid: Pid) -> bool {
    let sockets = tree::sockets_of(pid);
    let is_connected = |socket: &UnixNetEntry| socket.state == UnixState::CONNECTED && sockets.contains(&socket.inode);
    let table = || proc_files::parse::<UnixNetEntries>(pid, "net/unix");
    !sockets.is_empty() && table().is_none_or(|table| table.0.iter().any(is_connected))
}

/// By itself and the children that it has reaped.
pub fn bytes_written(pid: Pid) -> Option<u64> {
    Some(procfs::process::Process::new(pid.as_raw()).ok()?.io().ok()?.wchar)
}
