//! The ranks' TCP sockets, as the kernel lists them.

use std::collections::HashMap;

use nix::unistd::Pid;
use rsrun_proto::job::Sockets;
use rsrun_sys::tcp_table::{self, CONNECTING, ESTABLISHED, LISTENING, TcpSocket};

use crate::os::tree;

/// With the shortest timeout, so many retransmissions on an open connection take 3 s. One of a SYN takes 1 s.
const MANY_RETRANSMISSIONS: u32 = 4;
const MAX_OF_A_KIND: usize = 8;

/// By their inodes.
pub struct SocketTable(HashMap<u64, TcpSocket>);

impl SocketTable {
    pub fn read() -> SocketTable {
        SocketTable(tcp_table::read("self").into_iter().flatten().map(|socket| (socket.inode, socket)).collect())
    }

    pub fn of(&self, processes: &[Pid], store_port: u16) -> Sockets {
        let inodes = processes.iter().flat_map(|&pid| tree::sockets_of(pid));
        let mut found = Sockets::default();
        for socket in inodes.filter_map(|inode| self.0.get(&inode)) {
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
