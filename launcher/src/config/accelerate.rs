//! The file that `accelerate config` writes, as the flags and variables that `accelerate launch` would make of it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::values;
use super::yaml::{YamlDocument, YamlNode, plain_key};
use crate::os::text_file;
use crate::os::vars::Vars;

/// The launcher sets these even if the file does not, and to other values than the library would assume.
const FSDP_DEFAULTS: [(&str, &str); 8] = [
    ("FSDP_VERSION", "1"),
    ("FSDP_SHARDING_STRATEGY", "FULL_SHARD"),
    ("FSDP_RESHARD_AFTER_FORWARD", "true"),
    ("FSDP_MIN_NUM_PARAMS", "100000000"),
    ("FSDP_USE_ORIG_PARAMS", "true"),
    ("FSDP_CPU_RAM_EFFICIENT_LOADING", "true"),
    ("FSDP_SYNC_MODULE_STATES", "true"),
    ("FSDP_FORWARD_PREFETCH", "false"),
];
/// Keys of `deepspeed_config`, and their variables after `ACCELERATE_`.
const DEEPSPEED: [(&str, &str); 9] = [
    ("zero_stage", "DEEPSPEED_ZERO_STAGE"),
    ("gradient_accumulation_steps", "GRADIENT_ACCUMULATION_STEPS"),
    ("gradient_clipping", "GRADIENT_CLIPPING"),
    ("offload_optimizer_device", "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"),
    ("offload_param_device", "DEEPSPEED_OFFLOAD_PARAM_DEVICE"),
    ("zero3_init_flag", "DEEPSPEED_ZERO3_INIT"),
    ("zero3_save_16bit_model", "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"),
    ("deepspeed_config_file", "DEEPSPEED_CONFIG_FILE"),
    ("deepspeed_moe_layer_cls_names", "DEEPSPEED_MOE_LAYER_CLS_NAMES"),
];
/// Its keys that are options of rsrun's.
const DEEPSPEED_FLAGS: [(&str, &str); 3] = [
    ("deepspeed_hostfile", "hostfile"),
    ("deepspeed_inclusion_filter", "include"),
    ("deepspeed_exclusion_filter", "exclude"),
];
/// Under these, the file cannot know which machine this is, nor where the first one is.
const SCHEDULER_VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

#[derive(Default)]
pub struct Launch {
    pub flags: Vec<(&'static str, String)>,
    pub env: Vec<(String, String)>,
    processes: Option<u32>,
}

pub fn is_its_file(document: &YamlDocument) -> bool {
    document.entries.iter().any(|(key, _)| ["compute-environment", "distributed-type"].contains(&&*plain_key(key)))
}

pub fn default_file(vars: &Vars) -> Option<PathBuf> {
    let cache =
        vars.text("XDG_CACHE_HOME").map(PathBuf::from).or(vars.text("HOME").map(|its| Path::new(its).join(".cache")));
    let home = vars.text("HF_HOME").map(PathBuf::from).or(cache.map(|cache| cache.join("huggingface")))?;
    Some(home.join("accelerate/default_config.yaml"))
}

/// What the file would change of a run that has these variables, in a few words.
pub fn changes(path: &Path, vars: &Vars, world_size: u32) -> Option<String> {
    // Whoever has set this has been told, or has applied a file.
    if vars.has("ACCELERATE_MIXED_PRECISION") {
        return None;
    }
    let launch = read(&YamlDocument::parse("", &text_file::read(path).ok()?).ok()?, vars).ok()?;
    let processes =
        launch.processes.filter(|&count| count != world_size).map(|count| format!("num_processes: {count}"));
    let is_change =
        |(name, value): &&(String, String)| !vars.has(name) && !["no", "NO", "false"].contains(&value.as_str());
    let variables = launch.env.iter().filter(is_change).map(|(name, value)| format!("{name}={value}"));
    let changes: Vec<String> = processes.into_iter().chain(variables).collect();
    let rest = if changes.len() > 3 { " and more" } else { "" };
    (!changes.is_empty()).then(|| changes[..changes.len().min(3)].join(", ") + rest)
}

pub fn read(document: &YamlDocument, vars: &Vars) -> Result<Launch> {
    let file = AccelerateFile(document);
    let kind = file.text("distributed_type")?.unwrap_or("NO".into()).to_uppercase();
    let is_local = file.text("compute_environment")?.is_none_or(|its| its.eq_ignore_ascii_case("LOCAL_MACHINE"));
    if !is_local || ["XLA", "TPU"].contains(&kind.as_str()) {
        return Err(
            document.error(&[], "this file of Accelerate's is for SageMaker or TPUs, which rsrun does not launch")
        );
    }
    let mut launch = Launch::default();
    launch.place(&file, &kind, vars)?;
    let precision = file.text("mixed_precision")?.map_or("no".into(), |its| its.to_lowercase().replace("false", "no"));
    launch.set("ACCELERATE_MIXED_PRECISION", &precision);
    let switches = [
        ("use_cpu", "ACCELERATE_USE_CPU", "true"),
        ("debug", "ACCELERATE_DEBUG_MODE", "true"),
        ("enable_cpu_affinity", "ACCELERATE_CPU_AFFINITY", "1"),
    ];
    for (key, name, value) in switches {
        if file.text(key)?.is_some_and(|text| values::truth(&text).unwrap_or(false)) {
            launch.set(name, value);
        }
    }
    if let Some(ids) = file.text("gpu_ids")?.filter(|ids| !ids.eq_ignore_ascii_case("all")) {
        launch.set("CUDA_VISIBLE_DEVICES", &ids.replace(' ', ""));
    }
    launch.set_section(&file, "dynamo", "ACCELERATE_")?;
    if precision == "fp8" {
        launch.set_section(&file, "fp8", "ACCELERATE_")?;
    }
    if !file.section("parallelism_config")?.is_empty() {
        launch.set("ACCELERATE_USE_PARALLELISM_CONFIG", "true");
        launch.set_section(&file, "parallelism_config", "")?;
    }
    match kind.as_str() {
        "FSDP" => {
            launch.set("ACCELERATE_USE_FSDP", "true");
            FSDP_DEFAULTS.iter().for_each(|(name, value)| launch.set(name, value));
            launch.set_section(&file, "fsdp", "")?;
        }
        "MEGATRON_LM" => {
            launch.set("ACCELERATE_USE_MEGATRON_LM", "true");
            launch.set_section(&file, "megatron_lm", "")?;
        }
        "DEEPSPEED" => launch.set_deepspeed(&file)?,
        _ => {}
    }
    Ok(launch)
}

struct AccelerateFile<'a>(&'a YamlDocument);

