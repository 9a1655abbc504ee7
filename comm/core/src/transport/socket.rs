//! Sockets that never block, never raise SIGPIPE, and stay out of child processes.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, SockaddrStorage, UnixAddr, sockopt,
};
use rsrun_sys::fork::PrivateFd;

use crate::wait::WaitLimits;
use crate::{ErrorKind, Result};

pub const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

#[derive(Clone, Copy)]
pub enum SocketAddress {
    Network(SocketAddr),
    /// In the abstract namespace, which leaves no file behind.
    Node(u64),
}

pub fn listen_on_network(host: &str) -> Result<(PrivateFd, SocketAddr)> {
    let listen = || -> io::Result<_> {
        let listener = TcpListener::bind((host, 0))?;
        // All ranks may call at once.
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit the options.
        tune(&listener)?;
        let address = listener.local_addr()?;
        Ok((PrivateFd::new(listener), address))
    };
    listen().map_err(|error| ErrorKind::System.because(format!("cannot listen on {host}: {error}")))
}

pub fn listen_on_node(name: u64) -> io::Result<PrivateFd> {
    let listener = open(AddressFamily::Unix)?;
    socket::bind(listener.as_raw_fd(), &on_node(name)?)?;
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener)
}

/// `None` if nobody listens there.
pub fn connect(address: SocketAddress, limits: &WaitLimits, whom: &str) -> Result<Option<PrivateFd>> {
    let place = if let SocketAddress::Network(address) = address { format!(" at {address}") } else { String::new() };
    let failure = |error: Errno| ErrorKind::Remote.because(format!("cannot reach {whom}{place}: {}", error.desc()));
    let (stream, mut outcome) = begin_connection(address).map_err(failure)?;
    if outcome == Err(Errno::EINPROGRESS) {
        limits.wait(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], || format!("{whom}{place}"))?;
        let code = socket::getsockopt(&stream, sockopt::SocketError).map_err(failure)?;
        outcome = if code == 0 { Ok(()) } else { Err(Errno::from_raw(code)) };
    }
    match outcome {
        Ok(()) => Ok(Some(stream)),
        Err(Errno::ECONNREFUSED | Errno::ECONNRESET | Errno::EPIPE) => Ok(None),
        Err(error) => Err(failure(error)),
    }
}

fn begin_connection(address: SocketAddress) -> nix::Result<(PrivateFd, nix::Result<()>)> {
    match address {
        SocketAddress::Network(address) => {
            let stream = open(if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 })?;
            tune(&stream)?;
            let outcome = socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(address));
            Ok((stream, outcome))
        }
        SocketAddress::Node(name) => {
            let stream = open(AddressFamily::Unix)?;
            let outcome = socket::connect(stream.as_raw_fd(), &on_node(name)?);
            Ok((stream, outcome))
        }
    }
}

/// A node that loses power closes nothing, so an idle connection to it is given up after about half a minute.
fn tune(stream: &impl AsFd) -> nix::Result<()> {
    socket::setsockopt(stream, sockopt::TcpNoDelay, &true)?;
    socket::setsockopt(stream, sockopt::KeepAlive, &true)?;
    socket::setsockopt(stream, sockopt::TcpKeepIdle, &10)?;
    socket::setsockopt(stream, sockopt::TcpKeepInterval, &3)
}

fn open(family: AddressFamily) -> nix::Result<PrivateFd> {
    socket::socket(family, SockType::Stream, FLAGS, None).map(PrivateFd::new)
}

fn on_node(name: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("rsrun/{name:016x}").as_bytes())
}

/// Returns how many bytes there was room for.
pub fn send(stream: &PrivateFd, parts: [&[u8]; 2]) -> nix::Result<usize> {
    let raw = stream.as_raw_fd();
    let flags = MsgFlags::MSG_NOSIGNAL;
    settled(match parts {
        [only, []] | [[], only] => socket::send(raw, only, flags),
        _ => socket::sendmsg::<()>(raw, &parts.map(IoSlice::new), &[], flags, None),
    })
}

/// Returns how many bytes were there. The end of the stream is `EPIPE`.
pub fn receive(stream: &PrivateFd, into: &mut [u8]) -> nix::Result<usize> {
    match socket::recv(stream.as_raw_fd(), into, MsgFlags::empty()) {
        Ok(0) => Err(Errno::EPIPE),
        outcome => settled(outcome),
    }
}

/// All that comes until the connection ends.
pub fn receive_all(stream: &PrivateFd, limits: &WaitLimits, awaited: impl Fn() -> String) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    let mut part = [0; 16 << 10];
    loop {
        match receive(stream, &mut part) {
            Ok(0) => limits.wait(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)], &awaited)?,
            Ok(bytes) => all.extend(&part[..bytes]),
            Err(_) => return Ok(all),
        }
    }
}

fn settled(outcome: nix::Result<usize>) -> nix::Result<usize> {
    match outcome {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        Err(Errno::ECONNRESET) => Err(Errno::EPIPE),
        other => other,
    }
}
