//! MoE layers and cases.

use std::fmt;
use std::sync::Arc;

use tilehone_core::*;

use super::gemm::CODE_DEVIATION;
use super::memory::Guarded;
use super::report::Limit;
use super::run::Case;
use super::{Rng, device, product};

pub type Scheme = (WeightFormat, ActivationFormat);

pub const FP8: Scheme = (WeightFormat::Fp8, ActivationFormat::Fp8);
pub const A4W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Mxfp4);
pub const A8W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Mxfp8);
pub const A16W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Unquantized);
pub const A8W8: Scheme = (WeightFormat::Mxfp8, ActivationFormat::Mxfp8);
pub const A16W8: Scheme = (WeightFormat::Mxfp8, ActivationFormat::Unquantized);
pub const SCHEMES: [Scheme; 6] = [FP8, A4W4, A8W4, A16W4, A8W8, A16W8];

/// A SiLU layer in bf16, of (model_dim, inter_dim, expert, topk).
pub fn problem((weights, activations): Scheme, token: usize, sizes: [usize; 4]) -> MoeProblem {
    let ([model_dim, inter_dim, expert, topk], activation, dtype) = (sizes, Activation::Silu, Dtype::Bf16);
    MoeProblem {
        token,
        model_dim,
        inter_dim,
        expert,
        topk,
        activation,
        dtype,
        activations,
        weights,
        doweight_stage1: false,
    }
}

/// Experts as a checkpoint holds them.
pub struct Checkpoint {
    pub shape: ExpertShape,
    pub codes: [Guarded; 2],
    pub scales: [Guarded; 2],
    pub biases: [Option<Guarded>; 2],
}

impl Checkpoint {
    /// Weights that turn unit tokens into gate and up values of about `gain`, and a unit intermediate into unit results.
    pub fn random(shape: ExpertShape, gain: f32) -> Self {
        let stack = |count: usize, (code_bytes, scale_bytes): (usize, usize), size: f32, seed: u64| {
            let [codes, scales] = Random::quantized(shape.format.scheme(), CODE_DEVIATION, size);
            (Guarded::random(count * code_bytes, codes, seed), Guarded::random(count * scale_bytes, scales, seed + 1))
        };
        let first = stack(2 * shape.expert, shape.gate_bytes(), gain / (shape.model_dim as f32).sqrt(), 1);
        let second = stack(shape.expert, shape.down_bytes(), 1.0 / (shape.inter_dim as f32).sqrt(), 3);
        Self { shape, codes: [first.0, second.0], scales: [first.1, second.1], biases: [None, None] }
    }

    /// Gives either GEMM a bias that is too large to go unnoticed.
    pub fn biased(mut self, which: [bool; 2]) -> Self {
        let widths = [2 * self.shape.inter_dim, self.shape.model_dim];
        let bias = |stage: usize| {
            Guarded::random(self.shape.expert * widths[stage] * 4, Random::Normal(Dtype::F32, 1.0), 5 + stage as u64)
        };
        self.biases = [0, 1].map(|stage| which[stage].then(|| bias(stage)));
        self
    }

    /// A copy of some experts.
    pub fn part(&self, experts: &[usize]) -> Self {
        let copy = |all: &Guarded| Guarded::of(&all.rows(experts, all.mem().len() / self.shape.expert));
        Self {
            shape: ExpertShape { expert: experts.len(), ..self.shape },
            codes: self.codes.each_ref().map(copy),
            scales: self.scales.each_ref().map(copy),
            biases: self.biases.each_ref().map(|bias| bias.as_ref().map(copy)),
        }
    }

