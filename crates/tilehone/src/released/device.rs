//! The methods of a device and of its plans that take the released types.

use tilehone_core::{Args, GemmArgs, Mem, MemMut, MoeArgs, Plan as _, QuantizeArgs, Result, Spec, Stages, Stream};

use super::formats::QuantizeSpec;
use super::gemm::GemmSpec;
use super::moe::{ExpertLayout, ExpertWeights, MoeSpec};
use crate::device::Device;
use crate::plan::Plan;

/// What [`Device::plan_gemm`] gives.
pub type GemmPlan = Plan<GemmSpec>;

/// What [`Device::plan_moe`] gives.
pub type MoePlan = Plan<MoeSpec>;

impl Device {
    /// Looks up, compiles and loads the kernel for a GEMM. Works during a graph capture.
    ///
    /// # Errors
    /// If no kernel runs the problem, or strict mode is on and the problem has no tuned row.
    pub fn plan_gemm(&self, spec: &GemmSpec) -> Result<GemmPlan> {
        self.plan(&Spec::Gemm(spec.general())).map(Plan::new)
    }

    /// Looks up, compiles and loads the kernels for a MoE. Works during a graph capture.
    ///
    /// # Errors
    /// If no kernel runs the problem, or strict mode is on and the problem has no tuned row.
    pub fn plan_moe(&self, spec: &MoeSpec) -> Result<MoePlan> {
        self.plan(&Spec::Moe(spec.general())).map(Plan::new)
    }

    /// Enqueues the quantiser, whose bits are the same on every device. May be captured in a CUDA graph.
    ///
    /// # Errors
    /// If an operand's size or device is not what `spec` says.
    pub fn quantize(&self, stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()> {
        self.backend().quantize(stream, &spec.general(), args)
    }

    /// Copies `w`, `[n][k]` e4m3, to `packed`, which holds `n` rows of [`padded_k`](crate::GemmProblem::padded_k)
    /// bytes, and waits. The scales need no packing.
    ///
    /// # Errors
    /// If an operand's size or device is wrong.
    pub fn pack_linear(&self, stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()> {
        self.backend().pack_linear(stream, n, k, w, packed)
    }

    /// Inspects the experts, waiting for `stream`, and says how this device packs them and in how many bytes.
    ///
    /// # Errors
    /// If no kernel runs the shape, or an operand's size or device is wrong.
    pub fn expert_layout(&self, stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
        let layout = self.backend().expert_layout(stream, &weights.general())?;
        let (bias1, bias2, folded, bytes) = (layout.bias1, layout.bias2, layout.folded, layout.bytes);
        Ok(ExpertLayout { shape: weights.shape, bias1, bias2, folded, bytes })
    }

    /// Writes the experts to `packed`, which holds `layout.bytes`, and waits.
    ///
    /// # Errors
    /// If `layout` is not that of `weights`, or an operand's size or device is wrong.
    pub fn pack_experts(
        &self,
        stream: Stream,
        weights: &ExpertWeights<'_>,
        layout: &ExpertLayout,
        packed: MemMut<'_>,
    ) -> Result<()> {
        self.backend().pack_experts(stream, &weights.general(), &layout.general(), packed)
    }
}

impl GemmPlan {
    /// Scratch bytes that a run needs: 64 MB at most, and often none.
    pub fn workspace_bytes(&self) -> usize {
        self.dispatched().workspace_bytes()
    }

    /// Enqueues `out = x * w^T + bias` on `stream`. May be captured in a CUDA graph.
    ///
    /// # Errors
    /// If an operand's size, alignment or device is not the one planned for, or the driver refuses the launch.
    pub fn run(&self, stream: Stream, args: GemmArgs<'_>) -> Result<()> {
        self.dispatched().run(stream, Args::Gemm(args))
    }
}

impl MoePlan {
    /// Scratch bytes that a run needs: under 2 GB at any token count.
    pub fn workspace_bytes(&self) -> usize {
        self.dispatched().workspace_bytes()
    }

    /// Enqueues the MoE on `stream`. May be captured in a CUDA graph, which then serves any routing.
    ///
    /// # Errors
    /// If an operand's size, alignment or device is not the one planned for, or the driver refuses a launch.
    pub fn run(&self, stream: Stream, args: MoeArgs<'_>) -> Result<()> {
        self.dispatched().run(stream, Args::Moe(args, None, Stages::Both))
    }
}
