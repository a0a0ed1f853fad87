//! Calling experts.

use tilehone_core::{
    Activation, Args, Dtype, ExpertFilter, ExpertShape, Mem, MoeArgs, MoeProblem, MoeSpec, Plan as _, Result, Spec,
    Stages, Stream,
};

use super::{PackedExperts, Routing};
use crate::{ActivationFormat, Device, MoePlan, Plan};

/// The function of gate and up between a MoE's two GEMMs.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Gating {
    /// SiLU of the gate, times up.
    Silu,
    /// Exact GELU of the gate, times up.
    Gelu,
    /// GELU by way of tanh, times up.
    GeluTanh,
    /// gpt-oss's, whose limit defaults to 7.
    Swiglu,
    /// Kimi K3's, with its bounds on the gate and on up, which are 4 and 25 there.
    Situv2(f32, f32),
}

/// A call of a layer's experts.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Moe(MoeSpec);

impl Moe {
    /// SiLU on the format's usual activations. Tokens are bf16, unless the experts were packed from fp16.
    pub fn new(packed: &PackedExperts, token: usize, topk: usize) -> Self {
        let ExpertShape { expert, model_dim, inter_dim, format, variant } = packed.layout.shape;
        let problem = MoeProblem {
            token,
            model_dim,
            inter_dim,
            expert,
            topk,
            activation: Activation::Silu,
            dtype: variant.half,
            activations: format.activations()[0],
            weights: format,
            doweight_stage1: false,
        };
        Self(MoeSpec::timed(problem, packed.layout))
    }

    /// A call that routes its tokens. Its `topk_ids` is the logits, and its `topk_weight` is the bias, or else empty.
    pub fn routed(packed: &PackedExperts, token: usize, Routing(router): &Routing) -> Self {
        Self(MoeSpec { router: Some(*router), ..Self::new(packed, token, router.topk).0 })
    }

    /// A call whose `x` and `out` are `[expert][capacity][model_dim]`. Its `topk_ids` is each expert's count of rows,
    /// and its `topk_weight` is empty. `expected_rows`, an expert's usual count, only chooses the kernel.
    pub fn masked(packed: &PackedExperts, capacity: usize, expected_rows: usize) -> Self {
        let token = packed.layout.shape.expert.saturating_mul(expected_rows.max(1).min(capacity));
        Self(MoeSpec { capacity: Some(capacity), ..Self::new(packed, token, 1).0 })
    }

    /// The type of the tokens and of the result.
    pub const fn dtype(mut self, dtype: Dtype) -> Self {
        self.0.problem.dtype = dtype;
        self
    }

    /// What the tokens and the intermediate are quantised to.
    pub const fn activations(mut self, format: ActivationFormat) -> Self {
        self.0.problem.activations = format.general();
        self
    }

    /// The activation, and a cap on the gate and on the magnitude of up.
    pub const fn gating(mut self, gating: Gating, limit: Option<f32>) -> Self {
        (self.0.problem.activation, self.0.betas) = match gating {
            Gating::Silu => (Activation::Silu, MoeSpec::BETAS),
            Gating::Gelu => (Activation::Gelu, MoeSpec::BETAS),
            Gating::GeluTanh => (Activation::GeluTanh, MoeSpec::BETAS),
            Gating::Swiglu => (Activation::Swiglu, MoeSpec::BETAS),
            Gating::Situv2(gate, up) => (Activation::Situv2, [gate, up]),
        };
        self.0.swiglu_limit = limit;
        self
    }

    /// Applies the routing weights before the activation instead of at the end.
    pub const fn doweight_stage1(mut self) -> Self {
        self.0.problem.doweight_stage1 = true;
        self
    }

    /// How ids become local experts.
    pub const fn filter(self, filter: ExpertFilter) -> Self {
        Self(MoeSpec { filter, ..self.0 })
    }

    /// Tokens arrive as e4m3 with an f32 scale per 1x128, and the plan runs by [`MoePlan::run_scaled`]. The strides are
    /// the elements between the scales of rows, of blocks and, in a masked call, of experts.
    pub const fn fp8_tokens(self, scale_strides: [usize; 3]) -> Self {
        Self(MoeSpec { x_scale_strides: Some(scale_strides), ..self.0 })
    }
}

impl Device {
    /// Looks up, compiles and loads the kernels for a layer's experts. Works during a graph capture.
    ///
    /// # Errors
    /// If no kernel runs the call, or strict mode is on and it has no tuned row.
    pub fn plan_experts(&self, call: &Moe) -> Result<MoePlan> {
        self.plan(&Spec::Moe(call.0)).map(Plan::new)
    }
}

impl MoePlan {
    /// As [`MoePlan::run`], for a plan with [`Moe::fp8_tokens`].
    ///
    /// # Errors
    /// Likewise.
    pub fn run_scaled(&self, stream: Stream, args: MoeArgs<'_>, x_scale: Mem<'_>) -> Result<()> {
        self.dispatched().run(stream, Args::Moe(args, Some(x_scale), Stages::Both))
    }
}
