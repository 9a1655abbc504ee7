//! What NVML knows of each GPU's errors, clocks and users. Only the launcher asks.

use std::ffi::{c_int, c_uint};

use serde::{Deserialize, Serialize};

use super::{MOST_NVLINKS, NvmlDevice, SUCCESS, find};

const GPU_IS_LOST: c_int = 15;
const XID_EVENTS: u64 = 8;
const UNCORRECTED: c_uint = 1;
const SINCE_DRIVER_LOAD: c_uint = 0;
const MAX_PROCESSES: usize = 128;
/// A broken GPU may report without end.
const MAX_EVENTS_AT_ONCE: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuHealth {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    pub pci_address: String,
    pub is_lost: bool,
    /// Those since the last reading.
    pub xids: Vec<u64>,
    pub uncorrected_errors: Option<u64>,
    /// The bits of `nvmlClocksEventReasons`.
    pub throttle_reasons: u64,
    /// Of the NVLinks that were up at first.
    pub links_down: Vec<u32>,
    pub busy_percent: Option<u32>,
    /// The id of each process that computes on it, and its bytes if they are known.
    pub processes: Vec<(u32, Option<u64>)>,
}

/// `nvmlEventData_t`.
#[repr(C)]
#[derive(Default)]
struct EventData {
    device: NvmlDevice,
    kind: u64,
    data: u64,
    instances: [c_uint; 2],
}

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

struct WatchedGpu {
    device: NvmlDevice,
    index: u32,
    pci_address: String,
    links: Vec<c_uint>,
}

pub struct HealthReader {
    gpus: Vec<WatchedGpu>,
    event_set: Option<usize>,
}

impl HealthReader {
    /// `listed` has the GPUs' numbers or UUIDs, unless all are meant. `None` without NVML.
    pub fn open(listed: Option<&[String]>) -> Option<HealthReader> {
        let count = ask!(nvmlDeviceGetCount_v2() -> c_uint)?;
        let event_set = ask!(nvmlEventSetCreate() -> usize);
        // SAFETY: that is the function's type.
        let register = unsafe { find::<extern "C" fn(NvmlDevice, u64, usize) -> c_int>("nvmlDeviceRegisterEvents") };
        let watch = |index: c_uint| {
            let device = ask!(nvmlDeviceGetHandleByIndex_v2(index => c_uint) -> NvmlDevice)?;
            let uuid = uuid_of(device).unwrap_or_default();
            // A slice's name does not say which GPU it is of.
            let names_it = |id: &String| *id == index.to_string() || uuid.starts_with(id) || id.starts_with("MIG-");
            if listed.is_some_and(|listed| !listed.iter().any(names_it)) {
                return None;
            }
            if let (Some(register), Some(event_set)) = (register, event_set) {
                register(device, XID_EVENTS, event_set);
            }
            // `nvmlPciInfo_t` has the numbers after 16 bytes of text.
            let [_, _, _, _, domain, bus, slot, ..] =
                ask!(nvmlDeviceGetPciInfo_v3(device => NvmlDevice) -> [c_uint; 17])?;
            let links = (0..MOST_NVLINKS).filter(|&link| link_state(device, link) == Some(1)).collect();
            Some(WatchedGpu { device, index, pci_address: format!("{domain:04x}:{bus:02x}:{slot:02x}.0"), links })
        };
        Some(HealthReader { gpus: (0..count).filter_map(watch).collect(), event_set })
    }

    pub fn read(&self) -> Vec<GpuHealth> {
        let events: Vec<EventData> = std::iter::from_fn(|| self.next_event()).take(MAX_EVENTS_AT_ONCE).collect();
        let read = |&WatchedGpu { device, index, ref pci_address, ref links }| GpuHealth {
            index,
            pci_address: pci_address.clone(),
            is_lost: is_lost(device),
            xids: events.iter().filter(|event| event.device.0 == device.0).map(|event| event.data).collect(),
            uncorrected_errors: ask!(
                nvmlDeviceGetTotalEccErrors(device => NvmlDevice, UNCORRECTED => c_uint, SINCE_DRIVER_LOAD => c_uint) -> u64
            ),
            throttle_reasons: ask!(nvmlDeviceGetCurrentClocksThrottleReasons(device => NvmlDevice) -> u64).unwrap_or(0),
            links_down: links.iter().copied().filter(|&link| link_state(device, link) == Some(0)).collect(),
            busy_percent: ask!(nvmlDeviceGetUtilizationRates(device => NvmlDevice) -> [c_uint; 2])
                .map(|[busy, _]| busy),
            processes: processes_on(device).unwrap_or_default(),
        };
        self.gpus.iter().map(read).collect()
    }

    fn next_event(&self) -> Option<EventData> {
        // SAFETY: that is the function's type.
        let wait = unsafe { find::<extern "C" fn(usize, &mut EventData, c_uint) -> c_int>("nvmlEventSetWait_v2") }?;
        let mut event = EventData::default();
        (wait(self.event_set?, &mut event, 1) == SUCCESS).then_some(event)
    }
}

fn link_state(device: NvmlDevice, link: c_uint) -> Option<c_uint> {
    ask!(nvmlDeviceGetNvLinkState(device => NvmlDevice, link => c_uint) -> c_uint)
}

fn is_lost(device: NvmlDevice) -> bool {
    // SAFETY: that is the function's type.
    let function =
        unsafe { find::<extern "C" fn(NvmlDevice, &mut [c_uint; 2]) -> c_int>("nvmlDeviceGetUtilizationRates") };
    function.is_some_and(|function| function(device, &mut [0; 2]) == GPU_IS_LOST)
}

fn uuid_of(device: NvmlDevice) -> Option<String> {
    // SAFETY: that is the function's type.
    let function = unsafe { find::<extern "C" fn(NvmlDevice, *mut u8, c_uint) -> c_int>("nvmlDeviceGetUUID") }?;
    super::text_from(|text, room| function(device, text, room))
}

fn processes_on(device: NvmlDevice) -> Option<Vec<(u32, Option<u64>)>> {
    type List = extern "C" fn(NvmlDevice, &mut c_uint, *mut ProcessInfo) -> c_int;
    // SAFETY: that is the function's type.
    let list = unsafe { find::<List>("nvmlDeviceGetComputeRunningProcesses_v3") }?;
    let mut processes = [ProcessInfo::default(); MAX_PROCESSES];
    let mut count = MAX_PROCESSES as c_uint;
    if list(device, &mut count, processes.as_mut_ptr()) != SUCCESS {
        return None;
    }
    let known = |bytes| Some(bytes).filter(|&bytes| bytes != u64::MAX);
    Some(processes.iter().take(count as usize).map(|process| (process.pid, known(process.bytes))).collect())
}
