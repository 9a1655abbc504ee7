//! The limits on files. The store needs an open one for each rank, and the usual soft limit is 1024.

use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};

use super::signals;

static ORIGINAL: OnceLock<(u64, u64)> = OnceLock::new();

pub fn raise_open_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        ORIGINAL.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// For a child before `exec`: some programs break on descriptors past 1024, or close every possible one.
pub fn restore_open_files() -> nix::Result<()> {
    ORIGINAL.get().map_or(Ok(()), |&(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft, hard))
}

pub fn file_size() -> usize {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(usize::MAX, |(soft, _)| soft.try_into().unwrap_or(usize::MAX))
}

/// Makes a write beyond [`file_size`] an error like any other. Ranks would inherit an ignored signal, but no handler.
pub fn survive_file_size_limit() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    if !signals::is_ignored(Signal::SIGXFSZ) {
        // SAFETY: the handler does nothing.
        let _ = unsafe { signal(Signal::SIGXFSZ, SigHandler::Handler(do_nothing)) };
    }
}

/// What the supervisor needs beside its connections.
const OWN_FILES: u64 = 64;

fn open_files() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

pub fn too_few_for_agents(agents: u32) -> Option<String> {
    let limit = open_files();
    let needed = OWN_FILES + u64::from(agents);
    (limit < needed)
        .then(|| format!("coordinating {agents} agents takes {needed} open files, but ulimit -Hn is {limit}"))
}

/// What may keep this node from serving the store, as the rest of a sentence. Not every program uses the store.
pub fn shortfalls(ranks: u32, agents: u32) -> impl Iterator<Item = String> {
    // With NCCL, each rank has a second connection for its watchdog.
    let limit = open_files();
    let needed = OWN_FILES + u64::from(agents) + 2 * u64::from(ranks);
    let files = (limit < needed).then(|| {
        format!("may open only {limit} files, but the store of {ranks} ranks can take {needed}\nhint: raise ulimit -Hn")
    });
    let backlog =
        std::fs::read_to_string("/proc/sys/net/core/somaxconn").ok().and_then(|text| text.trim().parse().ok());
    let backlog = backlog.filter(|&backlog: &u32| backlog < ranks).map(|backlog| {
        format!(
            "queues only {backlog} connections, so some of {ranks} ranks may start late\nhint: raise net.core.somaxconn"
        )
    });
    files.into_iter().chain(backlog)
}
