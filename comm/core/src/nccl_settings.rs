//! NCCL's settings, which it reads from the environment and from `nccl.conf`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::{User, geteuid};

pub const SYSTEM_FILE: &str = "/etc/nccl.conf";

static IN_FILES: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let own = match std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()) {
        Some(path) => vec![PathBuf::from(path)],
        // NCCL asks the user database, whereas people go by `HOME`.
        None => [User::from_uid(geteuid()).ok().flatten().map(|user| user.dir), std::env::home_dir()]
            .into_iter()
            .filter_map(|home| Some(home?.join(".nccl.conf")))
            .collect(),
    };
    own.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_FILE)]).flat_map(read_file).collect()
});

/// The names and values in an `nccl.conf`, which may be missing.
pub fn read_file(path: &Path) -> Vec<(String, String)> {
    let bytes = std::fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let pairs = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.trim().split_once('='));
    pairs
        .filter(|(name, _)| name.starts_with("NCCL_"))
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .collect()
}

/// As in NCCL, the environment wins over the files, and an empty value is none.
pub fn get(name: &str) -> Option<String> {
    let in_files = || IN_FILES.iter().find(|(other, _)| other == name).map(|(_, value)| value.clone());
    let value = std::env::var_os(name).map(|value| value.to_string_lossy().into()).or_else(in_files);
    value.filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    get(name).is_some_and(|value| value != "0")
}

pub fn all() -> BTreeMap<String, String> {
    let variables = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = variables.filter(|name| name.starts_with("NCCL_")).chain(IN_FILES.iter().map(|(name, _)| name.clone()));
    names.filter_map(|name| get(&name).map(|value| (name, value))).collect()
}

/// NCCL's word for leaving the multiprocessors to the program.
pub fn asks_for_copy_engines() -> bool {
    get("NCCL_CTA_POLICY").is_some_and(|policy| policy == "2" || policy.eq_ignore_ascii_case("zero"))
}
