//! Lists the project's tuned tables, which the library embeds.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("cargo sets it"));
    let tables = folder("CARGO_MANIFEST_DIR").join("../../tables");
    println!("cargo::rerun-if-changed={}", tables.display());

    let mut list = String::from("&[\n");
    for prefix in ["", "model_configs/"] {
        let mut names = Vec::new();
        for entry in fs::read_dir(tables.join(prefix)).into_iter().flatten() {
            names.extend(entry?.file_name().into_string());
        }
        names.retain(|name| name.ends_with(".csv") && !name.contains("untuned") && !name.starts_with('.'));
        names.sort();
        for name in names {
            let name = format!("{prefix}{name}");
            list += &format!("({name:?}, include_bytes!({:?})),\n", tables.join(&name));
        }
    }
    fs::write(folder("OUT_DIR").join("built_in.rs"), list + "]")
}
