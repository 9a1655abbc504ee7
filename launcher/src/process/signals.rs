//! Signals, as the supervisor's event loop sees them.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::user_signals::{self, USER_SIGNALS, Way};

/// Slurm and `pkill` signal both the guard and the supervisor, so one signal can arrive twice within this time.
const ECHO: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// Pass this signal to the ranks, and end the job.
    Stop(Signal),
    /// Ctrl-C again: do not wait for the ranks any longer.
    Kill,
    /// A signal for the ranks alone. Its sender may have reached all processes here by itself.
    Pass { signal: Signal, has_reached_all: bool },
}

pub struct Interruptions {
    injector: Injector,
    receiver: mpsc::UnboundedReceiver<Interruption>,
    first: Option<Instant>,
}

/// For signals that reach this process through another.
#[derive(Clone)]
pub struct Injector {
    stops: mpsc::UnboundedSender<Interruption>,
    passed: HashMap<Signal, mpsc::UnboundedSender<Way>>,
    first_stop: Arc<OnceLock<Signal>>,
}

impl Injector {
    pub fn send(&self, signal: Signal) {
        self.send_by(signal, Way::Relayed);
    }

    /// It is known here even when nobody awaits interruptions any more.
    pub fn first_stop(&self) -> Option<Signal> {
        self.first_stop.get().copied()
    }

    fn send_by(&self, signal: Signal, way: Way) {
        match self.passed.get(&signal) {
            Some(gatherer) => drop(gatherer.send(way)),
            None => {
                let _ = self.first_stop.set(signal);
                let _ = self.stops.send(Interruption::Stop(signal));
            }
        }
    }
}

impl Interruptions {
    pub fn watch(handled: &[Signal]) -> Result<Interruptions> {
        let (stops, receiver) = mpsc::unbounded_channel();
        let mut injector = Injector { stops, passed: HashMap::new(), first_stop: Arc::default() };
        for signal in USER_SIGNALS.into_iter().filter(|signal| !handled.contains(signal)) {
            let (gatherer, arrivals) = mpsc::unbounded_channel();
            tokio::spawn(user_signals::gather(signal, arrivals, injector.stops.clone()));
            injector.passed.insert(signal, gatherer);
        }
        for &kind in handled.iter().chain(injector.passed.keys()) {
            let (mut stream, injector) = (signal(SignalKind::from_raw(kind as i32))?, injector.clone());
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    injector.send_by(kind, Way::Direct);
                }
            });
        }
        // The guard left them blocked, so that none was lost before now.
        SigSet::empty().thread_set_mask()?;
        Ok(Interruptions { injector, receiver, first: None })
    }

    pub fn injector(&self) -> Injector {
        self.injector.clone()
    }

    pub async fn next(&mut self) -> Interruption {
        loop {
            let interruption = self.receiver.recv().await.expect("this holds a sender");
            let Interruption::Stop(signal) = interruption else { return interruption };
            match self.first {
                None => {
                    self.first = Some(Instant::now());
                    return interruption;
                }
                Some(first) if signal == Signal::SIGKILL || signal == Signal::SIGINT && first.elapsed() > ECHO => {
                    return Interruption::Kill;
                }
                Some(_) => {}
            }
        }
    }

    /// For a time at which there is no rank to pass a signal to.
    pub async fn next_stop(&mut self) -> Signal {
        loop {
            match self.next().await {
                Interruption::Stop(signal) => return signal,
                Interruption::Kill => return Signal::SIGINT,
                Interruption::Pass { .. } => {}
            }
        }
    }
}

pub fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only fills in `action`, for which all zeros is valid too.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Whether the signal is in one of the masks of the process's `status`, such as `SigCgt`.
pub fn is_in_mask(pid: Pid, mask: &str, signal: Signal) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let bits = |line: &str| u64::from_str_radix(line.strip_prefix(mask)?.strip_prefix(':')?.trim(), 16).ok();
    String::from_utf8_lossy(&status).lines().filter_map(bits).any(|bits| bits >> (signal as u32 - 1) & 1 == 1)
}

pub fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
