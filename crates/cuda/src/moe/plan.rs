//! A MoE call from its operands to its launches: a chain for each chunk of tokens.
#![allow(unsafe_code)]

use std::ops::Range;

use tilehone_core::{Activation, ExpertFilter, MoeArgs, MoePlan, MoeSpec, Result, Stages, Stream};

use super::pack::{self, Matrix};
use super::scheme::Panels;
use super::workspace::{MOST_SORTERS, Workspace};
use super::{Pair, Scheme};
use crate::chip::Arch;
use crate::runtime::{Context, Function, Geometry, aligned};

/// Slots that one CTA of the sort places, unless that would take more than `MOST_SORTERS`.
const SLOTS_PER_SORTER: usize = 1024;
/// From this many, counting all slots would take each sorter longer than the tokens take to quantise.
const TALLYING_SORTERS: usize = 16;
/// Weights to pull into L2 during the sort: about what memory delivers before the first GEMM asks for any.
const FETCHED_BYTES: usize = 14 << 20;

/// The twin of `Args` in `prepare.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PrepareArgs {
    x: u64,
    ids: u64,
    filter: u64,
    weights: u64,
    tokens: u64,
    token_scales: u64,
    tile_count: u64,
    tiles: u64,
    token_of_row: u64,
    weight_of_row: u64,
    row_of_slot: u64,
    counters: u64,
    tallies: u64,
    panels: u64,
    token_count: u32,
    columns: u32,
    blocks: u32,
    topk: u32,
    experts: u32,
    filter_kind: u32,
    filter_len: u32,
    tile_shift: u32,
    granule: u32,
    sorters: u32,
    counter_count: u32,
    fetchers: u32,
    fetches: u32,
    panel_bytes: u32,
    expert_panels: u32,
    only_tallies: u32,
}

/// The twin of `Args` in `schedule.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GemmArgs {
    panels: u64,
    factors: u64,
    bias: u64,
    tokens: u64,
    token_scales: u64,
    tile_count: u64,
    tiles: u64,
    token_of_row: u64,
    weight_of_row: u64,
    out: u64,
    out_scales: u64,
    partials: u64,
    counters: u64,
    tickets: u64,
    row_tiles: u32,
    blocks: u32,
    limit: f32,
    alpha: f32,
    up_offset: f32,
    expert_tiles: u32,
    plane_rows: u32,
    padding: u32,
}

/// The twin of `Args` in `level.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LevelArgs {
    codes: u64,
    scales: u64,
    rows: u32,
    blocks: u32,
    row_pitch: u32,
    block_pitch: u32,
}

/// The twin of `Args` in `combine.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CombineArgs {
    results: u64,
    row_of_slot: u64,
    weights: u64,
    out: u64,
    token_count: u32,
    plane_rows: u32,
    out_chunks: u32,
    out_pitch: u32,
    planes_each: u32,
    padding: u32,
}

/// One chunk's sizes, and the addresses of its operands.
#[derive(Clone, Copy)]
struct Chunk {
    tokens: usize,
    slots: usize,
    x: u64,
    topk_weight: u64,
    topk_ids: u64,
    out: u64,
    filter: u64,
    weights: u64,
    workspace: u64,
}

pub struct Plan {
    context: &'static Context,
    spec: MoeSpec,
    tile_rows: usize,
    granule: usize,
    workspace: Workspace,
    matrices: [Matrix; 2],
    geometries: [Geometry; 2],
    prepare: Function,
    level: Option<Function>,
    gemms: [Function; 2],
    combine: Function,
}

impl Plan {
    pub fn new(context: &'static Context, spec: &MoeSpec, pair: Pair) -> Result<Self> {
        pack::check(&spec.layout)?;
        let (first, folded) = (pair.0[0], spec.layout.folded);
        let scheme = Scheme::new(&spec.problem, folded, &first);
        let kernels = context.functions(&pair.sources(&spec.problem, folded))?;
        Ok(Self {
            context,
            spec: *spec,
            tile_rows: first.tokens,
            granule: first.granule(scheme),
            workspace: Workspace::new(context.chip, &spec.problem, scheme, first.tokens),
            matrices: pack::arrange(&spec.layout).0,
            geometries: pair.0.map(|config| config.geometry(context.chip, &spec.problem, scheme)),
            prepare: kernels[0].beside_big_kernels()?,
            level: kernels.get(4).map(|level| level.beside_big_kernels()).transpose()?,
            gemms: [kernels[1], kernels[2]],
            // A long sum needs L1 for its loads in flight more than it needs an early start.
            combine: if first.tokens <= 32 { kernels[3].beside_big_kernels()? } else { kernels[3] },
        })
    }

