//! Slurm. This file reads and writes its variables, and the others run its commands.

pub mod requeue;
pub mod sbatch;
pub mod scontrol;
pub mod squeue;
pub mod srun;

use anyhow::{Context, Result, ensure};
use rsrun_proto::job::Assignment;

use super::{Contact, NodeSet, Spawner, Task};
use super::{GpuRequest, RankInfo, StepPart};
use crate::config::values::RankCount;
use crate::os::gpus;
use crate::os::hostlist::{self, MAX_NODES};
use crate::os::vars::Vars;

/// Step ids from here up stand for the batch script, `salloc`'s interactive shell and the like.
const FIRST_SPECIAL_STEP: u32 = 0xFFFF_FFF0;

/// What a message about too few GPUs should show, of those that are set.
pub const GPU_SETTINGS: [&str; 10] = [
    "SLURM_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_NTASKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
];

pub struct Allocation<'a> {
    vars: &'a Vars,
    job_id: &'a str,
    /// The shell of `salloc` is usually not on one of the nodes.
    pub is_on_a_node: bool,
}

impl<'a> Allocation<'a> {
    pub fn read(vars: &'a Vars) -> Option<Allocation<'a>> {
        // `salloc` gives a heterogeneous job's variables only by component.
        let job_id = vars
            .text("SLURM_JOB_ID_HET_GROUP_0")
            .or(vars.text("SLURM_JOB_ID").filter(|_| vars.has("SLURM_JOB_NODELIST")))?;
        Some(Allocation { vars, job_id, is_on_a_node: vars.has("SLURMD_NODENAME") })
    }

    pub fn origin(&self) -> String {
        format!("Slurm job {}", self.job_id)
    }

    /// All nodes of the job, in all its components.
    pub fn whole(&self) -> Result<NodeSet> {
        let suffixes = match self.vars.number::<u8>("SLURM_HET_SIZE")? {
            Some(components) => (0..components).map(|component| format!("_HET_GROUP_{component}")).collect(),
            None => vec![String::new()],
        };
        let mut hosts = Vec::new();
        let mut parts = Vec::new();
        for suffix in suffixes {
            let name = |stem: &str| format!("SLURM_{stem}{suffix}");
            // Unless tasks were asked for, the list only counts CPUs.
            let asked = ["NTASKS", "NTASKS_PER_NODE"].iter().any(|stem| self.vars.has(&name(stem)));
            let counts = Some(name("TASKS_PER_NODE")).filter(|counts| asked && self.vars.has(counts));
            let layout = layout(self.vars, &name("JOB_NODELIST"), counts.as_deref())?;
            let total = self.vars.text(&name("GPUS")).map(String::from);
            let per_task = gpus_per_task(self.vars, &suffix).filter(|_| asked || total.is_none());
            let tasks_per_gpu = self.vars.number::<u32>(&name("NTASKS_PER_GPU"))?.filter(|&tasks| tasks > 0);
            let is_implied = total.is_none() && !self.vars.has(&name("GPUS_PER_NODE"));
            let implied = self.vars.number::<u32>(&name("NTASKS"))?.zip(tasks_per_gpu).filter(|_| is_implied);
            let total = total.or(implied.map(|(tasks, each)| tasks.div_ceil(each).to_string()));
            // Slurm spreads a total of GPUs without regard to its list of tasks, so the ranks follow the GPUs.
            let tasks = layout.iter().map(|(_, tasks)| *tasks).fold(0, u32::saturating_add);
            let has_gpu_for_each = per_task.is_none() && total.as_deref().and_then(count_gpus) == Some(tasks);
            let by_gpus = has_gpu_for_each || layout.iter().all(|(_, tasks)| *tasks == 1);
            let gpus = per_task.map(GpuRequest::PerTask).or(total.map(GpuRequest::Total));
            parts.push(StepPart { tasks: layout.iter().map(|(_, tasks)| *tasks).collect(), gpus });
            hosts.extend(
                layout.into_iter().map(|(host, tasks)| {
                    (host, if by_gpus { RankCount::PerGpuOrOne } else { RankCount::Exactly(tasks) })
                }),
            );
        }
        NodeSet::new(self.origin(), hosts, Spawner::Srun(parts))
    }

    /// For a job of this node alone.
    pub fn ranks_here(&self) -> RankCount {
        let whole = self.whole().ok().filter(|_| step_id(self.vars).is_none());
        whole.map_or(RankCount::PerGpuOrOne, |node_set| node_set.hosts[0].1)
    }
}

/// Of a job with one component, as its list of nodes has them.
fn requested_tasks(vars: &Vars) -> Option<u32> {
    let counts = expand_counts(vars.text("SLURM_TASKS_PER_NODE").filter(|_| !vars.has("SLURM_HET_SIZE"))?)?;
    counts.into_iter().try_fold(0, u32::checked_add)
}

/// A note, if the total number of tasks and that for each node disagree. `started` is how many srun has started.
pub fn task_count_conflict(vars: &Vars, started: Option<u32>) -> Option<String> {
    let number = |name| vars.number::<u32>(name).ok().flatten();
    let tasks = number("SLURM_NTASKS")?;
    let per_node = number("SLURM_NTASKS_PER_NODE")?;
    let used = started.or_else(|| requested_tasks(vars))?;
    // With a total, Slurm takes the number for each node as a maximum.
    (tasks < per_node || used != tasks).then(|| {
        let winner = if used == tasks { "SLURM_NTASKS" } else { "SLURM_NTASKS_PER_NODE" };
        format!(
            "SLURM_NTASKS={tasks} and SLURM_NTASKS_PER_NODE={per_node} disagree; rsrun follows {winner}, as Slurm's \
             list of tasks does\nhint: give only one of --ntasks and --ntasks-per-node"
        )
    })
}

pub fn job_id(vars: &Vars) -> Option<&str> {
    vars.text("SLURM_JOB_ID")
}

pub fn node_name(vars: &Vars) -> Option<&str> {
    vars.text("SLURMD_NODENAME")
}

/// How often the job has been requeued.
pub fn requeues(vars: &Vars) -> u32 {
    vars.number("SLURM_RESTART_COUNT").ok().flatten().unwrap_or(0)
}

pub fn cluster_name(vars: &Vars) -> Option<&str> {
    vars.text("SLURM_CLUSTER_NAME")
}

pub fn task_number(vars: &Vars) -> Result<u32> {
    vars.number("SLURM_PROCID")?.context("SLURM_PROCID is not set")
}

/// The numbers of the step's tasks on this node.
pub fn tasks_on_node(vars: &Vars) -> Option<Vec<u32>> {
    vars.text("SLURM_GTIDS")?.split(',').map(|task| task.parse().ok()).collect()
}

/// What srun would have set if it had started each rank as a task.
pub fn rank_variables(rank: &RankInfo, inherited: &Vars) -> Vec<(&'static str, String)> {
    if job_id(inherited).is_none() {
        return Vec::new();
    }
    let assignment = rank.assignment;
    let node_ranks: Vec<String> = assignment.node_ranks.iter().map(u32::to_string).collect();
    let most = assignment.layout.iter().map(|(ranks, _)| *ranks).max().unwrap_or(1);
    let facts: [(&[&str], String); 8] = [
        (&["SLURM_PROCID"], rank.global.to_string()),
        (&["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], assignment.world_size().to_string()),
        (&["SLURM_LOCALID"], rank.local.to_string()),
        (&["SLURM_GTIDS"], node_ranks.join(",")),
        (&["SLURM_NODEID"], assignment.node_rank.to_string()),
        (&["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], assignment.node_count().to_string()),
        (&["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], format_counts(&assignment.layout)),
        (&["SLURM_NTASKS_PER_NODE"], most.to_string()),
    ];
    facts.iter().flat_map(|(names, value)| names.iter().map(|name| (*name, value.clone()))).collect()
}

fn step_id(vars: &Vars) -> Option<u32> {
    vars.text("SLURM_STEP_ID")?.parse().ok().filter(|&id| id < FIRST_SPECIAL_STEP)
}

/// The nodes in the variable `list`, with their numbers of tasks from the variable `counts`, or else one each.
fn layout(vars: &Vars, list: &str, counts: Option<&str>) -> Result<Vec<(String, u32)>> {
    let hosts =
        hostlist::expand(vars.text(list).with_context(|| format!("{list} is not set"))?).context(list.to_string())?;
    let Some(counts) = counts else { return Ok(hosts.into_iter().map(|host| (host, 1)).collect()) };
    let text = vars.text(counts).unwrap_or_default();
    let tasks = expand_counts(text).filter(|tasks| tasks.len() == hosts.len());
    Ok(hosts.into_iter().zip(tasks.with_context(|| format!("{counts}={text} does not fit {list}"))?).collect())
}

/// The batch script has `SLURM_PROCID` too, but only a task has a step.
pub fn task(vars: &Vars) -> Result<Option<Task>> {
    let (Some(step), Some(job), Some(rank)) = (step_id(vars), vars.text("SLURM_JOB_ID"), vars.number("SLURM_PROCID")?)
    else {
        return Ok(None);
    };
    // In the shell of `srun --pty bash`, what the user types runs in the first task only.
    let is_the_task_itself = |pid: u32| pid == vars.owner();
    if vars.has("SLURM_PTY_PORT") && rank == 0 && !vars.number("SLURM_TASK_PID")?.is_some_and(is_the_task_itself) {
        return Ok(None);
    }
    let layout = layout(vars, "SLURM_STEP_NODELIST", Some("SLURM_STEP_TASKS_PER_NODE"))?;
    let node = vars.number("SLURM_NODEID")?.unwrap_or(0);
    let local_rank = vars.number("SLURM_LOCALID")?.unwrap_or(0);
    ensure!(node < layout.len(), "SLURM_NODEID={node} is beyond SLURM_STEP_NODELIST");
    let size = layout.iter().fold(0u32, |size, (_, tasks)| size.saturating_add(*tasks));
    // Each component of a heterogeneous job has an id of its own.
    let job = vars.text("SLURM_JOB_ID_HET_GROUP_0").unwrap_or(job);
    let [cluster, restarts] =
        ["SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT"].map(|name| vars.text(name).unwrap_or_default());
    let key = format!("job {job} step {step} {cluster} {restarts}");
    let runs = Assignment::layout_of(&layout, |(_, tasks)| *tasks);
    let visible = gpus::listed(vars).map_or(0, |ids| ids.len());
    let on_node = vars.number("SLURM_GPUS_ON_NODE")?.unwrap_or(0);
    Ok(Some(Task {
        origin: format!("Slurm job {job}"),
        run_id: format!("{job}.{step}"),
        node_count: Some(layout.len() as u32),
        node_index: node as u32,
        has_even_layout: runs.len() == 1,
        layout_text: format_counts(&runs[..runs.len().min(6)]),
        layout_option: " (--ntasks-per-node)",
        ranks_if_alone: RankCount::PerGpuOrOne,
        has_own_gpus: visible > 0 && (is_bound_per_task(vars) || visible * layout[node].1 as usize <= on_node),
        // Rank 0 need not be on the first node, but every task knows which node that is.
        contact: Contact::Hosts { hosts: vec![layout[0].0.clone()], coordinates: node == 0 && local_rank == 0 },
        layout: Some(layout.clone()),
        ..Task::new("srun", key, (rank, size), (local_rank, layout[node].1), Vec::new())?
    }))
}

/// As `--gpus-per-task` takes it. From Slurm 23.11 on, it is only one entry in a list such as `cpu=8,gres/gpu:a100=2`.
fn gpus_per_task(vars: &Vars, component: &str) -> Option<String> {
    if let Some(request) = vars.text(&format!("SLURM_GPUS_PER_TASK{component}")) {
        return Some(request.into());
    }
    let entries = vars.text(&format!("SLURM_TRES_PER_TASK{component}"))?.split(',');
    let request = |entry: &str| {
        let rest = entry.strip_prefix("gres")?.strip_prefix(['/', ':'])?.strip_prefix("gpu")?;
        Some(rest.strip_prefix([':', '='])?.replace('=', ":"))
    };
    let requests: Vec<String> = entries.filter_map(request).collect();
    (!requests.is_empty()).then(|| requests.join(","))
}

fn is_bound_per_task(vars: &Vars) -> bool {
    let bindings = ["SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"].map(|name| vars.text(name));
    bindings.into_iter().flatten().next().is_some_and(|binding| binding.contains("per_task"))
}

pub fn has_assigned_gpus(vars: &Vars) -> bool {
    vars.number::<u32>("SLURM_GPUS_ON_NODE").is_ok_and(|gpus| gpus > Some(0))
}

/// If the job has asked for several.
pub fn tasks_per_gpu(vars: &Vars) -> Option<u32> {
    vars.number("SLURM_NTASKS_PER_GPU").ok()?.filter(|&tasks| tasks > 1)
}

/// How many CPUs the job has asked for to go with each rank, if it has.
pub fn cpus_per_rank(vars: &Vars, ranks_are_tasks: bool) -> Option<u32> {
    let number = |name| vars.number(name).ok().flatten();
    number("SLURM_CPUS_PER_TASK").filter(|_| ranks_are_tasks).or(number("SLURM_CPUS_PER_GPU"))
}

/// Whether Slurm's plug-in for Cray's MPI has set the variables of Cray's own launcher.
pub fn has_set_pals_variables(vars: &Vars) -> bool {
    let step = job_id(vars).zip(vars.text("SLURM_STEP_ID")).map(|(job, step)| format!("{job}.{step}"));
    step.is_some() && step.as_deref() == vars.text("PALS_APID")
}

/// What the job's variables say, for a shell that is not on the node.
pub fn gpus_per_node(vars: &Vars) -> Option<u32> {
    let per_node = ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"].into_iter().find_map(|name| vars.text(name));
    count_gpus(&per_node.map(String::from).or(gpus_per_task(vars, ""))?).filter(|&gpus| gpus > 0)
}

/// Of a request such as `a100:2,h100:1`.
fn count_gpus(request: &str) -> Option<u32> {
    request.split(',').try_fold(0u32, |sum, kind| sum.checked_add(kind.rsplit(':').next()?.parse().ok()?))
}

/// Reads Slurm's lists of counts: `2(x3),1` is 2, 2, 2, 1.
fn expand_counts(list: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for run in list.split(',') {
        let (count, repeats) = run.strip_suffix(')').map_or(Some((run, "1")), |run| run.split_once("(x"))?;
        let repeats = repeats.parse().ok().filter(|&repeats: &usize| repeats <= MAX_NODES as usize - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, repeats));
    }
    Some(counts)
}

/// Writes such a list from runs of (count, repeats).
fn format_counts(runs: &[(u32, u32)]) -> String {
    let runs = runs
        .iter()
        .map(|&(count, repeats)| if repeats == 1 { count.to_string() } else { format!("{count}(x{repeats})") });
    runs.collect::<Vec<_>>().join(",")
}
