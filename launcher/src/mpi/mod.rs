//! Makes one MPI world of a job's ranks. MPICH and Intel MPI ask for it by PMI, and Open MPI by PMIx.
//!
//! Each rank has a port on loopback, and nothing more happens until it calls there, so other programs pay nothing.

mod pmi;
pub mod pmix;
mod world;

use std::ffi::{OsStr, OsString};
use std::future::pending;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::geteuid;
use rsrun_server::running_time::now;
use rsrun_sys::sockets::{self, Owner};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Barrier, OnceCell};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use crate::os::vars::Vars;
pub use pmi::Abort;
pub use world::Share;
use world::World;

/// An outer launcher's, which would lead a rank into that launcher's world.
const FOREIGN_VARIABLES: [&str; 7] = [
    "PMI_FD",
    "PMIX_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "OMPI_APP_CTX_NUM_PROCS",
    "OMPI_UNIVERSE_SIZE",
];

/// For a rank's next MPI program to wait until the end of its last one has been noticed.
const TIME_TO_HANG_UP: Duration = Duration::from_millis(200);

/// What the monitor needs to know.
#[derive(Default)]
pub struct MpiState {
    /// The indices of the ranks that wait in `MPI_Init` for others to call it, each with the time at which it came.
    pub waiting: Vec<(usize, Instant)>,
    pub is_used: bool,
    /// Why the rank with that index cannot go on.
    pub failure: Option<(usize, anyhow::Error)>,
}

/// Serves one attempt, until it is dropped.
pub struct MpiService {
    server: Arc<MpiServer>,
    tasks: JoinSet<()>,
}

struct MpiServer {
    share: Share,
    vars: Vars,
    state: Arc<Mutex<MpiState>>,
    /// For this agent's ranks.
    all_here: Barrier,
    world: OnceCell<World>,
    pmi: pmi::KeyValueSpace,
    pmix: OnceCell<pmix::Helper>,
}

pub fn is_foreign_variable(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    FOREIGN_VARIABLES.iter().any(|start| name.starts_with(start)) && !name.starts_with("PMIX_MCA_")
}

impl MpiService {
    pub fn new(share: Share, vars: Vars, state: Arc<Mutex<MpiState>>) -> MpiService {
        let all_here = Barrier::new(share.ranks.len());
        let pmi = pmi::KeyValueSpace::new(share.ranks.len());
        let server = MpiServer { share, vars, state, all_here, world: OnceCell::new(), pmi, pmix: OnceCell::new() };
        MpiService { server: Arc::new(server), tasks: JoinSet::new() }
    }

    /// Returns the variables that lead this agent's rank `index` here.
    pub fn listen_for(&mut self, index: usize) -> Result<Vec<(OsString, OsString)>> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        self.tasks.spawn(self.server.clone().accept(TcpListener::from_std(listener)?, index));
        let share = &self.server.share;
        let rank = share.ranks.start + index as u32;
        let mut variables = vec![("PMI_PORT", address.to_string()), ("PMI_ID", rank.to_string())];
        // Intel MPI would work out the ranks' nodes from Slurm's variables, which describe the agents.
        variables.push(("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping".into()));
        let variables = variables.into_iter().chain(pmix::variables(&share.name, rank, address, &self.server.vars));
        Ok(variables.map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl MpiServer {
    /// A rank runs one MPI program at a time. Another of its processes, such as a worker that imports mpi4py again, is
    /// hung up on.
    async fn accept(self: Arc<Self>, listener: TcpListener, index: usize) {
        let mut next = None;
        loop {
            let mut client = match next.take() {
                Some(client) => client,
                None => next_of_owner(&listener).await,
            };
            let mut serving = pin!(self.serve(&mut client, index));
            let served = loop {
                let newcomer = tokio::select! {
                    served = &mut serving => break served,
                    newcomer = next_of_owner(&listener) => newcomer,
                };
                if let Ok(served) = timeout(TIME_TO_HANG_UP, &mut serving).await {
                    next = Some(newcomer);
                    break served;
                }
            };
            if let Err(error) = served {
                self.state.lock().unwrap().failure.get_or_insert((index, error));
                // If it were hung up on, Open MPI would go on as a world of one.
                pending::<()>().await;
            }
        }
    }

    /// An error of the connection is none of this, since the rank's own end tells of that.
    async fn serve(&self, client: &mut TcpStream, index: usize) -> Result<()> {
        let mut first = [0];
        if client.set_nodelay(true).is_err() || !matches!(client.peek(&mut first).await, Ok(1)) {
            return Ok(());
        }
        let world = self.await_world(index).await?;
        if first == *b"c" {
            return self.pmi.serve(client, self.share.ranks.start + index as u32, world).await;
        }
        let start = async || {
            let world = world.clone();
            let vars = self.vars.clone();
            spawn_blocking(move || pmix::Helper::start(world, &vars)).await?
        };
        let mut helper =
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.pmix.get_or_try_init(start).await?.port)).await?;
        helper.set_nodelay(true)?;
        let _ = tokio::io::copy_bidirectional(client, &mut helper).await;
        Ok(())
    }

    async fn await_world(&self, index: usize) -> Result<&World> {
        self.state.lock().unwrap().is_used = true;
        self.state.lock().unwrap().waiting.push((index, now()));
        if !self.world.initialized() {
            self.all_here.wait().await;
        }
        let gather = async || {
            let share = self.share.clone();
            // The store fails when the attempt ends, for a reason of its own.
            match spawn_blocking(move || World::gather(share)).await? {
                Ok(world) => anyhow::Ok(world),
                Err(_) => pending().await,
            }
        };
        let world = self.world.get_or_try_init(gather).await;
        self.state.lock().unwrap().waiting.retain(|(waiter, _)| *waiter != index);
        world
    }
}

async fn next_of_owner(listener: &TcpListener) -> TcpStream {
    while let Ok((client, from)) = listener.accept().await {
        let owner = listener.local_addr().and_then(|to| sockets::owner(from, to));
        if owner.is_ok_and(|owner| owner == Some(Owner::User(geteuid().as_raw()))) {
            return client;
        }
    }
    pending().await
}
