//! Number formats, problem types, the reference and the back-end trait.
//!
//! Everything here is shared by the tables, the tuner and the back ends, and none of it touches a device.
#![forbid(unsafe_code)]

pub mod accuracy;
mod backend;
mod error;
mod formats;
mod gemm;
mod kernel;
mod lab;
mod memory;
mod moe;
mod problem;
mod quantize;
pub mod reference;
pub mod shuffle;

pub use backend::{Backend, DeviceInfo, Queue};
pub use error::{Error, Result};
pub use formats::{E2m1, E4m3, E8m0};
pub use gemm::{Bias, GemmArgs, GemmInput, GemmPlan, GemmSpec};
pub use kernel::{Candidate, Catalog, Entry, Kernel, Libtype, Role, kernel_id};
pub use lab::{Lab, Limits, Matrix, Race, Random, Step};
pub use memory::{Buffer, DeviceMemory, DeviceSpan, Mem, MemMut, Place, Stream, device_span, foreign_stream};
pub use moe::{ExpertFilter, ExpertLayout, ExpertShape, ExpertWeights, MoeArgs, MoePlan, MoeSpec, Stages};
pub use problem::{
    Activation, ActivationFormat, BLOCK, Dtype, GemmProblem, MAX_EXPERTS, MAX_TOPK, MX_GROUP, MoeProblem, Problem,
    Target, WeightFormat, WeightLayout,
};
pub use quantize::{QuantScheme, QuantizeArgs, QuantizeSpec};
