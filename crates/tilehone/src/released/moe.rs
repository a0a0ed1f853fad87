//! A fused MoE's problem, weights and call.

use serde::{Deserialize, Serialize};
use tilehone_core::{self as general, Dtype, ExpertFilter, Mem, MoeArgs, Place, Result, Variant};

use super::formats::{ActivationFormat, WeightFormat};

released_enum! {
    /// The function of gate `g` and up `u` between a MoE's two GEMMs.
    Activation {
        /// `g * sigmoid(g) * u`.
        Silu,
        /// `gelu(g) * u`, in the erf form.
        Gelu,
        /// gpt-oss's `g * sigmoid(1.702 g) * (u + 1)`, capped at 7 unless another limit is given.
        Swiglu,
    }
}

/// A gated MoE layer on one rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MoeProblem {
    /// Tokens.
    pub token: usize,
    /// The hidden size.
    pub model_dim: usize,
    /// An expert's width.
    pub inter_dim: usize,
    /// Local experts, a fused shared one included.
    pub expert: usize,
    /// Columns of `topk_ids`.
    pub topk: usize,
    /// The gating function.
    pub activation: Activation,
    /// The type of the tokens and of the result.
    pub dtype: Dtype,
    /// What tokens are quantised to.
    pub activations: ActivationFormat,
    /// How the weights are stored.
    pub weights: WeightFormat,
    /// Whether routing weights apply before the activation instead of at the end.
    pub doweight_stage1: bool,
}

impl MoeProblem {
    /// Refuses sizes and formats that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    /// The part of the problem that the weights fix.
    pub const fn expert_shape(&self) -> ExpertShape {
        ExpertShape { expert: self.expert, model_dim: self.model_dim, inter_dim: self.inter_dim, format: self.weights }
    }

    /// Whether the sizes are those of a fused shared expert (257/9, 385/9), which is the last and takes every token.
    pub const fn has_shared_expert(&self) -> bool {
        self.general().has_shared_expert()
    }

    pub(super) const fn general(&self) -> general::MoeProblem {
        general::MoeProblem {
            token: self.token,
            model_dim: self.model_dim,
            inter_dim: self.inter_dim,
            expert: self.expert,
            topk: self.topk,
            activation: self.activation.general(),
            dtype: self.dtype,
            activations: self.activations.general(),
            weights: self.weights.general(),
            doweight_stage1: self.doweight_stage1,
        }
    }

    pub(super) fn of(general: &general::MoeProblem) -> Option<Self> {
        Some(Self {
            token: general.token,
            model_dim: general.model_dim,
            inter_dim: general.inter_dim,
            expert: general.expert,
            topk: general.topk,
            activation: Activation::of(general.activation)?,
            dtype: general.dtype,
            activations: ActivationFormat::of(general.activations)?,
            weights: WeightFormat::of(general.weights)?,
            doweight_stage1: general.doweight_stage1,
        })
    }
}

/// The sizes and format of a layer's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExpertShape {
    /// Local experts.
    pub expert: usize,
    /// The hidden size, H.
    pub model_dim: usize,
    /// An expert's width, I.
    pub inter_dim: usize,
    /// How the weights are stored.
    pub format: WeightFormat,
}

impl ExpertShape {
    /// Refuses sizes that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    /// Bytes of codes and of scales in one expert's gate matrix, which its up matrix equals.
    pub const fn gate_bytes(&self) -> (usize, usize) {
        self.general().gate_bytes()
    }

    /// Bytes of codes and of scales in one expert's down matrix.
    pub const fn down_bytes(&self) -> (usize, usize) {
        self.general().down_bytes()
    }

    /// Bytes of one expert in a checkpoint.
    pub const fn expert_bytes(&self) -> usize {
        self.general().expert_bytes()
    }

    const fn general(&self) -> general::ExpertShape {
        let Self { expert, model_dim, inter_dim, format } = *self;
        general::ExpertShape { expert, model_dim, inter_dim, format: format.general(), variant: Variant::USUAL }
    }
}

/// A layer's experts in the checkpoint's layout: contiguous, row-major and unshuffled.
#[derive(Debug, Clone, Copy)]
pub struct ExpertWeights<'a> {
    /// Sizes and format.
    pub shape: ExpertShape,
    /// `[E][2I][H]` codes, gate rows first.
    pub w1: Mem<'a>,
    /// `[E][H][I]` codes.
    pub w2: Mem<'a>,
    /// Per expert, the gate's scales and then the up matrix's, each blocked on its own.
    pub w1_scale: Mem<'a>,
    /// Per expert, the down matrix's scales.
    pub w2_scale: Mem<'a>,
    /// `[E][2I]` f32.
    pub bias1: Option<Mem<'a>>,
    /// `[E][H]` f32.
    pub bias2: Option<Mem<'a>>,
}

impl<'a> ExpertWeights<'a> {
    /// Checks the shape, and each operand's place and size.
    pub fn check(&self, place: Place) -> Result<()> {
        self.general().check(place)
    }

    pub(super) const fn general(&self) -> general::ExpertWeights<'a> {
        let Self { shape, w1, w2, w1_scale, w2_scale, bias1, bias2 } = *self;
        general::ExpertWeights {
            bias1,
            bias2,
            ..general::ExpertWeights::plain(shape.general(), [w1, w2, w1_scale, w2_scale])
        }
    }
}

/// Describes one buffer of packed experts. The order of its bytes is the back end's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExpertLayout {
    /// Sizes and format.
    pub shape: ExpertShape,
    /// Whether the first GEMM has a bias.
    pub bias1: bool,
    /// Whether the second GEMM has a bias.
    pub bias2: bool,
    /// Whether E8M0 scales were folded into the codes, which a back end does only if no row loses over 0.001.
    pub folded: bool,
    /// The buffer's size.
    pub bytes: usize,
}

impl ExpertLayout {
    pub(super) const fn general(&self) -> general::ExpertLayout {
        let Self { shape, bias1, bias2, folded, bytes } = *self;
        general::ExpertLayout { shape: shape.general(), bias1, bias2, folded, bytes }
    }
}

/// All that a MoE plan depends on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MoeSpec {
    /// The table key.
    pub problem: MoeProblem,
    /// The packed weights.
    pub layout: ExpertLayout,
    /// Expert parallelism.
    pub filter: ExpertFilter,
    /// The caller's cap on the gate and up values; see [`MoeSpec::limit`].
    pub swiglu_limit: Option<f32>,
}

impl MoeSpec {
    /// The cap L in force: the gate is at most L and up within -L to L. Infinite where there is none.
    pub fn limit(&self) -> f32 {
        self.general().limit()
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    /// Checks each operand's place and size.
    pub fn check(&self, args: &MoeArgs<'_>, place: Place, workspace_bytes: usize) -> Result<()> {
        self.general().check(args, None, place, workspace_bytes)
    }

    pub(super) const fn general(&self) -> general::MoeSpec {
        let Self { problem, layout, filter, swiglu_limit } = *self;
        general::MoeSpec { filter, swiglu_limit, ..general::MoeSpec::timed(problem.general(), layout.general()) }
    }
}
