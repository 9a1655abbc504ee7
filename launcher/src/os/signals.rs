//! Signals, as the supervisor's event loop sees them.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::user_signals::{self, Delivery, USER_SIGNALS};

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
    signal_sender: SignalSender,
    receiver: mpsc::UnboundedReceiver<Interruption>,
    first: Option<Instant>,
}

/// For signals that reach this process through another.
#[derive(Clone)]
pub struct SignalSender {
    stops: mpsc::UnboundedSender<Interruption>,
    passed: HashMap<Signal, mpsc::UnboundedSender<Delivery>>,
    first_stop: Arc<OnceLock<Signal>>,
}

impl SignalSender {
    pub fn send(&self, signal: Signal) {
        self.send_by(signal, Delivery::Relayed);
    }

    /// It is known here even when nobody awaits interruptions any more.
    pub fn first_stop(&self) -> Option<Signal> {
        self.first_stop.get().copied()
    }

    fn send_by(&self, signal: Signal, way: Delivery) {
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
        let mut signal_sender = SignalSender { stops, passed: HashMap::new(), first_stop: Arc::default() };
        for signal in USER_SIGNALS.into_iter().filter(|signal| !handled.contains(signal)) {
            let (gatherer, arrivals) = mpsc::unbounded_channel();
            tokio::spawn(user_signals::gather(signal, arrivals, signal_sender.stops.clone()));
            signal_sender.passed.insert(signal, gatherer);
        }
        for &kind in handled.iter().chain(signal_sender.passed.keys()) {
            let mut stream = signal(SignalKind::from_raw(kind as i32))?;
            let signal_sender = signal_sender.clone();
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    signal_sender.send_by(kind, Delivery::Direct);
                }
            });
        }
        // The guard left them blocked, so that none was lost before now.
        SigSet::empty().thread_set_mask()?;
        Ok(Interruptions { signal_sender, receiver, first: None })
    }

    pub fn signal_sender(&self) -> SignalSender {
        self.signal_sender.clone()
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

pub fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
