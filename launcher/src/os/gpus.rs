//! Which accelerators this node's ranks can see.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{result, sys};

use super::python::interpreter;
use super::vars::Vars;

/// The name under which this binary runs [`probe`].
pub const PROBE_NAME: &str = "gpu-probe";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// How `CUDA_VISIBLE_DEVICES` names it.
    pub id: String,
    pub pci_address: Option<String>,
}

/// The variable that limits the visible GPUs, where it is set. As in ROCm, HIP's comes first.
pub fn visibility_variable(vars: &Vars) -> &'static str {
    if vars.has("HIP_VISIBLE_DEVICES") { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" }
}

/// The entries of that variable, up to the first that names no device, such as `-1` or Slurm's `NoDevFiles`.
pub fn listed(vars: &Vars) -> Option<Vec<String>> {
    let list = vars.raw(visibility_variable(vars))?.to_string_lossy();
    let names_device = |id: &&str| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    Some(list.split(',').map(str::trim).take_while(names_device).map(String::from).collect())
}

/// The GPUs in the order that a rank numbers them. The driver is asked once, because it can take a second.
pub fn visible(vars: &Vars) -> Result<&'static [Gpu]> {
    static FOUND: OnceLock<Vec<Gpu>> = OnceLock::new();
    if FOUND.get().is_none() {
        let _ = FOUND.set(find(vars)?);
    }
    Ok(FOUND.wait())
}

fn find(vars: &Vars) -> Result<Vec<Gpu>> {
    let listed = listed(vars);
    let addresses: Vec<Option<String>> = match ask_cuda_driver(vars)? {
        Some(addresses) => addresses.into_iter().map(Some).collect(),
        None if listed.is_none() && Path::new("/dev/kfd").exists() => {
            vec![None; count_by_torch("cuda", vars)? as usize]
        }
        None => vec![None; listed.as_ref().map_or(0, Vec::len)],
    };
    let ids = listed.unwrap_or_else(|| (0..addresses.len()).map(|index| index.to_string()).collect());
    Ok(ids.into_iter().zip(addresses).map(|(id, pci_address)| Gpu { id, pci_address }).collect())
}

/// Counts devices whose driver only torch knows. This costs an import of torch.
pub fn count_by_torch(kind: &str, vars: &Vars) -> Result<u32> {
    let script = format!("import torch; print(torch.{kind}.device_count())");
    let output =
        Command::new(interpreter(vars)).args(["-c", &script]).envs(vars.iter()).stderr(Stdio::inherit()).output()?;
    let count = String::from_utf8_lossy(&output.stdout).lines().last().and_then(|line| line.parse().ok());
    count.with_context(|| format!("torch could not count this node's {kind} devices"))
}

const NO_DRIVER: i32 = 3;
/// Signs of NVIDIA's kernel driver: on Linux, before it has made its device files, under WSL and on Tegra.
const DRIVER_DEVICES: [&str; 4] = ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"];

/// Asks in a child process, because the driver would hold on to far more memory than the agent uses.
fn ask_cuda_driver(vars: &Vars) -> Result<Option<Vec<String>>> {
    if !DRIVER_DEVICES.iter().any(|device| Path::new(device).exists()) {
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
