//! The calls that make communicators.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rsrun_comm::{Communicator, ErrorKind, Gpu, Result, Seat, Settings, UniqueId, in_background};

use crate::config::Config;
use crate::group::{self, Work};
use crate::handles::{Handle, Own, Server};
use crate::outcome::{answer, guarded, natural, required};
use crate::vendor::{self, forward, recording};
use crate::{check_in, choice, creation, life_cycle};

type RawConfig = *const c_void;
/// Where a new handle goes. The caller keeps it valid until its group ends.
type Place = *mut Handle;

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Ours are JSON, which begins in a way that the random number at the start of NVIDIA's does not.
fn is_ours(id: &UniqueId) -> bool {
    id.0.starts_with(b"{\"secret\"")
}

unsafe fn place_at(place: Place) -> Result<&'static mut Handle> {
    // SAFETY: the caller keeps it valid for as long as it is used.
    required(unsafe { place.as_mut() }, "the place for the communicator")
}

/// The handle is given out at once, so that another thread can abort the wait. `find_seat` may find none.
fn creation(
    place: &'static mut Handle,
    settings: Settings,
    config: Config,
    find_seat: impl FnOnce(Arc<AtomicBool>) -> Result<Option<Seat>> + Send + 'static,
) -> Work {
    let (handle, entry) = Handle::reserve(false);
    *place = handle;
    Work::Creation(Box::new(move || {
        let make = |seat| creation::make(seat, settings, config, entry.aborted.clone());
        match find_seat(entry.aborted.clone()).and_then(|seat| seat.map(make).transpose()) {
            Ok(Some(server)) => {
                let _ = entry.made.set(Ok(server));
                Ok(())
            }
            nothing => {
                handle.forget();
                *place = Handle::NULL;
                nothing.map(drop)
            }
        }
    }))
}

fn submit(creations: Vec<Work>) -> Result<()> {
    // SAFETY: creations have no buffers.
    unsafe { group::submit(creations) }
}

fn seat(id: UniqueId, rank: c_int, ranks: c_int) -> Result<Seat> {
    Ok(Seat { id, rank: natural(rank, "rank")?, ranks: natural(ranks, "nranks")? })
}

/// On a machine without a GPU, the communicator is for host memory.
unsafe fn join(place: Place, seat: Seat, config: RawConfig) -> Result<()> {
    // SAFETY: nccl.h asks the same of the caller.
    let (place, config) = unsafe {
        if !is_ours(&seat.id) {
            return on_vendors_id(|| vendor::in_group(|vendor| vendor.init_rank(place, seat, config)));
        }
        (place_at(place)?, Config::read(config)?.unwrap_or_default())
    };
    let settings = Settings { gpu: Gpu::current()?, timeout: None };
    if !config.returns_early {
        return submit(vec![creation(place, settings, config, move |_| Ok(Some(seat)))]);
    }
    let (handle, entry) = Handle::reserve(true);
    let make = move || _ = entry.made.set(guarded(|| creation::make(seat, settings, config, entry.aborted.clone())));
    in_background("rsrun-init", make).inspect_err(|_| handle.forget())?;
    *place = handle;
    group::in_progress()
}

fn on_vendors_id(join: impl FnOnce() -> Result<()>) -> Result<()> {
    let outcome = join();
    let is_made = outcome.as_ref().err().is_none_or(|error| error.kind == ErrorKind::InProgress);
    if let Some(vendor) = vendor::if_loaded().filter(|_| is_made) {
        check_in::record_vendor(vendor, choice::objection_to_job().unwrap_or("it made the unique id"));
    }
    outcome
}

/// Makes a communicator from one of ours, whose configuration it has unless it is given another.
unsafe fn derive(
    parent: Arc<Own>,
    place: Place,
    config: RawConfig,
    find_seat: impl FnOnce(&Communicator, Arc<AtomicBool>) -> Result<Option<Seat>> + Send + 'static,
) -> Result<()> {
    // SAFETY: nccl.h asks the same of the caller.
    let (place, config) = unsafe { (place_at(place)?, Config::read(config)?.unwrap_or(parent.config.clone())) };
    let settings = parent.communicator.settings();
    submit(vec![creation(place, settings, config, move |aborted| find_seat(&parent.communicator, aborted))])
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Option<&mut UniqueId>) -> c_int {
    answer(|| {
        let vendor = choice::objection_to_job().and_then(|_| vendor::library().ok());
        *required(id, "uniqueId")? = vendor.map_or_else(UniqueId::new, |vendor| vendor.unique_id())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRank(comm: Place, ranks: c_int, id: UniqueId, rank: c_int) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { ncclCommInitRankConfig(comm, ranks, id, rank, std::ptr::null()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm: Place,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe { join(comm, seat(id, rank, ranks)?, config) })
}

/// Unless all ids are NVIDIA's, the ranks meet at the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Place,
    ranks: c_int,
    rank: c_int,
    count: c_int,
    ids: *const UniqueId,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let all = array(ids, count, "commIds")?;
        let first = *required(all.first(), "commIds")?;
        if all.iter().any(is_ours) {
            return join(comm, seat(first, rank, ranks)?, config);
        }
        let outcome = on_vendors_id(|| forward!(ncclCommInitRankScalable(comm, ranks, rank, count, ids, config)));
        recording::note_creation(comm.as_ref(), first.0);
        outcome
    })
}

