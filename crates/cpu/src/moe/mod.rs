//! The fused MoE. Per chunk of tokens: quantise them, sort their slots by expert, run both stages as (expert, rows)
//! tiles, and add each token's slots in column order, so that results repeat bit for bit.
//!
//! A masked call is the same work on the rows within the counts, each routed to its own expert with the weight 1.

pub mod pack;
mod routing;
mod tokens;

use std::ops::Range;
use std::sync::Arc;

use pack::Packing;
use routing::Routing;
use tilehone_core::{Args, BLOCK, MoeProblem, MoeSpec, Place, Plan, Result, Stages, Stream, reference};
use tokens::Tokens;

use crate::catalog::exact_in_bf16;
use crate::config::Config;
use crate::engine::{Engine, Tile};
use crate::pool::{ELEMENT_WORK, Pool, rows_per_job};
use crate::workspace::{self, even_part};
use crate::{convert, route};

/// The workspace that a chunk may take.
const CHUNK_BYTES: usize = 256 << 20;

pub struct MoePlan {
    spec: MoeSpec,
    stages: [Config; 2],
    packing: Packing,
    engine: &'static dyn Engine,
    pool: Arc<Pool>,
    /// Words in the operand row of a token, and of a slot's intermediate.
    row_words: [usize; 2],
    chunk_tokens: usize,
}

impl MoePlan {
    pub fn new(spec: &MoeSpec, stages: [Config; 2], pool: Arc<Pool>) -> Result<Self> {
        let engine = stages[0].unit.for_operands(exact_in_bf16(&spec.problem)).engine()?;
        let MoeProblem { model_dim, inter_dim, .. } = spec.problem;
        let row_words = [model_dim, inter_dim].map(|width| width.div_ceil(BLOCK) * engine.block_words());
        let packing = Packing::of(&spec.layout)?;
        let mut plan = Self { spec: *spec, stages, packing, engine, pool, row_words, chunk_tokens: 1 };
        plan.chunk_tokens = even_part(spec.rows(), CHUNK_BYTES / plan.workspace_bytes()).min(spec.rows());
        Ok(plan)
    }

    /// Words of the tokens' operand rows, the intermediate's, and the experts' outputs.
    fn workspace_words(&self) -> [usize; 3] {
        let MoeProblem { model_dim, topk, .. } = self.spec.problem;
        [self.row_words[0], topk * self.row_words[1], topk * model_dim].map(|words| self.chunk_tokens * words)
    }
}

impl Plan for MoePlan {
    fn workspace_bytes(&self) -> usize {
        workspace::bytes_for(self.workspace_words())
    }

    fn run(&self, _stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Moe(args, of_tokens, stages) = args else { return Err(args.mismatch()) };
        self.spec.check(&args, of_tokens, Place::Host, self.workspace_bytes())?;
        let MoeProblem { model_dim, expert, topk, dtype, .. } = self.spec.problem;
        if self.spec.rows() == 0 {
            return Ok(());
        }
        let table = args.filter.map_or(Ok(&[][..]), |table| table.host("expert_mask or expert_map"))?;
        let local = routing::local_experts(self.spec.filter, table, expert);
        let packed = args.weights.host("packed")?;
        let scales = of_tokens.map_or(Ok(&[][..]), |scales| scales.host::<u8>("x_scale"))?.as_chunks().0;
        let x = Tokens { spec: &self.spec, x: args.x.host("x")?, scales };
        let mut rows = args.out.host::<u8>("out")?.chunks_exact_mut(model_dim * dtype.bytes()).enumerate();
        let (mut own_weights, mut own_ids);
        let (topk_weight, ids): (&[f32], &[i32]) = if let Some(capacity) = self.spec.capacity {
            own_ids = routing::masked_ids(args.topk_ids.host("counts")?, capacity);
            own_weights = vec![1.0; own_ids.len()];
            (&own_weights, &own_ids)
        } else if let Some(router) = &self.spec.router {
            (own_weights, own_ids) = (vec![0.0; self.spec.rows() * topk], vec![0; self.spec.rows() * topk]);
            route::fill(
                &self.pool,
                router,
                args.topk_ids,
                [Some(args.topk_weight), of_tokens],
                &mut own_weights,
                &mut own_ids,
            )?;
            (&own_weights, &own_ids)
        } else {
            (args.topk_weight.host("topk_weight")?, args.topk_ids.host("topk_ids")?)
        };
        let [tokens, intermediate, outputs] =
            workspace::carve(args.workspace.host("workspace")?, self.workspace_words());
        let slots = self.chunk_tokens * topk;
        for (topk_weight, ids) in topk_weight.chunks(slots).zip(ids.chunks(slots)) {
            // A masked call's next row is the first that is left of its expert.
            let is_of = |row: usize, id: i32| self.spec.capacity.is_none_or(|capacity| row / capacity == id as usize);
            let (rows, mut out): (Vec<_>, Vec<_>) =
                ids.iter().step_by(topk).filter_map(|&id| rows.find(|&(row, _)| is_of(row, id))).unzip();
            let routing = Routing::new(ids, &local, self.stages[0].block_m);
            let chunk = Chunk { plan: self, packed, topk_weight, routing };
            chunk.load(&x, &rows, tokens);
            chunk.gate_and_up(tokens, intermediate);
            if stages == Stages::Both {
                chunk.down(intermediate, outputs);
                chunk.combine(outputs, &mut out);
            }
        }
        Ok(())
    }
}

/// Some tokens of a call.
struct Chunk<'a> {
    plan: &'a MoePlan,
    packed: &'a [u8],
    topk_weight: &'a [f32],
    routing: Routing,
}

