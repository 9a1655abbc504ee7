//! The `NCCL_IB_*` settings, and the ports and addresses that follow from them.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use rsrun_sys::Sysfs;
use rsrun_sys::rdma::{Gid, Port};

use crate::{ErrorKind, Result, nccl_settings};

#[derive(Debug, Clone)]
pub struct VerbsSettings {
    gid_index: Option<u8>,
    wants_ipv6: bool,
    address_range: Option<IpNet>,
    roce_version: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    pub partition: u16,
    pub timeout: u8,
    pub retries: u8,
}

impl VerbsSettings {
    pub fn current() -> Result<VerbsSettings> {
        VerbsSettings::from(nccl_settings::get)
    }

    fn from(get: impl Fn(&str) -> Option<String>) -> Result<VerbsSettings> {
        fn parse<T: FromStr>(get: impl Fn(&str) -> Option<String>, name: &str, expected: &str) -> Result<Option<T>> {
            let complaint = |text| ErrorKind::InvalidArgument.because(format!("{name} is {text:?}, not {expected}"));
            // As in NCCL, -1 asks for the default.
            let text = get(name).filter(|text| text.trim() != "-1");
            text.map(|text| text.trim().parse().map_err(|_| complaint(text))).transpose()
        }
        let number = |name| parse::<u8>(&get, name, "a number up to 255");
        Ok(VerbsSettings {
            gid_index: number("NCCL_IB_GID_INDEX")?,
            wants_ipv6: get("NCCL_IB_ADDR_FAMILY").is_some_and(|family| family.trim().eq_ignore_ascii_case("AF_INET6")),
            address_range: parse(&get, "NCCL_IB_ADDR_RANGE", "a subnet")?,
            roce_version: number("NCCL_IB_ROCE_VERSION_NUM")?.unwrap_or(2),
            traffic_class: number("NCCL_IB_TC")?.unwrap_or(0),
            service_level: number("NCCL_IB_SL")?.unwrap_or(0),
            partition: parse(&get, "NCCL_IB_PKEY", "a number")?.unwrap_or(0),
            timeout: number("NCCL_IB_TIMEOUT")?.unwrap_or(20).min(31),
            // NCCL's default of 7 means for ever to Linux's software RoCE.
            retries: number("NCCL_IB_RETRY_CNT")?.unwrap_or(6).min(7),
        })
    }

    /// It is not to be kept for long, since the table can change when a link comes back.
    pub fn choose_gid(&self, port: &Port, sysfs: &Sysfs) -> Result<Gid> {
        let gid = match self.gid_index {
            _ if is_infiniband(port, sysfs) => port.gid(0, sysfs),
            Some(index) => port.gid(index, sysfs),
            None => port.gids(sysfs).into_iter().min_by_key(|gid| self.drawbacks(gid)),
        };
        let which = self.gid_index.map(|index| format!(" {index}, which NCCL_IB_GID_INDEX names")).unwrap_or_default();
        gid.ok_or_else(|| ErrorKind::System.because(format!("{} has no GID{which}", port.name())))
    }

    /// The worst come first. A link-local address still serves where all nodes are on one switch.
    fn drawbacks(&self, gid: &Gid) -> [bool; 4] {
        let address = gid.address.to_canonical();
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let is_outside = self.address_range.is_some_and(|range| !range.contains(&address));
        [is_link_local, is_outside, address.is_ipv6() != self.wants_ipv6, gid.roce_version != self.roce_version]
    }
}

pub fn is_infiniband(port: &Port, sysfs: &Sysfs) -> bool {
    port.read("link_layer", sysfs) == "InfiniBand"
}

/// With those that are down. EFA's ports have neither link layer, and no reliable connections.
pub fn allowed_ports(sysfs: &Sysfs) -> Vec<Port> {
    let list = nccl_settings::get("NCCL_IB_HCA").unwrap_or_default();
    let has_connections = |port: &Port| is_infiniband(port, sysfs) || port.read("link_layer", sysfs) == "Ethernet";
    let mut ports = if nccl_settings::is_on("NCCL_IB_DISABLE") { Vec::new() } else { Port::all(sysfs) };
    ports.retain(|port| has_connections(port) && is_allowed(port, &list));
    // Beside InfiniBand, a port on Ethernet usually serves storage.
    if ports.iter().any(|port| is_infiniband(port, sysfs) && port.is_active(sysfs)) {
        ports.retain(|port| is_infiniband(port, sysfs));
    }
    ports
}

