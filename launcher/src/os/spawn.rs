//! Starts a program from a child that borrows this process's memory. `Command` would copy that for a child which has
//! to prepare itself, and the copies took a third of a launch.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

/// `execvpe` also copies the arguments' addresses to the stack, for a script that has no `#!`.
const STACK_BYTES: usize = 32 << 10;

/// The program is `argv[0]`, on the `PATH` of `env`.
///
/// # Safety
/// `prepare` runs in the child. It may make system calls, but must not allocate or lock.
pub unsafe fn spawn(
    argv: &[OsString],
    env: &BTreeMap<OsString, OsString>,
    prepare: impl Fn() -> nix::Result<()>,
) -> io::Result<Pid> {
    let paths = c_strings(candidates(&argv[0], env))?;
    let argv = c_strings(argv)?;
    let env = c_strings(env.iter().map(|(name, value)| [&**name, value].join(OsStr::new("="))))?;
    let argv_pointers = pointers(&argv);
    let env_pointers = pointers(&env);
    let execute = || {
        prepare()?;
        // SAFETY: no handler is set. Rust ignores this signal, which the program would inherit.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        let mut failure = Errno::ENOENT;
        for path in &paths {
            // SAFETY: both lists hold C strings, and end with null.
            unsafe { libc::execvpe(path.as_ptr(), argv_pointers.as_ptr(), env_pointers.as_ptr()) };
            if ![Errno::ENOENT, Errno::ENOTDIR].contains(&Errno::last()) {
                failure = Errno::last();
            }
        }
        Err(failure)
    };
    let mut outcome = Ok(());
    let child = Box::new(|| {
        outcome = execute();
        127
    });
    let mut stack = vec![0; STACK_BYTES + size_of_val(&*argv_pointers)];
    // SAFETY: this thread stands still until the child has left its memory, and the child only makes system calls.
    let pid = unsafe { clone(child, &mut stack, CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, Some(libc::SIGCHLD)) }?;
    if outcome.is_err() {
        waitpid(pid, None)?;
    }
    Ok(outcome.map(|()| pid)?)
}

/// Each has a slash, so that `execvpe` does not search this process's own `PATH`.
fn candidates(program: &OsStr, env: &BTreeMap<OsString, OsString>) -> Vec<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return vec![program.into()];
    }
    let directories = env.get(OsStr::new("PATH")).map_or(OsStr::new("/bin:/usr/bin"), OsString::as_os_str);
    let in_directory = |directory: PathBuf| match directory.as_os_str().is_empty() {
        true => PathBuf::from(".").join(program),
        false => directory.join(program),
    };
    std::env::split_paths(directories).map(in_directory).collect()
}

fn c_strings(texts: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Vec<CString>> {
    texts.into_iter().map(|text| Ok(CString::new(text.as_ref().as_bytes())?)).collect()
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
}
