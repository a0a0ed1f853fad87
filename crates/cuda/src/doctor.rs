//! What this machine has of the things that the back end needs.

use tilehone_core::{Error, Result};

use crate::runtime::cache::Cache;
use crate::runtime::{Context, cublaslt, device_count, driver_version, nvrtc};

/// The release of NVRTC whose kernels have passed the GPU tests.
const TESTED_NVRTC: &str = "13.0";

/// One thing that was looked for.
#[derive(Debug, Clone)]
pub struct Finding {
    /// What it is.
    pub subject: &'static str,
    /// What was found, or an error that says how to get it.
    pub outcome: Result<String>,
}

/// Looks for the driver, the GPUs, NVRTC, cuBLASLt and the kernel cache.
pub fn diagnose() -> Vec<Finding> {
    let mut findings = vec![("driver", driver_version().map(|(major, minor)| format!("CUDA {major}.{minor}")))];
    for ordinal in 0..device_count().unwrap_or(0) {
        let describe = |gpu: &Context| format!("cuda:{ordinal}, {}, {} in tables", gpu.card, gpu.target);
        findings.push(("GPU", Context::get(ordinal).map(describe)));
    }
    let cache =
        Cache::from_env().ok_or_else(|| Error::Unavailable("there is none; set TILEHONE_CACHE to a folder".into()));
    findings.extend([
        ("NVRTC", nvrtc::get().map(describe_nvrtc)),
        ("cuBLASLt", cublaslt::library().map(|(path, version)| format!("{version}, {}", path.display()))),
        ("kernel cache", cache.map(|cache| format!("{}, {} kernels", cache.folder.display(), cache.count()))),
    ]);
    findings.into_iter().map(|(subject, outcome)| Finding { subject, outcome }).collect()
}

fn describe_nvrtc(nvrtc: &nvrtc::Nvrtc) -> String {
    let found = format!("{}, {}", nvrtc.version, nvrtc.path.display());
    if nvrtc.version == TESTED_NVRTC {
        return found;
    }
    format!("{found} (this release has not passed the GPU tests; {TESTED_NVRTC} has)")
}
