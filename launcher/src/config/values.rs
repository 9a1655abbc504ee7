//! The small languages inside flag values.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use nix::sys::signal::Signal;
use rsrun_proto::job::NodeRange;
use rsrun_sys::cpus::Binding;
use rsrun_sys::interfaces::InterfaceAddress;

use super::RendezvousBackend;
use crate::os::hostlist::MAX_NODES;
use crate::output::StandardStream;

pub const MAX_RANKS_PER_NODE: u32 = 4096;
/// Ten years: longer than any job, and safe to add to a clock reading.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);

fn count(text: &str, limit: u32) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=limit).contains(count));
    count.with_context(|| format!("expected a number from 1 to {limit}"))
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub fn node_range(text: &str) -> Result<NodeRange> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    let range = NodeRange { min: count(min, MAX_NODES)?, max: count(max, MAX_NODES)? };
    ensure!(range.min <= range.max, "MIN is greater than MAX");
    Ok(range)
}

pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse().ok().filter(|seconds| *seconds >= 0.0);
    Ok(Duration::from_secs_f64(
        FOREVER.as_secs_f64().min(seconds.with_context(|| format!("{text:?} is not a number of seconds"))?),
    ))
}

/// An address is a subnet of one.
pub fn subnet(text: &str) -> Result<IpNet> {
    let text = text.trim();
    text.parse().or(text.parse::<IpAddr>().map(IpNet::from)).ok().context("expected a subnet such as 10.2.0.0/16")
}

pub fn positive_seconds(text: &str) -> Result<Duration> {
    let duration = seconds(text)?;
    ensure!(duration >= Duration::from_millis(100), "it must be at least 0.1 s");
    Ok(duration)
}

/// A name or an address; IPv6 may be in brackets.
pub fn host(text: &str) -> Result<String> {
    let text = text.trim();
    let host = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    ensure!(!host.is_empty(), "the host is empty");
    let is_name = host.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter));
    ensure!(is_name || host.parse::<IpAddr>().is_ok(), "{host:?} is neither a host name nor an address");
    Ok(host.into())
}

pub fn truth(text: &str) -> Result<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => bail!("{text:?} is neither true nor false"),
    }
}

pub fn variable(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(name, _)| crate::os::vars::is_name(name));
    pair.map(|(name, value)| (name.into(), value.into())).context("expected NAME=VALUE")
}

/// `None` leaves the ranks unbound.
#[derive(Debug, Clone, Copy)]
pub struct NumaBinding(pub Option<Binding>);

impl FromStr for NumaBinding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(NumaBinding(match text.to_lowercase().as_str() {
            "node" => Some(Binding::Node),
            "socket" => Some(Binding::Socket),
            "exclusive" => Some(Binding::Exclusive),
            "core-complex" => Some(Binding::CoreComplex),
            "none" => None,
            _ => bail!("expected node, socket, exclusive, core-complex or none"),
        }))
    }
}

pub fn no_plug_in(built_in: &'static str) -> impl Fn(&str) -> Result<String> + Clone {
    move |name| {
        ensure!(name == built_in, "that is a Python plug-in of torchrun, which rsrun cannot load");
        Ok(name.into())
    }
}

impl FromStr for RendezvousBackend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "static" => Ok(RendezvousBackend::Static),
            "c10d" => Ok(RendezvousBackend::C10d),
            _ => bail!("rsrun supports neither etcd nor Python plug-ins\nhint: use c10d, which needs no other service"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum RankCount {
    Exactly(u32),
    PerGpu,
    PerXpu,
    /// One for each device of an accelerator that a plug-in has added to torch.
    PerAccelerator,
    PerCpu,
    /// One per GPU or other accelerator, or without any one per CPU.
    Auto,
    /// One per GPU, or without any a single one. No flag says this: it is the default under a scheduler.
    PerGpuOrOne,
    /// A scheduler's slots, which may be cores: so many, but no more than one per GPU if there are any.
    SlotsOrGpus(u32),
}

impl FromStr for RankCount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.trim().to_lowercase().as_str() {
            "gpu" => RankCount::PerGpu,
            "xpu" => RankCount::PerXpu,
            "npu" | "hpu" | "mlu" | "musa" | "mtia" | "gcu" | "sdaa" => RankCount::PerAccelerator,
            "cpu" => RankCount::PerCpu,
            "auto" => RankCount::Auto,
            _ => RankCount::Exactly(
                count(text, MAX_RANKS_PER_NODE).map_err(|error| anyhow!("{error}, or gpu, cpu, xpu or auto"))?,
            ),
        })
    }
}

