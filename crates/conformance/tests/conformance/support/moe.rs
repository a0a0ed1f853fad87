//! MoE cases.

use std::fmt;
use std::sync::Arc;

use tilehone_core::*;

use super::experts::{Checkpoint, Layer};
use super::memory::{Guarded, POISON};
use super::report::Limit;
use super::run::Case;
use super::{Rng, product};

pub type Scheme = (WeightFormat, ActivationFormat);

pub const FP8: Scheme = (WeightFormat::Fp8, ActivationFormat::Fp8);
pub const A4W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Mxfp4);
pub const A8W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Mxfp8);
pub const A16W4: Scheme = (WeightFormat::Mxfp4, ActivationFormat::Unquantized);
pub const A8W8: Scheme = (WeightFormat::Mxfp8, ActivationFormat::Mxfp8);
pub const A16W8: Scheme = (WeightFormat::Mxfp8, ActivationFormat::Unquantized);
pub const INT4: Scheme = (WeightFormat::Int4, ActivationFormat::Unquantized);
pub const NVFP4: Scheme = (WeightFormat::Nvfp4, ActivationFormat::Unquantized);
pub const BF16: Scheme = (WeightFormat::Unquantized, ActivationFormat::Unquantized);

/// Sizes that most tests share, so that they also share kernels.
pub const SMALL: [usize; 4] = [256, 128, 4, 2];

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

/// A scheme with the choices that INT4 leaves to a checkpoint.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    pub scheme: Scheme,
    pub group: usize,
    pub zero_points: bool,
}

impl From<Scheme> for Form {
    fn from(scheme: Scheme) -> Self {
        Self { scheme, group: Variant::USUAL.group, zero_points: false }
    }
}

impl Form {
    /// Every variant of `format` with each of its activations.
    pub fn every_variant(format: WeightFormat) -> impl Iterator<Item = Self> {
        let variants = Variant::all(format).filter(|variant| variant.half == Dtype::Bf16);
        variants.flat_map(move |Variant { group, zero_points, .. }| {
            format.activations().iter().map(move |&activations| Self {
                scheme: (format, activations),
                group,
                zero_points,
            })
        })
    }

    /// The same, but of INT4's variants only Kimi's and AWQ's.
    pub fn of(format: WeightFormat) -> impl Iterator<Item = Self> {
        Self::every_variant(format).filter(|form| matches!((form.group, form.zero_points), (32, false) | (128, true)))
    }

    /// Each form of `format` with few tokens and with many in bf16, and with some in f16.
    pub fn calls(format: WeightFormat, sizes: [usize; 4]) -> impl Iterator<Item = (Self, MoeProblem)> {
        let calls = [(3, Dtype::Bf16), (200, Dtype::Bf16), (33, Dtype::F16)];
        Self::of(format).flat_map(move |form| {
            calls.map(|(token, dtype)| (form, MoeProblem { dtype, ..form.problem(token, sizes) }))
        })
    }

    pub fn problem(self, token: usize, sizes: [usize; 4]) -> MoeProblem {
        problem(self.scheme, token, sizes)
    }

    pub fn shape(self, problem: &MoeProblem) -> ExpertShape {
        let (Self { group, zero_points, .. }, usual) = (self, problem.expert_shape());
        ExpertShape { variant: Variant { group, zero_points, ..usual.variant }, ..usual }
    }

    /// See [`Checkpoint::random`].
    pub fn checkpoint(self, problem: &MoeProblem, gain: f32) -> Checkpoint {
        Checkpoint::random(self.shape(problem), gain)
    }

    /// Random weights, tokens and routing.
    pub fn case(self, problem: MoeProblem) -> Moe {
        Moe::on(&self.checkpoint(&problem, 1.0).pack(), problem)
    }
}

