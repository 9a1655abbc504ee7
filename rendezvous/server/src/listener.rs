//! A listening socket that a whole job can call at once.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpStream};

/// How long to pause when `accept` fails, which it keeps doing while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// While callers come in a rush, they are let in together at this interval.
const RUSH_INTERVAL: Duration = Duration::from_micros(300);
/// So that those who are in already get their turn.
const MAX_BATCH: usize = 64;
/// A process starts with room for 64 descriptors. This many take half a megabyte.
const ROOM_FOR_DESCRIPTORS: u64 = 1 << 16;
const MANY_DESCRIPTORS: RawFd = 100;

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
        let value = (&raw const seconds).cast();
        let length = size_of_val(&seconds) as libc::socklen_t;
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

/// Gives each caller to `admit`, which returns whether an earlier one is still waiting for its turn.
///
/// Waking up costs as much as a connection, and so does asking a node about it. So in a rush the socket is not watched,
/// but emptied at intervals. A lone caller is accepted at once.
#[allow(unsafe_code)]
pub(crate) async fn accept_all(
    mut listener: Listener,
    mut admit: impl FnMut(TcpStream, SocketAddr) -> bool,
) -> io::Result<()> {
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
    // SAFETY: the descriptor is borrowed, so it stays open and the same.
    let alarm = unsafe { AsyncFd::register_with_interest(timer.as_fd(), Interest::READABLE) }?;
    loop {
        let (stream, from) = listener.accept().await;
        make_room_beyond(&stream);
        if !admit(stream, from) {
            continue;
        }
        let unwatched = Socket::from(listener.0.into_std()?);
        let mut accepted = 2;
        while accepted > 1 {
            if accepted < MAX_BATCH {
                timer.set(Expiration::OneShot(RUSH_INTERVAL.into()), TimerSetTimeFlags::empty())?;
                alarm.readable().await?.clear_ready();
            } else {
                tokio::task::yield_now().await;
            }
            let callers = std::iter::from_fn(|| {
                let (socket, from) = unwatched.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).ok()?;
                TcpStream::from_std(socket.into()).ok().zip(from.as_socket())
            });
            accepted = callers.take(MAX_BATCH).fold(0, |count, (stream, from)| {
                make_room_beyond(&stream);
                admit(stream, from);
                count + 1
            });
        }
        listener = Listener(TcpListener::from_std(unwatched.into())?);
    }
}

/// Each time that the kernel doubles a threaded process's table of descriptors, `accept` stalls for some 10 ms.
fn make_room_beyond(stream: &TcpStream) {
    static GROWN: Once = Once::new();
    if stream.as_raw_fd() >= MANY_DESCRIPTORS {
        GROWN.call_once(|| {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            let last = limit.min(ROOM_FOR_DESCRIPTORS) as RawFd - 1;
            let _ = fcntl(stream, FcntlArg::F_DUPFD_CLOEXEC(last)).map(nix::unistd::close);
        });
    }
}