/// Both parts are missing if the flag is empty or absent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RendezvousEndpoint {
    pub host: Option<String>,
    pub port: Option<u16>,
}

impl FromStr for RendezvousEndpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.is_empty() {
            return Ok(RendezvousEndpoint::default());
        }
        match text.rsplit_once(':') {
            Some((name, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => Ok(RendezvousEndpoint {
                host: Some(host(name)?),
                port: Some(port.parse().map_err(|_| anyhow!("{port:?} is not a port"))?),
            }),
            _ => Ok(RendezvousEndpoint { host: Some(host(text)?), port: None }),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RendezvousSettings {
    pub join_timeout: Duration,
    pub last_call: Duration,
    /// How long a node may be silent before it counts as lost.
    pub silence_limit: Duration,
    pub is_host: Option<bool>,
    /// Keys that torchrun does not know either. It ignores them in silence.
    pub unknown_keys: Vec<String>,
}

impl FromStr for RendezvousSettings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut values = BTreeMap::new();
        for item in items(text) {
            let (key, value) = item.split_once('=').with_context(|| format!("{item} has no value"))?;
            values.insert(key.trim(), value.trim());
        }
        let mut number = |key, default| values.remove(key).map_or(Ok(Duration::from_secs(default)), seconds);
        let join_timeout = number("join_timeout", 0)?.max(number("timeout", 0)?);
        let last_call = number("last_call_timeout", 30)?;
        let silence =
            number("keep_alive_interval", 4)?.as_secs_f64() * number("keep_alive_max_attempt", 3)?.as_secs_f64();
        let is_host = values.remove("is_host").map(truth).transpose()?;
        if let Some(kind) = values.remove("store_type") {
            ensure!(
                kind.eq_ignore_ascii_case("tcp"),
                "rsrun does not support store_type={kind}: its nodes meet over TCP"
            );
        }
        // These tune torchrun's polling of its store, which rsrun has no need for.
        let moot = ["read_timeout", "close_timeout", "heartbeat_timeout", "cas_backoff_max_seconds", "use_libuv"];
        Ok(RendezvousSettings {
            join_timeout: if join_timeout.is_zero() { Duration::from_secs(900) } else { join_timeout },
            last_call,
            silence_limit: rsrun_server::silence_limit(Duration::from_secs_f64(silence.clamp(1.0, 86_400.0))),
            is_host,
            unknown_keys: values.into_keys().filter(|key| !moot.contains(key)).map(String::from).collect(),
        })
    }
}

#[derive(Debug, Clone)]
pub struct Signals(pub Vec<Signal>);

impl fmt::Display for Signals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(|signal| signal.as_str()).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Signals {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        use Signal::*;
        let signals = items(text).map(|name| match name.to_uppercase().parse() {
            Ok(SIGKILL | SIGSTOP | SIGCHLD | SIGSEGV | SIGILL | SIGFPE) => bail!("{name} cannot be passed on"),
            parsed => parsed.map_err(|_| anyhow!("{name} is not a signal's name, such as SIGUSR1")),
        });
        signals.collect::<Result<_>>().map(Signals)
    }
}

