//! What the allocation shows to be a likely mistake. Each may also be meant, so it is said at once and stops nothing.

use super::launchers::Task;
use super::slurm::{self, Allocation};
use super::{Role, allocated_hosts, names_loopback};
use crate::cli::Options;
use crate::vars::Vars;

pub fn of(options: &Options, vars: &Vars, task: Option<&Task>, role: &Role) -> Vec<String> {
    let task = task.filter(|task| task.shares_output);
    if task.is_some_and(|task| task.rank != 0) {
        return Vec::new();
    }
    missing_nodes(options, vars, task, role).into_iter().chain(task_counts(options, vars, task)).collect()
}

/// For an agent that waits for others which nothing in the allocation is known to start.
fn missing_nodes(options: &Options, vars: &Vars, task: Option<&Task>, role: &Role) -> Option<String> {
    let Role::Agent(place) = role else { return None };
    if place.started_together || !place.platform_hosts.is_empty() || place.agents.max == 1 || place.awaits_no_others {
        return None;
    }
    let (origin, nnodes, allocated) = (place.origin.as_ref()?, place.agents, allocated_hosts(vars).len() as u32);
    if names_loopback(options) {
        return (allocated >= nnodes.max).then(|| {
            format!(
                "--nnodes is {nnodes}, but the other nodes of {origin} cannot reach a loopback endpoint\n\
                 hint: drop the endpoint, and rsrun starts and joins the nodes itself"
            )
        });
    }
    if (1..nnodes.min).contains(&allocated) {
        return Some(format!(
            "--nnodes is {nnodes}, but {origin} has only {allocated}, so this waits for nodes from elsewhere\n\
             hint: if there are none, lower --nnodes or ask for more nodes"
        ));
    }
    let launcher = if Allocation::read(vars).is_some() { "srun" } else { "mpiexec" };
    (task.is_none() && allocated > 1 && place.position.unwrap_or(0) == 0).then(|| {
        format!(
            "this line starts only one of {nnodes} nodes, and waits for rsrun to be started on the others of {origin}\n\
             hint: unless your script does that, put {launcher} before it; or drop --node-rank and the endpoint, and \
             rsrun starts them itself"
        )
    })
}

fn task_counts(options: &Options, vars: &Vars, task: Option<&Task>) -> Option<String> {
    let number = |name| vars.number::<u32>(name).ok().flatten();
    let (tasks, per_node) = (number("SLURM_NTASKS")?, number("SLURM_NTASKS_PER_NODE")?);
    let is_decided_elsewhere = options.nproc_per_node.is_some()
        || options.hosts.is_some()
        || options.hostfile.is_some()
        || names_loopback(options)
        || task.is_some_and(|task| task.layout.is_none());
    let used = task.map(|task| task.size).or_else(|| slurm::requested_tasks(vars))?;
    // With a total, Slurm takes the number for each node as a maximum.
    (!is_decided_elsewhere && (tasks < per_node || used != tasks)).then(|| {
        let winner = if used == tasks { "SLURM_NTASKS" } else { "SLURM_NTASKS_PER_NODE" };
        format!(
            "SLURM_NTASKS={tasks} and SLURM_NTASKS_PER_NODE={per_node} disagree; rsrun follows {winner}, as Slurm's \
             list of tasks does\nhint: give only one of --ntasks and --ntasks-per-node"
        )
    })
}
