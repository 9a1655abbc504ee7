//! How the ranks of a new communicator find each other.
//!
//! Making an id opens a listener, the root. Each rank tells the root where it listens and gets the whole list back.
//! A rank then connects to the two beside it, and to any other only when they first have something to say.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rsrun_sys::random;
use serde::{Deserialize, Serialize};

use crate::algorithm_files::FileSet;
use crate::tracer::fingerprint;
use crate::transport::listener::{self, Incoming, Listener, padded};
use crate::transport::socket::{self, SocketAddress};
use crate::transport::{Mesh, RankAddresses, RdmaWish, rdma};
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result, in_background};

/// A hash of the library's sources, given by the build that embeds it.
pub const BUILD: &str = match option_env!("RSRUN_LIBRARY_ID") {
    Some(id) => id,
    None => "unbundled",
};

/// `ncclUniqueId`. One rank makes it, and hands it to the others by any means.
#[repr(C)]
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "Vec<u8>", try_from = "Vec<u8>")]
pub struct UniqueId(pub [u8; 128]);

impl From<UniqueId> for Vec<u8> {
    fn from(id: UniqueId) -> Vec<u8> {
        id.0.into()
    }
}

impl TryFrom<Vec<u8>> for UniqueId {
    type Error = crate::Error;

    fn try_from(bytes: Vec<u8>) -> Result<UniqueId> {
        bytes.try_into().map(UniqueId).map_err(|_| ErrorKind::Remote.because("a peer's unique id is malformed"))
    }
}

/// A rank's place in a communicator that is yet to be made.
#[derive(Clone, Copy)]
pub struct NewMembership {
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
}

#[derive(Serialize, Deserialize)]
struct RootAddress {
    secret: u128,
    root: SocketAddr,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    build: String,
    rank: usize,
    ranks: usize,
    contact: RankAddresses,
    files: FileSet,
}

/// The root's reply.
type Directory = std::result::Result<Vec<RankAddresses>, String>;

/// Where a rank is, and how it may reach the others there.
#[derive(Clone, Copy)]
pub struct Site {
    /// Equal for ranks that can share memory.
    pub node: u64,
    pub single_copy: bool,
    pub rdma: RdmaWish,
}

impl Site {
    pub fn within(self, part: &str) -> Site {
        Site { node: fingerprint((self.node, part)), ..self }
    }

    pub fn current() -> Result<Site> {
        let node = fingerprint((rsrun_sys::interfaces::stack_id(), own_host()));
        let rdma = if rdma::is_worth_trying() { RdmaWish::IfFaster } else { RdmaWish::No };
        match std::env::var("RSRUN_TRANSPORT").unwrap_or_default().as_str() {
            "" | "auto" => Ok(Site { node, single_copy: true, rdma }),
            "rdma" => Ok(Site { node, single_copy: true, rdma: RdmaWish::Insisted }),
            "shm" => Ok(Site { node, single_copy: false, rdma }),
            "tcp" => Ok(Site { node: random::word()?, single_copy: false, rdma: RdmaWish::No }),
            other => {
                Err(ErrorKind::InvalidUsage.because(format!("RSRUN_TRANSPORT={other} is not auto, rdma, shm or tcp")))
            }
        }
    }
}

impl UniqueId {
    pub fn new() -> Result<UniqueId> {
        let (listener, root) = socket::listen_on_network(&own_host())?;
        let secret = random::secret()?;
        in_background("rsrun-root", move || _ = serve_root(Listener::new(vec![listener], secret)))?;
        Ok(UniqueId(padded(&RootAddress { secret, root })))
    }
}

pub fn connect(id: &UniqueId, rank: usize, ranks: usize, files: FileSet, limits: WaitLimits) -> Result<Mesh> {
    // A communicator takes several descriptors for each peer, and programs make dozens. NCCL raises the limit too.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    connect_from(Site::current()?, id, rank, ranks, files, limits)
}

pub fn connect_from(
    site: Site,
    id: &UniqueId,
    rank: usize,
    ranks: usize,
    files: FileSet,
    limits: WaitLimits,
) -> Result<Mesh> {
    let RootAddress { secret, root } = serde_json::from_slice(&id.0).map_err(|_| {
        ErrorKind::InvalidArgument.because("the unique id was not made by rsrun's library; do all ranks use it?")
    })?;
    let (on_network, address) = socket::listen_on_network(&own_host())?;
    let contact = RankAddresses { address, node: site.node, local_name: random::word()?, rdma: site.rdma };
    let listener = Listener::new(vec![on_network, socket::listen_on_node(contact.local_name)?], secret);

    let introduction = Introduction { build: BUILD.into(), rank, ranks, contact, files };
    let whom = "the rank that made the unique id";
    let lost = || ErrorKind::Remote.because(format!("{whom} has closed its connection, or the id has been used"));
    let to_root = listener::connect(SocketAddress::Network(root), secret, &introduction, None, &limits, whom)?
        .ok_or_else(lost)?;
    let reply = socket::receive_all(&to_root, &limits, || format!("all {ranks} ranks to join"))?;
    let directory = serde_json::from_slice::<Directory>(&reply).map_err(|_| lost())?;
    let directory = directory.map_err(|reason| ErrorKind::InvalidUsage.because(reason))?;
    Mesh::new(rank, directory, listener, site.single_copy, limits)
}

/// The address that the launcher chose for this node, which in a one-node job is loopback.
pub fn own_host() -> String {
    std::env::var("RSRUN_ADDRESS").unwrap_or("127.0.0.1".into())
}

fn serve_root(mut listener: Listener) -> Result<()> {
    let mut callers = Vec::<Incoming<Introduction>>::new();
    let limits = WaitLimits::default();
    let expected = |caller: Option<&Incoming<Introduction>>| caller.map_or(1, |caller| caller.payload.ranks);
    // Everyone is heard before any is refused, so that everyone learns why.
    while callers.len() < expected(callers.first()) && expected(callers.last()) == expected(callers.first()) {
        match listener.admit(expected(callers.first()))? {
            Some(caller) => callers.push(caller),
            None => limits.wait(&mut listener.descriptors().collect::<Vec<_>>(), String::new)?,
        }
    }
    callers.sort_by_key(|caller| caller.payload.rank);
    let conflict = callers.windows(2).find_map(|pair| disagreement(&pair[0].payload, &pair[1].payload));
    let directory: Directory =
        conflict.map_or_else(|| Ok(callers.iter().map(|caller| caller.payload.contact).collect()), Err);
    let reply = serde_json::to_vec(&directory)?;
    // This thread is usually in rank 0's process, which may exit as soon as it is refused.
    for Incoming { socket, .. } in callers.into_iter().rev() {
        let mut rest = &reply[..];
        while let Ok(bytes) = socket::send(&socket, [rest, &[]])
            && bytes < rest.len()
        {
            rest = &rest[bytes..];
            limits.wait(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], String::new)?;
        }
    }
    Ok(())
}

fn disagreement(a: &Introduction, b: &Introduction) -> Option<String> {
    if a.build != b.build {
        Some(format!("rank {} has build {} of rsrun's library, but rank {} has {}", a.rank, a.build, b.rank, b.build))
    } else if a.ranks != b.ranks {
        Some(format!("rank {} expects {} ranks, but rank {} expects {}", a.rank, a.ranks, b.rank, b.ranks))
    } else if a.rank == b.rank {
        Some(format!("two callers claim to be rank {}", a.rank))
    } else {
        FileSet::difference((a.rank, a.files), (b.rank, b.files))
    }
}
