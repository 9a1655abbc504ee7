//! Notices a rank that runs NVIDIA's NCCL because it never loaded ours. Nothing in such a rank can say so.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::thread::{self, JoinHandle};

use memmap2::Mmap;
use nix::unistd::Pid;
use procfs::process::{MMapPath, MemoryMap, MemoryMaps, Process};

use super::activity::Families;
use crate::bundle::SHIM_DIRECTORY;
use crate::config::builtin::RANK_ARGUMENT;
use rsrun_sys::proc_files;

/// Part of NCCL's log format, which a program that only calls NCCL does not hold.
const SIGN_OF_NCCL: &[u8] = b" NCCL INFO ";

/// Looks ever more seldom, and in a thread, because reading another process's files can hang.
#[derive(Default)]
pub struct ShimWatch {
    samples: u64,
    inspection: Option<JoinHandle<Option<String>>>,
    has_spoken: bool,
}

impl ShimWatch {
    /// Returns, once, how the shim was defeated.
    pub fn sample(&mut self, rank: Pid) -> Option<String> {
        self.samples += 1;
        let finished = self.inspection.take_if(|inspection| inspection.is_finished());
        let cause = finished.and_then(|inspection| inspection.join().ok()?);
        self.has_spoken |= cause.is_some();
        if !self.has_spoken && self.inspection.is_none() && self.samples.is_power_of_two() {
            let inspect = move || Families::sample(&[Some(rank)]).of(0).into_iter().find_map(cause_of_defeat);
            self.inspection = thread::Builder::new().spawn(inspect).ok();
        }
        cause
    }
}

fn cause_of_defeat(pid: Pid) -> Option<String> {
    let process = Process::new(pid.as_raw()).ok()?;
    let command = proc_files::command_line(pid)?;
    // The ranks of rsrun's own subcommands hold the sign too.
    if command.iter().any(|word| word == RANK_ARGUMENT) {
        return None;
    }
    let path_of = |map: MemoryMap| if let MMapPath::Path(path) = map.pathname { Some(path) } else { None };
    let files: Vec<_> = proc_files::parse::<MemoryMaps>(pid, "maps")?.into_iter().filter_map(path_of).collect();
    let find = |part: &str| files.iter().map(|path| path.to_string_lossy()).find(|path| path.contains(part));
    // Importing torch maps NCCL even in a program that has no use for a GPU.
    if find("/libcuda.so").is_none() || find(SHIM_DIRECTORY).is_some() {
        return None;
    }
    let Some(library) = find("/libnccl.so") else {
        return holds_nccl(&process).then(|| "the program has it linked in statically".into());
    };
    Some(explain(&command, &process.environ().ok()?, &library))
}

fn holds_nccl(process: &Process) -> bool {
    // SAFETY: the kernel lets nobody write to a program that is running.
    let program = process.open_relative("exe").ok().and_then(|file| unsafe { Mmap::map(&file) }.ok());
    program.is_some_and(|program| memchr::memmem::find(&program, SIGN_OF_NCCL).is_some())
}

fn explain(command: &[String], environment: &HashMap<OsString, OsString>, library: &str) -> String {
    let variable = |name| environment.get(OsStr::new(name)).and_then(|value| value.to_str()).unwrap_or_default();
    let mut words = command.iter();
    let is_python =
        words.next().and_then(|path| path.rsplit('/').next()).is_some_and(|name| name.starts_with("python"));
    let mut switches = words.map_while(|word| word.strip_prefix('-')).flat_map(str::chars);
    let shim = variable("LD_LIBRARY_PATH").split(':').find(|directory| directory.ends_with(SHIM_DIRECTORY));
    let bundle = shim.map(|shim| shim.trim_end_matches(SHIM_DIRECTORY).trim_end_matches('/'));
    if variable("LD_PRELOAD").contains("nccl") {
        format!("LD_PRELOAD loads {library}")
    } else if let Some(switch) = switches.find(|switch| is_python && "ISE".contains(*switch)) {
        format!("python -{switch} skips rsrun's start-up hook")
    } else if bundle.is_none() {
        "a wrapper has replaced LD_LIBRARY_PATH".into()
    } else if is_python && !variable("PYTHONPATH").split(':').any(|directory| Some(directory) == bundle) {
        "a wrapper has replaced PYTHONPATH".into()
    } else {
        format!("the program loads {library} by a path of its own")
    }
}
