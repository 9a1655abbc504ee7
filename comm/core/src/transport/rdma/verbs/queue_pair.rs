//! One reliable connection with its completion queue, and the adapters that such connections are made on.
//!
//! Nobody reads the adapters' asynchronous events, because whatever breaks a connection also fails its requests.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rsrun_sys::fork::OwningProcess;
use rsrun_sys::rdma::{Gid, Port};
use serde::{Deserialize, Serialize};

use super::abi::{self, IbvCompletion, IbvHandle, QueuePairAttributes, Verbs};
use super::settings::VerbsSettings;
use crate::transport::rdma::endpoint::Rings;
use crate::transport::rdma::locked_memory;
use crate::{Error, ErrorKind, Result};

/// A transition can time out while the kernel looks for the peer's Ethernet address.
const TRIES_TO_CONNECT: usize = 3;

/// It stays open for as long as the process lives.
#[derive(Clone, Copy)]
pub struct Adapter {
    verbs: &'static Verbs,
    context: *mut abi::IbvContext,
    domain: IbvHandle,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl Send for Adapter {}
// SAFETY: as above.
unsafe impl Sync for Adapter {}

impl Adapter {
    pub fn open(name: &str) -> Result<Adapter> {
        static OPEN: Mutex<Vec<(String, OwningProcess, Adapter)>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap();
        if let Some((.., adapter)) = open.iter().find(|(its, origin, _)| its == name && origin.is_here()) {
            return Ok(*adapter);
        }
        let verbs = abi::library()?;
        // SAFETY: the list has `count` devices, and an open device outlives it.
        let adapter = unsafe {
            let mut count = 0;
            let list = made((verbs.get_device_list)(&mut count), "list the adapters beside", name)?;
            let is_it =
                |device: &IbvHandle| CStr::from_ptr((verbs.get_device_name)(*device)).to_bytes() == name.as_bytes();
            let device = (0..count as usize).map(|index| *list.add(index)).find(is_it);
            let context = device.map(|device| made((verbs.open_device)(device), "open", name));
            (verbs.free_device_list)(list);
            let unknown = format!("libibverbs has no driver or no device file for {name}");
            let context = context.ok_or(ErrorKind::System.because(unknown))??;
            Adapter { verbs, context, domain: made((verbs.alloc_pd)(context), "make a protection domain on", name)? }
        };
        open.push((name.into(), OwningProcess::here(), adapter));
        Ok(adapter)
    }
}

/// What the other end needs to know of a queue pair.
#[derive(Clone, Serialize, Deserialize)]
pub struct QueuePairAddress {
    pub port: String,
    pub is_infiniband: bool,
    pub gid: Ipv6Addr,
    lid: u16,
    needs_global_header: bool,
    mtu: u32,
    number: u32,
    key: u32,
}

/// A part of the registered memory.
pub type Extent = (*mut u8, usize);

pub struct QueuePair {
    adapter: Adapter,
    port_number: u8,
    gid_index: u8,
    pub address: QueuePairAddress,
    region: *mut abi::IbvRegion,
    channel: *mut abi::IbvChannel,
    completions: IbvHandle,
    queue_pair: *mut abi::IbvQueuePair,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// `depths` is how many sends and receives there can be at once.
    ///
    /// # Safety
    /// The rings must outlive it.
    pub unsafe fn new(
        (adapter, port, gid): (Adapter, &Port, Gid),
        is_infiniband: bool,
        rings: &Rings,
        [sends, receives]: [u32; 2],
        settings: &VerbsSettings,
    ) -> Result<QueuePair> {
        let Adapter { verbs, context, domain } = adapter;
        let name = port.name();
        let mut attributes = abi::PortAttributes::default();
        // SAFETY: the context is open, and there is more room than any version of the structure takes.
        done(unsafe { (verbs.query_port)(context, port.number, &mut attributes) }, "ask about", &name)?;
        if attributes.state != abi::PORT_ACTIVE {
            return Err(ErrorKind::System.because(format!("{name} is down")));
        }
        let address = QueuePairAddress {
            port: name.clone(),
            is_infiniband,
            gid: gid.address,
            lid: attributes.lid,
            needs_global_header: !is_infiniband || attributes.flags & abi::PORT_NEEDS_GLOBAL_HEADER != 0,
            mtu: attributes.active_mtu,
            number: 0,
            key: 0,
        };
        // What has been made is freed if a later step fails.
        let mut pair = QueuePair {
            adapter,
            port_number: port.number,
            gid_index: gid.index,
            address,
            region: null_mut(),
            channel: null_mut(),
            completions: null_mut(),
            queue_pair: null_mut(),
        };
        let with_limit = |error: Error| error.kind.because(format!("{error}{}", locked_memory::limit()));
        // SAFETY: each call is given what the earlier ones have made, and the caller vouches for the rings.
        unsafe {
            let region = (verbs.reg_mr)(domain, rings.start(), rings.bytes(), abi::LOCAL_AND_REMOTE_WRITE);
            pair.region = made(region, "register memory with", &name).map_err(with_limit)?;
            pair.channel = made((verbs.create_comp_channel)(context), "make a completion channel on", &name)?;
            fcntl(pair.descriptor(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(std::io::Error::from)?;
            let completions = (verbs.create_cq)(context, (sends + receives) as c_int, null_mut(), pair.channel, 0);
            pair.completions = made(completions, "make a completion queue on", &name).map_err(with_limit)?;
            let mut request = abi::QueuePairRequest {
                send_cq: completions as usize,
                recv_cq: completions as usize,
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                qp_type: abi::RELIABLE_CONNECTION,
                ..Default::default()
            };
            pair.queue_pair =
                made((verbs.create_qp)(domain, &mut request), "make a queue pair on", &name).map_err(with_limit)?;
            pair.address.number = (*pair.queue_pair).qp_num;
            pair.address.key = (*pair.region).rkey;
        }
        let attributes = QueuePairAttributes {
            pkey_index: settings.partition,
            port_num: port.number,
            qp_access_flags: abi::LOCAL_AND_REMOTE_WRITE,
            ..Default::default()
        };
        done(pair.change(abi::TO_INIT, attributes), "prepare a queue pair on", &name).map(|()| pair)
    }

    pub fn connect(&self, peer: &QueuePairAddress, settings: &VerbsSettings) -> Result<()> {
        let own = &self.address;
        let subnet = |address: &QueuePairAddress| address.gid.to_bits() >> 64;
        let is_global = own.needs_global_header || peer.needs_global_header || subnet(own) != subnet(peer);
        let to_receive = || QueuePairAttributes {
            path_mtu: own.mtu.min(peer.mtu),
            dest_qp_num: peer.number,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            ah_attr: abi::IbvRoute {
                dgid: peer.gid.octets(),
                sgid_index: self.gid_index,
                hop_limit: u8::MAX,
                traffic_class: settings.traffic_class,
                dlid: peer.lid,
                sl: settings.service_level,
                is_global: is_global.into(),
                port_num: self.port_number,
                ..Default::default()
            },
            ..Default::default()
        };
        let mut codes = (0..TRIES_TO_CONNECT).map(|_| self.change(abi::TO_READY_TO_RECEIVE, to_receive()));
        let timed_out = Errno::ETIMEDOUT as c_int;
        let verb = format!("reach {} from", peer.gid.to_canonical());
        done(codes.find(|&code| code != timed_out).unwrap_or(timed_out), &verb, &own.port)?;
        let to_send = QueuePairAttributes {
            timeout: settings.timeout,
            retry_cnt: settings.retries,
            // For ever.
            rnr_retry: 7,
            max_rd_atomic: 1,
            ..Default::default()
        };
        done(self.change(abi::TO_READY_TO_SEND, to_send), &verb, &own.port)
    }

    /// After this, the peer can write nothing more through it.
    pub fn shut_down(&self) {
        self.change(abi::TO_ERROR, QueuePairAttributes::default());
    }

    fn change(&self, (qp_state, mask): (u32, c_int), attributes: QueuePairAttributes) -> c_int {
        // SAFETY: the queue pair is ours.
        unsafe {
            (self.adapter.verbs.modify_qp)(self.queue_pair, &QueuePairAttributes { qp_state, ..attributes }, mask)
        }
    }

    /// Writes data to that address of the peer, if there is any, and then sends a message. Only the second completes.
    ///
    /// # Safety
    /// The extents must be registered, and stay as they are until then.
    pub unsafe fn send(
        &self,
        id: u64,
        data: Option<(Extent, u64)>,
        message: Extent,
        peer: &QueuePairAddress,
    ) -> Result<()> {
        let message = self.segment(message);
        let send = abi::SendRequest {
            wr_id: id,
            sg_list: &raw const message as usize,
            num_sge: 1,
            opcode: abi::SEND,
            send_flags: abi::SIGNALLED,
            ..Default::default()
        };
        let data = data.map(|(extent, target)| (self.segment(extent), target));
        let write = data.as_ref().map(|(segment, target)| abi::SendRequest {
            next: &raw const send as usize,
            sg_list: std::ptr::from_ref(segment) as usize,
            opcode: abi::WRITE,
            send_flags: 0,
            remote_addr: *target,
            rkey: peer.key,
            ..send
        });
        // SAFETY: the requests are copied before the call returns, and the caller vouches for the memory.
        let code = unsafe {
            ((*self.adapter.context).post_send)(self.queue_pair, write.as_ref().unwrap_or(&send), &mut null_mut())
        };
        done(code, "send on", &self.address.port)
    }

    /// # Safety
    /// The extent must be registered, and be left alone until the completion.
    pub unsafe fn receive(&self, id: u64, into: Extent) -> Result<()> {
        let into = self.segment(into);
        let request = abi::ReceiveRequest { wr_id: id, next: 0, sg_list: &raw const into as usize, num_sge: 1 };
        // SAFETY: as for a send.
        let code = unsafe { ((*self.adapter.context).post_recv)(self.queue_pair, &request, &mut null_mut()) };
        done(code, "receive on", &self.address.port)
    }

    fn segment(&self, (start, bytes): Extent) -> abi::IbvSegment {
        // SAFETY: the region lives as long as we do.
        abi::IbvSegment { addr: start as u64, length: bytes as u32, lkey: unsafe { (*self.region).lkey } }
    }

    pub fn poll<'a>(&self, room: &'a mut [IbvCompletion]) -> Result<&'a [IbvCompletion]> {
        // SAFETY: it writes no more than there is room for.
        let count =
            unsafe { ((*self.adapter.context).poll_cq)(self.completions, room.len() as c_int, room.as_mut_ptr()) };
        let broken = |_| ErrorKind::System.because("its completion queue is broken");
        Ok(&room[..usize::try_from(count).map_err(broken)?])
    }

