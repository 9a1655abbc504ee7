//! The part of libibverbs that we use. Fields that begin with an underscore stand for those that we leave alone.

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

use crate::{ErrorKind, Result};

pub const PORT_ACTIVE: u32 = 4;
pub const PORT_NEEDS_GLOBAL_HEADER: u8 = 1;
pub const LOCAL_AND_REMOTE_WRITE: c_int = 3;
pub const RELIABLE_CONNECTION: u32 = 2;
pub const WRITE: u32 = 0;
pub const SEND: u32 = 2;
pub const SIGNALLED: u32 = 2;
pub const RETRIES_EXCEEDED: u32 = 12;

/// A queue pair's states, each with the attributes that the step to it sets.
pub const TO_INIT: (u32, c_int) = (1, 0x39);
pub const TO_READY_TO_RECEIVE: (u32, c_int) = (2, 0x129181);
pub const TO_READY_TO_SEND: (u32, c_int) = (3, 0x12e01);
pub const TO_ERROR: (u32, c_int) = (6, 1);

pub type IbvHandle = *mut c_void;

/// The calls that move data are no symbols, but entries in this table.
#[repr(C)]
pub struct IbvContext {
    _device_and_calls: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(IbvHandle, c_int, *mut IbvCompletion) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(IbvHandle, c_int) -> c_int,
    _calls: [usize; 12],
    pub post_send: unsafe extern "C" fn(*mut IbvQueuePair, *const SendRequest, *mut IbvHandle) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut IbvQueuePair, *const ReceiveRequest, *mut IbvHandle) -> c_int,
}

