//! Sizes and launches `cluster.cu` and `sum.cu`, which run a MoE of few tokens in two launches.

use tilehone_core::{Args, ExpertFilter, Libtype, MoeProblem, MoeSpec, Plan, Result, Router, Stages, Stream};

use super::args::{ClusterArgs, Gating, SumArgs};
use super::config::{NEIGHBOUR_BYTES, define_activation};
use super::pack::{self, Matrix};
use super::rounding::Rounding;
use super::scheme::Scheme;
use crate::chip::SHARED_LIMIT;
use crate::formats::Panels;
use crate::route;
use crate::runtime::{Context, Function, Geometry, Pointer, Source};

/// The tokens are the columns of the narrowest MMA.
pub const TOKENS: usize = 8;
/// The sizes of cluster that every Hopper card has.
pub const RANKS: std::ops::RangeInclusive<usize> = 2..=8;
/// The K blocks of the tokens that a rank can keep.
const MOST_BLOCKS: usize = 16;
const MOST_STAGES: usize = 8;
/// Beyond this the partial results would cost far more than the launches that they save.
const MOST_PARTIAL_BYTES: usize = 256 << 20;
/// The workspace starts with a word for each token.
const PARTIALS_AT: usize = 256;

fn partial_bytes(problem: &MoeProblem) -> usize {
    let [row_tiles, slices] = Panels::counts(problem.model_dim, problem.inter_dim)[1];
    problem.token * problem.topk * slices * row_tiles * Panels::ROWS * 4
}

/// The size of cluster, nearest to `wanted`, that can run `problem`. A `wanted` of 1 asks for none.
pub fn ranks(problem: &MoeProblem, wanted: usize) -> Option<usize> {
    let [_, blocks] = Panels::counts(problem.model_dim, problem.inter_dim)[0];
    let is_few = (1..=TOKENS).contains(&problem.token) && partial_bytes(problem) <= MOST_PARTIAL_BYTES;
    // A token that names an expert twice runs it once, which is right only if the weights come last.
    let serves = RANKS.contains(&wanted) && is_few && !problem.doweight_stage1;
    Some(wanted.clamp(blocks.div_ceil(MOST_BLOCKS), blocks)).filter(|ranks| serves && RANKS.contains(ranks))
}

/// The same for a call, whose tokens must be 16-bit and whose ids must be local or mapped.
pub fn ranks_for(spec: &MoeSpec, wanted: usize) -> Option<usize> {
    let is_plain = spec.x_scale_strides.is_none() && spec.capacity.is_none();
    ranks(&spec.problem, wanted).filter(|_| is_plain && !matches!(spec.filter, ExpertFilter::Mask(_)))
}

/// The sum of the regions of `layout.cuh`, which the kernel asserts.
fn shared_bytes(scheme: Scheme, stages: usize) -> usize {
    const INBOX_BYTES: usize = 14 << 10;
    const ROUTES_BYTES: usize = 4 * 4 * 32 * TOKENS + 16;
    let resident = (MOST_BLOCKS + 1) * (TOKENS * scheme.block_bytes() + 64);
    let stage = scheme.panels.bytes() / scheme.stages_per_block() + 16 + 2 * 8;
    let slot = scheme.panels.factor_bytes()[1] + 4 * Panels::ROWS;
    resident + stages * stage + (stages + 2) * slot + INBOX_BYTES + TOKENS * (528 + 8) + ROUTES_BYTES + 8
}

fn scheme(problem: &MoeProblem, panels: Panels) -> (Scheme, usize) {
    let scheme = Scheme::new(problem, panels, Libtype::Wgmma, TOKENS);
    let fits = |&stages: &usize| shared_bytes(scheme, stages) <= SHARED_LIMIT - NEIGHBOUR_BYTES / 2;
    (scheme, (1..=MOST_STAGES).take_while(fits).count())
}

/// The two kernels.
pub fn sources(problem: &MoeProblem, panels: Panels, rounding: Rounding, router: Option<&Router>) -> [Source; 2] {
    let (scheme, stages) = scheme(problem, panels);
    let source = panels.define(Source::new::<ClusterArgs>("moe_cluster", include_str!("cluster.cu")));
    let source = define_activation(scheme.define_tokens(rounding.define(source)), Some(problem.activation))
        .define("TOKENS", TOKENS)
        .define("WEIGHT_TERMS", scheme.weight_terms())
        .define("STAGES", stages)
        .define("MOST_BLOCKS", MOST_BLOCKS)
        .define("ROW_SCALES", false)
        .define("SHARED_BYTES", shared_bytes(scheme, stages))
        .define("ROUTED", router.is_some());
    [
        router.into_iter().fold(source, |source, router| route::define(router, source)),
        Source::new::<SumArgs>("moe_sum", include_str!("sum.cu")).define("DTYPE", problem.dtype as usize),
    ]
}

