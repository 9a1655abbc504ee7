//! The kernel's list of TCP sockets. The procfs crate reads it too, but leaves out the count of retransmissions.

use std::net::{IpAddr, SocketAddr};
use std::{fs, io};

pub const ESTABLISHED: u8 = 1;
pub const CONNECTING: u8 = 2;
pub const CLOSED_BY_PEER: u8 = 8;
pub const LISTENING: u8 = 10;

pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub state: u8,
    pub retransmissions: u32,
    pub user: u32,
    pub inode: u64,
}

/// Those in the network namespace of a process. It takes time in proportion to their number.
pub fn read(pid: impl std::fmt::Display) -> io::Result<Vec<TcpSocket>> {
    let ipv4 = fs::read_to_string(format!("/proc/{pid}/net/tcp"))?;
    let ipv6 = match fs::read_to_string(format!("/proc/{pid}/net/tcp6")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        outcome => outcome?,
    };
    Ok(ipv4.lines().chain(ipv6.lines()).filter_map(parse_row).collect())
}

fn parse_row(row: &str) -> Option<TcpSocket> {
    let fields: Vec<&str> = row.split_whitespace().collect();
    let [_, local, remote, state, _, _, retransmissions, user, _, inode, ..] = fields[..] else { return None };
    Some(TcpSocket {
        local: address(local)?,
        remote: address(remote)?,
        state: u8::from_str_radix(state, 16).ok()?,
        retransmissions: u32::from_str_radix(retransmissions, 16).ok()?,
        user: user.parse().ok()?,
        inode: inode.parse().ok()?,
    })
}

/// Each group of eight digits is a word in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at: usize| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(*[word(0)?, word(8)?, word(16)?, word(24)?].as_flattened().first_chunk::<16>()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
