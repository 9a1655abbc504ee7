//! This node's interfaces, and which of them the user's settings allow or insist on.

use anyhow::{Result, anyhow, ensure};
use rsrun_proto::job::network::{Interface, LinkQuality, NetworkInfo};
use rsrun_sys::Sysfs;
use rsrun_sys::interfaces::{self, InterfaceAddress};

use crate::config::values::InterfaceChoice;
use crate::os::vars::Vars;

/// `ARPHRD_INFINIBAND`.
const INFINIBAND_TYPE: u32 = 32;
/// A host full of containers has hundreds, and none of those is a cluster's network.
const MAX_INTERFACES: usize = 32;

/// `choice` comes with the setting that made it. Without one, the job follows the user's interface for NCCL, or
/// else for gloo. Whoever answers probes fills in the port and the token.
pub fn network_info(
    addresses: &[InterfaceAddress],
    choice: Option<(&str, &InterfaceChoice)>,
    vars: &Vars,
    sysfs: &Sysfs,
) -> Result<NetworkInfo> {
    // Like gloo and NCCL, take an interface's first address, unless the user has asked for another.
    let mut candidates: Vec<&InterfaceAddress> = Vec::new();
    for address in
        addresses.iter().filter(|address| choice.is_some_and(|(_, choice)| choice.admits(address))).chain(addresses)
    {
        if candidates.iter().all(|known| known.interface != address.interface) {
            candidates.push(address);
        }
    }
    let mut names: Vec<&str> = Vec::new();
    addresses
        .iter()
        .for_each(|address| names.extend(Some(address.interface.as_str()).filter(|name| !names.contains(name))));
    let lacks = |setting: &str| {
        let present: Vec<String> =
            candidates.iter().take(8).map(|address| format!("{} ({})", address.interface, address.ip)).collect();
        anyhow!("{setting} matches no running interface; there are {}", present.join(", "))
    };

    let mut demands = Vec::new();
    let mut allowed = None;
    if let Some(list) = vars.text("GLOO_SOCKET_IFNAME") {
        let setting = format!("GLOO_SOCKET_IFNAME={list}");
        let wanted: Vec<&str> = list.split(',').collect();
        ensure!(wanted.iter().all(|name| names.contains(name)), lacks(&setting));
        demands.extend(wanted.iter().map(|name| (setting.clone(), name.to_string())));
        allowed = Some(wanted);
    }
    if let Some(pattern) = vars.text("NCCL_SOCKET_IFNAME") {
        let setting = format!("NCCL_SOCKET_IFNAME={pattern}");
        let matches: Vec<&str> = names.iter().copied().filter(|name| nccl_matches(pattern, name)).collect();
        // NCCL starts on the first, whether or not it leads anywhere.
        demands.push((setting.clone(), matches.first().ok_or_else(|| lacks(&setting))?.to_string()));
        allowed = Some(matches);
    }
    if let Some((setting, choice)) = choice {
        let matches: Vec<&str> = candidates
            .iter()
            .filter(|address| choice.admits(address))
            .map(|address| address.interface.as_str())
            .collect();
        ensure!(!matches.is_empty(), lacks(&format!("{setting} {choice}")));
        allowed = Some(matches);
    }

    let demanded = |name: &str| demands.iter().any(|(_, demanded)| demanded == name);
    let mut interfaces: Vec<Interface> = candidates
        .iter()
        .map(|address| Interface {
            name: address.interface.clone(),
            ip: address.ip,
            quality: quality(&address.interface, sysfs),
            eligible: allowed.as_ref().is_none_or(|allowed| allowed.contains(&address.interface.as_str())),
        })
        .collect();
    interfaces.retain(|interface| {
        !interface.ip.is_loopback() || demanded(&interface.name) || allowed.is_some() && interface.eligible
    });
    interfaces
        .sort_by_key(|interface| std::cmp::Reverse((demanded(&interface.name), interface.eligible, interface.quality)));
    interfaces.truncate(MAX_INTERFACES);
    Ok(NetworkInfo { stack: interfaces::stack_id(), interfaces, demands, probe_port: 0, token: 0 })
}

/// What cannot be read counts as nothing: on virtual machines, much cannot.
fn quality(name: &str, sysfs: &Sysfs) -> LinkQuality {
    let number = |file: &str| {
        sysfs.read(&format!("class/net/{name}/{file}")).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    };
    LinkQuality { infiniband: number("type") == INFINIBAND_TYPE, megabits: number("speed"), mtu: number("mtu") }
}

/// A list of prefixes. A leading `^` turns it round, and a leading `=` asks for whole names.
fn nccl_matches(pattern: &str, name: &str) -> bool {
    let (excludes, list) = pattern.strip_prefix('^').map_or((false, pattern), |list| (true, list));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    let mut prefixes = list.split(',').filter(|prefix| !prefix.is_empty());
    prefixes.any(|prefix| if exact { name == prefix } else { name.starts_with(prefix) }) != excludes
}

/// The value of `NCCL_SOCKET_IFNAME` that means these interfaces alone.
pub fn nccl_pattern(names: &[&str], addresses: &[InterfaceAddress]) -> String {
    let list = names.join(",");
    let mut others = addresses.iter().map(|address| address.interface.as_str()).filter(|name| !names.contains(name));
    if others.any(|other| nccl_matches(&list, other)) { format!("={list}") } else { list }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses() -> Vec<InterfaceAddress> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth1", "192.0.2.1"),
            ("eth10", "198.51.100.1"),
            ("eth1", "2001:db8::1"),
        ];
        all.map(|(interface, ip)| InterfaceAddress { interface: interface.into(), ip: ip.parse().unwrap() }).into()
    }

    /// The eligible addresses, and the interfaces that must work.
    fn outcome(choice: Option<&str>, vars: &[(&str, &str)]) -> Result<String> {
        let choice: Option<InterfaceChoice> = choice.map(|choice| choice.parse().unwrap());
        let nothing = Sysfs { root: "/nonexistent".into() };
        let found = network_info(
            &addresses(),
            choice.as_ref().map(|choice| ("--interface", choice)),
            &vars.iter().copied().collect(),
            &nothing,
        )?;
        let eligible =
            found.interfaces.iter().filter(|interface| interface.eligible).map(|interface| interface.ip.to_string());
        Ok(eligible.chain(found.demands.into_iter().map(|(_, name)| name)).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn settings_narrow_the_choice() {
        assert_eq!(outcome(None, &[]).unwrap(), "172.17.0.1 192.0.2.1 198.51.100.1");
        assert_eq!(outcome(Some("2001:db8::/32"), &[("GLOO_SOCKET_IFNAME", "eth10")]).unwrap(), "2001:db8::1 eth10");
        assert_eq!(outcome(None, &[("NCCL_SOCKET_IFNAME", "eth1")]).unwrap(), "192.0.2.1 198.51.100.1 eth1");
        assert_eq!(outcome(None, &[("NCCL_SOCKET_IFNAME", "^=lo,eth1")]).unwrap(), "172.17.0.1 198.51.100.1 docker0");
        assert!(
            outcome(Some("ib0"), &[])
                .unwrap_err()
                .to_string()
                .starts_with("--interface ib0 matches no running interface")
        );
    }

    #[test]
    fn nccl_is_told_a_whole_name_only_where_a_prefix_would_not_do() {
        assert_eq!(
            [&["eth1"][..], &["eth10"], &["eth1", "eth10"]].map(|names| nccl_pattern(names, &addresses())),
            ["=eth1", "eth10", "eth1,eth10"]
        );
    }
}
