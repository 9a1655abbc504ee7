//! The functions of `kernels/include/rsrun/channels.h`, and three more that only `rsrun_channels.py` calls.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use rsrun_comm::{
    Channels, ChannelsInfo, Communicator, DataType, ErrorKind, Gpu, NewMembership, Result, Stream, UniqueId,
};

use crate::handle::CommHandle;
use crate::nccl::collectives::ncclBroadcast;
use crate::nccl::life_cycle::ncclCommGetAsyncError;
use crate::nccl::queries::{ncclCommCount, ncclCommCuDevice, ncclCommUserRank};
use crate::outcome::{answer, last_error, natural, required};
use crate::{channel_table, group};

/// A negative number stands for the host.
fn gpu_numbered(device: c_int) -> Result<Option<Gpu>> {
    if device < 0 {
        return Ok(None);
    }
    Gpu::current()?.filter(|current| current.ordinal == device).map_or_else(|| Gpu::numbered(device), Ok).map(Some)
}

/// Waits for a call on a communicator that does not block.
unsafe fn outcome_of(comm: CommHandle, mut code: c_int) -> Result<()> {
    // SAFETY: the caller vouches for the communicator, and the last error is a C string.
    unsafe {
        while code == ErrorKind::InProgress as c_int {
            std::thread::sleep(Duration::from_micros(100));
            let failure = ncclCommGetAsyncError(comm, Some(&mut code));
            code = if failure == 0 { code } else { failure };
        }
        if code == 0 {
            return Ok(());
        }
        let text = CStr::from_ptr(last_error()).to_string_lossy();
        let kind = if code == ErrorKind::Remote as c_int { ErrorKind::Remote } else { ErrorKind::InvalidUsage };
        Err(kind.because(format!("cannot make channels: {}", text.trim_start_matches("rsrun: "))))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsrunChannelsCreateForVersion(
    version: c_int,
    place: Option<&mut usize>,
    comm: CommHandle,
    bytes: usize,
) -> c_int {
    // SAFETY: channels.h asks for a communicator, and the answers have places to go.
    answer(|| unsafe {
        Channels::check_version(version)?;
        let place = required(place, "channels")?;
        if group::is_open() {
            return Err(ErrorKind::InvalidUsage.because("channels cannot be made inside an NCCL group"));
        }
        let [mut rank, mut ranks, mut device]: [c_int; 3] = [0; 3];
        outcome_of(comm, ncclCommUserRank(comm, &mut rank))?;
        outcome_of(comm, ncclCommCount(comm, &mut ranks))?;
        outcome_of(comm, ncclCommCuDevice(comm, &mut device))?;
        let rank = natural(rank, "rank")?;
        let ranks = natural(ranks, "ranks")?;
        let gpu = gpu_numbered(device)?;
        let broadcast = |buffer, Stream(stream)| {
            let byte = DataType::U8 as c_int;
            outcome_of(comm, ncclBroadcast(buffer, buffer, size_of::<UniqueId>(), byte, 0, comm, stream))
        };
        let id = Channels::pass_id(gpu, rank, broadcast)?;
        *place = channel_table::insert(Channels::join(NewMembership { id, rank, ranks }, gpu, bytes)?, comm);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsGetUniqueId(id: &mut UniqueId) -> c_int {
    answer(|| UniqueId::new().map(|made| *id = made))
}

/// For ranks that have passed the id themselves. `comm` may be null, and is only remembered for its abort.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsJoin(
    place: &mut usize,
    &id: &UniqueId,
    rank: usize,
    ranks: usize,
    device: c_int,
    comm: CommHandle,
    bytes: usize,
) -> c_int {
    answer(|| {
        let channels = Channels::join(NewMembership { id, rank, ranks }, gpu_numbered(device)?, bytes)?;
        *place = channel_table::insert(channels, comm);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsGetInfo(channels: usize, info: Option<&mut ChannelsInfo>) -> c_int {
    answer(|| {
        *required(info, "info")? = channel_table::find(channels)?.info();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsCheck(channels: usize) -> c_int {
    answer(|| channel_table::find(channels)?.health())
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsAbort(channels: usize) -> c_int {
    answer(|| channel_table::find(channels).map(|channels| channels.abort()))
}

/// For the program's exit. It does not wait for the GPU, and frees nothing.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsClose(channels: usize) -> c_int {
    answer(|| channel_table::find(channels).map(|channels| channels.close()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsDestroy(key: usize) -> c_int {
    answer(|| {
        let channels = channel_table::find(key)?;
        // Until they are removed, another thread can still abort this wait.
        let waited = channels.await_kernels();
        channels.close();
        channel_table::remove(key);
        drop(channels);
        Communicator::release_dropped();
        waited
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunChannelsLastError() -> *const c_char {
    last_error()
}