/// One tile's share of a stage.
struct Job<'a> {
    expert: usize,
    places: Range<usize>,
    rows: Range<usize>,
    /// Per place, the piece of its row to write.
    out: Vec<&'a mut [f32]>,
}

impl Chunk<'_> {
    /// Fills `tokens` with the operand rows of these `rows` of `x`.
    fn load(&self, x: &Tokens<'_>, rows: &[usize], tokens: &mut [f32]) {
        let MoePlan { engine, row_words: [words, _], .. } = *self.plan;
        let model_dim = self.plan.spec.problem.model_dim;
        let batch = rows_per_job(model_dim);
        let jobs = rows.chunks(batch).zip(tokens.chunks_mut(batch * words));
        self.plan.pool.run(rows.len() * model_dim * ELEMENT_WORK, jobs, |(rows, tokens)| {
            let mut values = vec![0.0; model_dim];
            for (&row, token) in rows.iter().zip(tokens.chunks_exact_mut(words)) {
                x.load(engine, row, &mut values, token);
            }
        });
    }

    /// Cuts a stage of `n` weight rows into jobs. `out` has a row per place, and `words` says how much of that the
    /// first so many weight rows fill.
    fn jobs<'a>(
        &self,
        n: usize,
        block_n: usize,
        mut out: &'a mut [f32],
        words: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = Job<'a>> + Send {
        let (row_words, piece_words) = (words(n), words(block_n));
        self.routing.tiles.iter().flat_map(move |(expert, places)| {
            let (own, rest) = std::mem::take(&mut out).split_at_mut(places.len() * row_words);
            out = rest;
            (0..n)
                .step_by(block_n)
                .zip(workspace::columns(own.chunks_exact_mut(row_words), row_words, piece_words))
                .map(move |(first, out)| Job {
                    expert: *expert,
                    places: places.clone(),
                    rows: first..n.min(first + block_n),
                    out,
                })
        })
    }

    fn gate_and_up(&self, tokens: &[f32], intermediate: &mut [f32]) {
        let MoePlan { engine, stages: [config, _], row_words: [words, _], ref spec, ref packing, .. } = *self.plan;
        let MoeProblem { model_dim, inter_dim, topk, dtype, .. } = spec.problem;
        let slots = &self.routing.slots;
        let tokens: Vec<&[f32]> = slots.iter().map(|slot| &tokens[slot / topk * words..][..words]).collect();
        let jobs =
            self.jobs(inter_dim, config.block_n, intermediate, |rows| rows.div_ceil(BLOCK) * engine.block_words());
        self.plan.pool.run(slots.len() * 2 * inter_dim * model_dim, jobs, |Job { expert, places, rows, mut out }| {
            let [gate, up, _] = packing.matrices(self.packed, expert);
            let [gate_bias, up_bias, _] = packing.biases(self.packed, expert, rows.start);
            let stream = config.streams(places.len());
            let tile = Tile { matrices: &[gate, up], rows, tokens: &tokens[places.clone()], stream };
            tile.run(engine, &mut |index, sums| {
                if spec.problem.doweight_stage1 {
                    let weight = self.topk_weight[slots[places.start + index]];
                    sums.iter_mut().for_each(|sum| *sum *= weight);
                }
                let (gate, up) = sums.split_at_mut(tile.width());
                let gate = &mut gate[..tile.rows.len()];
                convert::add(gate, gate_bias);
                convert::add(up, up_bias);
                if spec.ue8m0 {
                    gate.iter_mut()
                        .zip(up)
                        .for_each(|(gate, up)| *gate = reference::silu_in_bf16(spec.limit(), *gate, *up));
                } else {
                    engine.activate(spec, gate, up);
                }
                convert::round(dtype, gate);
                engine.load_values(gate, spec.activation_scheme(), out[index]);
            });
        });
    }

    fn down(&self, intermediate: &[f32], outputs: &mut [f32]) {
        let MoePlan { engine, stages: [_, config], row_words: [_, words], ref spec, ref packing, .. } = *self.plan;
        let MoeProblem { model_dim, inter_dim, .. } = spec.problem;
        let tokens: Vec<&[f32]> = intermediate.chunks_exact(words).take(self.routing.slots.len()).collect();
        let jobs = self.jobs(model_dim, config.block_n, outputs, |rows| rows);
        self.plan.pool.run(tokens.len() * inter_dim * model_dim, jobs, |Job { expert, places, rows, mut out }| {
            let [_, _, down] = packing.matrices(self.packed, expert);
            let [_, _, bias] = packing.biases(self.packed, expert, rows.start);
            let tile = Tile { matrices: &[down], rows, stream: config.streams(places.len()), tokens: &tokens[places] };
            tile.run(engine, &mut |index, sums| {
                convert::add(sums, bias);
                out[index].copy_from_slice(&sums[..tile.rows.len()]);
            });
        });
    }

    fn combine(&self, outputs: &[f32], out: &mut [&mut [u8]]) {
        let MoeProblem { model_dim, topk, dtype, doweight_stage1, .. } = self.plan.spec.problem;
        let batch = rows_per_job(model_dim);
        let jobs = (0..).step_by(batch).zip(out.chunks_mut(batch));
        self.plan.pool.run(self.topk_weight.len() * model_dim * 4, jobs, |(first, out)| {
            let mut sums = vec![0.0; model_dim];
            for (token, out) in (first..).zip(out) {
                sums.fill(0.0);
                for slot in token * topk..(token + 1) * topk {
                    let Some(place) = self.routing.places[slot] else { continue };
                    let weight = if doweight_stage1 { 1.0 } else { self.topk_weight[slot] };
                    sums.iter_mut().zip(&outputs[place * model_dim..]).for_each(|(sum, value)| *sum += weight * value);
                }
                convert::narrow(dtype, &sums, out);
            }
        });
    }
}
