//! Our own ABI, on host memory. `_rsrun/backend/executor.py` is its only caller, and checks the buffers.
//!
//! Each function is the method of [`HostExecutor`] with that name. It returns null, or the text of an error, which is
//! valid until the thread's next call.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::time::Duration;
use std::{ptr, slice};

use rsrun_comm::{
    Call, Collective, DataType, Direction, ErrorKind, Factor, HostExecutor, Operator, P2pOp, Reduction, Result, Stream,
    UniqueId,
};

use crate::outcome::guarded;

type Complaint = *const c_char;

thread_local! {
    static COMPLAINT: RefCell<CString> = RefCell::default();
    static HAS_LOST_PEER: Cell<bool> = const { Cell::new(false) };
}

fn answer(body: impl FnOnce() -> Result<()>) -> Complaint {
    match guarded(body) {
        Ok(()) => ptr::null(),
        Err(error) => COMPLAINT.with_borrow_mut(|text| {
            HAS_LOST_PEER.set(matches!(error.kind, ErrorKind::Remote | ErrorKind::Timeout));
            *text = CString::new(error.message).unwrap_or_default();
            text.as_ptr()
        }),
    }
}

/// Whether the thread's last error was that a peer has gone or is late.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostHasLostPeer() -> bool {
    HAS_LOST_PEER.get()
}

fn limit(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok()
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostUniqueId(id: &mut UniqueId) -> Complaint {
    answer(|| UniqueId::new().map(|made| *id = made))
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostJoin(
    place: &mut Option<Box<HostExecutor>>,
    id: &UniqueId,
    rank: usize,
    ranks: usize,
    seconds: f64,
) -> Complaint {
    answer(|| HostExecutor::join(id, rank, ranks, limit(seconds)).map(|joined| *place = Some(Box::new(joined))))
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostSetTimeout(executor: &HostExecutor, seconds: f64) -> Complaint {
    answer(|| executor.set_timeout(limit(seconds)))
}

/// `factor` is the address of one element, or zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsrunHostPerform(
    executor: &HostExecutor,
    kind: usize,
    root: usize,
    input: usize,
    output: usize,
    count: usize,
    data_type: usize,
    operator: usize,
    factor: usize,
) -> Complaint {
    use Collective::*;
    answer(|| {
        let kinds = [
            AllReduce,
            Reduce { root },
            Broadcast { root },
            AllGather,
            ReduceScatter,
            Gather { root },
            Scatter { root },
        ];
        let reduction =
            Reduction { operator: Operator::ALL[operator], factor: (factor != 0).then_some(Factor::At(factor)) };
        let collective = kinds[kind];
        let data_type = DataType::ALL[data_type];
        // SAFETY: as the caller promises.
        unsafe {
            executor.perform(&Call {
                collective,
                input,
                output,
                count,
                data_type,
                reduction,
                stream: Stream::default(),
            })
        }
    })
}

/// `counts` has what is sent to each rank, and then what is received from each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsrunHostAllToAll(
    executor: &HostExecutor,
    input: usize,
    output: usize,
    counts: *const usize,
    data_type: usize,
) -> Complaint {
    // SAFETY: as the caller promises.
    answer(|| unsafe {
        let counts = slice::from_raw_parts(counts, 2 * executor.ranks()).split_at(executor.ranks());
        executor.all_to_all([input, output], counts.into(), DataType::ALL[data_type])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostBarrier(executor: &HostExecutor) -> Complaint {
    answer(|| executor.barrier())
}

/// A receive whose `peer` is negative takes a message from any rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsrunHostPost(
    executor: &HostExecutor,
    op_id: u64,
    is_send: bool,
    peer: isize,
    tag: u64,
    buffer: usize,
    count: usize,
    data_type: usize,
) -> Complaint {
    answer(|| {
        let direction = if is_send { Direction::Send } else { Direction::Receive };
        let data_type = DataType::ALL[data_type];
        let peer = peer.try_into().ok();
        let bytes = count * data_type.size();
        // SAFETY: as the caller promises.
        unsafe { executor.post(P2pOp { op_id, direction, peer, tag, buffer, bytes, data_type: Some(data_type) }) }
    })
}

/// Writes the operation's id and the peer, unless the executor is closed. An error with an id is that operation's alone.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostDeliver(executor: &HostExecutor, [op_id, peer]: &mut [u64; 2]) -> Complaint {
    answer(|| {
        let Some(delivery) = executor.deliver()? else { return Ok(()) };
        *op_id = delivery.op_id;
        delivery.peer.map(|rank| *peer = rank as u64)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostAbort(executor: &HostExecutor) -> Complaint {
    executor.abort();
    ptr::null()
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostClose(executor: &HostExecutor) -> Complaint {
    answer(|| executor.close())
}

#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostDrop(executor: Box<HostExecutor>) -> Complaint {
    answer(|| {
        drop(executor);
        Ok(())
    })
}

/// A handler for `on_exit`, which the backend installs after an error that no caller has seen.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunHostExitUnsuccessfully(status: std::ffi::c_int, _: *mut std::ffi::c_void) {
    if status & 0xFF == 0 {
        // SAFETY: the process is ending, and null stands for all streams.
        unsafe {
            nix::libc::fflush(ptr::null_mut());
            nix::libc::_exit(1);
        }
    }
}