/// `list` has starts of names, each perhaps with `:PORT`. `^` before it excludes them, and `=` asks for whole names.
fn is_allowed(port: &Port, list: &str) -> bool {
    let list = list.trim();
    let is_exclusion = list.starts_with('^');
    let list = list.trim_start_matches('^');
    let is_exact = list.starts_with('=');
    let names_it = |entry: &str| {
        let mut fields = entry.split(':');
        let name = fields.next().unwrap_or_default();
        let has_number =
            fields.next().and_then(|number| number.parse::<u8>().ok()).is_none_or(|its| its == port.number);
        has_number && if is_exact { port.device == name } else { port.device.starts_with(name) }
    };
    let mut entries =
        list.trim_start_matches('=').split(',').map(str::trim).filter(|entry| !entry.is_empty()).peekable();
    entries.peek().is_none() || entries.any(names_it) != is_exclusion
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn port(device: &str, number: u8) -> Port {
        Port { device: device.into(), number, path: "".into() }
    }

    #[test]
    fn the_list_of_adapters_is_read_as_nccl_reads_it() {
        let ports = [port("mlx5_1", 1), port("mlx5_1", 2), port("mlx5_10", 1), port("bnxt_re0", 1)];
        for (list, expected) in [
            ("", "1111"),
            ("mlx5", "1110"),
            ("mlx5_1", "1110"),
            ("=mlx5_1", "1100"),
            ("=mlx5_1:2, bnxt_re0,", "0101"),
            ("^=mlx5_1", "0011"),
            ("^mlx5_1:1", "0101"),
        ] {
            let allowed: String = ports.iter().map(|port| if is_allowed(port, list) { '1' } else { '0' }).collect();
            assert_eq!(allowed, expected, "{list}");
        }
    }

    #[test]
    fn a_routable_roce_v2_address_is_preferred_and_settings_win() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("class/infiniband/mlx5_0/ports/1");
        let table = [
            ("fe80::1", Some("IB/RoCE v1")),
            ("fe80::1", Some("RoCE v2")),
            ("::", Some("RoCE v2")),
            ("::ffff:10.9.0.1", None),
            ("::ffff:10.0.0.1", Some("IB/RoCE v1")),
            ("::ffff:10.0.0.1", Some("RoCE v2")),
            ("::ffff:10.1.0.1", Some("RoCE v2")),
            ("2001:db8::1", Some("RoCE v2")),
        ];
        for name in ["gids", "gid_attrs/types"] {
            fs::create_dir_all(directory.join(name)).unwrap();
        }
        for (index, (address, kind)) in table.into_iter().enumerate() {
            fs::write(directory.join(format!("gids/{index}")), address).unwrap();
            kind.inspect(|kind| fs::write(directory.join(format!("gid_attrs/types/{index}")), kind).unwrap());
        }
        let chosen = |name: &str, value: &str| {
            let settings = VerbsSettings::from(|asked| (asked == name).then(|| value.into()))?;
            settings.choose_gid(&port("mlx5_0", 1), &Sysfs { root: root.path().into() }).map(|gid| gid.index)
        };
        for (name, value, expected) in [
            ("NCCL_IB_GID_INDEX", "-1", 5),
            ("NCCL_IB_GID_INDEX", "1", 1),
            ("NCCL_IB_ROCE_VERSION_NUM", "1", 4),
            ("NCCL_IB_ADDR_RANGE", "10.1.0.0/16", 6),
            ("NCCL_IB_ADDR_FAMILY", "AF_INET6", 7),
        ] {
            assert_eq!(chosen(name, value).unwrap(), expected, "{name}");
        }
        assert_eq!(
            chosen("NCCL_IB_GID_INDEX", "2").unwrap_err().message,
            "mlx5_0:1 has no GID 2, which NCCL_IB_GID_INDEX names"
        );
        assert_eq!(chosen("NCCL_IB_TC", "high").unwrap_err().message, "NCCL_IB_TC is \"high\", not a number up to 255");
    }
}