pub struct Moe {
    pub spec: MoeSpec,
    pub layer: Arc<Layer>,
    pub x: Guarded,
    pub x_scale: Option<Guarded>,
    pub topk_weight: Guarded,
    /// In a masked call, the counts.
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
        let mut case = Self::poisoned(layer, MoeSpec::timed(problem, layer.layout), [problem.token * problem.topk; 2]);
        case.redraw(0);
        case
    }

    /// A masked call with random tokens in the rows within these counts.
    pub fn masked(layer: &Arc<Layer>, problem: MoeProblem, capacity: usize, counts: &[i32]) -> Self {
        let spec = MoeSpec { capacity: Some(capacity), ..MoeSpec::timed(problem, layer.layout) };
        let case = Self::poisoned(layer, spec, [0, problem.expert]);
        let mut case = case.noted(&format!("counts={:?}", &counts[..counts.len().min(8)]));
        case.topk_ids.write(0, counts);
        case.draw_on_host(&mut Rng(0));
        case
    }

    /// A case with room for this many routing weights and ids.
    fn poisoned(layer: &Arc<Layer>, spec: MoeSpec, routing: [usize; 2]) -> Self {
        let [topk_weight, topk_ids] = routing.map(|count| Guarded::new(4 * count));
        let x = Guarded::new(spec.rows() * spec.problem.model_dim * spec.problem.dtype.bytes());
        let (layer, note) = (layer.clone(), String::new());
        Self { spec, layer, x, x_scale: None, topk_weight, topk_ids, filter: None, exact: false, answer: None, note }
    }

    /// Has the tokens arrive as FP8, with scales at these strides. Exact tokens keep their values.
    pub fn with_fp8_tokens(mut self, strides: [usize; 3]) -> Self {
        let exact = self.exact.then(|| self.tokens_in(&self.live_rows()));
        self.spec.x_scale_strides = Some(strides);
        self.x = Guarded::new(self.spec.rows() * self.spec.problem.model_dim);
        self.x_scale = Some(Guarded::new(self.spec.x_scale_bytes()));
        match exact {
            Some(values) => self.set_tokens(&values),
            None => self.draw_on_host(&mut Rng(0)),
        }
        self
    }

    /// Draws tokens whose blocks differ in size, so that a scale that is read from the wrong place shows.
    fn draw_on_host(&mut self, rng: &mut Rng) {
        let width = self.spec.problem.model_dim;
        let mut values = rng.signed(1.0, self.live_rows().len() * width);
        for block in values.chunks_mut(width).flat_map(|row| row.chunks_mut(BLOCK)) {
            let size = rng.uniform(0.5, 3.0);
            block.iter_mut().for_each(|value| *value *= size);
        }
        self.set_tokens(&values);
    }

    /// Gives the live rows these values. Every other row, and every other place for a scale, holds NaN.
    pub fn set_tokens(&mut self, values: &[f32]) {
        let (MoeProblem { model_dim, dtype, .. }, rows) = (self.spec.problem, self.live_rows());
        let mut stored = dtype.encode(values);
        if self.spec.x_scale_strides.is_some() {
            let (quantized, mut scales) = (
                reference::quantize(QuantScheme::FP8_ROWS, values, model_dim),
                vec![f32::NAN; self.spec.x_scale_bytes() / 4],
            );
            self.scale_places(&rows)
                .zip(Dtype::F32.decode(&quantized.scales))
                .for_each(|(at, scale)| scales[at] = scale);
            self.x_scale.as_mut().unwrap().write(0, &scales);
            stored = quantized.codes;
        }
        let row_bytes = model_dim * if self.x_scale.is_some() { 1 } else { dtype.bytes() };
        let mut x = vec![POISON; self.x.mem().len()];
        for (row, stored) in rows.iter().zip(stored.chunks(row_bytes)) {
            x[row * row_bytes..][..row_bytes].copy_from_slice(stored);
        }
        self.x.write(0, &x);
    }

    /// The index in `x_scale` of each block of these rows.
    fn scale_places(&self, rows: &[usize]) -> impl Iterator<Item = usize> {
        let ([down, along, across], height) =
            (self.spec.x_scale_strides.unwrap(), self.spec.capacity.unwrap_or(usize::MAX));
        let blocks = self.spec.problem.model_dim.div_ceil(BLOCK);
        rows.iter().flat_map(move |row| {
            (0..blocks).map(move |block| row / height * across + row % height * down + block * along)
        })
    }

    /// The values of these rows of `x`.
    fn tokens_in(&self, rows: &[usize]) -> Vec<f32> {
        let MoeProblem { model_dim: columns, dtype, .. } = self.spec.problem;
        let Some(all) = self.x_scale.as_ref().map(Guarded::bytes) else {
            return dtype.decode(&self.x.rows(rows, columns * dtype.bytes()));
        };
        let scales = self.scale_places(rows).flat_map(|place| &all[4 * place..][..4]).copied().collect();
        let (scheme, codes) = (QuantScheme::FP8_ROWS, self.x.rows(rows, columns));
        reference::Quantized { scheme, rows: rows.len(), columns, codes, scales }.dequantize()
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
        let (topk, checkpoint) = (self.spec.problem.topk, &self.layer.checkpoint);
        let biases = checkpoint.biases.each_ref().map(|bias| bias.as_ref().map(|bias| bias.values(Dtype::F32)));
        let [bias1, bias2] = biases.each_ref().map(Option::as_deref);
        let filter = self.filter.as_ref().map(|table| integers(&table.bytes())).unwrap_or_default();
        let (weights, ids) = match self.spec.capacity {
            Some(capacity) => (vec![1.0; rows.len()], rows.iter().map(|row| (row / capacity) as i32).collect()),
            None => (
                Dtype::F32.decode(&self.topk_weight.rows(rows, topk * 4)),
                integers(&self.topk_ids.rows(rows, topk * 4)),
            ),
        };
        let layer = reference::Moe { spec: &self.spec, weights: &checkpoint.weights(), bias1, bias2, filter: &filter };
        ask(&layer, &self.tokens_in(rows), &weights, &ids)
    }
}

