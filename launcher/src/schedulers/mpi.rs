//! The launchers of MPI programs.

use anyhow::{Result, ensure};

use super::task::{Contact, Task, joined, pair};
use super::{NodeSet, RankInfo, allocation_without_srun, slurm};
use crate::config::values::RankCount;
use crate::os::hostlist;
use crate::os::vars::Vars;

pub fn open_mpi(vars: &Vars) -> Result<Option<Task>> {
    let Some(world) = pair(vars, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? else { return Ok(None) };
    let local = pair(vars, "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")?.unwrap_or((0, 1));
    let node_count = vars.number("OMPI_MCA_orte_num_nodes")?;
    // Only daemons get this list, so it is missing on mpirun's own host, which comes first in it and may run no rank.
    let mut hosts = match vars.text("OMPI_MCA_orte_node_regex").and_then(hostlist::from_open_mpi) {
        Some(mut hosts) if node_count.is_some_and(|used| hosts.len() > used as usize) && !vars.has("SLURM_JOB_ID") => {
            hosts.split_off(1)
        }
        Some(hosts) => hosts,
        None => vec!["127.0.0.1".into()],
    };
    if hosts.len() == 1 {
        hosts
            .extend(vars.text("SLURM_JOB_NODELIST").and_then(|list| hostlist::expand(list).ok()).into_iter().flatten());
    }
    let key = joined(vars, &["PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"]);
    let task = Task::new("Open MPI", key, world, local, hosts)?;
    Ok(Some(Task { node_count: node_count.or(task.node_count), ..task }))
}

fn with_pmi(task: Task, vars: &Vars) -> Result<Option<Task>> {
    let contact = vars.number("PMI_FD")?.map_or(task.contact, |descriptor| Contact::Pmi { descriptor });
    Ok(Some(Task { contact, ..task }))
}

/// The process manager of MPICH and Intel MPI. Slurm's PMI sets `PMI_RANK` too, but no local rank.
pub fn hydra(vars: &Vars) -> Result<Option<Task>> {
    let Some((world, local)) =
        pair(vars, "PMI_RANK", "PMI_SIZE")?.zip(pair(vars, "MPI_LOCALRANKID", "MPI_LOCALNRANKS")?)
    else {
        return Ok(None);
    };
    ensure!(
        world.1 == 1 || vars.has("PMI_FD"),
        "mpiexec has set no PMI_FD, which is rsrun's only way to find the other ranks"
    );
    let name = if vars.has("I_MPI_HYDRA_UUID") { "Intel MPI" } else { "MPICH" };
    with_pmi(Task::new(name, String::new(), world, local, Vec::new())?, vars)
}

pub fn pals(vars: &Vars) -> Result<Option<Task>> {
    let Some(rank) = vars.number("PALS_RANKID")?.filter(|_| !slurm::has_set_pals_variables(vars)) else {
        return Ok(None);
    };
    let hosts = scheduler_hosts(vars)?;
    let local = pair(vars, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")?
        .or(pair(vars, "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")?)
        .unwrap_or((0, 1));
    let size = vars.number("PMI_SIZE")?.unwrap_or(local.1.saturating_mul(hosts.len() as u32));
    ensure!(size > 0, "Cray PALS does not say how many ranks there are: neither PMI_SIZE nor PBS_NODEFILE is set");
    Task::new("Cray PALS", joined(vars, &["PALS_APID", "PBS_JOBID"]), (rank, size), local, hosts).map(Some)
}

pub fn jsrun(vars: &Vars) -> Result<Option<Task>> {
    let Some(world) = pair(vars, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")? else { return Ok(None) };
    let local =
        (vars.number("JSM_NAMESPACE_LOCAL_RANK")?.unwrap_or(0), vars.number("JSM_NAMESPACE_LOCAL_SIZE")?.unwrap_or(0));
    Task::new("jsrun", joined(vars, &["LSB_JOBID", "PMIX_NAMESPACE"]), world, local, scheduler_hosts(vars)?).map(Some)
}

pub fn flux(vars: &Vars) -> Result<Option<Task>> {
    let Some(world) = pair(vars, "FLUX_TASK_RANK", "FLUX_JOB_SIZE")? else { return Ok(None) };
    let nodes = vars.number::<u32>("FLUX_JOB_NNODES")?.unwrap_or(1).max(1);
    let local = (vars.number("FLUX_TASK_LOCAL_ID")?.unwrap_or(0), world.1.div_ceil(nodes));
    let task = Task::new("Flux", joined(vars, &["FLUX_JOB_ID"]), world, local, Vec::new())?;
    with_pmi(
        Task {
            node_count: Some(nodes),
            has_even_layout: world.1 % nodes == 0,
            ranks_if_alone: RankCount::PerGpuOrOne,
            ..task
        },
        vars,
    )
}

/// Whether a program that this process starts could join the launcher's other tasks in `MPI_Init`.
pub fn offers_mpi_world(vars: &Vars) -> bool {
    ["PMI_FD", "PMIX_RANK", "PALS_RANKID"].iter().any(|name| vars.has(name))
}

fn scheduler_hosts(vars: &Vars) -> Result<Vec<String>> {
    Ok(allocation_without_srun(vars)?.map(NodeSet::into_hosts).unwrap_or_default())
}

/// The true values of those that the launcher has set.
pub fn rank_variables(rank: &RankInfo, inherited: &Vars) -> Vec<(&'static str, String)> {
    let world_size = rank.assignment.world_size();
    let local_size = rank.assignment.node_ranks.len() as u32;
    let values = [
        ("OMPI_COMM_WORLD_RANK", rank.global),
        ("OMPI_COMM_WORLD_SIZE", world_size),
        ("OMPI_COMM_WORLD_LOCAL_RANK", rank.local),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size),
        ("PMI_RANK", rank.global),
        ("PMI_SIZE", world_size),
        ("MPI_LOCALRANKID", rank.local),
        ("MPI_LOCALNRANKS", local_size),
    ];
    values.into_iter().filter(|(name, _)| inherited.has(name)).map(|(name, value)| (name, value.to_string())).collect()
}
