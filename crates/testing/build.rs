//! Looks for the outside data, and has the tests built again when it appears or goes.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let folder = env::var_os("TILEHONE_SHARED").map_or_else(beside, PathBuf::from);
    // Cargo would read through a whole folder on every build, so one file stands for it.
    let marker = folder.join("aiter/FORMAT.md");
    println!("cargo::rerun-if-env-changed=TILEHONE_SHARED");
    println!("cargo::rerun-if-changed={}", marker.display());
    if marker.exists() {
        println!("cargo::rustc-env=FOUND_SHARED={}", folder.display());
    }
}
