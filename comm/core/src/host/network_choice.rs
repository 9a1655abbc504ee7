//! Decides between TCP and RDMA, by an all-reduce with a known answer over each. All ranks decide alike.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::collectives::Collectives;
use super::label::Label;
use super::plan_cache::PlanCache;
use super::subgroup::Subgroup;
use crate::transport::{Connections, Purpose, Rdma, RdmaWish, rdma};
use crate::{Call, Collective, DataType, ErrorKind, Result, abridged, log};

const TRIAL_WORDS: usize = 256 << 10;
/// The first also makes the links.
const TRIAL_ROUNDS: u32 = 4;

/// What a rank has found, or why RDMA will not do.
type RdmaProbe<T> = std::result::Result<T, String>;

pub fn choose(
    collectives: &mut Collectives,
    connections: &Arc<Connections>,
    gpu_path: impl FnOnce() -> Option<PathBuf>,
) -> Result<()> {
    let is_insisted_on = connections.rdma_wishes().any(|wish| wish == RdmaWish::Insisted);
    let is_unwanted = !is_insisted_on && connections.rdma_wishes().any(|wish| wish == RdmaWish::No);
    if connections.layout.nodes() == 1 || is_unwanted {
        return Ok(());
    }
    let calls = collectives.calls();
    let files = collectives.plan_cache.take_files();
    let finding = hold_trial(collectives, connections, gpu_path(), is_insisted_on)?;
    match finding {
        Ok(Some(over_rdma)) => *collectives = over_rdma,
        Ok(None) => rdma::stop_trying(),
        Err(reason) if is_insisted_on => {
            return Err(ErrorKind::System.because(format!("RSRUN_TRANSPORT=rdma cannot be met, because {reason}")));
        }
        Err(reason) => {
            static WARNING: Once = Once::new();
            log::warn_once(&WARNING, connections.rank, &format!("the ranks use TCP and not RDMA, because {reason}"));
            rdma::stop_trying();
        }
    }
    collectives.set_calls(calls);
    collectives.plan_cache = PlanCache::new(Subgroup::of_all(connections), files);
    Ok(())
}

/// Returns what runs collectives over RDMA, unless TCP is faster.
fn hold_trial(
    over_tcp: &mut Collectives,
    connections: &Arc<Connections>,
    gpu_path: Option<PathBuf>,
    is_insisted_on: bool,
) -> Result<RdmaProbe<Option<Collectives>>> {
    let rank = connections.rank;
    let layout = &connections.layout;
    let is_neighbour = |other: &usize| layout.node_of(*other) == layout.node_of(rank);
    let distant_ranks = (0..layout.ranks()).filter(|other| !is_neighbour(other)).count();
    let opened =
        rdma::open(gpu_path.as_deref(), (0..rank).filter(is_neighbour).count(), distant_ranks).map(|network| {
            let rdma = Rdma { network, is_insisted_on, is_chosen: false.into(), first_setback: Default::default() };
            connections.rdma.get_or_init(|| rdma)
        });
    if let Err(reason) = pool(over_tcp, opened.as_ref().map(|_| ()).map_err(|error| error.message.clone()))? {
        return Ok(Err(reason));
    }
    let rdma = opened?;
    let mut over_rdma = Collectives::new(connections.clone(), Purpose::CollectivesOverRdma, Vec::new());
    let rdma_time = time_sums(&mut over_rdma, connections)?.ok_or("a sum over RDMA was wrong".to_string());
    let tcp_time = if is_insisted_on { None } else { time_sums(over_tcp, connections)? };
    let rdma_time = rdma.first_setback.get().cloned().map_or(rdma_time, Err);
    let times = match pool(over_tcp, rdma_time.map(|rdma_time| [rdma_time, tcp_time.unwrap_or_default()]))? {
        Ok(times) => times,
        Err(reason) => return Ok(Err(reason)),
    };
    let mean = |which: usize| times.iter().map(|its| its[which]).sum::<Duration>() / times.len() as u32;
    let is_chosen = is_insisted_on || mean(0) < mean(1);
    rdma.is_chosen.store(is_chosen, Ordering::Relaxed);
    log::info(|| {
        let ports = rdma.network.describe();
        let choice =
            if is_chosen { format!("RDMA through {ports}") } else { format!("TCP, which is faster than {ports}") };
        let comparison = if is_insisted_on { String::new() } else { format!(", and {:?} over TCP", mean(1)) };
        format!("rank {rank} uses {choice}; a sum of 1 MiB takes {:?} over RDMA{comparison}", mean(0))
    });
    Ok(Ok(is_chosen.then_some(over_rdma)))
}

/// Every rank's value, or else the first rank's reason.
fn pool<T>(collectives: &mut Collectives, own: RdmaProbe<T>) -> Result<RdmaProbe<Vec<T>>>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    let findings = collectives.share(&own.map_err(|reason| abridged(&reason)))?;
    let named = |(rank, finding): (usize, RdmaProbe<T>)| finding.map_err(|reason| format!("on rank {rank}, {reason}"));
    Ok(findings.into_iter().enumerate().map(named).collect())
}

/// The time of the quickest, or `None` if one was wrong.
fn time_sums(collectives: &mut Collectives, connections: &Connections) -> Result<Option<Duration>> {
    let (rank, ranks) = (connections.rank as u32, connections.layout.ranks() as u32);
    let sum_of_factors = (1..=ranks).fold(0, u32::wrapping_add);
    let mut times = Vec::new();
    for round in 0..TRIAL_ROUNDS {
        let word = |index: usize, factor: u32| (index as u32 + round).wrapping_mul(0x9E37_79B1).wrapping_mul(factor);
        let mut words: Vec<u32> = (0..TRIAL_WORDS).map(|index| word(index, rank + 1)).collect();
        let buffer = words.as_mut_ptr() as usize;
        let call =
            Call { data_type: DataType::U32, ..Call::on_bytes(Collective::AllReduce, buffer, buffer, TRIAL_WORDS) };
        let start = Instant::now();
        // SAFETY: it is in place, on that many words.
        unsafe { collectives.run_untraced(&call, Label::of_call(&call), None) }?;
        let time = start.elapsed();
        let is_right = words.iter().enumerate().all(|(index, &sum)| sum == word(index, sum_of_factors));
        times.push(is_right.then_some(time));
    }
    Ok(times.into_iter().min().flatten())
}