/// The value of `--redirects` or `--tee`: a mask of 1 for stdout and 2 for stderr.
#[derive(Debug, Clone)]
pub enum StreamChoice {
    Everywhere(u8),
    ByLocalRank(BTreeMap<u32, u8>),
}

impl StreamChoice {
    pub fn includes(&self, local_rank: u32, stream: StandardStream) -> bool {
        let mask = match self {
            StreamChoice::Everywhere(mask) => *mask,
            StreamChoice::ByLocalRank(masks) => masks.get(&local_rank).copied().unwrap_or(0),
        };
        mask & (1 << stream as u8) != 0
    }

    pub fn includes_any(&self) -> bool {
        match self {
            StreamChoice::Everywhere(mask) => *mask != 0,
            StreamChoice::ByLocalRank(masks) => masks.values().any(|mask| *mask != 0),
        }
    }
}

impl FromStr for StreamChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mask = |text: &str| text.trim().parse().ok().filter(|mask| *mask <= 3);
        let pair =
            |item: &str| item.split_once(':').and_then(|(rank, streams)| rank.trim().parse().ok().zip(mask(streams)));
        let choice = mask(text).map(StreamChoice::Everywhere);
        let choice = choice.or_else(|| items(text).map(pair).collect::<Option<_>>().map(StreamChoice::ByLocalRank));
        choice.context("expected 0, 1, 2 or 3, or a list of LOCAL_RANK:STREAMS such as 0:1,1:2")
    }
}

#[derive(Debug, Clone)]
pub struct RankFilter(Vec<u32>);

impl RankFilter {
    pub fn admits(&self, local_rank: u32) -> bool {
        self.0.is_empty() || self.0.contains(&local_rank)
    }
}

impl FromStr for RankFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ranks = items(text).map(|rank| rank.parse().ok()).collect::<Option<_>>();
        ranks.map(RankFilter).context("expected local ranks such as 0,1,2")
    }
}

/// Substrings separated by commas; two commas stand for one.
#[derive(Debug, Clone)]
pub struct Filters(pub Vec<String>);

impl FromStr for Filters {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // No argument can hold a NUL.
        Ok(Filters(text.replace(",,", "\0").split(',').map(|filter| filter.replace('\0', ",")).collect()))
    }
}

/// The value of `--interface`.
#[derive(Debug, Clone, PartialEq)]
pub enum InterfaceChoice {
    Name(String),
    Subnet(IpNet),
}

impl InterfaceChoice {
    pub fn admits(&self, address: &InterfaceAddress) -> bool {
        match self {
            InterfaceChoice::Name(name) => address.interface == *name,
            InterfaceChoice::Subnet(subnet) => subnet.contains(&address.ip),
        }
    }
}

impl FromStr for InterfaceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(subnet) = subnet(text) {
            return Ok(InterfaceChoice::Subnet(subnet));
        }
        ensure!(
            !text.is_empty() && !text.contains(['/', ' ', ',']),
            "expected a name such as ib0, or a subnet such as 10.2.0.0/16"
        );
        Ok(InterfaceChoice::Name(text.into()))
    }
}

impl fmt::Display for InterfaceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            InterfaceChoice::Name(name) => name.fmt(f),
            InterfaceChoice::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MetricsTarget {
    File(String),
    Address(String, u16),
}

impl FromStr for MetricsTarget {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<MetricsTarget> {
        let text = text.trim();
        ensure!(
            !text.is_empty() && text.parse::<u16>().is_err(),
            "expected a file, or an address as in localhost:9400"
        );
        let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.contains('/')) else {
            ensure!(!text.contains("://"), "expected a file, or an address as in localhost:9400");
            return Ok(MetricsTarget::File(text.into()));
        };
        let port = port.parse().ok().filter(|&port| port > 0).ok_or_else(|| anyhow!("{port:?} is not a port"))?;
        let host = host.trim_matches(['[', ']']);
        Ok(MetricsTarget::Address(if host.is_empty() { "0.0.0.0" } else { host }.into(), port))
    }
}
