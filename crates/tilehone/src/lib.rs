//! Low-precision kernels for LLM inference, tuned to the model being served.
//!
//! Two operators, FP8 block-scale GEMM and fused MoE, run on NVIDIA GPUs and on CPUs. Using one takes four steps:
//!
//! 1. Open a [`Device`]. Its [`Settings`] hold the tuning [`Tables`].
//! 2. Pack the weights once, with [`Device::pack_linear`] or [`Device::pack_experts`].
//! 3. Plan, with [`Device::plan_gemm`] or [`Device::plan_moe`]. This looks the problem up and compiles its kernel.
//! 4. Run the [`Plan`]. This only checks the operands and enqueues, so a CUDA graph can capture it.
//!
//! Operands are bytes: a [`Mem`] or [`MemMut`] from a slice, from a [`Buffer`], or from another library's GPU memory
//! through [`foreign`]. [`Device::stats`] counts the calls that each lookup [`Step`] served.
//!
//! ```
#![doc = include_str!("../examples/linear.rs")]
//! ```

mod backends;
pub mod coverage;
mod device;
mod dispatch;
pub mod foreign;
mod log;
mod plan;
mod settings;
mod stats;

#[doc(hidden)]
pub use backends::{catalog_for, catalogs, gpu_count, open_backend};
pub use device::{Device, default_place, parse_place};
pub use dispatch::Choice;
pub use log::log_to_stderr;
pub use plan::{GemmPlan, MoePlan, Plan};
pub use settings::Settings;
pub use stats::Stats;
pub use tilehone_core::{
    Activation, ActivationFormat, Buffer, DeviceInfo, Dtype, Error, ExpertFilter, ExpertLayout, ExpertShape,
    ExpertWeights, GemmArgs, GemmInput, GemmProblem, GemmSpec, Kernel, Libtype, Mem, MemMut, MoeArgs, MoeProblem,
    MoeSpec, Place, Problem, QuantScheme, QuantizeArgs, QuantizeSpec, Result, Stream, Target, WeightFormat,
    WeightLayout,
};
pub use tilehone_tables::{Origin, Step, Tables};
