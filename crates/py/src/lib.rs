//! The extension module `tilehone._native`. It is private to the Python package, which checks each tensor's device,
//! type and strides, and allocates every output. `python/tilehone/_native.pyi` lists what it offers.

mod cache;
mod device;
mod error;
mod experts;
mod form;
mod formats;
mod gemm;
mod moe;
mod operand;
mod quantize;
mod route;
mod tune;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

/// Runs the `tilehone` command and gives its exit status. `launcher` is the command line that starts it again.
#[pyfunction]
fn main(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tilehone_cli::run_as(&launcher, ["tilehone".into()].into_iter().chain(arguments)))
}

/// Has NVRTC and cuBLASLt looked for among the packages that pip installed in these folders.
#[pyfunction]
fn search_beside(folders: Vec<PathBuf>) {
    tilehone_cuda::search_beside(&folders);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::device::Device;
    #[pymodule_export]
    use super::error::UntunedError;
    #[pymodule_export]
    use super::experts::{ExpertLayout, expert_layout, expert_tensors, pack_experts};
    #[pymodule_export]
    use super::form::form_of;
    #[pymodule_export]
    use super::formats::{padded_scales, schemes, shuffle, weight_formats};
    #[pymodule_export]
    use super::gemm::{Folded, GemmPlan, fold, pack_linear, plan_gemm};
    #[pymodule_export]
    use super::moe::{MoePlan, plan_moe};
    #[pymodule_export]
    use super::quantize::quantize;
    #[pymodule_export]
    use super::route::{CheckedRouter, route, router};
    #[pymodule_export]
    use super::tune::tune;
    #[pymodule_export]
    use super::{main, search_beside};

    #[pymodule_export]
    const BLOCK: usize = tilehone_core::BLOCK;
    #[pymodule_export]
    const GPU_ALIGNMENT: usize = super::form::GPU_ALIGNMENT;
    #[pymodule_export]
    const MX_GROUP: usize = tilehone_core::MX_GROUP;
    #[pymodule_export]
    const INT4_GROUPS: [usize; 3] = tilehone_core::Variant::GROUPS;
    #[pymodule_export]
    const TILE_ROWS: usize = tilehone_core::Shuffle::TILE_ROWS;
    #[pymodule_export]
    const PIECE_BYTES: usize = tilehone_core::Shuffle::PIECE_BYTES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const STEPS: [&str; tilehone::Step::ALL.len()] = super::device::step_names();
}
