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
//! through [`foreign`]. [`Device::stats`] counts the calls that each lookup [`Step`] served, and [`tune`]
//! adds the rows that are missing. [`layers`] has the other formats, batches and routing.
//!
//! ```
#![doc = include_str!("../examples/linear.rs")]
//! ```

mod backends;
pub mod coverage;
mod device;
mod dispatch;
mod fold;
pub mod foreign;
pub mod layers;
mod log;
mod plan;
mod released;
mod settings;
mod stats;
mod tuning;

#[doc(hidden)]
pub use backends::{catalog_for, catalogs, gpu_count, open_backend};
pub use device::{Device, default_place, parse_place};
#[doc(hidden)]
pub use fold::Folded;
pub use log::log_to_stderr;
#[doc(hidden)]
pub use log::log_with;
#[doc(hidden)]
pub use plan::Dispatched;
pub use plan::{Choice, Plan};
pub use released::{
    Activation, ActivationFormat, ExpertLayout, ExpertShape, ExpertWeights, GemmInput, GemmPlan, GemmProblem, GemmSpec,
    MoePlan, MoeProblem, MoeSpec, Problem, QuantScheme, QuantizeSpec, Tables, WeightFormat,
};
pub use settings::Settings;
pub use stats::Stats;
pub use tilehone_core::{
    Buffer, DeviceInfo, Dtype, Error, ExpertFilter, GemmArgs, Kernel, Libtype, Mem, MemMut, MoeArgs, Place,
    QuantizeArgs, Result, Stream, Target, WeightLayout,
};
pub use tilehone_tables::{Origin, Step};
#[doc(hidden)]
pub use tuning::tune_until;
pub use tuning::{TuneOptions, TuneSummary, tune};
