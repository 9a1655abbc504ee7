//! `--dry-run`: what a launch would do, worked out without starting or contacting anything.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use rsrun_proto::job::Assignment;
use rsrun_proto::job::network::Interface;
use serde::Serialize;

use super::roles;
use crate::bundle;
use crate::config::values::RankCount;
use crate::config::{self, Options, Setting};
use crate::os::vars::Vars;
use crate::os::{gpus, hostlist};
use crate::placement::node::Node;
use crate::placement::node_choice::NodeChoice;
use crate::placement::slots::{self, LocalRank, Slot};
use crate::placement::{self, Discovery, Placement, Role, gpu_choice};
use crate::rank::command;
use crate::rank::environment::{Environment, FROM_LOGS, FROM_NETWORK, FROM_STORE};
use crate::report::counted;
use crate::schedulers::{self, NodeSet, Task, slurm};

const FORMAT_VERSION: u32 = 1;
/// Of the inherited variables, those that bear on a distributed job.
const RELEVANT: [&str; 11] =
    ["NCCL_", "GLOO_", "TP_SOCKET", "FI_", "UCX_", "CUDA_", "HIP_", "ROCR_", "ZE_", "OMP_", "TORCH_"];
const SECRET: [&str; 4] = ["TOKEN", "SECRET", "PASSWORD", "_KEY"];
const MADE_UP_ID: &str = "(made up at launch)";

#[derive(Serialize)]
struct DryRun {
    version: u32,
    world_size: u32,
    nodes: Vec<PlannedNode>,
    /// Where the nodes come from.
    origin: Option<String>,
    started_by: String,
    profile: String,
    /// What cannot be known without starting the job, and what stands in for it.
    notes: Vec<String>,
    /// The rank that the rest is about.
    rank: u32,
    command: Vec<String>,
    variables: BTreeMap<String, Variable>,
}

#[derive(Serialize, Clone)]
struct PlannedNode {
    /// `None` if the launcher does not tell.
    host: Option<String>,
    ranks: u32,
}

#[derive(Serialize)]
struct Variable {
    /// `None` if it is chosen at launch.
    value: Option<String>,
    source: String,
}

pub fn run(options: &Options, inherited: &Vars) -> Result<i32> {
    let text = if !options.job_file_role.is_empty() {
        of_roles(options, inherited)?
    } else if options.json {
        serde_json::to_string_pretty(&plan(options, inherited)?)? + "\n"
    } else {
        render(&plan(options, inherited)?)?
    };
    Ok(std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()).map(|()| 0)?)
}

fn of_roles(options: &Options, inherited: &Vars) -> Result<String> {
    let mut plans = serde_json::Map::new();
    let mut texts = Vec::new();
    for role in roles::plan::without_starting(options, inherited)? {
        let plan = plan(&config::parse_launch(&role.arguments, inherited)?, inherited)?;
        texts.push(format!("role {}\n{}", role.spec.name, render(&plan)?));
        plans.insert(role.spec.name, serde_json::to_value(plan)?);
    }
    let json = serde_json::json!({ "version": FORMAT_VERSION, "roles": plans });
    Ok(if options.json { serde_json::to_string_pretty(&json)? + "\n" } else { texts.join("\n") })
}