    pub fn explain(&self, IbvCompletion { status, vendor_err, .. }: IbvCompletion) -> String {
        // SAFETY: it returns a constant for any number.
        let text = unsafe { CStr::from_ptr((self.adapter.verbs.wc_status_str)(status)) }.to_string_lossy();
        let text = if status == abi::RETRIES_EXCEEDED { "packets get no answer".into() } else { text };
        format!("{text}, status {status}, vendor code {vendor_err:#x}")
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel lives as long as we do.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    pub fn arm(&self) {
        // SAFETY: the queue is ours.
        unsafe { ((*self.adapter.context).req_notify_cq)(self.completions, 0) };
    }

    pub fn disarm(&self) {
        let verbs = self.adapter.verbs;
        // SAFETY: the channel serves only our queue, and does not block.
        unsafe {
            while (verbs.get_cq_event)(self.channel, &mut null_mut(), &mut null_mut()) == 0 {
                (verbs.ack_cq_events)(self.completions, 1);
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let verbs = self.adapter.verbs;
        // SAFETY: each is freed once, and after all that uses it.
        unsafe {
            (!self.queue_pair.is_null()).then(|| (verbs.destroy_qp)(self.queue_pair));
            (!self.completions.is_null()).then(|| (verbs.destroy_cq)(self.completions));
            (!self.channel.is_null()).then(|| (verbs.destroy_comp_channel)(self.channel));
            (!self.region.is_null()).then(|| (verbs.dereg_mr)(self.region));
        }
    }
}

fn made<T>(pointer: *mut T, verb: &str, name: &str) -> Result<*mut T> {
    if pointer.is_null() { Err(refusal(Errno::last(), verb, name)) } else { Ok(pointer) }
}

fn done(code: c_int, verb: &str, name: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(refusal(Errno::from_raw(code.abs()), verb, name)) }
}

fn refusal(error: Errno, verb: &str, name: &str) -> Error {
    ErrorKind::System.because(format!("cannot {verb} {name}: {}", error.desc()))
}
