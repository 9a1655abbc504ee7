//! Evidence that a SIGKILL came from the kernel's out-of-memory killer: the job's cgroup counts those.

use std::fs;
use std::path::{Path, PathBuf};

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

/// That of the nearest cgroup which has the memory controller, in version 1 or 2.
fn counter_file() -> Option<PathBuf> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let kinds =
        [(":memory:/", "/sys/fs/cgroup/memory", "memory.oom_control"), ("0::/", "/sys/fs/cgroup", "memory.events")];
    kinds.into_iter().find_map(|(mark, root, name)| {
        let own = Path::new(cgroups.lines().find_map(|line| line.split_once(mark))?.1);
        own.ancestors().map(|cgroup| Path::new(root).join(cgroup).join(name)).find(|file| file.exists())
    })
}

fn read(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
