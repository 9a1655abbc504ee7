//! The memory that this process's cgroups, and the machine, have and allow.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::{Current, Meminfo};

/// The directories of the memory controller, from this process's own cgroup up. They are of version 1 if `is_old`.
pub struct MemoryCgroups {
    pub directories: Vec<PathBuf>,
    pub is_old: bool,
}

pub struct Room {
    pub free_bytes: u64,
    /// What the cgroup with the nearest limit uses, if that is nearer than the machine's.
    pub used_bytes: Option<u64>,
}

impl MemoryCgroups {
    pub fn find() -> MemoryCgroups {
        let cgroups = procfs::process::Process::myself().and_then(|process| process.cgroups());
        let cgroups = cgroups.map(|cgroups| cgroups.0).unwrap_or_default();
        let old = cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
        let root = Path::new(if old.is_some() { "/sys/fs/cgroup/memory" } else { "/sys/fs/cgroup" });
        let own = old.or(cgroups.iter().find(|cgroup| cgroup.hierarchy == 0));
        let ancestors = own.into_iter().flat_map(|own| Path::new(own.pathname.trim_start_matches('/')).ancestors());
        let directories = ancestors.map(|path| root.join(path)).filter(|path| path.join("memory.stat").exists());
        MemoryCgroups { directories: directories.collect(), is_old: old.is_some() }
    }

    /// Files in the page cache do not count, since the kernel drops them when it needs room.
    pub fn room(&self) -> Option<Room> {
        let (limit, counted) = match self.is_old {
            true => ("memory.limit_in_bytes", ["total_rss", "total_shmem"]),
            false => ("memory.max", ["anon", "shmem"]),
        };
        let machine = Meminfo::current().ok()?;
        let of_cgroup = |directory: &PathBuf| {
            let limit = fs::read_to_string(directory.join(limit)).ok()?.trim().parse::<u64>().ok();
            let limit = limit.filter(|&limit| limit < machine.mem_total)?;
            let stat = fs::read_to_string(directory.join("memory.stat")).ok()?;
            let used: u64 = counted.iter().filter_map(|key| value_of(key, &stat)).sum();
            Some(Room { free_bytes: limit.saturating_sub(used), used_bytes: Some(used) })
        };
        let of_machine = machine.mem_available.map(|free_bytes| Room { free_bytes, used_bytes: None });
        self.directories.iter().filter_map(of_cgroup).chain(of_machine).min_by_key(|room| room.free_bytes)
    }
}

/// From a file with a key and a number on each line.
pub fn value_of(key: &str, contents: &str) -> Option<u64> {
    contents.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
