//! Reads the keys through which PyTorch sets up its process groups.

use std::net::{IpAddr, SocketAddr};

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// Until torch 2.5 the key starts with the attempt.
fn within_groups(key: &[u8]) -> Option<&str> {
    let (before, rest) = str::from_utf8(key).ok()?.split_once("/default_pg/")?;
    (before.is_empty() || before.starts_with("//worker/attempt_")).then_some(rest)
}

pub fn is_of_a_group(key: &[u8]) -> bool {
    within_groups(key).is_some()
}

/// The value holds a host name and a `sockaddr_storage`, each after its length.
pub fn gloo_address(key: &[u8], value: &[u8]) -> Option<(u32, SocketAddr)> {
    let rest = within_groups(key)?;
    let rank = rest.strip_prefix("0//cpu//0/").or(rest.strip_prefix("0//cuda//0/"))?.parse().ok()?;
    let (name_length, rest) = value.split_first_chunk()?;
    let address = rest.get(usize::from_ne_bytes(*name_length)..)?.get(8..)?;
    let ip = match u16::from_ne_bytes(*address.first_chunk()?) {
        AF_INET => IpAddr::from(*address.get(4..)?.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*address.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((rank, SocketAddr::new(ip, u16::from_be_bytes([address[2], address[3]]))))
}
