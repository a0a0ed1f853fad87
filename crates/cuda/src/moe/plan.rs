//! A MoE call from its operands to its launches: a chain for each chunk of tokens.

use std::ops::Range;

use tilehone_core::{Args, ExpertFilter, Libtype, MoeArgs, MoeProblem, MoeSpec, Plan, Result, Stages, Stream};

use super::args::{CombineArgs, EarlySum, Filter, Gating, GemmArgs, PrepareArgs, RescaleArgs, RowMask, UnmaskArgs};
use super::config::{Options, Pair, weighing_stage};
use super::cost::early_sum_ratio;
use super::pack::{self, Matrix};
use super::workspace::{MOST_SORTERS, Workspace};
use crate::chip::Arch;
use crate::formats::Panels;
use crate::route;
use crate::runtime::{Context, Function, Geometry, Pointer};

/// Slots that one CTA of the sort places, unless that would take more than `MOST_SORTERS`.
const SLOTS_PER_SORTER: usize = 1024;
/// From this many sorters on, a launch of its own counts the slots first. If each sorter counted them all, the sort
/// would take longer than the quantising that runs beside it.
const COUNTING_SORTERS: usize = 16;
/// Weights to pull into L2 during the sort: about what memory delivers before the first GEMM asks for any.
const FETCHED_BYTES: usize = 14 << 20;
/// The same between the GEMMs. It pays only where decoding to 16 bits leaves the second one slow to start.
const FETCHED_BETWEEN_BYTES: usize = 16 << 20;

/// CTAs for each SM that share out the rows of a masked call, whose number only the device knows.
const MASKED_CTAS: usize = 4;

/// What a call gives as `topk_ids` and `topk_weight`, which may be counts, or logits and a bias.
pub fn routing_of<'a>(context: &Context, spec: &MoeSpec, args: &MoeArgs<'a>) -> Result<(Pointer<'a>, Pointer<'a>)> {
    let (ids, align, weights) = match spec.router {
        Some(router) => ("logits", router.dtype.bytes(), "bias"),
        None => (if spec.capacity.is_some() { "counts" } else { "topk_ids" }, 4, "topk_weight"),
    };
    Ok((context.pointer(ids, args.topk_ids, align)?, context.pointer(weights, args.topk_weight, 4)?))
}

/// One chunk's sizes, and its part of the operands.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    tokens: usize,
    slots: usize,
    x: Pointer<'a>,
    /// The whole call's.
    x_scales: Pointer<'a>,
    mask: RowMask<'a>,
    topk_weight: Pointer<'a>,
    topk_ids: Pointer<'a>,
    out: Pointer<'a>,
    filter: Pointer<'a>,
    weights: Pointer<'a>,
    workspace: Pointer<'a>,
}

/// Where a GEMM writes.
enum Output {
    Intermediate,
    /// A row for each slot, which a later launch sums or copies.
    Results,
    /// The call's own output.
    Out,
}

/// One of the two GEMMs.
struct Gemm {
    kernel: Function,
    geometry: Geometry,
    matrix: Matrix,
    /// Where in the workspace its tokens lie, and their scales.
    input: [usize; 2],
    output: Output,
    /// The second GEMM's panels that it ends by pulling into L2.
    fetches: usize,
}

pub struct MoePlan {
    context: &'static Context,
    spec: MoeSpec,
    tile_rows: usize,
    granule: usize,
    workspace: Workspace,
    route: Option<Function>,
    prepare: Function,
    rescale: Option<Function>,
    gate_up: Gemm,
    down: Gemm,
    combine: Option<Function>,
    /// If each slice but the last is summed by the next one's GEMM, what that costs over the sum.
    early_sum_ratio: Option<f32>,
}

