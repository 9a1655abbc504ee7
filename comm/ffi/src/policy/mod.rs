//! Which library serves a communicator.
//!
//! Under `--comm auto`, ids and handles are NVIDIA's, so that they work wherever NVIDIA's do. Where a record of
//! `rsrun tune` applies, a communicator of ours stands beside NVIDIA's and takes some of its calls. Ours serves alone
//! only where NVIDIA's cannot: under `--comm bundled`, without a GPU or that library, and for ranks that share a GPU.

mod choice;
pub mod creation;
mod duplicates;
pub mod served_by;
mod settings;

use std::sync::atomic::{AtomicBool, Ordering};

use rsrun_comm::membership::{Invitation, MembershipServer};
use rsrun_comm::{ErrorKind, Result, UniqueId, in_background, nccl_settings};

use crate::vendor::root_relay::RootRelay;
use crate::vendor::{self, Vendor};

const FIRST_TO_SHARE_GPUS: i32 = 23000;

static ENCRYPTED: AtomicBool = AtomicBool::new(false);

pub fn note_encryption() {
    ENCRYPTED.store(true, Ordering::Relaxed);
}

pub fn is_encrypted() -> bool {
    ENCRYPTED.load(Ordering::Relaxed)
}

/// Why our library cannot even take part in making a communicator.
fn exclusion() -> Option<&'static str> {
    if is_encrypted() {
        Some("the program asked for encryption")
    } else if nccl_settings::get("NCCL_COMM_ID").is_some() {
        Some("NCCL_COMM_ID says where the ranks meet")
    } else {
        rsrun_comm::is_driver_hidden().then_some("a stub libcuda.so hides the driver from rsrun")
    }
}

/// NVIDIA's library, unless ours must serve alone whatever the ranks are.
fn usable_vendor() -> Option<&'static Vendor> {
    vendor::library().ok().filter(|_| exclusion().is_some() || rsrun_comm::may_have_gpu())
}

fn refuses_shared_gpus(vendor: &Vendor) -> bool {
    vendor.version < FIRST_TO_SHARE_GPUS || !settings::allows_ranks_on_one_gpu()
}

/// For `ncclCommInitAll`, whose ranks are threads. No record covers those.
pub fn vendor_for_threads(share_a_gpu: bool) -> Option<&'static Vendor> {
    usable_vendor().filter(|_| !(share_a_gpu && settings::shares_gpus()))
}

/// Whoever makes the id decides for all who use it whether our library is considered.
pub fn unique_id() -> Result<UniqueId> {
    let Some(vendor) = usable_vendor() else { return UniqueId::new() };
    let id = vendor.unique_id();
    if exclusion().is_some() {
        id
    } else if settings::shares_gpus() && refuses_shared_gpus(vendor) {
        id.and_then(invite_before_vendor).or_else(|_| UniqueId::new())
    } else if settings::shares_gpus() || choice::lack_of_records().is_none() {
        id.map(|id| invite(id).unwrap_or(id))
    } else {
        id
    }
}

fn invite(id: UniqueId) -> Result<UniqueId> {
    let (mut server, invitation) = MembershipServer::open(false)?;
    let id = with_invitation(id, invitation)?;
    in_background("rsrun-members", move || _ = server.serve(None)).map(|()| id)
}

/// The job's ranks wait at the server without trying NVIDIA's library, so only the relay can tell it that another
/// process has come.
fn invite_before_vendor(id: UniqueId) -> Result<UniqueId> {
    let (server, invitation) = MembershipServer::open(true)?;
    let (relay, id) = RootRelay::open(id)?;
    let id = with_invitation(id, invitation)?;
    in_background("rsrun-members", move || _ = relay.serve(server)).map(|()| id)
}

fn with_invitation(id: UniqueId, invitation: Invitation) -> Result<UniqueId> {
    invitation.write_into(id).ok_or_else(|| ErrorKind::Internal.because("NVIDIA's unique id has no room to spare"))
}