    pub fn weights(&self) -> ExpertWeights<'_> {
        let ([w1, w2], [w1_scale, w2_scale]) =
            (self.codes.each_ref().map(Guarded::mem), self.scales.each_ref().map(Guarded::mem));
        let [bias1, bias2] = self.biases.each_ref().map(|bias| bias.as_ref().map(Guarded::mem));
        ExpertWeights { shape: self.shape, w1, w2, w1_scale, w2_scale, bias1, bias2 }
    }

    pub fn try_pack(self) -> Result<Arc<Layer>> {
        let layout = device().expert_layout(Stream::DEFAULT, &self.weights())?;
        let mut packed = Guarded::new(layout.bytes);
        device().pack_experts(Stream::DEFAULT, &self.weights(), &layout, packed.mem_mut())?;
        Ok(Arc::new(Layer { checkpoint: self, layout, packed }))
    }

    pub fn pack(self) -> Arc<Layer> {
        let shape = self.shape;
        self.try_pack().unwrap_or_else(|error| panic!("packing {shape:?}: {error}"))
    }
}

/// Packed experts, beside the checkpoint that the reference reads.
pub struct Layer {
    pub checkpoint: Checkpoint,
    pub layout: ExpertLayout,
    pub packed: Guarded,
}

pub struct Moe {
    pub spec: MoeSpec,
    pub layer: Arc<Layer>,
    pub x: Guarded,
    pub topk_weight: Guarded,
    pub topk_ids: Guarded,
    pub filter: Option<Guarded>,
    pub exact: bool,
    /// A stored answer, which takes the reference's place.
    pub answer: Option<Vec<f32>>,
    /// What sets the case apart, where its spec does not say.
    pub note: String,
}

impl Moe {
    /// Random weights, tokens and routing.
    pub fn random(problem: MoeProblem) -> Self {
        Self::on(&Checkpoint::random(problem.expert_shape(), 1.0).pack(), problem)
    }

    /// Random tokens, each routed to distinct experts of `layer`.
    pub fn on(layer: &Arc<Layer>, problem: MoeProblem) -> Self {
        let slots = || Guarded::new(problem.token * problem.topk * 4);
        let mut case = Self {
            spec: MoeSpec::timed(problem, layer.layout),
            layer: layer.clone(),
            x: Guarded::new(problem.token * problem.model_dim * problem.dtype.bytes()),
            topk_weight: slots(),
            topk_ids: slots(),
            filter: None,
            exact: false,
            answer: None,
            note: String::new(),
        };
        case.redraw(0);
        case
    }

    /// Routes column `column` of token `token` to `id(token, column)`.
    pub fn routed(mut self, note: &str, mut id: impl FnMut(usize, usize) -> i32) -> Self {
        let MoeProblem { token, topk, .. } = self.spec.problem;
        self.topk_ids.write(0, &(0..token * topk).map(|slot| id(slot / topk, slot % topk)).collect::<Vec<_>>());
        self.noted(note)
    }

    pub fn filtered(mut self, filter: fn(usize) -> ExpertFilter, table: &[i32]) -> Self {
        (self.spec.filter, self.filter) = (filter(table.len()), Some(Guarded::of(table)));
        self
    }

    pub fn capped(mut self, limit: Option<f32>) -> Self {
        self.spec.swiglu_limit = limit;
        self
    }

    pub fn noted(self, note: &str) -> Self {
        Self { note: note.into(), ..self }
    }

    pub fn args<'a>(&'a self, out: MemMut<'a>, workspace: MemMut<'a>) -> MoeArgs<'a> {
        let [x, weights, topk_weight, topk_ids] =
            [&self.x, &self.layer.packed, &self.topk_weight, &self.topk_ids].map(Guarded::mem);
        MoeArgs { x, weights, topk_weight, topk_ids, filter: self.filter.as_ref().map(Guarded::mem), out, workspace }
    }

    /// Calls `ask` with the reference for this layer, and these tokens' values, routing weights and ids.
    pub fn consult<T>(&self, rows: &[usize], ask: impl FnOnce(&reference::Moe<'_>, &[f32], &[f32], &[i32]) -> T) -> T {
        let (MoeProblem { model_dim, topk, dtype, .. }, checkpoint) = (self.spec.problem, &self.layer.checkpoint);
        let biases = checkpoint.biases.each_ref().map(|bias| bias.as_ref().map(|bias| bias.values(Dtype::F32)));
        let [bias1, bias2] = biases.each_ref().map(Option::as_deref);
        let filter = self.filter.as_ref().map(|table| integers(&table.bytes())).unwrap_or_default();
        ask(
            &reference::Moe { spec: &self.spec, weights: &checkpoint.weights(), bias1, bias2, filter: &filter },
            &dtype.decode(&self.x.rows(rows, model_dim * dtype.bytes())),
            &Dtype::F32.decode(&self.topk_weight.rows(rows, topk * 4)),
            &integers(&self.topk_ids.rows(rows, topk * 4)),
        )
    }
}

