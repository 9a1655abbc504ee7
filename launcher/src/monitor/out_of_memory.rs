//! Evidence that a SIGKILL came from the kernel's out-of-memory killer: the job's cgroup counts those.

use std::fs;
use std::path::{Path, PathBuf};

use crate::os::memory::{self, MemoryCgroups};

pub struct KillCounter {
    file: Option<PathBuf>,
    /// The last readings, with the oldest first. A large process takes seconds to die.
    recent: [Option<u64>; 10],
}

impl KillCounter {
    pub fn open() -> KillCounter {
        let file = counter_file();
        KillCounter { recent: [file.as_deref().and_then(read); _], file }
    }

    pub fn sample(&mut self) {
        self.recent[0] = self.file.as_deref().and_then(read);
        self.recent.rotate_left(1);
    }

    pub fn has_just_risen(&self) -> bool {
        self.file.as_deref().and_then(read).zip(self.recent[0]).is_some_and(|(now, before)| now > before)
    }
}

/// That of the nearest cgroup which has the memory controller.
fn counter_file() -> Option<PathBuf> {
    let MemoryCgroups { directories, is_old } = MemoryCgroups::find();
    let name = if is_old { "memory.oom_control" } else { "memory.events" };
    directories.iter().map(|directory| directory.join(name)).find(|file| file.exists())
}

fn read(file: &Path) -> Option<u64> {
    memory::value_of("oom_kill", &fs::read_to_string(file).ok()?)
}