unsafe fn array<'a, T>(first: *const T, count: c_int, name: &str) -> Result<&'a [T]> {
    match natural(count, &format!("the length of {name}"))? {
        0 => Ok(&[]),
        // SAFETY: the caller vouches for so many.
        count => required((!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) }), name),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitAll(comms: Place, count: c_int, devices: *const c_int) -> c_int {
    // SAFETY: each array is null or has `count` entries.
    answer(|| unsafe {
        let ranks = array(comms, count, "comms")?.len();
        let gpus =
            (0..ranks).map(|rank| Gpu::numbered(if devices.is_null() { rank as c_int } else { *devices.add(rank) }));
        let (gpus, id) = (gpus.collect::<Result<Vec<_>>>()?, UniqueId::new()?);
        let creations = gpus.into_iter().enumerate().map(|(rank, gpu)| {
            let settings = Settings { gpu: Some(gpu), timeout: None };
            creation(&mut *comms.add(rank), settings, Config::default(), move |_| Ok(Some(Seat { id, rank, ranks })))
        });
        submit(creations.collect())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSplit(
    comm: Handle,
    colour: c_int,
    key: c_int,
    child: Place,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match comm.server()? {
            Server::Vendor(parent) => {
                let outcome = forward!(ncclCommSplit(parent.0, colour, key, child, config));
                recording::note_split(parent, colour, child.as_ref());
                outcome
            }
            Server::Ours(parent) => derive(parent, child, config, move |parent, _| {
                parent.split((colour != NO_COLOUR).then_some(colour), key)
            }),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommShrink(
    comm: Handle,
    excluded: *const c_int,
    count: c_int,
    child: Place,
    config: RawConfig,
    flags: c_int,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match comm.server()? {
            Server::Vendor(parent) => forward!(ncclCommShrink(parent.0, excluded, count, child, config, flags)),
            Server::Ours(parent) => {
                let excluded = array(excluded, count, "excludeRanksList")?.iter();
                let excluded = excluded.map(|&rank| natural(rank, "an excluded rank")).collect::<Result<Vec<_>>>()?;
                if flags & SHRINK_ABORT != 0 {
                    life_cycle::revoke(&parent)?;
                }
                derive(parent, child, config, move |parent, aborted| parent.shrink(&excluded, aborted).map(Some))
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetUniqueId(comm: Handle, id: *mut UniqueId) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        match comm.server()? {
            Server::Vendor(theirs) => forward!(ncclCommGetUniqueId(theirs.0, id)),
            Server::Ours(_) => required(id.as_mut(), "uniqueId").and_then(|id| UniqueId::new().map(|made| *id = made)),
        }
    })
}

/// A new rank has no communicator. Of the others, one has the id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGrow(
    comm: Handle,
    ranks: c_int,
    id: *const UniqueId,
    rank: c_int,
    child: Place,
    config: RawConfig,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let brought = id.as_ref().copied();
        match (comm != Handle::NULL).then(|| comm.server()).transpose()? {
            None if is_ours(&required(brought, "uniqueId")?) => join(child, seat(*id, rank, ranks)?, config),
            None => on_vendors_id(|| forward!(ncclCommGrow(0, ranks, id, rank, child, config))),
            Some(Server::Vendor(parent)) => forward!(ncclCommGrow(parent.0, ranks, id, rank, child, config)),
            Some(Server::Ours(parent)) => {
                let ranks = natural(ranks, "nRanks")?;
                derive(parent, child, config, move |parent, _| parent.grow(brought, ranks).map(Some))
            }
        }
    })
}

crate::profiling_names::twins!(
    ncclGetUniqueId ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommInitAll ncclCommSplit
    ncclCommShrink ncclCommGetUniqueId ncclCommGrow
);