impl MoePlan {
    pub fn new(context: &'static Context, spec: &MoeSpec, pair: Pair) -> Result<Self> {
        let (problem, panels, tile_rows) = (&spec.problem, pack::panels_of(&spec.layout)?, pair.gate_up.tokens);
        let (scheme, sources) =
            (pair.gate_up.scheme(problem, panels), pair.sources(problem, panels, Options::of(spec)));
        context.preload(&sources.iter().collect::<Vec<_>>())?;
        // Where most slots are empty or other ranks', the sum's own launch has little to read.
        let is_dense = spec.capacity.is_none() && spec.filter == ExpertFilter::None;
        let early_sum_ratio = early_sum_ratio(context.chip, problem, &pair.down, scheme).filter(|_| is_dense);
        let of_rows = MoeProblem { token: spec.rows(), ..*problem };
        let at = Workspace::new(context.chip, &of_rows, scheme, &pair.down, early_sum_ratio.is_some());
        let fetches_between =
            tile_rows <= 16 && scheme.wide() && scheme.decodes() && pair.gate_up.libtype == Libtype::Wgmma;
        let [gate_up, down] = pack::arrange(&spec.layout, panels).0;
        let small = |source| context.function(source)?.beside_big_kernels();
        // With many tokens, the sum gains more from a large L1 for its loads in flight than from starting early.
        let last = |source| if tile_rows <= 32 { small(source) } else { context.function(source) };
        Ok(Self {
            context,
            spec: *spec,
            tile_rows,
            granule: pair.gate_up.granule(scheme),
            workspace: at,
            route: spec.router.map(|router| route::load(context, &router)).transpose()?,
            prepare: small(&sources.prepare)?,
            rescale: sources.rescale.as_ref().map(small).transpose()?,
            gate_up: Gemm {
                kernel: context.function(&sources.gate_up)?,
                geometry: pair.gate_up.geometry(context.chip, problem, scheme),
                matrix: gate_up,
                input: [at.tokens, at.token_scales],
                output: Output::Intermediate,
                fetches: if fetches_between { FETCHED_BETWEEN_BYTES / panels.bytes() } else { 0 },
            },
            down: Gemm {
                kernel: context.function(&sources.down)?,
                geometry: pair.down.geometry(context.chip, problem, scheme),
                matrix: down,
                input: [at.intermediate, at.intermediate_scales],
                output: if sources.combine.is_some() { Output::Results } else { Output::Out },
                fetches: 0,
            },
            combine: sources.combine.as_ref().map(last).transpose()?,
            early_sum_ratio,
        })
    }

    /// Whether one of the GEMMs applies the routing weights.
    fn gemms_weigh(&self) -> bool {
        weighing_stage(&self.spec.problem, self.spec.capacity.is_some()).is_some()
    }

