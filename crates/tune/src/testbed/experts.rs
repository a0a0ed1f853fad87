//! Random experts.

use tilehone_core::{
    Backend, Buffer, ExpertLayout, ExpertShape, ExpertWeights, Holds, Mem, MoeProblem, MoeSpec, Random, Result, Stream,
};

use super::operands::{CODE_DEVIATION, mem_or_empty, random, random_unless_empty};

/// The gating function and the routing weights shrink the result by about this much, which the down matrix undoes.
const DOWN_GAIN: f32 = 4.0;
/// The deviation of a matrix before its global scale, which keeps NVFP4's scales well inside e4m3's range.
const UNSCALED_DEVIATION: f32 = 100.0;

/// The codes and scales of a stack of matrices.
pub(super) struct Stack {
    pub codes: Buffer,
    pub scales: Option<Buffer>,
    pub global_scales: Option<Buffer>,
}

impl Stack {
    /// Random weights whose product with values of unit size has about the size `gain`.
    fn new(
        backend: &dyn Backend,
        shape: ExpertShape,
        [count, rows, columns]: [usize; 3],
        gain: f32,
        seed: u64,
    ) -> Result<Self> {
        let (scheme, deviation) = (shape.scheme(), gain / (columns as f32).sqrt());
        let global = if shape.format.has_global_scale() { deviation / UNSCALED_DEVIATION } else { 1.0 };
        let [codes, scales] = Random::quantized(scheme, CODE_DEVIATION, deviation / global);
        let (global_scales, global_bytes) =
            (Random::Uniform(0.5 * global, 1.5 * global), count * shape.element_bytes(Holds::GlobalScales));
        Ok(Self {
            codes: random(backend, count * rows * scheme.row_bytes(columns), codes, seed)?,
            scales: random_unless_empty(backend, count * scheme.scale_bytes(rows, columns), scales, seed + 1)?,
            global_scales: random_unless_empty(backend, global_bytes, global_scales, seed + 2)?,
        })
    }
}

/// Experts in the checkpoint's layout for the reference, and packed for the kernels.
pub(super) struct MoeWeights {
    gate_up: Stack,
    down: Stack,
    layout: ExpertLayout,
    packed: Buffer,
}

fn unpacked<'a>(shape: ExpertShape, gate_up: &'a Stack, down: &'a Stack) -> ExpertWeights<'a> {
    let tensors = [gate_up.codes.mem(), down.codes.mem(), mem_or_empty(&gate_up.scales), mem_or_empty(&down.scales)];
    ExpertWeights {
        w1_global_scale: gate_up.global_scales.as_ref().map(Buffer::mem),
        w2_global_scale: down.global_scales.as_ref().map(Buffer::mem),
        ..ExpertWeights::plain(shape, tensors)
    }
}

impl MoeWeights {
    pub fn new(backend: &dyn Backend, shape: ExpertShape) -> Result<Self> {
        let ExpertShape { expert, model_dim, inter_dim, .. } = shape;
        Self::with_down(backend, shape, Stack::new(backend, shape, [expert, model_dim, inter_dim], DOWN_GAIN, 20)?)
    }

    /// The same gate and up matrices as [`MoeWeights::new`] makes, with these down matrices.
    pub fn with_down(backend: &dyn Backend, shape: ExpertShape, down: Stack) -> Result<Self> {
        let ExpertShape { expert, model_dim, inter_dim, .. } = shape;
        let gate_up = Stack::new(backend, shape, [2 * expert, inter_dim, model_dim], 1.0, 10)?;
        let weights = unpacked(shape, &gate_up, &down);
        let layout = backend.expert_layout(Stream::DEFAULT, &weights)?;
        let mut packed = backend.alloc(layout.bytes)?;
        backend.pack_experts(Stream::DEFAULT, &weights, &layout, packed.mem_mut())?;
        Ok(Self { gate_up, down, layout, packed })
    }

    pub fn layout(&self) -> ExpertLayout {
        self.layout
    }

    pub fn packed(&self) -> Mem<'_> {
        self.packed.mem()
    }

    pub fn unpacked(&self) -> ExpertWeights<'_> {
        unpacked(self.layout.shape, &self.gate_up, &self.down)
    }

    pub fn spec(&self, problem: MoeProblem) -> MoeSpec {
        MoeSpec::timed(problem, self.layout)
    }
}