impl AccelerateFile<'_> {
    fn entry(&self, key: &str) -> Option<&(String, YamlNode)> {
        self.0.entries.iter().find(|(its, node)| plain_key(its) == plain_key(key) && !matches!(node, YamlNode::Empty))
    }

    fn text(&self, key: &str) -> Result<Option<String>> {
        let text = self.entry(key).map(|(key, node)| self.0.items_of(key, node)).transpose()?;
        Ok(text.map(|items| items.join(",")).filter(|text| !text.is_empty()))
    }

    fn number(&self, key: &str) -> Result<Option<i64>> {
        let parse = |text: String| text.parse().map_err(|_| self.0.error(&[key], format!("`{key}` takes a number")));
        self.text(key)?.map(parse).transpose()
    }

    /// Its keys in lower case, without those that have no value.
    fn section(&self, name: &str) -> Result<Vec<(String, String)>> {
        let Some((_, YamlNode::Map(entries))) = self.entry(name) else { return Ok(Vec::new()) };
        let given = entries.iter().filter(|(_, node)| !matches!(node, YamlNode::Empty));
        given
            .map(|(key, node)| Ok((plain_key(key).replace('-', "_"), self.0.items_of(name, node)?.join(","))))
            .collect()
    }
}

impl Launch {
    fn set(&mut self, name: &str, value: &str) {
        let is_switch = ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
        self.env.retain(|(known, _)| known != name);
        self.env.push((name.into(), if is_switch { value.to_lowercase() } else { value.into() }));
    }

    fn place(&mut self, file: &AccelerateFile, kind: &str, vars: &Vars) -> Result<()> {
        let machines = file.number("num_machines")?.unwrap_or(1).max(1);
        let processes = if kind == "NO" { Some(1) } else { file.number("num_processes")?.filter(|&count| count > 0) };
        self.processes = processes.map(|count| count as u32);
        self.flags.push(("nnodes", machines.to_string()));
        if let Some(processes) = processes {
            let complaint = format!("{processes} processes cannot be spread evenly over {machines} machines");
            ensure!(processes % machines == 0, file.0.error(&["num_processes"], complaint));
            self.flags.push(("nproc-per-node", (processes / machines).to_string()));
        }
        let has_host_file = file.section("deepspeed_config")?.iter().any(|(key, _)| key == "deepspeed_hostfile");
        let is_by_hand = machines > 1 && !has_host_file && !SCHEDULER_VARIABLES.iter().any(|name| vars.has(name));
        if let Some(address) = file.text("main_process_ip")?.filter(|_| is_by_hand) {
            self.flags.push(("master-addr", address));
            self.flags.push(("node-rank", file.number("machine_rank")?.unwrap_or(0).to_string()));
            self.flags.extend(file.text("main_process_port")?.map(|port| ("master-port", port)));
        }
        Ok(())
    }

    /// Each key of the section becomes a variable. It may or may not begin with the section's `stem`.
    fn set_section(&mut self, file: &AccelerateFile, stem: &str, prefix: &str) -> Result<()> {
        for (key, value) in file.section(&format!("{}_config", stem.trim_end_matches("_config")))? {
            let name =
                format!("{prefix}{stem}_{}", key.strip_prefix(&format!("{stem}_")).unwrap_or(&key)).to_uppercase();
            match name.as_str() {
                "FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP" => self.set("FSDP_TRANSFORMER_CLS_TO_WRAP", &value),
                "ACCELERATE_DYNAMO_BACKEND" => self.set(&name, &value.to_uppercase()),
                "ACCELERATE_FP8_OVERRIDE_LINEAR_PRECISION" => {
                    for (pass, value) in ["FPROP", "DGRAD", "WGRAD"].into_iter().zip(value.split(',')) {
                        self.set(&format!("ACCELERATE_FP8_OVERRIDE_{pass}"), value);
                    }
                }
                _ => self.set(&name, &value),
            }
        }
        Ok(())
    }

    fn set_deepspeed(&mut self, file: &AccelerateFile) -> Result<()> {
        let section = file.section("deepspeed_config")?;
        let mut fields: Vec<&str> = section.iter().map(|(key, _)| key.as_str()).collect();
        if file.entry("mixed_precision").is_some() {
            fields.push("mixed_precision");
        }
        self.set("ACCELERATE_USE_DEEPSPEED", "true");
        self.set("ACCELERATE_CONFIG_DS_FIELDS", &fields.join(","));
        for (key, value) in &section {
            if let Some((_, name)) = DEEPSPEED.iter().find(|(its, _)| its == key) {
                self.set(&format!("ACCELERATE_{name}"), value);
            }
            self.flags
                .extend(DEEPSPEED_FLAGS.iter().find(|(its, _)| its == key).map(|(_, flag)| (*flag, value.clone())));
        }
        Ok(())
    }
}