    fn prepare(&self, chunk: &Chunk) -> (PrepareArgs, Geometry) {
        let (problem, at, base, blocks) =
            (&self.spec.problem, &self.workspace, chunk.workspace, self.matrices[0].blocks);
        let sorters = chunk.slots.div_ceil(SLOTS_PER_SORTER).min(MOST_SORTERS);
        let (filter_kind, filter_len) = match self.spec.filter {
            ExpertFilter::None => (0, 0),
            ExpertFilter::Mask(len) => (1, len),
            ExpertFilter::Map(len) => (2, len),
        };
        let gate_up = &self.matrices[0];
        let panel_bytes = gate_up.tile_bytes[0] / blocks;
        let expert_panels = gate_up.row_tiles * blocks;
        // With tall tiles, what was fetched would leave L2 before its turn.
        let fetched_bytes =
            if self.tile_rows <= 64 && self.context.chip.arch == Arch::HOPPER { FETCHED_BYTES } else { 0 };
        let fetches = (fetched_bytes / panel_bytes).min(chunk.slots * expert_panels);
        let fetchers = fetches.div_ceil(8).min(self.context.chip.sms);
        let args = PrepareArgs {
            panels: chunk.weights + gate_up.panels,
            fetchers: fetchers as u32,
            fetches: fetches as u32,
            panel_bytes: panel_bytes as u32,
            expert_panels: expert_panels as u32,
            x: chunk.x,
            ids: chunk.topk_ids,
            filter: chunk.filter,
            weights: if problem.doweight_stage1 { chunk.topk_weight } else { 0 },
            tokens: base + at.tokens,
            token_scales: base + at.token_scales,
            tile_count: base + at.tile_count,
            tiles: base + at.tiles,
            token_of_row: base + at.token_of_row,
            weight_of_row: base + at.weight_of_row,
            row_of_slot: base + at.row_of_slot,
            counters: base + at.counters,
            tallies: if sorters >= TALLYING_SORTERS { base + at.tallies } else { 0 },
            token_count: chunk.tokens as u32,
            columns: problem.model_dim as u32,
            blocks: blocks as u32,
            topk: problem.topk as u32,
            experts: problem.expert as u32,
            filter_kind,
            filter_len: filter_len as u32,
            tile_shift: self.tile_rows.ilog2(),
            sorters: sorters as u32,
            granule: self.granule as u32,
            counter_count: at.counter_count() as u32,
            only_tallies: 0,
        };
        let ctas = sorters + fetchers + (chunk.tokens * blocks).div_ceil(32);
        (args, Geometry { shared_bytes: 4 * (10 * problem.expert + filter_len), ..Geometry::new(ctas, 256) })
    }

    /// The arguments of the first GEMM (0) or the second (1), for these tiles of each expert's weight rows.
    fn gemm(&self, chunk: &Chunk, index: usize, tiles: &Range<usize>) -> GemmArgs {
        let (problem, at, base, matrix) = (&self.spec.problem, &self.workspace, chunk.workspace, &self.matrices[index]);
        let (alpha, up_offset) = if problem.activation == Activation::Swiglu { (1.702, 1.0) } else { (1.0, 0.0) };
        let [panels, factors, bias] = matrix.tile_bytes.map(|bytes| chunk.weights + (tiles.start * bytes) as u64);
        GemmArgs {
            panels: panels + matrix.panels,
            factors: factors + matrix.factors,
            bias: matrix.bias.map_or(0, |offset| bias + offset),
            tokens: base + [at.tokens, at.intermediate][index],
            token_scales: base + [at.token_scales, at.intermediate_scales][index],
            tile_count: base + at.tile_count,
            tiles: base + at.tiles,
            token_of_row: base + at.token_of_row,
            weight_of_row: if problem.doweight_stage1 { base + at.weight_of_row } else { 0 },
            out: base + [at.intermediate, at.results][index],
            out_scales: base + at.intermediate_scales,
            partials: base + at.partials,
            counters: base + at.counters,
            tickets: base + at.tickets(index + tiles.start / at.slice_tiles),
            row_tiles: tiles.len() as u32,
            blocks: matrix.blocks as u32,
            limit: self.spec.limit(),
            alpha,
            up_offset,
            expert_tiles: matrix.row_tiles as u32,
            plane_rows: chunk.slots as u32,
            padding: 0,
        }
    }

