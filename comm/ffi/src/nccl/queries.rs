//! Questions about a communicator. None involves another rank.

use std::ffi::{c_int, c_void};

use rsrun_comm::{Communicator, ErrorKind, Result};

use crate::communicators::Implementation;
use crate::config;
use crate::group::forward;
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, required};

// `ncclCommMemStat_t`. None of our memory can be suspended.
const PERSISTENT_BYTES: c_int = 2;
const TOTAL_BYTES: c_int = 3;

/// Defines calls that store a number which `$fact` takes from the communicator.
macro_rules! facts {
    ($($name:ident => $fact:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(comm: CommHandle, place: *mut c_int) -> c_int {
            let fact: fn(&Communicator) -> c_int = $fact;
            // SAFETY: nccl.h asks the same of the caller.
            answer(|| unsafe {
                match comm.implementation()? {
                    Implementation::Vendor(theirs) => forward!($name(theirs, place)),
                    Implementation::Ours(own) => {
                        *required(place.as_mut(), "the place for the result")? = fact(&own.communicator);
                        Ok(())
                    }
                }
            })
        }
    )*};
}

facts! {
    ncclCommCount => |communicator| communicator.ranks() as c_int;
    ncclCommUserRank => |communicator| communicator.rank() as c_int;
    ncclCommCuDevice => device;
}

fn device(communicator: &Communicator) -> c_int {
    communicator.settings().gpu.map_or(-1, |gpu| gpu.ordinal)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommQueryProperties(comm: CommHandle, properties: *mut c_void) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let own = match comm.implementation()? {
            Implementation::Vendor(theirs) => return forward!(ncclCommQueryProperties(theirs, properties)),
            Implementation::Ours(own) => own,
        };
        let communicator = &own.communicator;
        let nvml_index =
            communicator.settings().gpu.and_then(|gpu| gpu.nvml_index()).map_or(-1, |index| index as c_int);
        let rank = communicator.rank() as c_int;
        let ranks = communicator.ranks() as c_int;
        config::write_properties(properties, [rank, ranks, device(communicator), nvml_index])
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommMemStats(comm: CommHandle, statistic: c_int, value: *mut u64) -> c_int {
    // SAFETY: nccl.h asks the same of the caller.
    answer(|| unsafe {
        let implementation = comm.implementation()?;
        let ours = implementation.ours().map_or(Ok(0), |own| own_bytes(&own.communicator, statistic));
        match implementation {
            Implementation::Vendor(theirs) => forward!(ncclCommMemStats(theirs, statistic, value))?,
            Implementation::Ours(_) => *required(value.as_mut(), "value")? = ours.clone().map(|_| 0)?,
        }
        *value += ours.unwrap_or(0);
        Ok(())
    })
}

fn own_bytes(communicator: &Communicator, statistic: c_int) -> Result<u64> {
    match statistic {
        PERSISTENT_BYTES | TOTAL_BYTES => Ok(communicator.device_bytes() as u64),
        0..PERSISTENT_BYTES => Ok(0),
        _ => Err(ErrorKind::InvalidArgument.because(format!("there is no memory statistic {statistic}"))),
    }
}

aliases!(ncclCommCount ncclCommUserRank ncclCommCuDevice ncclCommQueryProperties ncclCommMemStats);
