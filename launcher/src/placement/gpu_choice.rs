//! Narrows the GPUs that an agent's ranks see: to those that the user has picked, and to those that are free.

use anyhow::{Context, Result, bail, ensure};

use super::claims::{GpuClaim, Others};
use super::node_choice::behind;
use super::{Placement, slots};
use crate::config::Options;
use crate::config::values::RankCount;
use crate::os::gpus;
use crate::os::vars::Vars;
use crate::output::OutputSink;
use crate::schedulers::slurm;

fn show_only(ids: &[String], vars: &mut Vars) {
    for name in gpus::variables_to_narrow(vars) {
        vars.set(name, ids.join(","));
    }
}

/// Applies what `--include` or `--exclude` says of this host's GPUs.
pub fn apply_filter(placement: &mut Placement, options: &Options, vars: &mut Vars) -> Result<()> {
    let Some(filter) = options.include.as_ref().or(options.exclude.as_ref()) else { return Ok(()) };
    let host = hostname::get()?.to_string_lossy().into_owned();
    let names = [placement.listed_as.as_deref(), slurm::node_name(vars), Some(&host), Some("localhost")];
    let picked = match (names.into_iter().flatten().find_map(|name| filter.slots_of(name)), options.include.is_some()) {
        (Some([]), true) | (None, false) => return Ok(()),
        (Some([]), false) | (None, true) => bail!("--include or --exclude leaves out {host}, where rsrun was started"),
        (Some(slots), true) => slots.to_vec(),
        (Some(excluded), false) => {
            let rest = |slots| (0..slots).filter(|slot| !excluded.contains(slot));
            match placement.ranks {
                // The head has counted them from the host file.
                RankCount::Exactly(ranks) if placement.listed_as.is_some() => {
                    rest(u32::MAX).take(ranks as usize).collect()
                }
                _ => rest(gpus::visible(vars)?.len() as u32).collect::<Vec<_>>(),
            }
        }
    };
    ensure!(!picked.is_empty(), "--exclude leaves no GPU of {host}");
    let listed = gpus::listed(vars);
    let id_of = |&slot: &u32| match &listed {
        Some(ids) => {
            ids.get(slot as usize).cloned().with_context(|| format!("{host} has no GPU {slot}: it shows {}", ids.len()))
        }
        None => Ok(slot.to_string()),
    };
    show_only(&picked.iter().map(id_of).collect::<Result<Vec<_>>>()?, vars);
    if options.nproc_per_node.is_none() && !placement.is_one_of_local_tasks {
        placement.ranks = RankCount::Exactly(picked.len() as u32);
    }
    Ok(())
}

/// Settles the number of ranks. Returns the GPUs to choose from and how many it takes, unless the job takes none.
fn demand(placement: &mut Placement, options: &Options, vars: &mut Vars) -> Result<Option<(Vec<String>, usize)>> {
    if !options.takes_own_gpus() || placement.has_own_gpus {
        return Ok(None);
    }
    let ids: Vec<String> = gpus::visible(vars)?.iter().map(|gpu| gpu.id.clone()).collect();
    let each = options.gpus_per_rank.unwrap_or(u32::from(!ids.is_empty()));
    let ranks = slots::count(placement.ranks, vars)?;
    let ranks = match placement.ranks {
        RankCount::Exactly(_) | RankCount::PerCpu => ranks,
        _ => ranks.min((ids.len() as u32).checked_div(each).unwrap_or(1)).max(1),
    };
    placement.ranks = RankCount::Exactly(ranks);
    placement.has_own_gpus = placement.is_one_of_local_tasks;
    let wanted = ranks as usize * each as usize;
    ensure!(
        wanted <= ids.len(),
        "the job needs {wanted} GPUs on each node, {each} for each rank, but {} are visible",
        ids.len()
    );
    if wanted == 0 && options.gpus_per_rank.is_some() {
        show_only(&[], vars);
    }
    Ok((wanted > 0).then_some((ids, wanted)))
}

