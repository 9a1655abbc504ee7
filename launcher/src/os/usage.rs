//! What a process has done so far, and which system call its main thread is in.

use std::time::Duration;

use nix::unistd::Pid;
use procfs::ProcError;
use procfs::process::{Process, Syscall};

use super::idle;

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// Of the main thread alone. Unlike that of the process, it is exact.
    pub main_thread_time: Duration,
    pub main_thread_runs: u64,
    pub cpu_time: Duration,
    pub page_faults: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub resident_bytes: u64,
    pub state: char,
}

impl Usage {
    /// `None` also if the kernel denies reading it.
    pub fn of(pid: Pid) -> Option<Usage> {
        let process = Process::new(pid.as_raw()).ok()?;
        let stat = process.stat().ok()?;
        let io = process.io().ok()?;
        let scheduled = process.schedstat().ok()?;
        Some(Usage {
            main_thread_time: Duration::from_nanos(scheduled.sum_exec_runtime),
            main_thread_runs: scheduled.pcount,
            cpu_time: super::tree::from_ticks(
                stat.utime + stat.stime + stat.cutime.unsigned_abs() + stat.cstime.unsigned_abs(),
            ),
            page_faults: stat.minflt + stat.majflt + stat.cminflt + stat.cmajflt,
            // The second of each pair counts while one long call is still under way, and for mapped files.
            bytes_read: io.rchar + io.read_bytes,
            bytes_written: io.wchar + io.write_bytes,
            resident_bytes: stat.rss * procfs::page_size(),
            state: stat.state,
        })
    }
}

/// As for a process of another user's, or one that has made itself undumpable.
pub fn is_denied(pid: Pid) -> bool {
    matches!(Process::new(pid.as_raw()).and_then(|process| process.io()), Err(ProcError::PermissionDenied(_)))
}

pub enum Blocked {
    /// On the user, on a server's clients, or on a device such as a GPU.
    OnPurpose,
    /// In a sleep that has this long to go.
    Sleeping(Duration),
    Otherwise,
}

pub fn how_blocked(pid: Pid) -> Blocked {
    let Ok(call) = Process::new(pid.as_raw()).and_then(|process| process.syscall()) else { return Blocked::Otherwise };
    let Syscall::Blocked { syscall_number: number, argument_registers: arguments, .. } = call else {
        return Blocked::Otherwise;
    };
    let sleeping = || idle::timeout_of(pid, call).map_or(Blocked::Otherwise, Blocked::Sleeping);
    match number {
        libc::SYS_read if arguments[0] == 0 => Blocked::OnPurpose,
        libc::SYS_accept | libc::SYS_accept4 | libc::SYS_epoll_pwait | libc::SYS_ioctl => Blocked::OnPurpose,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => Blocked::OnPurpose,
        // Before 3.11, Python sleeps in a select on no descriptors.
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select if arguments[0] == 0 => sleeping(),
        libc::SYS_pselect6 if arguments[0] == 0 => sleeping(),
        libc::SYS_clock_nanosleep => sleeping(),
        _ => Blocked::Otherwise,
    }
}

/// How many pages this machine has written back to any file system.
pub fn pages_written_back() -> Option<i64> {
    procfs::vmstat().ok()?.remove("nr_written")
}
