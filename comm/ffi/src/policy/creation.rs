//! Makes a communicator in the library that all of its ranks agree on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use rsrun_comm::membership::{Announcement, Invitation, MOST_RANKS};
use rsrun_comm::{
    Communicator, ErrorKind, Gpu, GpuLocations, GpuOptions, NewMembership, Result, Settings, UniqueId, log,
};

use super::choice::{self, Choice};
use super::{duplicates, exclusion, served_by, settings};
use crate::communicators::{Implementation, Own};
use crate::config::Config;
use crate::handle::CommHandle;
use crate::routes::Routes;
use crate::vendor::{self, Vendor, call, recording};

/// How long a rank waits for rank 0 to send it one of NVIDIA's ids.
const ID_TIMEOUT: Duration = Duration::from_secs(600);
const OUTSIDER: &str = "a rank is outside the job, or its communicator does not block";

/// What a communicator is made with, beside its id and rank.
#[derive(Clone)]
pub struct CreationOptions {
    pub gpu: Option<Gpu>,
    pub config: Config,
    pub aborted: Arc<AtomicBool>,
    /// It is split from one that only our library has, or shrunk or grown.
    pub is_derived: bool,
}

impl CreationOptions {
    fn meet(&self, rank_info: NewMembership) -> Result<Communicator> {
        Communicator::meet(rank_info, Settings { gpu: self.gpu, timeout: None }, self.aborted.clone())
    }
}

/// For one of our ids. Returns once all ranks have called it. Without a GPU, the communicator is for host memory.
pub fn with_own_id(rank_info: NewMembership, options: CreationOptions) -> Result<Implementation> {
    let mut communicator = options.meet(rank_info)?;
    communicator.open_side_channel()?;
    if let Some(gpu) = options.gpu {
        let locations = GpuLocations::gather(&communicator, gpu)?;
        let may_share = settings::shares_gpus() || settings::allows_ranks_on_one_gpu();
        let offers = communicator.share(&(vendor::library().is_ok(), may_share))?;
        if let Some(pair) = locations.processes_on_one_gpu().filter(|_| offers.iter().any(|(_, may_share)| !may_share))
        {
            return Err(duplicates::refusal(pair));
        }
        let stays_ours = locations.has_shared_gpu() || options.is_derived && rank_info.ranks == 1;
        if !stays_ours && offers.iter().all(|(has_vendor, _)| *has_vendor) {
            return turn_to_vendor(communicator, options).map(Implementation::Vendor);
        }
        warn_of_settings(rank_info.rank, locations.nodes() > 1, &options.config);
        communicator.connect_gpus(GpuOptions { blocks: options.config.blocks, needs_peer_access: false })?;
    } else {
        communicator.choose_network()?;
    }
    served_by::record_ours();
    Ok(Implementation::Ours(Own::new(communicator, options.config, Routes::All)))
}

fn warn_of_settings(rank: usize, spans_nodes: bool, config: &Config) {
    static WARNING: Once = Once::new();
    let mut names = settings::ignored(spans_nodes);
    names.extend(config.not_honoured.map(String::from));
    if !names.is_empty() {
        log::warn_once(&WARNING, rank, &format!("rsrun's library serves NCCL calls, and ignores {}", names.join(", ")));
    }
}

fn turn_to_vendor(communicator: Communicator, options: CreationOptions) -> Result<CommHandle> {
    let vendor = vendor::library()?;
    let rank = communicator.rank();
    let ranks = communicator.ranks();
    let everyone = Vec::from_iter(0..ranks);
    let limits = (options.aborted.clone(), Some(ID_TIMEOUT));
    let id = communicator.pass_id(&everyone, "turn to NVIDIA's library", limits, || vendor.unique_id())?;
    let theirs = in_vendor(vendor, &[id], NewMembership { id, rank, ranks }, &options)?;
    attach(theirs, Ok(communicator), options);
    Ok(theirs)
}

/// For ids whose invitation says to ask first.
pub fn after_asking(
    invitation: Invitation,
    ids: &[UniqueId],
    rank_info: NewMembership,
    options: CreationOptions,
) -> Result<Implementation> {
    let announcement = invitation.accept(rank_info.ranks);
    if let Some(id) = announcement.map_or(Ok(None), |announcement| announcement.answer(options.aborted.clone()))? {
        return with_own_id(NewMembership { id, ..rank_info }, options);
    }
    let vendor = vendor::required_by("a communicator with ranks outside the job")?;
    let theirs = in_vendor(vendor, ids, rank_info, &options)?;
    served_by::record_vendor(vendor, OUTSIDER);
    Ok(Implementation::Vendor(theirs))
}

