//! Notices a rank that runs NVIDIA's NCCL because it never loaded ours. Nothing in such a rank can say so.

use std::fs::{self, File};
use std::thread::{self, JoinHandle};

use memmap2::Mmap;
use nix::unistd::Pid;

use super::activity::Families;
use crate::bundle::SHIM_DIRECTORY;
use crate::config::builtin::RANK_ARGUMENT;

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
    let read =
        |name| fs::read(format!("/proc/{pid}/{name}")).ok().map(|text| String::from_utf8_lossy(&text).into_owned());
    let maps = read("maps")?;
    // The ranks of rsrun's own subcommands hold the sign too.
    let command = read("cmdline").filter(|command| !command.contains(RANK_ARGUMENT))?;
    // Importing torch maps NCCL even in a program that has no use for a GPU.
    if !maps.contains("/libcuda.so") || maps.contains(SHIM_DIRECTORY) {
        return None;
    }
    let Some(library) = maps.lines().find(|line| line.contains("/libnccl.so")) else {
        return holds_nccl(pid).then(|| "the program has it linked in statically".into());
    };
    Some(explain(&command, &read("environ")?, &library[library.find('/')?..]))
}

fn holds_nccl(pid: Pid) -> bool {
    // SAFETY: the kernel lets nobody write to a program that is running.
    let program = File::open(format!("/proc/{pid}/exe")).and_then(|file| unsafe { Mmap::map(&file) });
    program.is_ok_and(|program| memchr::memmem::find(&program, SIGN_OF_NCCL).is_some())
}

fn explain(command: &str, environment: &str, library: &str) -> String {
    let variable = |name| environment.split('\0').find_map(|entry| entry.strip_prefix(name)).unwrap_or_default();
    let mut words = command.split('\0');
    let is_python =
        words.next().and_then(|path| path.rsplit('/').next()).is_some_and(|name| name.starts_with("python"));
    let mut switches = words.map_while(|word| word.strip_prefix('-')).flat_map(str::chars);
    let shim = variable("LD_LIBRARY_PATH=").split(':').find(|directory| directory.ends_with(SHIM_DIRECTORY));
    let bundle = shim.map(|shim| shim.trim_end_matches(SHIM_DIRECTORY).trim_end_matches('/'));
    if variable("LD_PRELOAD=").contains("nccl") {
        format!("LD_PRELOAD loads {library}")
    } else if let Some(switch) = switches.find(|switch| is_python && "ISE".contains(*switch)) {
        format!("python -{switch} skips rsrun's start-up hook")
    } else if bundle.is_none() {
        "a wrapper has replaced LD_LIBRARY_PATH".into()
    } else if is_python && !variable("PYTHONPATH=").split(':').any(|directory| Some(directory) == bundle) {
        "a wrapper has replaced PYTHONPATH".into()
    } else {
        format!("the program loads {library} by a path of its own")
    }
}
