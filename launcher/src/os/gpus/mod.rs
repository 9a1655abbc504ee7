//! Which accelerators this node's ranks can see, whoever has made them.

mod amd;
mod nvidia;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use rsrun_sys::Sysfs;

pub use nvidia::{PROBE_NAME, has_driver as has_nvidia_driver, probe};

use super::python::interpreter;
use super::vars::Vars;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
/// The variables that limit the visible GPUs. The first that is set has the last word: on AMD's GPUs, HIP's and CUDA's
/// pick from what ROCR's has left. Slurm may set all of them to the same.
pub const VISIBILITY_VARIABLES: [&str; 4] = [HIP, CUDA, ROCR, LEVEL_ZERO];

static SEES_ONE_SLICE: OnceLock<()> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Maker {
    Nvidia,
    Amd,
    Intel,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VisibleGpu {
    /// How the visibility variable names it.
    pub id: String,
    /// `None` if a variable lists it, but no driver is loaded.
    pub maker: Option<Maker>,
    pub pci_address: Option<String>,
}

pub fn visibility_variable(vars: &Vars) -> &'static str {
    // An empty CUDA_VISIBLE_DEVICES hides all GPUs.
    let is_set = |name: &&str| vars.has(name) || *name == CUDA && vars.raw(CUDA).is_some();
    VISIBILITY_VARIABLES.into_iter().find(is_set).unwrap_or_else(|| if has_intel_gpu() { LEVEL_ZERO } else { CUDA })
}

/// Those that must name a rank's GPU, for the rank to see no other.
pub fn variables_to_narrow(vars: &Vars) -> Vec<&'static str> {
    match visibility_variable(vars) {
        // PyTorch for ROCm wants the two to agree.
        HIP => vec![HIP, CUDA],
        variable => vec![variable],
    }
}

/// The entries of the visibility variable, if one is set.
pub fn listed(vars: &Vars) -> Option<Vec<String>> {
    entries(vars, visibility_variable(vars))
}

/// Up to the first that names no device, such as `-1` or Slurm's `NoDevFiles`. Intel's `0.1` is a tile of GPU 0.
fn entries(vars: &Vars, variable: &str) -> Option<Vec<String>> {
    let list = vars.raw(variable)?.to_string_lossy();
    let is_number = |id: &str| id.split('.').all(|part| part.parse::<u32>().is_ok());
    let names_device = |id: &&str| is_number(id) || id.starts_with("GPU-") || id.starts_with("MIG-");
    Some(list.split(',').map(str::trim).take_while(names_device).map(String::from).collect())
}

/// The GPUs in the order that a rank numbers them. The driver is asked once for each list, because it can take a second.
pub fn visible(vars: &Vars) -> Result<&'static [VisibleGpu]> {
    static FOUND: Mutex<BTreeMap<Option<Vec<String>>, &[VisibleGpu]>> = Mutex::new(BTreeMap::new());
    Ok(match FOUND.lock().unwrap().entry(listed(vars)) {
        Entry::Occupied(known) => known.get(),
        Entry::Vacant(place) => place.insert(find(vars)?.leak()),
    })
}

/// The same, or none where they have no PCI addresses and counting them would cost an import of torch.
pub fn visible_if_cheap(vars: &Vars) -> &'static [VisibleGpu] {
    if has_intel_gpu() || is_wsl() { &[] } else { visible(vars).unwrap_or_default() }
}

fn find(vars: &Vars) -> Result<Vec<VisibleGpu>> {
    let listed = listed(vars);
    let of_amd = amd::addresses(&Sysfs::default(), Path::new("/dev"));
    let (maker, addresses): (_, Vec<Option<String>>) = if let Some(addresses) = nvidia::addresses(vars)? {
        if let Some(slices) = mig_slices(vars).filter(|_| addresses.len() == 1) {
            let _ = SEES_ONE_SLICE.set(());
            (Some(Maker::Nvidia), vec![None; slices])
        } else {
            (Some(Maker::Nvidia), addresses.into_iter().map(Some).collect())
        }
    } else if !of_amd.is_empty() {
        (Some(Maker::Amd), narrow_amd(of_amd, vars))
    } else if has_intel_gpu() {
        // Only the runtime knows whether a GPU's tiles count as devices.
        let count = listed.as_ref().map_or_else(|| count_by_torch("xpu", vars).unwrap_or(0) as usize, Vec::len);
        (Some(Maker::Intel), vec![None; count])
    } else if is_wsl() && listed.is_none() {
        // AMD's driver shows nothing in sysfs there.
        (Some(Maker::Amd), vec![None; count_by_torch("cuda", vars).unwrap_or(0) as usize])
    } else {
        (None, vec![None; listed.as_ref().map_or(0, Vec::len)])
    };
    let ids = listed.unwrap_or_else(|| (0..addresses.len()).map(|index| index.to_string()).collect());
    Ok(ids.into_iter().zip(addresses).map(|(id, pci_address)| VisibleGpu { id, maker, pci_address }).collect())
}

