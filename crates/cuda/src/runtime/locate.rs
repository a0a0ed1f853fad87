//! Finds NVIDIA's libraries: in a pip install, a toolkit, or the system's paths.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

static SITES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Also looks for NVRTC and cuBLASLt among the Python packages in `folders`. Call it before the first use of a GPU.
pub fn search_beside(folders: &[PathBuf]) {
    SITES.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(folders);
}

/// The entries of `folder` whose names start with `prefix`, in order.
pub fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|e| e.path()).collect();
    found.sort();
    found
}

/// Python's package folders, for the environments that this process can see without starting Python.
fn sites() -> Vec<PathBuf> {
    let mut sites = SITES.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let mut prefixes: Vec<PathBuf> =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(Into::into).collect();
    let path = env::var_os("PATH").unwrap_or_default();
    let pythons = env::split_paths(&path).filter(|bin| bin.join("python3").exists());
    prefixes.extend(pythons.filter_map(|bin| bin.parent().map(Into::into)));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());
    for version in prefixes.iter().flat_map(|prefix| starting_with(&prefix.join("lib"), "python3")) {
        sites.extend(["site-packages", "dist-packages"].map(|name| version.join(name)));
    }
    sites
}

/// Where `lib{stem}.so` may be, best first: CUDA 13 before 12, and a bare name last, for the system's loader.
/// What CUDA 13 makes cannot run on a driver for CUDA 12, so beside one it is passed over. `package` is its folder in a pip install of CUDA 12.
pub fn candidates(stem: &str, package: &str) -> Vec<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut folders: Vec<_> = sites()
        .iter()
        .flat_map(|site| ["cu13", package].map(|name| site.join("nvidia").join(name).join("lib")))
        .collect();
    folders.extend(toolkits.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]));
    let of_version = |major| {
        let name = format!("lib{stem}.so.{major}");
        let present: Vec<_> = folders.iter().map(|folder| folder.join(&name)).filter(|path| path.exists()).collect();
        present.into_iter().chain([PathBuf::from(name)])
    };
    let newest = driver_major().unwrap_or(13).min(13);
    (12..=newest).rev().flat_map(of_version).collect()
}

/// The major version of CUDA that the driver supports, if there is a driver. This does not start it.
pub fn driver_major() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: this is the signature in cuda.h, and the pointer is valid.
    let status = unsafe {
        let library = open(Path::new("libcuda.so.1"))?;
        library.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("cuDriverGetVersion").ok()?(&mut version)
    };
    // The toolkit's stub of the driver reports an error or no version.
    (status == 0 && version > 0).then_some(version / 1000)
}

/// Loads a library for good, so that later loads by its bare name find it.
pub fn open(path: &Path) -> Option<&'static Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers may run on any thread; none is ever unloaded.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) }.ok()?;
    Some(Box::leak(Box::new(library)))
}
