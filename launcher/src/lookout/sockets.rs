//! The ranks' TCP sockets, as the kernel lists them.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use nix::unistd::Pid;
use rsrun_proto::job::Sockets;

const ESTABLISHED: u8 = 1;
const CONNECTING: u8 = 2;
const LISTENING: u8 = 10;
/// With the shortest timeout, so many retransmissions on an open connection take 3 s. One of a SYN takes 1 s.
const MANY_RETRANSMISSIONS: u32 = 4;
const MAX_OF_A_KIND: usize = 8;

struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    retransmissions: u32,
}

/// By the text of the link that leads to each from `/proc/PID/fd`.
pub struct Table(HashMap<String, Socket>);

impl Table {
    pub fn read() -> Table {
        let text = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
        Table(text.iter().flat_map(|text| text.lines()).filter_map(parse).collect())
    }

    pub fn of(&self, processes: &[Pid], store_port: u16) -> Sockets {
        let descriptors =
            processes.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten());
        let mut found = Sockets::default();
        for socket in descriptors.filter_map(|entry| self.0.get(fs::read_link(entry.ok()?.path()).ok()?.to_str()?)) {
            let (list, address) = match (socket.state, socket.retransmissions) {
                (LISTENING, _) => (&mut found.listening, socket.local),
                (CONNECTING, _) | (ESTABLISHED, MANY_RETRANSMISSIONS..) => (&mut found.unanswered, socket.remote),
                (ESTABLISHED, _) if socket.remote.port() == store_port => (&mut found.to_store, socket.local),
                _ => continue,
            };
            if list.len() < MAX_OF_A_KIND && !list.contains(&address) {
                list.push(address);
            }
        }
        found
    }
}

fn parse(line: &str) -> Option<(String, Socket)> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, retransmissions, _, _, inode, ..] = fields[..] else { return None };
    let socket = Socket {
        local: address(local)?,
        remote: address(remote)?,
        state: u8::from_str_radix(state, 16).ok()?,
        retransmissions: u32::from_str_radix(retransmissions, 16).ok()?,
    };
    Some((format!("socket:[{inode}]"), socket))
}

/// The kernel prints an address as 32-bit words in the machine's own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip =
        <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
