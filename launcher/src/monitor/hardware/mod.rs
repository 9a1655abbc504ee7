//! Reads this node's GPUs and network ports now and then, on a thread of its own.

mod gpu_faults;
pub mod gpu_reader;
mod ports;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rsrun_comm::GpuHealth;
use rsrun_proto::job::{GpuUse, HardwareFault, Severity};
use rsrun_server::running_time::{now, since, timeout};
use rsrun_sys::Sysfs;
use tokio::sync::oneshot;

use crate::os::vars::Vars;
use gpu_reader::GpuReader;

const INTERVAL: Duration = Duration::from_secs(10);
/// A driver whose GPU has failed may never answer.
const TIMEOUT: Duration = Duration::from_secs(1);
const RECENT: Duration = Duration::from_secs(60);

/// The reading ends when this is dropped.
pub struct Hardware {
    requests: mpsc::Sender<oneshot::Sender<()>>,
    findings: Arc<Mutex<Findings>>,
}

#[derive(Default)]
struct Findings {
    gpus: Vec<GpuHealth>,
    recent: Vec<(HardwareFault, Instant)>,
    unreported: Vec<HardwareFault>,
}

impl Hardware {
    /// `interface` is the one that the job uses, if any.
    pub fn start(host: String, interface: Option<String>, vars: Vars) -> Hardware {
        let (requests, asked) = mpsc::channel::<oneshot::Sender<()>>();
        let findings = Arc::<Mutex<Findings>>::default();
        let shared = findings.clone();
        // Without the thread there are no findings.
        let _ = std::thread::Builder::new().spawn(move || {
            let sysfs = Sysfs::default();
            let mut ports = ports::read(interface.as_deref(), &sysfs);
            let mut reader = GpuReader::start(&vars);
            let mut asker = None;
            loop {
                let earlier_ports = std::mem::replace(&mut ports, ports::read(interface.as_deref(), &sysfs));
                shared.lock().unwrap().add(ports::faults(&host, &earlier_ports, &ports));
                let gpus = reader.as_mut().and_then(GpuReader::read).unwrap_or_default();
                shared.lock().unwrap().take_gpus(&host, gpus);
                drop(asker);
                asker = match asked.recv_timeout(INTERVAL) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    request => request.ok(),
                };
            }
        });
        Hardware { requests, findings }
    }

    /// Reads the devices out of turn. The future ends when that is done or overdue.
    pub fn refresh(&self) -> impl Future<Output = ()> + use<> {
        let (asker, done) = oneshot::channel();
        let _ = self.requests.send(asker);
        async { _ = timeout(TIMEOUT, done).await }
    }

    /// Those that can end a job.
    pub fn take_faults(&self) -> Vec<HardwareFault> {
        std::mem::take(&mut self.findings.lock().unwrap().unreported)
    }

    pub fn recent_faults(&self) -> Vec<HardwareFault> {
        let findings = self.findings.lock().unwrap();
        findings.recent.iter().filter(|(_, seen)| since(*seen) < RECENT).map(|(fault, _)| fault.clone()).collect()
    }

    /// A process often has a little memory on the first GPU beside that on its own.
    pub fn gpu_of(&self, process: Pid) -> Option<GpuUse> {
        let use_of = |gpu: &GpuHealth| {
            let &(_, bytes) = gpu.processes.iter().find(|(pid, _)| *pid as i32 == process.as_raw())?;
            Some(GpuUse { index: gpu.index, busy_percent: gpu.busy_percent, bytes })
        };
        self.findings.lock().unwrap().gpus.iter().filter_map(use_of).max_by_key(|its| its.bytes)
    }
}

impl Findings {
    fn take_gpus(&mut self, host: &str, gpus: Vec<GpuHealth>) {
        for gpu in &gpus {
            self.add(gpu_faults::of(host, self.gpus.iter().find(|earlier| earlier.index == gpu.index), gpu));
        }
        self.gpus = gpus;
    }

    fn add(&mut self, faults: Vec<HardwareFault>) {
        self.recent.retain(|(known, seen)| since(*seen) < RECENT && !faults.contains(known));
        self.unreported.extend(faults.iter().filter(|fault| fault.severity > Severity::Slow).cloned());
        self.recent.extend(faults.into_iter().map(|fault| (fault, now())));
    }
}
