//! The record of which library has served this process, for the program and for the rank's agent.

use std::ffi::{CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use rsrun_comm::{agent, log};

use crate::vendor::Vendor;

/// Whether our library has served a communicator, and the reason for which NVIDIA's has.
static SERVERS: Mutex<(bool, Option<String>)> = Mutex::new((false, None));
/// That in words. There are few texts, and none is freed, so a reader needs no lock.
static SERVED_BY: AtomicPtr<c_char> = AtomicPtr::new(c"".as_ptr().cast_mut());

pub fn record_ours() {
    record(|(ours, _)| *ours = true);
}

pub fn record_vendor(vendor: &Vendor, reason: &str) {
    record(|(_, theirs)| _ = theirs.get_or_insert_with(|| format!("{}: {reason}", vendor.name())));
}

/// This reason replaces any other, so that it shows that a record is in use.
pub fn record_both(vendor: &Vendor, reason: &str) {
    record(|servers| *servers = (true, Some(format!("{}: {reason}", vendor.name()))));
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
    agent::tell_who_serves(&text);
    SERVED_BY.store(CString::new(text).unwrap_or_default().into_raw(), Ordering::Release);
}

/// Empty until a communicator exists. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn rsrunServedBy() -> *const c_char {
    SERVED_BY.load(Ordering::Acquire)
}
