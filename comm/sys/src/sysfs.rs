//! Reads sysfs, under a root that tests can replace.

use std::path::PathBuf;
use std::{fs, io};

pub struct Sysfs {
    pub root: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Sysfs {
        Sysfs { root: "/sys".into() }
    }
}

impl Sysfs {
    /// A file's text, without the line end.
    pub fn read(&self, file: &str) -> io::Result<String> {
        let path = self.root.join(file);
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        Ok(fs::read_to_string(&path).map_err(named)?.trim().into())
    }

    /// The texts of the readable files that match `pattern`, in which `*` stands for any one name.
    pub fn read_all(&self, pattern: &str) -> Vec<String> {
        let Some((directory, rest)) = pattern.split_once('*') else { return self.read(pattern).into_iter().collect() };
        self.names_in(directory).iter().flat_map(|name| self.read_all(&format!("{directory}{name}{rest}"))).collect()
    }

    /// Nothing if the directory cannot be read.
    pub fn names_in(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(directory)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
    }

    /// Whether an adapter has an active port. Those of InfiniBand, RoCE and EFA are all listed in one place.
    pub fn has_rdma(&self) -> bool {
        self.read_all("class/infiniband/*/ports/*/state").iter().any(|state| state.contains("ACTIVE"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_counts_only_with_an_active_port() {
        let root = tempfile::tempdir().unwrap();
        let port = root.path().join("class/infiniband/mlx5_0/ports/1");
        fs::create_dir_all(&port).unwrap();
        for (state, expected) in [("1: DOWN\n", false), ("4: ACTIVE\n", true)] {
            fs::write(port.join("state"), state).unwrap();
            assert_eq!(Sysfs { root: root.path().into() }.has_rdma(), expected);
        }
    }
}
