//! The NVIDIA back end: CUDA C++ kernels, embedded here and compiled by NVRTC when a call is planned.
//!
//! Building needs no toolkit, and the registry, the cost models and compiling need no GPU.
//! Each kernel's `.cu` file lies beside the Rust that sizes and launches it.

mod backend;
mod catalog;
mod chip;
mod doctor;
mod formats;
mod gemm;
mod harness;
mod moe;
mod quantize;
mod registry;
mod route;
mod runtime;
#[cfg(test)]
mod tests;

pub use backend::open;
pub use catalog::catalog;
pub use doctor::{Finding, diagnose};
pub use runtime::{device_count, search_beside};
