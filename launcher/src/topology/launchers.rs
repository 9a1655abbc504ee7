//! Reads the variables of the launcher that started this process.
//!
//! Launchers nest, and the outer ones' variables stay set and wrong. So all facts come from one launcher: the first
//! in [`innermost`]'s list that is present.

use anyhow::{Context, Result, ensure};

use super::{hosts, named_endpoint, slurm};
use crate::cli::Options;
use crate::cli::values::{MAX_NODES, RankCount};
use crate::hostlist;
use crate::vars::Vars;

/// This process, as one of those that a launcher has started.
#[derive(Debug)]
pub struct Task {
    pub launcher: &'static str,
    pub origin: String,
    /// Equal in all tasks, and different in every other launch on the same first node.
    pub key: String,
    /// It also differs from that of launches on other nodes, which may share the home directory.
    pub key_is_unique: bool,
    pub run_id: String,
    pub rank: u32,
    pub size: u32,
    pub local_rank: u32,
    /// 0 if the launcher does not tell.
    pub local_size: u32,
    pub node_count: Option<u32>,
    /// The nodes with their numbers of tasks, in the launcher's order, if it tells.
    pub layout: Option<Vec<(String, u32)>>,
    /// This node's place in that list.
    pub node_index: u32,
    pub has_even_layout: bool,
    /// For messages: the tasks per node, and the option that sets them.
    pub layout_text: String,
    pub layout_option: &'static str,
    /// The default for a task that has a node to itself.
    pub ranks_if_alone: RankCount,
    pub has_own_gpus: bool,
    /// The launcher merges the tasks' output. A platform that runs containers keeps a log of each.
    pub shares_output: bool,
    pub contact: Contact,
}

#[derive(Debug)]
pub enum Contact {
    /// The coordinator is on one of these, which come with the likeliest first. There may be none to go by.
    Hosts {
        hosts: Vec<String>,
        coordinates: bool,
    },
    Endpoint {
        host: String,
        port: u16,
    },
    Pmi {
        descriptor: i32,
    },
}

impl Task {
    pub(super) fn new(
        launcher: &'static str,
        key: String,
        (rank, size): (u32, u32),
        local: (u32, u32),
        hosts: Vec<String>,
    ) -> Result<Task> {
        ensure!(rank < size && size <= 10 * MAX_NODES, "{launcher}'s variables say that this is rank {rank} of {size}");
        Ok(Task {
            launcher,
            origin: launcher.into(),
            run_id: format!("{:016x}", super::hash(&key)),
            key: format!("{launcher} {key}"),
            key_is_unique: true,
            rank,
            size,
            local_rank: local.0,
            local_size: local.1,
            node_count: (local.1 == size).then_some(1),
            layout: None,
            node_index: 0,
            has_even_layout: true,
            layout_text: local.1.to_string(),
            layout_option: "",
            ranks_if_alone: RankCount::Exactly(1),
            has_own_gpus: false,
            shares_output: true,
            contact: Contact::Hosts { hosts, coordinates: rank == 0 },
        })
    }

    /// A platform starts one container on each node, and lists them.
    fn on_platform(
        launcher: &'static str,
        key: &str,
        rank: u32,
        hosts: Vec<String>,
        gpus: Option<u32>,
    ) -> Result<Task> {
        let size = hosts.len() as u32;
        Ok(Task {
            node_count: Some(size),
            ranks_if_alone: gpus.map_or(RankCount::PerGpuOrOne, |gpus| RankCount::Exactly(gpus.max(1))),
            shares_output: false,
            key_is_unique: false,
            node_index: rank,
            layout: Some(hosts.iter().map(|host| (host.clone(), 1)).collect()),
            ..Task::new(launcher, key.into(), (rank, size), (0, 1), hosts.into_iter().take(1).collect())?
        })
    }

    /// In order, if the launcher lists them.
    pub(super) fn hosts(&self) -> Vec<String> {
        self.layout.iter().flatten().map(|(host, _)| host.clone()).collect()
    }

    /// On a platform, a script that passes torchrun's flags means them, as Kubeflow's `PET_` variables do.
    pub(super) fn is_overridden_by(&self, options: &Options) -> bool {
        !self.shares_output
            && (options.standalone
                || options.nnodes.is_some_and(|nodes| nodes.max == 1 || named_endpoint(options).0.is_some()))
    }
}

type Reader = fn(&Vars) -> Result<Option<Task>>;

pub fn innermost(vars: &Vars) -> Result<Option<Task>> {
    let readers: [Reader; 10] =
        [torchrun, open_mpi, hydra, pals, jsrun, flux, slurm::task, sagemaker, skypilot, torchrun_variables];
    readers.iter().find_map(|read| read(vars).transpose()).transpose()
}

fn pair(vars: &Vars, rank: &str, size: &str) -> Result<Option<(u32, u32)>> {
    Ok(vars.number(rank)?.zip(vars.number(size)?))
}

fn joined(vars: &Vars, names: &[&str]) -> String {
    names.iter().filter_map(|name| vars.text(name)).collect::<Vec<_>>().join(" ")
}

