//! The key of a fused MoE.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::weights::ExpertShape;
use crate::accuracy::Tolerance;
use crate::op::operator::{MAX_AXIS, check_axis};
use crate::{ActivationFormat, Dtype, Error, Operator, Result, Role, Variant, WeightFormat, WeightShape};

/// The most experts that one token is routed to.
pub const MAX_TOPK: usize = 32;

/// The function of gate `g` and up `u` between a MoE's two GEMMs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Activation {
    /// `g * sigmoid(g) * u`.
    Silu,
    /// `gelu(g) * u`, in the erf form.
    Gelu,
    /// gpt-oss's `g * sigmoid(1.702 g) * (u + 1)`, capped at 7 unless another limit is given.
    Swiglu,
    /// Kimi K3's `b * tanh(g / b) * sigmoid(g) * c * tanh(u / c)`, where b and c are [`MoeSpec::betas`](crate::MoeSpec).
    Situv2,
    /// `gelu(g) * u`, in the tanh form.
    GeluTanh,
}

impl Activation {
    /// Every gating function.
    pub const ALL: [Self; 5] = [Self::Silu, Self::Gelu, Self::Swiglu, Self::Situv2, Self::GeluTanh];

    /// The name in Python's `activation=`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::Swiglu => "swiglu",
            Self::Situv2 => "situv2",
            Self::GeluTanh => "gelu_tanh",
        }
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
        check_axis("token", self.token, 0, MAX_AXIS)?;
        check_axis("topk", self.topk, 1, MAX_TOPK)?;
        self.dtype.require_16_bits("hidden_states")?;
        self.expert_shape().validate()?;
        if !self.weights.activations().contains(&self.activations) {
            return Err(Error::Unsupported(format!(
                "{:?} weights do not run with {:?} activations, only with {:?}",
                self.weights,
                self.activations,
                self.weights.activations()
            )));
        }
        Ok(())
    }

    /// The part of the problem that the weights fix, in the usual variant of their format.
    pub const fn expert_shape(&self) -> ExpertShape {
        let Self { expert, model_dim, inter_dim, weights: format, dtype, .. } = *self;
        ExpertShape { expert, model_dim, inter_dim, format, variant: Variant::for_tokens(format, dtype) }
    }

    /// Whether the problem runs on experts of this shape, whatever their groups and zero points.
    pub fn runs_on(&self, shape: &ExpertShape) -> bool {
        ExpertShape { variant: Variant { half: shape.variant.half, ..Variant::USUAL }, ..*shape } == self.expert_shape()
    }

    /// Whether the sizes are those of a fused shared expert (257/9, 385/9), which is the last and takes every token.
    pub const fn has_shared_expert(&self) -> bool {
        self.topk > 1 && self.expert > 4 && self.expert % 4 == 1
    }
}

impl Operator for MoeProblem {
    fn name(&self) -> &'static str {
        "moe"
    }

    fn roles(&self) -> &'static [Role] {
        &[Role::MoeStage1, Role::MoeStage2]
    }

    fn sizes(&self) -> Vec<(&'static str, usize)> {
        let Self { token, model_dim, inter_dim, expert, topk, .. } = *self;
        vec![("token", token), ("model_dim", model_dim), ("inter_dim", inter_dim), ("expert", expert), ("topk", topk)]
    }

    fn options(&self) -> String {
        let (weights, activation, dtype) = (self.weights.name(), self.activation.name(), self.dtype.name());
        let activations = self.activations.scheme().map_or(dtype, |_| self.activations.name());
        let early = if self.doweight_stage1 { " doweight_stage1" } else { "" };
        format!("w={weights} a={activations} {activation} {dtype}{early}")
    }

    fn weight_shape(&self) -> WeightShape {
        let Self { inter_dim: n, model_dim: k, expert, weights: format, .. } = *self;
        let bytes = (3 * expert).saturating_mul(n).saturating_mul(format.row_bytes(k));
        WeightShape { format, n, k, experts: Some(expert), bytes }
    }

    fn output(&self) -> (usize, Dtype) {
        (self.model_dim, self.dtype)
    }

    fn flops(&self) -> f64 {
        6.0 * self.token as f64 * self.topk as f64 * self.model_dim as f64 * self.inter_dim as f64
    }

    fn tolerance(&self) -> Tolerance {
        self.activations.describe().tolerance
    }

    fn validate(&self) -> Result<()> {
        self.validate()
    }
}

impl fmt::Display for MoeProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sizes().into_iter().try_for_each(|(column, size)| write!(f, "{column}={size} "))?;
        write!(f, "{:?} {:?} w={:?} a={:?}", self.activation, self.dtype, self.weights, self.activations)?;
        if self.doweight_stage1 { write!(f, " doweight_stage1") } else { Ok(()) }
    }
}
