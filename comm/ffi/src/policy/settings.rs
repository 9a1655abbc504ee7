//! Which of NCCL's settings our library would pass over.

use rsrun_comm::nccl_settings;
use rsrun_comm::tuning::NETWORK_VARIABLES;

/// It follows these, or they change nothing in what a call does.
const HARMLESS: [&str; 12] = [
    "NCCL_CONF_FILE",
    "NCCL_DEBUG",
    "NCCL_DEBUG_SUBSYS",
    "NCCL_DEBUG_TIMESTAMP_FORMAT",
    "NCCL_DEBUG_TIMESTAMP_LEVELS",
    "NCCL_HOSTID",
    "NCCL_IB_DISABLE",
    "NCCL_MAX_CTAS",
    "NCCL_MULTI_RANK_GPU_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_SET_THREAD_NAME",
    "NCCL_SOCKET_IFNAME",
];
/// These ask for what it does anyway.
const HARMLESS_VALUES: [(&str, &str); 2] = [("NCCL_CGA_CLUSTER_SIZE", "0"), ("NCCL_COMM_BLOCKING", "1")];
/// These change nothing within a node.
const BETWEEN_NODES: [&str; 7] = [
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_TIMEOUT",
];
/// Containers, build scripts, PyTorch and nccl-tests use these. NCCL does not read them.
const NOT_NCCLS: [&str; 9] = [
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BLOCKING_WAIT",
    "NCCL_HOME",
    "NCCL_INCLUDE_DIR",
    "NCCL_LIB_DIR",
    "NCCL_ROOT",
    "NCCL_TESTS",
    "NCCL_TESTS_DEVICE",
    "NCCL_VERSION",
];

/// Any setting that is not known to be harmless counts.
pub fn not_honoured(spans_nodes: bool) -> Vec<String> {
    let is_harmless = |name: &str, value: &str| {
        HARMLESS.contains(&name)
            || NOT_NCCLS.contains(&name)
            || HARMLESS_VALUES.contains(&(name, value))
            || if spans_nodes { NETWORK_VARIABLES.contains(&name) } else { BETWEEN_NODES.contains(&name) }
    };
    nccl_settings::all().into_iter().filter(|(name, value)| !is_harmless(name, value)).map(|(name, _)| name).collect()
}

/// By our library, when it runs without NVIDIA's.
pub fn ignored(spans_nodes: bool) -> Vec<String> {
    let is_followed = |name: &str| {
        NETWORK_VARIABLES.contains(&name) || name == "NCCL_CTA_POLICY" && nccl_settings::asks_for_copy_engines()
    };
    not_honoured(spans_nodes).into_iter().filter(|name| !is_followed(name)).collect()
}

pub fn shares_gpus() -> bool {
    std::env::var_os("RSRUN_SHARE_GPUS").is_some()
}

/// NVIDIA's own way to say so, from release 2.30 on.
pub fn allows_ranks_on_one_gpu() -> bool {
    nccl_settings::is_on("NCCL_MULTI_RANK_GPU_ENABLE")
}