    fn combine(&self, chunk: &Chunk, tiles: &Range<usize>) -> (CombineArgs, Geometry) {
        let (problem, at) = (&self.spec.problem, &self.workspace);
        let columns = tiles.start * Panels::ROWS..problem.model_dim.min(tiles.end * Panels::ROWS);
        // With CTAs enough to spare, a warp reads its routing once for several planes.
        let planes_each = if chunk.tokens >= 8192 { 2 } else { 1 };
        let args = CombineArgs {
            results: chunk.workspace + at.results,
            row_of_slot: chunk.workspace + at.row_of_slot,
            weights: if problem.doweight_stage1 { 0 } else { chunk.topk_weight },
            out: chunk.out + 2 * columns.start as u64,
            token_count: chunk.tokens as u32,
            plane_rows: chunk.slots as u32,
            out_chunks: (columns.len() / 8) as u32,
            out_pitch: (problem.model_dim / 8) as u32,
            planes_each: planes_each as u32,
            padding: 0,
        };
        (args, Geometry::new((chunk.tokens * tiles.len().div_ceil(planes_each)).div_ceil(4), 128))
    }

    /// # Safety
    /// `chunk` must lie within operands that were checked against this plan.
    unsafe fn launch(&self, stream: Stream, chunk: &Chunk, stages: Stages) -> Result<()> {
        let ((prepare, geometry), at) = (self.prepare(chunk), &self.workspace);
        let [gate_up, down] = self.matrices;
        // SAFETY: the caller vouches for the operands, and `Workspace` sized each region for a chunk. The sort admits
        // only ids of local experts, so no routing leads outside the weights.
        unsafe {
            let level = |codes: u64, scales: u64, rows: usize, matrix: Matrix, pitches: [usize; 2]| {
                let [row_pitch, block_pitch] = pitches.map(|blocks| 8 * blocks as u32);
                let (codes, scales) = (chunk.workspace + codes, chunk.workspace + scales);
                let args = LevelArgs {
                    codes,
                    scales,
                    rows: rows as u32,
                    blocks: matrix.blocks as u32,
                    row_pitch,
                    block_pitch,
                };
                self.level
                    .map_or(Ok(()), |level| level.launch(stream, &Geometry::new(rows.div_ceil(8), 256), &[], &args))
            };
            if prepare.tallies != 0 {
                let sorters = Geometry { grid: [prepare.sorters as usize, 1], ..geometry };
                self.prepare.launch(stream, &sorters, &[], &PrepareArgs { only_tallies: 1, ..prepare })?;
            }
            self.prepare.launch(stream, &geometry, &[], &prepare)?;
            level(at.tokens, at.token_scales, chunk.tokens, gate_up, [gate_up.blocks, 1])?;
            self.gemms[0].launch(stream, &self.geometries[0], &[], &self.gemm(chunk, 0, &(0..gate_up.row_tiles)))?;
            if stages == Stages::First {
                return Ok(());
            }
            level(at.intermediate, at.intermediate_scales, chunk.slots, down, [1, chunk.slots])?;
            for first in (0..down.row_tiles).step_by(at.slice_tiles) {
                let tiles = first..down.row_tiles.min(first + at.slice_tiles);
                self.gemms[1].launch(stream, &self.geometries[1], &[], &self.gemm(chunk, 1, &tiles))?;
                let (combine, geometry) = self.combine(chunk, &tiles);
                self.combine.launch(stream, &geometry, &[], &combine)?;
            }
        }
        Ok(())
    }
}

impl MoePlan for Plan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn run(&self, stream: Stream, args: MoeArgs<'_>, stages: Stages) -> Result<()> {
        let (problem, chunk_tokens) = (&self.spec.problem, self.workspace.chunk_tokens);
        self.spec.check(&args, self.context.place(), self.workspace.bytes)?;
        let filter_name = if matches!(self.spec.filter, ExpertFilter::Mask(_)) { "expert_mask" } else { "expert_map" };
        for first in (0..problem.token).step_by(chunk_tokens) {
            let (values_at, slots_at) = ((first * problem.model_dim * 2) as u64, (first * problem.topk * 4) as u64);
            let tokens = chunk_tokens.min(problem.token - first);
            let chunk = Chunk {
                tokens,
                slots: tokens * problem.topk,
                x: aligned("x", args.x, 16)? + values_at,
                topk_weight: aligned("topk_weight", args.topk_weight, 4)? + slots_at,
                topk_ids: aligned("topk_ids", args.topk_ids, 4)? + slots_at,
                out: aligned("out", args.out.as_mem(), 16)? + values_at,
                filter: args.filter.map_or(Ok(0), |filter| aligned(filter_name, filter, 4))?,
                weights: aligned("packed", args.weights, 16)?,
                workspace: aligned("workspace", args.workspace.as_mem(), 16)?,
            };
            // SAFETY: `check` proved each operand's place and size, and these tokens are among them.
            unsafe { self.launch(stream, &chunk, stages) }?;
        }
        Ok(())
    }
}
