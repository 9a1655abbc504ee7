//! The state and the error counters of the RDMA ports, and of the interface that the job uses.

use rsrun_proto::job::{HardwareFault, Severity};
use rsrun_sys::Sysfs;
use rsrun_sys::rdma::Port;

pub struct PortReading {
    name: String,
    is_up: bool,
    /// How often the link has gone down, or has had to be trained again.
    flaps: u64,
    errors: u64,
}

pub fn read(interface: Option<&str>, sysfs: &Sysfs) -> Vec<PortReading> {
    let of_rdma = |port: &Port| PortReading {
        name: format!("port {}", port.name()),
        is_up: port.is_active(sysfs),
        flaps: port.counter("link_downed", sysfs) + port.counter("link_error_recovery", sysfs),
        errors: port.counter("symbol_error", sysfs) + port.counter("port_rcv_errors", sysfs),
    };
    let of_interface = |name: &str| {
        let number = |file| sysfs.read(&format!("class/net/{name}/{file}")).ok()?.parse::<u64>().ok();
        Some(PortReading {
            name: format!("interface {name}"),
            // An interface that is down keeps its node from reporting. When it is back, it has flapped.
            is_up: true,
            flaps: number("carrier_down_count")?,
            errors: number("statistics/rx_crc_errors")?,
        })
    };
    Port::all(sysfs).iter().map(of_rdma).chain(interface.and_then(of_interface)).collect()
}

pub fn faults(host: &str, before: &[PortReading], now: &[PortReading]) -> Vec<HardwareFault> {
    let fault = |before: &PortReading| {
        let (severity, text) = match now.iter().find(|port| port.name == before.name).filter(|port| port.is_up) {
            None => (Severity::Broken, "has gone down"),
            Some(port) if port.flaps > before.flaps => (Severity::Passing, "has lost its link for a moment"),
            Some(port) if port.errors > before.errors => (Severity::Slow, "is receiving damaged packets"),
            Some(_) => return None,
        };
        Some(HardwareFault { host: host.into(), gpu: None, severity, text: format!("{} {text}", before.name) })
    };
    before.iter().filter(|port| port.is_up).filter_map(fault).collect()
}
