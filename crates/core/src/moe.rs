//! A fused MoE call: its weights, what planning fixes, and what each run supplies.

use crate::gemm::presence;
use crate::problem::check_axis;
use crate::{Activation, Error, MAX_EXPERTS, Mem, MemMut, MoeProblem, Place, Result, Stream, WeightFormat};

/// The widest expert or hidden size.
const MAX_WIDTH: usize = 1 << 17;
/// The most experts over all ranks.
const MAX_GLOBAL_EXPERTS: usize = 4096;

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
        check_axis("expert", self.expert, 1, MAX_EXPERTS)?;
        for (name, width) in [("model_dim", self.model_dim), ("inter_dim", self.inter_dim)] {
            check_axis(name, width, 8, MAX_WIDTH)?;
            if !width.is_multiple_of(8) {
                return Err(Error::Unsupported(format!("{name} is {width}, but must be a multiple of 8")));
            }
        }
        Ok(())
    }

    /// Bytes of codes and of scales in one expert's gate matrix, which its up matrix equals.
    pub const fn gate_bytes(&self) -> (usize, usize) {
        (
            self.inter_dim * self.format.row_bytes(self.model_dim),
            self.format.scale_bytes(self.inter_dim, self.model_dim),
        )
    }

    /// Bytes of codes and of scales in one expert's down matrix.
    pub const fn down_bytes(&self) -> (usize, usize) {
        (
            self.model_dim * self.format.row_bytes(self.inter_dim),
            self.format.scale_bytes(self.model_dim, self.inter_dim),
        )
    }

    /// Bytes of one expert in a checkpoint.
    pub const fn expert_bytes(&self) -> usize {
        let (gate, down) = (self.gate_bytes(), self.down_bytes());
        2 * (gate.0 + gate.1) + down.0 + down.1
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

impl ExpertWeights<'_> {
    /// Checks the shape, and each operand's place and size.
    pub fn check(&self, place: Place) -> Result<()> {
        self.shape.validate()?;
        let ExpertShape { expert, model_dim, inter_dim, .. } = self.shape;
        let (gate, down) = (self.shape.gate_bytes(), self.shape.down_bytes());
        self.w1.expect("w1", place, expert * 2 * gate.0)?;
        self.w2.expect("w2", place, expert * down.0)?;
        self.w1_scale.expect("w1_scale", place, expert * 2 * gate.1)?;
        self.w2_scale.expect("w2_scale", place, expert * down.1)?;
        self.bias1.map_or(Ok(()), |bias| bias.expect("bias1", place, expert * 2 * inter_dim * 4))?;
        self.bias2.map_or(Ok(()), |bias| bias.expect("bias2", place, expert * model_dim * 4))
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
}

/// A MoE's operands, all contiguous and row-major.
#[derive(Debug)]
pub struct MoeArgs<'a> {
    /// `[token][model_dim]`, in the problem's type.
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
    /// At least [`MoePlan::workspace_bytes`], with any contents, used by no other call in flight.
    pub workspace: MemMut<'a>,
}

impl MoeSpec {
    /// The cap L in force: the gate is at most L and up within -L to L. Infinite where there is none.
    pub fn limit(&self) -> f32 {
        let default = if self.problem.activation == Activation::Swiglu { 7.0 } else { f32::INFINITY };
        self.swiglu_limit.filter(|&limit| limit != 0.0).unwrap_or(default)
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.problem.validate()?;
        if self.layout.shape != self.problem.expert_shape() {
            let (packed, needed) = (self.layout.shape, self.problem.expert_shape());
            return Err(Error::operand("packed", format!("holds {packed:?}, but the call needs {needed:?}")));
        }
        if self.limit().is_nan() || self.limit() < 0.0 {
            return Err(Error::operand("swiglu_limit", format!("is {}, but must be positive", self.limit())));
        }
        match self.filter {
            ExpertFilter::None => Ok(()),
            ExpertFilter::Mask(len) | ExpertFilter::Map(len) => {
                check_axis("the length of the expert mask or map", len, 1, MAX_GLOBAL_EXPERTS)
            }
        }
    }

    /// Checks each operand's place and size.
    pub fn check(&self, args: &MoeArgs<'_>, place: Place, workspace_bytes: usize) -> Result<()> {
        let MoeProblem { token, model_dim, topk, dtype, .. } = self.problem;
        args.x.expect("x", place, token * model_dim * dtype.bytes())?;
        args.weights.expect("packed", place, self.layout.bytes)?;
        args.topk_weight.expect("topk_weight", place, token * topk * 4)?;
        args.topk_ids.expect("topk_ids", place, token * topk * 4)?;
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

/// A MoE that is ready to run, from any thread and on any stream.
pub trait MoePlan: Send + Sync {
    /// Scratch bytes that a run needs: under 2 GB at any token count.
    fn workspace_bytes(&self) -> usize;

    /// Checks the operands and enqueues the MoE. Never compiles, allocates on a GPU, waits or reads back.
    fn run(&self, stream: Stream, args: MoeArgs<'_>, stages: Stages) -> Result<()>;
}
