//! Copies the registers and the stack of another process's main thread.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use framehop::UnwindRegsNative;
use nix::sys::ptrace::{self, regset::NT_PRSTATUS};
use nix::unistd::Pid;
use procfs::process::{MemoryMap, Process, Syscall};

const MAX_STACK_BYTES: u64 = 256 << 10;
/// x86-64 lets a function keep data below the stack pointer.
const RED_ZONE: u64 = 128;
const STOP_POLL: Duration = Duration::from_micros(500);
const STOP_POLLS: u32 = 200;
/// The kernel resumes these after a stop, so that the program cannot tell. Others may fail, or do half their work.
const RESUMED_CALLS: &[libc::c_long] = &[
    libc::SYS_futex,
    libc::SYS_clock_nanosleep,
    libc::SYS_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_wait4,
    libc::SYS_flock,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

pub struct ThreadState {
    pub registers: UnwindRegsNative,
    pub address: u64,
    pub stack: Stack,
}

pub struct Stack {
    start: u64,
    bytes: Vec<u8>,
}

impl Stack {
    pub fn word_at(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.bytes.get(address.checked_sub(self.start)? as usize..)?.first_chunk()?))
    }
}

impl ThreadState {
    /// A thread that does not stop in time is let go when the calling thread ends.
    pub fn capture(pid: Pid, maps: &[MemoryMap]) -> Option<ThreadState> {
        let process = Process::new(pid.as_raw()).ok()?;
        let is_interruptible = "RS".contains(process.stat().ok()?.state);
        match process.syscall().ok()? {
            // Without the frame pointer, fewer frames may be found.
            Syscall::Blocked { syscall_number, stack_pointer, program_counter, .. }
                if !is_interruptible || !RESUMED_CALLS.contains(&syscall_number) =>
            {
                ThreadState::with([program_counter, stack_pointer, 0, 0], pid, maps)
            }
            _ => {
                ptrace::seize(pid, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(pid)).ok()?;
                let try_to_read = |_| {
                    std::thread::sleep(STOP_POLL);
                    ptrace::getregset::<NT_PRSTATUS>(pid).ok()
                };
                let state = ThreadState::with(pointers(&(0..STOP_POLLS).find_map(try_to_read)?), pid, maps);
                release(pid);
                state
            }
        }
    }

    fn with(pointers: [u64; 4], pid: Pid, maps: &[MemoryMap]) -> Option<ThreadState> {
        let [address, stack_pointer, ..] = pointers;
        let (bottom, top) = maps.iter().map(|map| map.address).find(|its| (its.0..its.1).contains(&stack_pointer))?;
        let start = bottom.max(stack_pointer - RED_ZONE);
        let mut bytes = vec![0; MAX_STACK_BYTES.min(top - start) as usize];
        File::open(format!("/proc/{pid}/mem")).ok()?.read_exact_at(&mut bytes, start).ok()?;
        Some(ThreadState { registers: unwind_registers(pointers), address, stack: Stack { start, bytes } })
    }
}

/// The thread may have stopped for a signal before it could for us, and must then still get that.
fn release(pid: Pid) {
    let is_for_signal = |info: &libc::siginfo_t| info.si_code >> 8 != libc::PTRACE_EVENT_STOP;
    let signal = ptrace::getsiginfo(pid).ok().filter(is_for_signal).map_or(0, |info| info.si_signo);
    // SAFETY: the request takes integers only. nix's wrapper has no names for the real-time signals.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, pid.as_raw(), 0usize, signal as usize) };
}

/// The instruction pointer, the stack pointer, the frame pointer and the link register.
#[cfg(target_arch = "x86_64")]
fn pointers(registers: &libc::user_regs_struct) -> [u64; 4] {
    [registers.rip, registers.rsp, registers.rbp, 0]
}

#[cfg(target_arch = "x86_64")]
fn unwind_registers([instruction, stack, frame, _]: [u64; 4]) -> UnwindRegsNative {
    UnwindRegsNative::new(instruction, stack, frame)
}

#[cfg(target_arch = "aarch64")]
fn pointers(registers: &libc::user_regs_struct) -> [u64; 4] {
    [registers.pc, registers.sp, registers.regs[29], registers.regs[30]]
}

#[cfg(target_arch = "aarch64")]
fn unwind_registers([_, stack, frame, link]: [u64; 4]) -> UnwindRegsNative {
    // The bits above 48 may hold a pointer's signature.
    UnwindRegsNative::new_with_ptr_auth_mask(framehop::aarch64::PtrAuthMask(u64::MAX >> 16), link, stack, frame)
}