fn plan(options: &Options, inherited: &Vars) -> Result<DryRun> {
    let mut vars = options.with_env(inherited);
    let task = schedulers::innermost(inherited)?;
    let mut role = placement::resolve(options, &vars, task.as_ref(), &NodeChoice::of_parent(options), MADE_UP_ID)?;
    let shown = gpus::listed(&vars);
    if let Role::Agent(placement) = &mut role {
        gpu_choice::apply_filter(placement, options, &mut vars)?;
        gpu_choice::take_first(placement, options, &mut vars)?;
    }
    let vars = &vars;
    let narrowed = gpus::listed(vars).filter(|ids| Some(ids) != shown.as_ref());
    let narrowed = narrowed
        .map(|ids| Setting::new(gpus::visibility_variable(vars), ids.join(","), "the GPUs picked, if they are free"));
    let mut notes = placement::notes::of(options, vars, task.as_ref(), &role);
    let (placement, nodes, here, started_by, node);
    match role {
        Role::Head(mut node_set) => {
            let spares: Vec<String> =
                node_set.hosts.drain(node_set.nodes.max as usize..).map(|(host, _)| host).collect();
            if !spares.is_empty() {
                notes.push(format!("spares: {}", hostlist::summarize(&spares)));
            }
            nodes = launched_nodes(&node_set, vars, &mut notes);
            here = 0;
            started_by = format!("rsrun, through {}", node_set.spawner.name());
            let first = Placement::under_head(
                options,
                0,
                node_set.nodes,
                !spares.is_empty(),
                RankCount::Exactly(nodes[0].ranks),
                MADE_UP_ID,
            );
            placement = Placement { origin: Some(node_set.origin), ..first };
            notes.push(
                "the profile and the variables are worked out on this machine, which need not be like the nodes".into(),
            );
            let slots = (0..nodes[0].ranks)
                .map(|_| Slot { local_rank: LocalRank::PlaceOnNode, gpu: None, cpus: None })
                .collect();
            node = Node { slots, ..Node::from_settings(options, &mut vars.clone())? };
        }
        Role::Agent(own) => {
            placement = *own;
            node = Node::inspect(options, &placement, vars)?;
            let task = task
                .as_ref()
                .filter(|task| placement.origin.as_ref() == Some(&task.origin) && placement.agents.max > 1);
            (nodes, here) = joined_nodes(&placement, task, slots::count(placement.ranks, vars)?, &mut notes)?;
            started_by = task.map_or("rsrun on each node", |task| task.launcher).into();
            notes.extend(placement.remark.iter().chain(&node.remarks).cloned());
        }
    }

    let assignment = assignment(&placement, &nodes, here, &node, vars);
    let environment = Environment {
        options,
        inherited: vars,
        node: &node,
        run_id: &placement.run_id,
        assignment: &assignment,
        store_host: "",
        bundle: &bundle::likely_directory(vars),
    };
    let relevant = inherited.names().filter(|name| RELEVANT.iter().any(|prefix| name.starts_with(prefix)));
    let settings = relevant.map(|name| Setting::new(name, inherited.raw(name).unwrap_or_default(), "the environment"));
    let settings = settings
        .chain(node.nccl_conf.iter().cloned())
        .chain(options.env_settings())
        .chain(narrowed)
        .chain(environment.settings(0, None));
    let argv = command::argv(options, vars, assignment.first_local_rank());
    Ok(DryRun {
        version: FORMAT_VERSION,
        world_size: assignment.world_size(),
        origin: placement.origin.clone(),
        started_by,
        profile: format!("{} ({})", node.profile.name, node.profile.reason),
        notes,
        rank: assignment.first_rank,
        command: argv.iter().map(|word| word.to_string_lossy().into()).collect(),
        variables: settings
            .map(|setting| (setting.name.clone(), variable(setting, &placement.discovery, nodes.len())))
            .collect(),
        nodes,
    })
}

fn launched_nodes(node_set: &NodeSet, vars: &Vars, notes: &mut Vec<String>) -> Vec<PlannedNode> {
    let counts_itself = |ranks: &RankCount| !matches!(ranks, RankCount::Exactly(_) | RankCount::SlotsOrGpus(_));
    let guessed = node_set.hosts.iter().map(|(_, ranks)| *ranks).find(counts_itself);
    let by_slurm = guessed.filter(|ranks| *ranks != RankCount::PerCpu).and_then(|_| slurm::gpus_per_node(vars));
    let guess = by_slurm.or(guessed.and_then(|ranks| slots::count(ranks, vars).ok())).unwrap_or(1);
    notes.extend(guessed.map(|_| {
        format!("each node counts its own devices at launch; {} for each is an estimate", counted(guess, "rank"))
    }));
    let node = |(host, ranks): &(String, RankCount)| PlannedNode {
        host: Some(host.clone()),
        ranks: if counts_itself(ranks) { guess } else { slots::count(*ranks, vars).unwrap_or(guess) },
    };
    node_set.hosts.iter().map(node).collect()
}

/// Returns the nodes, and which of them is this one.
fn joined_nodes(
    placement: &Placement,
    task: Option<&Task>,
    own_ranks: u32,
    notes: &mut Vec<String>,
) -> Result<(Vec<PlannedNode>, usize)> {
    let agents = placement.agents.max;
    let position = placement.position.unwrap_or(0);
    if let Some((task, layout)) = task.and_then(|task| Some((task, task.layout.as_ref()?)))
        && (placement.shares_machine || layout.len() == agents as usize)
    {
        let nodes =
            layout.iter().map(|(host, tasks)| PlannedNode { host: Some(host.clone()), ranks: tasks * own_ranks });
        return Ok((nodes.collect(), if placement.shares_machine { task.node_index } else { position } as usize));
    }
    let per_node = task.filter(|_| placement.shares_machine).map_or(1, |task| task.local_size.max(task.local_rank + 1));
    let count = task
        .filter(|_| placement.shares_machine)
        .and_then(|task| task.node_count)
        .unwrap_or(agents.div_ceil(per_node))
        .max(1);
    let here = (position / per_node).min(count - 1);
    // The other agents are spread as evenly as they can be.
    let others = agents.saturating_sub(per_node);
    let other_nodes = count - 1;
    let share = |index: u32| PlannedNode {
        host: None,
        ranks: (others / other_nodes + u32::from(index < others % other_nodes)) * own_ranks,
    };
    let mut nodes: Vec<PlannedNode> = (0..other_nodes).map(share).collect();
    nodes.insert(
        here as usize,
        PlannedNode { host: Some(hostname::get()?.to_string_lossy().into()), ranks: per_node * own_ranks },
    );
    if count > 1 {
        notes.push(
            "the other nodes, and their order, are known only once they join; they are taken to be like this one"
                .into(),
        );
    }
    Ok((nodes, here as usize))
}

