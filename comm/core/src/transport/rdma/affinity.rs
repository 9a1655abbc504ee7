//! Which adapters a rank prefers: those nearest to its GPU, and among equals others than its neighbours do.

use std::cmp::Reverse;
use std::path::Path;

#[derive(Default)]
pub struct Preference<'a> {
    pub gpu: Option<&'a Path>,
    pub local_rank: usize,
}

/// How many levels of the PCI tree an adapter shares with the GPU, and whether it is on the same NUMA node.
pub type Nearness = (usize, bool);

impl Preference<'_> {
    /// The best come first. `path` gives an adapter's directory in the PCI tree.
    pub fn order<T>(&self, adapters: Vec<T>, path: impl Fn(&T) -> &Path) -> Vec<(T, Nearness)> {
        let nearness: Vec<Nearness> = adapters.iter().map(|adapter| self.nearness(path(adapter))).collect();
        let mut ranked: Vec<_> = adapters.into_iter().zip(nearness).collect();
        ranked.sort_by_key(|(_, nearness)| Reverse(*nearness));
        for equals in ranked.chunk_by_mut(|a, b| a.1 == b.1) {
            equals.rotate_left(self.local_rank % equals.len());
        }
        ranked
    }

    fn nearness(&self, adapter: &Path) -> Nearness {
        let Some(gpu) = self.gpu else { return Nearness::default() };
        let shared = gpu.components().zip(adapter.components()).take_while(|(a, b)| a == b).count();
        let numa_node = |device: &Path| std::fs::read(device.join("numa_node")).ok();
        (shared, numa_node(gpu) == numa_node(adapter))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_gpu_gets_its_switch_then_its_socket_and_equals_are_spread() {
        let root = tempfile::tempdir().unwrap();
        let device = |path: &str, numa_node: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(&path).unwrap();
            fs::write(path.join("numa_node"), numa_node).unwrap();
            path
        };
        let adapters = [
            device("pci0/a/nic", "0"),
            device("pci1/b/nic", "1"),
            device("pci2/c/nic", "1"),
            device("pci2/c/twin", "1"),
        ];
        let order = |gpu: Option<&Path>, local_rank| {
            let ranked = Preference { gpu, local_rank }.order(adapters.iter().enumerate().collect(), |(_, path)| path);
            ranked.into_iter().map(|((index, _), _)| index).collect::<Vec<usize>>()
        };
        let gpu = device("pci2/c/gpu", "1");
        assert_eq!(order(Some(&gpu), 4), [2, 3, 1, 0]);
        assert_eq!(order(Some(&gpu), 5), [3, 2, 1, 0]);
        assert_eq!(order(None, 1), [1, 2, 3, 0]);
    }
}
