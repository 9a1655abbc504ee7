//! A listening socket that a whole job can call at once.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::libc;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

/// How long to pause when `accept` fails, which it keeps doing while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Listener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        // Connections inherit this.
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        // The kernel lowers this to what it allows.
        socket.listen(i32::MAX)?;
        TcpListener::from_std(socket.into()).map(Listener)
    }

    /// Listens on every address, IPv6 included if the machine has it.
    pub fn bind_everywhere(port: u16) -> io::Result<Listener> {
        match Listener::bind((Ipv6Addr::UNSPECIFIED, port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                Listener::bind((Ipv4Addr::UNSPECIFIED, port).into())
            }
            outcome => outcome,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a listening socket has an address")
    }

    /// Saves a wake-up and a packet for each caller: it is accepted once its request is there, and the reply
    /// acknowledges that. One that stays silent is accepted after a second.
    #[allow(unsafe_code)]
    pub(crate) fn expect_callers_to_speak_first(&self) {
        let _ = SockRef::from(&self.0).set_tcp_quickack(false);
        let (descriptor, seconds): (_, libc::c_int) = (self.0.as_raw_fd(), 1);
        let (value, length) = ((&raw const seconds).cast(), size_of_val(&seconds) as libc::socklen_t);
        // SAFETY: the kernel reads `length` bytes of `seconds`.
        unsafe { libc::setsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, length) };
    }

    pub(crate) async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.0.accept().await {
                Ok(accepted) => return accepted,
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}
