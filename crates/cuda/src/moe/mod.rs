//! Fused MoE: sort and quantise, the gate and up GEMM with its activation, the down GEMM, and the weighted sum.

mod args;
mod config;
mod cost;
pub mod pack;
mod plan;
mod scheme;
pub mod workspace;

pub use config::{Config, Pair, REGISTRY};
pub use cost::candidates;
pub use plan::MoePlan;