#[repr(C)]
pub struct IbvChannel {
    _context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct IbvRegion {
    _start: [u32; 9],
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct IbvQueuePair {
    _start: [u32; 13],
    pub qp_num: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct PortAttributes {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    _counts: [u16; 11],
    pub lid: u16,
    _subnet: [u8; 11],
    pub flags: u8,
    _rest: [u32; 16],
}

#[repr(C)]
#[derive(Default)]
pub struct QueuePairRequest {
    pub _context: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub _srq: usize,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub _max_inline_data: u32,
    pub qp_type: u32,
    pub _sq_sig_all: u32,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct IbvRoute {
    pub dgid: [u8; 16],
    pub _flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub dlid: u16,
    pub sl: u8,
    pub _path_bits_and_rate: [u8; 2],
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct QueuePairAttributes {
    pub qp_state: u32,
    pub _cur_qp_state: u32,
    pub path_mtu: u32,
    pub _keys_and_sequence_numbers: [u32; 4],
    pub dest_qp_num: u32,
    pub qp_access_flags: c_int,
    pub _cap: [u32; 5],
    pub ah_attr: IbvRoute,
    pub _alt_ah_attr: IbvRoute,
    pub pkey_index: u16,
    pub _draining: [u8; 4],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub _rest: [u8; 11],
}

#[repr(C)]
pub struct IbvSegment {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct SendRequest {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub _imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub _rest: [u32; 19],
}

#[repr(C)]
pub struct ReceiveRequest {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct IbvCompletion {
    pub wr_id: u64,
    pub status: u32,
    _opcode: u32,
    pub vendor_err: u32,
    _rest: [u32; 7],
}

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?,)*) => {
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        /// # Safety
        /// The library must be libibverbs.
        unsafe fn resolve(library: &Library) -> std::result::Result<Verbs, libloading::Error> {
            // SAFETY: these are the functions' types in their default versions.
            Ok(Verbs { $($name: *unsafe { library.get(concat!("ibv_", stringify!($name))) }?,)* })
        }
    };
}

functions! {
    fork_init: fn() -> c_int,
    get_device_list: fn(*mut c_int) -> *mut IbvHandle,
    free_device_list: fn(*mut IbvHandle),
    get_device_name: fn(IbvHandle) -> *const c_char,
    open_device: fn(IbvHandle) -> *mut IbvContext,
    query_port: fn(*mut IbvContext, u8, *mut PortAttributes) -> c_int,
    alloc_pd: fn(*mut IbvContext) -> IbvHandle,
    reg_mr: fn(IbvHandle, *mut u8, usize, c_int) -> *mut IbvRegion,
    dereg_mr: fn(*mut IbvRegion) -> c_int,
    create_comp_channel: fn(*mut IbvContext) -> *mut IbvChannel,
    destroy_comp_channel: fn(*mut IbvChannel) -> c_int,
    create_cq: fn(*mut IbvContext, c_int, IbvHandle, *mut IbvChannel, c_int) -> IbvHandle,
    destroy_cq: fn(IbvHandle) -> c_int,
    get_cq_event: fn(*mut IbvChannel, *mut IbvHandle, *mut IbvHandle) -> c_int,
    ack_cq_events: fn(IbvHandle, u32),
    create_qp: fn(IbvHandle, *mut QueuePairRequest) -> *mut IbvQueuePair,
    modify_qp: fn(*mut IbvQueuePair, *const QueuePairAttributes, c_int) -> c_int,
    destroy_qp: fn(*mut IbvQueuePair) -> c_int,
    wc_status_str: fn(u32) -> *const c_char,
}

pub fn library() -> Result<&'static Verbs> {
    static VERBS: LazyLock<Result<Verbs>> = LazyLock::new(|| {
        // SAFETY: its initialisers are sound to run, and it is never unloaded.
        let loaded =
            unsafe { Library::new("libibverbs.so.1").and_then(|library| resolve(Box::leak(Box::new(library)))) };
        let verbs = loaded.map_err(|_| ErrorKind::System.because("libibverbs.so.1 cannot be loaded"))?;
        // It keeps the driver's queues out of forked children. If it comes too late, the program has made that choice.
        // SAFETY: it may be called at any time.
        unsafe { (verbs.fork_init)() };
        Ok(verbs)
    });
    VERBS.as_ref().map_err(Clone::clone)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    macro_rules! offsets {
        ($ours:ty, $theirs:literal: $($field:ident $(= $path:literal)?),*) => {
            vec![$((
                format!("offsetof(struct ibv_{}, {})", $theirs, [$($path,)? stringify!($field)][0]),
                offset_of!($ours, $field),
            )),*]
        };
    }

    #[test]
    fn the_layouts_are_those_of_the_c_header() {
        if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
            return assert!(std::env::var_os("LEAVE_NOTHING_OUT").is_none(), "this needs libibverbs-dev");
        }
        let values = [
            ("sizeof(struct ibv_wc)", size_of::<IbvCompletion>()),
            ("sizeof(struct ibv_send_wr)", size_of::<SendRequest>()),
            ("sizeof(struct ibv_qp_attr)", size_of::<QueuePairAttributes>()),
            ("sizeof(struct ibv_qp_init_attr)", size_of::<QueuePairRequest>()),
            ("IBV_PORT_ACTIVE", PORT_ACTIVE as usize),
            ("IBV_QPF_GRH_REQUIRED", PORT_NEEDS_GLOBAL_HEADER.into()),
            ("IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE", LOCAL_AND_REMOTE_WRITE as usize),
            ("IBV_WC_RETRY_EXC_ERR", RETRIES_EXCEEDED as usize),
            ("IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS", TO_INIT.1 as usize),
            (
                "IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER",
                TO_READY_TO_RECEIVE.1 as usize,
            ),
            (
                "IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC",
                TO_READY_TO_SEND.1 as usize,
            ),
        ];
        let facts = [
            values.map(|(expression, value)| (expression.into(), value)).into(),
            offsets!(IbvContext, "context": poll_cq = "ops.poll_cq", req_notify_cq = "ops.req_notify_cq", post_send = "ops.post_send", post_recv = "ops.post_recv"),
            offsets!(IbvChannel, "comp_channel": fd),
            offsets!(IbvRegion, "mr": lkey, rkey),
            offsets!(IbvQueuePair, "qp": qp_num),
            offsets!(PortAttributes, "port_attr": state, active_mtu, lid, flags),
            offsets!(QueuePairRequest, "qp_init_attr": send_cq, recv_cq, max_send_wr = "cap", max_recv_sge = "cap.max_recv_sge", qp_type),
            offsets!(IbvRoute, "ah_attr": sgid_index = "grh.sgid_index", traffic_class = "grh.traffic_class", dlid, sl, is_global, port_num),
            offsets!(QueuePairAttributes, "qp_attr": path_mtu, dest_qp_num, qp_access_flags, ah_attr, pkey_index, max_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry),
            offsets!(SendRequest, "send_wr": next, sg_list, opcode, send_flags, remote_addr = "wr.rdma.remote_addr", rkey = "wr.rdma.rkey"),
            offsets!(ReceiveRequest, "recv_wr": sg_list, num_sge),
            offsets!(IbvCompletion, "wc": status, vendor_err),
        ];
        let check =
            |(expression, value): &(String, usize)| format!("_Static_assert(({expression}) == {value}, \"\");\n");
        let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        let checks: String = facts.iter().flatten().map(check).collect();
        std::fs::write(&source, format!("#include <infiniband/verbs.h>\n{checks}")).unwrap();
        assert!(Command::new("cc").arg("-fsyntax-only").arg(source.path()).status().unwrap().success());
    }
}
