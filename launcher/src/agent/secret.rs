//! Where an agent gets the secret with which it proves that it is of the job.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

use anyhow::Result;
use nix::unistd::geteuid;
use rsrun_server::Secret;
use rsrun_sys::random;

use super::Agent;
use super::munge::Munge;
use crate::topology::Meeting;
use crate::vars::Vars;

pub const VARIABLE: &str = "RSRUN_SECRET";
/// Open MPI 4 gives all tasks of a job one random key.
const OPEN_MPI_KEY: &str = "OMPI_MCA_orte_precondition_transports";

/// `handed_over` is from the rsrun that started this one, or from the first task.
pub fn of(agent: &Agent, handed_over: Option<&str>) -> Result<Secret> {
    let (vars, place) = (&agent.vars, &agent.place);
    let of_launcher = vars.text(OPEN_MPI_KEY).filter(|_| place.started_together);
    if let Some(given) = handed_over.or(vars.text(VARIABLE)).or(of_launcher) {
        return Ok(Secret::given(given.as_bytes()));
    }
    Ok(match &place.meeting {
        Meeting::Alone { .. } => Secret::given(random::id()?.as_bytes()),
        Meeting::Search { ports, .. }
            if !place.started_together
                && let Some(key) = users_key(vars) =>
        {
            Secret::derived(&key, &format!("{} {ports:?}", place.job))
        }
        _ => Secret::derived(random::id()?.as_bytes(), "")
            .witnessed_by(place.started_together.then(Munge::open).flatten()),
    })
}

/// Lets a node join late if it shares the home directory with the first.
fn users_key(vars: &Vars) -> Option<Vec<u8>> {
    let directory = vars.user_directory("XDG_CACHE_HOME", ".cache")?;
    let path = directory.join("key");
    if !path.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(&directory).ok()?;
        let mut draft = tempfile::NamedTempFile::new_in(&directory).ok()?;
        draft.write_all(random::id().ok()?.as_bytes()).ok()?;
        // Another node may have come first.
        let _ = draft.persist_noclobber(&path);
    }
    fs::metadata(&path).ok().filter(|file| file.uid() == geteuid().as_raw() && file.mode() & 0o077 == 0)?;
    fs::read(path).ok().filter(|key| !key.is_empty())
}
