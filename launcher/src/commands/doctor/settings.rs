//! Variables that harm a job, or no longer do what they did.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::Facts;
use super::findings::{Finding, check, difference, of_each};
use crate::os::vars::Vars;
use crate::placement::node::nccl_conf;

const REMOVE: &str = "remove it, unless it works around a known fault";
/// Each variable, the value that harms, and what that does.
const HARMFUL: [(&str, &str, &str); 8] = [
    ("CUDA_LAUNCH_BLOCKING", "1", "makes every kernel wait, and can deadlock collectives"),
    ("NCCL_P2P_DISABLE", "1", "keeps NCCL off NVLink"),
    ("NCCL_SHM_DISABLE", "1", "sends NCCL through the network within a node"),
    ("NCCL_IB_DISABLE", "1", "keeps NCCL off this node's RDMA devices"),
    ("NCCL_DEBUG", "TRACE", "logs every call"),
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", "adds a barrier to every collective"),
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", "lets a rank hang on after NCCL has failed"),
    ("TORCH_NCCL_BLOCKING_WAIT", "1", "makes the host wait for every collective"),
];
/// With what has replaced each.
const OBSOLETE: [(&str, &str); 7] = [
    ("NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    ("NCCL_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT"),
    ("NCCL_LL_THRESHOLD", "NCCL_PROTO"),
    ("NCCL_TREE_THRESHOLD", "NCCL_ALGO"),
    ("NCCL_MIN_NRINGS", "NCCL_MIN_NCHANNELS"),
    ("NCCL_MAX_NRINGS", "NCCL_MAX_NCHANNELS"),
    ("NCCL_IB_GDR_LEVEL", "NCCL_NET_GDR_LEVEL"),
];
/// NCCL hangs or fails if ranks disagree on these.
const MUST_AGREE: [&str; 4] = ["NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NET"];

pub fn collect(vars: &Vars) -> BTreeMap<String, String> {
    let names = HARMFUL.iter().map(|(name, ..)| name).chain(OBSOLETE.iter().map(|(name, _)| name));
    let names: BTreeSet<&str> = names.chain(&MUST_AGREE).copied().chain(["LD_PRELOAD"]).collect();
    let in_files = nccl_conf(vars);
    let value = |name: &str| {
        let in_file = in_files.iter().find(|setting| setting.name == name).and_then(|setting| setting.value.to_str());
        vars.text(name).or(in_file).map(|value| value.trim().to_string())
    };
    names.into_iter().filter_map(|name| Some((name.into(), value(name)?))).collect()
}

pub fn judge(nodes: &[Facts]) -> Vec<Finding> {
    let mut complaints = of_each(nodes, complain);
    for name in MUST_AGREE {
        let value = |node: &Facts| Some(node.settings.get(name).map_or("unset", String::as_str).into());
        let complaint = |text| Finding::fault(format!("{name} is {text}"), "all ranks must have the same value");
        complaints.extend(difference(nodes, value).map(complaint));
    }
    check("settings", complaints, "none is harmful or obsolete")
}

fn complain(node: &Facts) -> Vec<Finding> {
    let preloaded = node.settings.get("LD_PRELOAD").into_iter().flat_map(|list| list.split([':', ' ']));
    let is_collective = |path: &&str| {
        path.rsplit('/').next().is_some_and(|file| ["libnccl.", "libmsccl"].iter().any(|name| file.starts_with(name)))
    };
    let preloads = preloaded.filter(is_collective).map(|path| {
        let text = format!("LD_PRELOAD puts {path} before rsrun's library and torch's own NCCL, in every process");
        Finding::warning(text, "remove it: a copy that does not match torch fails at import, or crashes later")
    });
    let is_set = |(name, harmful, _): &&(&str, &str, &str)| {
        node.settings.get(*name).is_some_and(|value| value.eq_ignore_ascii_case(harmful))
            && (node.has_rdma() || *name != "NCCL_IB_DISABLE")
    };
    let harmful = HARMFUL.iter().filter(is_set);
    let harmful = harmful.map(|(name, value, harm)| Finding::warning(format!("{name}={value} {harm}"), REMOVE));
    let obsolete = OBSOLETE.iter().filter(|(name, _)| node.settings.contains_key(*name));
    let obsolete =
        obsolete.map(|(name, successor)| Finding::warning(format!("{name} has been replaced by {successor}"), ""));
    preloads.chain(harmful).chain(obsolete).collect()
}
