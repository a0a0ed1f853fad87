//! Sizes and launches `stream.cu`, the weight-streaming GEMM for few tokens.

use std::fmt;

use tilehone_core::{BLOCK, Dtype, Error, GemmInput, GemmProblem, GemmSpec, Result, Stream, WeightFormat};

use super::cost::{StreamFit, blocked_share, cheapest, narrow_share, overlapped};
use super::form::{Form, has_aligned_rows, is_aligned, row_blocks, row_bytes};
use super::operands::{Batch, Engine, Operands, block_map};
use crate::chip::{CLOCKS_PER_US, Chip, SHARED_LIMIT};
use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Function, Geometry, Pointer, Source};

const MOST_STAGES: usize = 16;
/// The warps that quantise 16-bit tokens inside the kernel. They take a stage of 16 tokens at once.
const QUANTIZERS: usize = 16;
/// The most shared memory with which two CTAs fit on an SM.
const HALF_LIMIT: usize = (SHARED_LIMIT - 1024) / 2;

/// How the work is cut up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    /// Weight rows per tile.
    pub rows: usize,
    /// K blocks, of 128 bytes, per stage.
    pub blocks: usize,
    /// CTAs of a cluster that share a tile's K.
    pub split: usize,
}

/// How a call overlaps with its neighbours. None of it is compiled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overlap {
    /// Whether the ring takes half an SM, so that the next kernel can start beside this one, or all of it.
    half_ring: bool,
    /// Stages beyond the ring to pull into L2 while the previous kernel runs.
    prefetch: usize,
    /// Whether the next kernel is admitted at the start, or after the last load.
    admit_early: bool,
}

const OVERLAPS: [Overlap; 6] = [
    Overlap { half_ring: false, prefetch: 1, admit_early: true },
    Overlap { half_ring: false, prefetch: 1, admit_early: false },
    Overlap { half_ring: false, prefetch: 0, admit_early: true },
    Overlap { half_ring: false, prefetch: 2, admit_early: true },
    Overlap { half_ring: true, prefetch: 0, admit_early: false },
    Overlap { half_ring: true, prefetch: 1, admit_early: true },
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub shape: Shape,
    overlap: Overlap,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Shape { tokens, rows, blocks, split }, overlap) = (self.shape, self.overlap);
        let ring = if overlap.half_ring { "half" } else { "full" };
        let admit = if overlap.admit_early { "early" } else { "late" };
        write!(f, "stream_{tokens}x{rows}x{}_split{split}_{ring}_pf{}_{admit}", blocks * BLOCK, overlap.prefetch)
    }
}

kernel_struct! {
    /// The fields of `Args` in `stream.cu` that follow the operands.
    pub struct Layout {
        rows: usize, tiles: usize, split_shift: u32, steps: usize, stages: usize, prefetch: usize, admit_early: u32,
        tokens_at: usize, scales_at: usize, inbox_at: usize, stacked_at: usize, barriers_at: usize,
        x_type: Dtype,
    }
    struct Args<'a> { operands: Operands<'a>, layout: Layout, batch: Batch }
}

impl Shape {
    fn all() -> impl Iterator<Item = Self> {
        let heights = [8, 16, 32, 48, 64, 96, 128].into_iter();
        let tiles = heights.flat_map(|tokens| (16..=128).step_by(16).map(move |rows| (tokens, rows)));
        let cuts = [(2, 1), (2, 2), (2, 4), (2, 8), (4, 1), (4, 2), (4, 4), (4, 8)];
        let shapes =
            tiles.flat_map(move |(tokens, rows)| cuts.map(|(blocks, split)| Self { tokens, rows, blocks, split }));
        shapes.filter(|shape| {
            shape.tokens * shape.blocks <= 256 && shape.tokens <= 2 * shape.rows && shape.stages_in(SHARED_LIMIT) >= 2
        })
    }

    /// With FP8, each block of a stage has its own accumulators and scales. The finest cuts are for routers.
    const fn takes_fp8(&self) -> bool {
        self.tokens * self.blocks <= 128 && self.rows >= 32 && self.split <= 4
    }

