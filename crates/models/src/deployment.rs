//! How a model is served.

use tilehone_core::{ActivationFormat, WeightFormat, WeightLayout};

/// The program that runs the model, which decides the layers that are fused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// Fuses the projections that share an input.
    Vllm,
    /// Fuses as vLLM does, and splits experts further where the TP degree exceeds the EP degree.
    Sglang,
    /// Keeps every projection apart.
    Transformers,
}

/// The choices, outside the config, that change a model's shapes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deployment {
    /// The tensor-parallel degree.
    pub tp: usize,
    /// The expert-parallel degree.
    pub ep: usize,
    /// Whether shared experts run as routed ones that take every token.
    pub fuse_shared: bool,
    /// The engine.
    pub engine: Engine,
    /// The experts' format, if not the checkpoint's. FP8 applies to linear layers too.
    pub weights: Option<WeightFormat>,
    /// What the experts quantise tokens to, if not 8 bits.
    pub activations: Option<ActivationFormat>,
    /// The order of linear layers' weights.
    pub layout: WeightLayout,
    /// The engine rounds both of an expert's sizes up to a multiple of this.
    pub pad_experts: usize,
    /// Whether to apply the rules to an architecture of no known family.
    pub any_architecture: bool,
}

impl Default for Deployment {
    fn default() -> Self {
        Self {
            tp: 1,
            ep: 1,
            fuse_shared: false,
            engine: Engine::Vllm,
            weights: None,
            activations: None,
            layout: WeightLayout::Plain,
            pad_experts: 1,
            any_architecture: false,
        }
    }
}
