//! A MoE's operands: one set of experts, one batch of tokens, and several routings.

use tilehone_core::{
    Backend, Buffer, E8m0, ExpertFilter, ExpertLayout, ExpertShape, ExpertWeights, Mem, MemMut, MoeArgs, MoeProblem,
    MoeSpec, Random, Result, Stages, Stream, WeightFormat, reference,
};

use super::routing::Routing;
use super::{
    CODE_DEVIATION, Call, Load, Operands, Sample, download_rows, fp8_scales, random, sample_rows, wrong_operator,
};
use crate::{Plan, Spec};

/// The root mean square of the sixteen e2m1 values.
const E2M1_DEVIATION: f32 = 2.93;
/// The gating function and the routing weights shrink the result by about this much, which the down matrix undoes.
const DOWN_GAIN: f32 = 4.0;

/// The codes and scales of a stack of matrices.
struct Stack {
    codes: Buffer,
    scales: Buffer,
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
        let deviation = gain / (columns as f32).sqrt();
        let three_binades = |code_deviation: f32| {
            let top = E8m0::round_up(deviation / code_deviation).0;
            Random::Bytes(top - 2, top)
        };
        let (codes, scales) = match format {
            WeightFormat::Fp8 => (Random::E4m3(CODE_DEVIATION), fp8_scales(deviation)),
            WeightFormat::Mxfp8 => (Random::E4m3(CODE_DEVIATION), three_binades(CODE_DEVIATION)),
            WeightFormat::Mxfp4 => (Random::Bytes(0, 255), three_binades(E2M1_DEVIATION)),
        };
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
    ExpertWeights { shape, w1, w2, w1_scale, w2_scale, bias1: None, bias2: None }
}

impl MoeWeights {
    pub fn new(backend: &dyn Backend, shape: ExpertShape) -> Result<Self> {
        let ExpertShape { expert, model_dim, inter_dim, format } = shape;
        let gate_up = Stack::new(backend, format, [2 * expert, inter_dim, model_dim], 1.0, 10)?;
        let down = Stack::new(backend, format, [expert, model_dim, inter_dim], DOWN_GAIN, 20)?;
        let weights = unpacked(shape, &gate_up, &down);
        let layout = backend.expert_layout(Stream::DEFAULT, &weights)?;
        let mut packed = backend.alloc(layout.bytes)?;
        backend.pack_experts(Stream::DEFAULT, &weights, &layout, packed.mem_mut())?;
        Ok(Self { gate_up, down, layout, packed })
    }

    pub fn shape(&self) -> ExpertShape {
        self.layout.shape
    }

    pub fn spec(&self, problem: MoeProblem) -> MoeSpec {
        MoeSpec { problem, layout: self.layout, filter: ExpertFilter::None, swiglu_limit: None }
    }
}

/// A routing, and its copy on the device.
struct Draw {
    routing: Routing,
    ids: Buffer,
    weights: Buffer,
}

impl Draw {
    fn new(backend: &dyn Backend, routing: Routing) -> Result<Self> {
        let upload = |bytes: &[u8]| {
            let mut buffer = backend.alloc(bytes.len())?;
            backend.upload(bytes, buffer.mem_mut()).map(|()| buffer)
        };
        let ids = upload(Mem::of(&routing.ids).host("topk_ids")?)?;
        let weights = upload(Mem::of(&routing.weights).host("topk_weight")?)?;
        Ok(Self { routing, ids, weights })
    }
}

pub(super) struct MoeOperands<'a> {
    spec: MoeSpec,
    weights: &'a MoeWeights,
    x: Buffer,
    even: Vec<Draw>,
    skewed: Vec<Draw>,
}

impl<'a> MoeOperands<'a> {
    pub fn new(backend: &dyn Backend, problem: MoeProblem, weights: &'a MoeWeights) -> Result<Self> {
        let MoeProblem { token, model_dim, dtype, .. } = problem;
        let x = random(backend, token * model_dim * dtype.bytes(), Random::Normal(dtype, 1.0), 30)?;
        let mut rng = fastrand::Rng::with_seed(token as u64);
        // One draw of many tokens is much like the next.
        let count = (2048 / token).clamp(2, 16);
        let mut draws = |skewed| -> Result<Vec<Draw>> {
            (0..count).map(|_| Draw::new(backend, Routing::draw(&problem, skewed, &mut rng))).collect()
        };
        Ok(Self { spec: weights.spec(problem), weights, x, even: draws(false)?, skewed: draws(true)? })
    }

    fn draw(&self, call: Call) -> &Draw {
        let draws = if call.load == Load::Skewed { &self.skewed } else { &self.even };
        &draws[call.index % draws.len()]
    }

    fn sample(&self, backend: &dyn Backend, load: Load, count: usize) -> Result<Sample> {
        let MoeProblem { token, model_dim, topk, dtype, .. } = self.spec.problem;
        let rows = sample_rows(token, count);
        let x = dtype.decode(&download_rows(backend, self.x.mem(), model_dim * dtype.bytes(), &rows)?);
        let routing = &self.draw(Call::checked(load)).routing;
        let slots = || rows.iter().flat_map(|row| row * topk..(row + 1) * topk);
        let ids: Vec<i32> = slots().map(|slot| routing.ids[slot]).collect();
        let gains: Vec<f32> = slots().map(|slot| routing.weights[slot]).collect();
        let weights = unpacked(self.weights.shape(), &self.weights.gate_up, &self.weights.down);
        let layer = reference::Moe { spec: &self.spec, weights: &weights, bias1: None, bias2: None, filter: &[] };
        let want = layer.run(&|matrix, vectors| backend.lab().product(matrix, vectors), &x, &gains, &ids)?;
        Ok(Sample { load, rows, want })
    }
}

impl Operands for MoeOperands<'_> {
    fn spec(&self) -> Spec {
        Spec::Moe(self.spec)
    }

    fn enqueue(&self, plan: &Plan, stream: Stream, call: Call, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()> {
        let Plan::Moe(plan) = plan else { return Err(wrong_operator()) };
        let draw = self.draw(call);
        let args = MoeArgs {
            x: self.x.mem(),
            weights: self.weights.packed.mem(),
            topk_weight: draw.weights.mem(),
            topk_ids: draw.ids.mem(),
            filter: None,
            out,
            workspace,
        };
        plan.run(stream, args, if call.load == Load::FirstStage { Stages::First } else { Stages::Both })
    }

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>> {
        Ok(vec![self.sample(backend, Load::Even, 6)?, self.sample(backend, Load::Skewed, 3)?])
    }

    fn bytes(&self, calls: usize) -> f64 {
        let shape = self.weights.shape();
        let draws = &self.even[..calls.min(self.even.len())];
        let experts: usize = draws.iter().map(|draw| draw.routing.experts_used(shape.expert)).sum();
        (experts * shape.expert_bytes()) as f64 / draws.len() as f64 + 2.0 * self.x.mem().len() as f64
    }
}
