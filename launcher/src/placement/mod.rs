//! Decides from the flags and the environment what this rsrun is: an agent with a place in a job, or the head that
//! starts the agents. Then, for an agent, how many ranks it runs, on which GPUs and CPUs, and over which networks.

mod by_hand;
pub mod claims;
pub mod gpu_choice;
mod gpu_view;
pub mod network;
pub mod node;
pub mod node_choice;
mod node_filter;
pub mod notes;
pub mod slots;
mod under_launcher;

use anyhow::{Context, Result, ensure};
use rsrun_proto::job::NodeRange;

use crate::config::values::RankCount;
use crate::config::{Options, RendezvousBackend};
use crate::os::hostlist;
use crate::os::vars::Vars;
use crate::schedulers::Task;
use crate::schedulers::host_slots::HostSlots;
use crate::schedulers::slurm::Allocation;
use crate::schedulers::{self, NodeSet, allocated_hosts, stable_hash};

use node_choice::NodeChoice;

const ONE_NODE: NodeRange = NodeRange { min: 1, max: 1 };

#[derive(Debug, PartialEq)]
pub enum Role {
    Agent(Box<Placement>),
    Head(NodeSet),
}

#[derive(Debug, PartialEq)]
pub struct Placement {
    /// How many agents the job has. Unless they share machines, that is its nodes.
    pub agents: NodeRange,
    /// The nodes' names in order, where the launcher lists them.
    pub hosts: Vec<String>,
    /// This node's name in the list of a head that has reached it by that name.
    pub listed_as: Option<String>,
    /// The hosts that a platform has given the job for itself, even if torchrun's flags then form it.
    pub platform_hosts: Vec<String>,
    /// This agent's place among the agents.
    pub position: Option<u32>,
    pub ranks: RankCount,
    /// The agents on one machine make up one node.
    pub shares_machine: bool,
    /// How many machines they must then be on, if this agent cannot tell.
    pub machines: Option<u32>,
    pub first_local_rank: u32,
    /// The launcher has shown this agent's rank the GPUs that are its own, and no others.
    pub has_own_gpus: bool,
    /// The launcher has started several tasks on this node, and each runs one rank.
    pub is_one_of_local_tasks: bool,
    pub is_on_one_machine: bool,
    pub discovery: Discovery,
    /// What only this job's agents say of themselves.
    pub job: String,
    /// No job on other nodes says the same, so the name is safe to use in the shared home directory.
    pub job_is_unique: bool,
    pub run_id: String,
    /// Who gave us the nodes, as in "Slurm job 4711".
    pub origin: Option<String>,
    /// All agents were started together and write to the same output. So no other will come, and one speaks for all.
    pub started_together: bool,
    /// The allocation has no other node, so an elastic job starts without a last call.
    pub awaits_no_others: bool,
    /// How settings that are at odds were read, for the user.
    pub remark: Option<String>,
}

/// How the agents find each other.
#[derive(Debug, PartialEq)]
pub enum Discovery {
    /// There are no others. Port 0 is a free one.
    Alone { host: Option<String>, port: u16 },
    /// The coordinator is on one of the hosts, and on the first of the ports that it found free.
    Search {
        hosts: Vec<String>,
        ports: Vec<u16>,
        /// If this is not known, an agent on the host coordinates if it gets the port.
        coordinates: Option<bool>,
        /// The user named the host, so the ranks are told that name too.
        named: bool,
    },
    /// The first agent listens, and the head passes on where.
    ThroughHead { port: u16 },
    /// The same through MPICH's process manager, on this descriptor.
    ThroughPmi { descriptor: i32, port: u16, is_first: bool },
}

