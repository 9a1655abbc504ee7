//! AMD's GPUs, as the kernel's compute driver lists them. That is the order in which ROCm numbers them.

use std::path::Path;

use rsrun_sys::Sysfs;

use super::can_open;

const NODES: &str = "class/kfd/kfd/topology/nodes";

/// The PCI addresses of those that this process may open.
pub fn addresses(sysfs: &Sysfs, devices: &Path) -> Vec<String> {
    let nodes = (0..).map(|node| format!("{NODES}/{node}")).take_while(|node| sysfs.root.join(node).exists());
    // A GPU that a cgroup has fenced off has no readable properties.
    let properties = nodes.filter_map(|node| sysfs.read(&format!("{node}/properties")).ok());
    properties.filter_map(|properties| address(&properties, devices)).collect()
}

/// `None` for a CPU, which is listed too.
fn address(properties: &str, devices: &Path) -> Option<String> {
    let number = |name: &str| {
        properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse::<u32>().ok())
    };
    let device_file = devices.join(format!("dri/renderD{}", number("drm_render_minor")?));
    if number("simd_count")? == 0 || !can_open(&device_file) {
        return None;
    }
    // The bus, and then the device and its function, in which a partition of a GPU has its number.
    let location = number("location_id")?;
    Some(format!("{:04x}:{:02x}:{:02x}.0", number("domain").unwrap_or(0), location >> 8, location >> 3 & 0x1F))
}
