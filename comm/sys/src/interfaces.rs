//! This machine's network addresses.

use std::io;
use std::net::IpAddr;

use nix::net::if_::InterfaceFlags;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterfaceAddress {
    pub interface: String,
    pub ip: IpAddr,
}

/// The addresses of the interfaces that are running, less IPv6 link-local ones, which mean nothing to another host.
pub fn addresses() -> io::Result<Vec<InterfaceAddress>> {
    let up = nix::ifaddrs::getifaddrs()?
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING));
    let addresses = up.filter_map(|entry| {
        let address = entry.address?;
        let ip = match address.as_sockaddr_in() {
            Some(v4) => IpAddr::V4(v4.ip()),
            None => IpAddr::V6(Some(address.as_sockaddr_in6()?.ip()).filter(|ip| !ip.is_unicast_link_local())?),
        };
        Some(InterfaceAddress { interface: entry.interface_name, ip })
    });
    Ok(addresses.collect())
}

/// Equal for processes that have the same interfaces: those on one machine and in one network namespace.
pub fn stack_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net").unwrap_or_default().display())
}
