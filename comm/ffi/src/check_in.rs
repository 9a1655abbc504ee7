//! The record of which library has served this process, for the program and for the rank's agent.

use std::ffi::{CString, c_char};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use rsrun_comm::log;

use crate::vendor::Vendor;

/// Whether our library has served a communicator, and the first reason for which NVIDIA's has.
static SERVERS: Mutex<(bool, Option<String>)> = Mutex::new((false, None));
/// That in words. There are at most three texts, and none is freed, so a reader needs no lock.
static SERVED_BY: AtomicPtr<c_char> = AtomicPtr::new(c"".as_ptr().cast_mut());

pub fn record_ours() {
    record(|(ours, _)| *ours = true);
}

pub fn record_vendor(vendor: &Vendor, reason: &str) {
    record(|(_, theirs)| _ = theirs.get_or_insert_with(|| format!("{}: {reason}", vendor.name())));
}

fn record(change: impl FnOnce(&mut (bool, Option<String>))) {
    let mut servers = SERVERS.lock().unwrap();
    let before = servers.clone();
    change(&mut servers);
    if *servers == before {
        return;
    }
    let names: Vec<&str> = servers.0.then_some("rsrun").into_iter().chain(servers.1.as_deref()).collect();
    let text = names.join(" and ");
    log::info(|| format!("NCCL calls are served by {text}"));
    // A rank may have no agent, or be in a container from which it cannot be reached.
    let _ = tell_agent(&text);
    SERVED_BY.store(CString::new(text).unwrap_or_default().into_raw(), Ordering::Release);
}

/// launcher/src/lookout/hooks.rs is the other end.
fn tell_agent(text: &str) -> std::io::Result<()> {
    let instructions = std::env::var("RSRUN_AGENT").unwrap_or_default();
    let [address, key, ..] = instructions.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let message = serde_json::json!({ "key": key, "pid": std::process::id(), "news": { "ServedBy": text } });
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(std::time::Duration::from_secs(1)))?;
    socket.send_to_addr(message.to_string().as_bytes(), &SocketAddr::from_abstract_name(address)?).map(drop)
}

/// Empty until a communicator exists. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunServedBy() -> *const c_char {
    SERVED_BY.load(Ordering::Acquire)
}
