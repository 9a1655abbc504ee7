//! Every flag, and the checks that involve more than one.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{ArgAction, Parser, ValueEnum};
use ipnet::IpNet;
use nix::sys::signal::Signal;
use rsrun_proto::job::{HangLimits, NodeRange};

use super::Setting;
use super::builtin::Builtin;
use super::host_filter::HostFilter;
use super::roles::{self, Parent, RoleSpec};
use super::values::{
    self, Filters, InterfaceChoice, MetricsTarget, NumaBinding, RankCount, RankFilter, RendezvousEndpoint,
    RendezvousSettings, Signals, StreamChoice,
};
use crate::os::vars::Vars;

/// The flags under this heading are rsrun's own. All others are torchrun's.
pub const OWN_HEADING: &str = "Beyond torchrun";

const LONGEST_WAIT_FOR_GPUS: Duration = Duration::from_secs(365 * 24 * 3600);

/// Starts a distributed job and watches over it. Takes torchrun's flags, and needs none of them under Slurm.
#[derive(Debug, Clone, Parser)]
#[command(
    name = "rsrun",
    version = crate::config::BUILD,
    args_override_self = true,
    override_usage = "rsrun [OPTIONS] SCRIPT [ARGS]...\n       rsrun --config JOB.yaml [OPTIONS]\n       rsrun submit JOB.yaml\n       rsrun status [JOB]\n       rsrun jobs [--nodes]\n       rsrun logs [JOB]\n       rsrun report [JOB]\n       rsrun debug [JOB] --rank N\n       rsrun doctor [OPTIONS]\n       rsrun tune [OPTIONS]\n       rsrun bench COLLECTIVE [OPTIONS]\n       rsrun trace DIR\n       rsrun algo check|show|export ...\n       rsrun store --listen ADDR:PORT",
    after_help = "Flags may be spelt with underscores or cut to a unique prefix. PET_<FLAG> sets a torchrun flag's default."
)]
pub struct Options {
    /// The program, then its arguments, which rsrun does not read
    #[arg(value_name = "SCRIPT", required_unless_present_any = ["print_completion", "print_manual", "print_include_dir", "job_file_role"])]
    pub command: Vec<OsString>,
    /// Print a completion script and exit
    #[arg(long, value_name = "SHELL")]
    pub print_completion: Option<clap_complete::Shell>,

    /// Number of nodes, or MIN:MAX [default: all that the scheduler or the host list gives, else 1]
    #[arg(long, value_name = "N", value_parser = values::node_range, help_heading = "Size")]
    pub nnodes: Option<NodeRange>,
    /// Ranks on each node: a number, gpu, cpu, xpu, npu or auto [default: from the scheduler or the host list, else 1]
    #[arg(long, value_name = "N", help_heading = "Size")]
    pub nproc_per_node: Option<RankCount>,
    /// This node's place among the nodes
    #[arg(long, value_name = "N", help_heading = "Size")]
    pub node_rank: Option<u32>,

