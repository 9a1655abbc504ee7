//! Joins the ranks of a job through its c10d store, as PyTorch's `env://` does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::job_store::variable;
use crate::{Group, JobStore, Result, UniqueId};

static GROUPS_JOINED: AtomicU64 = AtomicU64::new(0);

impl Group {
    /// Joins all ranks of the job that rsrun or torchrun has started. `timeout` is that of [`Group::join`].
    pub fn join_job(timeout: Option<Duration>) -> Result<Group> {
        let rank = variable("RANK")?;
        let ranks = variable("WORLD_SIZE")?;
        let store = JobStore::connect(timeout)?;
        let key = format!("rank 0's id for group {}", GROUPS_JOINED.fetch_add(1, Ordering::Relaxed));
        if rank == 0 {
            store.set(&key, &UniqueId::new()?.0)?;
        }
        Group::join(&store.get(&key)?.try_into()?, rank, ranks, timeout)
    }
}