    pub fn refusal(&self, problem: &GemmProblem) -> Option<&'static str> {
        if problem.weights == WeightFormat::Unquantized {
            (!has_aligned_rows(problem)).then_some("needs the K of 16-bit weights to be a multiple of 8")
        } else {
            (!self.takes_fp8()).then_some("reads only 16-bit weights")
        }
    }

    pub const fn math_wgs(&self) -> usize {
        self.rows.div_ceil(64)
    }

    /// The K blocks that one MMA takes at a time, which is more than one if 16-bit tiles leave half of its rows free.
    fn stack(&self, weights: WeightFormat) -> usize {
        let most = 64 / self.rows;
        let fits =
            weights == WeightFormat::Unquantized && (2..=self.blocks).contains(&most) && self.tokens * most <= 128;
        if fits { most } else { 1 }
    }

    fn can_quantize(&self, problem: &GemmProblem) -> bool {
        problem.weights == WeightFormat::Fp8 && self.tokens <= QUANTIZERS
    }

    /// The type of a call's tokens, if the kernel quantises them itself.
    pub fn quantizes(&self, chip: Chip, spec: &GemmSpec) -> Option<Dtype> {
        let GemmProblem { m, n, k, batch, .. } = spec.problem;
        // Every CTA repeats the work, so past these sizes a launch of its own is faster.
        let few = self.can_quantize(&spec.problem) && m <= self.tokens && (m <= 8 || k <= 1024);
        // With those warps, two CTAs no longer fit on an SM.
        let one_wave = self.split == 1 || batch * n.div_ceil(self.rows) * self.split <= chip.resident(self.split);
        match spec.input {
            GemmInput::Values(dtype) if few && one_wave && !spec.gated && k.is_multiple_of(BLOCK) => Some(dtype),
            _ => None,
        }
    }

    /// Every variant that a call can take, that of the tuner's call first.
    pub fn sources(&self, problem: &GemmProblem) -> Vec<Source> {
        let variants: &[_] = if self.can_quantize(problem) { &[None, Some(false), Some(true)] } else { &[None] };
        let of_form = |form| variants.iter().map(move |&ue8m0| self.source(form, ue8m0));
        Form::all(problem).into_iter().flat_map(of_form).collect()
    }

    /// `ue8m0` is given if the kernel quantises its tokens.
    fn source(&self, form: Form, ue8m0: Option<bool>) -> Source {
        form.define(Source::new::<Args>("gemm_stream", include_str!("stream.cu")))
            .define("TOKENS", self.tokens)
            .define("MATH_WGS", self.math_wgs())
            .define("BLOCKS", self.blocks)
            .define("STACK", self.stack(form.weights))
            .define("QUANTIZERS", if ue8m0.is_some() { QUANTIZERS } else { 0 })
            .define("UE8M0", ue8m0 == Some(true))
    }

    const fn stage_bytes(&self) -> usize {
        self.blocks * ((self.rows + self.tokens) * BLOCK + self.tokens * 4) + 32 + 16
    }

    /// Partial sums that a rank receives: 16 rows from every other rank, for each warp that it owns.
    const fn inbox_bytes(&self) -> usize {
        (4 * self.math_wgs()).div_ceil(self.split) * (self.split - 1) * self.tokens * 64
    }

    /// The stages that fit in `limit`, leaving room for what an MMA reads past the last one.
    const fn stages_in(&self, limit: usize) -> usize {
        limit.saturating_sub(self.inbox_bytes() + 64 + (self.math_wgs() * 64 - self.rows) * BLOCK / 2)
            / self.stage_bytes()
    }
}

impl Config {
    pub fn all() -> impl Iterator<Item = Self> {
        Shape::all().flat_map(Self::with_shape)
    }

    fn with_shape(shape: Shape) -> impl Iterator<Item = Self> {
        let fits = move |overlap: &Overlap| !overlap.half_ring || shape.stages_in(HALF_LIMIT) >= 3;
        OVERLAPS.into_iter().filter(fits).map(move |overlap| Self { shape, overlap })
    }