/// For a dry run.
pub fn take_first(placement: &mut Placement, options: &Options, vars: &mut Vars) -> Result<()> {
    if let Some((ids, wanted)) = demand(placement, options, vars)? {
        show_only(&ids[..wanted], vars);
    }
    Ok(())
}

/// Waits for them if need be.
pub async fn take_free(
    placement: &mut Placement,
    options: &Options,
    vars: &mut Vars,
    sink: &dyn OutputSink,
) -> Result<Option<GpuClaim>> {
    let Some((ids, wanted)) = demand(placement, options, vars)? else { return Ok(None) };
    let host = hostname::get()?.to_string_lossy().into_owned();
    let owner = claimant(placement, options, vars);
    let job = owner.1.clone();
    let mut has_spoken = false;
    let choose = |others: &Others| {
        let ours = ids.iter().filter(|id| others.holders_of(id).any(|holder| holder.job == job)).count();
        ensure!(
            ours + wanted <= ids.len(),
            "{host} has {} GPUs, but the job needs more: {ours} are taken, and this part of it wants {wanted}\n\
             hint: a role that needs none takes `gpus-per-rank: 0`, and `share-gpus: true` lets ranks share them",
            ids.len()
        );
        let free = ids.iter().filter(|id| others.holders_of(id).next().is_none());
        let free: Vec<_> = free.take(wanted).map(|id| (id.clone(), 1)).collect();
        // A job that has some of its GPUs would hold them for ever behind one that waits for them.
        let is_due = free.len() == wanted && (others.ahead == 0 || ours > 0);
        if !is_due && !std::mem::replace(&mut has_spoken, true) {
            sink.say(&format!(
                "rsrun: waiting for {wanted} of the {} GPUs of {host} to be free{}",
                ids.len(),
                behind(others)
            ));
        }
        Ok(is_due.then_some(free))
    };
    let claim = GpuClaim::take(owner, vars, choose).await?;
    show_only(&claim.names(), vars);
    Ok(Some(claim))
}

/// For a job that has not asked for GPUs of its own. Its ranks are taken to use the first ones.
pub async fn note_use(
    placement: &Placement,
    ranks: usize,
    options: &Options,
    vars: &Vars,
    sink: &dyn OutputSink,
) -> Option<GpuClaim> {
    let is_spare = placement.position >= Some(placement.agents.max);
    if options.takes_own_gpus() || options.builtin.is_some() || placement.has_own_gpus || is_spare {
        return None;
    }
    let all =
        gpus::listed(vars).or_else(|| Some((0..gpus::count_by_device_files()?).map(|id| id.to_string()).collect()))?;
    let used: Vec<String> = all.into_iter().skip(placement.first_local_rank as usize).take(ranks).collect();
    let owner = claimant(placement, options, vars);
    let job = owner.1.clone();
    let choose = |others: &Others| {
        let rival = |id| others.holders_of(id).find(|holder| holder.job != job);
        let shared: Vec<&str> = used.iter().map(String::as_str).filter(|id| rival(id).is_some()).collect();
        if let Some(other) = shared.first().and_then(|id| rival(id)).filter(|_| !options.share_gpus) {
            sink.say(&format!(
                "rsrun: on {}, this job shares GPU {} with another rsrun of yours (pid {})\n\
                 hint: --gpus-per-rank 1 gives each job GPUs of its own",
                hostname::get()?.display(),
                shared.join(","),
                other.pid
            ));
        }
        Ok(Some(used.iter().map(|id| (id.clone(), 1)).collect()))
    };
    GpuClaim::take(owner, vars, choose).await.ok()
}

/// Each Slurm job has GPUs of its own, which it may number from 0.
fn claimant(placement: &Placement, options: &Options, vars: &Vars) -> (String, String, u32) {
    let scope = format!("GPUs {}", slurm::job_id(vars).filter(|_| slurm::has_assigned_gpus(vars)).unwrap_or_default());
    match &options.parent {
        Some(parent) => (scope, parent.directory.display().to_string(), parent.pid),
        None => (scope, placement.job.clone(), vars.owner()),
    }
}
