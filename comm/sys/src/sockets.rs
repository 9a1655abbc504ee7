//! What the kernel knows of a TCP connection.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;
const LISTENING: u8 = 10;

/// How long ago anything last came from the other machine, be it only the answer to a keep-alive.
pub fn silence(connection: impl AsFd) -> io::Result<Duration> {
    // SAFETY: the structure holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (descriptor, mut length) = (connection.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes.
    let outcome =
        unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length) };
    nix::Error::result(outcome)?;
    Ok(Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()))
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
    static KERNEL: Mutex<Option<OwnedFd>> = Mutex::new(None);
    let mut kernel = KERNEL.lock().unwrap();
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
    let open = || socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol);
    let opened = kernel.take().map_or_else(open, Ok)?;
    let kernel = kernel.insert(opened).as_raw_fd();
    let ask = |interface: u32| -> io::Result<Option<Owner>> {
        // The answer is queued before this returns, so none is ever left over for the next question.
        send(kernel, &request(local, remote, interface), MsgFlags::empty())?;
        let mut reply = [0; 512];
        let length = recv(kernel, &mut reply, MsgFlags::empty())?;
        Ok(parse(&reply[..length]))
    };
    if let Some(owner) = ask(0)? {
        return Ok(Some(owner));
    }
    // Any user can bind a socket to an interface, which hides it from the first question.
    let interfaces = nix::net::if_::if_nameindex()?;
    interfaces.iter().find_map(|interface| ask(interface.index()).transpose()).transpose()
}

/// A `nlmsghdr` and an `inet_diag_req_v2`.
fn request(local: SocketAddr, remote: SocketAddr, interface: u32) -> Vec<u8> {
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let padded = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let header = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
    ];
    let (all_states, no_cookie) = ([0xFF; 4], [0xFF; 8]);
    let question = [
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &all_states,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
    ];
    [
        header.concat(),
        question.concat(),
        padded(local.ip()),
        padded(remote.ip()),
        interface.to_ne_bytes().into(),
        no_cookie.into(),
    ]
    .concat()
}

/// A `nlmsghdr` and an `inet_diag_msg`, or an error. Without a connection, the kernel answers with a listener.
fn parse(reply: &[u8]) -> Option<Owner> {
    let (header, socket) = reply.split_first_chunk::<16>()?;
    let word = |at: usize| socket.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes);
    let (user, inode) = (word(64)?, word(68)?);
    let is_connection = header[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && socket[1] != LISTENING;
    is_connection.then_some(if inode == 0 { Owner::Nobody } else { Owner::User(user) })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_its_users_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let client = TcpStream::connect(server).unwrap();
        let (_accepted, address) = listener.accept().unwrap();
        // SAFETY: the call cannot fail.
        assert_eq!(owner(address, server).unwrap(), Some(Owner::User(unsafe { libc::geteuid() })));
        assert_eq!(owner(server, ([127, 0, 0, 1], 1).into()).unwrap(), None);
        drop(client);
        assert_eq!(owner(address, server).unwrap(), Some(Owner::Nobody));
    }
}