pub fn integers(bytes: &[u8]) -> Vec<i32> {
    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect()
}

impl fmt::Display for Moe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MoeSpec { problem: p, layout, filter, swiglu_limit, ue8m0, betas, x_scale_strides, capacity, .. } =
            self.spec;
        write!(f, "t={} ({},{},{},{}) ", p.token, p.model_dim, p.inter_dim, p.expert, p.topk)?;
        write!(f, "w={:?} a={:?} {:?} {:?}", p.weights, p.activations, p.dtype, p.activation)?;
        if p.weights == WeightFormat::Int4 {
            write!(f, " group={}", layout.shape.variant.group)?;
        }
        if p.activation == Activation::Situv2 {
            write!(f, " betas={betas:?}")?;
        }
        x_scale_strides.map_or(Ok(()), |strides| write!(f, " x_scale={strides:?}"))?;
        capacity.map_or(Ok(()), |capacity| write!(f, " capacity={capacity}"))?;
        let flags = [
            (layout.shape.variant.zero_points, "zero_points"),
            (p.doweight_stage1, "doweight"),
            (ue8m0, "ue8m0"),
            (self.spec.as_sglang, "as_sglang"),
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

    fn rows(&self) -> usize {
        self.spec.rows()
    }

    fn live_rows(&self) -> Vec<usize> {
        let Some(capacity) = self.spec.capacity else { return (0..self.rows()).collect() };
        let counts = integers(&self.topk_ids.bytes());
        (0..self.rows()).filter(|row| ((row % capacity) as i32) < counts[row / capacity]).collect()
    }

    fn limit(&self) -> Limit {
        if self.exact { Limit::Exact(self.spec.problem.dtype) } else { Limit::Within(self.problem().tolerance()) }
    }

    fn enqueue(&self, plan: &dyn Plan, stream: Stream, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()> {
        plan.run(stream, Args::Moe(self.args(out, workspace), self.x_scale.as_ref().map(Guarded::mem), Stages::Both))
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
        if let Some(capacity) = self.spec.capacity {
            let mut rng = Rng(seed);
            self.topk_ids.write(0, &Vec::from_iter((0..expert).map(|_| rng.below(capacity + 20) as i32 - 10)));
            return self.draw_on_host(&mut rng);
        }
        match self.x_scale {
            Some(_) => self.draw_on_host(&mut Rng(seed)),
            None => self.x.draw(Random::Normal(dtype, 1.0), 10 + seed),
        }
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
        let scales = self.x_scale.iter().map(|scales| ("x_scale", scales));
        let routing = [("topk_weight", &self.topk_weight), ("topk_ids", &self.topk_ids)];
        scales.chain(routing).chain([("x", &self.x), ("packed", &self.layer.packed)]).collect()
    }
}
