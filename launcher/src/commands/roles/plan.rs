//! Shares the nodes out among a job file's roles, and works out the arguments of each role's rsrun.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::config::roles::{self, OF_ONE_ROLE, Parent, ROLE_FLAG, RoleSpec};
use crate::config::{self, Options};
use crate::os::vars::Vars;
use crate::placement;
use crate::schedulers::{self, NodeSet};

const THIS_MACHINE: &str = "127.0.0.1";

pub struct PlannedRole {
    pub spec: RoleSpec,
    /// Of its first node.
    pub address: String,
    pub arguments: Vec<OsString>,
}

/// The nodes that the roles may use, and how many of them they want.
pub fn demand(options: &Options, vars: &Vars) -> Result<Option<(NodeSet, usize)>> {
    let task = schedulers::innermost(vars)?;
    if let Some(task) = task.as_ref().filter(|task| task.size > 1) {
        anyhow::bail!(
            "{0} has started {1} copies of rsrun, and each would start every role\nhint: leave {0} out",
            task.launcher,
            task.size
        );
    }
    for name in OF_ONE_ROLE {
        let is_given = |argument: &&OsString| argument.to_string_lossy().starts_with(&format!("--{name}="));
        let is_shared = options.arguments.iter().take_while(|word| *word != "--").any(|word| is_given(&word));
        ensure!(!is_shared, "--{name} cannot be the same for all roles\nhint: give it in the role that it is for");
    }
    let Some(offered) = placement::nodes_to_choose_from(options, vars, task.as_ref())? else { return Ok(None) };
    let wanted: usize = node_counts(options, offered.hosts.len(), vars)?.iter().sum();
    Ok(Some((offered, wanted)))
}

pub fn without_starting(options: &Options, vars: &Vars) -> Result<Vec<PlannedRole>> {
    let nodes = demand(options, vars)?.map(|(offered, _)| offered.into_hosts()).unwrap_or_default();
    roles(options, &nodes, "JOB", Path::new(""), vars)
}

/// The roles take `nodes` in turn, and begin again with the first if there are too few. No nodes means this machine.
pub fn roles(
    options: &Options,
    nodes: &[String],
    job: &str,
    directory: &Path,
    vars: &Vars,
) -> Result<Vec<PlannedRole>> {
    let mut turns = (0..nodes.len()).cycle();
    let mut places = Vec::new();
    for (spec, count) in options.job_file_role.iter().zip(node_counts(options, nodes.len(), vars)?) {
        let mut indices: Vec<usize> = turns.by_ref().take(count).collect();
        indices.sort_unstable();
        let own = options_of(spec, options, vars)?;
        let hosts = match placement::nodes_to_choose_from(&own, vars, None)?.filter(|_| has_own_hosts(spec)) {
            Some(listed) => {
                listed.into_hosts().into_iter().take(own.nnodes.map_or(usize::MAX, |its| its.max as usize)).collect()
            }
            None => indices.iter().map(|&index| nodes[index].clone()).collect::<Vec<_>>(),
        };
        places.push((own, hosts));
    }
    let addresses = |hosts: &[String]| match hosts {
        [] => vec![THIS_MACHINE.to_string()],
        hosts => hosts.iter().map(|host| host.rsplit('@').next().unwrap_or(host).to_string()).collect(),
    };
    let mut shared = Vec::new();
    for (spec, (_, hosts)) in options.job_file_role.iter().zip(&places) {
        let addresses = addresses(hosts);
        shared.push(format!("--job-file-env={}={}", roles::variable(&spec.name, "ADDR"), addresses[0]));
        shared.push(format!("--job-file-env={}={}", roles::variable(&spec.name, "HOSTS"), addresses.join(",")));
    }
    let plan = |(index, (spec, (own, hosts))): (usize, (&RoleSpec, &(Options, Vec<String>)))| {
        let meets = |others: &[String]| addresses(others).iter().any(|host| addresses(hosts).contains(host));
        let shares_nodes = places.iter().enumerate().any(|(other, (_, its))| other != index && meets(its));
        let parent = Parent { pid: vars.owner(), directory: directory.into(), nodes: hosts.clone(), shares_nodes };
        let mut last: Vec<OsString> = shared.iter().map(Into::into).collect();
        last.push(format!("--role={}", spec.name).into());
        last.push(format!("--rdzv-id={}.{}", own.rdzv_id.as_deref().unwrap_or(job), spec.name).into());
        last.push(format!("--parent={}", serde_json::to_string(&parent)?).into());
        if own.nproc_per_node.is_none() && shares_nodes {
            last.push("--nproc-per-node=1".into());
        }
        for (flag, path) in [("--log-dir=", own.log_dir.as_ref().map(Path::new)), ("--trace=", own.trace.as_deref())] {
            if let Some(path) = path.filter(|path| *path != Path::new("/dev/null")) {
                last.push([flag.as_ref(), path.join(&spec.name).as_os_str()].join("".as_ref()));
            }
        }
        Ok(PlannedRole {
            spec: spec.clone(),
            address: addresses(hosts).remove(0),
            arguments: arguments(spec, options, last),
        })
    };
    options.job_file_role.iter().zip(&places).enumerate().map(plan).collect()
}

