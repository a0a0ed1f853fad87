//! Random experts.

use tilehone_core::{
    Backend, Buffer, ExpertLayout, ExpertShape, ExpertWeights, Mem, MoeProblem, MoeSpec, Random, Result, Stream,
    WeightFormat,
};

use super::operands::{CODE_DEVIATION, random};

/// The gating function and the routing weights shrink the result by about this much, which the down matrix undoes.
const DOWN_GAIN: f32 = 4.0;

/// The codes and scales of a stack of matrices.
pub(super) struct Stack {
    pub codes: Buffer,
    pub scales: Buffer,
}

impl Stack {
    /// Random weights whose product with values of unit size has about the size `gain`.
    fn new(
        backend: &dyn Backend,
        format: WeightFormat,
        [count, rows, columns]: [usize; 3],
        gain: f32,
        seed: u64,
    ) -> Result<Self> {
        let [codes, scales] = Random::quantized(format.scheme(), CODE_DEVIATION, gain / (columns as f32).sqrt());
        Ok(Self {
            codes: random(backend, count * rows * format.row_bytes(columns), codes, seed)?,
            scales: random(backend, count * format.scale_bytes(rows, columns), scales, seed + 1)?,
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
    let (w1, w1_scale, w2, w2_scale) = (gate_up.codes.mem(), gate_up.scales.mem(), down.codes.mem(), down.scales.mem());
    ExpertWeights::plain(shape, [w1, w2, w1_scale, w2_scale])
}

impl MoeWeights {
    pub fn new(backend: &dyn Backend, shape: ExpertShape) -> Result<Self> {
        let ExpertShape { expert, model_dim, inter_dim, format, .. } = shape;
        Self::with_down(backend, shape, Stack::new(backend, format, [expert, model_dim, inter_dim], DOWN_GAIN, 20)?)
    }

    /// The same gate and up matrices as [`MoeWeights::new`] makes, with these down matrices.
    pub fn with_down(backend: &dyn Backend, shape: ExpertShape, down: Stack) -> Result<Self> {
        let ExpertShape { expert, model_dim, inter_dim, format, .. } = shape;
        let gate_up = Stack::new(backend, format, [2 * expert, inter_dim, model_dim], 1.0, 10)?;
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
