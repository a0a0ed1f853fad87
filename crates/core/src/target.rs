//! The key of a device in tables.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A kind of device, as tables name it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    /// The architecture and card: `sm90_h100`, `x86_avx2`, `gfx950`.
    pub gfx: String,
    /// SMs or compute units, or threads on a CPU.
    pub cu_num: usize,
}

impl Target {
    /// The part of `gfx` that kernels are written for: `sm90` of `sm90_h100`, `x86` of `x86_avx2`.
    pub fn architecture(&self) -> &str {
        self.gfx.split('_').next().unwrap_or_default()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.gfx, self.cu_num)
    }
}