fn has_own_hosts(spec: &RoleSpec) -> bool {
    spec.flags.iter().any(|flag| flag.starts_with("--hosts=") || flag.starts_with("--hostfile="))
}

fn options_of(spec: &RoleSpec, options: &Options, vars: &Vars) -> Result<Options> {
    let own = config::parse_launch(&arguments(spec, options, Vec::new()), vars);
    own.map_err(|error| anyhow::anyhow!(error.to_string().trim_start_matches("error: ").trim_end().to_string()))
        .with_context(|| format!("role {}", spec.name))
}

/// How many of the `offered` nodes each role takes. Those that do not say share what the others leave.
fn node_counts(options: &Options, offered: usize, vars: &Vars) -> Result<Vec<usize>> {
    let mut asked = Vec::new();
    for spec in &options.job_file_role {
        let nodes = options_of(spec, options, vars)?.nnodes.filter(|_| !has_own_hosts(spec));
        let least = nodes.map_or(1, |nodes| nodes.min as usize);
        ensure!(least <= offered.max(1), "role {} wants {least} nodes, but the job has {}", spec.name, offered.max(1));
        asked.push(if has_own_hosts(spec) { Some(0) } else { nodes.map(|nodes| offered.min(nodes.max as usize)) });
    }
    let mut left = offered.saturating_sub(asked.iter().flatten().sum());
    let mut takers = asked.iter().filter(|count| count.is_none()).count();
    let mut share = || {
        let count = left.div_ceil(takers);
        left -= count;
        takers -= 1;
        count.max(1)
    };
    Ok(asked.into_iter().map(|count| count.unwrap_or_else(&mut share)).collect())
}

/// The role's flags come after those of the whole file and before the typed ones. Only the parent requeues.
fn arguments(spec: &RoleSpec, options: &Options, last: Vec<OsString>) -> Vec<OsString> {
    let is_role = |flag: &OsString| flag.to_string_lossy().starts_with(ROLE_FLAG);
    let flags =
        || options.arguments.iter().take_while(|word| *word != "--").filter(|flag| *flag != "--requeue").cloned();
    let mut arguments: Vec<OsString> = flags().take_while(|flag| !is_role(flag)).collect();
    arguments.extend(spec.flags.iter().map(Into::into));
    arguments.extend(flags().skip_while(|flag| !is_role(flag)).filter(|flag| !is_role(flag)));
    arguments.extend(last);
    arguments.push("--".into());
    match spec.command.is_empty() {
        true => arguments.extend(options.command.iter().cloned()),
        false => arguments.extend(spec.command.iter().map(Into::into)),
    }
    arguments
}
