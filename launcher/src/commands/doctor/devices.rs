//! Tries each visible GPU through NVIDIA's driver. Those of other makers are only counted.

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{CudaContext, result, sys};
use serde::{Deserialize, Serialize};

use crate::os::gpus::{self, Maker};
use crate::os::vars::Vars;

const PATTERN_WORDS: u32 = 1 << 22;

#[derive(Default, Serialize, Deserialize)]
pub struct Devices {
    /// The newest CUDA that the driver supports, and its own version where that can be read.
    pub driver: Option<String>,
    pub gpus: Vec<DeviceFacts>,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceFacts {
    pub name: String,
    pub free_bytes: usize,
    pub total_bytes: usize,
}

impl Devices {
    pub fn try_each(vars: &Vars) -> Result<Devices> {
        let visible = gpus::visible(vars)?;
        match visible.first().map(|gpu| gpu.maker) {
            None => return Ok(Devices::default()),
            Some(None) => bail!("{} lists GPUs, but no driver is loaded", gpus::visibility_variable(vars)),
            Some(Some(Maker::Nvidia)) => {}
            Some(Some(maker)) => {
                let name = if maker == Maker::Amd { "AMD GPU" } else { "Intel GPU" };
                let untried = || DeviceFacts { name: name.into(), free_bytes: 0, total_bytes: 0 };
                return Ok(Devices { driver: None, gpus: visible.iter().map(|_| untried()).collect() });
            }
        }
        let try_one =
            |(ordinal, gpu): (usize, &gpus::VisibleGpu)| try_gpu(ordinal).with_context(|| format!("GPU {}", gpu.id));
        let gpus = visible.iter().enumerate().map(try_one).collect::<Result<_>>()?;
        let mut cuda = 0;
        // SAFETY: the driver is loaded, and writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut cuda) }.result()?;
        let module = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default().replace('\n', " ");
        Ok(Devices { driver: Some(format!("driver {module}for CUDA {}.{}", cuda / 1000, cuda % 1000 / 10)), gpus })
    }
}

fn try_gpu(ordinal: usize) -> Result<DeviceFacts> {
    let context = CudaContext::new(ordinal)?;
    let (free_bytes, total_bytes) = result::mem_get_info()?;
    let pattern: Vec<u32> = (0..PATTERN_WORDS).map(|index| index.wrapping_mul(0x9E37_79B9)).collect();
    let stream = context.default_stream();
    let copy = stream.clone_dtoh(&stream.clone_htod(&pattern)?)?;
    stream.synchronize()?;
    ensure!(copy == pattern, "it gave back other data than it was given");
    Ok(DeviceFacts { name: context.name()?, free_bytes, total_bytes })
}
