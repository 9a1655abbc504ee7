//! Looks on this node for what may explain a rank's failure, where the failure itself does not say.

use std::cell::LazyCell;
use std::path::Path;

use rsrun_proto::job::{Exit, Failure};

use crate::os::file_systems::{self, Space};
use crate::os::vars::Vars;
use crate::report::size;

/// How the system, torch.save and safetensors say that a write has failed.
const FAILED_WRITE: [&str; 6] =
    ["No space left", "iostream error", "unexpected pos", "PytorchStreamWriter", "file write failed", "StorageFull"];
/// How PyTorch and NCCL say that /dev/shm may be the trouble.
const SHARED_MEMORY: [&str; 4] = ["shared memory", "Bus error", "</torch_", "/dev/shm"];
const NO_MEMORY: [&str; 4] = ["MemoryError", "bad_alloc", "allocate memory", "signal: Killed"];
const PORT_IN_USE: [&str; 3] = ["EADDRINUSE", "Address already in use", "address already in use"];
/// A container gets 64 MiB unless it asks for more.
const SMALL_SHM_BYTES: u64 = 1 << 30;
const MAX_FILE_SYSTEMS: usize = 2;

pub struct Circumstances<'a> {
    vars: &'a Vars,
    /// On this node.
    ranks: usize,
    full_file_systems: LazyCell<Vec<Space>>,
}

impl Circumstances<'_> {
    pub fn new(vars: &Vars, ranks: usize) -> Circumstances<'_> {
        Circumstances { vars, ranks, full_file_systems: LazyCell::new(file_systems::full_ones) }
    }

    /// `python` is the interpreter that raised its exception.
    pub fn of(&self, failure: &Failure, python: Option<&str>, resident_bytes: Option<u64>) -> Vec<String> {
        let words = || failure.last_words.iter().chain(&failure.exception).chain(&failure.withheld);
        let says = |signs: &[&str]| words().any(|line| signs.iter().any(|sign| line.contains(sign)));
        let died_of = |signal| [Exit::Signal(signal), Exit::Code(128 + signal)].contains(&failure.exit);
        let host = &failure.host;
        let mut found = Vec::new();

        let suspects_shm = says(&SHARED_MEMORY) || died_of(libc::SIGBUS);
        if says(&FAILED_WRITE) || suspects_shm {
            found.extend(self.full_file_systems.iter().take(MAX_FILE_SYSTEMS).map(|space| {
                let state = if space.has_free_inodes { "is full" } else { "has no inodes left" };
                format!(
                    "On {host}, the file system at {} {state} ({}).",
                    space.mount_point.display(),
                    size(space.bytes)
                )
            }));
        }
        // The dead processes have given their part back by now.
        if suspects_shm && let Some(shm) = Space::of("/dev/shm".into()).filter(|shm| shm.free_bytes < SMALL_SHM_BYTES) {
            found.push(format!("On {host}, /dev/shm has room for only {}.", size(shm.free_bytes)));
            found.push("hint: DataLoader workers and NCCL need it; give the container more, as with --shm-size".into());
        }
        if let Some(bytes) = resident_bytes.filter(|_| died_of(libc::SIGKILL) || says(&NO_MEMORY)) {
            found.push(format!("When it was last seen, its main process used {} of memory.", size(bytes)));
        }
        if failure.exception.as_ref().is_some_and(|exception| exception.contains("No module named")) {
            found.extend(python.map(|python| format!("The Python that ran it is {python}.")));
            found.extend(self.hint_on_python(failure, python));
        }
        if self.ranks > 1 && says(&PORT_IN_USE) {
            found.push(format!("{} copies of the program run on {host}, and may all want that port.", self.ranks));
            found.push("hint: a program that starts its own workers needs --nproc-per-node 1".into());
        }
        found
    }

    fn hint_on_python(&self, failure: &Failure, python: Option<&str>) -> Option<String> {
        let active = self.vars.text("VIRTUAL_ENV").or(self.vars.text("CONDA_PREFIX"));
        match active.zip(python) {
            Some((active, python)) if !Path::new(python).starts_with(active) => Some(format!(
                "hint: the active environment is another one; set PYTHON_EXEC={active}/bin/python to use it"
            )),
            _ => failure.exception.as_ref()?.ends_with("No module named 'torch'").then(|| {
                "hint: activate your environment, or set PYTHON_EXEC; --dry-run shows which Python runs".into()
            }),
        }
    }
}
