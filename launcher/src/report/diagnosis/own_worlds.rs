//! The `torch.distributed` worlds that ranks have made for themselves, as with `mp.spawn`.

use std::collections::BTreeMap;

use rsrun_proto::job::GroupMember;

use super::ranks::{SeenRank, named};

/// Larger sizes are taken for a mistake.
const MAX_SIZE: u32 = 1 << 20;

pub struct SpawnedWorld<'a> {
    /// The job's ranks that have made it, as in `rank 0 (node1)`.
    pub owners: String,
    pub ranks: Vec<SeenRank<'a>>,
}

/// One for all, if the processes' numbers fit together. Otherwise each of the job's ranks has made its own.
pub fn all<'a>(ranks: &[SeenRank<'a>]) -> Vec<SpawnedWorld<'a>> {
    let owners: Vec<&SeenRank> = ranks.iter().filter(|rank| !members_of(rank).is_empty()).collect();
    match world_of(&owners) {
        Some(world) => vec![world],
        None => owners.chunks(1).filter_map(world_of).collect(),
    }
}

fn members_of<'a>(rank: &SeenRank<'a>) -> &'a [GroupMember] {
    rank.seen.map_or(&[], |seen| &seen.members)
}

fn world_of<'a>(owners: &[&SeenRank<'a>]) -> Option<SpawnedWorld<'a>> {
    let first = owners.first()?;
    let size = Some(members_of(first).first()?.size).filter(|&size| size <= MAX_SIZE)?;
    let mut found = BTreeMap::new();
    for owner in owners {
        for member in members_of(owner) {
            let is_new = found.insert(member.rank, owner.in_own_world(member.rank, Some(member))).is_none();
            if !is_new || member.size != size {
                return None;
            }
        }
    }
    let ranks = (0..size).map(|number| found.remove(&number).unwrap_or_else(|| first.in_own_world(number, None)));
    Some(SpawnedWorld { owners: named(owners), ranks: ranks.collect() })
}