    /// Sorts the slots and quantises the tokens.
    fn prepare(&self, stream: Stream, chunk: &Chunk<'_>) -> Result<()> {
        let (problem, at, base, gate_up) = (&self.spec.problem, &self.workspace, chunk.workspace, &self.gate_up.matrix);
        let is_masked = self.spec.capacity.is_some();
        let sorters = if is_masked { 1 } else { chunk.slots.div_ceil(SLOTS_PER_SORTER).min(MOST_SORTERS) };
        let [row_stride, block_stride, expert_stride] = self.spec.x_scale_strides.unwrap_or_default();
        let counts_first = sorters >= COUNTING_SORTERS;
        let (filter_kind, filter_len) = match self.spec.filter {
            ExpertFilter::None => (Filter::Unfiltered, 0),
            ExpertFilter::Mask(len) => (Filter::Mask, len),
            ExpertFilter::Map(len) => (Filter::Map, len),
        };
        let panel_bytes = gate_up.tile_bytes[0] / gate_up.blocks;
        let expert_panels = gate_up.row_tiles * gate_up.blocks;
        // With tall tiles, weights that were fetched ahead would leave L2 again before the GEMM reached them.
        let fetched_bytes =
            if self.tile_rows <= 64 && self.context.chip.arch == Arch::HOPPER { FETCHED_BYTES } else { 0 };
        let fetches = (fetched_bytes / panel_bytes).min(chunk.slots * expert_panels);
        let fetchers = fetches.div_ceil(8).min(self.context.chip.sms);
        let args = PrepareArgs {
            x: chunk.x,
            x_scales: chunk.x_scales,
            mask: chunk.mask,
            row_stride,
            block_stride,
            expert_stride,
            ids: chunk.topk_ids,
            filter: chunk.filter,
            weights: if self.gemms_weigh() { chunk.topk_weight } else { Pointer::NULL },
            tokens: base.at(at.tokens),
            token_scales: base.at(at.token_scales),
            tile_count: base.at(at.tile_count),
            tiles: base.at(at.tiles),
            token_of_row: base.at(at.token_of_row),
            weight_of_row: base.at(at.weight_of_row),
            row_of_slot: base.at(at.row_of_slot),
            counters: base.at(at.counters),
            sorter_counts: if counts_first { base.at(at.sorter_counts) } else { Pointer::NULL },
            panels: chunk.weights.at(gate_up.panels),
            token_count: chunk.tokens,
            columns: problem.model_dim,
            blocks: gate_up.blocks,
            topk: problem.topk,
            experts: problem.expert,
            filter_kind,
            filter_len,
            tile_shift: self.tile_rows.ilog2(),
            granule: self.granule,
            sorters,
            counter_count: at.counter_count(),
            fetchers,
            fetches,
            panel_bytes,
            expert_panels,
            only_counts: 0,
        };
        // A sorter counts each expert's slots before its own, in each of its eight warps, and after its own.
        let geometry =
            |ctas| Geometry { shared_bytes: 4 * (10 * problem.expert + filter_len), ..Geometry::new(ctas, 256) };
        if counts_first {
            self.prepare.launch(stream, &geometry(sorters), &[], &PrepareArgs { only_counts: 1, ..args })?;
        }
        let quantizers = if is_masked {
            problem.expert * self.ctas_per_expert()
        } else {
            (chunk.tokens * gate_up.blocks).div_ceil(32)
        };
        self.prepare.launch(stream, &geometry(sorters + fetchers + quantizers), &[], &args)
    }

    /// The CTAs that take each expert's rows in a masked call's first and last launches.
    const fn ctas_per_expert(&self) -> usize {
        (MASKED_CTAS * self.context.chip.sms).div_ceil(self.spec.problem.expert)
    }

    /// Gives each of the `rows` of a GEMM's input one scale, if its form needs that. `pitches` are the blocks from one
    /// row to the next, and from one block of a row to the next.
    fn rescale(&self, stream: Stream, chunk: &Chunk<'_>, gemm: &Gemm, rows: usize, pitches: [usize; 2]) -> Result<()> {
        let Some(kernel) = self.rescale else { return Ok(()) };
        let [codes, scales] = gemm.input.map(|offset| chunk.workspace.at(offset));
        let [row_pitch, block_pitch] = pitches.map(|blocks| 8 * blocks);
        let args =
            RescaleArgs { codes, scales, mask: chunk.mask, rows, blocks: gemm.matrix.blocks, row_pitch, block_pitch };
        kernel.launch(stream, &Geometry::new(rows.div_ceil(8), 256), &[], &args)
    }