    /// static: node 0 is at --master-addr. c10d: nodes meet at --rdzv-endpoint, in any order
    #[arg(long, value_name = "KIND", default_value = "static", help_heading = "Rendezvous")]
    pub rdzv_backend: RendezvousBackend,
    /// Where the nodes meet
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        default_value = "",
        hide_default_value = true,
        help_heading = "Rendezvous"
    )]
    pub rdzv_endpoint: RendezvousEndpoint,
    /// The job's name, equal on all nodes
    #[arg(long, value_name = "ID", help_heading = "Rendezvous")]
    pub rdzv_id: Option<String>,
    /// Timeouts and other settings
    #[arg(
        long,
        value_name = "KEY=VALUE,...",
        default_value = "",
        hide_default_value = true,
        help_heading = "Rendezvous"
    )]
    pub rdzv_conf: RendezvousSettings,
    /// Run on this node alone, on a free port
    #[arg(long, help_heading = "Rendezvous")]
    pub standalone: bool,
    /// Node 0's name or address [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", value_parser = values::host, help_heading = "Rendezvous")]
    pub master_addr: Option<String>,
    /// The port on node 0 [default: a free one where rsrun can pass it on, else 29500]
    #[arg(long, value_name = "PORT", help_heading = "Rendezvous")]
    pub master_port: Option<u16>,
    /// The name or address under which other nodes reach this one
    #[arg(long, value_name = "HOST", value_parser = values::host, help_heading = "Rendezvous")]
    pub local_addr: Option<String>,

    /// Run SCRIPT as a module, like python -m
    #[arg(long, short, help_heading = "Program")]
    pub module: bool,
    /// Run SCRIPT itself, with no interpreter
    #[arg(long, help_heading = "Program")]
    pub no_python: bool,
    /// Run SCRIPT with runpy.run_path; overrides --no-python
    #[arg(long, help_heading = "Program")]
    pub run_path: bool,
    /// Each rank is a new process, whichever is named
    #[arg(long, value_name = "METHOD", value_parser = ["spawn", "fork", "forkserver"], help_heading = "Program")]
    start_method: Option<String>,
    /// The ranks' ROLE_NAME
    #[arg(long, default_value = "default", help_heading = "Program")]
    pub role: String,
    /// Show each rank its own GPU only, with LOCAL_RANK=0
    #[arg(long, help_heading = "Program")]
    pub virtual_local_rank: bool,
    /// Bind each rank to CPUs near its GPU: node, socket, exclusive, core-complex or none [default: node or socket, if that leaves no CPU unused]
    #[arg(long, value_name = "MODE", help_heading = "Program")]
    pub numa_binding: Option<NumaBinding>,

    /// How often the job as a whole may start again after a failure
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Supervision")]
    pub max_restarts: u32,
    /// rsrun notices an exit at once, whatever is given
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = "Supervision")]
    monitor_interval: Option<Duration>,
    /// Signals that are passed to the ranks and end the job
    #[arg(long, value_name = "LIST", default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", help_heading = "Supervision")]
    pub signals_to_handle: Signals,
    /// Time between the stop signal and SIGKILL, and for processes that ranks leave behind to finish [default: 30; after Slurm's signal, what Slurm allows]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = "Supervision")]
    pub shutdown_timeout: Option<Duration>,
    /// How long a node that has finished waits for the job's outcome [default: 300; no limit if the nodes were started together]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = "Supervision")]
    pub exit_barrier_timeout: Option<Duration>,

    /// Where log and error files go, with the job's id for %j; /dev/null for none [default: a new temporary directory]
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub log_dir: Option<OsString>,
    /// Send streams to files: 1 stdout, 2 stderr, 3 both; or by local rank, as in 0:1,1:2
    #[arg(long, short, value_name = "STREAMS", default_value = "0", help_heading = "Output")]
    pub redirects: StreamChoice,
    /// Send streams to files and, with a prefix, to the console
    #[arg(long, short, value_name = "STREAMS", default_value = "0", help_heading = "Output")]
    pub tee: StreamChoice,
    /// That prefix, from ${role_name}, ${local_rank}, ${rank} and ${hostname} [default: [${role_name}${local_rank}]:]
    #[arg(long, value_name = "TEMPLATE", help_heading = "Output")]
    pub log_line_prefix_template: Option<String>,
    /// Show only these local ranks on the console
    #[arg(long, value_name = "LIST", default_value = "", hide_default_value = true, help_heading = "Output")]
    pub local_ranks_filter: RankFilter,
    /// Copy teed stdout lines that contain any of these to filtered_stdout.log
    #[arg(long, value_name = "LIST", help_heading = "Output")]
    pub duplicate_stdout_filters: Option<Filters>,
    /// Copy teed stderr lines that contain any of these to filtered_stderr.log
    #[arg(long, value_name = "LIST", help_heading = "Output")]
    pub duplicate_stderr_filters: Option<Filters>,
    /// Only "null": others are Python plug-ins
    #[arg(long, value_name = "NAME", value_parser = values::no_plug_in("null"), help_heading = "Output")]
    event_log_handler: Option<String>,
    /// Only "default": others are Python plug-ins
    #[arg(long, value_name = "NAME", value_parser = values::no_plug_in("default"), help_heading = "Output")]
    logs_specs: Option<String>,

    /// Which library runs NCCL calls; bundled also replaces gloo
    #[arg(long, value_name = "LIBRARY", default_value = "auto", ignore_case = true, help_heading = OWN_HEADING)]
    pub comm: Comm,
    /// Run collectives with these MSCCL XML or MSCCL++ JSON files, or directories of them; may be repeated
    #[arg(long, value_name = "PATH", value_delimiter = ',', help_heading = OWN_HEADING)]
    pub algo: Vec<PathBuf>,
    /// Record every collective in this directory, for `rsrun trace`
    #[arg(long, value_name = "DIR", help_heading = OWN_HEADING)]
    pub trace: Option<PathBuf>,
    /// The disk space for an attempt's trace, which its ranks share; the newest records are kept
    #[arg(long, value_name = "MIB", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..), help_heading = OWN_HEADING)]
    pub trace_size: u32,
    /// Let ranks share the visible GPUs; each sees its GPU as device 0
    #[arg(long, help_heading = OWN_HEADING)]
    pub share_gpus: bool,
    /// Give each rank this many GPUs that no other rsrun of yours has, and wait until there are enough
    #[arg(long, value_name = "N", conflicts_with = "share_gpus", value_parser = clap::value_parser!(u32).range(..=1024), help_heading = OWN_HEADING)]
    pub gpus_per_rank: Option<u32>,
    /// Start the job on these hosts through ssh, as in 'node[1-3]' or a:2,b:4
    #[arg(long, value_name = "LIST", overrides_with = "hostfile", help_heading = OWN_HEADING)]
    pub hosts: Option<String>,
    /// The same from a host file of Open MPI, MPICH or DeepSpeed
    #[arg(long, value_name = "FILE", help_heading = OWN_HEADING)]
    pub hostfile: Option<PathBuf>,
    /// Use only these hosts, or these GPUs of theirs, as in node1@node2:0,2
    #[arg(long, value_name = "HOST[:GPUS]@…", conflicts_with = "exclude", help_heading = OWN_HEADING)]
    pub include: Option<HostFilter>,
    /// Leave out these hosts, or these GPUs of theirs
    #[arg(long, value_name = "HOST[:GPUS]@…", help_heading = OWN_HEADING)]
    pub exclude: Option<HostFilter>,
    /// Which ssh client to use
    #[arg(long, value_name = "CLIENT", default_value = "auto", ignore_case = true, help_heading = OWN_HEADING)]
    pub ssh: SshClient,
    /// The network to use: an interface's name, or a subnet [default: the fastest that joins all nodes]
    #[arg(long, value_name = "NAME|SUBNET", help_heading = OWN_HEADING)]
    pub interface: Option<InterfaceChoice>,
    /// The site profile: a name or a file [default: picked from sysfs]
    #[arg(long, value_name = "NAME|FILE", help_heading = OWN_HEADING)]
    pub profile: Option<String>,
    /// Set a variable for the ranks; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::variable, help_heading = OWN_HEADING)]
    env: Vec<(String, String)>,
    /// The same from a job file
    #[arg(long, value_parser = values::variable, hide = true, help_heading = OWN_HEADING)]
    job_file_env: Vec<(String, String)>,
    /// Set the variables in this file of NAME=VALUE lines, such as .deepspeed_env; may be repeated
    #[arg(long, value_name = "FILE", help_heading = OWN_HEADING)]
    env_file: Vec<PathBuf>,
    /// One of a job file's roles
    #[arg(long, value_parser = roles::from_json::<RoleSpec>, hide = true, help_heading = OWN_HEADING)]
    pub job_file_role: Vec<RoleSpec>,
    /// This rsrun runs one role for another
    #[arg(long, value_parser = roles::from_json::<Parent>, hide = true, help_heading = OWN_HEADING)]
    pub parent: Option<Parent>,
    /// The subcommand whose ranks the job runs
    #[arg(long, hide = true, help_heading = OWN_HEADING)]
    pub builtin: Option<Builtin>,
    /// Read options, the environment and the command from a job file, or apply a file of Accelerate's
    #[arg(long, value_name = "FILE", help_heading = OWN_HEADING)]
    config: Option<PathBuf>,
    /// Begin each line of output with the host and the global rank
    #[arg(long, help_heading = OWN_HEADING)]
    pub label: bool,
    /// Say who waits for whom once a wait has lasted this long
    #[arg(long, value_name = "SECONDS", default_value = "7", value_parser = values::positive_seconds, help_heading = OWN_HEADING)]
    wait_notice: Duration,
    /// End the attempt once ranks have waited for others, or have all stalled, this long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = values::positive_seconds, help_heading = OWN_HEADING)]
    hang_timeout: Option<Duration>,
    /// Run this shell command on each node before each attempt, and leave out the nodes where it fails
    #[arg(long, value_name = "COMMAND", help_heading = OWN_HEADING)]
    pub health_check: Option<String>,
    /// Name the rank and step at which gradients stop being finite, or at which replicated weights come to differ
    #[arg(long, help_heading = OWN_HEADING)]
    pub check_numerics: bool,
    /// Run this shell command for each event of the job, with a line of JSON on its stdin
    #[arg(long, value_name = "COMMAND", help_heading = OWN_HEADING)]
    pub on_event: Option<String>,
    /// Keep Prometheus metrics in this file, or serve them at this address; %j in a file's name is the job's id
    #[arg(long, value_name = "FILE|ADDR:PORT", help_heading = OWN_HEADING)]
    pub metrics: Option<MetricsTarget>,
    /// Import these modules once on each node, and fork the ranks from there, also at each restart
    #[arg(long, value_name = "MODULE,…", value_delimiter = ',', action = ArgAction::Set, help_heading = OWN_HEADING)]
    pub preload: Vec<String>,
    /// Put the Slurm job back into the queue when it is preempted or reaches its time limit
    #[arg(long, help_heading = OWN_HEADING)]
    pub requeue: bool,
    /// Let everyone at these addresses join the job as a node, unless it has a secret
    #[arg(long, value_name = "SUBNET,…", value_delimiter = ',', action = ArgAction::Set, value_parser = values::subnet, help_heading = OWN_HEADING)]
    pub join_allow: Vec<IpNet>,
    /// Let everyone at these addresses use the job's store
    #[arg(long, value_name = "SUBNET,…", value_delimiter = ',', action = ArgAction::Set, value_parser = values::subnet, help_heading = OWN_HEADING)]
    pub store_allow: Vec<IpNet>,
    /// Start nothing; print the placement and each variable with its source
    #[arg(long, help_heading = OWN_HEADING)]
    pub dry_run: bool,
    /// Print that as JSON
    #[arg(long, requires = "dry_run", help_heading = OWN_HEADING)]
    pub json: bool,
    /// Print the reference of options, variables and exit codes, and exit
    #[arg(long, value_name = "FORMAT", help_heading = OWN_HEADING)]
    pub print_manual: Option<ManualFormat>,
    /// Print the directory of the C and CUDA headers for channels, and exit
    #[arg(long, help_heading = OWN_HEADING)]
    pub print_include_dir: bool,

    /// Arguments that mean all of the above without a job file or a `PET_` variable.
    #[arg(skip)]
    pub arguments: Vec<OsString>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum ManualFormat {
    Man,
    Markdown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SshClient {
    /// The built-in one, unless a host needs what only the system's can do
    Auto,
    Builtin,
    System,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Comm {
    /// NVIDIA's, except on a shared GPU and for the calls that rsrun's has won in rsrun tune
    Auto,
    /// rsrun's
    Bundled,
    /// NVIDIA's
    Vendor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RendezvousBackend {
    Static,
    C10d,
}

impl Options {
    /// Adds what torchrun reads from other variables than `PET_*`, and refuses what cannot work.
    pub(super) fn complete(&mut self, vars: &Vars) -> Result<()> {
        let seconds_in =
            |name| vars.text(name).map(|text| values::seconds(text).map_err(|error| error.context(name))).transpose();
        self.shutdown_timeout = self.shutdown_timeout.or(seconds_in("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")?);
        self.exit_barrier_timeout = self.exit_barrier_timeout.or(seconds_in("TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")?);
        let inherited_template =
            vars.raw("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").map(|raw| raw.to_string_lossy().into());
        self.log_line_prefix_template.take_if(|template| template.is_empty());
        self.log_line_prefix_template = self.log_line_prefix_template.take().or(inherited_template);

        ensure!(self.run_path || !(self.module && self.no_python), "--module and --no-python exclude each other");
        self.preload.retain(|module| !module.trim().is_empty());
        ensure!(
            self.run_path || !self.no_python || self.preload.is_empty(),
            "--preload and --no-python exclude each other"
        );
        if let Some(nodes) = self.nnodes {
            ensure!(!self.standalone || nodes.min == 1, "--standalone runs on one node, but --nnodes is {nodes}");
        }
        if self.hosts.is_some() || self.hostfile.is_some() {
            ensure!(!self.standalone, "--standalone runs on this node, but --hosts or --hostfile names others");
            ensure!(self.node_rank.is_none(), "--node-rank is for one node, but --hosts or --hostfile starts them all");
        }
        if self.takes_own_gpus() {
            // A node joins only when it has its GPUs.
            self.rdzv_conf.join_timeout = self.rdzv_conf.join_timeout.max(LONGEST_WAIT_FOR_GPUS);
        }
        let asks_for_tls =
            |name: &&str| name.starts_with("TORCH_TCPSTORE_TLS_") && vars.text(name).is_some_and(|value| value != "0");
        if let Some(name) = vars.names().find(asks_for_tls) {
            bail!(
                "{name} asks for TLS, which rsrun's store does not speak\nhint: unset it to use the store without TLS"
            );
        }
        ensure!(
            vars.text("TORCHELASTIC_ENABLE_FILE_TIMER") != Some("1"),
            "TORCHELASTIC_ENABLE_FILE_TIMER asks for torchrun's timer server, which rsrun does not have"
        );
        Ok(())
    }

    /// Whether the ranks are to have GPUs that no other rsrun has.
    pub fn takes_own_gpus(&self) -> bool {
        let shares_nodes = self.parent.as_ref().is_some_and(|parent| parent.shares_nodes);
        self.gpus_per_rank.is_some() || shares_nodes && !self.share_gpus
    }

    /// Its name, if this rsrun runs one of a job file's roles.
    pub fn own_role(&self) -> Option<&str> {
        self.parent.as_ref().map(|_| self.role.as_str())
    }

    /// Later ones win.
    pub fn env_settings(&self) -> impl Iterator<Item = Setting> {
        let groups = [(&self.job_file_env, "the job file"), (&self.env, "--env")];
        groups
            .into_iter()
            .flat_map(|(pairs, source)| pairs.iter().map(move |(name, value)| Setting::new(name, value, source)))
    }

    pub fn with_env(&self, inherited: &Vars) -> Vars {
        let mut vars = inherited.clone();
        self.env_settings().for_each(|setting| vars.set(setting.name, setting.value));
        vars
    }

    pub fn wait_limits(&self) -> HangLimits {
        HangLimits { first_notice: self.wait_notice, hang_timeout: self.hang_timeout }
    }

    /// Whether the user has asked for any stream to go to a file.
    pub fn writes_log_files(&self) -> bool {
        self.redirects.includes_any() || self.tee.includes_any()
    }

    pub fn shutdown_timeout(&self) -> Duration {
        self.shutdown_timeout.unwrap_or(Duration::from_secs(30))
    }

    pub fn exit_barrier_timeout(&self) -> Duration {
        self.exit_barrier_timeout.unwrap_or(Duration::from_secs(300))
    }

    /// The signals to act on. A hang-up that `nohup` has turned off stays off.
    pub fn handled_signals(&self) -> Vec<Signal> {
        let turned_off = |signal: Signal| signal == Signal::SIGHUP && crate::os::signals::is_ignored(signal);
        self.signals_to_handle.0.iter().copied().filter(|&signal| !turned_off(signal)).collect()
    }
}
