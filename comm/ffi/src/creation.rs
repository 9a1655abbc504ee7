//! Makes a communicator in the library that all of its ranks agree on.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rsrun_comm::{Communicator, Error, ErrorKind, Gpu, Result, Seat, Settings, log, machine_identity, node_identity};
use serde::{Deserialize, Serialize};

use crate::check_in;
use crate::choice::{self, Spread};
use crate::config::Config;
use crate::handles::{self, Handle, Own, Server};
use crate::routes::{self, Routes};
use crate::vendor::{self, Vendor};

/// How long a rank that needs NVIDIA's library waits for rank 0 to need it too.
const TWIN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Outlook {
    machine: String,
    node: String,
    has_rdma: bool,
    may_forward: bool,
}

/// Returns once all ranks have called it.
pub fn make(seat: Seat, settings: Settings, config: Config, aborted: Arc<AtomicBool>) -> Result<Server> {
    let mut communicator = Communicator::meet(seat, settings, aborted.clone())?;
    communicator.open_mailbox()?;
    let routes = match settings.gpu {
        Some(gpu) => match choose(&mut communicator, gpu, &config)? {
            Choice::Ours(routes) => routes,
            Choice::Vendor(reason) => return in_vendor(&communicator, &config, aborted, &reason).map(Server::Vendor),
        },
        None => Routes::default(),
    };
    let (communicator, revoked, twin) = (Arc::new(communicator), AtomicBool::new(false), OnceLock::new());
    let own = Own { communicator, id: seat.id, config, aborted, revoked, twin, routes };
    if routes != Routes::default() {
        twin_of(&own, "it is faster for some calls, says the tuning table")?;
    }
    check_in::record_ours();
    Ok(Server::Ours(Arc::new(own)))
}

enum Choice {
    /// The GPUs are connected.
    Ours(Routes),
    Vendor(String),
}

/// Every branch depends only on what the ranks have shared, so all take the same one.
fn choose(communicator: &mut Communicator, gpu: Gpu, config: &Config) -> Result<Choice> {
    let outlook = Outlook {
        machine: machine_identity()?,
        node: node_identity()?,
        has_rdma: choice::has_rdma(),
        may_forward: vendor::is_allowed(),
    };
    let outlooks = communicator.share(&outlook)?;
    let distinct = |fact: fn(&Outlook) -> &String| outlooks.iter().map(fact).collect::<HashSet<_>>().len();
    let spread = Spread {
        machines: distinct(|outlook| &outlook.machine),
        nodes: distinct(|outlook| &outlook.node),
        ranks: outlooks.len(),
        has_rdma: outlooks.iter().all(|outlook| outlook.has_rdma),
    };
    let may_forward = outlooks.iter().all(|outlook| outlook.may_forward);
    // NVIDIA's library is loaded only when it is wanted.
    let all_have_it = |communicator: &Communicator| {
        Ok::<_, Error>(may_forward && !communicator.share(&vendor::library().is_ok())?.contains(&false))
    };
    let table = (may_forward && communicator.rank() == 0).then(|| routes::TABLE.as_ref()).flatten();
    let setup = table.and_then(|table| table.find(&gpu.name().ok()?, spread.nodes, spread.ranks));
    let measured = communicator.share(&setup.map(Routes::of))?[0];
    if let Some(objection) = spread.objection().filter(|_| measured.is_none())
        && all_have_it(communicator)?
    {
        return Ok(Choice::Vendor(objection.into()));
    }
    if let Err(error) = communicator.connect_gpus(config.blocks) {
        if !all_have_it(communicator).unwrap_or(false) {
            return Err(error);
        }
        if communicator.rank() == 0 {
            log::warn(&format!("NVIDIA's library serves a communicator, because {error}"));
        }
        return Ok(Choice::Vendor(error.message));
    }
    let routes = measured.unwrap_or_default();
    Ok(Choice::Ours(if routes != Routes::default() && all_have_it(communicator)? { routes } else { Routes::default() }))
}

/// The communicator to give to a function that only NVIDIA's library has. The first such call makes it, so all ranks
/// must make one.
pub fn in_vendors_library(comm: Handle, function: &str) -> Result<Handle> {
    let own = match comm.server()? {
        Server::Ours(own) => own,
        Server::Vendor(theirs) => return Ok(theirs),
    };
    if let Some(twin) = own.twin.get() {
        return twin.clone();
    }
    // One thread may drive several ranks, and may have a group open in NVIDIA's library.
    let reason = &format!("the program called {function}");
    std::thread::scope(|scope| {
        for rank in handles::ranks_here(&own.id) {
            scope.spawn(move || twin_of(&rank, reason));
        }
    });
    twin_of(&own, reason)
}

fn twin_of(own: &Own, reason: &str) -> Result<Handle> {
    own.twin.get_or_init(|| in_vendor(&own.communicator, &own.config, own.aborted.clone(), reason)).clone()
}

fn in_vendor(communicator: &Communicator, config: &Config, aborted: Arc<AtomicBool>, reason: &str) -> Result<Handle> {
    let no_gpu = || ErrorKind::InvalidUsage.because(format!("{reason}, which is not supported without a GPU"));
    let gpu = communicator.settings().gpu.ok_or_else(no_gpu)?;
    let vendor: &Vendor = vendor::required_by("this communicator")?;
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    let (everyone, patience) = ((0..ranks).collect::<Vec<_>>(), (aborted.clone(), Some(TWIN_TIMEOUT)));
    let mut handle = Handle::NULL;
    // SAFETY: the call blocks, so the handle and the configuration outlive it.
    gpu.with(|| unsafe {
        let id = communicator.pass_id(&everyone, "turn to NVIDIA's library", patience, || vendor.unique_id())?;
        vendor.init_rank(&mut handle, Seat { id, rank, ranks }, config.as_ptr())?;
        if aborted.load(Ordering::SeqCst) {
            vendor.call(c"ncclCommAbort", &[handle.0])?;
            return Err(ErrorKind::InvalidUsage.because("the communicator was aborted"));
        }
        Ok(())
    })?;
    check_in::record_vendor(vendor, reason);
    Ok(handle)
}