/// How many are listed, if there are several.
fn mig_slices(vars: &Vars) -> Option<usize> {
    listed(vars).filter(|ids| ids.len() > 1 && ids.iter().all(|id| id.starts_with("MIG-"))).map(|ids| ids.len())
}

/// Before R570, NVIDIA's driver gives a process only the first MIG slice of its list.
pub fn must_be_shown_singly(vars: &Vars) -> bool {
    mig_slices(vars).is_some() && visible(vars).is_ok() && SEES_ONE_SLICE.get().is_some()
}

fn is_wsl() -> bool {
    Path::new("/dev/dxg").exists()
}

/// A GPU that is named by its UUID counts, but its address is not known.
fn narrow_amd(all: Vec<String>, vars: &Vars) -> Vec<Option<String>> {
    let mut visible: Vec<Option<String>> = all.into_iter().map(Some).collect();
    for variable in [ROCR, if vars.has(HIP) { HIP } else { CUDA }] {
        let pick = |id: &String| id.parse().map_or(Some(None), |index: usize| visible.get(index).cloned());
        if let Some(ids) = entries(vars, variable) {
            visible = ids.iter().map_while(pick).collect();
        }
    }
    visible
}

/// One for computing, as opposed to the graphics of a processor, which is on bus 0.
fn has_intel_gpu() -> bool {
    let is_one = |device: &str| {
        let says = |line: &str| device.lines().any(|its| its.starts_with(line));
        says("PCI_ID=8086:") && !says("PCI_SLOT_NAME=0000:00:")
    };
    static FOUND: OnceLock<bool> = OnceLock::new();
    *FOUND.get_or_init(|| Sysfs::default().read_all("class/drm/*/device/uevent").iter().any(|device| is_one(device)))
}

/// The GPUs' device files, each with whether this process may open it. A cgroup hides none, but refuses some.
pub fn device_files() -> Vec<(PathBuf, bool)> {
    let numbered = |directory: &str, stem: &'static str| {
        let is_one = move |file: &PathBuf| {
            let number = file.file_name().and_then(|name| name.to_str()?.strip_prefix(stem));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let files = Path::new(directory).read_dir().into_iter().flatten().flatten();
        files.map(|file| file.path()).filter(is_one).collect::<Vec<_>>()
    };
    let mut files = [numbered("/dev", "nvidia"), numbered("/dev/dri", "renderD")].concat();
    files.sort();
    files.into_iter().map(|file| (file.clone(), can_open(&file))).collect()
}

/// How many whole GPUs this process may open, if the machine shows any. It costs no call to a driver.
pub fn count_by_device_files() -> Option<u32> {
    let of_nvidia: Vec<bool> =
        device_files().into_iter().filter(|(file, _)| !file.starts_with("/dev/dri")).map(|(_, can)| can).collect();
    if of_nvidia.is_empty() {
        return Some(amd::addresses(&Sysfs::default(), Path::new("/dev")).len() as u32).filter(|&count| count > 0);
    }
    Some(of_nvidia.into_iter().filter(|&can| can).count() as u32)
}

/// Without opening it, which would wake the GPU. A cgroup refuses this question too.
fn can_open(device: &Path) -> bool {
    access(device, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
}

/// Counts the devices of a module of torch's, such as `xpu` or `accelerator`. This costs an import of torch.
pub fn count_by_torch(module: &str, vars: &Vars) -> Result<u32> {
    let script = format!("import torch; print(torch.{module}.device_count() if torch.{module}.is_available() else 0)");
    let output =
        Command::new(interpreter(vars)).args(["-c", &script]).envs(vars.iter()).stdin(Stdio::null()).output()?;
    let last_line = |text: &[u8]| String::from_utf8_lossy(text).lines().last().unwrap_or_default().to_string();
    let count = last_line(&output.stdout).parse().ok();
    count.with_context(|| format!("torch.{module} could not count this node's devices: {}", last_line(&output.stderr)))
}
