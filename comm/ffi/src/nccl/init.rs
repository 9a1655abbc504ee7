//! The calls that make communicators.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rsrun_comm::membership::Invitation;
use rsrun_comm::{Communicator, Gpu, NewMembership, Result, UniqueId, in_background};

use super::life_cycle;
use crate::communicators::{Implementation, Own};
use crate::config::Config;
use crate::group::{self, forward};
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, guarded, natural, required};
use crate::policy::creation::{self, CreationOptions, PendingAttach};
use crate::policy::served_by;
use crate::vendor::recording;
use crate::{policy, vendor};

type RawConfig = *const c_void;
/// Where a new handle goes. The caller keeps it valid until its group ends.
type HandleSlot = *mut CommHandle;
type Aborted = Arc<AtomicBool>;

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Ours are JSON, which begins in a way that the random number at the start of NVIDIA's does not.
fn is_ours(id: &UniqueId) -> bool {
    id.0.starts_with(b"{\"secret\"")
}

unsafe fn slot_at(slot: HandleSlot) -> Result<&'static mut CommHandle> {
    // SAFETY: the caller keeps it valid for as long as it is used.
    required(unsafe { slot.as_mut() }, "the place for the communicator")
}

/// A handle is given out at once, so that another thread can abort the wait. `make` may make nothing.
fn create(
    slot: &'static mut CommHandle,
    make: impl FnOnce(Aborted) -> Result<Option<Implementation>> + Send + 'static,
) -> Result<()> {
    let (handle, entry) = CommHandle::reserve(false);
    *slot = handle;
    group::defer(move |_| {
        match make(entry.aborted.clone()) {
            Ok(Some(ours @ Implementation::Ours(_))) => _ = entry.made.set(Ok(ours)),
            other => {
                handle.forget();
                *slot = other
                    .as_ref()
                    .ok()
                    .and_then(|implementation| implementation.as_ref()?.theirs())
                    .unwrap_or(CommHandle::NULL);
                other?;
            }
        }
        Ok(())
    })
}

fn create_in_background(
    slot: &mut CommHandle,
    make: impl FnOnce(Aborted) -> Result<Implementation> + Send + 'static,
) -> Result<()> {
    let (handle, entry) = CommHandle::reserve(true);
    let make = move || _ = entry.made.set(guarded(|| make(entry.aborted.clone())));
    in_background("rsrun-init", make).inspect_err(|_| handle.forget())?;
    *slot = handle;
    group::in_progress()
}

/// The ranks meet at the first id, unless NVIDIA's library takes them all.
unsafe fn join(slot: HandleSlot, ids: &[UniqueId], rank: c_int, ranks: c_int, raw_config: RawConfig) -> Result<()> {
    let id = *required(ids.first(), "commIds")?;
    let rank_info = NewMembership { id, rank: natural(rank, "rank")?, ranks: natural(ranks, "nranks")? };
    // SAFETY: nccl.h asks the same of the caller.
    let (slot, config) = unsafe { (slot_at(slot)?, Config::read(raw_config)?.unwrap_or_default()) };
    let invitation = Invitation::read_from(&id).filter(|invitation| invitation.ask_first);
    if !is_ours(&id) && invitation.is_none() {
        let vendor = group::vendor()?;
        let pending = PendingAttach::announce(rank_info, config);
        *slot = CommHandle::NULL;
        // SAFETY: nccl.h asks the same of the caller.
        let begun = unsafe { vendor.init_rank(slot, ids, rank_info, raw_config) };
        slot.detach();
        recording::note_creation(*slot, id.0);
        return match begun {
            Ok(()) => group::defer(move |ended| pending.finish(ended.map(|()| *slot))),
            Err(error) => pending.finish(Err(error)),
        };
    }
    let gpu = Gpu::current()?;
    let returns_early = config.returns_early;
    let ids = ids.to_vec();
    let make = move |aborted| {
        let options = CreationOptions { gpu, config, aborted, is_derived: false };
        match invitation {
            Some(invitation) => creation::after_asking(invitation, &ids, rank_info, options),
            None => creation::with_own_id(rank_info, options),
        }
    };
    if returns_early { create_in_background(slot, make) } else { create(slot, |aborted| make(aborted).map(Some)) }
}