pub fn integers(bytes: &[u8]) -> Vec<i32> {
    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect()
}

impl fmt::Display for Moe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MoeSpec { problem: p, layout, filter, swiglu_limit, ue8m0 } = self.spec;
        write!(f, "t={} ({},{},{},{}) ", p.token, p.model_dim, p.inter_dim, p.expert, p.topk)?;
        write!(f, "w={:?} a={:?} {:?} {:?}", p.weights, p.activations, p.dtype, p.activation)?;
        let flags = [
            (p.doweight_stage1, "doweight"),
            (ue8m0, "ue8m0"),
            (layout.bias1, "bias1"),
            (layout.bias2, "bias2"),
            (layout.folded, "folded"),
        ];
        for (_, flag) in flags.into_iter().chain([(!self.note.is_empty(), &*self.note)]).filter(|flag| flag.0) {
            write!(f, " {flag}")?;
        }
        swiglu_limit.map_or(Ok(()), |limit| write!(f, " limit={limit}"))?;
        if filter == ExpertFilter::None { Ok(()) } else { write!(f, " {filter:?}") }
    }
}

impl Case for Moe {
    fn spec(&self) -> Spec {
        Spec::Moe(self.spec)
    }

    fn output(&self) -> (Dtype, usize) {
        (self.spec.problem.dtype, self.spec.problem.model_dim)
    }

    fn limit(&self) -> Limit {
        if self.exact { Limit::Exact(self.spec.problem.dtype) } else { Limit::Within(self.problem().tolerance()) }
    }

    fn enqueue(&self, plan: &dyn Plan, stream: Stream, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()> {
        plan.run(stream, Args::Moe(self.args(out, workspace), None, Stages::Both))
    }

    fn reference(&self, rows: &[usize]) -> Vec<f32> {
        let width = self.spec.problem.model_dim;
        match &self.answer {
            Some(answer) => rows.iter().flat_map(|row| &answer[row * width..][..width]).copied().collect(),
            None => self.consult(rows, |layer, x, weights, ids| layer.run(&product, x, weights, ids).unwrap()),
        }
    }

    fn redraw(&mut self, seed: u64) {
        let MoeProblem { token, expert, topk, dtype, .. } = self.spec.problem;
        self.x.draw(Random::Normal(dtype, 1.0), 10 + seed);
        self.topk_weight.draw(Random::Uniform(0.1, 1.0), 1000 + seed);
        let (mut rng, mut order, mut ids) = (Rng(seed), Vec::from_iter(0..expert as i32), Vec::new());
        for column in (0..token).flat_map(|_| 0..topk).map(|column| column % expert) {
            order.swap(column, column + rng.below(expert - column));
            ids.push(order[column]);
        }
        self.topk_ids.write(0, &ids);
    }

    fn tokens(&mut self) -> &mut Guarded {
        &mut self.x
    }

    fn operands(&self) -> Vec<(&'static str, &Guarded)> {
        vec![
            ("x", &self.x),
            ("packed", &self.layer.packed),
            ("topk_weight", &self.topk_weight),
            ("topk_ids", &self.topk_ids),
        ]
    }
}
