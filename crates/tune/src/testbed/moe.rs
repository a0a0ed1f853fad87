//! A MoE's operands: one set of experts, one batch of tokens, and several routings.

use tilehone_core::{
    Args, Backend, Buffer, Kernel, MemMut, MoeArgs, MoeProblem, MoeSpec, Random, Result, Spec, Stages, reference,
};

use super::experts::MoeWeights;
use super::operands::{Call, Load, Operands, Sample, download_rows, random, sample_rows, upload};
use super::routing::Routing;

/// A routing, and its copy on the device.
struct Draw {
    routing: Routing,
    ids: Buffer,
    weights: Buffer,
}

impl Draw {
    fn new(backend: &dyn Backend, routing: Routing) -> Result<Self> {
        let (ids, weights) = (upload(backend, &routing.ids)?, upload(backend, &routing.weights)?);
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
        let weights = self.weights.unpacked();
        let layer = reference::Moe { spec: &self.spec, weights: &weights, bias1: None, bias2: None, filter: &[] };
        let want = layer.run(&|matrix, vectors| backend.harness().product(matrix, vectors), &x, &gains, &ids)?;
        Ok(Sample { load, rows, want })
    }
}

impl Operands for MoeOperands<'_> {
    fn spec(&self) -> Spec {
        Spec::Moe(self.spec)
    }

    fn args<'b>(&'b self, call: Call, out: MemMut<'b>, workspace: MemMut<'b>) -> Args<'b> {
        let draw = self.draw(call);
        let args = MoeArgs {
            x: self.x.mem(),
            weights: self.weights.packed(),
            topk_weight: draw.weights.mem(),
            topk_ids: draw.ids.mem(),
            filter: None,
            out,
            workspace,
        };
        Args::Moe(args, None, if call.load == Load::FirstStage { Stages::First } else { Stages::Both })
    }

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>> {
        Ok(vec![self.sample(backend, Load::Even, 6)?, self.sample(backend, Load::Skewed, 3)?])
    }

    fn stage_errors(&self, backend: &dyn Backend, kernel: &Kernel) -> Result<Option<[f64; 2]>> {
        super::stages::errors(backend, self.spec.problem, kernel).map(Some)
    }

    fn bytes(&self, calls: usize) -> f64 {
        let shape = self.weights.layout().shape;
        let draws = &self.even[..calls.min(self.even.len())];
        let experts: usize = draws.iter().map(|draw| draw.routing.experts_used(shape.expert)).sum();
        (experts * shape.expert_bytes()) as f64 / draws.len() as f64 + 2.0 * self.x.mem().len() as f64
    }
}
