//! What can be tested with no GPU: that kernels compile cleanly, the planners' arithmetic, and the cache.

mod cache;
mod compile;
mod fit;
mod moe;
mod planners;

use std::io::Write;

use tilehone_core::{Activation, ActivationFormat, Dtype, GemmProblem, MoeProblem, Target, WeightFormat, WeightLayout};

use crate::chip::Chip;
use crate::runtime::nvrtc;

fn h100() -> Target {
    Target { gfx: "sm90_h100".into(), cu_num: 132 }
}

fn chip() -> Chip {
    Chip::of(&h100()).unwrap()
}

fn gemm_of(weights: WeightFormat, batch: usize, [m, n, k]: [usize; 3]) -> GemmProblem {
    GemmProblem { weights, batch, ..GemmProblem::fp8(m, n, k, WeightLayout::Plain) }
}

fn moe(weights: WeightFormat, activations: ActivationFormat) -> MoeProblem {
    MoeProblem {
        token: 16,
        model_dim: 7168,
        inter_dim: 1024,
        expert: 385,
        topk: 9,
        activation: Activation::Silu,
        dtype: Dtype::Bf16,
        activations,
        weights,
        doweight_stage1: false,
    }
}

/// Kimi K2.5's experts in every pairing of weights and activations.
fn schemes() -> Vec<MoeProblem> {
    let formats = WeightFormat::ALL.into_iter();
    formats
        .flat_map(|weights| weights.activations().iter().map(move |&activations| moe(weights, activations)))
        .collect()
}

/// Says so, past the test runner's capture, if a test must be skipped. Where `TILEHONE_NVRTC` is set, none may be.
fn has_nvrtc() -> bool {
    let Err(error) = nvrtc::get() else { return true };
    assert!(std::env::var_os("TILEHONE_NVRTC").is_none(), "{error}");
    let _ = writeln!(std::io::stderr(), "skipped: {error}");
    false
}