/// `task` is what [`schedulers::innermost`] has found. `fresh_id` is for a job whose agents need not agree on one.
pub fn resolve(
    options: &Options,
    vars: &Vars,
    task: Option<&Task>,
    choice: &NodeChoice,
    fresh_id: &str,
) -> Result<Role> {
    let offered = nodes_on_offer(options, vars, task)?;
    let launchers_share = task.map(|task| task.ranks_if_alone);
    let platform_hosts = task.filter(|task| !task.shares_output).map(Task::hosts).unwrap_or_default();
    let task = task.filter(|task| task.size > 1 && !is_overridden(task, options));
    if options.hosts.is_some() || options.hostfile.is_some() {
        let node_set = narrow(offered.expect("the options name hosts"), choice, options)?;
        if let Some(Task { launcher, size, .. }) = task {
            anyhow::bail!(
                "{launcher} has started {size} copies of rsrun, and each would start the job on {}",
                node_set.origin
            );
        }
        return Ok(Role::Head(node_set));
    }
    if let Some(placement) = task.map(|task| under_launcher::placement(options, vars, task)).transpose()?.flatten() {
        return Ok(Role::Agent(Box::new(Placement { platform_hosts, ..placement })));
    }
    let allocation = Allocation::read(vars);
    let stays_here = names_loopback(options);
    let mut own_share =
        offered.as_ref().map(|node_set| node_set.hosts[0].1).or(allocation.as_ref().map(Allocation::ranks_here));
    let origin =
        offered.as_ref().map(|node_set| node_set.origin.clone()).or(allocation.as_ref().map(Allocation::origin));
    let mut nodes = options.nnodes.unwrap_or(ONE_NODE);
    if let Some(node_set) = offered.filter(|node_set| !is_started_by_hand(options, node_set)) {
        let node_set = narrow(node_set, choice, options)?;
        let has_left_this_node = allocated_hosts(vars).first() != Some(&node_set.hosts[0].0);
        own_share = Some(node_set.hosts[0].1);
        nodes = node_set.nodes;
        ensure!(
            options.node_rank.is_none_or(|node_rank| node_rank == 0 && nodes == ONE_NODE),
            "--node-rank is for one node of several, but this rsrun would start the whole job in {}\n\
             hint: drop --node-rank; or, if you start rsrun on each node, give their number as --nnodes",
            node_set.origin
        );
        if node_set.hosts.len() > 1
            || has_left_this_node
            || allocation.is_some_and(|allocation| !allocation.is_on_a_node)
        {
            return Ok(Role::Head(node_set));
        }
    }
    let own_share = own_share.or(launchers_share).filter(|_| !stays_here).unwrap_or(RankCount::Exactly(1));
    let placement = by_hand::placement(options, nodes, options.nproc_per_node.unwrap_or(own_share), fresh_id)?;
    Ok(Role::Agent(Box::new(Placement {
        origin,
        platform_hosts,
        awaits_no_others: nodes.min == 1 && allocated_hosts(vars).len() == 1,
        ..placement
    })))
}

/// The nodes of the host list or the allocation, unless this rsrun is to run just where it is.
fn nodes_on_offer(options: &Options, vars: &Vars, task: Option<&Task>) -> Result<Option<NodeSet>> {
    // A launcher has put this process where it is, so it is not the one to start others.
    let is_a_task = task.is_some_and(|task| task.shares_output);
    let offered = match (hosts_from_options(options)?, Allocation::read(vars)) {
        (Some(listed), _) => Some(listed),
        _ if options.standalone || is_a_task || names_loopback(options) => None,
        (_, Some(allocation)) => Some(allocation.whole()?),
        (_, None) => schedulers::allocation_without_srun(vars)?,
    };
    offered.map(|node_set| node_filter::apply(node_set, options)).transpose()
}

/// The same, if this rsrun is the one to choose among them.
pub fn nodes_to_choose_from(options: &Options, vars: &Vars, task: Option<&Task>) -> Result<Option<NodeSet>> {
    let is_placed = task.is_some_and(|task| task.size > 1 && !is_overridden(task, options));
    let offered = nodes_on_offer(options, vars, task)?;
    Ok(offered.filter(|node_set| !is_placed && !is_started_by_hand(options, node_set)))
}

/// On a platform, a script that passes torchrun's flags means them, as Kubeflow's `PET_` variables do.
fn is_overridden(task: &Task, options: &Options) -> bool {
    let names_its_own_nodes = |nodes: NodeRange| nodes.max == 1 || named_endpoint(options).0.is_some();
    !task.shares_output && (options.standalone || options.nnodes.is_some_and(names_its_own_nodes))
}

fn hosts_from_options(options: &Options) -> Result<Option<NodeSet>> {
    let mut slots = HostSlots::default();
    let origin = match (&options.hosts, &options.hostfile) {
        (Some(list), _) => {
            hostlist::terms(list).try_for_each(|term| slots.add(term, None)).context("--hosts")?;
            "--hosts".into()
        }
        (None, Some(path)) => {
            slots.add_file(path)?;
            path.display().to_string()
        }
        (None, None) => return Ok(None),
    };
    slots.into_node_set(origin).map(Some)
}

/// The hosts on which the launcher, the platform or the scheduler says that the job's agents are.
pub fn listed_hosts(placement: &Placement, vars: &Vars) -> Vec<String> {
    let told = [&placement.platform_hosts, &placement.hosts].into_iter().find(|hosts| !hosts.is_empty());
    told.map_or_else(|| allocated_hosts(vars), Vec::clone)
}

/// Under torchrun, such a line runs where it is started, whatever the allocation holds.
fn names_loopback(options: &Options) -> bool {
    named_endpoint(options).0.is_some_and(|host| is_loopback(&host))
}

