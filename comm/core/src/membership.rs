//! Finds out whether all ranks of a communicator with one of NVIDIA's ids use this library, in this job.
//!
//! Whoever makes the id also opens a server, and writes an invitation to it into bytes that NVIDIA's library leaves
//! empty. Ranks of the job announce themselves there. If all do, they get an id of ours. Other processes never come, so
//! the server gives up as soon as a rank hangs up, which it does once NVIDIA's library has heard from everyone.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use rsrun_sys::fork::PrivateFd;
use rsrun_sys::random;

use crate::bootstrap::{BUILD, own_host};
use crate::tracer::fingerprint;
use crate::transport::listener::{self, Incoming, Listener};
use crate::transport::socket::{self, SocketAddress};
use crate::wait::WaitLimits;
use crate::{Result, UniqueId};

/// Larger communicators never depend on our connections.
pub const MOST_RANKS: usize = 512;
/// NVIDIA's library uses about 40 bytes.
const INVITATION_OFFSET: usize = 80;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Invitation {
    server: SocketAddr,
    secret: u128,
    /// The ranks may share a GPU, which NVIDIA's library would refuse. So they ask the server before they try it.
    pub ask_first: bool,
}

impl Invitation {
    /// `None` if NVIDIA's library has left no room.
    pub fn write_into(self, mut id: UniqueId) -> Option<UniqueId> {
        let ip = match self.server.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let port = self.server.port().to_le_bytes();
        let flag = [self.ask_first.into()];
        let bytes = [&job_name()[..], &self.secret.to_le_bytes(), &ip.octets(), &port, &flag].concat();
        let room = &mut id.0[INVITATION_OFFSET..];
        room.iter().all(|&byte| byte == 0).then(|| room[..bytes.len()].copy_from_slice(&bytes))?;
        Some(id)
    }

    /// `None` also if it is meant for another job.
    pub fn read_from(id: &UniqueId) -> Option<Invitation> {
        let (secret, rest) = id.0[INVITATION_OFFSET..].strip_prefix(&job_name())?.split_first_chunk()?;
        let (ip, rest) = rest.split_first_chunk::<16>()?;
        let (port, rest) = rest.split_first_chunk()?;
        let server = SocketAddr::new(Ipv6Addr::from(*ip).to_canonical(), u16::from_le_bytes(*port));
        Some(Invitation { server, secret: u128::from_le_bytes(*secret), ask_first: rest[0] != 0 })
    }

    /// `None` if the server cannot be reached, or has given up.
    pub fn accept(self, ranks: usize) -> Option<Announcement> {
        let limits = WaitLimits { timeout: Some(CONNECT_TIMEOUT), ..WaitLimits::default() };
        listener::connect(SocketAddress::Network(self.server), self.secret, &ranks, None, &limits, "")
            .ok()?
            .map(Announcement)
    }

    /// Makes the server give up.
    pub fn decline(self) {
        self.accept(0);
    }
}

fn job_name() -> [u8; 8] {
    fingerprint((BUILD, ["TORCHELASTIC_RUN_ID", "RSRUN_MASTER_PORT"].map(std::env::var_os))).to_le_bytes()
}

/// A rank's connection to the server.
pub struct Announcement(PrivateFd);

impl Announcement {
    /// Tells the server that every rank which will ever come has come.
    pub fn hang_up(&self) {
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Write);
    }

    /// `None` if the server has given up.
    pub fn answer(self, aborted: std::sync::Arc<std::sync::atomic::AtomicBool>) -> Result<Option<UniqueId>> {
        let reply = socket::receive_all(&self.0, &WaitLimits { aborted, timeout: None }, String::new)?;
        Ok(reply.try_into().ok())
    }
}

pub struct MembershipServer {
    listener: Listener,
    /// Each says how many ranks there are.
    members: Vec<Incoming<usize>>,
}

#[derive(PartialEq)]
pub enum Attendance {
    AllCame,
    GaveUp,
    Interrupted,
}

impl MembershipServer {
    pub fn open(ask_first: bool) -> Result<(MembershipServer, Invitation)> {
        let (listener, server) = socket::listen_on_network(&own_host())?;
        let secret = random::secret()?;
        let listener = Listener::new(vec![listener], secret);
        Ok((MembershipServer { listener, members: Vec::new() }, Invitation { server, secret, ask_first }))
    }

    /// Returns early if `interrupt` becomes readable. Dropping the server gives up.
    pub fn serve(&mut self, interrupt: Option<BorrowedFd>) -> Result<Attendance> {
        let mut ending = None;
        loop {
            while let Some(member) = self.listener.admit(MOST_RANKS)? {
                self.members.push(member);
            }
            if !self.members.is_empty() && self.members.iter().all(|member| member.payload == self.members.len()) {
                let id = UniqueId::new()?;
                // A new socket has room for it. A rank that has died is for the others to find missing.
                self.members.drain(..).for_each(|member| _ = socket::send(&member.socket, [&id.0, &[]]));
                return Ok(Attendance::AllCame);
            }
            if let Some(ending) = ending {
                return Ok(ending);
            }
            let watched = self.members.iter().map(|member| member.socket.as_fd()).chain(interrupt);
            let mut descriptors: Vec<_> = watched.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
            let watched = descriptors.len();
            descriptors.extend(self.listener.descriptors());
            let _ = poll(&mut descriptors, PollTimeout::NONE);
            let ready = descriptors[..watched].iter().position(|descriptor| descriptor.any() == Some(true));
            ending = ready
                .map(|index| if index < self.members.len() { Attendance::GaveUp } else { Attendance::Interrupted });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(ranks: usize, members: usize) -> Vec<Option<[u8; 128]>> {
        let (mut server, invitation) = MembershipServer::open(false).unwrap();
        let id = invitation.write_into(UniqueId([0; _])).unwrap();
        let requests: Vec<_> =
            (0..members).map(|_| Invitation::read_from(&id).unwrap().accept(ranks).unwrap()).collect();
        requests[0].hang_up();
        server.serve(None).unwrap();
        drop(server);
        requests.into_iter().map(|request| request.answer(Default::default()).unwrap().map(|id| id.0)).collect()
    }

    #[test]
    fn ranks_get_an_id_only_if_all_have_come() {
        let all = answers(3, 3);
        assert!(all[0].is_some() && all.iter().all(|id| *id == all[0]));
        assert_eq!(answers(3, 2), [None, None]);
    }

    #[test]
    fn an_id_without_room_or_without_an_invitation_is_left_alone() {
        assert!(MembershipServer::open(true).unwrap().1.write_into(UniqueId([7; _])).is_none());
        assert_eq!(Invitation::read_from(&UniqueId([0; _])), None);
    }
}
