//! Evidence that a SIGKILL came from the kernel's out-of-memory killer: the job's cgroup counts those.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::ProcessCGroup;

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
    let cgroups = procfs::process::Process::myself().ok()?.cgroups().ok()?.0;
    let nearest = |cgroup: &ProcessCGroup, root: &str, name: &str| {
        let own = Path::new(cgroup.pathname.trim_start_matches('/'));
        own.ancestors().map(|cgroup| Path::new(root).join(cgroup).join(name)).find(|file| file.exists())
    };
    let version_1 = cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
    let version_2 = cgroups.iter().find(|cgroup| cgroup.hierarchy == 0);
    version_1
        .and_then(|cgroup| nearest(cgroup, "/sys/fs/cgroup/memory", "memory.oom_control"))
        .or_else(|| nearest(version_2?, "/sys/fs/cgroup", "memory.events"))
}

fn read(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
