//! What the kernel knows of a TCP connection.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

use crate::tcp_table::{self, LISTENING, TcpSocket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;

/// How long ago anything last came from the other machine, be it only the answer to a keep-alive.
pub fn silence(connection: impl AsFd) -> io::Result<Duration> {
    // SAFETY: the structure holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let descriptor = connection.as_fd().as_raw_fd();
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    let outcome =
        unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length) };
    nix::Error::result(outcome)?;
    Ok(Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()))
}

/// Keeps a TCP connection from backing off further, so that it notices the end of an outage. Linux before 6.15 cannot.
pub fn retransmit_every_second(connection: impl AsFd) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let (descriptor, milliseconds): (_, libc::c_int) = (connection.as_fd().as_raw_fd(), 1000);
    let length = size_of_val(&milliseconds) as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes.
    unsafe {
        libc::setsockopt(descriptor, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const milliseconds).cast(), length)
    };
}

#[derive(Debug, PartialEq)]
pub enum Owner {
    User(u32),
    /// Its process has closed it.
    Nobody,
}

/// Whose socket in this network namespace has these two ends, if any has.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Owner>> {
    // Opening and closing it costs several times as much as a question.
    static KERNEL: OnceLock<Mutex<OwnedFd>> = OnceLock::new();
    let kernel = match KERNEL.get() {
        Some(kernel) => kernel,
        None => match open_sock_diag() {
            Some(opened) => KERNEL.get_or_init(|| opened.into()),
            None => return owner_by_proc(local, remote),
        },
    };
    let kernel = kernel.lock().unwrap();
    let on = |interface: u32| ask(&kernel, local, remote, interface).map(|found| found?.owner());
    if let Some(owner) = on(0)? {
        return Ok(Some(owner));
    }
    // Any user can bind a socket to an interface, which hides it from the first question.
    let interfaces = nix::net::if_::if_nameindex()?;
    interfaces.iter().find_map(|interface| on(interface.index()).transpose()).transpose()
}

/// A kernel without the module for TCP answers as if no socket existed, so it is tried on one that does.
fn open_sock_diag() -> Option<OwnedFd> {
    let family = AddressFamily::Netlink;
    let protocol = SockProtocol::NetlinkSockDiag;
    let kernel = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol).ok()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
    ask(&kernel, listener.local_addr().ok()?, (Ipv4Addr::LOCALHOST, 1).into(), 0).ok()?.map(|_| kernel)
}

/// A socket as the kernel describes it.
struct SocketEntry {
    state: u8,
    user: u32,
    inode: u64,
}

impl SocketEntry {
    /// Without a connection, the kernel answers with a listener.
    fn owner(&self) -> Option<Owner> {
        (self.state != LISTENING).then_some(if self.inode == 0 { Owner::Nobody } else { Owner::User(self.user) })
    }
}

fn ask(kernel: &OwnedFd, local: SocketAddr, remote: SocketAddr, interface: u32) -> io::Result<Option<SocketEntry>> {
    // The answer is queued before this returns, so none is ever left over for the next question.
    send(kernel.as_raw_fd(), &request(local, remote, interface), MsgFlags::empty())?;
    let mut reply = [0; 512];
    let length = recv(kernel.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    Ok(parse(&reply[..length]))
}

fn owner_by_proc(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Owner>> {
    let found = tcp_table::read("self")?.into_iter().find(|socket| (socket.local, socket.remote) == (local, remote));
    Ok(found.and_then(|TcpSocket { state, user, inode, .. }| SocketEntry { state, user, inode }.owner()))
}

/// A `nlmsghdr` and an `inet_diag_req_v2`.
fn request(local: SocketAddr, remote: SocketAddr, interface: u32) -> [u8; REQUEST_BYTES as usize] {
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = [0; _];
    let mut put = |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
    let all_states = [0xFF; 4];
    let no_cookie = [0xFF; 8];
    put(0, &REQUEST_BYTES.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    put(16, &[family as u8, libc::IPPROTO_TCP as u8]);
    put(20, &all_states);
    for (end, port_at, ip_at) in [(local, 24, 28), (remote, 26, 44)] {
        put(port_at, &end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => put(ip_at, &ip.octets()),
            IpAddr::V6(ip) => put(ip_at, &ip.octets()),
        }
    }
    put(60, &interface.to_ne_bytes());
    put(64, &no_cookie);
    request
}

/// A `nlmsghdr` and an `inet_diag_msg`, or an error.
fn parse(reply: &[u8]) -> Option<SocketEntry> {
    let (header, socket) = reply.split_first_chunk::<16>()?;
    let word = |at: usize| socket.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes);
    let user = word(64)?;
    let inode = word(68)?.into();
    (header[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()).then_some(SocketEntry { state: socket[1], user, inode })
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn a_connection_is_its_users_until_it_is_closed() {
        assert!(open_sock_diag().is_some());
        // PyTorch calls an IPv4 address from an IPv6 socket.
        let ips: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()];
        for (owner, ip) in [owner, owner_by_proc].into_iter().flat_map(|way| ips.map(|ip| (way, ip))) {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let server = listener.local_addr().unwrap();
            let client = TcpStream::connect((ip, server.port())).unwrap();
            let (_accepted, address) = listener.accept().unwrap();
            // SAFETY: the call cannot fail.
            assert_eq!(owner(address, server).unwrap(), Some(Owner::User(unsafe { libc::geteuid() })));
            assert_eq!(owner(server, ([127, 0, 0, 1], 1).into()).unwrap(), None);
            drop(client);
            assert_eq!(owner(address, server).unwrap(), Some(Owner::Nobody));
        }
    }
}