/// `--node-rank`, if there is such a place. torchrun's c10d rendezvous does not read the flag, so any value runs there.
fn node_rank(options: &Options, nodes: u32) -> Option<u32> {
    options.node_rank.filter(|&node_rank| node_rank < nodes || options.rdzv_backend == RendezvousBackend::Static)
}

/// Whether the flags say that the user starts the other nodes' agents.
fn is_started_by_hand(options: &Options, offered: &NodeSet) -> bool {
    let wanted = options.nnodes.map_or(1, |nodes| nodes.max) as usize;
    wanted > 1 && options.node_rank.is_some() || wanted > offered.hosts.len() && named_endpoint(options).0.is_some()
}

/// Applies `--nnodes` and `--nproc-per-node` to the nodes on offer.
fn narrow(mut node_set: NodeSet, choice: &NodeChoice, options: &Options) -> Result<NodeSet> {
    if !choice.nodes.is_empty() {
        node_set.keep(&choice.nodes);
        node_set.overlaps = choice.overlaps;
    }
    if let Some(nodes) = options.nnodes {
        let offered = node_set.hosts.len() as u32;
        ensure!(nodes.min <= offered, "--nnodes is {nodes}, but {} has only {offered}", node_set.origin);
        node_set.nodes = NodeRange { min: nodes.min, max: nodes.max.min(offered) };
        // With restarts, the others wait as spares.
        node_set.hosts.truncate(if options.max_restarts > 0 { usize::MAX } else { nodes.max as usize });
    }
    for (_, ranks) in &mut node_set.hosts {
        *ranks = options.nproc_per_node.unwrap_or(*ranks);
    }
    Ok(node_set)
}

impl Placement {
    /// One of `agents`, with a node to itself.
    fn new(
        agents: NodeRange,
        position: Option<u32>,
        ranks: RankCount,
        discovery: Discovery,
        run_id: &str,
    ) -> Placement {
        Placement {
            agents,
            hosts: Vec::new(),
            listed_as: None,
            platform_hosts: Vec::new(),
            position,
            ranks,
            shares_machine: false,
            machines: None,
            first_local_rank: 0,
            has_own_gpus: false,
            is_one_of_local_tasks: false,
            is_on_one_machine: agents.max == 1,
            discovery,
            job: format!("--rdzv-id {run_id}"),
            job_is_unique: false,
            run_id: run_id.into(),
            origin: None,
            started_together: false,
            awaits_no_others: false,
            remark: None,
        }
    }

    /// Of an agent that a head has started. `job` is unique.
    pub fn under_head(
        options: &Options,
        node: u32,
        nodes: NodeRange,
        has_spares: bool,
        ranks: RankCount,
        job: &str,
    ) -> Placement {
        let port = named_endpoint(options).1.unwrap_or(0);
        let is_alone = nodes.max == 1 && !has_spares;
        let discovery = match named_discovery(options, job, true) {
            Some(named) => named,
            None if is_alone => Discovery::Alone { host: None, port },
            None => Discovery::ThroughHead { port },
        };
        let placement = Placement::new(nodes, Some(node), ranks, discovery, options.rdzv_id.as_deref().unwrap_or(job));
        Placement { job: job.into(), started_together: true, is_on_one_machine: is_alone, ..placement }
    }
}

fn named_endpoint(options: &Options) -> (Option<String>, Option<u16>) {
    match &options.rdzv_endpoint.host {
        _ if options.standalone => (None, None),
        Some(host) => (Some(host.clone()), options.rdzv_endpoint.port),
        None => (options.master_addr.clone(), options.master_port),
    }
}

/// Discovery at the host that the user named, for agents that were started together. Loopback means no host.
fn named_discovery(options: &Options, job: &str, is_first_on_machine: bool) -> Option<Discovery> {
    let (host, port) = named_endpoint(options);
    let ports = match port.filter(|&port| port != 0) {
        Some(port) => vec![port],
        None => [default_port(options)].into_iter().chain(ports_of(job)).collect(),
    };
    let coordinates = if is_first_on_machine { options.rdzv_conf.is_host } else { Some(false) };
    host.filter(|host| !is_loopback(host)).map(|host| Discovery::Search {
        hosts: vec![host],
        ports,
        coordinates,
        named: true,
    })
}

fn default_port(options: &Options) -> u16 {
    match options.rdzv_backend {
        RendezvousBackend::Static => 29500,
        RendezvousBackend::C10d => 29400,
    }
}

/// Ports that all agents of a job can work out, below the range that the kernel hands out.
fn ports_of(job: &str) -> impl Iterator<Item = u16> {
    (0..8).map(move |attempt| 20_000 + (stable_hash(&format!("{job} {attempt}")) % 9000) as u16)
}

pub fn is_loopback(host: &str) -> bool {
    ["localhost", "localhost.localdomain"].iter().any(|name| host.eq_ignore_ascii_case(name))
        || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
