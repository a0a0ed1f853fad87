//! A fused MoE call: what planning fixes, and what each run supplies.

mod problem;
pub mod reference;
mod weights;

pub use self::problem::{Activation, MAX_TOPK, MoeProblem};
pub use self::weights::{ExpertLayout, ExpertShape, ExpertWeights, Holds, MAX_EXPERTS, TensorShape};
use super::operator::{MAX_AXIS, check_axis, presence};
use crate::{ActivationFormat, BLOCK, Dtype, Error, Mem, MemMut, Place, QuantScheme, Result, Router};

/// The most experts over all ranks.
const MAX_GLOBAL_EXPERTS: usize = 4096;

/// How the ids in `topk_ids` become local experts. An id that leads to none adds nothing and reads nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ExpertFilter {
    /// Ids are local.
    None,
    /// This many i32s, non-zero for each local expert, whose index is the count of those before it.
    Mask(usize),
    /// This many i32s, each a local index or -1.
    Map(usize),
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
    /// Whether activations are rounded as vLLM rounds them: with scales that are powers of two, and with gate, up and
    /// the gate's SiLU each in bf16.
    pub ue8m0: bool,
    /// Whether a GPU kernel should round as SGLang's do: gate and up to bf16, and FP8 codes from a product with an
    /// approximate reciprocal, which breaks ties otherwise. That stays within the accuracy limit, so the reference and
    /// the CPU ignore it, as do calls that [`MoeSpec::allows_ue8m0`] refuses.
    pub as_sglang: bool,
    /// Situv2's bounds on the gate and on up. Other activations ignore them.
    pub betas: [f32; 2],
    /// Set if the tokens arrive as e4m3 codes with an f32 scale per 1x128. FP8 activations take them as they are, and
    /// others take their values, rounded to the problem's type. The scale of block `b` of row `r` is element
    /// `r * strides[0] + b * strides[1]`. In a masked call `r` counts within expert `e`, which adds `e * strides[2]`.
    pub x_scale_strides: Option<[usize; 3]>,
    /// Set for a masked call, whose `x` and `out` are `[expert][capacity][model_dim]`. Its `topk_ids` is `[expert]`: the
    /// rows that each has, clamped to the capacity. Rows past those are neither read nor written, and `topk_weight` is
    /// empty. The problem has a `topk` of 1, and its `token` is the rows expected in all, which only chooses the kernel.
    pub capacity: Option<usize>,
    /// Set for a call that routes its tokens itself. Its `topk_ids` is the logits, and its `topk_weight` is the bias, or
    /// else empty. The bits are those of a call that is given what [`Backend::route`](crate::Backend::route) writes.
    pub router: Option<Router>,
}

/// A MoE's operands, all contiguous and row-major.
#[derive(Debug)]
pub struct MoeArgs<'a> {
    /// `[token][model_dim]`, in the problem's type unless it comes with scales.
    pub x: Mem<'a>,
    /// What [`Backend::pack_experts`](crate::Backend::pack_experts) wrote.
    pub weights: Mem<'a>,
    /// `[token][topk]` f32.
    pub topk_weight: Mem<'a>,
    /// `[token][topk]` i32.
    pub topk_ids: Mem<'a>,
    /// The mask or map.
    pub filter: Option<Mem<'a>>,
    /// `[token][model_dim]`, in the problem's type.
    pub out: MemMut<'a>,
    /// At least [`Plan::workspace_bytes`](crate::Plan::workspace_bytes), with any contents, used by no other call in flight.
    pub workspace: MemMut<'a>,
}

impl MoeSpec {
    /// Kimi K3's [`MoeSpec::betas`].
    pub const BETAS: [f32; 2] = [4.0, 25.0];

    /// The call with no option, which is the one that the tuner times.
    pub const fn timed(problem: MoeProblem, layout: ExpertLayout) -> Self {
        let (filter, betas, x_scale_strides, capacity) = (ExpertFilter::None, Self::BETAS, None, None);
        Self {
            problem,
            layout,
            filter,
            swiglu_limit: None,
            ue8m0: false,
            as_sglang: false,
            betas,
            x_scale_strides,
            capacity,
            router: None,
        }
    }

    /// The rows of `x` and of `out`.
    pub const fn rows(&self) -> usize {
        match self.capacity {
            Some(capacity) => self.problem.expert * capacity,
            None => self.problem.token,
        }
    }

    /// Bytes from the first scale of the tokens to the end of the last.
    pub const fn x_scale_bytes(&self) -> usize {
        let (Some([row, block, expert]), 1..) = (self.x_scale_strides, self.rows()) else { return 0 };
        let last_row = match self.capacity {
            Some(capacity) => (self.problem.expert - 1) * expert + (capacity - 1) * row,
            None => (self.problem.token - 1) * row,
        };
        (last_row + (self.problem.model_dim.div_ceil(BLOCK) - 1) * block + 1) * 4
    }

    /// Whether a call of `problem` may ask for [`MoeSpec::ue8m0`].
    pub fn allows_ue8m0(problem: &MoeProblem) -> bool {
        problem.activations == ActivationFormat::Fp8
            && problem.dtype == Dtype::Bf16
            && problem.activation == Activation::Silu
    }

