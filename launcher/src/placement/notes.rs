//! What the allocation shows to be a likely mistake. Each may also be meant, so it is said at once and stops nothing.

use super::{Role, names_loopback};
use crate::config::Options;
use crate::os::vars::Vars;
use crate::schedulers::Task;
use crate::schedulers::allocated_hosts;
use crate::schedulers::slurm::{self, Allocation};

pub fn of(options: &Options, vars: &Vars, task: Option<&Task>, role: &Role) -> Vec<String> {
    let task = task.filter(|task| task.shares_output);
    if task.is_some_and(|task| task.rank != 0) {
        return Vec::new();
    }
    let notes = [missing_nodes(options, vars, task, role), task_counts(options, vars, task), lone_task(options, task)];
    notes.into_iter().flatten().collect()
}

fn lone_task(options: &Options, task: Option<&Task>) -> Option<String> {
    let launcher = task.filter(|task| !task.knows_its_place)?.launcher;
    (options.nnodes.is_none() && !options.standalone).then(|| {
        format!(
            "{launcher} does not tell its tasks of each other, so each runs a job of its own\n\
             hint: for one job, leave {launcher} out, and rsrun starts the nodes itself"
        )
    })
}

/// For an agent that waits for others which nothing in the allocation is known to start.
fn missing_nodes(options: &Options, vars: &Vars, task: Option<&Task>, role: &Role) -> Option<String> {
    let Role::Agent(placement) = role else { return None };
    if placement.started_together
        || !placement.platform_hosts.is_empty()
        || placement.agents.max == 1
        || placement.awaits_no_others
    {
        return None;
    }
    let origin = placement.origin.as_ref()?;
    let nnodes = placement.agents;
    let allocated = allocated_hosts(vars).len() as u32;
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
    (task.is_none() && allocated > 1 && placement.position.unwrap_or(0) == 0).then(|| {
        format!(
            "this line starts only one of {nnodes} nodes, and waits for rsrun to be started on the others of {origin}\n\
             hint: unless your script does that, put {launcher} before it; or drop --node-rank and the endpoint, and \
             rsrun starts them itself"
        )
    })
}

fn task_counts(options: &Options, vars: &Vars, task: Option<&Task>) -> Option<String> {
    let is_decided_elsewhere = options.nproc_per_node.is_some()
        || options.hosts.is_some()
        || options.hostfile.is_some()
        || names_loopback(options)
        || task.is_some_and(|task| task.layout.is_none());
    slurm::task_count_conflict(vars, task.map(|task| task.size)).filter(|_| !is_decided_elsewhere)
}
