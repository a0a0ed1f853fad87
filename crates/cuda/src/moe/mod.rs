//! Fused MoE: sort and quantise, the gate and up GEMM with its activation, the down GEMM, and the weighted sum.

mod config;
mod cost;
pub mod pack;
mod plan;
pub mod scheme;
pub mod workspace;

pub use config::{Config, Form, Pair, REGISTRY};
pub use cost::candidates;
pub use plan::Plan;
pub use scheme::Scheme;
