//! The edge to NVIDIA's libraries: finding them, compiling, caching, and calling the driver.

pub mod cache;
mod context;
pub mod cublaslt;
mod graph;
mod launch;
mod locate;
pub mod nvrtc;
mod source;
mod tensor_map;
mod wgmma_widths;

pub use context::{Context, OwnedStream, device_count, driver_version};
pub use graph::{Event, Graph};
pub use launch::{Function, Geometry};
pub use locate::search_beside;
pub use source::Source;
pub use tensor_map::{Element, TensorMap, TensorView};

use tilehone_core::{Error, Mem, Result};

/// The address of the operand `name`, which must be a multiple of `align`.
pub fn aligned(name: &'static str, operand: Mem<'_>, align: u64) -> Result<u64> {
    if operand.is_empty() || operand.address().is_multiple_of(align) {
        return Ok(operand.address());
    }
    Err(Error::operand(name, format!("must be aligned to {align} bytes; pass a contiguous copy")))
}

/// Lays regions out one after another, each aligned for TMA.
#[derive(Debug, Default, Clone, Copy)]
pub struct Regions {
    pub bytes: usize,
}

impl Regions {
    /// The offset of a new region.
    pub fn take(&mut self, bytes: usize) -> u64 {
        let at = self.bytes;
        self.bytes += bytes.next_multiple_of(256);
        at as u64
    }
}
