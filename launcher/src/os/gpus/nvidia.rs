//! NVIDIA's GPUs, as its driver and its device files show them.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use cudarc::driver::{result, sys};

use crate::os::vars::Vars;

/// The name under which this binary runs [`probe`].
pub const PROBE_NAME: &str = "gpu-probe";

const NO_DRIVER: i32 = 3;
/// Signs of NVIDIA's kernel driver: on Linux, before it has made its device files, under WSL and on Tegra.
const DRIVER_DEVICES: [&str; 4] = ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"];

pub fn has_driver() -> bool {
    DRIVER_DEVICES.iter().any(|device| Path::new(device).exists())
}

/// The visible GPUs' PCI addresses, if there is a driver. It is asked in a child process,
/// because it would hold on to far more memory than the agent uses.
pub fn addresses(vars: &Vars) -> Result<Option<Vec<String>>> {
    if !has_driver() {
        return Ok(None);
    }
    let output = Command::new("/proc/self/exe").arg0(PROBE_NAME).envs(vars.iter()).stdin(Stdio::null()).output()?;
    if output.status.code() == Some(NO_DRIVER) {
        return Ok(None);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot list the GPUs: {}", complaint.trim().trim_start_matches("error: "));
    Ok(Some(String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect()))
}

/// Prints the PCI address of each visible GPU.
pub fn probe() -> Result<i32> {
    // SAFETY: this only tries to load the driver's library, whose initialisers are sound to run.
    if !unsafe { sys::is_culib_present() } {
        return Ok(NO_DRIVER);
    }
    match result::init() {
        Err(result::DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(0),
        Err(result::DriverError(sys::CUresult::CUDA_ERROR_STUB_LIBRARY)) => return Ok(NO_DRIVER),
        outcome => outcome?,
    }
    for ordinal in 0..result::device::get_count()? {
        let device = result::device::get(ordinal)?;
        // SAFETY: the driver has just returned `device`.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let domain = attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let bus = attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        let slot = attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
        println!("{domain:04x}:{bus:02x}:{slot:02x}.0");
    }
    Ok(0)
}