fn assignment(placement: &Placement, nodes: &[PlannedNode], here: usize, node: &Node, vars: &Vars) -> Assignment {
    let own_ranks = node.slots.len() as u32;
    let before: u32 = nodes[..here].iter().map(|node| node.ranks).sum();
    let first_rank =
        placement.position.filter(|_| placement.shares_machine).map_or(before, |position| position * own_ranks);
    let told = slurm::tasks_on_node(vars);
    let told = told.filter(|ranks| ranks.len() as u32 == nodes[here].ranks && ranks.contains(&first_rank));
    let first_on_node = first_rank.saturating_sub(placement.first_local_rank);
    let unknown = Interface { name: String::new(), ip: [0; 4].into(), quality: Default::default(), eligible: true };
    Assignment {
        attempt: 0,
        restarts: 0,
        node_rank: here as u32,
        first_rank,
        node_ranks: told.unwrap_or_else(|| (first_on_node..first_on_node + nodes[here].ranks).collect()),
        earlier_gpu_sharers: placement.first_local_rank,
        role_first_rank: first_rank,
        role_size: nodes.iter().map(|node| node.ranks).sum(),
        layout: Assignment::layout_of(nodes, |node| node.ranks),
        hosts: Vec::new(),
        store_host: String::new(),
        store_port: 0,
        token: 0,
        store_is_at_coordinator: true,
        network: (nodes.len() > 1).then_some(unknown),
        equal_interfaces: Vec::new(),
    }
}

fn variable(Setting { name, value, source }: Setting, discovery: &Discovery, nodes: usize) -> Variable {
    let (host, port) = match discovery {
        Discovery::Alone { host, port } => (host.clone().or(Some("127.0.0.1".into())), *port),
        Discovery::Search { hosts, ports, named, .. } => {
            (hosts.first().filter(|_| *named).cloned(), if ports.len() == 1 { ports[0] } else { 0 })
        }
        Discovery::ThroughHead { port } | Discovery::ThroughPmi { port, .. } => (None, *port),
    };
    let value = match source.as_str() {
        FROM_STORE if name.ends_with("MASTER_ADDR") => host,
        FROM_STORE => (port != 0).then(|| port.to_string()),
        FROM_LOGS => None,
        FROM_NETWORK if nodes > 1 => None,
        _ if value == MADE_UP_ID => None,
        _ if SECRET.iter().any(|word| name.to_uppercase().contains(word)) => Some("(not shown)".into()),
        _ => Some(value.to_string_lossy().into()),
    };
    Variable { value, source }
}

fn render(plan: &DryRun) -> Result<String> {
    let origin = plan.origin.as_ref().map(|origin| format!(" from {origin}")).unwrap_or_default();
    let mut text =
        format!("ranks: {}, nodes: {}{origin}, started by {}\n", plan.world_size, plan.nodes.len(), plan.started_by);
    for run in plan.nodes.chunk_by(|a, b| (a.ranks, a.host.is_some()) == (b.ranks, b.host.is_some())) {
        let hosts: Option<Vec<String>> = run.iter().map(|node| node.host.clone()).collect();
        let hosts = hosts.map_or_else(|| format!("({} not named yet)", run.len()), |hosts| hostlist::compress(&hosts));
        writeln!(text, "  {hosts}: {}{}", run[0].ranks, if run.len() > 1 { " each" } else { "" })?;
    }
    writeln!(text, "profile: {}", plan.profile)?;
    writeln!(text, "rank {} runs: {}", plan.rank, shlex::try_join(plan.command.iter().map(String::as_str))?)?;
    for (name, Variable { value, source }) in &plan.variables {
        let value = value.as_deref().map_or(Ok("(chosen at launch)".into()), shlex::try_quote)?;
        writeln!(text, "  {:52} # {source}", format!("{name}={value}"))?;
    }
    plan.notes.iter().try_for_each(|note| writeln!(text, "note: {note}"))?;
    Ok(text)
}
