//! An agent that another launcher has started, along with all the others.
//!
//! With one task on a node, that task starts the node's ranks. With several, each runs one.

use anyhow::{Result, bail, ensure};
use rsrun_proto::job::NodeRange;

use super::{
    Discovery, Placement, is_loopback, named_discovery, named_endpoint, names_loopback, node_rank, ports_of, slots,
};
use crate::config::Options;
use crate::config::values::RankCount;
use crate::os::vars::Vars;
use crate::schedulers::{Contact, Task};

/// `None` if the flags describe a job that is not just this launcher's tasks.
pub fn placement(options: &Options, vars: &Vars, task: &Task) -> Result<Option<Placement>> {
    let Task { launcher, size, local_size, .. } = task;
    let nnodes = options.nnodes;
    let admits = |count: u32| nnodes.is_none_or(|nodes| (nodes.min..=nodes.max).contains(&count));
    let is_alone_on_node = task.node_count.map_or(*local_size == 1, |nodes| nodes == *size);
    let nproc =
        options.nproc_per_node.filter(|_| !is_alone_on_node).map(|count| slots::count(count, vars)).transpose()?;
    let repeats_the_tasks = nproc == Some(*local_size) && task.has_even_layout;
    if options.standalone && !(repeats_the_tasks && local_size == size) {
        return Ok(None);
    }
    // Under torchrun each task is then a job of its own, provided that they do not clash on a port.
    let has_a_port_to_itself = is_alone_on_node || named_endpoint(options).1 == Some(0);
    if names_loopback(options) && nnodes.is_none_or(|nodes| nodes.max == 1) && has_a_port_to_itself {
        return Ok(None);
    }
    let has_spares = options.max_restarts > 0 && is_alone_on_node && nnodes.is_some_and(|nodes| nodes.max < *size);
    let tasks_are_nodes = (admits(*size) || has_spares) && (is_alone_on_node || nnodes.is_some());
    if !tasks_are_nodes && task.node_count.is_some_and(|nodes| !admits(nodes)) {
        if named_endpoint(options).0.is_some_and(|host| !is_loopback(&host))
            && nnodes.is_some_and(|nodes| nodes.min > *size)
        {
            return Ok(None);
        }
        let nnodes = nnodes.unwrap_or(NodeRange::exactly(1));
        let nodes = task.node_count.unwrap_or(1);
        bail!(
            "--nnodes is {nnodes}, but {launcher} has started rsrun on {nodes} nodes\n\
             hint: drop --nnodes; or, for a separate job on each node, give --standalone"
        );
    }

    let job = format!("{} {}", task.key, options.rdzv_id.as_deref().unwrap_or_default());
    let run_id = options.rdzv_id.as_deref().unwrap_or(&task.run_id);
    let discovery =
        named_discovery(options, &job, task.local_rank == 0).unwrap_or_else(|| own_discovery(options, task, &job));
    let ranks =
        options.nproc_per_node.unwrap_or(if is_alone_on_node { task.ranks_if_alone } else { RankCount::Exactly(1) });
    let placement = Placement {
        job: job.trim_end().into(),
        hosts: task.hosts(),
        job_is_unique: task.key_is_unique,
        origin: Some(task.origin.clone()),
        started_together: task.shares_output,
        is_on_one_machine: local_size == size,
        ..Placement::new(NodeRange::exactly(*size), Some(task.rank), ranks, discovery, run_id)
    };
    if tasks_are_nodes && (is_alone_on_node || nproc.is_some()) && (task.node_count.is_some() || nnodes.is_some()) {
        let position = node_rank(options, *size).unwrap_or(task.rank);
        ensure!(position < *size, "--node-rank {position} is out of range for the {size} nodes of {launcher}");
        let (min, max) = nnodes.map_or((*size, *size), |nodes| (nodes.min, nodes.max.min(*size)));
        return Ok(Some(Placement { agents: NodeRange { min, max }, position: Some(position), ..placement }));
    }

    let machines = nnodes
        .filter(|nodes| !tasks_are_nodes && task.node_count.is_none() && nodes.min == nodes.max)
        .map(|nodes| nodes.min);
    let placement = Placement { shares_machine: true, machines, first_local_rank: task.local_rank, ..placement };
    if is_alone_on_node {
        return Ok(Some(placement));
    }
    let remark = match nproc {
        // With one GPU for each task, `gpu` comes to 1.
        None => None,
        Some(1) if nnodes.is_none() || options.nproc_per_node != Some(RankCount::Exactly(1)) => None,
        Some(ranks) if repeats_the_tasks => Some(format!(
            "{launcher} starts {ranks} tasks per node and --nproc-per-node is {ranks}: running {ranks} ranks per node, one in each task"
        )),
        Some(ranks) => bail!(
            "{launcher} starts {} tasks per node{}, but --nproc-per-node is {ranks}\n\
             hint: start one task per node, or drop --nproc-per-node to run one rank in each task",
            task.layout_text,
            task.layout_option,
        ),
    };
    Ok(Some(Placement {
        ranks: RankCount::Exactly(1),
        has_own_gpus: task.has_own_gpus,
        is_one_of_local_tasks: true,
        remark,
        ..placement
    }))
}

fn own_discovery(options: &Options, task: &Task, job: &str) -> Discovery {
    let port = named_endpoint(options).1.filter(|&port| port != 0);
    let search = |hosts: &[String], port: Option<u16>, coordinates| {
        let hosts = if task.local_size == task.size { vec!["127.0.0.1".into()] } else { hosts.to_vec() };
        let ports = port.map_or_else(|| ports_of(job).collect(), |port| vec![port]);
        Discovery::Search { hosts, ports, coordinates: Some(coordinates), named: false }
    };
    match &task.contact {
        Contact::Hosts { hosts, coordinates } => search(hosts, port, *coordinates),
        Contact::Endpoint { host, port } => Discovery::Search {
            hosts: vec![host.clone()],
            ports: vec![*port],
            coordinates: Some(task.rank == 0),
            named: true,
        },
        Contact::Pmi { descriptor } => {
            Discovery::ThroughPmi { descriptor: *descriptor, port: port.unwrap_or(0), is_first: task.rank == 0 }
        }
    }
}