    /// What a GEMM on these tiles sums of the slice before them, which may be nothing.
    fn early_sum<'a>(&self, chunk: &Chunk<'a>, tiles: &Range<usize>) -> EarlySum<'a> {
        let at = &self.workspace;
        let planes = if self.early_sum_ratio.is_some() { at.slice_tiles.min(tiles.start) } else { 0 };
        let first = tiles.start - planes;
        EarlySum {
            results: chunk.workspace.at(at.results_of(first)),
            row_of_slot: chunk.workspace.at(at.row_of_slot),
            weights: if self.gemms_weigh() { Pointer::NULL } else { chunk.topk_weight },
            out: chunk.out.at(2 * first * Panels::ROWS),
            token_count: chunk.tokens,
            out_pitch: self.spec.problem.model_dim / 8,
            planes,
            gemm_cost: self.early_sum_ratio.unwrap_or(0.0) * tiles.len() as f32 / at.slice_tiles as f32,
        }
    }

    /// Multiplies these tiles of each expert's weight rows, as the chunk's `nth` GEMM launch.
    fn multiply(&self, stream: Stream, chunk: &Chunk<'_>, gemm: &Gemm, tiles: Range<usize>, nth: usize) -> Result<()> {
        let (at, base, matrix) = (&self.workspace, chunk.workspace, &gemm.matrix);
        let [panels, factors, bias] = matrix.tile_bytes.map(|bytes| chunk.weights.at(tiles.start * bytes));
        let [tokens, token_scales] = gemm.input.map(|offset| base.at(offset));
        let down = &self.down.matrix;
        let args = GemmArgs {
            panels: panels.at(matrix.panels),
            factors: factors.at(matrix.factors),
            bias: matrix.bias.map_or(Pointer::NULL, |offset| bias.at(offset)),
            tokens,
            token_scales,
            tile_count: base.at(at.tile_count),
            tiles: base.at(at.tiles),
            token_of_row: base.at(at.token_of_row),
            weight_of_row: if self.gemms_weigh() { base.at(at.weight_of_row) } else { Pointer::NULL },
            out: match gemm.output {
                Output::Intermediate => base.at(at.intermediate),
                Output::Results => base.at(at.results_of(tiles.start)),
                Output::Out => chunk.out.at(2 * tiles.start * Panels::ROWS),
            },
            out_scales: base.at(at.intermediate_scales),
            partials: base.at(at.partials),
            counters: base.at(at.counters),
            tickets: base.at(at.tickets(nth)),
            row_tiles: tiles.len(),
            blocks: matrix.blocks,
            gating: Gating::of(&self.spec),
            expert_tiles: matrix.row_tiles,
            plane_rows: chunk.slots,
            fetches: gemm.fetches,
            next_expert_panels: down.row_tiles * down.blocks,
            next_panels: chunk.weights.at(down.panels),
            early: self.early_sum(chunk, &tiles),
        };
        gemm.kernel.launch(stream, &gemm.geometry, &[], &args)
    }

    /// Weights and sums each token's results, in these tiles of columns.
    fn combine(&self, stream: Stream, chunk: &Chunk<'_>, tiles: Range<usize>) -> Result<()> {
        let Some(kernel) = self.combine else { return Ok(()) };
        let (problem, at) = (&self.spec.problem, &self.workspace);
        let columns = tiles.start * Panels::ROWS..problem.model_dim.min(tiles.end * Panels::ROWS);
        let results = chunk.workspace.at(at.results_of(tiles.start));
        let out = chunk.out.at(2 * columns.start);
        let (out_chunks, out_pitch) = (columns.len() / 8, problem.model_dim / 8);
        if self.spec.capacity.is_some() {
            let geometry = Geometry { grid: [self.ctas_per_expert(), problem.expert], ..Geometry::new(0, 256) };
            return kernel.launch(
                stream,
                &geometry,
                &[],
                &UnmaskArgs { results, out, mask: chunk.mask, out_chunks, out_pitch },
            );
        }
        // Where there are more than enough CTAs, a warp reads its routing once for two planes.
        let planes_each = if chunk.tokens >= 8192 { 2 } else { 1 };
        let args = CombineArgs {
            results,
            row_of_slot: chunk.workspace.at(at.row_of_slot),
            weights: if self.gemms_weigh() { Pointer::NULL } else { chunk.topk_weight },
            out,
            token_count: chunk.tokens,
            plane_rows: chunk.slots,
            out_chunks,
            out_pitch,
            planes_each,
        };
        let warps = chunk.tokens * tiles.len().div_ceil(planes_each);
        kernel.launch(stream, &Geometry::new(warps.div_ceil(4), 128), &[], &args)
    }

    /// The sort admits only the ids of local experts, so no routing leads a kernel outside the weights.
    fn run_chunk(&self, stream: Stream, chunk: &Chunk<'_>, stages: Stages) -> Result<()> {
        let (gate_up, down, slice_tiles) = (&self.gate_up, &self.down, self.workspace.slice_tiles);
        self.prepare(stream, chunk)?;
        self.rescale(stream, chunk, gate_up, chunk.tokens, [gate_up.matrix.blocks, 1])?;
        self.multiply(stream, chunk, gate_up, 0..gate_up.matrix.row_tiles, 0)?;
        if stages == Stages::First {
            return Ok(());
        }
        self.rescale(stream, chunk, down, chunk.slots, [1, chunk.slots])?;
        for (slice, first) in (0..down.matrix.row_tiles).step_by(slice_tiles).enumerate() {
            let tiles = first..down.matrix.row_tiles.min(first + slice_tiles);
            self.multiply(stream, chunk, down, tiles.clone(), 1 + slice)?;
            if self.early_sum_ratio.is_none() || tiles.end == down.matrix.row_tiles {
                self.combine(stream, chunk, tiles)?;
            }
        }
        Ok(())
    }
}

