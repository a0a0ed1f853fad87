//! Fused MoE: sort and quantise, the gate and up GEMM with its activation, the down GEMM, and the weighted sum.

mod args;
mod config;
mod cost;
pub mod pack;
mod plan;
mod scheme;
pub mod workspace;

#[cfg(test)]
pub use config::Options;
pub use config::{Config, Pair, REGISTRY};
pub use cost::candidates;
pub use plan::MoePlan;

/// The headers that only the MoE's kernels include.
pub const HEADERS: &[(&str, &str)] = &crate::runtime::headers![
    "formats" / "panel.cuh",
    "moe" / "tokens.cuh",
    "moe" / "routing.cuh",
    "moe" / "schedule.cuh",
    "moe" / "finish.cuh",
    "moe" / "ring.cuh",
    "moe" / "gather.cuh",
    "moe" / "feed.cuh",
    "moe" / "rows.cuh",
    "moe" / "consumer.cuh",
    "moe" / "decoded.cuh",
    "moe" / "mask.cuh",
    "moe" / "pack.cuh",
];
