//! Fused MoE: sort and quantise, the gate and up GEMM with its activation, the down GEMM, and the weighted sum.

mod args;
pub mod cluster;
mod config;
mod cost;
pub mod pack;
mod plan;
mod rounding;
mod scheme;
pub mod workspace;

#[cfg(test)]
pub use config::Options;
pub use config::{Config, Pair, REGISTRY};
pub use cost::candidates;
#[cfg(test)]
pub use cost::early_sum_ratio;
#[cfg(test)]
pub use rounding::Rounding;
use tilehone_core::{MoeSpec, Plan, Result};

use crate::runtime::Context;

/// A pair that names a cluster runs as the chain where that kernel cannot take the call.
pub fn plan(context: &'static Context, spec: &MoeSpec, pair: Pair) -> Result<Box<dyn Plan>> {
    Ok(match cluster::ranks_for(spec, pair.gate_up.cluster) {
        Some(ranks) => Box::new(cluster::ClusterPlan::new(context, spec, ranks)?),
        None => Box::new(plan::MoePlan::new(context, spec, pair)?),
    })
}

/// The headers that only the MoE's kernels include.
pub const HEADERS: &[(&str, &str)] = &crate::runtime::headers![
    "formats" / "panel.cuh",
    "moe" / "tokens.cuh",
    "moe" / "routing.cuh",
    "moe" / "schedule.cuh",
    "moe" / "finish.cuh",
    "moe" / "ring.cuh",
    "moe" / "gather.cuh",
    "moe" / "early_sum.cuh",
    "moe" / "feed.cuh",
    "moe" / "rows.cuh",
    "moe" / "consumer.cuh",
    "moe" / "decoded.cuh",
    "moe" / "mask.cuh",
    "moe" / "pack.cuh",
    "moe" / "totals.cuh",
    "moe" / "stage.cuh",
    "moe" / "loops.cuh",
    "moe/cluster" / "layout.cuh",
    "moe/cluster" / "begin.cuh",
];
