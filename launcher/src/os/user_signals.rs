//! Passes SIGUSR1 and SIGUSR2 on, so that each rank gets one once, however many ways it has come by.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::sleep;

use super::signals::Interruption;
use super::tree::Process;

pub const USER_SIGNALS: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
const GATHERING: Duration = Duration::from_millis(200);
/// Slurm may signal the batch shell, the tasks and `srun`, which signals the tasks again.
const ECHO: Duration = Duration::from_secs(1);

#[derive(PartialEq, Eq, Hash)]
pub enum Delivery {
    /// From the guard or the head.
    Relayed,
    Direct,
}

/// Nobody aims at the supervisor as well as at rsrun, unless they signal every process, as Slurm may do.
pub async fn gather(signal: Signal, mut arrivals: UnboundedReceiver<Delivery>, outcome: UnboundedSender<Interruption>) {
    while let Some(first) = arrivals.recv().await {
        sleep(GATHERING).await;
        let ways: HashSet<Delivery> = std::iter::from_fn(|| arrivals.try_recv().ok()).chain([first]).collect();
        let _ = outcome.send(Interruption::Pass { signal, has_reached_all: ways.len() == 2 });
        sleep(ECHO).await;
        while arrivals.try_recv().is_ok() {}
    }
}

/// Signals those of a rank's processes that have a handler, and no ancestor with one. So a wrapper script is passed
/// over, unless it forwards the signal, and so are data loaders. Returns whether there was any.
pub fn deliver(signal: Signal, parents_first: &[Process]) -> bool {
    let mut served = HashSet::new();
    for process in parents_first {
        if served.contains(&process.parent) || process.has_handler_for(signal) && kill(process.pid, signal).is_ok() {
            served.insert(process.pid);
        }
    }
    !served.is_empty()
}