    /// `quantizes` is the type of the tokens, if the kernel quantises them. Its many warps then need the whole SM.
    pub fn layout(&self, chip: Chip, problem: &GemmProblem, quantizes: Option<Dtype>) -> (Layout, Geometry) {
        let Self { shape, overlap } = *self;
        let (tiles, token_tiles) = (problem.batch * problem.n.div_ceil(shape.rows), problem.m.div_ceil(shape.tokens));
        let steps = row_blocks(problem).div_ceil(shape.blocks * shape.split);
        // Every CTA gets as many tiles as the busiest must, so that none streams alone at the end.
        let tiles_each = if shape.split > 1 { 1 } else { tiles.div_ceil((chip.sms / token_tiles).max(1)) };
        let stacked_bytes = if shape.stack(problem.weights) > 1 { (64 - shape.rows) * shape.tokens * 4 } else { 0 };
        let limit = if overlap.half_ring && quantizes.is_none() { HALF_LIMIT } else { SHARED_LIMIT };
        let fitting = shape.stages_in(limit - stacked_bytes);
        let stages = fitting.min(MOST_STAGES).min(tiles_each * steps);
        let tokens_at = stages * shape.blocks * shape.rows * BLOCK;
        let scales_at = tokens_at + stages * shape.blocks * shape.tokens * BLOCK;
        let inbox_at = scales_at + stages * (shape.blocks * shape.tokens * 4 + 32);
        let stacked_at = inbox_at + shape.inbox_bytes();
        let barriers_at = stacked_at + stacked_bytes;
        let overread_end = tokens_at + (shape.math_wgs() * 64 - shape.rows) * BLOCK;
        let layout = Layout {
            rows: shape.rows,
            tiles,
            split_shift: shape.split.ilog2(),
            steps,
            stages,
            prefetch: overlap.prefetch,
            admit_early: overlap.admit_early.into(),
            tokens_at,
            scales_at,
            inbox_at,
            stacked_at,
            barriers_at,
            x_type: quantizes.unwrap_or(Dtype::Bf16),
        };
        let geometry = Geometry {
            grid: [tiles.div_ceil(tiles_each) * shape.split, token_tiles],
            threads: 32 * (4 * shape.math_wgs() + 1 + if quantizes.is_some() { QUANTIZERS } else { 1 }),
            shared_bytes: (barriers_at + 16 * stages + 64).max(overread_end),
            cluster: shape.split,
        };
        (layout, geometry)
    }

    pub fn cost(&self, fit: &StreamFit, chip: Chip, problem: &GemmProblem) -> f64 {
        let (Self { shape, overlap }, (layout, geometry)) = (self, self.layout(chip, problem, None));
        let is_fp8 = problem.weights != WeightFormat::Unquantized;
        let ctas = layout.tiles * geometry.grid[1] * shape.split;
        let (waves, tokens) = (ctas.div_ceil(chip.resident(shape.split)) as f64, shape.tokens as f64);
        let by_tokens = |[fixed, each]: [f64; 2]| fixed + each * tokens;
        let load_clocks = fit.row_clocks * (shape.rows + shape.tokens.min(problem.m)) as f64;
        let ([fixed, each], stack) = (fit.math_clocks, shape.stack(problem.weights));
        let math_clocks = by_tokens([fixed / stack as f64, each]) * shape.math_wgs() as f64;
        let block_clocks = load_clocks.max(math_clocks);
        let tile_clocks =
            layout.steps as f64 * (shape.blocks as f64 * block_clocks + fit.step_clocks) + fit.store_clocks * tokens;
        let busy = waves * (tile_clocks / CLOCKS_PER_US + by_tokens(fit.split_us) * f64::from(layout.split_shift));
        let memory = (problem.batch * problem.n * (row_bytes(problem) + 2 * problem.m)) as f64 / chip.bytes_per_us;

        // Two small CTAs fit on an SM, so the next call starts at once; but some SMs then get two of the same call.
        let sums = if is_fp8 { shape.blocks } else { stack };
        let pairs_up = geometry.shared_bytes <= HALF_LIMIT && shape.tokens * sums * shape.math_wgs() <= 128;
        let crowding = if pairs_up && 2 * ctas > chip.sms { 1.19 } else { 1.0 };
        let blocked = if pairs_up { 0.0 } else { blocked_share(chip, ctas) };
        let blocked = chip.blocked_loss * if overlap.admit_early { blocked } else { blocked.max(0.27) };
        let narrowing = 1.0 + fit.narrow_loss * chip.narrow_loss * narrow_share(chip, geometry.grid.iter().product());
        let memory = memory * crowding * narrowing + 0.17 + 0.16 * blocked;
        let losses = [
            (geometry.grid[1] > 1, fit.rereading_loss),
            (layout.stages < layout.steps, fit.shallow_loss / layout.stages as f64),
            (waves > 1.0 && shape.split > 1, fit.split_waves_loss),
            (overlap.prefetch != 1, 0.002),
        ];
        let factor: f64 = losses.iter().filter(|loss| loss.0).map(|loss| 1.0 + loss.1).product();
        factor * overlapped(memory, busy + 1.25 + fit.blocked_us * blocked)
    }
}

