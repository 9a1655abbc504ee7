//! InfiniBand and RoCE, through libibverbs. A rail is a port of ours together with one of the peer's.

mod abi;
mod connection;
mod queue_pair;
mod settings;
mod striping;

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use rsrun_sys::Sysfs;
use rsrun_sys::rdma::{Gid, Port};
use serde_json::Value;

use self::connection::{DEPTHS, EXTRA_BYTES, MAX_RAILS, VerbsConnection, VerbsDescription};
use self::queue_pair::{Adapter, QueuePair};
pub use self::settings::allowed_ports;
use self::settings::{VerbsSettings, is_infiniband};
use super::affinity::{Nearness, Preference};
use super::endpoint::{Endpoint, RING_BYTES, RdmaProvider, Rings, own_host_name};
use crate::{ErrorKind, Result};

pub fn has_ports(sysfs: &Sysfs) -> bool {
    allowed_ports(sysfs).iter().any(|port| port.is_active(sysfs))
}

/// The address that the port would use.
pub fn gid_of(port: &Port, sysfs: &Sysfs) -> Result<Gid> {
    VerbsSettings::current()?.choose_gid(port, sysfs)
}

struct OpenPort {
    port: Port,
    adapter: Adapter,
    gid: Gid,
    traits: Traits,
    nearness: Nearness,
}

/// What decides which two ports make a rail.
#[derive(Clone, Copy)]
struct Traits {
    /// Among the node's ports, including those that are down.
    place: usize,
    is_infiniband: bool,
    gid: Ipv6Addr,
}

pub struct VerbsNetwork {
    /// The preferred ones come first.
    ports: Vec<OpenPort>,
    settings: VerbsSettings,
}

impl VerbsNetwork {
    pub(super) fn open(preference: &Preference, is_wanted: impl Fn(&Port) -> bool) -> Result<VerbsNetwork> {
        let sysfs = Sysfs::default();
        let settings = VerbsSettings::current()?;
        let active =
            allowed_ports(&sysfs).into_iter().enumerate().filter(|(_, port)| port.is_active(&sysfs) && is_wanted(port));
        let open = |((place, port), nearness): ((usize, Port), Nearness)| {
            let gid = settings.choose_gid(&port, &sysfs)?;
            let traits = Traits { place, is_infiniband: is_infiniband(&port, &sysfs), gid: gid.address };
            Ok(OpenPort { adapter: Adapter::open(&port.device)?, port, gid, traits, nearness })
        };
        let ranked = preference.order(active.collect(), |(_, port)| &port.path);
        let ports = those_that_succeed(ranked.into_iter().map(open), usize::MAX, "no port is active")?;
        Ok(VerbsNetwork { ports, settings })
    }

    /// # Safety
    /// The rings must outlive it.
    unsafe fn queue_pair(&self, open: &OpenPort, rings: &Rings) -> Result<(QueuePair, Nearness)> {
        let OpenPort { port, adapter, gid, traits, nearness } = open;
        let sysfs = Sysfs::default();
        let has_moved = port.gid(gid.index, &sysfs) != Some(*gid);
        let gid = if has_moved { self.settings.choose_gid(port, &sysfs)? } else { *gid };
        // SAFETY: as the caller promises.
        let queue_pair =
            unsafe { QueuePair::new((*adapter, port, gid), traits.is_infiniband, rings, DEPTHS, &self.settings) };
        Ok((queue_pair?, *nearness))
    }

    /// Makes queue pairs on the first of these ports that allow it, and describes each with the number that it came with.
    fn prepare<'a>(
        &self,
        ports: impl Iterator<Item = (usize, &'a OpenPort)>,
        lack: &str,
    ) -> Result<(VerbsConnection, VerbsDescription)> {
        let rings = Rings::new(EXTRA_BYTES)?;
        // SAFETY: they are dropped before the rings, here and in the connection.
        let made = ports.map(|(number, port)| Ok((number, unsafe { self.queue_pair(port, &rings) }?)));
        let made = those_that_succeed(made, MAX_RAILS, lack)?;
        let rails = made.iter().map(|(number, (queue_pair, _))| (*number, queue_pair.address.clone())).collect();
        let description = VerbsDescription { host: own_host_name(), memory: rings.start() as u64, rails };
        let queue_pairs = made.into_iter().map(|(_, queue_pair)| queue_pair).collect();
        Ok((VerbsConnection::new(queue_pairs, rings, self.settings.clone()), description))
    }
}

