//! Formats, operators, their references, and what a back end must offer.
//!
//! Everything here is shared by the tables, the tuner and the back ends, and none of it touches a device. These types
//! are free to grow: the `tilehone` crate keeps the released forms of those that will.

pub mod accuracy;
mod backend;
mod error;
mod format;
mod harness;
mod kernel;
mod memory;
mod numbers;
mod op;
pub mod reference;
mod shuffle;
mod target;

pub use backend::{Backend, DeviceInfo};
pub use error::{Error, Result};
pub use format::*;
pub use harness::{Harness, Limits, Matrix, Race, Random, Replay};
pub use kernel::{Candidate, Catalog, Entry, Kernel, Libtype, kernel_id};
pub use memory::{Buffer, DeviceMemory, DeviceSpan, DeviceSpanMut, Mem, MemMut, Place, Stream};
pub use numbers::{Dtype, E2m1, E4m3, E8m0};
pub use op::gemm::{GemmArgs, GemmInput, GemmProblem, GemmSpec, WeightLayout};
pub use op::moe::{
    Activation, ExpertFilter, ExpertLayout, ExpertShape, ExpertWeights, Holds, MAX_EXPERTS, MAX_TOPK, MoeArgs,
    MoeProblem, MoeSpec, Stages, TensorShape,
};
pub use op::operator::{Operator, Role, WeightShape};
pub use op::quantize::{QuantizeArgs, QuantizeSpec};
pub use op::route::{RouteArgs, Router, Score};
pub use op::{Args, Plan, Problem, Spec};
pub use shuffle::Shuffle;
pub use target::Target;