pub struct ClusterPlan {
    context: &'static Context,
    spec: MoeSpec,
    matrices: [Matrix; 2],
    geometry: Geometry,
    multiply: Function,
    sum: Function,
}

impl ClusterPlan {
    pub fn new(context: &'static Context, spec: &MoeSpec, ranks: usize) -> Result<Self> {
        let (problem, panels) = (&spec.problem, pack::panels_of(&spec.layout)?);
        let [multiply, sum] = sources(problem, panels, Rounding::of(spec), spec.router.as_ref());
        context.preload(&[&multiply, &sum])?;
        let (multiply, sum) = (context.function(&multiply)?, context.function(&sum)?.beside_big_kernels()?);
        let ((scheme, stages), matrices) = (scheme(problem, panels), pack::arrange(&spec.layout, panels).0);
        let one = Geometry { shared_bytes: shared_bytes(scheme, stages), cluster: ranks, ..Geometry::new(ranks, 288) };
        let most_items = (problem.token * problem.topk).min(problem.expert) * matrices[0].row_tiles;
        let geometry = Geometry { grid: [multiply.resident_clusters(&one)?.clamp(1, most_items) * ranks, 1], ..one };
        Ok(Self { context, spec: *spec, matrices, geometry, multiply, sum })
    }
}

impl Plan for ClusterPlan {
    fn workspace_bytes(&self) -> usize {
        PARTIALS_AT + partial_bytes(&self.spec.problem)
    }

    fn run(&self, stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Moe(args, padding, stages) = &args else { return Err(args.mismatch()) };
        let (context, spec, problem) = (self.context, &self.spec, &self.spec.problem);
        spec.check(args, *padding, context.place(), self.workspace_bytes())?;
        let packed = context.pointer("packed", args.weights, 16)?;
        let workspace = context.pointer("workspace", args.workspace.as_mem(), 16)?;
        let out = context.pointer("out", args.out.as_mem(), 16)?;
        let [(panels1, factors1, bias1), (panels2, factors2, bias2)] = self.matrices.map(|matrix| {
            (packed.at(matrix.panels), packed.at(matrix.factors), matrix.bias.map_or(Pointer::NULL, |at| packed.at(at)))
        });
        let ([gate_up, down], (ids, weights)) = (&self.matrices, super::plan::routing_of(context, spec, args)?);
        let (partials, map_len) = (workspace.at(PARTIALS_AT), args.filter.map_or(0, |map| map.len() / 4));
        let cluster_args = ClusterArgs {
            x: context.pointer("x", args.x, 16)?,
            ids,
            weights,
            padding: context.pointer("padding", *padding, 1)?,
            map: context.pointer("expert_map", args.filter, 4)?,
            panels1,
            factors1,
            bias1,
            panels2,
            factors2,
            bias2,
            partials,
            taken: workspace,
            token_count: problem.token,
            columns: problem.model_dim,
            topk: problem.topk,
            experts: problem.expert,
            map_len,
            blocks: gate_up.blocks,
            slices: down.blocks,
            row_tiles: down.row_tiles,
            ranks: self.geometry.cluster,
            gating: Gating::of(spec),
            scale: spec.router.map_or(1.0, |router| router.scale),
        };
        self.multiply.launch(stream, &self.geometry, &[], &cluster_args)?;
        if *stages == Stages::First {
            return Ok(());
        }
        let sum_args = SumArgs {
            partials,
            taken: workspace,
            out,
            topk: problem.topk,
            slices: down.blocks,
            pitch: down.row_tiles * Panels::ROWS / 4,
            out_pitch: problem.model_dim / 4,
            is_sparse: (map_len > problem.expert).into(),
        };
        self.sum.launch(
            stream,
            &Geometry { grid: [gate_up.blocks, problem.token], ..Geometry::new(0, 128) },
            &[],
            &sum_args,
        )
    }
}