    /// The quantiser of the tokens and of the intermediate, if they are quantised.
    pub const fn activation_scheme(&self) -> Option<QuantScheme> {
        if self.ue8m0 { Some(QuantScheme::FP8_ROWS_UE8M0) } else { self.problem.activations.scheme() }
    }

    /// The cap L in force: the gate is at most L and up within -L to L. Infinite where there is none.
    pub fn limit(&self) -> f32 {
        let default = if self.problem.activation == Activation::Swiglu { 7.0 } else { f32::INFINITY };
        self.swiglu_limit.filter(|&limit| limit != 0.0).unwrap_or(default)
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.problem.validate()?;
        let (stored, dtype) = (self.layout.shape.variant.half, self.problem.dtype);
        if self.layout.shape.format.has_half() && stored != dtype {
            let problem = format!("is {}, but the experts were packed from {}", dtype.name(), stored.name());
            return Err(Error::operand("hidden_states", problem));
        }
        if !self.problem.runs_on(&self.layout.shape) {
            let (packed, needed) = (self.layout.shape, self.problem.expert_shape());
            return Err(Error::operand("packed", format!("holds {packed:?}, but the call needs {needed:?}")));
        }
        if self.limit().is_nan() || self.limit() < 0.0 {
            return Err(Error::operand("swiglu_limit", format!("is {}, but must be positive", self.limit())));
        }
        if self.ue8m0 && !Self::allows_ue8m0(&self.problem) {
            return Err(Error::operand("ue8m0", "is set, but needs FP8 experts, bf16 tokens and silu"));
        }
        for (name, beta) in ["beta", "linear_beta"].into_iter().zip(self.betas) {
            if !(beta.is_normal() && beta > 0.0) {
                return Err(Error::operand(name, format!("is {beta}, but must be positive and finite")));
            }
        }
        if let Some(strides) = self.x_scale_strides.filter(|strides| strides.iter().any(|&stride| stride >= 1 << 31)) {
            return Err(Error::operand("x_scale", format!("has strides {strides:?}, which must be under 2^31")));
        }
        if let Some(capacity) = self.capacity {
            check_axis("the capacity", capacity, 0, MAX_AXIS / self.problem.expert)?;
            if self.problem.topk != 1 || self.problem.doweight_stage1 || self.filter != ExpertFilter::None {
                return Err(Error::Unsupported(
                    "a masked call has a topk of 1, no routing weights and no filter".into(),
                ));
            }
        }
        if let Some(router) = self.router {
            router.validate()?;
            if router.topk != self.problem.topk || self.capacity.is_some() || self.x_scale_strides.is_some() {
                return Err(Error::Unsupported(
                    "a call that routes has its router's topk, 16-bit tokens and no counts".into(),
                ));
            }
        }
        match self.filter {
            ExpertFilter::None => Ok(()),
            ExpertFilter::Mask(len) | ExpertFilter::Map(len) => {
                check_axis("the length of the expert mask or map", len, 1, MAX_GLOBAL_EXPERTS)
            }
        }
    }

    /// Checks each operand's place and size.
    pub fn check(
        &self,
        args: &MoeArgs<'_>,
        of_tokens: Option<Mem<'_>>,
        place: Place,
        workspace_bytes: usize,
    ) -> Result<()> {
        let (MoeProblem { model_dim, expert, topk, dtype, .. }, token) = (self.problem, self.rows());
        match (self.x_scale_strides, of_tokens.filter(|_| self.router.is_none())) {
            (Some(_), Some(scale)) => {
                args.x.expect("x", place, token * model_dim)?;
                scale.expect_at_least("x_scale", place, self.x_scale_bytes())?;
            }
            (None, None) => args.x.expect("x", place, token * model_dim * dtype.bytes())?,
            (_, scale) => return Err(presence("x_scale", scale.is_some())),
        }
        args.weights.expect("packed", place, self.layout.bytes)?;
        if self.capacity.is_some() {
            args.topk_weight.expect("topk_weight", place, 0)?;
            args.topk_ids.expect("counts", place, expert * 4)?;
        } else if let Some(router) = self.router {
            let bias = Some(args.topk_weight).filter(|bias| !bias.is_empty());
            router.check_inputs(token, args.topk_ids, [bias, of_tokens], place)?;
        } else {
            args.topk_weight.expect("topk_weight", place, token * topk * 4)?;
            args.topk_ids.expect("topk_ids", place, token * topk * 4)?;
        }
        match (self.filter, args.filter) {
            (ExpertFilter::None, None) => {}
            (ExpertFilter::Mask(len), Some(mask)) => mask.expect("expert_mask", place, len * 4)?,
            (ExpertFilter::Map(len), Some(map)) => map.expect("expert_map", place, len * 4)?,
            (ExpertFilter::Mask(_), None) => return Err(presence("expert_mask", false)),
            (_, map) => return Err(presence("expert_map", map.is_some())),
        }
        args.out.as_mem().expect("out", place, token * model_dim * dtype.bytes())?;
        args.workspace.as_mem().expect_at_least("workspace", place, workspace_bytes)
    }
}

/// How much of a MoE to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stages {
    /// The whole operator.
    Both,
    /// Up to the end of the first GEMM, leaving `out` alone. The tuner times this for `us1`.
    First,
}
