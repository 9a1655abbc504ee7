//! What has gone wrong with a GPU between two readings.

use std::collections::BTreeSet;

use rsrun_comm::GpuHealth;
use rsrun_proto::job::HardwareFault;
use rsrun_proto::job::Severity::{self, Broken, Passing, Slow};

use crate::os::hostlist;

/// Bits of `nvmlClocksEventReasons`. The ordinary power cap is not among them, since any busy GPU reaches it.
const THROTTLING: [(u64, &str); 3] =
    [(0x20 | 0x40, "it is too hot"), (0x80, "its power supply has asked for that"), (0x8, "of heat or power")];

/// `None` for one that a program can cause, such as 13 and 31 for an illegal access, or 45 when it is killed.
fn meaning_of(xid: u64) -> Option<(Severity, &'static str)> {
    Some(match xid {
        48 | 95 | 140 => (Broken, "its memory has an error that cannot be corrected"),
        62 => (Broken, "its microcontroller has halted"),
        64 => (Broken, "it could not set bad memory aside"),
        74 => (Broken, "an NVLink has failed"),
        79 => (Broken, "it has fallen off the bus"),
        119 | 120 => (Broken, "its system processor has failed"),
        143 => (Broken, "it could not be initialised"),
        63 => (Passing, "it has set bad memory aside"),
        92 => (Passing, "its memory has many errors that are being corrected"),
        94 => (Passing, "a memory error has ended the process that it hit"),
        144..=150 => (Passing, "an NVLink has had an error"),
        _ => return None,
    })
}

/// Errors that were counted before the first reading are not the job's.
pub fn of(host: &str, before: Option<&GpuHealth>, now: &GpuHealth) -> Vec<HardwareFault> {
    let of_xid = |&xid| meaning_of(xid).map(|(severity, meaning)| (severity, format!("reports Xid {xid}: {meaning}")));
    let mut found: Vec<(Severity, String)> = BTreeSet::from_iter(&now.xids).into_iter().filter_map(of_xid).collect();
    let is_explained = !found.is_empty();
    if now.is_lost && !before.is_some_and(|before| before.is_lost) && !now.xids.contains(&79) {
        found.push((Broken, "no longer answers its driver".into()));
    }
    let counts = before.and_then(|before| before.uncorrected_errors).zip(now.uncorrected_errors);
    if counts.is_some_and(|(before, now)| now > before) && !is_explained {
        found.push((Broken, "has had an ECC error that could not be corrected".into()));
    }
    if !now.links_down.is_empty() && before.is_none_or(|before| before.links_down != now.links_down) {
        found.push((Broken, format!("has lost NVLink {}", hostlist::summarize_numbers(&now.links_down))));
    }
    let throttling = THROTTLING.iter().find(|(bits, _)| now.throttle_reasons & bits != 0);
    found.extend(throttling.map(|(_, reason)| (Slow, format!("is throttled because {reason}"))));
    let fault = |(severity, text)| HardwareFault {
        host: host.into(),
        gpu: Some(now.index),
        severity,
        text: format!("GPU {} ({}) {text}", now.index, now.pci_address),
    };
    found.into_iter().map(fault).collect()
}
