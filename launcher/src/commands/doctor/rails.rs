//! Sends over each of this node's RDMA ports to a few other nodes, and watches the ports' error counters meanwhile.

use std::thread;
use std::time::Duration;

use rsrun_comm::{rail_test, verbs};
use rsrun_sys::Sysfs;
use rsrun_sys::rdma::Port;
use serde::{Deserialize, Serialize};

use super::links::{self, MEASURING_TIME, ProbeAddress};

/// Those of InfiniBand, and then those of RoCE.
const ERROR_COUNTERS: [&str; 8] = [
    "symbol_error",
    "port_rcv_errors",
    "port_xmit_discards",
    "link_downed",
    "link_error_recovery",
    "packet_seq_err",
    "local_ack_timeout_err",
    "out_of_seq_request",
];

type ErrorCounters = [u64; ERROR_COUNTERS.len()];

#[derive(Serialize, Deserialize)]
pub struct PortFacts {
    /// As NCCL writes it, such as `mlx5_0:1`.
    pub name: String,
    pub state: String,
    pub rate: String,
    /// Its index and kind, or why there is none. `None` for a port that is not to be used.
    pub gid: Option<Result<String, String>>,
    /// By the other node's rank: the bytes per second, or what went wrong.
    pub transfers: Vec<(usize, Result<f64, String>)>,
    /// Those that have risen during the transfers, each with by how much.
    pub counters: Vec<(String, u64)>,
}

impl PortFacts {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

pub struct RailTest {
    ports: Vec<(Port, PortFacts, ErrorCounters)>,
    sysfs: Sysfs,
}

impl RailTest {
    pub fn begin() -> RailTest {
        let sysfs = Sysfs::default();
        let allowed: Vec<String> = verbs::allowed_ports(&sysfs).iter().map(Port::name).collect();
        let look = |port: Port| {
            let is_used = allowed.contains(&port.name()) && port.is_active(&sysfs);
            let facts = PortFacts {
                name: port.name(),
                state: port.state(&sysfs),
                rate: port.read("rate", &sysfs),
                gid: is_used.then(|| describe_gid(&port, &sysfs)),
                transfers: Vec::new(),
                counters: Vec::new(),
            };
            let counters = ERROR_COUNTERS.map(|name| port.counter(name, &sysfs));
            (port, facts, counters)
        };
        RailTest { ports: Port::all(&sysfs).into_iter().map(look).collect(), sysfs }
    }

    /// A port's partners are tried at once, so that dead rails cost one timeout each, and then timed one by one.
    pub fn send(&mut self, probe_addresses: &[ProbeAddress], partners: &[usize]) {
        for (_, port, _) in self.ports.iter_mut().filter(|(_, port, _)| matches!(port.gid, Some(Ok(_)))) {
            let measure = |peer: usize, time| {
                let stream = links::call_for_rail_test(&probe_addresses[peer]).map_err(|error| error.to_string())?;
                rail_test::measure(&port.name, stream, time).map_err(|error| error.message)
            };
            let tried: Vec<_> = thread::scope(|scope| {
                let tries: Vec<_> =
                    partners.iter().map(|&peer| scope.spawn(move || measure(peer, Duration::ZERO))).collect();
                tries.into_iter().map(|one| one.join().expect("a transfer does not panic")).collect()
            });
            let timed = |(&peer, tried): (&usize, Result<f64, String>)| {
                (peer, tried.and_then(|_| measure(peer, MEASURING_TIME)))
            };
            port.transfers = partners.iter().zip(tried).map(timed).collect();
        }
    }

    /// For when all nodes have sent.
    pub fn end(self) -> Vec<PortFacts> {
        let with_counters = |(port, facts, before): (Port, PortFacts, ErrorCounters)| {
            let rise = |(name, before): (&str, u64)| {
                (name.to_string(), port.counter(name, &self.sysfs).saturating_sub(before))
            };
            let counters = ERROR_COUNTERS.into_iter().zip(before).map(rise).filter(|(_, rise)| *rise > 0).collect();
            PortFacts { counters, ..facts }
        };
        self.ports.into_iter().map(with_counters).collect()
    }
}

fn describe_gid(port: &Port, sysfs: &Sysfs) -> Result<String, String> {
    let gid = verbs::gid_of(port, sysfs).map_err(|error| error.message)?;
    Ok(match port.read("link_layer", sysfs).as_str() {
        "InfiniBand" => "InfiniBand".into(),
        _ => {
            let family = if gid.address.to_canonical().is_ipv4() { "IPv4" } else { "IPv6" };
            format!("GID {} (RoCE v{}, {family})", gid.index, gid.roce_version)
        }
    })
}
