//! What agents have read from GPUs and network adapters, and which of it may explain an attempt's end.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Cause;

/// How long before the trouble a fault may have been read, and still be its reason.
const JUST_BEFORE: Duration = Duration::from_secs(60);
/// A rank may wait for a peer this long before it gives up.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(35 * 60);
const MAX_KEPT: usize = 256;
const MAX_SHOWN: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HardwareFault {
    pub host: String,
    /// Its number in `nvidia-smi`. `None` for a network port.
    pub gpu: Option<u32>,
    pub severity: Severity,
    /// A clause that starts with the device.
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// It explains only a straggler.
    Slow,
    /// It can end a job, but the device may work again.
    Passing,
    Broken,
}

impl HardwareFault {
    pub fn sentence(&self) -> String {
        format!("On {}, {}.", self.host, self.text)
    }
}

/// Those of one attempt.
#[derive(Default)]
pub(super) struct HardwareFaults {
    recent: VecDeque<(HardwareFault, Instant)>,
    pub broken_hosts: BTreeSet<String>,
}

impl HardwareFaults {
    /// Returns whether it is the first to show that its host is broken.
    pub fn add(&mut self, fault: HardwareFault, now: Instant) -> bool {
        let is_first = fault.severity == Severity::Broken && self.broken_hosts.insert(fault.host.clone());
        // Several agents may share a node.
        self.recent.retain(|(known, _)| *known != fault);
        self.recent.push_back((fault, now));
        self.recent.drain(..self.recent.len().saturating_sub(MAX_KEPT));
        is_first
    }

    /// Adds the faults that may explain it.
    pub fn attach_to(&self, cause: &mut Cause, now: Instant) {
        let (lines, horizon, only_host) = match cause {
            Cause::Hung { waited, diagnosis } => (&mut diagnosis.details, *waited + JUST_BEFORE, None),
            Cause::RankFailed { failure, .. } if failure.kind.blames_peer() => {
                (&mut failure.circumstances, failure.ago + LONGEST_TIMEOUT, None)
            }
            Cause::RankFailed { failure, .. } => {
                (&mut failure.circumstances, failure.ago + JUST_BEFORE, Some(&failure.host))
            }
            _ => return,
        };
        let is_near = |fault: &HardwareFault| {
            fault.severity == Severity::Broken || only_host.is_none_or(|host| *host == fault.host)
        };
        let mut faults: Vec<&HardwareFault> =
            self.recent.iter().filter(|(_, came)| now - *came <= horizon).map(|(fault, _)| fault).collect();
        faults.retain(|fault| is_near(fault));
        faults.sort_by_key(|fault| std::cmp::Reverse(fault.severity));
        lines.splice(..0, faults.into_iter().take(MAX_SHOWN).map(HardwareFault::sentence));
    }
}
