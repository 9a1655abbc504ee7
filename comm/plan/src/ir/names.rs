//! What files and commands call the collectives.

use crate::Collective;

/// By MSCCL's original names.
pub(crate) fn collectives(root: usize) -> [(&'static str, Collective); 8] {
    [
        ("allreduce", Collective::AllReduce),
        ("allgather", Collective::AllGather),
        ("reduce_scatter", Collective::ReduceScatter),
        ("alltoall", Collective::AllToAll),
        ("reduce", Collective::Reduce { root }),
        ("broadcast", Collective::Broadcast { root }),
        ("gather", Collective::Gather { root }),
        ("scatter", Collective::Scatter { root }),
    ]
}

pub fn collective_name(collective: Collective) -> &'static str {
    let mut known = collectives(collective.root().unwrap_or(0)).into_iter();
    known.find(|(_, each)| *each == collective).expect("all are listed").0
}

/// The dialects differ in their underscores.
pub fn collective_named(name: &str, root: usize) -> Result<Collective, String> {
    let plain = |name: &str| name.replace(['_', '-'], "").to_lowercase();
    let found = collectives(root).into_iter().find(|(known, _)| plain(known) == plain(name));
    let choices = collectives(root).map(|(known, _)| known).join(", ");
    found.map(|(_, collective)| collective).ok_or_else(|| format!("the collective {name:?} is not one of {choices}"))
}