impl Plan for MoePlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn run(&self, stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Moe(args, of_tokens, stages) = &args else { return Err(args.mismatch()) };
        let (context, problem, chunk_tokens) = (self.context, &self.spec.problem, self.workspace.chunk_tokens);
        self.spec.check(args, *of_tokens, context.place(), self.workspace.bytes)?;
        let filter_name = if matches!(self.spec.filter, ExpertFilter::Mask(_)) { "expert_mask" } else { "expert_map" };
        let (x_scale, padding) = if self.spec.router.is_some() { (None, *of_tokens) } else { (*of_tokens, None) };
        let (ids, weights) = routing_of(context, &self.spec, args)?;
        let workspace = context.pointer("workspace", args.workspace.as_mem(), 16)?;
        for first in (0..self.spec.rows()).step_by(chunk_tokens) {
            let (values_at, slots_at) = (first * problem.model_dim, first * problem.topk * 4);
            let (tokens, capacity) = (chunk_tokens.min(self.spec.rows() - first), self.spec.capacity.unwrap_or(0));
            let (counts, topk_ids, topk_weight) = match self.spec.router {
                Some(_) => (Pointer::NULL, workspace.at(self.workspace.ids), workspace.at(self.workspace.weights)),
                None if self.spec.capacity.is_some() => (ids, Pointer::NULL, Pointer::NULL),
                None => (Pointer::NULL, ids.at(slots_at), weights.at(slots_at)),
            };
            let chunk = Chunk {
                tokens,
                slots: tokens * problem.topk,
                x: context.pointer("x", args.x, 16)?.at(values_at * if x_scale.is_some() { 1 } else { 2 }),
                x_scales: context.pointer("x_scale", x_scale, 4)?,
                mask: RowMask { counts, capacity, first_token: first, token_count: tokens, padding: 0 },
                topk_weight,
                topk_ids,
                out: context.pointer("out", args.out.as_mem(), 16)?.at(2 * values_at),
                filter: context.pointer(filter_name, args.filter, 4)?,
                weights: context.pointer("packed", args.weights, 16)?,
                workspace,
            };
            if let Some((kernel, router)) = self.route.zip(self.spec.router) {
                let (logits, scale) = (ids.at(first * router.row_bytes()), router.scale);
                let args = route::Args {
                    logits,
                    bias: weights,
                    padding: context.pointer("padding", padding.map(|rows| rows.slice(first..first + tokens)), 1)?,
                    weights: topk_weight,
                    ids: topk_ids,
                    token_count: tokens,
                    scale,
                };
                route::launch(kernel, stream, &args)?;
            }
            self.run_chunk(stream, &chunk, *stages)?;
        }
        Ok(())
    }
}