/// It blocks, so the thread must have no group open.
fn in_vendor(
    vendor: &Vendor,
    ids: &[UniqueId],
    rank_info: NewMembership,
    options: &CreationOptions,
) -> Result<CommHandle> {
    let gpu = options.gpu.ok_or_else(|| ErrorKind::Cuda.because("this machine has no CUDA device"))?;
    let mut handle = CommHandle::NULL;
    // SAFETY: the call blocks, so the handle and the configuration outlive it.
    gpu.with(|| unsafe {
        vendor.init_rank(&mut handle, ids, rank_info, options.config.as_ptr())?;
        handle.detach();
        recording::note_creation(handle, rank_info.id.0);
        if options.aborted.load(Ordering::SeqCst) {
            call!(vendor, ncclCommAbort(handle))?;
            return Err(ErrorKind::InvalidUsage.because("the communicator was aborted"));
        }
        Ok(handle)
    })
}

/// Our part in a communicator that the program makes in NVIDIA's library.
pub struct PendingAttach {
    rank_info: NewMembership,
    options: CreationOptions,
    announcement: std::result::Result<Announcement, &'static str>,
}

impl PendingAttach {
    /// It must come before NVIDIA's library is called, and does not wait for other ranks.
    pub fn announce(rank_info: NewMembership, config: Config) -> PendingAttach {
        let gpu = if exclusion().is_some() { None } else { Gpu::current().ok().flatten() };
        let objection = match rank_info.ranks {
            1 => Some("it has one rank"),
            ranks if ranks > MOST_RANKS => Some("no record of rsrun tune covers so many ranks"),
            _ => (config.returns_early || gpu.is_none()).then_some(OUTSIDER),
        };
        let announcement = match (Invitation::read_from(&rank_info.id), objection) {
            (None, _) => Err(reason_without_invitation()),
            (Some(invitation), None) => invitation.accept(rank_info.ranks).ok_or(OUTSIDER),
            (Some(invitation), Some(objection)) => {
                if rank_info.rank == 0 {
                    invitation.decline();
                }
                Err(objection)
            }
        };
        PendingAttach {
            rank_info,
            options: CreationOptions { gpu, config, aborted: Arc::default(), is_derived: false },
            announcement,
        }
    }

    /// `made` is what NVIDIA's library has answered. If it has made the communicator, all ranks call this together.
    pub fn finish(self, made: Result<CommHandle>) -> Result<()> {
        let PendingAttach { rank_info, options, announcement } = self;
        let theirs = match (made, options.gpu) {
            (Ok(theirs), _) => theirs,
            (Err(error), _) if error.kind == ErrorKind::InProgress => {
                served_by::record_vendor(vendor::library()?, announcement.err().unwrap_or(OUTSIDER));
                return Err(error);
            }
            (Err(error), Some(gpu)) => return Err(duplicates::explain(error, rank_info, gpu)),
            (Err(error), None) => return Err(error),
        };
        let id = announcement.and_then(|announcement| {
            announcement.hang_up();
            announcement.answer(Arc::default()).ok().flatten().ok_or(OUTSIDER)
        });
        let id = id.map_err(|reason| ErrorKind::InvalidUsage.because(reason));
        attach(theirs, id.and_then(|id| options.meet(NewMembership { id, ..rank_info })), options);
        Ok(())
    }
}

fn reason_without_invitation() -> &'static str {
    exclusion().or_else(choice::lack_of_records).unwrap_or("the unique id was made outside the job")
}

/// All ranks of the parent call this together, after NVIDIA's library has split it. Those without a colour have no
/// child.
pub fn attach_to_child(parent: &Own, (colour, key): (Option<i32>, i32), child: CommHandle, config: Config) {
    let Ok(Some(rank_info)) = parent.communicator.split(colour, key) else { return };
    if rank_info.ranks > 1 && !config.returns_early {
        let gpu = parent.communicator.settings().gpu;
        let options = CreationOptions { gpu, config, aborted: Arc::default(), is_derived: false };
        attach(child, options.meet(rank_info), options);
    }
}

/// NVIDIA's communicator works whatever happens here, so a failure is only a reason to leave all calls to it. Ours is
/// kept even if it takes no call, because a record may cover a part that is split off.
fn attach(theirs: CommHandle, communicator: Result<Communicator>, options: CreationOptions) {
    let Ok(vendor) = vendor::library() else { return };
    let chosen = communicator.and_then(|mut communicator| {
        let choice = match options.gpu.filter(|_| communicator.ranks() > 1) {
            Some(gpu) => choice::choose(&mut communicator, gpu, vendor, &options.config)?,
            None => Choice::vendor("it has one rank"),
        };
        theirs.attach(Own::new(communicator, options.config, choice.routes));
        Ok(choice)
    });
    match chosen.unwrap_or_else(|error| Choice::vendor(&error.message)) {
        Choice { routes: Routes::None, reason } => served_by::record_vendor(vendor, &reason),
        Choice { routes: Routes::All, .. } => served_by::record_ours(),
        Choice { reason, .. } => served_by::record_both(vendor, &reason),
    }
}
