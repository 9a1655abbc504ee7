//! Builds the library that ranks load, so that the binary can embed it, and names both by their sources.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const SOURCE_KINDS: [&str; 9] = ["rs", "py", "ptx", "h", "cuh", "sh", "yaml", "toml", "lock"];

fn main() {
    // Read now and not at compile time: cargo reuses this script after the checkout has been moved or copied.
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap());
    let workspace = package.parent().unwrap();
    let bundle_id = hash_sources(workspace, &["comm", "kernels", "Cargo.toml", "Cargo.lock"], "");
    let build_id = hash_sources(workspace, &["launcher", "rendezvous", "configs/profiles"], &bundle_id);
    println!("cargo::rustc-env=RSRUN_BUILD_ID={build_id}");
    println!("cargo::rustc-env=RSRUN_LIBRARY_ID={bundle_id}");

    let target = env::var("TARGET").unwrap();
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    fs::write(out.join("sources.rs"), bundled_sources(workspace)).unwrap();
    // Above the profile's directory, because the library is the same for all profiles.
    let directory = out.ancestors().nth(4).unwrap().join("library");
    let status = Command::new(env::var_os("CARGO").unwrap())
        .args(["build", "--release", "--locked", "--package", "rsrun-ffi", "--target", &target])
        .current_dir(workspace)
        // The outer build holds the lock on its own directories.
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("RSRUN_LIBRARY_ID", &bundle_id)
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "building the collective library failed");

    let library = out.join("librsrun.so");
    fs::copy(directory.join(target).join("release/librsrun.so"), &library).unwrap();
    let contents_id = short(Sha256::new().chain_update(bundle_id).chain_update(fs::read(&library).unwrap()));
    println!("cargo::rustc-env=RSRUN_LIBRARY={}", library.display());
    println!("cargo::rustc-env=RSRUN_BUNDLE_ID={contents_id}");
}

fn hash_sources(workspace: &Path, roots: &[&str], seed: &str) -> String {
    let mut hash = Sha256::new().chain_update(seed);
    for root in roots {
        println!("cargo::rerun-if-changed={}", workspace.join(root).display());
        for file in sources_below(&workspace.join(root)) {
            hash.update(fs::read(file).unwrap());
        }
    }
    short(hash)
}

/// In a fixed order.
fn sources_below(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        let is_source = path.extension().is_some_and(|kind| SOURCE_KINDS.iter().any(|known| kind == *known));
        return Vec::from_iter(is_source.then(|| path.into()));
    }
    let mut entries: Vec<PathBuf> = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries.iter().flat_map(|entry| sources_below(entry)).collect()
}

/// Rust code for a slice with the name and the contents of each.
fn bundled_sources(workspace: &Path) -> String {
    let mut entries = String::new();
    for (root, place) in [("comm/python", ""), ("kernels/include/rsrun", "include/rsrun")] {
        for file in sources_below(&workspace.join(root)) {
            let name = Path::new(place).join(file.strip_prefix(workspace.join(root)).unwrap());
            let path = file.strip_prefix(workspace).unwrap();
            entries +=
                &format!(r#"({name:?}, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../", {path:?}))),"#);
        }
    }
    format!("&[{entries}]")
}

fn short(hash: Sha256) -> String {
    hash.finalize()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
