//! The hosts that a platform or a scheduler has given the job, by their addresses.

use std::collections::HashSet;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Mutex;

/// Names are looked up when they are needed, since a job may have thousands and a platform may publish them late.
pub struct ListedHosts(Mutex<Resolution>);

struct Resolution {
    unresolved: Vec<String>,
    addresses: HashSet<IpAddr>,
}

impl ListedHosts {
    pub fn new(hosts: Vec<String>) -> Option<ListedHosts> {
        (!hosts.is_empty())
            .then(|| ListedHosts(Mutex::new(Resolution { unresolved: hosts, addresses: HashSet::new() })))
    }

    /// `likeliest` is only looked up first, if it is listed. This may block.
    pub fn contains(&self, ip: IpAddr, likeliest: &str) -> bool {
        let Resolution { unresolved, addresses } = &mut *self.0.lock().unwrap();
        if let Some(index) = unresolved.iter().position(|host| host == likeliest) {
            unresolved.swap(0, index);
        }
        unresolved.retain(|host| {
            let found = (!addresses.contains(&ip)).then(|| (host.as_str(), 0).to_socket_addrs().ok()).flatten();
            found.map(|found| addresses.extend(found.map(|address| address.ip().to_canonical()))).is_none()
        });
        addresses.contains(&ip)
    }
}
