//! What one rank runs.

use std::fmt;

use tilehone_core::{ActivationFormat, Dtype, Problem, WeightLayout};

use crate::deployment::Engine;
use crate::scheme::Scheme;

/// From this token count up, the largest tuned row serves every larger count.
const TOP_ROW_TOKENS: usize = 8192;

/// The kinds of layer in a model, each once.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    /// Linear layers and experts, whatever their precision.
    pub layers: Vec<Layer>,
    /// The parts that have no shape here, all of which stay in 16 or 32 bits.
    pub left_out: Vec<&'static str>,
    /// Assumptions that the user should know of.
    pub notes: Vec<String>,
    /// Reasons to doubt that the layers are right.
    pub warnings: Vec<String>,
    /// Whether the checkpoint holds any quantised weights.
    pub is_quantized: bool,
    /// The engine.
    pub engine: Engine,
    /// The type of the activations.
    pub dtype: Dtype,
    /// The order of linear layers' weights.
    pub layout: WeightLayout,
}

impl Model {
    /// Why the parts in `left_out` are not run.
    pub const UNQUANTIZED: &str = "stays in 16 or 32 bits";

    /// The layers to tune, with their problems: those that the engine's plug-in takes or, if it takes none, those that
    /// the operators can run when a program calls them itself. 16-bit and batched linear layers count only if
    /// `all_layers` is set.
    pub fn tunable(&self, all_layers: bool) -> Vec<(&Layer, Problem)> {
        let layers = self.layers.iter().filter(|layer| all_layers || !layer.is_tuned_on_request());
        let takes_any = layers.clone().any(|layer| layer.runs_as().is_ok());
        let layers = layers.filter(|layer| !takes_any || layer.declined.is_none());
        layers.filter_map(|layer| Some((layer, *layer.problem.as_ref().ok()?))).collect()
    }

    /// The share, from 0 to 1, of the weight bytes that one decoded token reads which are in layers that tilehone runs.
    pub fn share_of_bytes(&self) -> f64 {
        let (mut ours, mut all) = (0.0, 0.0);
        for layer in &self.layers {
            let bytes = layer.weights_per_token * layer.count as f64 * layer.weights.bytes();
            all += bytes;
            if layer.runs_as().is_ok() {
                ours += bytes;
            }
        }
        if all > 0.0 { ours / all } else { 0.0 }
    }
}

/// A linear layer or a set of experts.
#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    /// Such as `attn.qkv_proj`, `shared.down_proj` or `experts`. Layers of one name can differ in shape or format.
    pub name: &'static str,
    /// Its sizes on one rank.
    pub shape: Shape,
    /// The format of its weights in the engine.
    pub weights: Scheme,
    /// The number of decoder layers that have it.
    pub count: usize,
    /// Whether outputs list it by default.
    pub role: Role,
    /// Whether a linear layer adds a bias.
    pub bias: bool,
    /// What sets routed experts apart, beside their sizes.
    pub experts: Option<Experts>,
    /// Its problem at one token, or why no kernel of tilehone's runs it.
    pub problem: Result<Problem, String>,
    /// Why the engine's plug-in leaves it to the engine, although a kernel could run it.
    pub declined: Option<String>,
    /// The most tokens for which the plug-in takes it, if larger batches stay with the engine.
    pub most_tokens: Option<usize>,
    /// Rows of input for each token in a rank's batch.
    pub rows_per_token: usize,
    /// The weights that one token reads on this rank, on average, in one decoder layer.
    pub(crate) weights_per_token: f64,
    /// Whether it is in no checkpoint, since the engine derives it from another layer.
    pub is_derived: bool,
}

impl Layer {
    /// The problem that the engine's plug-in hands to tilehone, or why it hands over none.
    pub fn runs_as(&self) -> Result<&Problem, &str> {
        let problem = self.problem.as_ref().map_err(String::as_str)?;
        self.declined.as_deref().map_or(Ok(problem), Err)
    }

    /// Whether it is a 16-bit or batched linear layer, which needs no rows.
    pub fn is_tuned_on_request(&self) -> bool {
        match self.shape {
            Shape::Gemm { .. } => self.weights == Scheme::Unquantized,
            Shape::Batched { .. } => true,
            Shape::Moe { .. } => false,
        }
    }

    /// The largest token count that needs a row of its own, where batches have up to `max_tokens`.
    pub fn top_row(&self, max_tokens: usize) -> usize {
        max_tokens.saturating_mul(self.rows_per_token).min(TOP_ROW_TOKENS).max(max_tokens).next_power_of_two()
    }

    /// The problems whose tuning covers every batch up to `max_tokens`: M at each power of two.
    pub fn problems(&self, max_tokens: usize) -> Vec<Problem> {
        let Ok(problem) = self.problem else { return Vec::new() };
        (0..=self.top_row(max_tokens).ilog2()).map(|power| problem.with_tokens(1 << power)).collect()
    }
}

/// Whether outputs list a layer by default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A projection or a set of experts, which is listed whatever its format.
    Main,
    /// A router, a gate or the output layer that is not quantised, or a batched GEMM. It is listed on request.
    Auxiliary,
}

/// What sets routed experts apart, beside their sizes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Experts {
    /// The function between the two GEMMs.
    pub gating: Gating,
    /// Whether routing weights apply before that function.
    pub doweight_stage1: bool,
    /// What tokens are quantised to, if the deployment names it.
    pub activations: Option<ActivationFormat>,
    /// The shared experts that the shape's `expert` and `topk` count.
    pub fused_shared: usize,
    /// Whether other ranks hold the other experts.
    pub is_parallel: bool,
}

/// The function between an expert's two GEMMs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gating {
    /// SiLU of the gate, times the up projection.
    Silu,
    /// As `Silu`, with GELU in its erf form.
    Gelu,
    /// As `Silu`, with GELU in its tanh form.
    GeluTanh,
    /// gpt-oss's function.
    Swiglu,
    /// Kimi K3's function.
    Situ,
    /// Any other function, with or without a gate, by the name that the config gives it.
    Other(String),
}

/// A layer's sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// A weight of `n` rows and `k` columns.
    Gemm {
        /// Outputs.
        n: usize,
        /// Inputs.
        k: usize,
    },
    /// Several such weights, each with its own input.
    Batched {
        /// The number of weights.
        batch: usize,
        /// Outputs of each.
        n: usize,
        /// Inputs of each.
        k: usize,
    },
    /// Routed experts.
    Moe {
        /// The size of a token.
        model_dim: usize,
        /// An expert's width.
        inter_dim: usize,
        /// Local experts.
        expert: usize,
        /// Experts per token.
        topk: usize,
    },
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm { n, k } => write!(f, "N={n} K={k}"),
            Self::Batched { batch, n, k } => write!(f, "B={batch} N={n} K={k}"),
            Self::Moe { model_dim, inter_dim, expert, topk } => {
                write!(f, "model_dim={model_dim} inter_dim={inter_dim} expert={expert} topk={topk}")
            }
        }
    }
}