impl RdmaProvider for VerbsNetwork {
    fn describe(&self) -> String {
        self.ports.iter().take(MAX_RAILS).map(|open| open.port.name()).collect::<Vec<_>>().join(" and ")
    }

    fn locked_bytes_per_link(&self) -> usize {
        self.ports.len().min(MAX_RAILS) * (2 * RING_BYTES + EXTRA_BYTES)
    }

    fn offer(&self) -> Result<(Box<dyn Endpoint>, Value)> {
        let (connection, offer) = self.prepare(self.ports.iter().map(|port| (port.traits.place, port)), "")?;
        Ok((Box::new(connection), serde_json::to_value(offer)?))
    }

    fn answer(&self, offer: Value) -> Result<(Box<dyn Endpoint>, Value)> {
        let offer: VerbsDescription = serde_json::from_value(offer)?;
        let traits = |(place, address): &(usize, queue_pair::QueuePairAddress)| Traits {
            place: *place,
            is_infiniband: address.is_infiniband,
            gid: address.gid,
        };
        let own: Vec<Traits> = self.ports.iter().map(|port| port.traits).collect();
        let pairs = pair_up(&Vec::from_iter(offer.rails.iter().map(traits)), &own);
        let ports = pairs.into_iter().map(|(offered, own)| (offered, &self.ports[own]));
        let (mut connection, answer) = self.prepare(ports, "one node has InfiniBand, and the other RoCE")?;
        let rails = answer.rails.iter().map(|(offered, _)| offer.rails[*offered].1.clone()).enumerate().collect();
        connection.join(VerbsDescription { rails, ..offer })?;
        Ok((Box::new(connection), serde_json::to_value(answer)?))
    }
}

/// Up to `most` of them, or else the first error.
fn those_that_succeed<T>(outcomes: impl Iterator<Item = Result<T>>, most: usize, lack: &str) -> Result<Vec<T>> {
    let mut first_error = None;
    let successes: Vec<T> = outcomes
        .filter_map(|outcome| outcome.map_err(|error| _ = first_error.get_or_insert(error)).ok())
        .take(most)
        .collect();
    if successes.is_empty() {
        Err(first_error.unwrap_or_else(|| ErrorKind::System.because(lack)))
    } else {
        Ok(successes)
    }
}

/// Some fabrics join only like rails. Ports belong together if their subnets are alike, or else their places.
fn pair_up(offered: &[Traits], own: &[Traits]) -> Vec<(usize, usize)> {
    let likeness = |one: Traits, other: Traits| {
        let subnet_bits = if one.gid.to_ipv4_mapped().is_some() { 120 } else { 64 };
        ((one.gid.to_bits() ^ other.gid.to_bits()).leading_zeros().min(subnet_bits), one.place == other.place)
    };
    let mut candidates: Vec<_> = (0..offered.len()).flat_map(|a| (0..own.len()).map(move |b| (a, b))).collect();
    candidates.retain(|&(a, b)| offered[a].is_infiniband == own[b].is_infiniband);
    candidates.sort_by_key(|&(a, b)| Reverse(likeness(offered[a], own[b])));
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (a, b) in candidates {
        if pairs.iter().all(|pair| pair.0 != a && pair.1 != b) {
            pairs.push((a, b));
        }
    }
    pairs.sort();
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(list: &[(usize, &str)]) -> Vec<Traits> {
        let traits = |&(place, gid): &(usize, &str)| Traits {
            place,
            is_infiniband: gid.starts_with("fe80"),
            gid: gid.parse().unwrap(),
        };
        list.iter().map(traits).collect()
    }

    #[test]
    fn ports_are_paired_by_link_layer_subnet_and_place() {
        let roce = ports(&[(0, "::ffff:10.78.0.1"), (1, "::ffff:10.79.0.1")]);
        assert_eq!(pair_up(&roce, &ports(&[(0, "::ffff:10.79.0.2"), (1, "::ffff:10.78.0.2")])), [(0, 1), (1, 0)]);
        assert_eq!(pair_up(&roce, &ports(&[(0, "::ffff:10.79.0.2")])), [(1, 0)]);
        let infiniband = ports(&[(2, "fe80::1"), (0, "fe80::8")]);
        assert_eq!(pair_up(&infiniband, &ports(&[(0, "fe80::2"), (1, "fe80::3"), (2, "fe80::9")])), [(0, 2), (1, 0)]);
        assert_eq!(pair_up(&infiniband, &roce), []);
    }
}