/// Makes a communicator from one of ours, whose configuration it has unless it is given another.
unsafe fn derive(
    parent: Arc<Own>,
    slot: HandleSlot,
    config: RawConfig,
    find_rank: impl FnOnce(&Communicator, Aborted) -> Result<Option<NewMembership>> + Send + 'static,
) -> Result<()> {
    // SAFETY: nccl.h asks the same of the caller.
    let (slot, config) = unsafe { (slot_at(slot)?, Config::read(config)?.unwrap_or(parent.config.clone())) };
    create(slot, move |aborted| {
        let rank_info = find_rank(&parent.communicator, aborted.clone())?;
        let options = CreationOptions { gpu: parent.communicator.settings().gpu, config, aborted, is_derived: true };
        rank_info.map(|rank_info| creation::with_own_id(rank_info, options)).transpose()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Option<&mut UniqueId>) -> c_int {
    answer(|| {
        let id = required(id, "uniqueId")?;
        policy::unique_id().map(|made| *id = made)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRank(comm: HandleSlot, ranks: c_int, id: UniqueId, rank: c_int) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { ncclCommInitRankConfig(comm, ranks, id, rank, std::ptr::null()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm: HandleSlot,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe { join(comm, &[id], rank, ranks, config) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankScalable(
    comm: HandleSlot,
    ranks: c_int,
    rank: c_int,
    count: c_int,
    ids: *const UniqueId,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe { join(comm, array(ids, count, "commIds")?, rank, ranks, config) })
}

unsafe fn array<'a, T>(first: *const T, count: c_int, name: &str) -> Result<&'a [T]> {
    match natural(count, &format!("the length of {name}"))? {
        0 => Ok(&[]),
        // SAFETY: the caller vouches for so many.
        count => required((!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) }), name),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitAll(comms: HandleSlot, count: c_int, devices: *const c_int) -> c_int {
    // SAFETY: each array is null or has `count` entries.
    answer(|| unsafe {
        let ranks = array(comms, count, "comms")?.len();
        let ordinals =
            if devices.is_null() { Vec::from_iter(0..count) } else { array(devices, count, "devlist")?.into() };
        let share_a_gpu = (0..ranks).any(|rank| ordinals[..rank].contains(&ordinals[rank]));
        if let Some(vendor) = policy::vendor_for_threads(share_a_gpu) {
            forward!(ncclCommInitAll(comms, count, devices))?;
            served_by::record_vendor(vendor, "no record of rsrun tune covers several ranks in one process");
            return Ok(());
        }
        let gpus = ordinals.into_iter().map(Gpu::numbered).collect::<Result<Vec<_>>>()?;
        let id = UniqueId::new()?;
        group::enter()?;
        let begun = gpus.into_iter().enumerate().try_for_each(|(rank, gpu)| {
            create(&mut *comms.add(rank), move |aborted| {
                let options = CreationOptions { gpu: Some(gpu), config: Config::default(), aborted, is_derived: false };
                creation::with_own_id(NewMembership { id, rank, ranks }, options).map(Some)
            })
        });
        begun.and(group::leave()?.map_or(Ok(()), |group| group.launch()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSplit(
    comm: CommHandle,
    colour: c_int,
    key: c_int,
    child: HandleSlot,
    config: RawConfig,
) -> c_int {
    let choice = ((colour != NO_COLOUR).then_some(colour), key);
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let parent = match comm.implementation()? {
            Implementation::Ours(parent) => {
                return derive(parent, child, config, move |own, _| own.split(choice.0, choice.1));
            }
            Implementation::Vendor(parent) => parent,
        };
        let name = recording::name_of_child(parent, colour);
        forward!(ncclCommSplit(parent, colour, key, child, config))?;
        let child = slot_at(child)?;
        let config = Config::read(config)?;
        let attached = parent.attached();
        group::defer(move |ended| {
            ended?;
            child.detach();
            name.inspect(|name| recording::note_creation(*child, name));
            if let Some(parent) = attached {
                creation::attach_to_child(&parent, choice, *child, config.unwrap_or(parent.config.clone()));
            }
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommShrink(
    comm: CommHandle,
    excluded: *const c_int,
    count: c_int,
    child: HandleSlot,
    config: RawConfig,
    flags: c_int,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let implementation = comm.implementation()?;
        let listed = array(excluded, count, "excludeRanksList")?.iter();
        let listed = listed.map(|&rank| natural(rank, "an excluded rank")).collect::<Result<Vec<_>>>()?;
        implementation.ours().filter(|_| flags & SHRINK_ABORT != 0).map_or(Ok(()), life_cycle::revoke)?;
        match implementation {
            Implementation::Vendor(parent) => forward!(ncclCommShrink(parent, excluded, count, child, config, flags)),
            Implementation::Ours(parent) => {
                derive(parent, child, config, move |own, aborted| own.shrink(&listed, aborted).map(Some))
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetUniqueId(comm: CommHandle, id: *mut UniqueId) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match comm.implementation()? {
            Implementation::Vendor(theirs) => forward!(ncclCommGetUniqueId(theirs, id)),
            Implementation::Ours(_) => {
                required(id.as_mut(), "uniqueId").and_then(|id| UniqueId::new().map(|made| *id = made))
            }
        }
    })
}

/// A new rank has no communicator. Of the others, one has the id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGrow(
    comm: CommHandle,
    ranks: c_int,
    id: *const UniqueId,
    rank: c_int,
    child: HandleSlot,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let brought = id.as_ref().copied();
        let parent = match (comm != CommHandle::NULL).then(|| comm.implementation()).transpose()? {
            None if is_ours(&required(brought, "uniqueId")?) => return join(child, &[*id], rank, ranks, config),
            None => CommHandle::NULL,
            Some(Implementation::Vendor(parent)) => parent,
            Some(Implementation::Ours(parent)) => {
                let ranks = natural(ranks, "nRanks")?;
                return derive(parent, child, config, move |parent, _| parent.grow(brought, ranks).map(Some));
            }
        };
        forward!(ncclCommGrow(parent, ranks, id, rank, child, config))?;
        vendor::library().map(|vendor| served_by::record_vendor(vendor, "it has grown a communicator"))
    })
}

aliases!(
    ncclGetUniqueId ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommInitAll ncclCommSplit
    ncclCommShrink ncclCommGetUniqueId ncclCommGrow
);