/// Its store has taken `MASTER_PORT`, so the agents meet on another port of that host.
fn torchrun(vars: &Vars) -> Result<Option<Task>> {
    let (Some(world), true) = (pair(vars, "RANK", "WORLD_SIZE")?, vars.has("TORCHELASTIC_RUN_ID")) else {
        return Ok(None);
    };
    let key = joined(vars, &["TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"]);
    let local = pair(vars, "LOCAL_RANK", "LOCAL_WORLD_SIZE")?.unwrap_or((0, 1));
    let master = vars.text("MASTER_ADDR").map(String::from).into_iter().collect();
    Ok(Some(Task {
        run_id: joined(vars, &["TORCHELASTIC_RUN_ID"]),
        key_is_unique: false,
        node_count: vars.number("GROUP_WORLD_SIZE")?,
        ..Task::new("torchrun", key, world, local, master)?
    }))
}

/// Set by hand, by a container hook, or for each pod by Kubeflow's PyTorchJob. A batch script often exports some
/// for its own use, so there they say nothing.
fn torchrun_variables(vars: &Vars) -> Result<Option<Task>> {
    let (Some(host), true) = (vars.text("MASTER_ADDR"), vars.has("RANK") && !vars.has("SLURM_JOB_NUM_NODES")) else {
        return Ok(None);
    };
    let Some((world, port)) = pair(vars, "RANK", "WORLD_SIZE")?.zip(vars.number("MASTER_PORT")?) else {
        return Ok(None);
    };
    let local_rank = vars.number("LOCAL_RANK")?;
    // With a local rank but no local size, all that is known is that this process is not meant to start others.
    let local =
        (local_rank.unwrap_or(0), vars.number("LOCAL_WORLD_SIZE")?.unwrap_or(if local_rank.is_some() { 0 } else { 1 }));
    Ok(Some(Task {
        contact: Contact::Endpoint { host: host.into(), port },
        node_count: if local.1 == 1 { Some(world.1) } else { None },
        shares_output: false,
        ..Task::new("RANK and WORLD_SIZE", port.to_string(), world, local, Vec::new())?
    }))
}

fn open_mpi(vars: &Vars) -> Result<Option<Task>> {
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
fn hydra(vars: &Vars) -> Result<Option<Task>> {
    let Some((world, local)) =
        pair(vars, "PMI_RANK", "PMI_SIZE")?.zip(pair(vars, "MPI_LOCALRANKID", "MPI_LOCALNRANKS")?)
    else {
        return Ok(None);
    };
    ensure!(
        world.1 == 1 || vars.has("PMI_FD"),
        "mpiexec has set no PMI_FD, which is rsrun's only way to find the other ranks"
    );
    with_pmi(Task::new("MPICH", String::new(), world, local, Vec::new())?, vars)
}

fn pals(vars: &Vars) -> Result<Option<Task>> {
    let Some(rank) = vars.number("PALS_RANKID")? else { return Ok(None) };
    let hosts = hosts::scheduler_hosts(vars)?;
    let local = pair(vars, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")?
        .or(pair(vars, "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")?)
        .unwrap_or((0, 1));
    let size = vars.number("PMI_SIZE")?.unwrap_or(local.1.saturating_mul(hosts.len() as u32));
    ensure!(size > 0, "Cray PALS does not say how many ranks there are: neither PMI_SIZE nor PBS_NODEFILE is set");
    Task::new("Cray PALS", joined(vars, &["PALS_APID", "PBS_JOBID"]), (rank, size), local, hosts).map(Some)
}

fn jsrun(vars: &Vars) -> Result<Option<Task>> {
    let Some(world) = pair(vars, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")? else { return Ok(None) };
    let local =
        (vars.number("JSM_NAMESPACE_LOCAL_RANK")?.unwrap_or(0), vars.number("JSM_NAMESPACE_LOCAL_SIZE")?.unwrap_or(0));
    Task::new("jsrun", joined(vars, &["LSB_JOBID", "PMIX_NAMESPACE"]), world, local, hosts::scheduler_hosts(vars)?)
        .map(Some)
}

fn flux(vars: &Vars) -> Result<Option<Task>> {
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

fn sagemaker(vars: &Vars) -> Result<Option<Task>> {
    let Some((list, own)) = vars.text("SM_HOSTS").zip(vars.text("SM_CURRENT_HOST")) else { return Ok(None) };
    let hosts: Vec<String> = serde_json::from_str(list).context("SM_HOSTS is not a JSON list of hosts")?;
    let rank =
        hosts.iter().position(|host| host == own).with_context(|| format!("SM_HOSTS lacks SM_CURRENT_HOST, {own}"))?;
    Task::on_platform(
        "SageMaker",
        &joined(vars, &["TRAINING_JOB_NAME"]),
        rank as u32,
        hosts,
        vars.number("SM_NUM_GPUS")?,
    )
    .map(Some)
}

fn skypilot(vars: &Vars) -> Result<Option<Task>> {
    let Some((list, rank)) = vars.text("SKYPILOT_NODE_IPS").zip(vars.number("SKYPILOT_NODE_RANK")?) else {
        return Ok(None);
    };
    let hosts = list.split_whitespace().map(String::from).collect();
    let gpus = vars.number("SKYPILOT_NUM_GPUS_PER_NODE")?;
    Task::on_platform("SkyPilot", &joined(vars, &["SKYPILOT_TASK_ID"]), rank, hosts, gpus).map(Some)
}
