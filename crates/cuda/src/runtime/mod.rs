//! The edge to NVIDIA's libraries: finding them, compiling, caching, and calling the driver. It holds the crate's
//! unsafe code, and gives the rest of it pointers that are checked against their operands.

pub mod args;
pub mod cache;
mod context;
pub mod cublaslt;
mod graph;
mod launch;
mod locate;
mod memory;
pub mod nvrtc;
mod source;
mod tensor_map;
mod wgmma_widths;

pub use context::{Context, device_count, driver_version};
pub use launch::{Function, Geometry};
pub use locate::search_beside;
pub use memory::{Pointer, Regions};
pub use source::Source;
pub(crate) use source::headers;
pub use tensor_map::{TensorMap, TensorView, Unit};