pub fn candidates(chip: Chip, problem: &GemmProblem) -> Vec<(Config, f64)> {
    let fit = &StreamFit::of(problem.weights);
    let costs = |shape| Config::with_shape(shape).map(|config| (config, config.cost(fit, chip, problem)));
    let least = |shape| (shape, costs(shape).map(|cost| cost.1).fold(f64::INFINITY, f64::min));
    // Many shapes come within the model's error of each other, so only the leading ones try each depth of prefetch.
    let likely = |(rank, (shape, _))| costs(shape).filter(move |cost| rank < 3 || cost.0.overlap.prefetch == 1);
    cheapest(Shape::all().filter(|shape| shape.refusal(problem).is_none()).map(least), 20)
        .into_iter()
        .enumerate()
        .flat_map(likely)
        .collect()
}

pub struct Loaded {
    context: &'static Context,
    kernel: Function,
    config: Config,
    problem: GemmProblem,
    form: Form,
    batch: Batch,
    quantizes: Option<Dtype>,
}

impl Loaded {
    pub fn new(context: &'static Context, config: Config, spec: &GemmSpec) -> Result<Self> {
        if !is_aligned(spec) {
            return Err(Error::Unsupported("the wgmma kernels need the strides of x to be multiples of 8".into()));
        }
        let (form, quantizes) = (Form::of(spec), config.shape.quantizes(context.chip, spec));
        let kernel =
            context.function(&config.shape.source(form, quantizes.map(|_| spec.ue8m0)))?.beside_big_kernels()?;
        let batch = Batch::new(spec, config.shape.rows);
        Ok(Self { context, kernel, config, problem: spec.problem, form, batch, quantizes })
    }
}

impl Engine for Loaded {
    fn launch(&self, stream: Stream, operands: &Operands<'_>, _scratch: Pointer<'_>) -> Result<()> {
        let Self { context, config: Config { shape, .. }, form, batch, .. } = *self;
        let problem = GemmProblem { m: operands.m, ..self.problem };
        let ((layout, geometry), row_bytes) =
            (self.config.layout(context.chip, &problem, self.quantizes), row_bytes(&problem));
        let w_map = if form.weights == WeightFormat::Unquantized {
            block_map(context, operands.w, (&[row_bytes, operands.n], &[row_bytes]), shape.rows, false)?
        } else {
            operands.weight_map(context, form.layout, [shape.rows, shape.blocks], false)?
        };
        let x_map = if self.quantizes.is_some() {
            w_map
        } else {
            let sizes = &[row_bytes, problem.m, problem.batch][..2 + usize::from(form.is_batched)];
            let strides = [batch.token_stride, batch.matrix_stride].map(|stride| stride * form.element_bytes());
            block_map(context, operands.x, (sizes, &strides), shape.tokens.min(problem.m), false)?
        };
        self.kernel.launch(stream, &geometry, &[w_map, x_map], &Args { operands: *operands, layout, batch })
    }
}
