//! What can be tested with no GPU: that kernels compile cleanly, the planners' arithmetic, and the cache.

mod compile;

use tilehone_core::{Activation, ActivationFormat, Dtype, MoeProblem, Target, WeightFormat};

use crate::chip::Chip;

fn h100() -> Target {
    Target { gfx: "sm90_h100".into(), cu_num: 132 }
}

fn chip() -> Chip {
    Chip::of(&h100()).unwrap()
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
