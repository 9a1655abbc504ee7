//! `ncclGroupStart` and the two ways to end a group.

use std::ffi::c_int;

use rsrun_comm::Collective;

use crate::group::{self, GroupItem};
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, required};
use crate::vendor::call;

/// `ncclSimInfo_t`.
#[repr(C)]
pub struct Simulation {
    header: [u64; 2],
    microseconds: f32,
}

// A rough model of one node.
const CALL_MICROSECONDS: f32 = 5.0;
const BYTES_PER_MICROSECOND: f32 = 100e3;

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> c_int {
    answer(group::enter)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupEnd() -> c_int {
    // SAFETY: as every submitter has promised.
    answer(|| group::leave()?.map_or(Ok(()), |group| unsafe { group.launch() }))
}

/// Ends a group without running its calls, and estimates how long they would take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupSimulateEnd(simulation: Option<&mut Simulation>) -> c_int {
    answer(|| {
        let (Some(group), simulation) = (group::leave()?, required(simulation, "simInfo")?) else { return Ok(()) };
        simulation.microseconds = 0.0;
        if let Some(vendor) = group.vendor {
            // SAFETY: nccl.h asks the same of the caller.
            unsafe { call!(vendor, ncclGroupSimulateEnd(&raw mut *simulation)) }?;
        }
        let times = group.work.iter().map(|work| CALL_MICROSECONDS + bytes_moved(work) / BYTES_PER_MICROSECOND);
        simulation.microseconds += times.sum::<f32>();
        Ok(())
    })
}

/// Over the busiest rank's link, in one direction.
fn bytes_moved(work: &GroupItem) -> f32 {
    match work {
        GroupItem::Collective(communicator, call) => {
            let ranks = communicator.ranks() as f32;
            let block = call.count as f32 * call.data_type.size() as f32;
            match call.collective {
                Collective::AllReduce => 2.0 * block * (ranks - 1.0) / ranks,
                Collective::Reduce { .. } | Collective::Broadcast { .. } => block,
                _ => block * (ranks - 1.0),
            }
        }
        GroupItem::Message(_, message) => message.bytes as f32,
        GroupItem::Blocking(_) => 0.0,
    }
}

aliases!(ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd);
